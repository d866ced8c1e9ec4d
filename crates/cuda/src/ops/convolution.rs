//! Convolutions: the order of a filter's weights, and the choice of kernel.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{
    ConvWindow, Convolution, Element, ImageShape, NormActivation, PaddingMode, Precision, Result,
};
use quantmill_quant::{Format, Packed, Shape};

use super::images::{Elements, GroupNorm, Image, Sides, image_kernel};
use super::{LaunchHeader, Lowering};
use crate::driver::Address;
use crate::hardware::Hardware;
use crate::kernel::{Kernel, Wgmma};
use crate::layout::{Codec, Matrix, STRIP_ROWS, TILE_COLUMNS};

/// These two mirror kernels/convolution_tile.cuh.
const TILE_STRIPS: usize = 8;
const TILE_WIDTH: usize = 8;
/// Patches in shared memory: being copied, being activated, and being read by either warpgroup.
const MAX_STAGES: usize = 4;
/// Warps in a block of the exact kernel, and pixels for each.
const EXACT_WARPS: usize = 8;
const EXACT_PIXELS: usize = 8;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: LaunchHeader,
    filter: Matrix,
    from: Sides,
    to: Sides,
    norm: GroupNorm,
    input: Address,
    residual: Address,
    bias: Address,
    output: Address,
    moments: Address,
}

/// The side of the filter that kernels see, and how many such filters there are. Upsampling
/// followed by a 3x3 filter is folded into four 2x2 filters.
fn folding(window: ConvWindow) -> (usize, usize) {
    if window.upsample { (2, 4) } else { (window.size, 1) }
}

/// Reorders a filter into the stack of matrices that kernels/convolution.cuh reads: for each 64
/// input channels, one weight tile per tap, phase by phase.
pub fn arrange_filter(weights: &Packed, window: ConvWindow) -> Result<Packed<'static>> {
    let (shape, (size, stack), stride) = (weights.shape(), folding(window), window.stride);
    let channels = shape.columns / (window.size * window.size);
    let mut taps: Vec<_> = (0..size * size).collect();
    taps.sort_by_key(|tap| (tap / size % stride, tap % size % stride));

    let (decoded, mut arranged) = (weights.decode(), Vec::<f32>::new());
    for parity in 0..stack {
        for row in decoded.chunks(shape.columns) {
            let folded = window.upsample.then(|| ConvWindow::folded(row, [parity / 2, parity % 2]));
            let row = folded.as_deref().unwrap_or(row);
            for first in (0..channels).step_by(TILE_COLUMNS) {
                for tap in &taps {
                    arranged
                        .extend(&row[tap * channels..][first..channels.min(first + TILE_COLUMNS)]);
                    arranged.resize(arranged.len().next_multiple_of(TILE_COLUMNS), 0.0);
                }
            }
        }
    }
    let shape = Shape {
        stack,
        rows: shape.rows,
        columns: taps.len() * channels.next_multiple_of(TILE_COLUMNS),
    };
    Ok(Packed::new(weights.name(), Format::F32, shape, bytemuck::cast_slice(&arranged).to_vec())?)
}

/// Everything that selects a convolution's kernel.
#[derive(Clone, Copy)]
pub struct Variant {
    pub window: ConvWindow,
    pub from: ImageShape,
    pub to: ImageShape,
    pub elements: Elements,
    pub with_moments: bool,
}

impl Variant {
    fn describe_to(self, kernel: Kernel) -> Kernel {
        (self.elements.describe_to(kernel))
            .define("SIZE", folding(self.window).0)
            .define("STRIDE", self.window.stride)
            .define("PADDING", self.window.padding[0])
            .define("REFLECT", self.window.padding_mode == PaddingMode::Reflect)
            .define("UPSAMPLE", u8::from(self.window.upsample))
    }

    /// The output's height and width, or those of one parity of it.
    fn sides(self) -> [usize; 2] {
        [self.to.height, self.to.width].map(|side| side >> u8::from(self.window.upsample))
    }

    fn tile_rows(self, hardware: Hardware) -> usize {
        if hardware.wgmma && self.sides()[0] > 16 { 32 } else { 16 }
    }

    /// The number of pixel tiles in one image.
    fn tiles(self, hardware: Hardware) -> usize {
        let [height, width] = self.sides();
        folding(self.window).1
            * height.div_ceil(self.tile_rows(hardware))
            * width.div_ceil(TILE_WIDTH)
    }

