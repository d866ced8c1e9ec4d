//! Runs a program step by step.
//!
//! wgpu cannot replay commands, so every step is encoded anew. With two steps in flight, that
//! overlaps with the device's work. Commands depend on a batch's bucket alone, so while a step of
//! decoding runs, the next is encoded ahead even if it cannot be submitted yet. Where a step has
//! several stages, each is submitted as a step would be.

use std::collections::{HashMap, HashSet, VecDeque};

use quantmill_graph::{
    Batch, Bucket, Error, Executable, KernelTime, Limits, Program, Result, Stage, Value,
    largest_by_place,
};
use wgpu::{Buffer, CommandBuffer, CommandEncoder, MapMode, SubmissionIndex};

use crate::bucket::{Buckets, PhasedBucket};
use crate::gpu::{COPY_BYTES, Use};
use crate::launch::{Dispatch, Launch};
use crate::ops::{Memory, lower};
use crate::profile::Stopwatch;
use crate::shader::Shader;
use crate::{Wgpu, fallback};

/// The most steps in flight.
pub const SLOTS: usize = 2;

/// Buckets whose dispatches are kept. Past this, they are all prepared again.
const MAX_BUCKETS: usize = 256;

pub struct WgpuExecutable {
    device: Wgpu,
    program: Program,
    stages: Vec<Stage>,
    pub buckets: Buckets,
    memory: Memory,
    batch_words: Vec<u32>,
    /// Where each output of each stage is on the device.
    sources: Vec<Vec<Buffer>>,
    /// For each slot, a buffer for each output, which the host can map.
    downloads: Vec<Vec<Buffer>>,
    in_flight: VecDeque<InFlight>,
    /// The outputs of the step that was last waited for.
    outputs: Vec<Vec<u32>>,
    /// For each bucket, those of each stage.
    dispatches: HashMap<PhasedBucket, Vec<Vec<Dispatch>>>,
    /// Commands encoded ahead of time.
    ahead: Option<(CommandKey, Vec<CommandBuffer>)>,
    /// What was submitted last, and the true row counts of its step.
    last: Option<(CommandKey, Bucket)>,
}

/// All that a submission's commands depend on.
#[derive(Clone, Copy, PartialEq)]
struct CommandKey {
    bucket: PhasedBucket,
    stage: usize,
    slot: usize,
}

/// A step that has been submitted.
struct InFlight {
    slot: usize,
    submission: SubmissionIndex,
    /// The length of each output.
    output_words: Vec<usize>,
}

impl WgpuExecutable {
    pub fn new(device: Wgpu, program: Program, limits: Limits) -> Result<Self> {
        let buckets @ Buckets { bucketing, .. } = Buckets::new(&device, limits);
        let mut memory = Memory::new(&device, &program, &bucketing)?;
        let stages = program.stages();
        // This allocates the scratch that kernels need, so that a lack of memory shows now.
        for stage in &stages {
            lower(&device, &program, stage, &mut memory, buckets.largest(&program))?;
        }
        let sources = |stage: &Stage| stage.outputs.iter().map(|&it| memory.value(it)).collect();
        let mut this = Self {
            sources: stages.iter().map(sources).collect::<Result<_>>()?,
            batch_words: vec![0; bucketing.max_words(&program)],
            outputs: vec![vec![]; stages.iter().map(|it| it.outputs.len()).max().unwrap_or(0)],
            stages,
            device,
            program,
            buckets,
            memory,
            downloads: vec![],
            in_flight: VecDeque::new(),
            dispatches: HashMap::new(),
            ahead: None,
            last: None,
        };
        this.free_slot().map(|_| this)
    }

    /// The launches of each stage.
    fn lower(&mut self, bucket: PhasedBucket) -> Result<Vec<Vec<Launch>>> {
        let Self { device, program, stages, memory, .. } = self;
        stages.iter().map(|stage| lower(device, program, stage, memory, bucket)).collect()
    }

    /// The kernels that a step in this bucket takes.
    pub fn shaders(&mut self, bucket: PhasedBucket) -> Result<HashSet<Shader>> {
        let launches = self.lower(bucket)?;
        let distinct: HashSet<_> =
            launches.iter().flatten().map(|launch| launch.shader()).collect();
        Ok(distinct.into_iter().cloned().collect())
    }

    /// The kernels that any batch of sequences can take.
    pub fn all_shaders(&mut self) -> Result<HashSet<Shader>> {
        let mut shaders = HashSet::new();
        for bucket in self.buckets.covering(&self.program) {
            shaders.extend(self.shaders(bucket)?);
        }
        Ok(shaders)
    }

