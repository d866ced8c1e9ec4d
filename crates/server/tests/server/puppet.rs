//! The CPU as a device whose steps a test can hold back, fail, or put tokens into.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};

use quantmill_cpu::Cpu;
use quantmill_graph::{
    Batch, Caps, Device, Error, Executable, Limits, Program, Result, Tensor, TensorSpec, Weight,
};
use quantmill_quant::Packed;

#[derive(Default)]
pub struct Strings {
    /// How many steps may have ended, if there is a limit.
    pub allowed: Option<usize>,
    pub started: usize,
    pub lost: bool,
    /// What the next steps fail with, on a device that is not lost.
    pub errors: VecDeque<Error>,
    /// What the next output rows sample.
    pub script: VecDeque<u32>,
}

#[derive(Clone, Default)]
pub struct Hand(Arc<(Mutex<Strings>, Condvar)>);

impl Hand {
    pub fn pull<T>(&self, change: impl FnOnce(&mut Strings) -> T) -> T {
        let mut strings = self.0.0.lock().unwrap();
        self.0.1.notify_all();
        change(&mut strings)
    }
}

pub struct Puppet(pub Cpu, pub Hand);

impl Device for Puppet {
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
        Ok(Box::new(Steps { real, hand: self.1.clone(), sampled: vec![] }))
    }
}

struct Steps {
    real: Box<dyn Executable>,
    hand: Hand,
    sampled: Vec<u32>,
}

impl Executable for Steps {
    fn submit(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<()> {
        self.real.submit(batch, inputs)
    }

    fn wait(&mut self) -> Result<()> {
        self.real.wait()?;
        let (strings, pulled) = &*self.hand.0;
        let mut strings = strings.lock().unwrap();
        strings.started += 1;
        let held = |it: &mut Strings| !it.lost && it.allowed.is_some_and(|most| it.started > most);
        let mut strings = pulled.wait_while(strings, held).unwrap();
        if strings.lost {
            return Err(Error::Device { device: "puppet".into(), reason: "it fell off".into() });
        }
        if let Some(error) = strings.errors.pop_front() {
            return Err(error);
        }
        let sampled = self.real.output(0).iter();
        self.sampled = sampled.map(|&own| strings.script.pop_front().unwrap_or(own)).collect();
        Ok(())
    }

    fn output(&self, index: usize) -> &[u32] {
        if index == 0 { &self.sampled } else { self.real.output(index) }
    }

    fn poison(&mut self) -> Result<()> {
        self.real.poison()
    }
}
