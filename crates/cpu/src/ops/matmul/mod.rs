//! Matrix multiplication, for linear layers, routers and experts alike.
//!
//! Input rows are divided into chunks that fit in the cache, and each chunk is multiplied by one
//! matrix of a stack. A first job applies the norm and quantises the rows. In the second, a work
//! item is one chunk times one panel, epilogue included. With LoRA, a job between the two runs the
//! shrink stage, and each item runs the expand stage for its own panel.

mod input;

use std::ops::Range;
use std::sync::Arc;

use quantmill_graph::{Activation, Epilogue, Linear, Precision, Projection, Result};
use quantmill_quant::{FP8_BLOCK, Float};

use super::OutputSlices;
use crate::isa::{ActivationBlock, BLOCK, Floats, INT16_BLOCK, Int16Block, Isa, LANES, Lanes};
use crate::kernels::floats::{Panel, Strided, TILE_ROWS};
use crate::kernels::fp8::Fp8Panel;
use crate::kernels::lora::{LoraFactors, SHRINK_RANKS};
use crate::kernels::vector::{NormParams, Normed, gated, load, store};
use crate::kernels::{int8, int16};
use crate::memory::{Disjoint, HostBuffer};
use crate::step::{Step, row_of};
use crate::thread_pool::ThreadPool;
use crate::weight::{PackedWeight, PanelLayout, QuantLayout};
use crate::workspace::{Workspace, WorkspaceSize, saturating_product};

/// The most rows in a chunk. Their accumulators stay in the L1 cache.
const CHUNK_ROWS: usize = 22 * TILE_ROWS;

/// Adjacent rows that are worked on together.
#[derive(Clone)]
pub struct RowChunk {
    /// What they have in common: a matrix of the stack, or in attention a sequence.
    pub owner: usize,
    pub rows: Range<usize>,
}

impl RowChunk {
    /// Divides rows into the fewest chunks, of about equal length.
    pub fn divide(owner: usize, rows: Range<usize>) -> impl Iterator<Item = Self> {
        let length = rows.len().div_ceil(rows.len().div_ceil(CHUNK_ROWS).max(1));
        Self::of_length(length.max(1).next_multiple_of(2 * TILE_ROWS), owner, rows)
    }

    pub fn of_length(
        length: usize,
        owner: usize,
        rows: Range<usize>,
    ) -> impl Iterator<Item = Self> {
        let end = rows.end;
        rows.step_by(length).map(move |start| Self { owner, rows: start..end.min(start + length) })
    }
}

/// One weight of a matmul, with its bias, its LoRA factors and its output.
pub struct MatmulWeight<'a> {
    weight: Arc<PackedWeight>,
    bias: Option<&'a [f32]>,
    lora: Option<LoraFactors<'a>>,
    output: Disjoint<'a, f32>,
}

impl<'a> MatmulWeight<'a> {
    pub fn new<'s: 'a, I: Isa>(
        step: &Step<'s, I>,
        projection: &'s Projection,
        output: &'a mut [f32],
    ) -> Result<Self> {
        let Projection { weight, bias, lora } = projection;
        let (bias, lora) = (step.optional(bias.as_ref())?, step.lora(lora.as_ref(), weight)?);
        Ok(Self { weight: weight.storage()?, bias, lora, output: Disjoint::new(output) })
    }
}

/// The input of a matmul, in the form that one of its weights needs.
pub struct MatmulInput {
    /// The rows after the norm, as f32 or as blocks of integers.
    pub input: HostBuffer,
    /// The result of the LoRA shrink stage, for rows that have an adapter.
    pub shrunk: HostBuffer,
}

/// The kernel that multiplies by a weight.
#[derive(Clone, Copy)]
enum Kernel {
    Floats,
    Int16(Float),
    /// int16 too, on blocks of [`FP8_BLOCK`] columns. `block` columns of the weight share a scale.
    Fp8 {
        block: usize,
    },
    Int8(QuantLayout),
}