    /// A slot that no step in flight has. The second is made only once two are in flight, since the
    /// outputs of an image can take a lot of memory.
    fn free_slot(&mut self) -> Result<usize> {
        let is_free = |&slot: &usize| self.in_flight.iter().all(|step| step.slot != slot);
        let slot = (0..SLOTS).find(is_free).ok_or_else(Error::too_many_in_flight)?;
        if slot == self.downloads.len() {
            let bytes = |value: Value| {
                let info = &self.program[value];
                let room = self.memory.value(value).map_or(0, |source| source.size() as usize);
                info.bytes(info.rows.limit(self.buckets.bucketing.limits)).min(room)
            };
            let sizes = largest_by_place(&self.stages, |stage| &stage.outputs, bytes);
            let download = |bytes| self.device.gpu.buffer("an output", bytes, Use::Download);
            self.downloads.push(sizes.into_iter().map(download).collect::<Result<_>>()?);
        }
        Ok(slot)
    }

    /// Submits a step. If it is `timed`, the result has a stopwatch for its kernels.
    fn start(
        &mut self,
        batch: &Batch,
        inputs: &[&[f32]],
        timed: bool,
    ) -> Result<(PhasedBucket, Option<Stopwatch>)> {
        self.last = None;
        self.program.validate(self.buckets.bucketing.limits, batch, inputs)?;
        let (gpu, slot) = (self.device.gpu.clone(), self.free_slot()?);
        gpu.guard("a step", 0, || {
            let bucket = self.prepare(batch)?;
            let stopwatch =
                timed.then(|| Stopwatch::new(&gpu, &self.dispatches[&bucket][0])).transpose()?;
            // This write follows any step in flight.
            let words = &self.batch_words[..self.batch_words[0] as usize];
            gpu.queue.write_buffer(&self.memory.batch, 0, bytemuck::cast_slice(words));
            let key = CommandKey { bucket, stage: 0, slot };
            self.start_stage(key, Bucket::rows_of(batch), inputs, stopwatch.as_ref())?;
            Ok((bucket, stopwatch))
        })
    }

    /// Submits a stage of a step whose batch is on the device.
    fn start_stage(
        &mut self,
        key: CommandKey,
        counts: Bucket,
        inputs: &[&[f32]],
        stopwatch: Option<&Stopwatch>,
    ) -> Result<()> {
        let (gpu, stage) = (&*self.device.gpu, &self.stages[key.stage]);
        for (&value, floats) in stage.inputs.iter().zip(inputs) {
            gpu.queue.write_buffer(&self.memory.value(value)?, 0, bytemuck::cast_slice(floats));
        }
        let submission = match self.ahead.take() {
            Some((encoded, commands)) if encoded == key && stopwatch.is_none() => {
                gpu.submit_each(commands)
            }
            // The device starts on the first submission while the rest are being encoded.
            _ => gpu.submit_each(self.encode(key, stopwatch)),
        }?;
        let CommandKey { bucket, slot, .. } = key;
        let is_decoding = bucket.counts.decodes > 0 && bucket.counts.query_tiles == 0;
        if is_decoding && self.in_flight.is_empty() && self.stages.len() == 1 {
            self.ahead = Some((key, self.encode(key, None).collect()));
        }
        let infos = stage.outputs.iter().map(|&value| &self.program[value]);
        let output_words = infos.map(|info| counts.rows(info.rows) * info.width).collect();
        self.in_flight.push_back(InFlight { slot, submission, output_words });
        self.last = Some((key, counts));
        Ok(())
    }

    /// Encodes a batch, and prepares the dispatches of its bucket if they are new.
    fn prepare(&mut self, batch: &Batch) -> Result<PhasedBucket> {
        loop {
            let bucket = self.buckets.encode(batch, &mut self.batch_words);
            if self.dispatches.contains_key(&bucket) {
                return Ok(bucket);
            }
            if self.dispatches.len() == MAX_BUCKETS {
                self.dispatches.clear();
            }
            let stages = self.lower(bucket)?;
            match stages.iter().map(|it| Dispatch::prepare(&self.device, it)).collect() {
                Ok(dispatches) => _ = self.dispatches.insert(bucket, dispatches),
                Err(failure) => self.fall_back(failure)?,
            }
        }
    }

    /// Goes on with a lesser family of kernels, or returns the failure if there is none.
    fn fall_back(&mut self, failure: Error) -> Result<()> {
        self.device = fallback::after_failure(&self.device, failure)?;
        // Each family cuts a batch into tiles in its own way, so no earlier command may stay.
        self.buckets = Buckets::new(&self.device, self.buckets.bucketing.limits);
        self.dispatches.clear();
        (self.ahead, self.last) = (None, None);
        Ok(())
    }

