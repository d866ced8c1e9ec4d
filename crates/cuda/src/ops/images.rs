//! Ops on images other than convolution. A step's bucket has exactly its number of images.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{
    Element, Error, ImageOp, ImageShape, NormActivation, Precision, Program, Result, Value,
};
use quantmill_quant::{Format, Shape};

use super::epilogue::Epilogue;
use super::gemm::{Gemm, GemmWeight, Input};
use super::{Extent, LaunchHeader, Lowering};
use crate::driver::Address;
use crate::kernel::Kernel;
use crate::layout::{Codec, Matrix, TILE_COLUMNS};

/// The pixels that one thread of group_norm_moments.cu sums.
const RUN_PIXELS: usize = 128;
/// The most scores that attention over pixels holds at once.
const SCORES_AT_ONCE: usize = 32 << 20;

/// Mirrors `ImageShape` in kernels/image.cuh.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Sides([u32; 4]);

/// Mirrors `GroupNorm` in kernels/image.cuh.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct GroupNorm {
    statistics: Address,
    weight: Address,
    bias: Address,
    epsilon: f32,
    groups: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct MapArgs {
    header: LaunchHeader,
    from: Sides,
    to: Sides,
    norm: GroupNorm,
    input: Address,
    addend: Address,
    output: Address,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct MomentsArgs {
    header: LaunchHeader,
    sides: Sides,
    input: Address,
    moments: Address,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct StatisticsArgs {
    header: LaunchHeader,
    moments: Address,
    statistics: Address,
    parts: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct PackArgs {
    header: LaunchHeader,
    matrix: Matrix,
    input: Address,
    /// Elements from one of the matrix's rows to the next, and from one column to the next.
    steps: [u32; 2],
    columns: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SoftmaxArgs {
    header: LaunchHeader,
    scores: Address,
    scale: f32,
    columns: u32,
}

/// Images on the device.
#[derive(Clone, Copy, PartialEq)]
pub struct Image {
    pub address: Address,
    pub grid: ImageShape,
    pub count: usize,
    pub element: Element,
}

impl Image {
    pub fn sides(self) -> Sides {
        let ImageShape { height, width, channels } = self.grid;
        Sides([height, width, channels, self.count].map(|side| side as u32))
    }

    /// The address of one pixel of one image.
    fn pixel(self, image: usize, pixel: usize) -> Address {
        let elements = image * self.grid.elements() + pixel * self.grid.channels;
        self.address + (elements * self.element.bytes()) as Address
    }
}

/// How a kernel's operands are stored, and what it does to its input.
#[derive(Clone, Copy)]
pub struct Elements {
    pub input: Element,
    pub residual: Option<Element>,
    pub output: Element,
    pub normed: bool,
    pub silu: bool,
}

impl Elements {
    pub fn of(
        input: Image,
        activation: &NormActivation,
        residual: Option<Image>,
        output: Image,
    ) -> Self {
        let (normed, silu) = (activation.norm.is_some(), activation.silu);
        let residual = residual.map(|residual| residual.element);
        Self { input: input.element, residual, output: output.element, normed, silu }
    }

    pub fn describe_to(self, kernel: Kernel) -> Kernel {
        kernel
            .define("INPUT", cpp_type(self.input))
            .define("RESIDUAL", cpp_type(self.residual.unwrap_or(self.output)))
            .define("OUTPUT", cpp_type(self.output))
            .define("ADDS", self.residual.is_some())
            .define("NORMED", self.normed)
            .define("SILU", self.silu)
    }
}

fn cpp_type(element: Element) -> &'static str {
    if element == Element::F16 { "u16" } else { "float" }
}

/// A kernel that includes kernels/image.cuh.
pub fn image_kernel<A>(name: &'static str, warps: usize) -> Kernel {
    Kernel::new::<A>(name, warps).define("HALF_SCALE", format!("{:?}f", Program::HALF_IMAGE_SCALE))
}

pub fn map(elements: Elements, upsample: bool) -> Kernel {
    elements
        .describe_to(image_kernel::<MapArgs>("image_map", 8))
        .define("UPSAMPLE", u8::from(upsample))
}

pub fn moments(input: Element) -> Kernel {
    image_kernel::<MomentsArgs>("group_norm_moments", 4)
        .define("INPUT", cpp_type(input))
        .define("PIXELS", RUN_PIXELS)
}

pub fn statistics() -> Kernel {
    image_kernel::<StatisticsArgs>("group_norm_statistics", 32)
}

pub fn pack(input: Element, output: Element) -> Kernel {
    image_kernel::<PackArgs>("pack_image", 4)
        .define("INPUT", cpp_type(input))
        .define("OUTPUT", cpp_type(output))
}

pub fn softmax() -> Kernel {
    Kernel::new::<SoftmaxArgs>("softmax", 32)
}

impl Lowering<'_> {
    pub(super) fn image_op(&mut self, op: &ImageOp) -> Result<()> {
        let plain = NormActivation::default();
        let (input, activation, addend, output) = match *op {
            ImageOp::Convolution(ref op) => return self.convolution(op),
            ImageOp::Statistics { input, output } => {
                return self.statistics(self.image(input)?, output);
            }
            ImageOp::Attention { queries, keys, values, scale, output } => {
                let operands = [self.image(queries)?, self.image(keys)?, self.image(values)?];
                return self.image_attention(operands, scale, self.image(output)?);
            }
            ImageOp::Activate { input, ref activation, output } => {
                (input, activation, None, output)
            }
            ImageOp::Upsample { input, output } => (input, &plain, None, output),
            ImageOp::Add { first, second, output } => {
                (first, &plain, Some(self.image(second)?), output)
            }
        };
        self.map_image(self.image(input)?, activation, addend, self.image(output)?)
    }

    pub(super) fn image(&self, value: Value) -> Result<Image> {
        let (grid, element) = (self.program.image_shape(value), self.program[value].element);
        Ok(Image { address: self.value(value)?, grid, count: self.bucket.images, element })
    }

    /// Allocates workspace for images of the same shape and element type.
    pub(super) fn temporary_image(&mut self, like: Image) -> Image {
        let bytes = like.count * like.grid.elements() * like.element.bytes();
        Image { address: self.temporary(bytes), ..like }
    }

    /// Allocates workspace for `parts` `Moments` per channel.
    pub(super) fn temporary_moments(&mut self, of: Image, parts: usize) -> Address {
        self.temporary(16 * of.count * of.grid.channels * parts)
    }

    pub(super) fn group_norm(&self, activation: &NormActivation) -> Result<GroupNorm> {
        let Some(norm) = &activation.norm else { return Ok(GroupNorm::zeroed()) };
        Ok(GroupNorm {
            statistics: self.value(norm.statistics)?,
            weight: self.tensor(&norm.weight)?,
            bias: self.tensor(&norm.bias)?,
            epsilon: norm.epsilon,
            groups: self.width(norm.statistics) as u32 / 2,
        })
    }

    /// An output larger than the input means 2x nearest-neighbour upsampling.
    pub(super) fn map_image(
        &mut self,
        input: Image,
        activation: &NormActivation,
        addend: Option<Image>,
        output: Image,
    ) -> Result<()> {
        let args = MapArgs {
            header: LaunchHeader::zeroed(),
            from: input.sides(),
            to: output.sides(),
            norm: self.group_norm(activation)?,
            input: input.address,
            addend: addend.map_or(0, |addend| addend.address),
            output: output.address,
        };
        let (grid, kernel) = (
            output.grid,
            map(
                Elements::of(input, activation, addend, output),
                input.grid.height != output.grid.height,
            ),
        );
        let blocks = (grid.width * grid.channels).div_ceil(4 * kernel.threads).min(1024);
        self.launch(kernel, [output.count * grid.height, blocks, 1], args);
        Ok(())
    }

    pub(super) fn statistics(&mut self, input: Image, output: Value) -> Result<()> {
        let (kernel, runs) = (moments(input.element), input.grid.pixels().div_ceil(RUN_PIXELS));
        let moments = self.temporary_moments(input, runs);
        let grid = [input.count * runs, input.grid.channels.div_ceil(kernel.threads), 1];
        let args = MomentsArgs {
            header: LaunchHeader::zeroed(),
            sides: input.sides(),
            input: input.address,
            moments,
        };
        self.launch(kernel, grid, args);
        self.merge_moments(input, moments, runs, output)
    }

    /// Merges `parts` moments per channel into each group's mean and variance.
    pub(super) fn merge_moments(
        &mut self,
        of: Image,
        moments: Address,
        parts: usize,
        output: Value,
    ) -> Result<()> {
        let groups = self.width(output) / 2;
        let parts = (parts * of.grid.channels / groups) as u64;
        let args = StatisticsArgs {
            header: LaunchHeader::zeroed(),
            moments,
            statistics: self.value(output)?,
            parts,
        };
        self.launch(statistics(), [of.count * groups, 1, 1], args);
        Ok(())
    }

    /// Attention over pixels, as two GEMMs per run of queries with the keys and values as weights.
    /// The single head is too wide for flash attention's registers, and a run's scores take only
    /// 128 MiB.
    fn image_attention(
        &mut self,
        [queries, keys, values]: [Image; 3],
        scale: f32,
        output: Image,
    ) -> Result<()> {
        let (pixels, channels) = (output.grid.pixels(), output.grid.channels);
        if pixels > Matrix::MAX_SIDE {
            let what = "the pixel count of attention".into();
            return Err(Error::TooLarge { what, size: pixels, limit: Matrix::MAX_SIDE });
        }
        let [wide_queries, attended] =
            [(); 2].map(|()| self.temporary_image(Image { element: Element::F32, ..output }));
        let run = (SCORES_AT_ONCE / pixels).next_multiple_of(128).min(pixels);
        let (scores, shared) = (self.temporary(4 * run * pixels), self.workspace.mark());
        for image in 0..output.count {
            self.release(shared);
            let keys = self.pack(keys, image, Shape::matrix(pixels, channels), [channels, 1]);
            let values = self.pack(values, image, Shape::matrix(channels, pixels), [1, channels]);
            // Matmuls load weights before `await_inputs`, so another launch must separate them from
            // the packing. This conversion is that launch.
            let one = |of: Image| Image { address: of.pixel(image, 0), count: 1, ..of };
            self.map_image(one(queries), &NormActivation::default(), None, one(wide_queries))?;

            let packed = self.workspace.mark();
            for first in (0..pixels).step_by(run) {
                let extent = Extent::fixed(run.min(pixels - first));
                let gemm = |input, weight| Gemm {
                    input,
                    weights: vec![weight],
                    epilogue: Epilogue::Separate,
                };
                self.release(packed);
                let input = Input::plain(wide_queries.pixel(image, first), channels);
                self.gemm(&gemm(input, GemmWeight { output: scores, ..keys }), extent);
                let args =
                    SoftmaxArgs { header: extent.header, scores, scale, columns: pixels as u32 };
                self.launch(softmax(), [extent.rows, 1, 1], args).work(
                    "",
                    8 * extent.rows * pixels,
                    0,
                );
                self.release(packed);
                let weight = GemmWeight { output: attended.pixel(image, first), ..values };
                self.gemm(&gemm(Input::plain(scores, pixels), weight), extent);
            }
        }
        self.map_image(attended, &NormActivation::default(), None, output)
    }

    fn pack(&mut self, from: Image, image: usize, shape: Shape, steps: [usize; 2]) -> GemmWeight {
        let (format, element) = match self.program.precision() {
            Precision::Fast => (Format::F16, Element::F16),
            Precision::Exact => (Format::F32, Element::F32),
        };
        let layout = Matrix::new(Codec::of(format), shape);
        let matrix = Matrix { start: self.temporary(layout.matrix_bytes as usize), ..layout };
        let args = PackArgs {
            header: LaunchHeader::zeroed(),
            matrix,
            input: from.pixel(image, 0),
            steps: steps.map(|step| step as u32),
            columns: shape.columns as u64,
        };
        let tiles = matrix.strips() * shape.columns.div_ceil(TILE_COLUMNS);
        self.launch(pack(from.element, element), [tiles, 1, 1], args);
        GemmWeight::plain(format, matrix, 0)
    }
}
