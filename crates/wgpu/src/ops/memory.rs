//! The buffers of one executable.
//!
//! A value may be larger than a storage binding, if only ops that treat each row alone use it. Such
//! an op is then launched once for each slice of its rows.

use std::collections::HashMap;
use std::ops::Range;

use quantmill_graph::{Bucketing, Error, Limits, Location, Op, Program, Result, Value, plan};
use wgpu::Buffer;

use super::matmul::padded_columns;
use crate::Wgpu;
use crate::gpu::{Gpu, Use};
use crate::launch::Launch;

/// Slices start on a multiple of this many rows, which aligns their bindings at any row width.
const SLICE_MULTIPLE: usize = 64;

/// A binding must hold this many rows of a value that is sliced, so that no slice is tiny.
const MIN_BOUND_ROWS: usize = 4 * SLICE_MULTIPLE;

pub struct Memory {
    pub batch: Buffer,
    values: HashMap<Value, Placed>,
    /// Temporaries that pass between the launches of one op, by name. All ops share them.
    temporaries: HashMap<&'static str, Buffer>,
    scratch: Vec<Buffer>,
    binding_bytes: usize,
}

struct Placed {
    buffer: Buffer,
    row_bytes: usize,
    /// If it can be larger than a binding, the rows that one holds.
    bound_rows: Option<usize>,
}

impl Memory {
    pub fn new(device: &Wgpu, program: &Program, bucketing: &Bucketing) -> Result<Self> {
        let (gpu, limits) = (&device.gpu, bucketing.limits);
        let binding_bytes = gpu.max_binding_bytes;
        for op in program.ops() {
            check_bindings(program, op, limits, binding_bytes)?;
        }
        let most_bytes = usize::try_from(gpu.limits.max_buffer_size).unwrap_or(usize::MAX);
        let plan = plan(program, limits, most_bytes)?;
        let reserve = |&bytes| gpu.buffer_within("activations", bytes, Use::Storage, most_bytes);
        let scratch = plan.buffer_bytes.iter().map(reserve).collect::<Result<Vec<_>>>()?;
        let mut values = HashMap::new();
        for value in program.values_in_use() {
            let buffer = match (&program[value].location, plan.buffer(value)) {
                (Location::Tensor(tensor), _) => device.buffer_of(tensor)?,
                (_, Some(index)) => scratch[index].clone(),
                _ => continue,
            };
            let bound_rows = bound_rows(program, value, limits, binding_bytes);
            values.insert(value, Placed { buffer, row_bytes: program[value].bytes(1), bound_rows });
        }
        // WGSL wants room for at least one element in the array after the header.
        let batch = gpu.buffer(
            "a batch",
            bucketing.max_words(program).saturating_add(4).saturating_mul(4),
            Use::Storage,
        )?;
        Ok(Self { batch, values, temporaries: HashMap::new(), scratch, binding_bytes })
    }

    pub fn value(&self, value: Value) -> Result<Buffer> {
        let unwritten = || Error::Input(format!("nothing writes value {}", value.index()));
        self.values.get(&value).map(|placed| placed.buffer.clone()).ok_or_else(unwritten)
    }

    /// Divides the rows of an op on these values so that each slice fits their bindings.
    pub fn slices(&self, values: &[Value], rows: usize) -> Vec<Range<usize>> {
        let placed = || values.iter().filter_map(|value| self.values.get(value));
        let most = placed().filter_map(|it| it.bound_rows).min().filter(|&most| most < rows);
        let count = most.map_or(rows.min(1), |most| rows.div_ceil(most - SLICE_MULTIPLE));
        let start = |slice: usize| match slice < count {
            true => rows * slice / count / SLICE_MULTIPLE * SLICE_MULTIPLE,
            false => rows,
        };
        // No step has more rows than a resident tensor holds.
        let is_reached = |slice: &Range<usize>| {
            placed().all(|it| slice.start * it.row_bytes < it.buffer.size() as usize)
        };
        (0..count).map(|slice| start(slice)..start(slice + 1)).filter(is_reached).collect()
    }

    /// Makes a launch see the values from the first row of a slice on, and no more than a binding.
    pub fn bind_slice(
        &self,
        mut launch: Launch,
        values: &[Value],
        slice: &Range<usize>,
        is_whole: bool,
    ) -> Launch {
        for Placed { buffer, row_bytes, .. } in values.iter().filter_map(|it| self.values.get(it)) {
            let start = slice.start * row_bytes;
            launch.rebind(buffer, start..(start + self.binding_bytes).min(buffer.size() as usize));
        }
        match is_whole {
            true => launch,
            false => launch.with("SLICE_START", slice.start).with("SLICE_END", slice.end),
        }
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

/// If a value can be larger than a binding, the rows of it that fit one, even as a GEMM's packed input.
fn bound_rows(program: &Program, value: Value, limits: Limits, bytes: usize) -> Option<usize> {
    let info = &program[value];
    let is_scratch = matches!(info.location, Location::Scratch);
    (is_scratch && info.bytes(info.rows.limit(limits).max(1)) > bytes)
        .then(|| bytes / size_of::<f32>() / padded_columns(info.width))
}

/// Checks that each of an op's values fits a binding, whole or in slices.
fn check_bindings(program: &Program, op: &Op, limits: Limits, limit: usize) -> Result<()> {
    let treats_rows_alone = matches!(
        op,
        Op::Linear(_)
            | Op::Norm { .. }
            | Op::LayerNorm { .. }
            | Op::PostNorm { .. }
            | Op::Gate { .. }
            | Op::Activate { .. }
            | Op::Clamp { .. }
            | Op::Permute { .. }
            | Op::Affine(_)
            | Op::Add { .. }
            | Op::Softcap { .. }
    );
    for value in [op.reads(), op.writes()].concat() {
        let bound = bound_rows(program, value, limits, limit);
        if bound.is_some_and(|rows| !treats_rows_alone || rows < MIN_BOUND_ROWS) {
            let (info, rows) = (&program[value], program[value].rows.limit(limits).max(1));
            let what = format!("the size in bytes of {rows} rows of {}", info.width);
            return Err(Error::TooLarge { what, size: info.bytes(rows), limit });
        }
    }
    Ok(())
}
