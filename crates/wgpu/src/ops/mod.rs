//! Lowers a program to launches, for one bucket. Kernels and their tile sizes are chosen here.

mod attention;
mod convolution;
mod delta_net;
mod experts;
mod gemm;
mod images;
mod kv_cache;
mod linear;
mod lora;
mod mamba;
mod matmul;
mod matvec;
mod memory;
mod rows;
mod sampling;
mod staging;

use quantmill_graph::encoding::Sections;
use quantmill_graph::{
    Activation, Bucket, MAX_DECODE_ROWS, Norm, Op, Phase, Precision, Program, Residual, Result,
    RowSlots, Rows, Stage, Tensor, Value,
};
use wgpu::Buffer;

pub use self::convolution::DeviceFilter;
pub use self::memory::Memory;
use crate::Wgpu;
use crate::bucket::PhasedBucket;
use crate::launch::Launch;
use crate::shader::Constants;
use crate::tensor::bind_shards;

/// Row counts up to this are not rounded to a bucket, so each has kernels of its own.
pub const FEW_ROWS: usize = 8;

/// The workgroup size that every adapter supports.
const THREADS: usize = 256;

/// The launches of one stage of a step.
pub fn lower(
    device: &Wgpu,
    program: &Program,
    stage: &Stage,
    memory: &mut Memory,
    PhasedBucket { counts: bucket, phase }: PhasedBucket,
) -> Result<Vec<Launch>> {
    let (mut launches, mut ops) = (vec![], &program.ops()[stage.ops.clone()]);
    let mut was_whole = false;
    while !ops.is_empty() {
        let group;
        (group, ops) = ops.split_at(1 + usize::from(linear::takes_epilogue(program, ops)));
        let kind = program.rows_of(&group[0]);
        let phase = match kind {
            Rows::Images => None,
            // A prompt has few of these, and the head is the largest weight.
            Rows::Outputs => phase.and(Some(Phase::Decode)),
            _ => phase,
        };
        let activation = group.iter().find_map(Op::activation).unwrap_or_default();
        let values = Vec::from_iter(group.iter().flat_map(|op| [op.reads(), op.writes()].concat()));
        for slice in memory.slices(&values, bucket.rows(kind)) {
            let (rows, mut own) = (slice.len(), vec![]);
            let is_whole = rows == bucket.rows(kind);
            let previous = launches.last_mut().filter(|_| was_whole && is_whole);
            Lowering {
                device,
                program,
                memory,
                bucket,
                phase,
                kind,
                rows,
                activation,
                launches: &mut own,
                previous,
            }
            .group(group)?;
            was_whole = is_whole;
            launches
                .extend(own.into_iter().map(|it| memory.bind_slice(it, &values, &slice, is_whole)));
        }
    }
    Ok(launches)
}

/// The state for lowering one op.
struct Lowering<'a> {
    device: &'a Wgpu,
    program: &'a Program,
    memory: &'a mut Memory,
    bucket: Bucket,
    /// With a phase, a row gets the same bits in every bucket. The order of each sum, and so the
    /// kernel and how it is split, may then depend only on the op and on the row's position.
    phase: Option<Phase>,
    /// The op's row space; `rows` is the bucket's row count in it, or that of one slice.
    kind: Rows,
    rows: usize,
    /// Its activation, if it has one.
    activation: Activation,
    launches: &'a mut Vec<Launch>,
    /// The last launch of the op before, unless either op runs on slices.
    previous: Option<&'a mut Launch>,
}

