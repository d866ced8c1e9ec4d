//! A device that checks each batch and computes nothing, which leaves the time to the parsers.

use std::collections::VecDeque;
use std::sync::Arc;

use quantmill_graph::{
    Batch, Caps, Device, Executable, Limits, Oracle, Program, Result, Tensor, TensorSpec, Weight,
};
use quantmill_quant::Packed;

struct Idle {
    oracle: Oracle,
    token: u32,
}

struct IdleExecutable {
    program: Program,
    limits: Limits,
    token: u32,
    /// The outputs of the steps in flight, and of the last one that has ended.
    in_flight: VecDeque<Vec<Vec<u32>>>,
    outputs: Vec<Vec<u32>>,
}

/// Every word of every output is `token`.
pub fn device(token: u32) -> Arc<dyn Device> {
    Arc::new(Idle { oracle: Oracle::default(), token })
}

impl Device for Idle {
    fn caps(&self) -> &Caps {
        self.oracle.caps()
    }

    fn free_memory(&self) -> Option<usize> {
        Some(64 << 20)
    }

    fn fallback_paths(&self) -> Result<Vec<Arc<dyn Device>>> {
        Ok(vec![])
    }

    fn load(&self, weight: &Packed) -> Result<Weight> {
        self.oracle.load(weight)
    }

    fn alloc(&self, spec: TensorSpec) -> Result<Tensor> {
        self.oracle.alloc(spec)
    }

    fn write(&self, tensor: &Tensor, offset: usize, bytes: &[u8]) -> Result<()> {
        self.oracle.write(tensor, offset, bytes)
    }

    fn read(&self, tensor: &Tensor, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.oracle.read(tensor, offset, bytes)
    }

    fn compile(&self, program: &Program, limits: Limits) -> Result<Box<dyn Executable>> {
        let (program, token) = (program.clone(), self.token);
        Ok(Box::new(IdleExecutable {
            program,
            limits,
            token,
            in_flight: VecDeque::new(),
            outputs: vec![],
        }))
    }
}

impl Executable for IdleExecutable {
    fn submit(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<()> {
        self.program.validate(self.limits, batch, inputs)?;
        let values = self.program.outputs().iter().map(|it| &self.program.values()[it.index()]);
        let outputs = values.map(|it| vec![self.token; it.rows.count(batch) * it.width]);
        self.in_flight.push_back(outputs.collect());
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        self.outputs = self.in_flight.pop_front().expect("a step is in flight");
        Ok(())
    }

    fn output(&self, index: usize) -> &[u32] {
        &self.outputs[index]
    }

    fn poison(&mut self) -> Result<()> {
        Ok(())
    }
}
