//! A program with its scratch memory, and a recorded graph for each bucket that it has met.

use std::collections::HashMap;
use std::sync::Arc;

use quantmill_graph::{Batch, Error, Executable, KernelTime, Limits, Program, Result, plan};

use crate::driver::{Buffer, Call, Graph, Pinned, Stream};
use crate::library::Library;
use crate::ops::{self, Launch, Lowered, Memory};
use crate::step::{Bucket, Record};

/// Kernels index rows, positions and page tables with 32-bit integers.
const MAX_COUNT: usize = 1 << 24;

/// A server can meet thousands of buckets, and a graph holds memory. Past this many, all are
/// dropped; recording one again takes milliseconds.
const MOST_GRAPHS: usize = 512;

pub struct Replayer {
    // Graphs come first, to be dropped before what they refer to.
    graphs: HashMap<Bucket, Graph>,
    stream: Stream,
    library: Arc<Library>,
    program: Program,
    limits: Limits,
    memory: Memory,
    /// The length of each output after the last step.
    output_words: Vec<usize>,
}

impl Replayer {
    pub fn new(
        library: Arc<Library>,
        program: Program,
        limits: Limits,
        max_bytes: usize,
    ) -> Result<Self> {
        let size = limits.tokens.max(limits.sequences).max(limits.outputs).max(limits.context);
        if size > MAX_COUNT {
            let what = "the row count or context of a program".into();
            return Err(Error::TooLarge { what, size, limit: MAX_COUNT });
        }
        let context = &library.context;
        let plan = plan(&program, limits, max_bytes)?;
        let scratch = plan.buffer_bytes.iter().map(|&bytes| Buffer::new(context, "scratch", bytes));
        let pinned = |values: &[_]| -> Result<Vec<_>> {
            let infos = values.iter().map(|&value| &program[value]);
            infos.map(|info| Pinned::new(context, info.rows.limit(limits) * info.width)).collect()
        };
        let record_words = Record::most_words(&program, limits);
        let memory = Memory {
            context: Arc::clone(context),
            scratch: scratch.collect::<Result<_>>()?,
            plan,
            workspace: Buffer::new(context, "workspace", 0)?,
            arrivals: Buffer::new(context, "counters", ops::arrival_bytes(library.hardware))?,
            record: Buffer::new(context, "the step's record", 4 * record_words)?,
            host_record: Pinned::new(context, record_words)?,
            inputs: pinned(program.inputs())?,
            outputs: pinned(program.outputs())?,
        };
        memory.arrivals.fill(0)?;
        memory.record.fill(0)?;
        let (stream, output_words) = (Stream::new(context)?, vec![0; program.outputs().len()]);
        let mut this =
            Self { graphs: HashMap::new(), stream, library, program, limits, memory, output_words };
        // Foreign weights and a lack of memory are reported now, not at some later step.
        this.lower(Bucket::largest(limits))?;
        Ok(this)
    }

    /// The launches of a bucket. If they need more workspace, it grows, and all graphs are dropped.
    fn lower(&mut self, bucket: Bucket) -> Result<Vec<Launch>> {
        loop {
            let Lowered { launches, workspace_bytes } =
                ops::lower(&self.program, self.library.hardware, &self.memory, bucket)?;
            if workspace_bytes <= self.memory.workspace.bytes() {
                return Ok(launches);
            }
            self.graphs.clear();
            self.memory.workspace =
                Buffer::new(&self.library.context, "workspace", workspace_bytes)?;
        }
    }

    fn record(&self, launches: &[Launch]) -> Result<Graph> {
        let functions = self.library.load(launches.iter().map(|launch| &launch.kernel))?;
        let calls = launches.iter().enumerate().map(|(index, launch)| Call {
            function: &functions[&launch.kernel],
            grid: launch.grid,
            threads: launch.kernel.threads,
            shared_bytes: launch.shared_bytes,
            args: &launch.args[..launch.kernel.args_bytes()],
            // The first launch brings the record, which every other reads before its wait.
            overlap: self.library.hardware.overlap && index > 1,
        });
        // SAFETY: the arguments have the length that compiling the kernel checked.
        unsafe { self.stream.record(&calls.collect::<Vec<_>>()) }
    }

    /// Checks a step and puts its data where the graph reads it.
    fn stage(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<Bucket> {
        self.program.admit(self.limits, batch, inputs)?;
        for (pinned, input) in self.memory.inputs.iter_mut().zip(inputs) {
            pinned.words_mut()[..input.len()].copy_from_slice(bytemuck::cast_slice(input));
        }
        for (words, &value) in self.output_words.iter_mut().zip(self.program.outputs()) {
            *words = self.program[value].rows.count(batch) * self.program[value].width;
        }
        // Pictures are too costly to round their number up.
        let tokens =
            if self.program.has_pictures() { batch.tokens.len() } else { self.limits.tokens };
        let (limits, words) =
            (Limits { tokens, ..self.limits }, self.memory.host_record.words_mut());
        Ok(Record::write(batch, self.program.precision(), limits, words))
    }
}

impl Executable for Replayer {
    fn run(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<()> {
        let bucket = self.stage(batch, inputs)?;
        if !self.graphs.contains_key(&bucket) {
            if self.graphs.len() == MOST_GRAPHS {
                self.graphs.clear();
            }
            let launches = self.lower(bucket)?;
            self.graphs.insert(bucket, self.record(&launches)?);
        }
        // SAFETY: `self` owns or keeps alive all that the graph refers to, and `admit` has bounded
        // every index that the batch supplies.
        unsafe { self.stream.replay(&self.graphs[&bucket]) }
    }

    fn output(&self, index: usize) -> &[u32] {
        &self.memory.outputs[index].words()[..self.output_words[index]]
    }

    fn poison(&mut self) -> Result<()> {
        self.memory.outputs.iter_mut().for_each(|output| output.words_mut().fill(u32::MAX));
        self.memory
            .scratch
            .iter()
            .chain([&self.memory.workspace])
            .try_for_each(|buffer| buffer.fill(0xff))
    }

    /// Kernels stamp the time themselves: events between them would stop them from overlapping.
    fn profile(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<Vec<KernelTime>> {
        let bucket = self.stage(batch, inputs)?;
        let mut launches = self.lower(bucket)?;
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
            // SAFETY: as in `run`; the stamps' buffer outlives the replay.
            unsafe { self.stream.replay(&graph)? };
        }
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
