//! What every matrix product shares, whichever op it is for and whichever kernel runs it.

use quantmill_graph::{Linear, Norm, Residual, Result, Tail, Tensor, Weight};
use wgpu::Buffer;

use super::Lowering;
use crate::launch::Launch;
use crate::step::FEW_ROWS;
use crate::weight::{Matrices, Piece};

/// Products of one input.
pub struct Product<'a> {
    pub input: Buffer,
    pub columns: usize,
    pub norm: Option<&'a Norm>,
    pub residual: Option<Residual>,
    pub parts: Vec<Part>,
}

/// One piece of a weight, with the same piece of an up weight if it is a gate.
pub struct Part {
    pub matrices: Matrices,
    pub piece: Piece,
    bias: Option<Buffer>,
    up: Option<(Buffer, Option<Buffer>)>,
    output: Buffer,
}

impl Part {
    pub fn all_of(matrices: &Matrices, bias: Option<&Buffer>, output: &Buffer) -> Vec<Self> {
        let part = |piece: &Piece| Self {
            matrices: matrices.clone(),
            piece: piece.clone(),
            bias: bias.cloned(),
            up: None,
            output: output.clone(),
        };
        matrices.pieces.iter().map(part).collect()
    }
}

/// A weight and its bias.
pub type Operand<'a> = (&'a Weight, Option<&'a Tensor>);

impl Product<'_> {
    /// 2 if it is gated, else 1.
    pub fn matrices(&self) -> usize {
        1 + usize::from(self.parts[0].up.is_some())
    }

    /// The parts of each launch.
    pub fn launches(&self) -> impl Iterator<Item = &[Part]> {
        self.parts.chunks(if self.matrices() == 2 { 1 } else { Linear::MAX_PROJECTIONS })
    }
}

/// How a launch divides its work.
pub struct Grid {
    pub band_rows: usize,
    pub jobs: usize,
    /// Rows of input times the matrices that each meets.
    pub pairs: usize,
}

impl Lowering<'_> {
    pub(super) fn linear(&mut self, op: &Linear) -> Result<()> {
        let operand =
            |index: usize| (&op.projections[index].weight, op.projections[index].bias.as_ref());
        let (mut parts, mut residual) = (vec![], None);
        match &op.tail {
            Tail::Separate(outputs) => {
                for (index, &output) in outputs.iter().enumerate() {
                    parts.extend(self.parts(operand(index), None, &self.value(output)?)?);
                }
            }
            Tail::Gate { output } => {
                parts = self.parts(operand(0), Some(operand(1)), &self.value(*output)?)?
            }
            Tail::Add { residual: base, output } => {
                (parts, residual) =
                    (self.parts(operand(0), None, &self.value(*output)?)?, Some(*base));
            }
        }
        let (input, columns) = (self.value(op.input)?, self.width(op.input));
        self.product(&Product { input, columns, norm: op.norm.as_ref(), residual, parts })
    }

    pub(super) fn product(&mut self, product: &Product) -> Result<()> {
        if self.rows <= FEW_ROWS { self.matvec(product, None) } else { self.matmul(product, None) }
    }

    pub(super) fn parts(
        &self,
        (weight, bias): Operand,
        up: Option<Operand>,
        output: &Buffer,
    ) -> Result<Vec<Part>> {
        let mut parts =
            Part::all_of(&self.device.matrices_of(weight)?, self.tensor(bias)?.as_ref(), output);
        if let Some((weight, bias)) = up {
            // Weights of one format and shape are cut alike.
            for (part, piece) in parts.iter_mut().zip(self.device.matrices_of(weight)?.pieces) {
                part.up = Some((piece.buffer, self.tensor(bias)?));
            }
        }
        Ok(parts)
    }

    /// Fills in `product.wgsl`, and pushes the launch.
    pub(super) fn push_parts(
        &mut self,
        mut launch: Launch,
        product: &Product,
        parts: &[Part],
        grid: Grid,
    ) -> Result<()> {
        let (mut list, mut names, mut first_band, mut bytes, mut weights) =
            (vec![], vec![], 0, 0, 0);
        for (index, part) in parts.iter().enumerate() {
            let (rows, shape) = (part.piece.rows.len(), part.matrices.shape);
            let (up_weights, up_bias) = part.up.clone().unzip();
            let (up_bias, bands) = (up_bias.flatten(), rows.div_ceil(grid.band_rows));
            list.push(
                (part.matrices.constants(&part.piece))
                    .with("FIRST_BAND", first_band)
                    .with("BANDS", bands)
                    .with("OUTPUT_WIDTH", shape.rows)
                    .with("BIASED", part.bias.is_some())
                    .with("UP_BIASED", up_bias.is_some()),
            );
            launch = (launch.bind(format!("weights{index}"), &part.piece.buffer))
                .bind(format!("output{index}"), &part.output)
                .bind_some(format!("bias{index}"), part.bias.as_ref())
                .bind_some("up_weights", up_weights.as_ref())
                .bind_some("up_bias", up_bias.as_ref());
            first_band += bands;
            names.push(format!("{} {}", part.matrices.format, product.matrices() * rows));
            bytes += part.piece.buffer.size() as usize / shape.stack * shape.stack.min(grid.pairs);
            weights += rows * shape.columns;
        }
        let name = format!("{} x {}", names.join(" + "), product.columns);
        let launch = (self.with_residual(launch, product.residual)?)
            .with("PART", list)
            .with("GATED", product.matrices() == 2)
            .with("MATRICES", product.matrices())
            .groups(first_band * grid.jobs)
            .fan(grid.jobs)
            .work(name, product.matrices() * bytes, 2 * product.matrices() * weights * grid.pairs);
        self.push(launch)
    }
}
