//! A program with its scratch memory, and a recorded CUDA graph for each bucket that it has met.
//!
//! Two steps can be in flight. They run one after the other on one stream, so they share all device
//! memory. Only the pinned memory that a step reads its batch from and writes its outputs to exists
//! twice, and a graph holds those addresses, so each slot has graphs of its own. Where a step
//! has several stages, each is a graph, and takes a slot as a step would.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use quantmill_graph::{
    Batch, Bucket, Bucketing, Error, Executable, KernelTime, Limits, MAX_DECODE_ROWS, Precision,
    Program, Result, Stage, Value, largest_by_place, plan,
};

use crate::driver::{Buffer, Call, Context, Event, Graph, Pinned, Stream};
use crate::library::Library;
use crate::ops::{self, Launch, Lowered, Memory, QUERY_TILE_ROWS, Staging};

/// The most steps in flight.
pub const SLOTS: usize = 2;

/// Kernels index rows, positions and page tables with 32-bit integers.
const MAX_COUNT: usize = 1 << 24;

/// A server can meet thousands of buckets, and a graph holds memory. Past this many, all are
/// dropped; recording one again takes milliseconds. The stages of a step count as one.
const MAX_GRAPHS: usize = 1024;

pub struct CudaExecutable {
    /// They come first, to be dropped before what they refer to.
    graphs: HashMap<GraphKey, Graph>,
    stream: Arc<Stream>,
    library: Arc<Library>,
    program: Program,
    stages: Vec<Stage>,
    bucketing: Bucketing,
    memory: Memory,
    slots: Vec<Slot>,
    /// The slots of the steps in flight, oldest first.
    in_flight: VecDeque<usize>,
    /// The slot of the step that was last waited for.
    finished: usize,
    /// The graph that was launched last, and the true row counts of its step.
    last: Option<(GraphKey, Bucket)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct GraphKey {
    bucket: Bucket,
    stage: usize,
    slot: usize,
}

struct Slot {
    staging: Staging,
    /// The length of each output of its last step.
    output_words: Vec<usize>,
    done: Event,
}

impl Slot {
    fn new(context: &Arc<Context>, program: &Program, bucketing: &Bucketing) -> Result<Self> {
        let stages = program.stages();
        let bytes = |value| program[value].bytes(program[value].rows.limit(bucketing.limits));
        let pinned = |list: fn(&Stage) -> &[Value]| -> Result<Vec<_>> {
            let sizes = largest_by_place(&stages, list, bytes);
            sizes.into_iter().map(|bytes| Pinned::new(context, bytes / 4)).collect()
        };
        let staging = Staging {
            batch: Pinned::new(context, bucketing.max_words(program))?,
            inputs: pinned(|stage| &stage.inputs)?,
            outputs: pinned(|stage| &stage.outputs)?,
        };
        let output_words = vec![0; staging.outputs.len()];
        Ok(Self { staging, output_words, done: Event::new(context)? })
    }
}

impl CudaExecutable {
    pub fn new(
        library: Arc<Library>,
        stream: Arc<Stream>,
        program: Program,
        limits: Limits,
        max_bytes: usize,
    ) -> Result<Self> {
        let Limits { tokens, sequences, outputs, images, context } = limits;
        let size = tokens.max(sequences).max(outputs).max(images).max(context);
        if size > MAX_COUNT {
            let what = "the row count or context of a program".into();
            return Err(Error::TooLarge { what, size, limit: MAX_COUNT });
        }
        let bucketing = Bucketing {
            limits,
            tile_rows: QUERY_TILE_ROWS,
            decode_rows: if program.precision() == Precision::Fast { MAX_DECODE_ROWS } else { 0 },
            exact_rows: 0,
            min_with_prefill: [32, 8, 4],
            // Attention splits the context by itself, so one bucket serves all lengths.
            min_context: usize::MAX,
        };
        let context = &library.context;
        let plan = plan(&program, limits, max_bytes)?;
        let scratch = plan.buffer_bytes.iter().map(|&bytes| Buffer::new(context, "scratch", bytes));
        let memory = Memory {
            context: Arc::clone(context),
            scratch: scratch.collect::<Result<_>>()?,
            plan,
            workspace: Buffer::new(context, "workspace", 0)?,
            mailboxes: Buffer::new(context, "mailboxes", 0)?,
            arrivals: Buffer::new(context, "counters", ops::arrival_bytes(library.hardware))?,
            batch: Buffer::new(context, "a batch", 4 * bucketing.max_words(&program))?,
        };
        memory.arrivals.fill(0)?;
        memory.batch.fill(0)?;
        let mut this = Self {
            graphs: HashMap::new(),
            stream,
            slots: vec![Slot::new(context, &program, &bucketing)?],
            stages: program.stages(),
            library,
            program,
            bucketing,
            memory,
            in_flight: VecDeque::new(),
            finished: 0,
            last: None,
        };
        // Foreign weights and a lack of memory are reported now, not at some later step.
        this.lower_all(bucketing.largest(), 0)?;
        Ok(this)
    }

