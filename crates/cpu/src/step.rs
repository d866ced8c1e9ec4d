//! What an op sees of the step that it runs in.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use quantmill_graph::{Batch, Lora, Program, Result, Tensor, Value, Weight};

use crate::device::Machine;
use crate::isa::Isa;
use crate::kernels::lora::Pools;
use crate::kernels::vector::Norm;
use crate::memory::{Disjoint, Memory};

/// Floats that one thread gets through in the time that it takes to involve the others.
const SOLO_FLOATS: usize = 1 << 14;

/// Exists only while its thread holds the machine's turn.
pub struct Step<'a, I> {
    pub isa: I,
    pub machine: &'a Machine,
    pub program: &'a Program,
    pub batch: &'a Batch,
    /// Where each value lives, unless it is unused.
    pub homes: &'a [Option<Arc<Memory>>],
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
        Ok(unsafe { &*Arc::as_ptr(&self.machine.memory(tensor)?) }.as_slice())
    }

    pub fn optional(&self, tensor: Option<&'a Tensor>) -> Result<Option<&'a [f32]>> {
        tensor.map(|tensor| self.floats(tensor)).transpose()
    }

    pub fn norm(&self, norm: Option<&'a quantmill_graph::Norm>) -> Result<Option<Norm<'a>>> {
        norm.map(|norm| Ok(Norm { gain: self.floats(&norm.weight)?, epsilon: norm.epsilon }))
            .transpose()
    }

    /// A weight's low-rank factors, unless no row of this step has an adapter.
    pub fn pools(&self, lora: Option<&'a Lora>, weight: &Weight) -> Result<Option<Pools<'a>>> {
        let Some(Lora { down, up, rank }) = lora.filter(|_| self.batch.has_adapters()) else {
            return Ok(None);
        };
        let (down, up) = (self.floats(down)?, self.floats(up)?);
        Ok(Some(Pools { down, up, rank: *rank, shape: weight.shape() }))
    }

    /// The adapter of one of a value's rows.
    pub fn adapter(&self, value: Value, row: usize) -> Option<usize> {
        self.batch.adapter(self.program[value].rows, row)
    }

    /// Runs a kernel for each of `count` items, with its thread's scratch. An item takes about as
    /// long as a pass over `floats` floats.
    pub fn for_each(&self, count: usize, floats: usize, item: impl Fn(usize, &mut Memory) + Sync) {
        let work = |items: Range<usize>, scratch: &mut Memory| {
            self.isa.enter(
                #[inline(always)]
                || {
                    for index in items {
                        item(index, scratch);
                    }
                },
            );
        };
        self.machine.pool.run(count, count.saturating_mul(floats) > SOLO_FLOATS, &work);
    }

    /// Runs a kernel for each row of `output`, which takes about a pass over that row.
    pub fn for_rows(
        &self,
        output: &mut [f32],
        width: usize,
        row: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        self.for_costly_rows(output, width, width, row);
    }

    /// The same for rows that take about a pass over `floats` floats.
    pub fn for_costly_rows<T: Send>(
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

    fn location(&self, value: Value) -> &'a Memory {
        self.homes[value.index()].as_ref().expect("the plan places every value in use")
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
