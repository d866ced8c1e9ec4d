//! A GEMM in terms of buffers, whichever op it is for and whichever kernel runs it.

use quantmill_graph::{Linear, Norm, Projection, Residual, Result};
use wgpu::Buffer;

use super::Lowering;
use crate::launch::Launch;
use crate::weight::{DeviceWeight, Shard};

/// The most buffers that a launch binds for each weight: itself, its bias, its LoRA factors and its
/// output.
const WEIGHT_BINDINGS: usize = 4;

/// The most buffers that a launch binds besides those.
const SHARED_BINDINGS: usize = 7;

/// A weight with this many rows, such as a model's head, fills a large GPU many times over.
const TALL_ROWS: usize = 1 << 15;

/// One input times several weights, followed by an epilogue.
pub struct Gemm<'a> {
    pub input: Buffer,
    pub columns: usize,
    pub norm: Option<&'a Norm>,
    pub residual: Option<Residual>,
    /// With a residual: a scale for each column of the result, in the place of its one scale.
    pub column_scales: Option<Buffer>,
    /// Whether results go through the activation without a gate.
    pub is_activated: bool,
    pub routed: Option<Assignments<'a>>,
    /// Whether the input has a row per assignment, even without routing weights.
    pub own_inputs: bool,
    pub sole_expert: Option<SoleExpert>,
    pub weights: Vec<GemmWeight>,
    /// The LoRA factors of all its weights.
    pub loras: Vec<LoraFactors>,
}

/// The experts that each token is routed to.
#[derive(Clone, Copy)]
pub struct Assignments<'a> {
    /// Without them, assignment `i` of each token has matrix `i`, and a row of input of its own.
    pub experts: Option<&'a Buffer>,
    pub top_k: usize,
    /// If present, the input has a row per assignment, and `matvec` combines their results.
    /// Otherwise it has a row per token.
    pub routing_weights: Option<&'a Buffer>,
}

/// The epilogue of a sigmoid router with one expert, which is how a shared expert is gated. The
/// output is the routing weight, `scale * sigmoid(logit)`.
pub struct SoleExpert {
    /// Each row's selection, which is always expert 0.
    pub selected: Buffer,
    pub scale: f32,
}

/// One weight's low-rank factors.
#[derive(Clone)]
pub struct LoraFactors {
    pub down: Buffer,
    pub up: Buffer,
    pub rank: usize,
    /// Where its shrunk input starts in a GEMM row's record.
    pub shrunk_at: usize,
}

/// One shard of a weight, with its bias and output. For a gate, it also has the same shard of up.
pub struct GemmWeight {
    pub weight: DeviceWeight,
    pub shard: Shard,
    bias: Option<Buffer>,
    up: Option<(Buffer, Option<Buffer>)>,
    up_prescale: f32,
    /// The LoRA factors of the weight and of its up weight.
    pub loras: [Option<LoraFactors>; 2],
    pub output: Buffer,
}

impl GemmWeight {
    pub fn all_of(weight: &DeviceWeight, bias: Option<&Buffer>, output: &Buffer) -> Vec<Self> {
        let entry = |shard: &Shard| Self {
            weight: weight.clone(),
            shard: shard.clone(),
            bias: bias.cloned(),
            up: None,
            up_prescale: weight.prescale,
            loras: [None, None],
            output: output.clone(),
        };
        weight.shards.iter().map(entry).collect()
    }
}

impl Gemm<'_> {
    /// A GEMM with no weights yet.
    pub fn of(input: &Buffer, columns: usize) -> Self {
        let (input, weights, loras) = (input.clone(), vec![], vec![]);
        Self {
            input,
            columns,
            norm: None,
            residual: None,
            column_scales: None,
            is_activated: false,
            routed: None,
            own_inputs: false,
            sole_expert: None,
            weights,
            loras,
        }
    }

    /// GEMM rows per token.
    pub fn top_k(&self) -> usize {
        self.routed.map_or(1, |routed| routed.top_k)
    }

    /// The rows of input whose results a `matvec` combines for each token.
    pub fn rows_each(&self) -> usize {
        self.routed
            .filter(|routed| routed.routing_weights.is_some())
            .map_or(1, |routed| routed.top_k)
    }

    /// Whether each head of a row has its own matrix.
    pub fn is_by_head(&self) -> bool {
        self.routed.is_some_and(|routed| routed.experts.is_none())
    }

    /// GEMM rows that read the same row of input.
    pub fn readers_per_input(&self) -> usize {
        if self.own_inputs { 1 } else { self.gemm_rows_per_input() }
    }

    /// GEMM rows for each of [`Gemm::rows_each`].
    pub fn gemm_rows_per_input(&self) -> usize {
        self.top_k() / self.rows_each()
    }

    /// Whether it takes so long that an extra launch costs next to nothing.
    pub fn is_tall(&self) -> bool {
        self.weights[0].weight.shape.rows >= TALL_ROWS
    }

    /// The weight matrices behind each output: 2 with a gate, else 1.
    pub fn matrices(&self) -> usize {
        1 + usize::from(self.weights[0].up.is_some())
    }
}

/// How a launch divides its work.
#[derive(Clone, Copy)]
pub struct GemmGrid {
    /// The rows of a weight that one workgroup takes.
    pub band_rows: usize,
    pub token_tiles: usize,
    /// Threads that share each result.
    pub slices: usize,
    /// Tokens or, for experts, assignments.
    pub gemm_rows: usize,
}

impl GemmGrid {
    pub fn bands(self, weights: &[GemmWeight]) -> usize {
        weights.iter().map(|entry| entry.shard.rows.len().div_ceil(self.band_rows)).sum()
    }
}

