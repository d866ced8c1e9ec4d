//! What an op sees of the step that it runs in.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use quantmill_graph::{Batch, Lora, Norm, Program, Result, Tensor, Value, Weight};

use crate::device::SharedState;
use crate::isa::Isa;
use crate::kernels::lora::LoraFactors;
use crate::kernels::vector::NormParams;
use crate::memory::{Disjoint, HostBuffer};

/// A job that touches fewer floats than this runs on one thread, because waking the others would
/// take longer.
const MIN_PARALLEL_FLOATS: usize = 1 << 14;

/// The context of a running step. It exists only while its thread holds the step lock.
pub struct Step<'a, I> {
    pub isa: I,
    pub shared: &'a SharedState,
    pub program: &'a Program,
    pub batch: &'a Batch,
    /// Where each value lives, unless it is unused.
    pub value_memory: &'a [Option<Arc<HostBuffer>>],
}

impl<'a, I: Isa> Step<'a, I> {
    pub fn width(&self, value: Value) -> usize {
        self.program[value].width
    }

    /// This step's rows of one of the op's operands.
    pub fn read<T: Pod>(&self, value: Value) -> &'a [T] {
        bytemuck::cast_slice::<u32, T>(&self.location(value).as_slice()[..self.len(value)])
    }

    /// # Safety
    /// Nothing else may use the value's memory while the slice lives.
    pub unsafe fn write(&self, value: Value) -> &'a mut [f32] {
        // SAFETY: the caller rules out other uses.
        unsafe { &mut self.location(value).as_mut_slice_unchecked()[..self.len(value)] }
    }

    /// The content of a tensor that the op reads.
    pub fn floats(&self, tensor: &'a Tensor) -> Result<&'a [f32]> {
        // SAFETY: the tensor keeps its memory alive.
        Ok(unsafe { &*Arc::as_ptr(&self.shared.memory(tensor)?) }.as_slice())
    }

    pub fn optional(&self, tensor: Option<&'a Tensor>) -> Result<Option<&'a [f32]>> {
        tensor.map(|tensor| self.floats(tensor)).transpose()
    }

    pub fn norm_params(&self, norm: &'a Norm) -> Result<NormParams<'a>> {
        Ok(NormParams { weight: self.floats(&norm.weight)?, epsilon: norm.epsilon })
    }

    pub fn norm(&self, norm: Option<&'a Norm>) -> Result<Option<NormParams<'a>>> {
        norm.map(|norm| self.norm_params(norm)).transpose()
    }

    /// A weight's LoRA factors, unless no row of this step has an adapter.
    pub fn lora(&self, lora: Option<&'a Lora>, weight: &Weight) -> Result<Option<LoraFactors<'a>>> {
        let Some(Lora { down, up, rank }) = lora.filter(|_| self.batch.has_adapters()) else {
            return Ok(None);
        };
        let (down, up) = (self.floats(down)?, self.floats(up)?);
        Ok(Some(LoraFactors { down, up, rank: *rank, shape: weight.shape() }))
    }

    /// The adapter of one of a value's rows.
    pub fn adapter(&self, value: Value, row: usize) -> Option<usize> {
        self.batch.adapter(self.program[value].rows, row)
    }

    /// Runs a kernel for each of `count` work items in parallel, with its thread's scratch.
    /// `floats` estimates the cost of one item, as the number of floats that it touches.
    pub fn for_each(
        &self,
        count: usize,
        floats: usize,
        item: impl Fn(usize, &mut HostBuffer) + Sync,
    ) {
        let work = |items: Range<usize>, scratch: &mut HostBuffer| {
            self.isa.enter(
                #[inline(always)]
                || {
                    for index in items {
                        item(index, scratch);
                    }
                },
            );
        };
        self.shared.pool.run(count, count.saturating_mul(floats) > MIN_PARALLEL_FLOATS, &work);
    }

    /// Runs a kernel for each row of `output` in parallel. A row is assumed to cost one pass over
    /// it.
    pub fn for_rows(
        &self,
        output: &mut [f32],
        width: usize,
        row: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        self.for_rows_with_cost(output, width, width, row);
    }

    /// Like [`Step::for_rows`], for rows that each cost about a pass over `floats` floats.
    pub fn for_rows_with_cost<T: Send>(
        &self,
        output: &mut [T],
        width: usize,
        floats: usize,
        row: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let (count, output) = (output.len() / width, Disjoint::new(output));
        self.for_each(
            count,
            floats,
            #[inline(always)]
            // SAFETY: each item has a row of its own.
            |index, _| row(index, unsafe { output.part(index * width..(index + 1) * width) }),
        );
    }

    fn location(&self, value: Value) -> &'a HostBuffer {
        self.value_memory[value.index()].as_ref().expect("the plan places every value in use")
    }

    fn len(&self, value: Value) -> usize {
        self.program[value].rows.count(self.batch) * self.width(value)
    }
}

/// One row of a row-major matrix.
#[inline(always)]
pub fn row_of<T>(values: &[T], width: usize, row: usize) -> &[T] {
    &values[row * width..][..width]
}
