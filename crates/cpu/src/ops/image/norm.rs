//! Group norm: its statistics, and a reader that applies it and SiLU to images on the fly.

use quantmill_graph::{Activation, ImageShape, NormActivation, Result, Value};

use crate::isa::{Floats, Isa};
use crate::kernels::vector::{gated, load, store, vector_starts};
use crate::memory::HostBuffer;
use crate::step::{Step, row_of};
use crate::workspace::saturating_product;

/// The number of bands that an image's statistics are summed in. It is fixed, so that results do
/// not depend on the thread count.
const BANDS: usize = 64;

pub fn staging_floats(image_shape: ImageShape, images: usize) -> usize {
    saturating_product([
        images,
        BANDS,
        2 * image_shape.channels,
        size_of::<f64>() / size_of::<f32>(),
    ])
}

/// Computes each group's mean and variance. Sums are f64, so the variance stays accurate when the
/// mean is far larger.
pub fn statistics<I: Isa>(
    step: &Step<I>,
    images: &[f32],
    image_shape: ImageShape,
    staging: &mut HostBuffer,
    out: &mut [f32],
) {
    let (count, channels) = (images.len() / image_shape.elements(), image_shape.channels);
    let [bands] = staging.split::<f64, 1>([count * BANDS * 2 * channels]);
    step.for_rows_with_cost(
        bands,
        2 * channels,
        image_shape.elements() / BANDS,
        #[inline(always)]
        |band, out| {
            out.fill(0.0);
            let (sums, squares) = out.split_at_mut(channels);
            for pixel in
                band * image_shape.pixels() / BANDS..(band + 1) * image_shape.pixels() / BANDS
            {
                let pixel = row_of(images, channels, pixel);
                for ((sum, square), &x) in sums.iter_mut().zip(&mut *squares).zip(pixel) {
                    *sum += f64::from(x);
                    *square += f64::from(x) * f64::from(x);
                }
            }
        },
    );
    let groups = out.len() / count / 2;
    let (width, members) = (channels / groups, (image_shape.elements() / groups) as f64);
    step.for_rows_with_cost(out, 2, 2 * BANDS * width, |index, out| {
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
    pub image_shape: ImageShape,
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
        staging: &'a mut HostBuffer,
    ) -> Result<Self> {
        let (image_shape, images, silu) =
            (step.program.image_shape(input), step.read(input), activation.silu);
        let Some(norm) = &activation.norm else {
            return Ok(Self { image_shape, images, norm: None, silu });
        };
        let (moments, weight) =
            (step.read::<[f32; 2]>(norm.statistics), step.floats(&norm.weight)?);
        let groups = step.width(norm.statistics) / 2;
        let [terms] = staging.split([moments.len() / groups * 2 * image_shape.channels]);
        for (terms, moments) in
            terms.chunks_mut(2 * image_shape.channels).zip(moments.chunks(groups))
        {
            for (channel, weight) in weight.iter().enumerate() {
                let [mean, variance] = moments[channel / (image_shape.channels / groups)];
                terms[channel] = mean;
                terms[image_shape.channels + channel] = weight / (variance + norm.epsilon).sqrt();
            }
        }
        Ok(Self { image_shape, images, norm: Some((terms, step.floats(&norm.bias)?)), silu })
    }

    /// A reader for one vector of channels, from `at` on, in one image.
    #[inline(always)]
    pub fn channels<I: Isa>(self, isa: I, image: usize, at: usize) -> Channels<'a, I> {
        let channels = self.image_shape.channels;
        let mut norm = None;
        if let Some((terms, biases)) = self.norm {
            let (means, factors) = row_of(terms, 2 * channels, image).split_at(channels);
            norm = Some([load(isa, means, at), load(isa, factors, at), load(isa, biases, at)]);
        }
        let image = row_of(self.images, self.image_shape.elements(), image);
        Channels { isa, image, channels, at, norm, silu: self.silu }
    }

    pub fn write_to<I: Isa>(self, step: &Step<I>, out: &mut [f32]) {
        let ImageShape { height, width, channels } = self.image_shape;
        step.for_rows(
            out,
            width * channels,
            #[inline(always)]
            |row, out| {
                for (x, out) in out.chunks_mut(channels).enumerate() {
                    for at in vector_starts(channels) {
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