impl Kernel {
    fn of<I: Isa>(weight: &PackedWeight, precision: Precision) -> Self {
        let takes_int16 = I::HAS_INT16_DOT && weight.shape.columns.is_multiple_of(2);
        match (weight.layout, precision) {
            (PanelLayout::Quantised(quant), Precision::Fast) => Self::Int8(quant),
            (PanelLayout::Floats(float), Precision::Fast) if takes_int16 => Self::Int16(float),
            (PanelLayout::Fp8 { block }, Precision::Fast) if I::HAS_INT16_DOT => {
                Self::Fp8 { block }
            }
            _ => Self::Floats,
        }
    }
}

/// Computes what a weight's kernel needs besides its panels, unless that has been done.
pub fn prepare_weight<I: Isa>(
    isa: I,
    pool: &ThreadPool,
    weight: &PackedWeight,
    precision: Precision,
) {
    let Kernel::Int16(float) = Kernel::of::<I>(weight, precision) else { return };
    weight.int16_scales.get_or_init(|| {
        let (count, mut all) =
            (weight.count(), vec![[0.0; LANES]; weight.shape.stack * weight.count()]);
        let (panels, scales) = (all.len(), Disjoint::new(&mut all));
        pool.run(panels, true, &|panels, _| {
            // SAFETY: each item has a panel of its own.
            for (scales, index) in unsafe { scales.part(panels.clone()) }.iter_mut().zip(panels) {
                let panel = weight.panel(index / count, index % count);
                *scales = int16::row_scales(isa, float, panel);
            }
        });
        all
    });
}

/// What is done to the accumulators before they are stored.
#[derive(Clone, Copy)]
pub enum MatmulEpilogue<'a> {
    /// Each weight's result goes to its own output.
    Store,
    /// Likewise, but in the row that the input was gathered from. No two may have the same source.
    StoreAtSource,
    /// `activation(only)`
    Activate(Activation),
    /// `activation(first) * second` goes to the first weight's output.
    Gate(Activation),
    /// `base + scale * only`
    Add { base: &'a [f32], scale: f32 },
}

/// `epilogue(norm(input) weightᵀ + bias + LoRA term)`, for up to four weights that share an input.
pub struct Matmul<'a> {
    pub input: &'a [f32],
    /// The input row that each row is gathered from. With `None`, rows are taken in order.
    pub sources: Option<&'a [u32]>,
    pub norm: Option<NormParams<'a>>,
    /// The adapter of each row.
    pub adapter: &'a (dyn Fn(usize) -> Option<usize> + Sync),
    /// The chunks, which cover all rows in order.
    pub chunks: &'a [RowChunk],
    pub weights: &'a [MatmulWeight<'a>],
    pub epilogue: MatmulEpilogue<'a>,
    pub precision: Precision,
}

pub fn workspace_size(rows: usize, width: usize, rank: usize) -> WorkspaceSize {
    let row_bytes = (4 * width)
        .max(width.div_ceil(BLOCK) * size_of::<ActivationBlock>())
        .max(width.div_ceil(FP8_BLOCK) * size_of::<Int16Block>());
    let chunks = rows.div_ceil(CHUNK_ROWS);
    let (operand_bytes, shrunk_floats) =
        (saturating_product([rows, row_bytes]), saturating_product([rows, rank]));
    WorkspaceSize { operand_bytes, shrunk_floats, chunks, ..WorkspaceSize::default() }
}

pub fn linear<'a, I: Isa>(
    step: &Step<'a, I>,
    workspace: &mut Workspace,
    op: &'a Linear,
    [first, second, third, fourth]: OutputSlices,
) -> Result<()> {
    // Slots past the last projection repeat it, and go unused.
    let weight = |index: usize, output| -> Result<_> {
        let projection = &op.projections[index.min(op.projections.len() - 1)];
        MatmulWeight::new(step, projection, output)
    };
    let weights = [weight(0, first)?, weight(1, second)?, weight(2, third)?, weight(3, fourth)?];
    let input = step.read(op.input);
    workspace.chunks.clear();
    workspace.chunks.extend(RowChunk::divide(0, 0..input.len() / step.width(op.input)));
    let matmul = Matmul {
        input,
        sources: None,
        norm: step.norm(op.norm.as_ref())?,
        adapter: &|row| step.adapter(op.input, row),
        chunks: &workspace.chunks,
        weights: &weights[..op.projections.len()],
        epilogue: match op.epilogue {
            Epilogue::Separate(_) => MatmulEpilogue::Store,
            Epilogue::Gate { activation, .. } => MatmulEpilogue::Gate(activation),
            Epilogue::Add { residual, .. } => {
                MatmulEpilogue::Add { base: step.read(residual.base), scale: residual.scale }
            }
        },
        precision: step.program.precision(),
    };
    matmul.run(step, &mut workspace.operands);
    Ok(())
}

