//! The f32 matmul kernel. It serves exact precision, attention, and float weights where there is no
//! int16 kernel.

use bytemuck::{Pod, cast_slice};
use half::{bf16, f16};
use quantmill_quant::Float;

use super::fp8::Fp8Panel;
use crate::isa::{BLOCK, Bytes, Floats, Isa, LANES, Lanes, QUADS, WeightTile};
use crate::weight::unpack::{self, PREFETCH_BYTES};
use crate::weight::{PackedWeight, PanelLayout};

/// Input rows whose accumulators stay in registers during one pass over a panel.
pub const TILE_ROWS: usize = 6;

/// A type that weights or the KV cache are stored in, and that this kernel widens to f32.
pub trait FloatElement: Pod + Send + Sync {
    fn widen<I: Isa>(isa: I, values: &[Self; LANES]) -> I::Floats;
}

macro_rules! elements {
    ($($element:ty => $load:ident),*) => {$(
        impl FloatElement for $element {
            #[inline(always)]
            fn widen<I: Isa>(isa: I, values: &[Self; LANES]) -> I::Floats {
                isa.$load(values)
            }
        }
    )*};
}

elements!(f32 => load, f16 => load_f16, bf16 => load_bf16, i8 => load_i8);

/// Rows of floats that start `stride` apart.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    pub values: &'a [f32],
    pub stride: usize,
}

impl<'a> Strided<'a> {
    /// One row. This assumes that the stride equals the row width.
    #[inline(always)]
    pub fn row(self, index: usize) -> &'a [f32] {
        &self.values[index * self.stride..][..self.stride]
    }

    /// The same rows without their first `columns` columns.
    #[inline(always)]
    pub fn skip(self, columns: usize) -> Self {
        Self { values: &self.values[columns..], ..self }
    }
}

/// `sums[t] += Σ columns[c] * rows[t][c]`, while prefetching as many bytes from `ahead` on.
pub fn multiply<I: Isa, E: FloatElement>(
    isa: I,
    columns: &[[E; LANES]],
    mut ahead: *const u8,
    mut rows: Strided,
    sums: &mut [Lanes],
) {
    isa.enter(
        #[inline(always)]
        move || {
            let (whole, rest) = sums.as_chunks_mut::<TILE_ROWS>();
            for sums in whole {
                tile::<I, E, TILE_ROWS>(isa, columns, ahead, rows, sums);
                rows.values = rows.values.get(TILE_ROWS * rows.stride..).unwrap_or_default();
                // The first tile brought the columns into the cache, so later tiles prefetch input
                // rows instead.
                ahead = rows.values.as_ptr().wrapping_add(TILE_ROWS * rows.stride).cast();
            }
            match rest.len() {
                0 => {}
                1 => tile::<I, E, 1>(isa, columns, ahead, rows, rest),
                2 => tile::<I, E, 2>(isa, columns, ahead, rows, rest),
                3 => tile::<I, E, 3>(isa, columns, ahead, rows, rest),
                4 => tile::<I, E, 4>(isa, columns, ahead, rows, rest),
                _ => tile::<I, E, 5>(isa, columns, ahead, rows, rest),
            }
        },
    );
}

#[inline(always)]
fn tile<I: Isa, E: FloatElement, const ROWS: usize>(
    isa: I,
    columns: &[[E; LANES]],
    ahead: *const u8,
    rows: Strided,
    sums: &mut [Lanes],
) {
    assert!((ROWS - 1) * rows.stride + columns.len() <= rows.values.len());
    let sums = &mut sums[..ROWS];
    let mut accumulators = [isa.splat(0.0); ROWS];
    for row in 0..ROWS {
        accumulators[row] = isa.load(&sums[row]);
    }
    for (at, column) in columns.iter().enumerate() {
        isa.prefetch(ahead.wrapping_add(at * size_of_val(column)));
        let column = E::widen(isa, column);
        for (row, accumulator) in accumulators.iter_mut().enumerate() {
            // SAFETY: the assertion above covers the last column of the last row.
            let x = unsafe { *rows.values.get_unchecked(row * rows.stride + at) };
            *accumulator = column.mul_add(isa.splat(x), *accumulator);
        }
    }
    for row in 0..ROWS {
        sums[row] = accumulators[row].to_array();
    }
}