impl Lowering<'_> {
    fn group(&mut self, group: &[Op]) -> Result<()> {
        match group {
            [Op::Linear(op), epilogue] => self.linear(op, Some(epilogue)),
            _ => self.op(&group[0]),
        }
    }

    fn op(&mut self, op: &Op) -> Result<()> {
        match op {
            Op::Embed { table, scale, axis, previous, output } => {
                self.embed(table, *scale, *axis, previous.as_ref(), *output)
            }
            Op::Norm { input, norm, output } => self.rms_norm(*input, norm, *output),
            Op::LayerNorm { input, norm, output } => self.layer_norm(*input, norm, *output),
            Op::PostNorm { branch, norm, base, scale, output } => {
                self.post_norm([*branch, *base], norm, scale.as_ref(), *output)
            }
            Op::Linear(op) => self.linear(op, None),
            Op::Activate { input, output, .. } => self.ungated(*input, *output),
            Op::Clamp { input, bounds, output } => self.clamp(*input, bounds, *output),
            Op::Permute { input, order, output } => self.permute(*input, order, *output),
            Op::Affine(op) => self.affine(op),
            Op::Gate { gate, up, up_offset, output, .. } => {
                self.gate(*gate, *up, *up_offset, *output)
            }
            Op::Add { branch, residual, output } => self.add(*branch, *residual, *output),
            Op::Softcap { input, softcap, output } => self.softcap(*input, *softcap, *output),
            Op::Attention(op) => self.attention(op),
            Op::DeltaNet(op) => self.delta_net(op),
            Op::Mamba(op) => self.mamba(op),
            Op::ShortConvolution(op) => self.short_convolution(op),
            Op::HeadLinear { input, projection, output } => {
                self.head_linear(*input, projection, *output)
            }
            Op::Route(op) => self.route(op),
            Op::Experts(op) => self.experts(op),
            Op::Gather { input, output } => self.gather(*input, *output),
            Op::Scatter { base, patches, adds, output } => {
                self.scatter([*base, *patches], *adds, *output)
            }
            Op::Pool { input, output } => self.pool(*input, *output),
            Op::Sample { logits, output } => self.sample(*logits, *output),
            Op::ProcessLogits { logits, output } => self.process_logits(*logits, *output),
            Op::TopLogProbs { logits, sampled, ids, log_probs } => {
                self.top_log_probs(*logits, *sampled, [*ids, *log_probs])
            }
            Op::LogProb { logits, output } => self.log_prob(*logits, *output),
            Op::Image(op) => self.image(op),
            // It lies between two stages.
            Op::Exchange { .. } => Ok(()),
        }
    }

    /// Starts a launch with what every kernel may use.
    fn launch(&self, file: &'static str, threads: usize) -> Launch {
        let launch = match self.activation {
            Activation::Silu => Launch::new(file, threads),
            Activation::ReluSquared => Launch::new(file, threads).with("RELU_SQUARED", true),
            Activation::Sigmoid => Launch::new(file, threads).with("SIGMOID", true),
            Activation::Gelu => (Launch::new(file, threads).with("GELU", true))
                .with("GELU_LINEAR", Activation::GELU[0])
                .with("GELU_CUBIC", Activation::GELU[1]),
            Activation::ErfGelu => {
                let term = |&value: &f32| Constants::default().with("COEFFICIENT", value);
                (Launch::new(file, threads).with("ERF_GELU", true))
                    .with(
                        "ERF_GELU_TERM",
                        Vec::from_iter(Activation::ERF_GELU.iter().rev().map(term)),
                    )
                    .with("ERF_GELU_RANGE", Activation::ERF_GELU_RANGE)
            }
            Activation::ClampedSwiglu => (Launch::new(file, threads).with("CLAMPED_SWIGLU", true))
                .with("SWIGLU_LIMIT", Activation::LIMIT)
                .with("SWIGLU_ALPHA", Activation::ALPHA),
        };
        launch
            .with("ROWS", self.kind as usize)
            .with("HEADER_QUADS", Sections::TOKENS / 4)
            .with("ROLLED", self.device.software)
            .bind("batch", &self.memory.batch)
    }

    /// The same for a kernel that includes `reduce.wgsl`.
    fn reducing(&self, file: &'static str, threads: usize) -> Launch {
        self.launch(file, threads).with("SUBGROUPS", self.device.path.subgroups)
    }

    fn push(&mut self, launch: Launch) -> Result<()> {
        self.launches.push(launch);
        Ok(())
    }

    /// Fills in `input.wgsl`.
    fn with_input(
        &self,
        launch: Launch,
        input: &Buffer,
        columns: usize,
        norm: Option<&Norm>,
    ) -> Result<Launch> {
        Ok(launch
            .with("COLUMNS", columns)
            .with("WHOLE_QUADS", columns.is_multiple_of(4))
            .with("NORMED", norm.is_some())
            .with("EPSILON", norm.map_or(0.0, |norm| norm.epsilon))
            .bind("input", input)
            .bind_some("norm_weight", self.tensor(norm.map(|norm| &norm.weight))?.as_ref()))
    }

    /// Fills in `slots.wgsl`, for slots of this many records of this many floats.
    fn with_slots(
        &self,
        launch: Launch,
        state: &Tensor,
        [records, floats]: [usize; 2],
    ) -> Result<Launch> {
        let state = [("state", self.device.any_buffer_of(state)?)];
        Ok((bind_shards(&self.device.gpu, launch, &state, ("SHARD_RECORDS", 4 * floats))?)
            .with("SLOT_RECORDS", records)
            .with("RECORD_QUADS", floats / 4)
            .with("ROW_SLOTS", MAX_DECODE_ROWS - 1)
            .with("NO_SLOT", RowSlots::NONE as usize))
    }

    fn with_residual(&self, launch: Launch, residual: Option<Residual>) -> Result<Launch> {
        let Some(Residual { base, scale }) = residual else { return Ok(launch) };
        Ok(launch
            .with("RESIDUAL", true)
            .with("RESIDUAL_SCALE", scale)
            .bind("residual", &self.value(base)?))
    }

    fn value(&self, value: Value) -> Result<Buffer> {
        self.memory.value(value)
    }

    fn width(&self, value: Value) -> usize {
        self.program[value].width
    }

    fn tensor(&self, tensor: Option<&Tensor>) -> Result<Option<Buffer>> {
        tensor.map(|tensor| self.device.buffer_of(tensor)).transpose()
    }

    fn temporary(&mut self, name: &'static str, words: usize) -> Result<Buffer> {
        self.memory.temporary(&self.device.gpu, name, words.saturating_mul(4))
    }

    /// If so, `rows` is the batch's true count.
    fn has_few_rows(&self) -> bool {
        self.rows <= FEW_ROWS
    }

    /// Whether the op takes the kernels that are made for a few rows.
    fn decodes(&self) -> bool {
        self.phase.map_or(self.has_few_rows(), |phase| phase == Phase::Decode)
    }

    fn is_fast(&self) -> bool {
        self.program.precision() == Precision::Fast
    }

    /// The largest workgroup, as a power of two.
    fn max_threads(&self) -> usize {
        let limits = &self.device.gpu.limits;
        let most =
            limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        1 << most.min(1024).ilog2()
    }

    fn workgroup_bytes(&self) -> usize {
        self.device.gpu.limits.max_compute_workgroup_storage_size as usize
    }
}
