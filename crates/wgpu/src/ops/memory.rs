//! The buffers of one executable.

use std::collections::HashMap;

use quantmill_graph::{Bucketing, Error, Location, Program, Result, Value, plan};
use wgpu::Buffer;

use crate::Wgpu;
use crate::gpu::{Gpu, Use};

pub struct Memory {
    pub batch: Buffer,
    values: HashMap<Value, Buffer>,
    /// Temporaries that pass between the launches of one op, by name. All ops share them.
    temporaries: HashMap<&'static str, Buffer>,
    scratch: Vec<Buffer>,
}

impl Memory {
    pub fn new(device: &Wgpu, program: &Program, bucketing: &Bucketing) -> Result<Self> {
        let gpu = &device.gpu;
        let plan = plan(program, bucketing.limits, gpu.max_binding_bytes)?;
        let scratch =
            plan.buffer_bytes.iter().map(|&bytes| gpu.buffer("activations", bytes, Use::Storage));
        let scratch = scratch.collect::<Result<Vec<_>>>()?;
        let mut values = HashMap::new();
        for value in program.values_in_use() {
            values.extend(match &program[value].location {
                Location::Tensor(tensor) => Some((value, device.buffer_of(tensor)?)),
                Location::Scratch => {
                    plan.buffer(value).map(|index| (value, scratch[index].clone()))
                }
            });
        }
        // WGSL wants room for at least one element in the array after the header.
        let batch = gpu.buffer(
            "a batch",
            bucketing.max_words(program).saturating_add(4).saturating_mul(4),
            Use::Storage,
        )?;
        Ok(Self { batch, values, temporaries: HashMap::new(), scratch })
    }

    pub fn value(&self, value: Value) -> Result<Buffer> {
        let unwritten = || Error::Input(format!("nothing writes value {}", value.index()));
        self.values.get(&value).cloned().ok_or_else(unwritten)
    }

    /// The temporary of this name, or a larger one in its place.
    pub fn temporary(&mut self, gpu: &Gpu, name: &'static str, bytes: usize) -> Result<Buffer> {
        match self.temporaries.get(name) {
            Some(buffer) if buffer.size() >= bytes as u64 => Ok(buffer.clone()),
            _ => {
                let buffer = gpu.buffer(name, bytes, Use::Storage)?;
                self.temporaries.insert(name, buffer.clone());
                Ok(buffer)
            }
        }
    }

    /// Every buffer that holds nothing between steps.
    pub fn scratch(&self) -> impl Iterator<Item = &Buffer> {
        self.scratch.iter().chain(self.temporaries.values())
    }
}