    /// The tensor-core kernel, and its shared memory in bytes.
    pub fn fast(self, hardware: Hardware) -> (Kernel, usize) {
        let (rows, halo) =
            (self.tile_rows(hardware), folding(self.window).0.div_ceil(self.window.stride) - 1);
        let [height, width] = self.sides();
        let patch_bytes = 128 * (((TILE_WIDTH + halo) * (rows + halo)) | 1);
        let (kernel, shared_bytes) = if hardware.wgmma {
            let stages = (hardware.shared_bytes / (patch_bytes + 16)).min(MAX_STAGES);
            let kernel =
                image_kernel::<Args>("convolution_wgmma", 4 + TILE_STRIPS).define("STAGES", stages);

            (kernel.wgmma(TILE_WIDTH * rows, Wgmma::Plain), stages * (patch_bytes + 16))
        } else {
            (image_kernel::<Args>("convolution_mma", TILE_STRIPS), patch_bytes)
        };
        let kernel = (self.describe_to(kernel))
            .define("TILE_ROWS", rows)
            .define("WITH_MOMENTS", self.with_moments)
            .define(
                "WHOLE_TILES",
                [(height, rows), (width, TILE_WIDTH), (self.to.channels, STRIP_ROWS)]
                    .iter()
                    .all(|(side, tile)| side.is_multiple_of(*tile)),
            )
            .define("EVEN_OUTPUTS", self.to.channels.is_multiple_of(2));
        (kernel, shared_bytes)
    }

    pub fn exact(self) -> Kernel {
        let kernel = self.describe_to(image_kernel::<Args>("convolution_exact", EXACT_WARPS));
        kernel.define("FORMAT", Codec::of(Format::F32).cpp_type()).define("PIXELS", EXACT_PIXELS)
    }
}

impl Lowering<'_> {
    pub(super) fn convolution(&mut self, op: &Convolution) -> Result<()> {
        let (mut input, output) = (self.image(op.input)?, self.image(op.output)?);
        let residual = op.residual.map(|value| self.image(value)).transpose()?;
        let exact = self.program.precision() == Precision::Exact;
        let mut activation = op.activation.clone();
        // The tensor-core kernels read eight f16s at a time; the exact one does not activate.
        let grid = ImageShape { channels: input.grid.channels.next_multiple_of(8), ..input.grid };
        let readable = if exact { input } else { Image { element: Element::F16, grid, ..input } };
        if readable != input || exact && !activation.is_identity() {
            let converted = self.temporary_image(readable);
            self.map_image(input, &activation, None, converted)?;
            (input, activation) = (converted, NormActivation::default());
        }
        let variant = Variant {
            window: op.filter.window,
            from: input.grid,
            to: output.grid,
            elements: Elements::of(input, &activation, residual, output),
            with_moments: op.statistics.is_some(),
        };
        let args = Args {
            header: LaunchHeader::zeroed(),
            filter: self.matrix(&op.filter.weight)?,
            from: input.sides(),
            to: output.sides(),
            norm: self.group_norm(&activation)?,
            input: input.address,
            residual: residual.map_or(0, |residual| residual.address),
            bias: self.optional(op.filter.bias.as_ref())?,
            output: output.address,
            moments: 0,
        };
        if !exact {
            return self.fast_convolution(op, variant, args, output);
        }
        let [height, width] = variant.sides();
        let blocks = (output.count * height * width).div_ceil(EXACT_WARPS * EXACT_PIXELS);
        self.launch(
            variant.exact(),
            [blocks, args.filter.strips(), folding(variant.window).1],
            args,
        );
        op.statistics.map_or(Ok(()), |statistics| self.statistics(output, statistics))
    }

    fn fast_convolution(
        &mut self,
        op: &Convolution,
        variant: Variant,
        args: Args,
        output: Image,
    ) -> Result<()> {
        let (Variant { window, from, to, .. }, tiles) = (variant, variant.tiles(self.hardware));
        let moments = if variant.with_moments { self.temporary_moments(output, tiles) } else { 0 };
        let work_tiles = output.count * tiles * args.filter.strips().div_ceil(TILE_STRIPS);
        let blocks = if self.hardware.wgmma {
            work_tiles.min(self.hardware.multiprocessors)
        } else {
            work_tiles
        };
        let (kernel, shared_bytes) = variant.fast(self.hardware);
        let label = format!(
            "{0}x{0}{1} {2}>{3} {4}x{5}{6}",
            window.size,
            if window.upsample {
                " up"
            } else if window.stride > 1 {
                " down"
            } else {
                ""
            },
            from.channels,
            to.channels,
            to.width,
            to.height,
            if op.residual.is_some() { " +" } else { "" },
        );
        let flops = 2 * output.count * to.elements() * from.channels * folding(window).0.pow(2);
        let bytes = self.program[op.input].bytes(output.count)
            + self.program[op.output].bytes(output.count);
        self.launch(kernel, [blocks, 1, 1], Args { moments, ..args })
            .shared(shared_bytes)
            .work(&label, bytes, flops);
        op.statistics
            .map_or(Ok(()), |statistics| self.merge_moments(output, moments, tiles, statistics))
    }
}
