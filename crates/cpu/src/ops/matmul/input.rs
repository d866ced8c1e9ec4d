//! The first job of a matmul: applies the norm, and rounds the rows as the kernel needs them.

use bytemuck::Pod;
use quantmill_quant::FP8_BLOCK;

use super::{Kernel, Matmul};
use crate::isa::{BLOCK, INT16_BLOCK, Isa, LANES};
use crate::kernels::vector::{Normed, load};
use crate::kernels::{fp8, int8, int16};
use crate::memory::{Disjoint, HostBuffer};
use crate::step::Step;
use crate::weight::PackedWeight;

impl Matmul<'_> {
    /// The index of the first weight that needs the input in the same form as this one, so that
    /// they can share it. Column factors are multiplied into the input before it is quantised, so a
    /// weight that has them shares with no other.
    pub(super) fn operand_of<I: Isa>(&self, weight_index: usize) -> usize {
        let form = |index: usize| {
            let weight = &self.weights[index].weight;
            let kernel = std::mem::discriminant(&Kernel::of::<I>(weight, self.precision));
            (kernel, weight.column_factors(0).map(|_| index))
        };
        (0..weight_index)
            .find(|&earlier| form(earlier) == form(weight_index))
            .unwrap_or(weight_index)
    }

    /// Whether all chunks can read one prepared row, as the experts of a single token do.
    pub(super) fn has_one_row(&self) -> bool {
        self.input.len() == self.width()
            && self.chunks.len() == self.rows()
            && self.weights.iter().all(|it| it.weight.column_factors(0).is_none())
    }

    fn prepared_rows(&self) -> usize {
        if self.has_one_row() { 1 } else { self.rows() }
    }

    /// Writes the input as `weight` needs it: as rows of floats, or as blocks of integers in the
    /// order `[chunk][block][row]`.
    pub(super) fn prepare<I: Isa>(
        &self,
        step: &Step<I>,
        weight: &PackedWeight,
        operand: &mut HostBuffer,
    ) {
        let (isa, width, rows) = (step.isa, self.width(), self.prepared_rows());
        match Kernel::of::<I>(weight, self.precision) {
            Kernel::Floats => step.for_rows(
                &mut operand.as_mut_slice()[..rows * width],
                width,
                #[inline(always)]
                |row, out| self.row(isa, row).write_to(isa, out),
            ),
            Kernel::Int16(_) => self.round_blocks(
                step,
                weight,
                INT16_BLOCK,
                operand,
                #[inline(always)]
                |row, _, first, out| {
                    int16::round(isa, row, first, INT16_BLOCK.min(width - first), out)
                },
            ),
            Kernel::Fp8 { .. } => self.round_blocks(
                step,
                weight,
                FP8_BLOCK,
                operand,
                #[inline(always)]
                |row, _, first, out| fp8::round(isa, row, first, FP8_BLOCK.min(width - first), out),
            ),
            Kernel::Int8(_) => self.round_blocks(
                step,
                weight,
                BLOCK,
                operand,
                #[inline(always)]
                |row, factors, low, out| {
                    let mut x = [row.load(isa, low), row.load(isa, low + LANES)];
                    if let Some(factors) = factors {
                        x = [
                            x[0] * load(isa, factors, low),
                            x[1] * load(isa, factors, low + LANES),
                        ];
                    }
                    *out = int8::round(isa, x);
                },
            ),
        }
    }

    /// Calls `round` for each block of `length` columns, with its row, the weight's column factors
    /// and its first column.
    fn round_blocks<I: Isa, Block: Pod + Send>(
        &self,
        step: &Step<I>,
        weight: &PackedWeight,
        length: usize,
        operand: &mut HostBuffer,
        round: impl Fn(Normed, Option<&[f32]>, usize, &mut Block) + Sync,
    ) {
        let (count, blocks) =
            (self.width().div_ceil(length), Disjoint::new(operand.as_mut_slice()));
        step.for_each(
            self.prepared_rows(),
            self.width(),
            #[inline(always)]
            |row, _| {
                let chunk = self.chunk_of(row);
                let (input, factors) =
                    (self.row(step.isa, row), weight.column_factors(chunk.owner));
                for block in 0..count {
                    let at = chunk.rows.start * count + block * chunk.rows.len() + row
                        - chunk.rows.start;
                    // SAFETY: every row and block has a place of its own.
                    round(
                        input,
                        factors,
                        block * length,
                        &mut unsafe { blocks.part(at..at + 1) }[0],
                    );
                }
            },
        );
    }
}
