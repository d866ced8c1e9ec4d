//! One way to run a program on a spread: an executable for each device, and the actions of a step.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use quantmill_graph::{
    Batch, Error, Executable, KernelTime, Limits, Location, Op, PREVIOUS_OUTPUT, Program, Result,
    StreamedWeight, Tensor, Value,
};

use crate::assign::Assignment;
use crate::device::{BufferId, Shared, SpreadWeight};
use crate::schedule::{Action, Lane, schedule};
use crate::segments::{Segment, cut};
use crate::tensor::SpreadTensor;

pub struct Pipeline {
    /// By device. One that has no ops is left out.
    parts: HashMap<usize, Part>,
    actions: Vec<Action>,
}

/// One device's share of a program.
struct Part {
    id: String,
    executable: Box<dyn Executable>,
    /// Without their ops, which the executable has.
    segments: Vec<Segment>,
    /// For each segment, the weights that it streams, and their buffers.
    copies: Vec<Copies>,
    /// The values that live in tensors, and whether this device writes each.
    resident: Vec<(Value, Arc<SpreadTensor>, bool)>,
    /// Where its lookups find the tokens of the step before.
    feedback: Option<Arc<SpreadTensor>>,
    takes_adapters: bool,
    takes_logit_edits: bool,
    in_flight: usize,
}

/// The values that the host has, as 32-bit words.
#[derive(Default)]
pub struct HostValues {
    values: HashMap<Value, Vec<u32>>,
    spare: Vec<Vec<u32>>,
}

impl HostValues {
    pub fn get(&self, value: Value) -> &[u32] {
        self.values.get(&value).map_or(&[], Vec::as_slice)
    }

    pub fn set(&mut self, value: Value, words: &[u32]) {
        let kept = self.values.entry(value).or_insert_with(|| self.spare.pop().unwrap_or_default());
        kept.clear();
        kept.extend_from_slice(words);
    }

    fn release(&mut self, value: Value) {
        self.spare.extend(self.values.remove(&value));
    }
}

impl Pipeline {
    pub fn new(
        shared: &Shared,
        program: &Program,
        assignments: &[Assignment],
        limits: Limits,
    ) -> Result<Self> {
        let segments = cut(program, assignments, shared.devices.len());
        let lanes = segments.iter().zip(shared.devices.iter());
        let lanes = lanes.map(|(own, device)| Lane::new(own, device.caps().steps_in_flight));
        let ends = [program.inputs(), program.outputs()];
        let actions = schedule(lanes.collect(), shared.streaming.buffers, ends);
        let busy = segments.into_iter().enumerate().filter(|(_, own)| !own.is_empty());
        let part = |(device, own)| Ok((device, Part::new(shared, program, device, own, limits)?));
        Ok(Self { parts: busy.map(part).collect::<Result<_>>()?, actions })
    }

    /// Runs a step to its end. If there are `times`, each action's is appended to them.
    pub fn run(
        &mut self,
        program: &Program,
        batch: &Batch,
        host: &mut HostValues,
        mut times: Option<&mut Vec<KernelTime>>,
    ) -> Result<()> {
        self.parts.iter().try_for_each(|(&device, part)| part.update_tensors(device, batch))?;
        let outcome = self.actions.iter().try_for_each(|&action| {
            let started = times.is_some().then(Instant::now);
            let done = act(&mut self.parts, action, batch, host)?;
            if let (Some(times), Some(started), Some((id, what))) = (&mut times, started, done) {
                let (name, seconds) = (format!("{id} {what}"), started.elapsed().as_secs_f64());
                times.push(KernelTime { name, seconds, idle_seconds: 0.0, bytes: 0, flops: 0 });
            }
            Ok(())
        });
        for (&device, part) in &mut self.parts {
            if outcome.is_err() {
                part.abandon_step();
            }
            for (value, tensor, _) in part.resident.iter().filter(|(.., is_written)| *is_written) {
                let info = &program[*value];
                tensor.mark_written(device, info.bytes(info.rows.count(batch)));
            }
        }
        outcome
    }

