//! The linear op, and the choice of kernels for a dense GEMM.

use quantmill_graph::{Affine, Epilogue as Own, Linear, Op, Precision, Result, Value};

use super::epilogue::Epilogue;
use super::gemm::{Gemm, RowMap};
use super::matvec::{MAX_MATVEC_ROWS, Matvec};
use super::norm::{NormKind, RowNorm};
use super::{Extent, Lowering};

/// A linear op, with the ops around it that can share its launches.
#[derive(Clone, Copy)]
pub struct LinearGroup<'a> {
    /// A norm whose result is the op's input.
    before: Option<&'a Op>,
    op: &'a Linear,
    /// An activation or a residual connection that takes its result.
    after: Option<&'a Op>,
    /// In place of that, further projections of the same input, which is then packed only once.
    sibling: Option<&'a Linear>,
}

impl LinearGroup<'_> {
    pub fn len(self) -> usize {
        1 + self.before.iter().chain(&self.after).count() + self.sibling.iter().len()
    }
}

impl Lowering<'_> {
    /// The group that these ops start with, if any.
    pub(super) fn linear_group<'a>(&self, ops: &'a [Op]) -> Option<LinearGroup<'a>> {
        let (before, ops) = match ops {
            [norm, next @ Op::Linear(_), ..] if norm.may_fuse_with(next) => (Some(norm), &ops[1..]),
            _ => (None, ops),
        };
        let [linear @ Op::Linear(op), later @ ..] = ops else { return None };
        let is_epilogue = |next: &&Op| match **next {
            Op::Activate { input, .. }
            | Op::Affine(Affine { input, bias: None, base: Some(_), .. }) => {
                linear.may_fuse_with(next) && self.program.readers(input) == 1
            }
            _ => false,
        };
        let sibling = match later.first() {
            Some(Op::Linear(next @ Linear { epilogue: Own::Separate(outputs), .. }))
                if (next.input, &next.norm) == (op.input, &op.norm) && outputs.len() > 1 =>
            {
                Some(next)
            }
            _ => None,
        };
        let has_many_rows = self.bucket.rows(self.program[op.input].rows) > MAX_MATVEC_ROWS;
        let packs = has_many_rows
            && self.program.precision() == Precision::Fast
            && !self.bucket.has_adapters;
        let after = later.first().filter(is_epilogue);
        Some(LinearGroup { before, op, after, sibling: sibling.filter(|_| packs) })
    }

    pub(super) fn linear(&mut self, group: LinearGroup, extent: Extent) -> Result<()> {
        let LinearGroup { before, op, after, sibling } = group;
        let mut gemm = self.gemm_of(op, after, extent)?;
        if let Some(norm) = before {
            let prologue = self.norm_of(norm)?;
            if !self.can_take(&gemm, prologue, extent) {
                self.norm(norm, op.input, extent)?;
            } else {
                gemm.input.prologue = prologue;
                if self.program.readers(op.input) == 1 + sibling.iter().len() {
                    gemm.input.rows = 0;
                }
            }
        }
        match sibling.map(|op| self.gemm_of(op, None, extent)).transpose()? {
            Some(second) => self.matmul(&[gemm, second], Some(op.input), extent),
            None => self.gemm_on(Some(op.input), &gemm, extent),
        }
        Ok(())
    }

    pub(super) fn gemm_of(
        &mut self,
        op: &Linear,
        after: Option<&Op>,
        extent: Extent,
    ) -> Result<Gemm> {
        let (epilogue, outputs) = match (after, &op.epilogue) {
            (Some(Op::Activate { output, .. }), _) => (Epilogue::Activate, vec![*output]),
            (Some(Op::Affine(Affine { scale, base: Some(base), output, .. })), _) => {
                let (residual, column_scales) = (self.value(*base)?, self.tensor(scale)?);
                (Epilogue::Add { residual, scale: 1.0, column_scales }, vec![*output])
            }
            (_, Own::Separate(outputs)) => (Epilogue::Separate, outputs.clone()),
            (_, Own::Gate { output, .. }) => (Epilogue::Gate, vec![*output; 2]),
            (_, Own::Add { residual, output }) => {
                (self.residual_epilogue(Some(*residual))?, vec![*output])
            }
        };
        let mut weights = vec![];
        for (projection, output) in op.projections.iter().zip(outputs) {
            weights.push(self.adapted_weight(projection, self.value(output)?, 1, extent)?);
        }
        Ok(Gemm { input: self.input(op.input, op.norm.as_ref())?, weights, epilogue })
    }

    /// Whether a GEMM's first kernel can compute its input by this norm. Adapters and a residual
    /// might read that input too early.
    fn can_take(&self, gemm: &Gemm, prologue: RowNorm, extent: Extent) -> bool {
        let matvec = Matvec::dense(self.hardware, gemm, extent.rows);
        self.program.precision() == Precision::Fast
            && prologue.columns == gemm.input.columns
            && gemm.columns().is_multiple_of(4)
            && !gemm.is_adapted()
            && self.may_ignore_adapters()
            && !matches!(gemm.epilogue, Epilogue::Add { .. })
            && matvec
                .is_none_or(|it| it.has_room_for_post_norm() && prologue.kind() == NormKind::Post)
    }

    pub(super) fn gemm(&mut self, gemm: &Gemm, extent: Extent) {
        self.gemm_on(None, gemm, extent);
    }

    /// The same for an input that may be a value of the program.
    fn gemm_on(&mut self, input: Option<Value>, gemm: &Gemm, extent: Extent) {
        if self.program.precision() == Precision::Exact {
            self.exact_gemm(gemm, RowMap::DENSE, extent);
        } else if let Some(matvec) = Matvec::dense(self.hardware, gemm, extent.rows) {
            self.matvec(&matvec, gemm, extent);
        } else {
            self.matmul(std::slice::from_ref(gemm), input, extent);
        }
    }
}
