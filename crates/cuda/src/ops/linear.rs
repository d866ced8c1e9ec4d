//! The linear op, and the choice of kernels for a dense GEMM.

use quantmill_graph::{Linear, Precision, Result};

use super::epilogue::Epilogue;
use super::gemm::{Gemm, GemmWeight, RowMap};
use super::matvec::Matvec;
use super::{Extent, Lowering};

impl Lowering<'_> {
    pub(super) fn linear(&mut self, op: &Linear, extent: Extent) -> Result<()> {
        let (epilogue, outputs) = match &op.epilogue {
            quantmill_graph::Epilogue::Separate(outputs) => (Epilogue::Separate, outputs.clone()),
            quantmill_graph::Epilogue::Gate { output, .. } => (Epilogue::Gate, vec![*output; 2]),
            quantmill_graph::Epilogue::Add { residual, output } => {
                (self.residual_epilogue(Some(*residual))?, vec![*output])
            }
        };
        let mut weights = vec![];
        for (projection, output) in op.projections.iter().zip(outputs) {
            let lora = self.factors(projection.lora.as_ref(), &projection.weight, 1, extent)?;
            weights.push(GemmWeight { lora, ..self.gemm_weight(projection, self.value(output)?)? });
        }
        self.gemm(
            &Gemm { input: self.input(op.input, op.norm.as_ref())?, weights, epilogue },
            extent,
        );
        Ok(())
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