    /// The launches of some stages in a bucket. If they need more workspace, it grows, and all graphs
    /// are dropped.
    fn lower(&mut self, bucket: Bucket, stages: Range<usize>, slot: usize) -> Result<Vec<Launch>> {
        loop {
            let (hardware, staging) = (self.library.hardware, &self.slots[slot].staging);
            let (mut all, mut needed) = (vec![], [0; 2]);
            for stage in &self.stages[stages.clone()] {
                let Lowered { launches, workspace_bytes, mailbox_bytes } =
                    ops::lower(&self.program, stage, hardware, &self.memory, staging, bucket)?;
                all.extend(launches);
                needed = [needed[0].max(workspace_bytes), needed[1].max(mailbox_bytes)];
            }
            if needed[0] <= self.memory.workspace.bytes()
                && needed[1] <= self.memory.mailboxes.bytes()
            {
                return Ok(all);
            }
            self.drop_graphs()?;
            let Memory { workspace, mailboxes, context, .. } = &mut self.memory;
            for (buffer, needed) in [workspace, mailboxes].into_iter().zip(needed) {
                // The old one is freed first, since there may be no room for both.
                for bytes in [0, needed.max(buffer.bytes())] {
                    *buffer = Buffer::new(context, "workspace", bytes)?;
                }
            }
        }
    }

    fn lower_all(&mut self, bucket: Bucket, slot: usize) -> Result<Vec<Launch>> {
        self.lower(bucket, 0..self.stages.len(), slot)
    }

    fn drop_graphs(&mut self) -> Result<()> {
        self.stream.synchronise().map(|()| self.graphs.clear())
    }

    fn record(&self, launches: &[Launch]) -> Result<Graph> {
        let functions = self.library.load(launches.iter().map(|launch| &launch.kernel))?;
        let calls = launches.iter().enumerate().map(|(index, launch)| Call {
            function: &functions[&launch.kernel],
            grid: launch.grid,
            threads: launch.kernel.threads,
            shared_bytes: launch.shared_bytes,
            args: &launch.args[..launch.kernel.args_bytes()],
            // The first launch uploads the batch, which later kernels read before `await_inputs`,
            // so the second must not overlap with it.
            overlap: self.library.hardware.overlap && index > 1,
        });
        // The device's stream would also record what other threads submit meanwhile.
        let recorder = Stream::new(&self.library.context)?;
        // SAFETY: the arguments have the length that compiling the kernel checked.
        unsafe { recorder.record(&calls.collect::<Vec<_>>()) }
    }

    fn ensure_graph(&mut self, key: GraphKey) -> Result<()> {
        if !self.graphs.contains_key(&key) {
            if self.graphs.len() == MAX_GRAPHS * self.stages.len() {
                self.drop_graphs()?;
            }
            let launches = self.lower(key.bucket, key.stage..key.stage + 1, key.slot)?;
            self.graphs.insert(key, self.record(&launches)?);
        }
        Ok(())
    }

    /// A slot that no step in flight has. The second is made only once two are in flight, since
    /// the inputs and outputs of an image can take a lot of pinned memory.
    fn free_slot(&mut self) -> Result<usize> {
        let is_free = |slot: &usize| !self.in_flight.contains(slot);
        let slot = (0..SLOTS).find(is_free).ok_or_else(Error::too_many_in_flight)?;
        self.ensure_slot(slot).map(|()| slot)
    }

    fn ensure_slot(&mut self, slot: usize) -> Result<()> {
        if slot == self.slots.len() {
            self.slots.push(Slot::new(&self.library.context, &self.program, &self.bucketing)?);
        }
        Ok(())
    }

