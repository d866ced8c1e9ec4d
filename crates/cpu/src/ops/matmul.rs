//! Matrix products, for linear layers, routers and experts alike.
//!
//! Rows are divided into runs that fit in the cache and meet one matrix of a stack. One job norms
//! and rounds them; in the next, an item is one run times one panel, finished in registers. With
//! adapters, a job between the two shrinks each row, and every item expands its own panel.

use std::ops::Range;
use std::sync::Arc;

use quantmill_graph::{Activation, Epilogue, Linear, Precision, Projection, Result};

use super::Results;
use crate::isa::{BLOCK, Block, Floats, Isa, LANES, Lanes};
use crate::kernels::floats::{Panel, Strided, TILE_ROWS};
use crate::kernels::int8;
use crate::kernels::lora::{AMOUNTS, Pools};
use crate::kernels::vector::{Norm, Normed, gated, load, store};
use crate::memory::{Disjoint, Memory};
use crate::step::{Step, row_of};
use crate::weight::{Layout, Panels, Spans};
use crate::workspace::{Needs, Workspace, size};

/// The most rows in a run. Their sums stay in the first-level cache.
const RUN_ROWS: usize = 22 * TILE_ROWS;

/// Adjacent rows that are worked on together.
#[derive(Clone)]
pub struct Run {
    /// What they have in common: a matrix of the stack, or in attention a sequence.
    pub owner: usize,
    pub rows: Range<usize>,
}

impl Run {
    /// Divides rows into the fewest runs, of about equal length.
    pub fn divide(owner: usize, rows: Range<usize>) -> impl Iterator<Item = Self> {
        let length = rows.len().div_ceil(rows.len().div_ceil(RUN_ROWS).max(1));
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

/// One weight of a product, and where its results go.
pub struct Factor<'a> {
    weight: Arc<Panels>,
    bias: Option<&'a [f32]>,
    pools: Option<Pools<'a>>,
    output: Disjoint<'a, f32>,
}

impl<'a> Factor<'a> {
    pub fn new<'s: 'a, I: Isa>(
        step: &Step<'s, I>,
        projection: &'s Projection,
        output: &'a mut [f32],
    ) -> Result<Self> {
        let Projection { weight, bias, lora } = projection;
        let (bias, pools) = (step.optional(bias.as_ref())?, step.pools(lora.as_ref(), weight)?);
        Ok(Self { weight: weight.storage()?, bias, pools, output: Disjoint::new(output) })
    }
}

/// The input of a product, as one of its factors needs it.
pub struct Operand {
    /// Normed, and perhaps rounded.
    pub input: Memory,
    /// What the rows that have an adapter shrink to.
    pub amounts: Memory,
}

/// What becomes of the sums.
#[derive(Clone, Copy)]
pub enum Finish<'a> {
    /// Each factor's go to its output.
    Store,
    /// `activation(first) * second` goes to the first factor's output.
    Gate(Activation),
    /// `base + scale * only`
    Add { base: &'a [f32], scale: f32 },
}

/// `finish(norm(input) weightᵀ + bias + low-rank term)` for some weights of one width.
pub struct Product<'a> {
    pub input: &'a [f32],
    /// The row of the input that each row is, if not its own.
    pub sources: Option<&'a [u32]>,
    pub norm: Option<Norm<'a>>,
    /// The adapter of each row.
    pub adapter: &'a (dyn Fn(usize) -> Option<usize> + Sync),
    /// In row order, without gaps.
    pub runs: &'a [Run],
    pub factors: &'a [Factor<'a>],
    pub finish: Finish<'a>,
    pub precision: Precision,
}

pub fn needs(rows: usize, width: usize, rank: usize) -> Needs {
    let row_bytes = (4 * width).max(width.div_ceil(BLOCK) * size_of::<Block>());
    let runs = rows.div_ceil(RUN_ROWS);
    let (operand_bytes, amount_floats) = (size([rows, row_bytes]), size([rows, rank]));
    Needs { operand_bytes, amount_floats, runs, ..Needs::default() }
}

