//! The integer levels that codes stand for, and the affine maps from levels to weights.

use crate::Codes;

/// Adding this to a small value leaves no fraction, and the whole number in the lowest bits.
const NO_FRACTION: f32 = (3 << 22) as f32;

/// Rounds a small value to the nearest whole number, ties to even, without a library call.
#[inline(always)]
pub fn round(value: f32) -> f32 {
    (value + NO_FRACTION) - NO_FRACTION
}

/// Like [`round`], but returns a two's complement byte.
#[inline(always)]
pub fn round_to_byte(value: f32) -> u8 {
    (value + NO_FRACTION).to_bits() as u8
}

/// The largest absolute value, or NaN if any value is NaN. It compares bits as integers, which
/// vectorises where `f32::max` does not.
pub fn largest_magnitude(values: &[f32]) -> f32 {
    let bits = values.iter().map(|value| value.abs().to_bits() as i32);
    f32::from_bits(bits.fold(0, i32::max) as u32)
}

/// One over a scale, or 0 for a scale too small to tell weights apart.
pub fn reciprocal(scale: f32) -> f32 {
    Some(scale.recip()).filter(|reciprocal| reciprocal.is_finite()).unwrap_or(0.0)
}

/// The first value of the largest magnitude.
pub fn extreme(values: &[f32]) -> f32 {
    values
        .iter()
        .fold(values[0], |best, &value| if value.abs() > best.abs() { value } else { best })
}

/// The lowest and the highest value.
pub fn bounds(values: &[f32]) -> (f32, f32) {
    values.iter().fold((f32::MAX, f32::MIN), |(low, high), &x| (low.min(x), high.max(x)))
}

/// `weight = scale * level + offset`
#[derive(Clone, Copy, Default)]
pub struct Affine {
    pub scale: f32,
    pub offset: f32,
}

#[derive(Clone, Copy)]
pub struct Levels(pub Codes);

impl Levels {
    pub fn level(self, code: u8) -> f32 {
        self.0.value(code).into()
    }

    pub fn last_code(self) -> u8 {
        u8::MAX >> (8 - self.0.bits())
    }

    /// The lowest and the highest level.
    pub fn ends(self) -> (f32, f32) {
        match self.0 {
            Codes::Table(table) => bounds(&table.map(f32::from)),
            _ => (self.level(0), self.level(self.last_code())),
        }
    }

    /// Appends the code of the level nearest to each value, the first on a tie.
    pub fn encode(self, affine: Affine, values: &[f32], codes: &mut Vec<u8>) {
        let factor = reciprocal(affine.scale);
        let targets = values.iter().map(|value| (value - affine.offset) * factor);
        match self.0 {
            Codes::Table(table) => codes.extend(targets.map(|target| {
                let distance = |&code: &u8| (f32::from(table[usize::from(code)]) - target).abs();
                (0..16).min_by_key(|code| distance(code).to_bits()).unwrap_or(0)
            })),
            _ => {
                let (low, high) = self.ends();
                codes.extend(targets.map(|target| (round(target.clamp(low, high)) - low) as u8));
            }
        }
    }
}

/// The nearest whole number from `low` to `high`. Each comparison is one vector instruction, which
/// `clamp` is not.
#[inline(always)]
pub fn nearest_between((low, high): (f32, f32), target: f32) -> f32 {
    let raised = if low > target { low } else { target };
    round(if high < raised { high } else { raised })
}

/// The nearest level of a table in ascending order.
#[inline(always)]
pub fn nearest_in(table: &[f32; 16], target: f32) -> f32 {
    let passed = |above: usize| {
        let (low, high) = (table[above - 1], table[above]);
        if target > (low + high) / 2.0 { high - low } else { 0.0 }
    };
    table[0] + (1..16).map(passed).sum::<f32>()
}
