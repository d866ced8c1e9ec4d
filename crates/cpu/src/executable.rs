//! A fused program with its memory, run one op after another.

use std::sync::Arc;
use std::time::Instant;

use quantmill_graph::{
    Batch, Error, Executable, KernelTime, Limits, Location, Op, Program, Result, Rows, Stage,
    Value, plan,
};

use crate::device::SharedState;
use crate::isa::Isa;
use crate::memory::HostBuffer;
use crate::step::Step;
use crate::thread_pool::lock;
use crate::weight::PackedWeight;
use crate::workspace::Workspace;
use crate::{ops, profile};

pub struct CpuExecutable<I> {
    isa: I,
    shared: Arc<SharedState>,
    program: Program,
    limits: Limits,
    /// For each op, its row space and the values that it writes.
    results: Vec<(Rows, Vec<Value>)>,
    buffers: Vec<Arc<HostBuffer>>,
    value_memory: Vec<Option<Arc<HostBuffer>>>,
    workspace: Workspace,
    stages: Vec<Stage>,
    /// The outputs of each stage.
    outputs: Vec<Vec<OutputBuffer>>,
    /// The stage that ran last.
    stage: usize,
    /// The batch of a step that has stages left.
    paused: Option<Batch>,
}

struct OutputBuffer {
    /// The value's scratch buffer, or a copy if the value lives in a tensor, which others may
    /// change after the step.
    memory: Arc<HostBuffer>,
    words: usize,
}

impl<I: Isa> CpuExecutable<I> {
    pub fn new(
        isa: I,
        shared: Arc<SharedState>,
        program: &Program,
        limits: Limits,
    ) -> Result<Self> {
        let program = program.fused();
        program.ops().iter().try_for_each(|op| check_ownership(&shared, op))?;
        for projection in program.ops().iter().flat_map(Op::projections) {
            let weight = projection.weight.storage()?;
            ops::matmul::prepare_weight(isa, &shared.pool, &weight, program.precision());
        }
        let plan = plan(&program, limits, isize::MAX as usize)?;
        let reserve = |bytes| HostBuffer::zeroed("the scratch of a step", bytes).map(Arc::new);
        let buffers = plan.buffer_bytes.iter().copied().map(reserve).collect::<Result<Vec<_>>>()?;

        let mut value_memory = vec![None; program.values().len()];
        for value in program.values_in_use() {
            value_memory[value.index()] = match &program[value].location {
                Location::Tensor(tensor) => Some(shared.memory(tensor)?),
                Location::Scratch => plan.buffer(value).map(|buffer| Arc::clone(&buffers[buffer])),
            };
        }
        let output = |&value: &Value| {
            let memory = match plan.buffer(value) {
                Some(buffer) => Arc::clone(&buffers[buffer]),
                None => reserve(program[value].bytes(program[value].rows.limit(limits)))?,
            };
            Ok(OutputBuffer { memory, words: 0 })
        };
        let stages = program.stages();
        let outputs = stages.iter().map(|stage| stage.outputs.iter().map(output).collect());
        Ok(Self {
            outputs: outputs.collect::<Result<_>>()?,
            stages,
            stage: 0,
            paused: None,
            results: program.ops().iter().map(|op| (program.rows_of(op), op.writes())).collect(),
            workspace: Workspace::new(&program, limits)?,
            isa,
            shared,
            program,
            limits,
            buffers,
            value_memory,
        })
    }

    /// Runs a step's first stage, and calls `done` after each op with its row count.
    fn start(
        &mut self,
        batch: &Batch,
        inputs: &[&[f32]],
        done: &mut dyn FnMut(&Op, usize),
    ) -> Result<()> {
        self.paused = None;
        self.program.validate(self.limits, batch, inputs)?;
        (self.stage, self.workspace.rope_source) = (0, None);
        self.execute(batch, inputs, done)?;
        self.paused = (self.stages.len() > 1).then(|| batch.clone());
        Ok(())
    }