impl Lowering<'_> {
    /// Adds one output to a GEMM: a projection or, with `up`, activation(projection) * up.
    pub(super) fn add_weight(
        &self,
        gemm: &mut Gemm,
        projection: &Projection,
        up: Option<&Projection>,
        output: &Buffer,
    ) -> Result<()> {
        let (weight, bias) =
            (self.device.weight_of(&projection.weight)?, self.tensor(projection.bias.as_ref())?);
        let loras = [
            self.add_lora(gemm, projection.lora.as_ref())?,
            self.add_lora(gemm, up.and_then(|up| up.lora.as_ref()))?,
        ];
        let mut weights = GemmWeight::all_of(&weight, bias.as_ref(), output);
        if let Some(Projection { weight, bias, .. }) = up {
            // Weights of the same format and shape are sharded alike.
            let DeviceWeight { shards, prescale, .. } = self.device.weight_of(weight)?;
            for (entry, shard) in weights.iter_mut().zip(shards) {
                entry.up_prescale = prescale;
                entry.up = Some((shard.buffer, self.tensor(bias.as_ref())?));
            }
        }
        gemm.weights
            .extend(weights.into_iter().map(|entry| GemmWeight { loras: loras.clone(), ..entry }));
        Ok(())
    }

    /// The weights of each launch. Float weights go apart from quantised ones, which they would
    /// deprive of registers and of int8 dot products.
    pub(super) fn launches_of<'a>(&self, gemm: &'a Gemm) -> Vec<&'a [GemmWeight]> {
        let fitting =
            self.device.gpu.max_bindings().saturating_sub(SHARED_BINDINGS) / WEIGHT_BINDINGS;
        let most = if gemm.matrices() == 2 { 1 } else { fitting.clamp(1, Linear::MAX_PROJECTIONS) };
        let is_quantised = |entry: &GemmWeight| entry.weight.layout.is_quantised();
        let alike = gemm.weights.chunk_by(|last, next| is_quantised(last) == is_quantised(next));
        alike.flat_map(|weights| weights.chunks(most)).collect()
    }

    /// The workgroup memory left after these weights' codebooks.
    pub(super) fn room_beside(&self, weights: &[GemmWeight]) -> usize {
        let tables = weights.iter().map(|entry| entry.weight.layout.table_bytes());
        self.workgroup_bytes() - tables.sum::<usize>()
    }

    pub(super) fn with_input_of(&self, launch: Launch, gemm: &Gemm) -> Result<Launch> {
        self.with_input(launch, &gemm.input, gemm.columns, gemm.norm)
    }

    /// Pushes the launch that multiplies by these weights.
    pub(super) fn push_gemm(
        &mut self,
        launch: Launch,
        gemm: &Gemm,
        weights: &[GemmWeight],
        grid: GemmGrid,
    ) -> Result<()> {
        let (mut names, mut bytes, mut all_rows) = (vec![], 0, 0);
        for GemmWeight { weight: DeviceWeight { format, shape, .. }, shard, .. } in weights {
            let rows = gemm.matrices() * shard.rows.len();
            names.push(format!("{format} {rows}"));
            bytes += shard.buffer.size() as usize / shape.stack * shape.stack.min(grid.gemm_rows);
            all_rows += rows;
        }
        let name = format!("{} x {}", names.join(" + "), gemm.columns);
        let flops = 2 * all_rows * gemm.columns * grid.gemm_rows;
        let launch = self.with_weights(launch, gemm, weights, grid)?;
        self.push(launch.work(name, gemm.matrices() * bytes, flops))
    }

    /// Fills in `gemm.wgsl`.
    pub(super) fn with_weights(
        &mut self,
        mut launch: Launch,
        gemm: &Gemm,
        weights: &[GemmWeight],
        grid: GemmGrid,
    ) -> Result<Launch> {
        let mut list = vec![];
        for (index, entry) in weights.iter().enumerate() {
            let (up_weights, up_bias) = entry.up.clone().unzip();
            let up_bias = up_bias.flatten();
            list.push(
                (entry.weight.constants(&entry.shard).and(&entry.lora_constants()))
                    .with("FIRST_BAND", grid.bands(&weights[..index]))
                    .with("BANDS", grid.bands(&weights[index..=index]))
                    .with("OUTPUT_WIDTH", entry.weight.shape.rows)
                    .with("PRESCALE", entry.weight.prescale)
                    .with("UP_PRESCALE", entry.up_prescale)
                    .with("BIASED", entry.bias.is_some())
                    .with("UP_BIASED", up_bias.is_some()),
            );
            launch = (entry.bind_loras(launch, index))
                .bind(format!("weights{index}"), &entry.shard.buffer)
                .bind(format!("output{index}"), &entry.output)
                .bind_some(format!("bias{index}"), entry.bias.as_ref())
                .bind_some("up_weights", up_weights.as_ref())
                .bind_some("up_bias", up_bias.as_ref());
        }
        if let Some(SoleExpert { selected, scale }) = &gemm.sole_expert {
            launch = launch
                .with("SOLE_EXPERT", true)
                .with("ROUTING_SCALE", *scale)
                .bind("selected", selected);
        }
        let launch = self.with_expand(launch, gemm, grid.slices)?;
        Ok((self.with_residual(launch, gemm.residual)?.with("WEIGHT", list))
            .with("COLUMN_SCALES", gemm.column_scales.is_some())
            .bind_some("column_scales", gemm.column_scales.as_ref())
            .with("BY_HEAD", gemm.is_by_head())
            .with("ACTIVATED", gemm.is_activated)
            .with("GATED", gemm.matrices() == 2)
            .with("MATRICES", gemm.matrices())
            .groups(grid.bands(weights) * grid.token_tiles)
            .dynamic_count(grid.token_tiles))
    }
}
