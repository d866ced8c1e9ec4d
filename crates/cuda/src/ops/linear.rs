//! The linear op, and the choice of kernels for a dense GEMM.

use quantmill_graph::{Linear, Precision, Result};

use super::epilogue::Epilogue;
use super::gemm::{Gemm, RowMap};
use super::matvec::Matvec;
use super::norm::PostNorm;
use super::{Extent, Lowering};

impl Lowering<'_> {
    /// `prologue` is a post-norm whose result is the op's input.
    pub(super) fn linear(
        &mut self,
        op: &Linear,
        prologue: Option<PostNorm>,
        extent: Extent,
    ) -> Result<()> {
        let (epilogue, outputs) = match &op.epilogue {
            quantmill_graph::Epilogue::Separate(outputs) => (Epilogue::Separate, outputs.clone()),
            quantmill_graph::Epilogue::Gate { output, .. } => (Epilogue::Gate, vec![*output; 2]),
            quantmill_graph::Epilogue::Add { residual, output } => {
                (self.residual_epilogue(Some(*residual))?, vec![*output])
            }
        };
        let mut weights = vec![];
        for (projection, output) in op.projections.iter().zip(outputs) {
            weights.push(self.adapted_weight(projection, self.value(output)?, 1, extent)?);
        }
        let mut gemm = Gemm { input: self.input(op.input, op.norm.as_ref())?, weights, epilogue };
        if let Some(post_norm) = prologue {
            match self.can_take(&gemm, post_norm, extent) {
                true => gemm.input.post_norm = post_norm,
                false => self.norm(post_norm, op.input, extent)?,
            }
        }
        self.gemm(&gemm, extent);
        Ok(())
    }

    /// Whether a GEMM's first kernel can compute its input by this post-norm. Adapters and a
    /// residual might read that input too early.
    fn can_take(&self, gemm: &Gemm, post_norm: PostNorm, extent: Extent) -> bool {
        let matvec = Matvec::dense(self.hardware, gemm, extent.rows);
        self.program.precision() == Precision::Fast
            && post_norm.columns == gemm.input.columns
            && gemm.columns().is_multiple_of(4)
            && !gemm.is_adapted()
            && self.may_ignore_adapters()
            && !matches!(gemm.epilogue, Epilogue::Add { .. })
            && matvec.is_none_or(|it| it.has_room_for_post_norm)
    }

    pub(super) fn gemm(&mut self, gemm: &Gemm, extent: Extent) {
        if self.program.precision() == Precision::Exact {
            self.exact_gemm(gemm, RowMap::DENSE, extent);
        } else if let Some(matvec) = Matvec::dense(self.hardware, gemm, extent.rows) {
            self.shrink_ahead(gemm, RowMap::DENSE, extent);
            self.matvec(&matvec, gemm, extent);
        } else {
            self.matmul(gemm, extent);
        }
    }
}