    pub fn warm_up(&mut self) -> Result<()> {
        self.parts.values_mut().try_for_each(|part| {
            part.copies.iter().flatten().try_for_each(|(weight, _)| weight.warm_up())?;
            part.executable.warm_up()
        })
    }

    pub fn poison(&mut self) -> Result<()> {
        self.parts.values_mut().try_for_each(|part| part.executable.poison())
    }
}

/// Does one action. For profiles, it returns the device and what the host did for it.
fn act<'a>(
    parts: &'a mut HashMap<usize, Part>,
    action: Action,
    batch: &Batch,
    host: &mut HostValues,
) -> Result<Option<(&'a str, &'static str)>> {
    let (device, segment) = match action {
        Action::Release(value) => {
            host.release(value);
            return Ok(None);
        }
        Action::Start { device, segment }
        | Action::Finish { device, segment }
        | Action::Copy { device, segment }
        | Action::AwaitCopy { device, segment } => (device, segment),
    };
    let part = parts.get_mut(&device).expect("only devices with segments have actions");
    let mut copies = part.copies[segment].iter();
    let what = match action {
        Action::Start { .. } => part.start(segment, batch, host).map(|()| "submit"),
        Action::Finish { .. } => part.finish(segment, host).map(|()| "wait"),
        Action::Copy { .. } => {
            copies.try_for_each(|(weight, buffer)| weight.start_copy(buffer)).map(|()| "copy")
        }
        _ => copies.try_for_each(|(weight, _)| weight.wait()).map(|()| "wait for a copy"),
    }?;
    Ok(Some((&part.id, what)))
}

impl Part {
    /// Compiles a device's segments as the stages of one program, over its own handles.
    fn new(
        shared: &Shared,
        program: &Program,
        device: usize,
        mut segments: Vec<Segment>,
        limits: Limits,
    ) -> Result<Self> {
        let all_ops = || segments.iter().flat_map(|segment| &segment.ops);
        let written: HashSet<_> = all_ops().flat_map(Op::writes).collect();
        let mut own: HashSet<_> = all_ops().flat_map(Op::reads).chain(written.clone()).collect();
        segments.iter().flat_map(|segment| &segment.inputs).for_each(|it| _ = own.remove(it));
        let feedback = all_ops().find_map(|op| match op {
            Op::Embed { previous: Some(previous), .. } => Some(previous),
            _ => None,
        });
        let feedback = feedback.map(|tensor| SpreadTensor::of(tensor, shared)).transpose()?;

        let copies = bind_streamed_weights(shared, device, &mut segments)?;
        let mut ops = vec![];
        for index in 0..segments.len() {
            if index > 0 {
                let (sent, received) = (&segments[index - 1].outputs, &segments[index].inputs);
                ops.push(Op::Exchange { sent: sent.clone(), received: received.clone() });
            }
            for (place, mut op) in std::mem::take(&mut segments[index].ops).into_iter().enumerate()
            {
                let (weights, tensors) = op.handles_mut();
                for weight in
                    weights.into_iter().filter(|_| !segments[index].streamed.contains(&place))
                {
                    *weight = weight.storage::<SpreadWeight>()?.held.clone();
                }
                for tensor in tensors {
                    *tensor = SpreadTensor::of(tensor, shared)?.on(device)?;
                }
                ops.push(op);
            }
        }

        let mut resident = vec![];
        let (inputs, outputs) = (&segments[0].inputs, &segments[segments.len() - 1].outputs);
        let program = program.with_ops(inputs.clone(), ops, outputs.clone(), |value| {
            let Location::Tensor(tensor) = &program[value].location else {
                return Ok(Location::Scratch);
            };
            if !own.contains(&value) {
                return Ok(Location::Scratch);
            }
            let tensor = SpreadTensor::of(tensor, shared)?;
            resident.push((value, Arc::clone(&tensor), written.contains(&value)));
            tensor.on(device).map(Location::Tensor)
        })?;
        Ok(Self {
            id: shared.devices[device].caps().id.clone(),
            executable: shared.devices[device].compile(&program, limits)?,
            segments,
            copies,
            resident,
            feedback,
            takes_adapters: program.has_adapters(),
            takes_logit_edits: program
                .ops()
                .iter()
                .any(|op| matches!(op, Op::ProcessLogits { .. })),
            in_flight: 0,
        })
    }

