//! Lowers a fused program to kernel launches, for one bucket.
//!
//! Each `Args` type mirrors the parameter struct of its kernel. The modules depend one way:
//! `linear`, `route`, `experts` and `images` choose among `matvec`, `matmul` and `exact`; those build on
//! `lora`, that on `gemm`, and that on `epilogue` and `prefetch`.

mod attention;
mod attention_kernels;
mod convolution;
mod delta_net;
mod embed;
mod epilogue;
mod exact;
mod experts;
mod gemm;
mod head_linear;
mod images;
mod latent;
mod launch;
mod linear;
mod lora;
mod mamba;
mod matmul;
mod matvec;
mod matvec_layout;
mod norm;
mod panels;
mod prefetch;
mod prepack;
mod residency;
mod route;
mod rows;
mod sampling;
mod tiling;
mod transfer;
#[cfg(test)]
mod variants;
mod workspace;

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use quantmill_graph::encoding::{BatchHeader, Sections};
use quantmill_graph::{
    Activation, Bucket, Error, Linear, Location, MemoryPlan, Op, Program, Result, Rows, Stage,
    Tensor, Value, Weight,
};

pub use self::attention::arrival_bytes;
pub use self::attention_kernels::QUERY_TILE_ROWS;
pub use self::convolution::arrange_filter;
use self::epilogue::Epilogue;
pub use self::launch::Launch;
use self::launch::{Extent, LaunchHeader, TileList, Tiles};
use self::linear::LinearGroup;
use self::prepack::Offers;
use self::rows::Move;
use self::workspace::{Mark, Workspace};
use crate::device::DeviceWeight;
use crate::driver::{Address, Buffer, Context, Pinned};
use crate::hardware::Hardware;
use crate::kernel::Kernel;
use crate::layout::Matrix;

const MAX_PROJECTIONS: usize = Linear::MAX_PROJECTIONS;

/// The device memory that a program's launches use, besides its weights and tensors.
pub struct Memory {
    pub context: Arc<Context>,
    pub plan: MemoryPlan,
    /// The plan's buffers.
    pub scratch: Vec<Buffer>,
    /// Temporaries that pass between launches.
    pub workspace: Buffer,
    /// Where the blocks of a launch leave results for each other. A stage starts by zeroing them.
    pub mailboxes: Buffer,
    /// Decode attention's arrival counters, which are 0 between launches.
    pub arrivals: Buffer,
    /// The encoded batch of the step that is running.
    pub batch: Buffer,
}

/// The pinned host memory of one step in flight.
pub struct Staging {
    pub batch: Pinned,
    pub inputs: Vec<Pinned>,
    pub outputs: Vec<Pinned>,
}

/// The launches of a stage of a step, in one bucket.
pub struct Lowered {
    pub launches: Vec<Launch>,
    /// If [`Memory::workspace`] or [`Memory::mailboxes`] is shorter, the launches must not run.
    pub workspace_bytes: usize,
    pub mailbox_bytes: usize,
}

pub fn lower(
    program: &Program,
    stage: &Stage,
    hardware: Hardware,
    memory: &Memory,
    staging: &Staging,
    bucket: Bucket,
) -> Result<Lowered> {
    let lowered = Lowered { launches: vec![], workspace_bytes: 0, mailbox_bytes: 0 };
    let mut step = Lowering {
        program,
        hardware,
        memory,
        staging,
        bucket,
        lowered,
        workspace: Workspace::default(),
        offers: Offers::default(),
        prefetch_ranges: Default::default(),
        activation: Activation::default(),
    };
    step.upload(stage)?;
    let uploads = step.lowered.launches.len();
    let mut ops = &program.ops()[stage.ops.clone()];
    while !ops.is_empty() {
        let (group, later) = ops.split_at(step.group_length(ops));
        let extent = step.extent(program.rows_of(&group[0]));
        let mark = step.workspace.mark();
        step.activation = group.iter().find_map(Op::activation).unwrap_or_default();
        step.prefetch_ranges = step.prefetch_ranges_for(later, extent)?;
        if extent.rows > 0 {
            step.group(group, extent)?;
        }
        step.file_offers(group)?;
        step.release(mark);
        ops = later;
    }
    step.clear_mailboxes(uploads);
    step.download(stage)?;
    Ok(Lowered { workspace_bytes: step.workspace.bytes(), ..step.lowered })
}

