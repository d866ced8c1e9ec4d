//! The buffers of one executable.

use std::collections::HashMap;

use quantmill_graph::{Bias, Error, Home, Limits, Program, Result, Value, plan};
use wgpu::Buffer;

use crate::Wgpu;
use crate::gpu::{Gpu, Use};
use crate::step::Shape;

pub struct Memory {
    pub batch: Buffer,
    pub biases: Buffer,
    pub masks: Buffer,
    values: HashMap<Value, Buffer>,
    /// What launches pass on within one op, by name. Every op uses the same ones.
    temporaries: HashMap<&'static str, Buffer>,
    scratch: Vec<Buffer>,
}

impl Memory {
    pub fn new(device: &Wgpu, program: &Program, limits: Limits) -> Result<Self> {
        let gpu = &device.gpu;
        let plan = plan(program, limits, gpu.max_binding_bytes)?;
        let scratch =
            plan.buffer_bytes.iter().map(|&bytes| gpu.buffer("activations", bytes, Use::Storage));
        let scratch = scratch.collect::<Result<Vec<_>>>()?;
        let mut values = HashMap::new();
        for value in program.values_in_use() {
            values.extend(match &program[value].home {
                Home::Resident(tensor) => Some((value, device.buffer_of(tensor)?)),
                Home::Scratch => plan.buffer(value).map(|index| (value, scratch[index].clone())),
            });
        }
        let batch = gpu.buffer("a batch", Shape::largest(limits).batch_bytes(), Use::Storage)?;
        let (bias_count, mask_words) = program.steering_room(limits);
        let biases =
            gpu.buffer("a batch's biases", size_of::<Bias>() * bias_count, Use::Storage)?;
        let masks = gpu.buffer("a batch's masks", 4 * mask_words, Use::Storage)?;
        Ok(Self { batch, biases, masks, values, temporaries: HashMap::new(), scratch })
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