    /// Fetches what other devices have written to the tensors that this step uses here.
    fn update_tensors(&self, device: usize, batch: &Batch) -> Result<()> {
        let feeds_back = |_: &_| batch.tokens.iter().any(|&token| token >= PREVIOUS_OUTPUT);
        let resident = self.resident.iter().map(|(_, tensor, _)| tensor);
        let mut tensors = resident.chain(self.feedback.iter().filter(feeds_back));
        tensors.try_for_each(|tensor| tensor.on(device).map(drop))
    }

    fn start(&mut self, segment: usize, batch: &Batch, host: &HostValues) -> Result<()> {
        let inputs = self.segments[segment].inputs.iter();
        let inputs = Vec::from_iter(inputs.map(|&value| bytemuck::cast_slice(host.get(value))));
        match segment {
            0 => match self.trimmed(batch) {
                Some(trimmed) => self.executable.submit(&trimmed, &inputs),
                None => self.executable.submit(batch, &inputs),
            },
            _ => self.executable.resume(&inputs),
        }?;
        self.in_flight += 1;
        Ok(())
    }

    /// The batch without what only other devices' ops take, if it has any of that.
    fn trimmed(&self, batch: &Batch) -> Option<Batch> {
        let drops_adapters = !self.takes_adapters && batch.has_adapters();
        let has_edits = !batch.biases.is_empty() || !batch.masks.is_empty();
        let drops_edits = !self.takes_logit_edits && has_edits;
        let mut trimmed = (drops_adapters || drops_edits).then(|| batch.clone())?;
        if drops_adapters {
            trimmed.adapters.clear();
        }
        if drops_edits {
            (trimmed.biases, trimmed.masks) = (vec![], vec![]);
        }
        Some(trimmed)
    }

    fn finish(&mut self, segment: usize, host: &mut HostValues) -> Result<()> {
        self.in_flight -= 1;
        self.executable.wait()?;
        for (index, &value) in self.segments[segment].outputs.iter().enumerate() {
            host.set(value, self.executable.output(index));
        }
        Ok(())
    }

    /// After an error, waits for whatever is still running. The first error tells the cause.
    fn abandon_step(&mut self) {
        (0..std::mem::take(&mut self.in_flight)).for_each(|_| _ = self.executable.wait());
        self.copies.iter().flatten().for_each(|(weight, _)| _ = weight.wait());
    }
}

type Copies = Vec<(Arc<dyn StreamedWeight>, Tensor)>;

/// Gives each streamed weight of a device's segments a buffer, and makes its op read it there.
fn bind_streamed_weights(
    shared: &Shared,
    device: usize,
    segments: &mut [Segment],
) -> Result<Vec<Copies>> {
    let (mut slots, mut sizes, mut turn) = (vec![], HashMap::new(), 0);
    let mut copies = vec![vec![]; segments.len()];
    for (index, Segment { ops, streamed, .. }) in segments.iter_mut().enumerate() {
        let ops = ops.iter_mut().enumerate().filter(|(place, _)| streamed.contains(place));
        let mut weights = vec![];
        for slot in ops.flat_map(|(_, op)| op.handles_mut().0) {
            let weight = slot.storage::<SpreadWeight>()?.streamed.clone();
            weights.push((weight.ok_or_else(|| Error::WrongDevice(slot.name().into()))?, slot));
        }
        weights.sort_by_key(|(weight, _)| Reverse(weight.buffer_bytes()));
        for (place, (weight, slot)) in weights.into_iter().enumerate() {
            let id = BufferId { device, set: turn % shared.streaming.buffers, place };
            let size = sizes.entry(id).or_insert(0);
            *size = weight.buffer_bytes().max(*size);
            slots.push((index, id, weight, slot));
        }
        turn += usize::from(!streamed.is_empty());
    }
    for (index, id, weight, slot) in slots {
        let buffer = shared.buffer(id, sizes[&id])?;
        *slot = weight.in_buffer(&buffer)?;
        copies[index].push((weight, buffer));
    }
    Ok(copies)
}
