//! The device that defines what programs mean: unfused, scalar, in f64, whatever the precision.

mod attention;
mod delta_net;
mod experts;
mod images;
mod mamba;
mod rows;
mod sample;
mod step;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use half::f16;
use quantmill_quant::Packed;

use crate::{
    Batch, Caps, ConvWindow, Device, Element, Error, Executable, Limits, Precision, Program,
    Result, Tensor, TensorSpec, Value, Weight,
};
use step::Evaluator;

/// The reference that every back end is checked against. It is far too slow for real models.
#[derive(Debug)]
pub struct Oracle {
    caps: Caps,
}

impl Default for Oracle {
    fn default() -> Self {
        let caps = Caps {
            id: "oracle".into(),
            name: "scalar reference".into(),
            path: "f64".into(),
            memory_bytes: None,
            is_discrete: false,
            max_tensor_bytes: 1 << 30,
            max_cache_bytes: 1 << 30,
            rounds_to_int8: false,
            rounds_to_fp8: false,
            batch_invariant: true,
            kernels_by_phase: false,
            step_tokens: 512,
            steps_in_flight: 2,
            row_cost: 0.1,
            step_images: 1,
            half_images: false,
        };
        Self { caps }
    }
}

/// A tensor's elements, widened to f64.
struct TensorData(Mutex<Vec<f64>>);

impl TensorData {
    fn lock(&self) -> MutexGuard<'_, Vec<f64>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn copy_of(tensor: &Tensor) -> Result<Vec<f64>> {
        Ok(tensor.storage::<Self>()?.lock().clone())
    }
}

/// A weight's values, row after row.
struct Decoded(Vec<f32>);

impl Device for Oracle {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn free_memory(&self) -> Option<usize> {
        None
    }

    fn fallback_paths(&self) -> Result<Vec<Arc<dyn Device>>> {
        Ok(vec![])
    }

    fn load(&self, weight: &Packed) -> Result<Weight> {
        let values = weight.decode();
        Ok(Weight::new(weight, size_of_val(values.as_slice()), Decoded(values)))
    }

    fn load_filter(&self, weights: &Packed, _: ConvWindow, _: Precision) -> Result<Weight> {
        self.load(weights)
    }

    fn alloc(&self, spec: TensorSpec) -> Result<Tensor> {
        self.caps.check_tensor_size(spec)?;
        Ok(Tensor::new(spec, TensorData(Mutex::new(vec![0.0; spec.len]))))
    }

    fn write(&self, tensor: &Tensor, offset: usize, bytes: &[u8]) -> Result<()> {
        tensor.check_range(offset, bytes.len())?;
        let (data, element) = (tensor.storage::<TensorData>()?, tensor.spec().element);
        let size = element.bytes();
        for (number, bytes) in data.lock()[offset / size..].iter_mut().zip(bytes.chunks(size)) {
            *number = match element {
                Element::F32 => bytemuck::pod_read_unaligned::<f32>(bytes).into(),
                Element::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).into(),
                Element::I8 => bytemuck::pod_read_unaligned::<i8>(bytes).into(),
                Element::U32 => bytemuck::pod_read_unaligned::<u32>(bytes).into(),
            };
        }
        Ok(())
    }

    fn read(&self, tensor: &Tensor, offset: usize, bytes: &mut [u8]) -> Result<()> {
        tensor.check_range(offset, bytes.len())?;
        let (data, element) = (tensor.storage::<TensorData>()?, tensor.spec().element);
        let size = element.bytes();
        for (&number, bytes) in data.lock()[offset / size..].iter().zip(bytes.chunks_mut(size)) {
            bytes.copy_from_slice(&narrow(number, element).to_le_bytes()[..size]);
        }
        Ok(())
    }

    fn compile(&self, program: &Program, limits: Limits) -> Result<Box<dyn Executable>> {
        let outputs = vec![vec![]; program.outputs().len()];
        Ok(Box::new(Interpreter {
            program: program.clone(),
            limits,
            in_flight: VecDeque::new(),
            outputs,
        }))
    }
}

/// The bits of a number, converted to the given element type.
fn narrow(number: f64, element: Element) -> u32 {
    match element {
        Element::F32 => (number as f32).to_bits(),
        Element::F16 => f16::from_f64(number).to_bits().into(),
        Element::I8 => (number as i8).cast_unsigned().into(),
        Element::U32 => number as u32,
    }
}

struct Interpreter {
    program: Program,
    limits: Limits,
    /// The outputs of the steps that have been submitted and not waited for.
    in_flight: VecDeque<Vec<Vec<u32>>>,
    outputs: Vec<Vec<u32>>,
}

impl Executable for Interpreter {
    fn submit(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<()> {
        self.program.validate(self.limits, batch, inputs)?;
        let values = Evaluator::run(&self.program, batch, inputs)?;
        let words = |&value: &Value| {
            values[value.index()]
                .iter()
                .map(|&number| narrow(number, self.program[value].element))
                .collect()
        };
        self.in_flight.push_back(self.program.outputs().iter().map(words).collect());
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        self.outputs = self.in_flight.pop_front().ok_or_else(Error::nothing_in_flight)?;
        Ok(())
    }

    fn output(&self, index: usize) -> &[u32] {
        &self.outputs[index]
    }

    fn poison(&mut self) -> Result<()> {
        // No scratch outlives a step.
        Ok(())
    }
}
