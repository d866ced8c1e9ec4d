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
mod matmul;
mod matvec;
mod memory;
mod rows;
mod sampling;

use quantmill_graph::encoding::Sections;
use quantmill_graph::{
    Activation, Bucket, Device, Norm, Op, Precision, Program, Residual, Result, Rows, Stage,
    Tensor, Value,
};
use wgpu::Buffer;

pub use self::convolution::DeviceFilter;
pub use self::memory::Memory;
use crate::Wgpu;
use crate::launch::Launch;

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
    bucket: Bucket,
) -> Result<Vec<Launch>> {
    let mut launches = vec![];
    for op in &program.ops()[stage.ops.clone()] {
        let kind = program.rows_of(op);
        let rows = bucket.rows(kind);
        if rows > 0 {
            let (activation, launches) = (op.activation().unwrap_or_default(), &mut launches);
            Lowering { device, program, memory, bucket, kind, rows, activation, launches }
                .op(op)?;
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
    /// The op's row space; `rows` is the bucket's row count in it.
    kind: Rows,
    rows: usize,
    /// The activation of its gate.
    activation: Activation,
    launches: &'a mut Vec<Launch>,
}

impl Lowering<'_> {
    fn op(&mut self, op: &Op) -> Result<()> {
        let unsupported = || {
            Err(quantmill_graph::Error::Unsupported {
                device: "wgpu".into(),
                what: "encoders".into(),
            })
        };
        match op {
            _ if self.activation == Activation::ErfGelu => unsupported(),
            Op::Embed { axis: Some(_), .. }
            | Op::LayerNorm { .. }
            | Op::Activate { .. }
            | Op::Clamp { .. }
            | Op::Affine(_)
            | Op::Scatter { .. }
            | Op::Pool { .. } => unsupported(),
            Op::Norm { input, norm, .. } if norm.weight.spec().len != self.width(*input) => {
                unsupported()
            }
            Op::Attention(op)
                if op.layer.mask != quantmill_graph::Mask::Causal
                    || op.layer.rope.axes.is_some() =>
            {
                unsupported()
            }
            Op::Gather { input, output }
                if self.kind != Rows::Outputs || self.width(*input) != self.width(*output) =>
            {
                unsupported()
            }
            Op::Embed { table, scale, previous, output, .. } => {
                self.embed(table, *scale, previous.as_ref(), *output)
            }
            Op::Norm { input, norm, output } => self.norm(*input, norm, *output),
            Op::PostNorm { branch, norm, base, scale, output } => {
                self.post_norm([*branch, *base], norm, scale.as_ref(), *output)
            }
            Op::Linear(op) => self.linear(op),
            Op::Gate { gate, up, up_offset, output, .. } => {
                self.gate(*gate, *up, *up_offset, *output)
            }
            Op::Add { branch, residual, output } => self.add(*branch, *residual, *output),
            Op::Softcap { input, softcap, output } => self.softcap(*input, *softcap, *output),
            Op::Attention(op) => self.attention(op),
            Op::DeltaNet(op) => self.delta_net(op),
            Op::Route(op) => self.route(op),
            Op::Experts(op) => self.experts(op),
            Op::Gather { input, output } => self.select(*input, *output),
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
        Launch::new(file, threads)
            .with("ROWS", self.kind as usize)
            .with("HEADER_QUADS", Sections::TOKENS / 4)
            .with("GELU", self.activation == Activation::Gelu)
            .with("GELU_LINEAR", Activation::GELU[0])
            .with("GELU_CUBIC", Activation::GELU[1])
            .with("CLAMPED_SWIGLU", self.activation == Activation::ClampedSwiglu)
            .with("SWIGLU_LIMIT", Activation::LIMIT)
            .with("SWIGLU_ALPHA", Activation::ALPHA)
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

    /// Whether a row must get the same bits in every bucket. The order of each sum, and so the
    /// kernel and how it is split, may then depend only on the op and on the row's position.
    fn is_invariant(&self) -> bool {
        self.device.caps().batch_invariant && self.kind != Rows::Images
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
