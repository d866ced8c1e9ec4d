//! Convolution as implicit GEMM. A filter is an ordinary f32 weight, a panel of output channels by
//! a column for each tap and input channel.

use bytemuck::cast_slice;
use quantmill_graph::{ConvWindow, Convolution, ImageShape, Precision, Result};

use super::norm::Activated;
use super::winograd;
use crate::isa::{Floats, Isa, LANES, Lanes};
use crate::kernels::floats::{Strided, TILE_ROWS, multiply};
use crate::kernels::vector::{load, store, vector_starts};
use crate::memory::{Disjoint, HostBuffer};
use crate::step::Step;
use crate::weight::PackedWeight;

/// An item is up to this many output pixels by this many panels.
const PIXELS: usize = 8 * TILE_ROWS;
const PANELS: usize = 32;

/// Input channels that are gathered at a time. They stay in the first-level cache.
const DEPTH: usize = 128;

pub fn convolve<'a, I: Isa>(
    step: &Step<'a, I>,
    op: &'a Convolution,
    input: Activated,
    operand: &mut HostBuffer,
    out: &mut [f32],
) -> Result<()> {
    let (image_shape, window) = (step.program.image_shape(op.output), op.filter.window);
    let conv = ConvOperands {
        isa: step.isa,
        input,
        window,
        weight: &*op.filter.weight.storage()?,
        bias: step.optional(op.filter.bias.as_ref())?.unwrap_or_default(),
        residual: op.residual.map(|residual| step.read(residual)),
        image_shape,
        images: out.len() / image_shape.elements(),
        out: Disjoint::new(out),
    };
    match (window.size, window.stride, step.program.precision()) {
        (3, 1, Precision::Fast) => winograd::convolve(step, &conv, operand),
        _ => conv.direct(step),
    }
    Ok(())
}

/// The operands of one convolution.
pub struct ConvOperands<'a, I> {
    pub isa: I,
    pub input: Activated<'a>,
    pub window: ConvWindow,
    pub weight: &'a PackedWeight,
    /// The shape of the output.
    pub image_shape: ImageShape,
    pub images: usize,
    bias: &'a [f32],
    residual: Option<&'a [f32]>,
    out: Disjoint<'a, f32>,
}

impl<I: Isa> ConvOperands<'_, I> {
    /// One panel's columns for one tap.
    #[inline(always)]
    pub fn tap(&self, panel: usize, tap: usize) -> &[Lanes] {
        let channels = self.input.image_shape.channels;
        &cast_slice(self.weight.panel(0, panel))[tap * channels..][..channels]
    }

    /// Adds the bias and the residual, and writes one panel's channels of one pixel. The pixel
    /// index runs across all images.
    ///
    /// # Safety
    ///
    /// No other thread may be writing the same pixel and panel.
    #[inline(always)]
    pub unsafe fn write(&self, pixel: usize, panel: usize, mut sum: I::Floats) {
        let (channels, at) = (self.image_shape.channels, panel * LANES);
        let range = pixel * channels + at..pixel * channels + channels.min(at + LANES);
        if !self.bias.is_empty() {
            sum = sum + load(self.isa, self.bias, at);
        }
        if let Some(residual) = self.residual {
            sum = sum + load(self.isa, residual, range.start);
        }
        // SAFETY: the caller rules out other writers.
        store(sum, unsafe { self.out.part(range) }, 0);
    }

    /// For each tap in turn, gathers what some pixels read and multiplies that by every panel.
    fn direct(&self, step: &Step<I>) {
        let (isa, channels) = (self.isa, self.input.image_shape.channels);
        let (all_pixels, bands) =
            (self.images * self.image_shape.pixels(), self.weight.count().div_ceil(PANELS));
        step.for_each(
            all_pixels.div_ceil(PIXELS) * bands,
            PIXELS * self.weight.shape.columns,
            #[inline(always)]
            |item, scratch| {
                let (pixel, panel) = (item / bands * PIXELS, item % bands * PANELS);
                let pixels = pixel..all_pixels.min(pixel + PIXELS);
                let panels = panel..self.weight.count().min(panel + PANELS);
                let lengths = [DEPTH / LANES, panels.len()].map(|each| each * pixels.len());
                let [patches, sums] = scratch.split(lengths);
                sums.fill([0.0; LANES]);
                for tap in 0..self.window.size.pow(2) {
                    for first in (0..channels).step_by(DEPTH) {
                        let depth = DEPTH.min(channels - first);
                        for (pixel, patch) in pixels.clone().zip(patches.chunks_mut(DEPTH / LANES))
                        {
                            self.gather(pixel, tap, first, &mut patch[..depth.div_ceil(LANES)]);
                        }
                        let rows = Strided { values: patches.as_flattened(), stride: DEPTH };
                        for (panel, sums) in panels.clone().zip(sums.chunks_mut(pixels.len())) {
                            let next =
                                self.tap((panel + 1).min(panels.end - 1), tap)[first..].as_ptr();
                            multiply(
                                isa,
                                &self.tap(panel, tap)[first..][..depth],
                                next.cast(),
                                rows,
                                sums,
                            );
                        }
                    }
                }
                for (row, pixel) in pixels.clone().enumerate() {
                    for (panel, sums) in panels.clone().zip(sums.chunks(pixels.len())) {
                        // SAFETY: no other item has both this pixel and this panel.
                        unsafe { self.write(pixel, panel, isa.load(&sums[row])) };
                    }
                }
            },
        );
    }

    /// The input channels from `first` on that one tap of an output pixel reads.
    #[inline(always)]
    fn gather(&self, pixel: usize, tap: usize, first: usize, patch: &mut [Lanes]) {
        let (window, from, to) = (self.window, self.input.image_shape, self.image_shape);
        let y = window.source(pixel / to.width % to.height, tap / window.size, from.height);
        let x = window.source(pixel % to.width, tap % window.size, from.width);
        let Some((y, x)) = y.zip(x) else { return patch.fill([0.0; LANES]) };
        let image = pixel / to.pixels();
        for (at, out) in vector_starts(DEPTH).zip(patch) {
            let channels = self.input.channels(self.isa, image, first + at);
            *out = channels.read(y * from.width + x).to_array();
        }
    }
}