pub fn linear<'a, I: Isa>(
    step: &Step<'a, I>,
    workspace: &mut Workspace,
    op: &'a Linear,
    [first, second, third]: Results,
) -> Result<()> {
    // Slots past the last projection repeat it, and go unused.
    let factor = |index: usize, output| -> Result<_> {
        let projection = &op.projections[index.min(op.projections.len() - 1)];
        Factor::new(step, projection, output)
    };
    let factors = [factor(0, first)?, factor(1, second)?, factor(2, third)?];
    let input = step.read(op.input);
    workspace.runs.clear();
    workspace.runs.extend(Run::divide(0, 0..input.len() / step.width(op.input)));
    let product = Product {
        input,
        sources: None,
        norm: step.norm(op.norm.as_ref())?,
        adapter: &|row| step.adapter(op.input, row),
        runs: &workspace.runs,
        factors: &factors[..op.projections.len()],
        finish: match op.epilogue {
            Epilogue::Separate(_) => Finish::Store,
            Epilogue::Gate { activation, .. } => Finish::Gate(activation),
            Epilogue::Add { residual, .. } => {
                Finish::Add { base: step.read(residual.base), scale: residual.scale }
            }
        },
        precision: step.program.precision(),
    };
    product.run(step, &mut workspace.operands);
    Ok(())
}