    /// The submissions of one stage, each encoded when it is asked for.
    fn encode(
        &self,
        key: CommandKey,
        stopwatch: Option<&Stopwatch>,
    ) -> impl Iterator<Item = CommandBuffer> {
        let runs = self.runs(&self.dispatches[&key.bucket][key.stage], stopwatch.is_some());
        let last = runs.len() - 1;
        runs.into_iter().enumerate().map(move |(index, run)| {
            let mut encoder = self.device.gpu.encoder();
            if let Some(stopwatch) = stopwatch {
                stopwatch.encode(&mut encoder, run);
            } else {
                let mut pass = encoder.begin_compute_pass(&Default::default());
                run.iter().for_each(|dispatch| dispatch.encode(&mut pass));
            }
            if index == last {
                self.encode_downloads(&mut encoder, key);
            }
            encoder.finish()
        })
    }

    /// Divides dispatches among at least one submission. A stopwatch takes them all in one.
    fn runs<'a>(&self, dispatches: &'a [Dispatch], timed: bool) -> Vec<&'a [Dispatch]> {
        if timed || dispatches.is_empty() {
            return vec![dispatches];
        }
        let mut flops = 0;
        let runs = dispatches.chunk_by(|last, next| {
            flops += last.work.flops;
            let fits = flops + next.work.flops <= self.device.submission_flops;
            flops *= usize::from(fits);
            fits
        });
        runs.collect()
    }

    fn encode_downloads(&self, encoder: &mut CommandEncoder, key: CommandKey) {
        let copies = self.sources[key.stage].iter().zip(&self.downloads[key.slot]);
        for ((source, download), &value) in copies.zip(&self.stages[key.stage].outputs) {
            let (info, room) = (&self.program[value], download.size().min(source.size()));
            let bytes = (info.bytes(key.bucket.counts.rows(info.rows)) as u64).min(room);
            encoder.copy_buffer_to_buffer(source, 0, download, 0, bytes);
        }
    }
}

impl Executable for WgpuExecutable {
    fn submit(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<()> {
        self.start(batch, inputs, false).map(drop)
    }

    fn resume(&mut self, inputs: &[&[f32]]) -> Result<()> {
        let paused = self.last.filter(|(key, _)| key.stage + 1 < self.stages.len());
        let (CommandKey { bucket, stage, .. }, counts) =
            paused.ok_or_else(Error::nothing_to_resume)?;
        self.stages[stage + 1].check_inputs(&self.program, |it| counts.rows(it.rows), inputs)?;
        let key = CommandKey { bucket, stage: stage + 1, slot: self.free_slot()? };
        self.device.gpu.clone().guard("a step", 0, || self.start_stage(key, counts, inputs, None))
    }

    fn wait(&mut self) -> Result<()> {
        let InFlight { slot, submission, output_words } =
            self.in_flight.pop_front().ok_or_else(Error::nothing_in_flight)?;
        let (gpu, downloads) = (&*self.device.gpu, &self.downloads[slot][..output_words.len()]);
        gpu.guard("a step", 0, || {
            gpu.map_as(MapMode::Read, submission, downloads)?;
            for ((words, length), download) in
                self.outputs.iter_mut().zip(output_words).zip(downloads)
            {
                words.resize(length, 0);
                gpu.drain(download, bytemuck::cast_slice_mut(words))?;
            }
            Ok(())
        })
    }

    fn output(&self, index: usize) -> &[u32] {
        &self.outputs[index]
    }

    fn warm_up(&mut self) -> Result<()> {
        loop {
            let shaders = self.all_shaders()?;
            match self.device.pipelines.get(&self.device.gpu, &Vec::from_iter(&shaders)) {
                Ok(_) => return Ok(()),
                Err(failure) => self.fall_back(failure)?,
            }
        }
    }

    fn poison(&mut self) -> Result<()> {
        let largest = self.memory.scratch().map(|buffer| buffer.size() as usize).max();
        let nans = vec![0xff; largest.unwrap_or(0).min(COPY_BYTES)];
        for buffer in self.memory.scratch() {
            let size = buffer.size() as usize;
            for at in (0..size).step_by(COPY_BYTES) {
                self.device.gpu.write(buffer, at, &nans[..COPY_BYTES.min(size - at)])?;
            }
        }
        Ok(())
    }

    fn profile(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<Vec<KernelTime>> {
        let (bucket, stopwatch) = self.start(batch, inputs, true)?;
        self.wait()?;
        let (gpu, dispatches) = (&self.device.gpu, &self.dispatches[&bucket][0]);
        gpu.guard("a profile", 0, || stopwatch.map_or(Ok(vec![]), |it| it.read(gpu, dispatches)))
    }
}
