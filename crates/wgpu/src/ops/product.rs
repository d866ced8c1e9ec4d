//! What every matrix product shares, whichever op it is for and whichever kernel runs it.

use quantmill_graph::{Epilogue, Linear, Norm, Projection, Residual, Result};
use wgpu::Buffer;

use super::Lowering;
use super::low_rank::Term;
use crate::launch::Launch;
use crate::weight::{Matrices, Piece};

/// From this many rows of this length on, the matrix units make up for two more launches.
const TILED_ROWS: usize = 6;
const TILED_COLUMNS: usize = 4096;

/// Products of one input.
pub struct Product<'a> {
    pub input: Buffer,
    pub columns: usize,
    pub norm: Option<&'a Norm>,
    pub residual: Option<Residual>,
    pub picks: Option<Picks<'a>>,
    pub parts: Vec<Part>,
    /// The low-rank terms of all its weights.
    pub terms: Vec<Term>,
}

/// The experts that each row has picked.
#[derive(Clone, Copy)]
pub struct Picks<'a> {
    pub experts: &'a Buffer,
    pub top_k: usize,
    /// With these, the input has a row for each pick, and `matvec` mixes their results. Without, it
    /// has one for each token.
    pub shares: Option<&'a Buffer>,
}

/// One piece of a weight, with the same piece of an up weight if it is a gate.
pub struct Part {
    pub matrices: Matrices,
    pub piece: Piece,
    bias: Option<Buffer>,
    up: Option<(Buffer, Option<Buffer>)>,
    up_boost: f32,
    /// The weight's low-rank term, and the up weight's.
    pub terms: [Option<Term>; 2],
    output: Buffer,
}

impl Part {
    pub fn all_of(matrices: &Matrices, bias: Option<&Buffer>, output: &Buffer) -> Vec<Self> {
        let part = |piece: &Piece| Self {
            matrices: matrices.clone(),
            piece: piece.clone(),
            bias: bias.cloned(),
            up: None,
            up_boost: matrices.boost,
            terms: [None, None],
            output: output.clone(),
        };
        matrices.pieces.iter().map(part).collect()
    }
}

impl Product<'_> {
    /// One with no parts yet.
    pub fn of(input: &Buffer, columns: usize) -> Self {
        let (input, parts, terms) = (input.clone(), vec![], vec![]);
        Self { input, columns, norm: None, residual: None, picks: None, parts, terms }
    }

    /// The matrices of a stack that each token meets.
    pub fn top_k(&self) -> usize {
        self.picks.map_or(1, |picks| picks.top_k)
    }

    /// Rows of input for each token.
    pub fn rows_each(&self) -> usize {
        self.picks.filter(|picks| picks.shares.is_some()).map_or(1, |picks| picks.top_k)
    }

    /// The matrices that each row of input meets.
    pub fn pairs_each(&self) -> usize {
        self.top_k() / self.rows_each()
    }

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
#[derive(Clone, Copy)]
pub struct Grid {
    pub band_rows: usize,
    pub jobs: usize,
    /// Threads that share each result.
    pub slices: usize,
    /// Rows of input times the matrices that each meets.
    pub pairs: usize,
}

impl Grid {
    pub fn bands(self, parts: &[Part]) -> usize {
        parts.iter().map(|part| part.piece.rows.len().div_ceil(self.band_rows)).sum()
    }
}

