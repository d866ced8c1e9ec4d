//! Runs a program step by step.
//!
//! wgpu cannot replay commands, so while the device runs one step of decoding, the host encodes
//! the next. That is possible because commands depend on a batch's shape alone.

use std::collections::HashMap;

use quantmill_graph::{Batch, Executable, KernelTime, Limits, Program, Result};
use wgpu::{Buffer, CommandBuffer, CommandEncoder, MapMode};

use crate::gpu::{COPY_BYTES, Use};
use crate::launch::Dispatch;
use crate::ops::{Memory, lower};
use crate::profile::Stopwatch;
use crate::step::{Shape, write_batch};
use crate::{Wgpu, fallback};

/// Shapes whose dispatches are kept. Past this, they are all prepared again.
const MAX_SHAPES: usize = 256;

/// One of the program's outputs on its way to the host.
struct Output {
    source: Buffer,
    download: Buffer,
    words: Vec<u32>,
}

pub struct Steps {
    device: Wgpu,
    program: Program,
    limits: Limits,
    memory: Memory,
    batch_words: Vec<u32>,
    /// Mapped between steps.
    upload: Buffer,
    outputs: Vec<Output>,
    dispatches: HashMap<Shape, Vec<Dispatch>>,
    ahead: Option<(Shape, Vec<CommandBuffer>)>,
}

impl Steps {
    pub fn new(device: Wgpu, program: Program, limits: Limits) -> Result<Self> {
        let (gpu, largest) = (&*device.gpu, Shape::largest(limits));
        let mut memory = Memory::new(&device, &program, limits)?;
        // This allocates the scratch that kernels need, so that a lack of memory shows now.
        lower(&device, &program, &mut memory, largest)?;
        let upload = gpu.buffer("a batch", largest.batch_bytes(), Use::Upload)?;
        let outputs = program.outputs().iter().map(|&value| {
            let (source, info) = (memory.value(value)?, &program[value]);
            let bytes = info.bytes(info.rows.limit(limits)).min(source.size() as usize);
            Ok(Output {
                source,
                download: gpu.buffer("an output", bytes, Use::Download)?,
                words: vec![],
            })
        });
        let outputs = outputs.collect::<Result<_>>()?;
        let (batch_words, dispatches) = Default::default();
        Ok(Self {
            device,
            program,
            limits,
            memory,
            batch_words,
            upload,
            outputs,
            dispatches,
            ahead: None,
        })
    }

    /// Runs a step, timed kernel by kernel if asked.
    fn step(&mut self, batch: &Batch, inputs: &[&[f32]], timed: bool) -> Result<Vec<KernelTime>> {
        self.program.admit(self.limits, batch, inputs)?;
        let (gpu, shape) = (self.device.gpu.clone(), Shape::of(batch, self.limits));
        gpu.guard("a step", 0, || {
            self.prepare(shape)?;
            let stopwatch =
                timed.then(|| Stopwatch::new(&gpu, &self.dispatches[&shape])).transpose()?;
            self.send(batch, inputs)?;
            let last = match self.ahead.take() {
                Some((encoded, commands)) if encoded == shape && !timed => {
                    gpu.submit_each(commands)
                }
                // The device starts on the first submission while the rest are being encoded.
                _ => gpu.submit_each(self.encode(shape, stopwatch.as_ref())),
            }?;
            if shape.decoding {
                self.ahead = Some((shape, self.encode(shape, None).collect()));
            }
            let downloads = self.outputs.iter().map(|output| (&output.download, MapMode::Read));
            gpu.map_after(last, downloads.chain([(&self.upload, MapMode::Write)]))?;
            for (output, &value) in self.outputs.iter_mut().zip(self.program.outputs()) {
                let info = &self.program[value];
                output.words.resize(info.rows.count(batch) * info.width, 0);
                gpu.drain(&output.download, bytemuck::cast_slice_mut(&mut output.words))?;
            }
            stopwatch.map_or(Ok(vec![]), |stopwatch| stopwatch.read(&gpu, &self.dispatches[&shape]))
        })
    }

    fn prepare(&mut self, shape: Shape) -> Result<()> {
        while !self.dispatches.contains_key(&shape) {
            if self.dispatches.len() == MAX_SHAPES {
                self.dispatches.clear();
            }
            let launches = lower(&self.device, &self.program, &mut self.memory, shape)?;
            match Dispatch::prepare(&self.device, &launches) {
                Ok(dispatches) => _ = self.dispatches.insert(shape, dispatches),
                Err(failure) => {
                    self.device = fallback::after_failure(&self.device, failure)?;
                    // Each path reads a batch in its own way, so no earlier command may stay.
                    self.dispatches.clear();
                    self.ahead = None;
                }
            }
        }
        Ok(())
    }

    fn send(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<()> {
        let gpu = &self.device.gpu;
        for (&value, floats) in self.program.inputs().iter().zip(inputs) {
            gpu.queue.write_buffer(&self.memory.value(value)?, 0, bytemuck::cast_slice(floats));
        }
        let steering = [bytemuck::cast_slice(&batch.biases), &batch.masks[..]];
        for (buffer, words) in [&self.memory.biases, &self.memory.masks].into_iter().zip(steering) {
            if !words.is_empty() {
                gpu.queue.write_buffer(buffer, 0, bytemuck::cast_slice(words));
            }
        }
        write_batch(batch, self.device.path.run_rows(), &mut self.batch_words);
        let bytes: &[u8] = bytemuck::cast_slice(&self.batch_words);
        let view = self.upload.get_mapped_range_mut(..bytes.len() as u64);
        view.map_err(|error| gpu.failed(error))?.copy_from_slice(bytes);
        self.upload.unmap();
        Ok(())
    }

    /// The submissions of one step, each encoded when it is asked for.
    fn encode(
        &self,
        shape: Shape,
        stopwatch: Option<&Stopwatch>,
    ) -> impl Iterator<Item = CommandBuffer> {
        let runs = self.runs(&self.dispatches[&shape], stopwatch.is_some());
        let last = runs.len() - 1;
        runs.into_iter().enumerate().map(move |(index, run)| {
            let mut encoder = self.device.gpu.encoder();
            if index == 0 {
                let bytes = shape.batch_bytes() as u64;
                encoder.copy_buffer_to_buffer(&self.upload, 0, &self.memory.batch, 0, bytes);
            }
            if let Some(stopwatch) = stopwatch {
                stopwatch.encode(&mut encoder, run);
            } else {
                let mut pass = encoder.begin_compute_pass(&Default::default());
                run.iter().for_each(|dispatch| dispatch.encode(&mut pass));
            }
            if index == last {
                self.encode_downloads(&mut encoder, shape);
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

    fn encode_downloads(&self, encoder: &mut CommandEncoder, shape: Shape) {
        for (output, &value) in self.outputs.iter().zip(self.program.outputs()) {
            let info = &self.program[value];
            let bytes = (info.bytes(shape.rows(info.rows)) as u64).min(output.download.size());
            encoder.copy_buffer_to_buffer(&output.source, 0, &output.download, 0, bytes);
        }
    }
}

impl Executable for Steps {
    fn run(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<()> {
        self.step(batch, inputs, false).map(drop)
    }

    fn output(&self, index: usize) -> &[u32] {
        &self.outputs[index].words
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
        self.step(batch, inputs, true)
    }
}