impl Product<'_> {
    pub fn run<I: Isa>(&self, step: &Step<I>, operands: &mut [Operand]) {
        for (index, (factor, operand)) in self.factors.iter().zip(operands.iter_mut()).enumerate() {
            if self.operand_of(index) == index {
                self.prepare(step, &factor.weight, &mut operand.input);
            }
            if let Some(pools) = factor.pools {
                self.shrink(step, pools, &mut operand.amounts);
            }
        }
        let outputs = if matches!(self.finish, Finish::Gate(_)) { 1 } else { self.factors.len() };
        let counts = self.factors[..outputs].iter().map(|factor| factor.weight.count());
        let panels: usize = counts.sum();
        let (isa, operands) = (step.isa, &*operands);
        step.for_each(
            self.runs.len() * panels,
            self.width() * LANES,
            #[inline(always)]
            |item, scratch| {
                let (run, mut factor, mut panel) = (&self.runs[item / panels], 0, item % panels);
                while panel >= self.factors[factor].weight.count() {
                    panel -= self.factors[factor].weight.count();
                    factor += 1;
                }
                let [sums, ups] = scratch.carve([run.rows.len(); 2]);
                self.multiply(isa, operands, run, factor, panel, sums);
                if matches!(self.finish, Finish::Gate(_)) {
                    self.multiply(isa, operands, run, 1, panel, ups);
                }
                self.write(isa, run, &self.factors[factor], panel, sums, ups);
            },
        );
    }

    fn width(&self) -> usize {
        self.factors[0].weight.shape.columns
    }

    fn rows(&self) -> usize {
        self.runs.last().map_or(0, |run| run.rows.end)
    }

    fn run_of(&self, row: usize) -> &Run {
        &self.runs[self.runs.partition_point(|run| run.rows.end <= row)]
    }

    /// The structure of a weight, if it meets the input as int8.
    fn int8_spans(&self, weight: &Panels) -> Option<Spans> {
        match (weight.layout, self.precision) {
            (Layout::Quantised(spans), Precision::Fast) => Some(spans),
            _ => None,
        }
    }

    /// The first factor that takes the input in the same form as this one. Column factors go into
    /// the input before it is rounded, so a weight that has them shares with no other.
    fn operand_of(&self, factor: usize) -> usize {
        let form = |index: usize| {
            let weight = &self.factors[index].weight;
            self.int8_spans(weight).map(|_| weight.column_factors(0).map(|_| index))
        };
        (0..factor).find(|&earlier| form(earlier) == form(factor)).unwrap_or(factor)
    }

    /// Writes the input as `weight` needs it: rows of floats, or for each run the blocks of its
    /// rows, interleaved.
    fn prepare<I: Isa>(&self, step: &Step<I>, weight: &Panels, operand: &mut Memory) {
        let (isa, width, rows) = (step.isa, self.width(), self.rows());
        if self.int8_spans(weight).is_none() {
            return step.for_rows(
                &mut operand.as_mut_slice()[..rows * width],
                width,
                #[inline(always)]
                |row, out| self.row(isa, row).write_to(isa, out),
            );
        }
        let (count, blocks) = (width.div_ceil(BLOCK), Disjoint::new(operand.as_mut_slice()));
        step.for_each(
            rows,
            width,
            #[inline(always)]
            |row, _| {
                let run = self.run_of(row);
                let (input, factors) = (self.row(isa, row), weight.column_factors(run.owner));
                for block in 0..count {
                    let (low, high) = (block * BLOCK, block * BLOCK + LANES);
                    let mut x = [input.load(isa, low), input.load(isa, high)];
                    if let Some(factors) = factors {
                        x = [x[0] * load(isa, factors, low), x[1] * load(isa, factors, high)];
                    }
                    let at = run.rows.start * count + block * run.rows.len() + row - run.rows.start;
                    // SAFETY: every row and block has a place of its own.
                    (unsafe { blocks.part(at..at + 1) })[0] = int8::round(isa, x);
                }
            },
        );
    }

    /// Writes the amounts of each row that has an adapter.
    fn shrink<I: Isa>(&self, step: &Step<I>, pools: Pools, amounts: &mut Memory) {
        let (isa, rank) = (step.isa, pools.rank);
        step.for_costly_rows(
            &mut amounts.as_mut_slice()[..self.rows() * rank],
            AMOUNTS,
            AMOUNTS * self.width(),
            #[inline(always)]
            |item, amounts| {
                let (row, first) = (item * AMOUNTS / rank, item * AMOUNTS % rank);
                if let Some(adapter) = (self.adapter)(row) {
                    let term = pools.term(adapter, self.run_of(row).owner);
                    amounts.copy_from_slice(&term.shrink(isa, self.row(isa, row), first));
                }
            },
        );
    }

    /// Adds one panel of their low-rank terms to a run's sums. Neighbours that share an adapter go
    /// together.
    #[inline(always)]
    fn expand<I: Isa>(
        &self,
        isa: I,
        pools: Pools,
        amounts: &[f32],
        run: &Run,
        panel: usize,
        mut sums: &mut [Lanes],
    ) {
        while !sums.is_empty() {
            let first = run.rows.end - sums.len();
            let adapter = (self.adapter)(first);
            let alike = (first..run.rows.end).take_while(|&row| (self.adapter)(row) == adapter);
            let own;
            (own, sums) = sums.split_at_mut(alike.count());
            if let Some(adapter) = adapter {
                let amounts = &amounts[first * pools.rank..];
                pools.term(adapter, run.owner).expand(isa, panel, amounts, own);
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
        operands: &[Operand],
        run: &Run,
        factor: usize,
        panel: usize,
        sums: &mut [Lanes],
    ) {
        let (Factor { weight, bias, pools, .. }, width) = (&self.factors[factor], self.width());
        let operand = &operands[self.operand_of(factor)].input;
        sums.fill(
            load(isa, bias.unwrap_or(&[0.0; LANES]), bias.map_or(0, |_| panel * LANES)).to_array(),
        );
        if let Some(spans) = self.int8_spans(weight) {
            let blocks = &operand.as_slice()[run.rows.start * width.div_ceil(BLOCK)..];
            int8::multiply(isa, spans, weight.panel(run.owner, panel), blocks, sums);
        } else {
            let values = &operand.as_slice()[run.rows.start * width..];
            let panel = Panel { weight, matrix: run.owner, index: panel };
            panel.multiply(isa, Strided { values, stride: width }, sums);
        }
        if let Some(pools) = *pools {
            self.expand(isa, pools, operands[factor].amounts.as_slice(), run, panel, sums);
        }
    }

    #[inline(always)]
    fn write<I: Isa>(
        &self,
        isa: I,
        run: &Run,
        factor: &Factor,
        panel: usize,
        sums: &[Lanes],
        ups: &[Lanes],
    ) {
        let height = factor.weight.shape.rows;
        let (first, end) = (panel * LANES, height.min((panel + 1) * LANES));
        for ((row, sum), up) in run.rows.clone().zip(sums).zip(ups) {
            let (cells, sum) = (row * height + first..row * height + end, isa.load(sum));
            let result = match self.finish {
                Finish::Store => sum,
                Finish::Gate(activation) => gated(isa, activation, sum, isa.load(up)),
                Finish::Add { base, scale } => {
                    sum.mul_add(isa.splat(scale), load(isa, &base[cells.clone()], 0))
                }
            };
            // SAFETY: no other item has both this run's rows and this panel's columns.
            store(result, unsafe { factor.output.part(cells) }, 0);
        }
    }
}