impl Lowering<'_> {
    pub(super) fn linear(&mut self, op: &Linear) -> Result<()> {
        let plain = Product::of(&self.value(op.input)?, self.width(op.input));
        let mut product = Product { norm: op.norm.as_ref(), ..plain };
        let (first, second) = (&op.projections[0], op.projections.get(1));
        match &op.epilogue {
            Epilogue::Separate(outputs) => {
                for (projection, &output) in op.projections.iter().zip(outputs) {
                    self.add_parts(&mut product, projection, None, &self.value(output)?)?;
                }
            }
            Epilogue::Gate { output, .. } => {
                self.add_parts(&mut product, first, second, &self.value(*output)?)?
            }
            Epilogue::Add { residual, output } => {
                product.residual = Some(*residual);
                self.add_parts(&mut product, first, None, &self.value(*output)?)?;
            }
        }
        self.product(&product)
    }

    pub(super) fn product(&mut self, product: &Product) -> Result<()> {
        let tiles_pay = self.matrices().is_some()
            && self.rows >= TILED_ROWS
            && product.columns >= TILED_COLUMNS;
        if self.has_few_rows() && !tiles_pay {
            self.matvec(product)
        } else {
            self.matmul(product, None)
        }
    }

    /// Gives a product one more output: of a projection, or of that as the gate of `up`.
    pub(super) fn add_parts(
        &self,
        product: &mut Product,
        projection: &Projection,
        up: Option<&Projection>,
        output: &Buffer,
    ) -> Result<()> {
        let (matrices, bias) =
            (self.device.matrices_of(&projection.weight)?, self.tensor(projection.bias.as_ref())?);
        let terms = [
            self.add_term(product, projection.lora.as_ref())?,
            self.add_term(product, up.and_then(|up| up.lora.as_ref()))?,
        ];
        let mut parts = Part::all_of(&matrices, bias.as_ref(), output);
        if let Some(Projection { weight, bias, .. }) = up {
            // Weights of one format and shape are cut alike.
            let Matrices { pieces, boost, .. } = self.device.matrices_of(weight)?;
            for (part, piece) in parts.iter_mut().zip(pieces) {
                part.up_boost = boost;
                part.up = Some((piece.buffer, self.tensor(bias.as_ref())?));
            }
        }
        product.parts.extend(parts.into_iter().map(|part| Part { terms: terms.clone(), ..part }));
        Ok(())
    }

    /// The workgroup memory that the decoders of these parts leave.
    pub(super) fn room_beside(&self, parts: &[Part]) -> usize {
        let tables = parts.iter().map(|part| part.matrices.layout.table_bytes());
        self.workgroup_bytes() - tables.sum::<usize>()
    }

    pub(super) fn with_input_of(&self, launch: Launch, product: &Product) -> Result<Launch> {
        self.with_input(launch, &product.input, product.columns, product.norm)
    }

    /// Pushes the launch that multiplies these parts.
    pub(super) fn push_parts(
        &mut self,
        launch: Launch,
        product: &Product,
        parts: &[Part],
        grid: Grid,
    ) -> Result<()> {
        let (mut names, mut bytes, mut all_rows) = (vec![], 0, 0);
        for Part { matrices: Matrices { format, shape, .. }, piece, .. } in parts {
            let rows = product.matrices() * piece.rows.len();
            names.push(format!("{format} {rows}"));
            bytes += piece.buffer.size() as usize / shape.stack * shape.stack.min(grid.pairs);
            all_rows += rows;
        }
        let name = format!("{} x {}", names.join(" + "), product.columns);
        let flops = 2 * all_rows * product.columns * grid.pairs;
        let launch = self.with_parts(launch, product, parts, grid)?;
        self.push(launch.work(name, product.matrices() * bytes, flops))
    }

    /// Fills in `product.wgsl`.
    pub(super) fn with_parts(
        &mut self,
        mut launch: Launch,
        product: &Product,
        parts: &[Part],
        grid: Grid,
    ) -> Result<Launch> {
        let mut list = vec![];
        for (index, part) in parts.iter().enumerate() {
            let (up_weights, up_bias) = part.up.clone().unzip();
            let up_bias = up_bias.flatten();
            list.push(
                (part.matrices.constants(&part.piece).and(&part.term_constants()))
                    .with("FIRST_BAND", grid.bands(&parts[..index]))
                    .with("BANDS", grid.bands(&parts[index..=index]))
                    .with("OUTPUT_WIDTH", part.matrices.shape.rows)
                    .with("BOOST", part.matrices.boost)
                    .with("UP_BOOST", part.up_boost)
                    .with("BIASED", part.bias.is_some())
                    .with("UP_BIASED", up_bias.is_some()),
            );
            launch = (part.bind_terms(launch, index))
                .bind(format!("weights{index}"), &part.piece.buffer)
                .bind(format!("output{index}"), &part.output)
                .bind_some(format!("bias{index}"), part.bias.as_ref())
                .bind_some("up_weights", up_weights.as_ref())
                .bind_some("up_bias", up_bias.as_ref());
        }
        let launch = self.with_terms(launch, product, grid.slices)?;
        Ok((self.with_residual(launch, product.residual)?.with("PART", list))
            .with("GATED", product.matrices() == 2)
            .with("MATRICES", product.matrices())
            .groups(grid.bands(parts) * grid.jobs)
            .fan(grid.jobs))
    }
}
