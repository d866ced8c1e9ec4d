//! The matrix units take weights as f16. A weight whose values are too large or too small for f16
//! is first multiplied by a power of two, its prescale, and the accumulators are divided by it.

use quantmill_quant::{Codes, Encoding, Float, Grid, Packed, Planes};

/// A weight needs no prescale if the exponent of its bound is in this range. That holds for most,
/// which then share kernels, since the prescale is a constant of the kernel.
const EXPONENTS: [i32; 2] = [-4, 14];

/// A prescale's exponent is a multiple of this, so that the other weights share kernels too.
const STEP: i32 = 8;

/// Keeps prescales and their reciprocals well within f32's range.
const MAX_STEPS: i32 = 12;

/// A bound on the magnitude of a row's weights, before any column factors. For a quantised weight,
/// `planes` holds that row.
pub fn row_bound(weight: &Packed, row: usize, planes: &Planes) -> f32 {
    let bytes = weight.row(row);
    let codes = match weight.format().layout().encoding {
        // These are not rounded.
        Encoding::Float(Float::F16) => return 0.0,
        Encoding::Float(Float::F32) => {
            return absmax(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
        }
        Encoding::Float(Float::BF16) => {
            let widen = |&bytes| f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16);
            return absmax(bytes.as_chunks().0.iter().map(widen));
        }
        Encoding::Fp8 { .. } => return 2.0 * absmax(planes.scales.iter().copied()),
        Encoding::Quantised(codes, _) => codes,
    };
    let largest_code = match codes {
        Codes::Integer { bits, .. } => (1_u32 << bits) as f32,
        Codes::Signs => 1.0,
        Codes::Table(values) | Codes::Grid(Grid { values, .. }) => {
            absmax(values.iter().map(|&value| f32::from(value)))
        }
    };
    let group_scale = planes.group_scales.iter().map(|scale| scale.unsigned_abs()).max();
    let group_offset = planes.group_offsets.iter().copied().max();
    // A minifloat is below 2.
    let group_scale = group_scale.unwrap_or(if planes.minifloats.is_empty() { 1 } else { 2 });
    absmax(planes.scales.iter().copied()) * f32::from(group_scale) * largest_code
        + absmax(planes.offsets.iter().copied()) * f32::from(group_offset.unwrap_or(1))
}

/// The prescale of a weight whose rows are all within `row_bound`.
pub fn for_weight(weight: &Packed, row_bound: f32) -> f32 {
    let factors = (0..weight.shape().stack).filter_map(|matrix| weight.column_factors(matrix));
    // A weight is an f16 both before and after its column's factor is applied.
    let bound = row_bound * absmax(factors.flatten()).max(1.0);
    let (exponent, [least, most]) = (bound.log2().floor() as i32, EXPONENTS);
    if !bound.is_normal() || (least..=most).contains(&exponent) {
        return 1.0;
    }
    2.0_f32.powi(STEP * (most - exponent).div_euclid(STEP).clamp(-MAX_STEPS, MAX_STEPS))
}

fn absmax(values: impl Iterator<Item = f32>) -> f32 {
    f32::from_bits(values.map(|value| value.abs().to_bits()).max().unwrap_or(0))
}
