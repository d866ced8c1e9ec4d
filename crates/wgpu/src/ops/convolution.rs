//! Convolutions as implicit GEMMs: the matmul kernels gather their input rows from an image as they
//! load them.

use half::f16;
use quantmill_graph::{
    ConvWindow, Convolution, ImageShape, NormActivation, PaddingMode, Precision, Program, Residual,
    Result, Value,
};
use quantmill_quant::{Format, Packed, Shape};
use wgpu::Buffer;

use super::Lowering;
use super::gemm::{Gemm, GemmWeight};
use crate::gpu::Gpu;
use crate::launch::Launch;
use crate::weight::DeviceWeight;

/// Pixels are padded to whole vectors of f16.
const CHANNEL_MULTIPLE: usize = 8;

/// A convolution's weights, with channels padded, and scaled so that f16 can hold them.
#[derive(Clone)]
pub struct DeviceFilter {
    pub weight: DeviceWeight,
    /// What undoes the scaling.
    factor: f32,
}

impl DeviceFilter {
    pub fn load(
        gpu: &Gpu,
        weights: &Packed,
        window: ConvWindow,
        precision: Precision,
    ) -> Result<Self> {
        let (values, taps) = (weights.decode(), window.size * window.size);
        let channels = weights.shape().columns / taps;
        let padded = channels.next_multiple_of(CHANNEL_MULTIPLE);
        let absmax = values.iter().fold(1e-30_f32, |absmax, value| absmax.max(value.abs()));
        let factor = (absmax.log2().floor() - 10.0).exp2();
        let scaled = values.chunks(channels).flat_map(|tap| {
            tap.iter().map(|value| value / factor).chain(std::iter::repeat(0.0)).take(padded)
        });
        let (format, bytes): (_, Vec<u8>) = match precision {
            Precision::Fast => {
                (Format::F16, scaled.flat_map(|it| f16::from_f32(it).to_le_bytes()).collect())
            }
            Precision::Exact => (Format::F32, scaled.flat_map(f32::to_le_bytes).collect()),
        };
        let shape = Shape::matrix(weights.shape().rows, taps * padded);
        let weight = DeviceWeight::load(gpu, &Packed::new(weights.name(), format, shape, bytes)?)?;
        Ok(Self { weight, factor })
    }
}

/// Images packed as a convolution's input.
pub struct PackedImages {
    pub buffer: Buffer,
    grid: ImageShape,
    pixel_vectors: usize,
    /// What they have been multiplied by.
    scale: f32,
}

impl PackedImages {
    /// Fills in `im2col.wgsl`, for results that are multiplied by `factor`.
    pub fn as_input(
        &self,
        launch: Launch,
        window: ConvWindow,
        output: ImageShape,
        factor: f32,
    ) -> Launch {
        (launch.with("IM2COL", true).bind("packed", &self.buffer))
            .with("WIDTH", self.grid.width)
            .with("HEIGHT", self.grid.height)
            .with("PIXEL_VECTORS", self.pixel_vectors)
            .with("ROWS_EACH", output.pixels())
            .with("OUTPUT_SIDE", output.width)
            .with("SIZE", window.size)
            .with("WINDOW_STRIDE", window.stride)
            .with("PADDING", window.padding[0])
            .with("REFLECTS", window.padding_mode == PaddingMode::Reflect)
            .with("REPEAT", 1 + usize::from(window.upsample))
            .with("FACTOR", factor / self.scale)
    }
}

impl Lowering<'_> {
    pub(super) fn convolution(&mut self, op: &Convolution) -> Result<()> {
        let (DeviceFilter { weight, factor }, grid) =
            (self.device.filter_of(&op.filter.weight)?, self.program.image_shape(op.output));
        let packed = self.pack_images(op.input, &op.activation)?;
        let (bias, output) = (self.tensor(op.filter.bias.as_ref())?, self.value(op.output)?);
        let gemm = Gemm {
            residual: op.residual.map(|base| Residual { base, scale: 1.0 }),
            weights: GemmWeight::all_of(&weight, bias.as_ref(), &output),
            ..Gemm::of(&packed.buffer, weight.shape.columns)
        };
        self.tiles(&gemm, self.rows * grid.pixels(), |launch| {
            packed.as_input(launch, op.filter.window, grid, factor)
        })?;
        op.statistics.map_or(Ok(()), |statistics| self.statistics(op.output, statistics))
    }

    pub(super) fn pack_images(
        &mut self,
        input: Value,
        activation: &NormActivation,
    ) -> Result<PackedImages> {
        let (grid, halves) = (self.program.image_shape(input), self.coop_matrices().is_some());
        let channels = grid.channels.next_multiple_of(CHANNEL_MULTIPLE);
        let pixel_words = if halves { channels / 2 } else { channels };
        let buffer = self.temporary("packed images", self.rows * grid.pixels() * pixel_words)?;
        let scale = if activation.norm.is_some() { 1.0 } else { Program::HALF_IMAGE_SCALE };
        let launch =
            self.activation(input, activation, &buffer, ImageShape { channels, ..grid })?;
        self.push(launch.with("HALVES", halves).with("SCALE", scale))?;
        Ok(PackedImages { buffer, grid, pixel_vectors: pixel_words / 4, scale })
    }
}
