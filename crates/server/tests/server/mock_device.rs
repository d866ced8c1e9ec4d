//! A CPU device whose steps a test can pause or fail, and whose sampled tokens it can script.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};

use quantmill_cpu::Cpu;
use quantmill_graph::{
    Batch, Caps, Device, Error, Executable, Limits, Program, Result, Tensor, TensorSpec, Weight,
};
use quantmill_quant::Packed;

#[derive(Default)]
pub struct MockState {
    /// How many steps may have ended, if there is a limit.
    pub allowed: Option<usize>,
    pub started: usize,
    pub lost: bool,
    /// What the next steps fail with, on a device that is not lost.
    pub errors: VecDeque<Error>,
    /// What the next output rows sample.
    pub script: VecDeque<u32>,
    /// The tokens of all steps so far.
    pub input: Vec<u32>,
}

#[derive(Clone, Default)]
pub struct MockControl(Arc<(Mutex<MockState>, Condvar)>);

impl MockControl {
    pub fn with_state<T>(&self, change: impl FnOnce(&mut MockState) -> T) -> T {
        let mut state = self.0.0.lock().unwrap();
        self.0.1.notify_all();
        change(&mut state)
    }
}

pub struct MockDevice(pub Cpu, pub MockControl);

impl Device for MockDevice {
    fn caps(&self) -> &Caps {
        self.0.caps()
    }

    fn free_memory(&self) -> Option<usize> {
        None
    }

    fn fallback_paths(&self) -> Result<Vec<Arc<dyn Device>>> {
        Ok(vec![])
    }

    fn load(&self, weight: &Packed) -> Result<Weight> {
        self.0.load(weight)
    }

    fn alloc(&self, spec: TensorSpec) -> Result<Tensor> {
        self.0.alloc(spec)
    }

    fn write(&self, tensor: &Tensor, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0.write(tensor, offset, bytes)
    }

    fn read(&self, tensor: &Tensor, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.0.read(tensor, offset, bytes)
    }

    fn compile(&self, program: &Program, limits: Limits) -> Result<Box<dyn Executable>> {
        let real = self.0.compile(program, limits)?;
        Ok(Box::new(MockExecutable { real, control: self.1.clone(), sampled: vec![] }))
    }
}

struct MockExecutable {
    real: Box<dyn Executable>,
    control: MockControl,
    sampled: Vec<u32>,
}

impl Executable for MockExecutable {
    fn submit(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<()> {
        self.control.with_state(|it| it.input.extend(&batch.tokens));
        self.real.submit(batch, inputs)
    }

    fn wait(&mut self) -> Result<()> {
        self.real.wait()?;
        let (state, changed) = &*self.control.0;
        let mut state = state.lock().unwrap();
        state.started += 1;
        let paused =
            |it: &mut MockState| !it.lost && it.allowed.is_some_and(|most| it.started > most);
        let mut state = changed.wait_while(state, paused).unwrap();
        if state.lost {
            return Err(Error::Device { device: "mock".into(), reason: "it fell off".into() });
        }
        if let Some(error) = state.errors.pop_front() {
            return Err(error);
        }
        let sampled = self.real.output(0).iter();
        self.sampled = sampled.map(|&own| state.script.pop_front().unwrap_or(own)).collect();
        Ok(())
    }

    fn output(&self, index: usize) -> &[u32] {
        if index == 0 { &self.sampled } else { self.real.output(index) }
    }

    fn poison(&mut self) -> Result<()> {
        self.real.poison()
    }
}
