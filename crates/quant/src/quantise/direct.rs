//! Quantisers whose scales follow directly from a block's extremes. Each rounds as ggml does, ties
//! included.

use super::levels::{self, Affine, Levels, bounds, reciprocal};
use crate::Planes;

pub fn symmetric(levels: Levels, values: &[f32], planes: &mut Planes) {
    let (low, high) = levels.ends();
    let scale = levels::largest_magnitude(values) / high;
    let factor = reciprocal(scale);
    // Just under a half, so that truncation rounds ties away from zero and nothing else.
    let level = |target: f32| (target + 0.5_f32.next_down().copysign(target)) as i32;
    planes.codes.extend(values.iter().map(|value| (level(value * factor) - low as i32) as u8));
    planes.scales.push(scale);
}

pub fn extreme(levels: Levels, values: &[f32], planes: &mut Planes) {
    let low = levels.ends().0;
    let scale = levels::extreme(values) / low;
    let (factor, last) = (reciprocal(scale), levels.last_code());
    planes.codes.extend(values.iter().map(|value| last.min((value * factor + (0.5 - low)) as u8)));
    planes.scales.push(scale);
}

pub fn range(levels: Levels, values: &[f32], planes: &mut Planes) {
    let ((low, high), last) = (bounds(values), levels.last_code());
    let scale = (high - low) / f32::from(last);
    let factor = reciprocal(scale);
    planes.codes.extend(values.iter().map(|value| last.min(((value - low) * factor + 0.5) as u8)));
    planes.scales.push(scale);
    planes.offsets.push(low);
}

pub fn exponent(levels: Levels, values: &[f32], planes: &mut Planes) {
    let power_of_two = |value: f32| f32::from_bits(value.to_bits() & f32::INFINITY.to_bits());
    let smallest = f32::MIN_POSITIVE / 4.0;
    let scale =
        (power_of_two(levels::extreme(values)) / power_of_two(levels.ends().1)).max(smallest);
    levels.encode(Affine { scale, offset: 0.0 }, values, &mut planes.codes);
    planes.scales.push(scale);
}
