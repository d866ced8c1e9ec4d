//! The memory planner. It assigns scratch values to buffers, and reuses a buffer once its value has
//! been read for the last time.
//!
//! A value gets a whole buffer, never a part of one: wgpu tracks hazards by buffer, and refuses one
//! that is bound for reading and for writing at once. For the same reason, and so that a kernel may
//! write before it has finished reading, the operands and results of one op never share a buffer.
//! A program whose own tensors would break that rule is refused.

use crate::{Error, Limits, Location, Program, Result, Value};

/// Where each scratch value of a program lives.
#[derive(Clone, Debug)]
pub struct MemoryPlan {
    /// The size of each buffer. None is empty.
    pub buffer_bytes: Vec<usize>,
    buffers: Vec<Option<usize>>,
}

impl MemoryPlan {
    /// The buffer at whose start `value` lies, or `None` if the value lives in a tensor or is
    /// unused.
    pub fn buffer(&self, value: Value) -> Option<usize> {
        self.buffers[value.index()]
    }

    /// The size of all buffers.
    pub fn total_bytes(&self) -> usize {
        self.buffer_bytes.iter().sum()
    }

    /// Takes the free buffer nearest in size, growing it if need be, or a new one. An output never
    /// frees its buffer, so it leaves a far larger one to the values that come after it.
    fn claim(&mut self, free: &mut Vec<usize>, bytes: usize, is_output: bool) -> usize {
        let size = |at: &usize| self.buffer_bytes[free[*at]];
        let suitable = (0..free.len()).filter(|at| !is_output || size(at) / 16 <= bytes);
        let buffer = suitable.min_by_key(|at| size(at).abs_diff(bytes));
        let buffer = buffer.map(|at| free.swap_remove(at));
        let buffer = buffer.unwrap_or_else(|| {
            self.buffer_bytes.push(0);
            self.buffer_bytes.len() - 1
        });
        self.buffer_bytes[buffer] = self.buffer_bytes[buffer].max(bytes);
        buffer
    }
}

/// Plans `program` for batches within `limits`, with no buffer above `max_buffer_bytes`.
pub fn plan(program: &Program, limits: Limits, max_buffer_bytes: usize) -> Result<MemoryPlan> {
    if let Some(tensor) = program.ops().iter().find_map(|op| program.aliased_output(op)) {
        let problem = format!("an op writes the tensor {tensor:?} and also uses it otherwise");
        return Err(Error::Input(problem));
    }
    // The inputs are written at time 0, and op `i` runs at time `i + 1`.
    let mut stages = vec![(vec![], program.inputs().to_vec())];
    stages.extend(program.ops().iter().map(|op| (op.reads(), op.writes())));
    for (index, pair) in program.ops().windows(2).enumerate() {
        if pair[0].may_fuse_with(&pair[1]) {
            let reads = stages[index + 1].0.clone();
            stages[index + 2].0.extend(reads);
        }
    }
    let mut last_use = vec![0; program.values().len()];
    for (time, (reads, writes)) in stages.iter().enumerate() {
        reads.iter().chain(writes).for_each(|value| last_use[value.index()] = time);
    }
    program.outputs().iter().for_each(|value| last_use[value.index()] = usize::MAX);

    let mut plan = MemoryPlan { buffer_bytes: vec![], buffers: vec![None; last_use.len()] };
    let mut free = vec![];
    for (time, (reads, writes)) in stages.iter().enumerate() {
        for &value in
            writes.iter().filter(|&&value| matches!(program[value].location, Location::Scratch))
        {
            let (info, limit) = (&program[value], max_buffer_bytes);
            let rows = info.rows.limit(limits).max(1);
            let size = info.bytes(rows);
            if size > limit {
                let what = format!("the size in bytes of {rows} rows of {}", info.width);
                return Err(Error::TooLarge { what, size, limit });
            }
            let is_output = last_use[value.index()] == usize::MAX;
            plan.buffers[value.index()] = Some(plan.claim(&mut free, size, is_output));
        }
        for value in reads.iter().chain(writes).filter(|value| last_use[value.index()] == time) {
            let buffer = plan.buffer(*value).filter(|buffer| !free.contains(buffer));
            free.extend(buffer);
        }
    }
    Ok(plan)
}
