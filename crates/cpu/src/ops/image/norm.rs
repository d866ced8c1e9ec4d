//! Group statistics, and images as they are after a group norm and SiLU.

use quantmill_graph::{Activation, ImageShape, NormActivation, Result, Value};

use crate::isa::{Floats, Isa};
use crate::kernels::vector::{gated, load, starts, store};
use crate::memory::Memory;
use crate::step::{Step, row_of};
use crate::workspace::size;

/// The parts that an image's statistics are summed in, whatever the thread count.
const BANDS: usize = 64;

pub fn stage_floats(grid: ImageShape, images: usize) -> usize {
    size([images, BANDS, 2 * grid.channels, size_of::<f64>() / size_of::<f32>()])
}

/// Sums are f64, so the variance survives a mean that dwarfs it.
pub fn statistics<I: Isa>(
    step: &Step<I>,
    images: &[f32],
    grid: ImageShape,
    stages: &mut Memory,
    out: &mut [f32],
) {
    let (count, channels) = (images.len() / grid.elements(), grid.channels);
    let [bands] = stages.carve::<f64, 1>([count * BANDS * 2 * channels]);
    step.for_costly_rows(
        bands,
        2 * channels,
        grid.elements() / BANDS,
        #[inline(always)]
        |band, out| {
            out.fill(0.0);
            let (sums, squares) = out.split_at_mut(channels);
            for pixel in band * grid.pixels() / BANDS..(band + 1) * grid.pixels() / BANDS {
                let pixel = row_of(images, channels, pixel);
                for ((sum, square), &x) in sums.iter_mut().zip(&mut *squares).zip(pixel) {
                    *sum += f64::from(x);
                    *square += f64::from(x) * f64::from(x);
                }
            }
        },
    );
    let groups = out.len() / count / 2;
    let (width, members) = (channels / groups, (grid.elements() / groups) as f64);
    step.for_costly_rows(out, 2, 2 * BANDS * width, |index, out| {
        let bands = row_of(bands, BANDS * 2 * channels, index / groups).chunks(2 * channels);
        let average = |from: usize| {
            let parts = bands.clone().flat_map(|band| row_of(&band[from..], width, index % groups));
            parts.sum::<f64>() / members
        };
        let mean = average(0);
        let variance = average(channels) - mean * mean;
        // Unlike `max`, this keeps a NaN.
        out.copy_from_slice(&[mean as f32, variance.clamp(0.0, f64::INFINITY) as f32]);
    });
}

/// Images whose activation is applied as they are read.
#[derive(Clone, Copy)]
pub struct Activated<'a> {
    pub grid: ImageShape,
    images: &'a [f32],
    /// For each image, every channel's mean and then every channel's factor; and the biases.
    norm: Option<(&'a [f32], &'a [f32])>,
    silu: bool,
}

impl<'a> Activated<'a> {
    pub fn new<'s: 'a, I: Isa>(
        step: &Step<'s, I>,
        input: Value,
        activation: &'s NormActivation,
        stages: &'a mut Memory,
    ) -> Result<Self> {
        let (grid, images, silu) =
            (step.program.image_shape(input), step.read(input), activation.silu);
        let Some(norm) = &activation.norm else {
            return Ok(Self { grid, images, norm: None, silu });
        };
        let (moments, gain) = (step.read::<[f32; 2]>(norm.statistics), step.floats(&norm.weight)?);
        let groups = step.width(norm.statistics) / 2;
        let [terms] = stages.carve([moments.len() / groups * 2 * grid.channels]);
        for (terms, moments) in terms.chunks_mut(2 * grid.channels).zip(moments.chunks(groups)) {
            for (channel, gain) in gain.iter().enumerate() {
                let [mean, variance] = moments[channel / (grid.channels / groups)];
                terms[channel] = mean;
                terms[grid.channels + channel] = gain / (variance + norm.epsilon).sqrt();
            }
        }
        Ok(Self { grid, images, norm: Some((terms, step.floats(&norm.bias)?)), silu })
    }

    /// What it takes to read the vector of channels from `at` on, in one image.
    #[inline(always)]
    pub fn channels<I: Isa>(self, isa: I, image: usize, at: usize) -> Channels<'a, I> {
        let channels = self.grid.channels;
        let mut norm = None;
        if let Some((terms, biases)) = self.norm {
            let (means, factors) = row_of(terms, 2 * channels, image).split_at(channels);
            norm = Some([load(isa, means, at), load(isa, factors, at), load(isa, biases, at)]);
        }
        let image = row_of(self.images, self.grid.elements(), image);
        Channels { isa, image, channels, at, norm, silu: self.silu }
    }

    pub fn write_to<I: Isa>(self, step: &Step<I>, out: &mut [f32]) {
        let ImageShape { height, width, channels } = self.grid;
        step.for_rows(
            out,
            width * channels,
            #[inline(always)]
            |row, out| {
                for (x, out) in out.chunks_mut(channels).enumerate() {
                    for at in starts(channels) {
                        let reader = self.channels(step.isa, row / height, at);
                        store(reader.read(row % height * width + x), out, at);
                    }
                }
            },
        );
    }
}

/// One vector of channels of one activated image.
pub struct Channels<'a, I: Isa> {
    isa: I,
    image: &'a [f32],
    channels: usize,
    at: usize,
    norm: Option<[I::Floats; 3]>,
    silu: bool,
}

impl<I: Isa> Channels<'_, I> {
    /// Lanes past the last channel hold nothing of use.
    #[inline(always)]
    pub fn read(&self, pixel: usize) -> I::Floats {
        let mut x = load(self.isa, self.image, pixel * self.channels + self.at);
        if let Some([mean, factor, bias]) = self.norm {
            x = (x - mean).mul_add(factor, bias);
        }
        if self.silu { gated(self.isa, Activation::Silu, x, self.isa.splat(1.0)) } else { x }
    }
}