    /// Runs the current stage of a step that has been validated.
    fn execute(
        &mut self,
        batch: &Batch,
        inputs: &[&[f32]],
        done: &mut dyn FnMut(&Op, usize),
    ) -> Result<()> {
        let Self { isa, shared, program, value_memory, workspace, .. } = self;
        let stage = &self.stages[self.stage];
        let _guard = lock(&shared.step_lock);
        shared.pool.set_takes_turns(self.stages.len() > 1);
        let step = Step { isa: *isa, shared, program, batch, value_memory };
        for (&value, input) in stage.inputs.iter().zip(inputs) {
            // SAFETY: no op is running.
            unsafe { step.write(value) }.copy_from_slice(input);
        }
        let ops = &program.ops()[stage.ops.clone()];
        for (op, (rows, values)) in ops.iter().zip(&self.results[stage.ops.clone()]) {
            let rows = rows.count(batch);
            if rows > 0 {
                let results = std::array::from_fn(|index| match values.get(index) {
                    // SAFETY: the planner guarantees that an op's results share no memory with
                    // anything else that the op uses.
                    Some(&value) => unsafe { step.write(value) },
                    None => &mut [][..],
                });
                ops::run(&step, workspace, op, results)?;
                done(op, rows);
            }
        }
        for (output, &value) in self.outputs[self.stage].iter_mut().zip(&stage.outputs) {
            let words = step.read::<u32>(value);
            output.words = words.len();
            if let Some(copy) = Arc::get_mut(&mut output.memory) {
                copy.as_mut_slice()[..words.len()].copy_from_slice(words);
            }
        }
        Ok(())
    }
}

impl<I: Isa> Executable for CpuExecutable<I> {
    /// The caller's thread is one of the workers, so the step is over when this returns.
    fn submit(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<()> {
        self.start(batch, inputs, &mut |_, _| {})
    }

    fn resume(&mut self, inputs: &[&[f32]]) -> Result<()> {
        let batch = self.paused.take().ok_or_else(Error::nothing_to_resume)?;
        self.stages[self.stage + 1].check_inputs(
            &self.program,
            |it| it.rows.count(&batch),
            inputs,
        )?;
        self.stage += 1;
        self.execute(&batch, inputs, &mut |_, _| {})?;
        self.paused = (self.stage + 1 < self.stages.len()).then_some(batch);
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    fn output(&self, index: usize) -> &[u32] {
        let OutputBuffer { memory, words } = &self.outputs[self.stage][index];
        &memory.as_slice()[..*words]
    }

    fn poison(&mut self) -> Result<()> {
        for buffer in &self.buffers {
            // SAFETY: only this executable uses its buffers, and it is borrowed exclusively.
            unsafe { buffer.as_mut_slice_unchecked() }.fill(u8::MAX);
        }
        self.workspace.poison();
        Ok(())
    }

    fn profile(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<Vec<KernelTime>> {
        let program = self.program.clone();
        let mut times = Vec::with_capacity(program.ops().len());
        let mut started = Instant::now();
        self.start(batch, inputs, &mut |op, rows| {
            let seconds = started.elapsed().as_secs_f64();
            times.push(profile::describe(&program, batch, op, rows, seconds));
            started = Instant::now();
        })?;
        Ok(times)
    }
}

/// Checks that an op's weights and tensors belong to this device.
fn check_ownership(shared: &SharedState, op: &Op) -> Result<()> {
    let (weights, mut tensors) = op.constants();
    match op {
        Op::Attention(op) => tensors.extend([&op.layer.cache.keys, &op.layer.cache.values]),
        _ => tensors.extend(op.recurrent_state().map(|state| state.tensor)),
    }
    weights.iter().try_for_each(|weight| weight.storage::<PackedWeight>().map(drop))?;
    tensors.iter().try_for_each(|tensor| shared.memory(tensor).map(drop))
}
