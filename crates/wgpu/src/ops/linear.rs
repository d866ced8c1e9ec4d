//! The linear op, and the choice of kernel for a dense GEMM.

use quantmill_graph::{Affine, Epilogue, Linear, Op, Program, Residual, Result};

use super::Lowering;
use super::gemm::Gemm;

/// In a step without a phase, from this many rows of this length on, the matrix units gain more than
/// their two extra launches cost. That holds for tall weights, and for those that `matvec` cannot
/// multiply by a staged input.
const TILED_ROWS: usize = 6;
const TILED_COLUMNS: usize = 4096;

/// Whether the first of these ops is a linear op that can run the second as its epilogue.
pub fn takes_epilogue(program: &Program, ops: &[Op]) -> bool {
    let [linear @ Op::Linear(_), next, ..] = ops else { return false };
    matches!(next, Op::Activate { .. } | Op::Affine(Affine { base: Some(_), bias: None, .. }))
        && linear.may_fuse_with(next)
        && program.readers(linear.writes()[0]) == 1
}

impl Lowering<'_> {
    /// `next` is the op after it, if [`takes_epilogue`].
    pub(super) fn linear(&mut self, op: &Linear, next: Option<&Op>) -> Result<()> {
        let plain = Gemm::of(&self.value(op.input)?, self.width(op.input));
        let mut gemm = Gemm { norm: op.norm.as_ref(), ..plain };
        let (first, second) = (&op.projections[0], op.projections.get(1));
        match (&op.epilogue, next) {
            (_, Some(Op::Activate { output, .. })) => {
                gemm.is_activated = true;
                self.add_weight(&mut gemm, first, None, &self.value(*output)?)?;
            }
            (_, Some(Op::Affine(Affine { scale, base, output, .. }))) => {
                gemm.residual = base.map(|base| Residual { base, scale: 1.0 });
                gemm.column_scales = self.tensor(Some(scale))?;
                self.add_weight(&mut gemm, first, None, &self.value(*output)?)?;
            }
            (Epilogue::Separate(outputs), _) => {
                for (projection, &output) in op.projections.iter().zip(outputs) {
                    self.add_weight(&mut gemm, projection, None, &self.value(output)?)?;
                }
            }
            (Epilogue::Gate { output, .. }, _) => {
                self.add_weight(&mut gemm, first, second, &self.value(*output)?)?
            }
            (Epilogue::Add { residual, output }, _) => {
                gemm.residual = Some(*residual);
                self.add_weight(&mut gemm, first, None, &self.value(*output)?)?;
            }
        }
        self.gemm(&gemm)
    }

    pub(super) fn gemm(&mut self, gemm: &Gemm) -> Result<()> {
        let tiles_pay = self.phase.is_none()
            && self.coop_matrices().is_some()
            && self.rows >= TILED_ROWS
            && gemm.columns >= TILED_COLUMNS
            && (gemm.is_tall() || !gemm.weights.iter().any(|entry| self.can_stage(entry)));
        match self.decodes() && !tiles_pay {
            true => self.matvec(gemm),
            false => self.matmul(gemm, None),
        }
    }
}