struct Lowering<'a> {
    program: &'a Program,
    hardware: Hardware,
    memory: &'a Memory,
    staging: &'a Staging,
    bucket: Bucket,
    lowered: Lowered,
    workspace: Workspace,
    offers: Offers,
    /// The next op's weights, which the current op prefetches.
    prefetch_ranges: [prefetch::PrefetchRange; MAX_PROJECTIONS],
    /// The activation of the current op's gate.
    activation: Activation,
}

impl Lowering<'_> {
    /// How many of the first ops are lowered together, because they can share a launch.
    fn group_length(&self, ops: &[Op]) -> usize {
        match ops {
            [Op::Route(router), Op::Route(gate), Op::Experts(shared), ..]
                if self.is_shared_expert(router, gate, shared) =>
            {
                3
            }
            [Op::Route(router), Op::Experts(op), ..] if op.selection == router.selection => 2,
            _ => self
                .shared_mlp_length(ops)
                .or(self.linear_group(ops).map(LinearGroup::len))
                .unwrap_or(1),
        }
    }

    fn group(&mut self, group: &[Op], extent: Extent) -> Result<()> {
        match (group, self.linear_group(group)) {
            (_, Some(linear)) => self.linear(linear, extent),
            ([Op::Route(router), Op::Route(gate), Op::Experts(shared)], _) => {
                self.route_with_shared_expert(router, gate, shared, extent)
            }
            ([Op::Route(router), Op::Linear(first), .., Op::Linear(down)], _) => {
                self.route_with_shared_mlp(router, [first, down], extent)
            }
            ([Op::Route(router), Op::Experts(op)], _) => self.experts(op, Some(router), extent),
            _ => self.op(&group[0], extent),
        }
    }

    fn op(&mut self, op: &Op, extent: Extent) -> Result<()> {
        match op {
            Op::Mamba(op) => self.mamba(op, extent),
            Op::ShortConvolution(op) => self.short_convolution(op),
            Op::HeadLinear { input, projection, output } => {
                self.head_linear(projection, [*input, *output], extent)
            }
            Op::Embed { table, scale, axis, previous, output } => {
                self.embed(table, *scale, *axis, previous.as_ref(), *output, extent)
            }
            Op::Norm { output, .. }
            | Op::PostNorm { output, .. }
            | Op::LayerNorm { output, .. } => self.norm(op, *output, extent),
            // Stages are lowered one at a time, without the exchanges between them.
            Op::Exchange { .. } => Ok(()),
            Op::Linear(_) => unreachable!("a linear op is lowered as a group"),
            Op::Image(op) => self.image_op(op),
            &Op::Gate { gate, up, up_offset, output, .. } => {
                self.gate([gate, up], up_offset, output, extent)
            }
            &Op::Add { branch, residual, output } => {
                let epilogue = self.residual_epilogue(Some(residual))?;
                self.lone_epilogue(epilogue, [branch, output], extent)
            }
            &Op::Softcap { input, softcap, output } => {
                self.lone_epilogue(Epilogue::Softcap(softcap), [input, output], extent)
            }
            &Op::Activate { input, output, .. } => {
                self.lone_epilogue(Epilogue::Activate, [input, output], extent)
            }
            Op::Clamp { input, bounds, output } => self.clamp([*input, *output], bounds, extent),
            Op::Permute { input, order, output } => self.permute([*input, *output], order, extent),
            Op::Affine(op) => self.affine(op, extent),
            Op::Attention(op) => self.attention(op),
            Op::DeltaNet(op) => self.delta_net(op),
            Op::Route(op) => self.route(op, extent),
            Op::Experts(op) => self.experts(op, None, extent),
            &Op::Gather { input, output } => self.move_rows(Move::Gather, [input, output], extent),
            &Op::Pool { input, output } => self.move_rows(Move::Pool, [input, output], extent),
            &Op::Scatter { base, patches, adds, output } => {
                let scatter = Move::Scatter { patches: self.value(patches)?, adds };
                self.move_rows(scatter, [base, output], extent)
            }
            Op::ProcessLogits { logits, output } => self.process_logits(*logits, *output, extent),
            Op::Sample { logits, output } => self.sample(*logits, *output, extent),
            Op::LogProb { logits, output } => self.log_prob(*logits, *output, extent),
            &Op::TopLogProbs { logits, sampled, ids, log_probs } => {
                self.top_log_probs([logits, sampled, ids, log_probs], extent)
            }
        }
    }

    fn launch(&mut self, kernel: Kernel, grid: [usize; 3], args: impl Pod) -> &mut Launch {
        let kernel = epilogue::with_activation(kernel, self.activation);
        let launches = &mut self.lowered.launches;
        launches.push(Launch::new(kernel, grid, args));
        let last = launches.len() - 1;
        &mut launches[last]
    }

    fn extent(&self, rows: Rows) -> Extent {
        let adapters = (self.bucket.has_adapters && rows != Rows::Images)
            .then(|| self.in_batch(self.sections().adapters[rows as usize]));
        let header = self.header(BatchHeader::rows_at(rows));
        Extent { header, rows: self.bucket.rows(rows), adapters }
    }

    fn tile_list(&self, tiles: Tiles) -> TileList {
        let (sections, bucket) = (self.sections(), self.bucket);
        let (count_at, section, count) = match tiles {
            Tiles::Decodes => (BatchHeader::DECODES_AT, sections.decodes, bucket.decodes),
            Tiles::Prefills => {
                (BatchHeader::QUERY_TILES_AT, sections.query_tiles, bucket.query_tiles)
            }
            Tiles::Outputs => {
                (BatchHeader::rows_at(Rows::Outputs), sections.output_tiles, bucket.outputs)
            }
        };
        let rows = match tiles {
            Tiles::Decodes => bucket.decode_rows,
            Tiles::Prefills => QUERY_TILE_ROWS.min(bucket.tokens),
            Tiles::Outputs => 1,
        };
        TileList { header: self.header(count_at), address: self.in_batch(section), count, rows }
    }

    /// Whether a step may take kernels that cannot serve adapters and round differently from those
    /// that can. In deterministic mode, a row must not notice whether its neighbours have adapters.
    fn may_ignore_adapters(&self) -> bool {
        !(self.hardware.deterministic && self.program.has_adapters())
    }

    /// For a kernel whose row count is this word of the encoded batch.
    fn header(&self, count: usize) -> LaunchHeader {
        LaunchHeader { row_count: self.in_batch(count), ..LaunchHeader::zeroed() }
    }

    fn sections(&self) -> Sections {
        Sections::of(self.bucket)
    }

    fn in_batch(&self, word: usize) -> Address {
        self.memory.batch.address() + 4 * word as Address
    }

    /// Allocates workspace that lasts until the end of the op.
    fn temporary(&mut self, bytes: usize) -> Address {
        self.temporary_since(self.lowered.launches.len(), bytes)
    }

    /// The same for a temporary that an earlier launch writes.
    fn temporary_since(&mut self, launch: usize, bytes: usize) -> Address {
        self.memory.workspace.address() + self.workspace.allocate(bytes, launch) as Address
    }

    /// Frees the temporaries since a mark.
    fn release(&mut self, mark: Mark) {
        self.workspace.release(mark, self.lowered.launches.len());
    }

    /// Allocates mailboxes that no other launch of the stage has.
    fn mailboxes(&mut self, words: usize) -> Address {
        let start = self.lowered.mailbox_bytes;
        self.lowered.mailbox_bytes += (4 * words).next_multiple_of(128);
        self.memory.mailboxes.address() + start as Address
    }

    fn width(&self, value: Value) -> usize {
        self.program[value].width
    }

    fn value(&self, value: Value) -> Result<Address> {
        match (&self.program[value].location, self.memory.plan.buffer(value)) {
            (Location::Tensor(tensor), _) => self.tensor(tensor),
            (Location::Scratch, Some(buffer)) => Ok(self.memory.scratch[buffer].address()),
            (Location::Scratch, None) => {
                Err(Error::Input("the program reads a value that it never writes".into()))
            }
        }
    }

    fn tensor(&self, tensor: &Tensor) -> Result<Address> {
        let buffer = tensor.storage::<Buffer>()?;
        let here = buffer.is_in(&self.memory.context);
        here.then(|| buffer.address()).ok_or_else(|| Error::WrongDevice("a tensor".into()))
    }

    /// Null for an absent tensor.
    fn optional(&self, tensor: Option<&Tensor>) -> Result<Address> {
        tensor.map_or(Ok(0), |tensor| self.tensor(tensor))
    }

    fn matrix(&self, weight: &Weight) -> Result<Matrix> {
        let uploaded = weight.storage::<DeviceWeight>()?;
        let here = uploaded.buffer.is_in(&self.memory.context);
        here.then_some(uploaded.matrix)
            .ok_or_else(|| Error::WrongDevice(format!("weight `{}`", weight.name())))
    }
}