    /// Checks a step, and puts its data where the first graph of a free slot reads it.
    fn prepare_step(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<GraphKey> {
        self.last = None;
        self.program.validate(self.bucketing.limits, batch, inputs)?;
        let slot = self.prepare_stage(0, Bucket::rows_of(batch), inputs)?;
        let bucket = self.bucketing.encode(batch, self.slots[slot].staging.batch.words_mut());
        Ok(GraphKey { bucket, stage: 0, slot })
    }

    /// Puts a stage's inputs in a free slot, and returns that.
    fn prepare_stage(&mut self, stage: usize, counts: Bucket, inputs: &[&[f32]]) -> Result<usize> {
        let slot = self.free_slot()?;
        let Slot { staging, output_words, .. } = &mut self.slots[slot];
        for (pinned, input) in staging.inputs.iter_mut().zip(inputs) {
            pinned.words_mut()[..input.len()].copy_from_slice(bytemuck::cast_slice(input));
        }
        for (words, &value) in output_words.iter_mut().zip(&self.stages[stage].outputs) {
            *words = counts.rows(self.program[value].rows) * self.program[value].width;
        }
        Ok(slot)
    }

    /// Launches a stage that has been prepared.
    fn launch(&mut self, key: GraphKey, counts: Bucket) -> Result<()> {
        self.ensure_graph(key)?;
        // SAFETY: `self` keeps alive all that the graph refers to, and waits before it frees any.
        // The slot is left alone while it is in flight. `validate` has bounded every index that the
        // batch supplies.
        unsafe { self.stream.launch_graph(&self.graphs[&key], &self.slots[key.slot].done)? };
        self.in_flight.push_back(key.slot);
        self.last = Some((key, counts));
        Ok(())
    }
}

impl Drop for CudaExecutable {
    fn drop(&mut self) {
        // A step in flight still uses the memory. An error means that none is running any more.
        _ = self.stream.synchronise();
    }
}

impl Executable for CudaExecutable {
    fn submit(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<()> {
        let key = self.prepare_step(batch, inputs)?;
        self.launch(key, Bucket::rows_of(batch))
    }

    fn resume(&mut self, inputs: &[&[f32]]) -> Result<()> {
        let paused = self.last.filter(|(key, _)| key.stage + 1 < self.stages.len());
        let (GraphKey { bucket, stage, .. }, counts) =
            paused.ok_or_else(Error::nothing_to_resume)?;
        self.stages[stage + 1].check_inputs(&self.program, |it| counts.rows(it.rows), inputs)?;
        let slot = self.prepare_stage(stage + 1, counts, inputs)?;
        self.launch(GraphKey { bucket, stage: stage + 1, slot }, counts)
    }

    fn wait(&mut self) -> Result<()> {
        self.finished = self.in_flight.pop_front().ok_or_else(Error::nothing_in_flight)?;
        self.slots[self.finished].done.wait()
    }

    fn output(&self, index: usize) -> &[u32] {
        if self.in_flight.contains(&self.finished) {
            return &[];
        }
        let Slot { staging, output_words, .. } = &self.slots[self.finished];
        &staging.outputs[index].words()[..output_words[index]]
    }

    fn warm_up(&mut self) -> Result<()> {
        let buckets = self.bucketing.covering(self.program.has_adapters());
        let mut launches = vec![];
        for &bucket in &buckets {
            launches.extend(self.lower_all(bucket, 0)?);
        }
        self.library.load(launches.iter().map(|launch| &launch.kernel))?;
        // Decoding is the most sensitive to a pause, so its graphs are recorded now too.
        for slot in 0..SLOTS {
            self.ensure_slot(slot)?;
            for &bucket in buckets.iter().filter(|bucket| bucket.query_tiles == 0) {
                let mut keys = (0..self.stages.len()).map(|stage| GraphKey { bucket, stage, slot });
                keys.try_for_each(|key| self.ensure_graph(key))?;
            }
        }
        Ok(())
    }

    fn poison(&mut self) -> Result<()> {
        self.stream.synchronise()?;
        let outputs = self.slots.iter_mut().flat_map(|slot| &mut slot.staging.outputs);
        outputs.for_each(|output| output.words_mut().fill(u32::MAX));
        let mut buffers =
            self.memory.scratch.iter().chain([&self.memory.workspace, &self.memory.mailboxes]);
        buffers.try_for_each(|buffer| buffer.fill(0xff))
    }

    /// Kernels stamp the time themselves: events between them would stop them from overlapping.
    fn profile(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<Vec<KernelTime>> {
        let GraphKey { bucket, slot, .. } = self.prepare_step(batch, inputs)?;
        let mut launches = self.lower(bucket, 0..1, slot)?;
        let mut stamps = vec![[0_u64; 2]; launches.len()];
        let buffer =
            Buffer::new(&self.library.context, "time stamps", size_of_val(stamps.as_slice()))?;
        for (launch, address) in launches.iter_mut().zip((buffer.address()..).step_by(16)) {
            launch.stamp_at(address);
        }
        let graph = self.record(&launches)?;
        // The first replay also uploads the graph.
        for _ in 0..2 {
            buffer.fill(0)?;
            // SAFETY: as in `submit`; the stamps' buffer outlives the wait.
            let launched = unsafe { self.stream.launch_graph(&graph, &self.slots[slot].done) };
            self.stream.synchronise().and(launched)?;
        }
        self.finished = slot;
        buffer.read(0, bytemuck::cast_slice_mut(&mut stamps))?;

        let seconds = |from: u64, to: u64| to.saturating_sub(from) as f64 / 1e9;
        let mut last_end = u64::MAX;
        let times = launches.into_iter().zip(stamps).map(|(launch, [start, end])| {
            let (bytes, flops) = launch.work_on(batch);
            let idle_seconds = seconds(std::mem::replace(&mut last_end, end), !start);
            KernelTime {
                name: launch.label,
                seconds: seconds(!start, end),
                idle_seconds,
                bytes,
                flops,
            }
        });
        Ok(times.collect())
    }
}