/// One panel of one matrix.
#[derive(Clone, Copy)]
pub struct Panel<'a> {
    pub weight: &'a PackedWeight,
    pub matrix: usize,
    pub index: usize,
}

impl Panel<'_> {
    /// `sums[t] += panel · rows[t]`
    pub fn multiply<I: Isa>(self, isa: I, rows: Strided, sums: &mut [Lanes]) {
        let bytes = self.weight.panel(self.matrix, self.index);
        let ahead = bytes.as_ptr().wrapping_add(PREFETCH_BYTES);
        match self.weight.layout {
            PanelLayout::Floats(Float::F32) => {
                multiply::<I, f32>(isa, cast_slice(bytes), ahead, rows, sums);
            }
            PanelLayout::Floats(Float::F16) => {
                multiply::<I, f16>(isa, cast_slice(bytes), ahead, rows, sums);
            }
            PanelLayout::Floats(Float::BF16) => {
                multiply::<I, bf16>(isa, cast_slice(bytes), ahead, rows, sums);
            }
            _ => self.decode(isa, &mut |first, columns| {
                multiply(isa, columns, columns.as_ptr().cast(), rows.skip(first), sums);
            }),
        }
    }

    /// Writes the weights of the row in one lane.
    pub fn read_row<I: Isa>(self, isa: I, lane: usize, out: &mut [f32]) {
        fn copy<E: Copy + Into<f32>>(columns: &[[E; LANES]], lane: usize, out: &mut [f32]) {
            out.iter_mut().zip(columns).for_each(|(out, column)| *out = column[lane].into());
        }
        let bytes = self.weight.panel(self.matrix, self.index);
        match self.weight.layout {
            PanelLayout::Floats(Float::F32) => copy::<f32>(cast_slice(bytes), lane, out),
            PanelLayout::Floats(Float::F16) => copy::<f16>(cast_slice(bytes), lane, out),
            PanelLayout::Floats(Float::BF16) => copy::<bf16>(cast_slice(bytes), lane, out),
            _ => {
                self.decode(isa, &mut |first, columns| copy(columns, lane, &mut out[first..]));
            }
        }
    }

    /// For a panel of anything but plain floats.
    fn decode<I: Isa>(self, isa: I, visit: &mut Visit) {
        let (bytes, width) =
            (self.weight.panel(self.matrix, self.index), self.weight.shape.columns);
        let quant = match self.weight.layout {
            PanelLayout::Quantised(quant) => quant,
            PanelLayout::Fp8 { block } => {
                return Fp8Panel::new(bytes, width, block).decode(isa, visit);
            }
            PanelLayout::Floats(_) => unreachable!("floats are read as they are"),
        };
        let factors = self.weight.column_factors(self.matrix);
        unpack::tiles(isa, quant, bytes, DequantiseSink { isa, factors, first: 0, width, visit });
    }
}

/// A callback that receives the index of the first column, and the dequantised columns.
type Visit<'a> = dyn FnMut(usize, &[Lanes]) + 'a;

struct DequantiseSink<'a, 'v, I> {
    isa: I,
    factors: Option<&'a [f32]>,
    first: usize,
    width: usize,
    visit: &'a mut Visit<'v>,
}

impl<I: Isa> unpack::TileSink<I> for DequantiseSink<'_, '_, I> {
    #[inline(always)]
    fn take<const BITS: u32, const GROUPS: usize>(
        &mut self,
        tile: WeightTile<I, GROUPS>,
        zero: f32,
    ) {
        let isa = self.isa;
        let mut columns = [[0.0; LANES]; BLOCK];
        for (quad, columns) in columns.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            let group = quad * GROUPS / QUADS;
            for (byte, column) in (0..).zip(columns) {
                let value = tile.codes[quad].byte_as_float(byte) - isa.splat(zero);
                *column = value.mul_add(tile.scales[group], tile.offsets[group]).to_array();
            }
        }
        if let Some(factors) = self.factors {
            for (column, &factor) in columns.iter_mut().zip(&factors[self.first..]) {
                *column = (isa.load(column) * isa.splat(factor)).to_array();
            }
        }
        (self.visit)(self.first, &columns[..BLOCK.min(self.width - self.first)]);
        self.first += BLOCK;
    }
}