impl Matmul<'_> {
    pub fn run<I: Isa>(&self, step: &Step<I>, operands: &mut [MatmulInput]) {
        for (index, (projection, operand)) in
            self.weights.iter().zip(operands.iter_mut()).enumerate()
        {
            if self.operand_of::<I>(index) == index {
                self.prepare(step, &projection.weight, &mut operand.input);
            }
            if let Some(lora) = projection.lora {
                self.shrink(step, lora, &mut operand.shrunk);
            }
        }
        let outputs =
            if matches!(self.epilogue, MatmulEpilogue::Gate(_)) { 1 } else { self.weights.len() };
        let counts = self.weights[..outputs].iter().map(|projection| projection.weight.count());
        let panels: usize = counts.sum();
        let (isa, operands) = (step.isa, &*operands);
        step.for_each(
            self.chunks.len() * panels,
            self.width() * LANES,
            #[inline(always)]
            |item, scratch| {
                let (chunk, mut weight_index, mut panel) =
                    (&self.chunks[item / panels], 0, item % panels);
                while panel >= self.weights[weight_index].weight.count() {
                    panel -= self.weights[weight_index].weight.count();
                    weight_index += 1;
                }
                let [sums, ups] = scratch.split([chunk.rows.len(); 2]);
                self.multiply(isa, operands, chunk, weight_index, panel, sums);
                if matches!(self.epilogue, MatmulEpilogue::Gate(_)) {
                    self.multiply(isa, operands, chunk, 1, panel, ups);
                }
                self.write(isa, chunk, &self.weights[weight_index], panel, sums, ups);
            },
        );
    }

    fn width(&self) -> usize {
        self.weights[0].weight.shape.columns
    }

    fn rows(&self) -> usize {
        self.chunks.last().map_or(0, |chunk| chunk.rows.end)
    }

    fn chunk_of(&self, row: usize) -> &RowChunk {
        &self.chunks[self.chunks.partition_point(|chunk| chunk.rows.end <= row)]
    }

    /// Runs the LoRA shrink stage for each row that has an adapter.
    fn shrink<I: Isa>(&self, step: &Step<I>, lora: LoraFactors, shrunk: &mut HostBuffer) {
        let (isa, rank) = (step.isa, lora.rank);
        step.for_rows_with_cost(
            &mut shrunk.as_mut_slice()[..self.rows() * rank],
            SHRINK_RANKS,
            SHRINK_RANKS * self.width(),
            #[inline(always)]
            |item, shrunk| {
                let (row, first) = (item * SHRINK_RANKS / rank, item * SHRINK_RANKS % rank);
                if let Some(adapter) = (self.adapter)(row) {
                    let pair = lora.pair(adapter, self.chunk_of(row).owner);
                    shrunk.copy_from_slice(&pair.shrink(isa, self.row(isa, row), first));
                }
            },
        );
    }

    /// Runs the LoRA expand stage for one panel of a chunk. Adjacent rows with the same adapter are
    /// multiplied together.
    #[inline(always)]
    fn expand<I: Isa>(
        &self,
        isa: I,
        lora: LoraFactors,
        shrunk: &[f32],
        chunk: &RowChunk,
        panel: usize,
        mut sums: &mut [Lanes],
    ) {
        while !sums.is_empty() {
            let first = chunk.rows.end - sums.len();
            let adapter = (self.adapter)(first);
            let alike = (first..chunk.rows.end).take_while(|&row| (self.adapter)(row) == adapter);
            let own;
            (own, sums) = sums.split_at_mut(alike.count());
            if let Some(adapter) = adapter {
                let shrunk = &shrunk[first * lora.rank..];
                lora.pair(adapter, chunk.owner).expand(isa, panel, shrunk, own);
            }
        }
    }

    #[inline(always)]
    fn row<I: Isa>(&self, isa: I, row: usize) -> Normed<'_> {
        let source = self.sources.map_or(row, |sources| sources[row] as usize);
        Normed::new(isa, row_of(self.input, self.width(), source), self.norm)
    }

    #[inline(always)]
    fn multiply<I: Isa>(
        &self,
        isa: I,
        operands: &[MatmulInput],
        chunk: &RowChunk,
        weight_index: usize,
        panel: usize,
        sums: &mut [Lanes],
    ) {
        let (MatmulWeight { weight, bias, lora, .. }, width) =
            (&self.weights[weight_index], self.width());
        let operand = &operands[self.operand_of::<I>(weight_index)].input;
        sums.fill(match bias {
            Some(stack) => {
                load(isa, row_of(stack, weight.shape.rows, chunk.owner), panel * LANES).to_array()
            }
            None => [0.0; LANES],
        });
        let first = if self.has_one_row() { 0 } else { chunk.rows.start };
        let bytes = weight.panel(chunk.owner, panel);
        match Kernel::of::<I>(weight, self.precision) {
            Kernel::Int8(quant) => {
                let blocks = &operand.as_slice()[first * width.div_ceil(BLOCK)..];
                int8::multiply(isa, quant, bytes, blocks, sums);
            }
            Kernel::Int16(float) => {
                let blocks = &operand.as_slice()[first * width.div_ceil(INT16_BLOCK)..];
                let scales = weight.int16_scales.get().expect("compiling prepares every weight");
                let scales = &scales[chunk.owner * weight.count() + panel];
                int16::multiply(isa, float, bytes, scales, blocks, sums);
            }
            Kernel::Fp8 { block } => {
                let blocks = &operand.as_slice()[first * width.div_ceil(FP8_BLOCK)..];
                Fp8Panel::new(bytes, width, block).multiply(isa, blocks, sums);
            }
            Kernel::Floats => {
                let values = &operand.as_slice()[first * width..];
                let panel = Panel { weight, matrix: chunk.owner, index: panel };
                panel.multiply(isa, Strided { values, stride: width }, sums);
            }
        }
        if let Some(lora) = *lora {
            self.expand(isa, lora, operands[weight_index].shrunk.as_slice(), chunk, panel, sums);
        }
    }

    #[inline(always)]
    fn write<I: Isa>(
        &self,
        isa: I,
        chunk: &RowChunk,
        projection: &MatmulWeight,
        panel: usize,
        sums: &[Lanes],
        ups: &[Lanes],
    ) {
        let height = projection.weight.shape.rows;
        let (first, end) = (panel * LANES, height.min((panel + 1) * LANES));
        for ((row, sum), up) in chunk.rows.clone().zip(sums).zip(ups) {
            let row = match (self.epilogue, self.sources) {
                (MatmulEpilogue::StoreAtSource, Some(sources)) => sources[row] as usize,
                _ => row,
            };
            let (range, sum) = (row * height + first..row * height + end, isa.load(sum));
            let result = match self.epilogue {
                MatmulEpilogue::Store | MatmulEpilogue::StoreAtSource => sum,
                MatmulEpilogue::Activate(activation) => gated(isa, activation, sum, isa.splat(1.0)),
                MatmulEpilogue::Gate(activation) => gated(isa, activation, sum, isa.load(up)),
                MatmulEpilogue::Add { base, scale } => {
                    sum.mul_add(isa.splat(scale), load(isa, &base[range.clone()], 0))
                }
            };
            // SAFETY: no other item has both this chunk's rows and this panel's columns.
            store(result, unsafe { projection.output.part(range) }, 0);
        }
    }
}
