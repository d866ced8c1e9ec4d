//! q4tp and q2tp, from CMF. Each row has a "ladder": a geometric series of 32 scales, or "rungs".
//! Each group of 32 weights takes its scale from one rung.
//!
//! A matrix is all of its codes, in column order; then for each row, the f16 base-2 logarithms of
//! its lowest rung and of the ratio between rungs; then for each row, the 5-bit rung of each group.

use half::f16;

use super::TrailingScales;
use super::bits::{fields, half_at, put_fields, put_half};
use crate::quantise::{Quantiser, largest_magnitude, round};
use crate::{Codes, Encoding, Layout, Planes, Scales, Shape};

const GROUP: usize = 32;
const RUNGS: usize = 32;

/// The smallest normal f16: no group's scale is taken to be less.
const MIN_SCALE: f16 = f16::MIN_POSITIVE;

pub const Q4TP: Layout = Layout {
    name: "Q4TP",
    ggml_id: None,
    block_weights: GROUP,
    block_bytes: 16,
    encoding: Encoding::Quantised(Codes::Integer { bits: 4, zero: 8 }, Scales::SINGLE),
    scale_at: 0,
    split: |block, planes| planes.codes.extend(fields::<4, 1, GROUP>(block)),
    quantiser: Quantiser::Ladder,
};

/// Its levels are -1.5 to 1.5, which split as -3 to 3 with half the scale. Rung 0 is the scale 0,
/// and the ladder starts at rung 1.
pub const Q2TP: Layout = Layout {
    name: "Q2TP",
    block_bytes: 8,
    encoding: Encoding::Quantised(Codes::Integer { bits: 3, zero: 3 }, Scales::SINGLE),
    split: |block, planes| planes.codes.extend(fields::<2, 1, GROUP>(block).map(|code| 2 * code)),
    quantiser: Quantiser::None,
    ..Q4TP
};

pub const Q4TP_TRAILING_SCALES: TrailingScales = TrailingScales {
    bytes: field_bytes,
    split: |fields, shape, row, planes| {
        split(fields, shape, row, planes, |ladder, rung| ladder[rung])
    },
};

pub const Q2TP_TRAILING_SCALES: TrailingScales = TrailingScales {
    bytes: field_bytes,
    split: |fields, shape, row, planes| {
        let scale =
            |ladder: &[f32; RUNGS], rung| if rung == 0 { 0.0 } else { ladder[rung - 1] / 2.0 };
        split(fields, shape, row, planes, scale);
    },
};

/// The bytes of one row's rungs.
pub fn rung_bytes(columns: usize) -> usize {
    (5 * (columns / GROUP)).div_ceil(8)
}

fn field_bytes(shape: Shape) -> usize {
    shape.rows * (4 + rung_bytes(shape.columns))
}

/// A row's scales. The format defines them by repeated multiplication, whose rounding a closed form
/// would not reproduce.
fn ladder(lowest: f32, step: f32) -> [f32; RUNGS] {
    let (mut scales, ratio) = ([lowest.exp2(); RUNGS], step.exp2());
    (1..RUNGS).for_each(|rung| scales[rung] = scales[rung - 1] * ratio);
    scales
}

fn split(
    fields: &[u8],
    shape: Shape,
    row: usize,
    planes: &mut Planes,
    scale: impl Fn(&[f32; RUNGS], usize) -> f32,
) {
    let ladder = ladder(half_at(fields, 4 * row), half_at(fields, 4 * row + 2));
    let rungs = &fields[4 * shape.rows + row * rung_bytes(shape.columns)..];
    planes.scales.extend((0..shape.columns / GROUP).map(|group| {
        let bits = u16::from_le_bytes([rungs[5 * group / 8], rungs[(5 * group + 4) / 8]]);
        scale(&ladder, usize::from(bits >> (5 * group % 8)) % RUNGS)
    }));
}

/// Writes one row of q4tp into zeroed bytes, or gives `None` if a scale is too large.
pub fn encode_row(
    row: &[f32],
    codes: &mut [u8],
    header: &mut [u8],
    rungs: &mut [u8],
) -> Option<()> {
    let logarithm = |group: &[f32]| {
        let size = largest_magnitude(group);
        (size > 0.0).then(|| f16::from_f32(size / 7.0).max(MIN_SCALE).to_f32().log2())
    };
    let logarithms: Vec<_> = row.chunks(GROUP).map(logarithm).collect();
    let bound = |pick| {
        logarithms.iter().flatten().copied().reduce(pick).unwrap_or(MIN_SCALE.to_f32().log2())
    };
    let (lowest, highest) = (bound(f32::min as fn(_, _) -> _), bound(f32::max));
    let highest = Some(highest).filter(|highest| highest.is_finite())?;
    let (lowest, top) = (f16::from_f32(lowest).to_f32(), (RUNGS - 1) as f32);
    let nearest = f16::from_f32((highest - lowest).max(0.0) / top).to_bits();
    let mut steps = (nearest..).map(|bits| f16::from_bits(bits).to_f32());
    let step = steps.find(|&step| step > 0.0 && lowest + top * step >= highest)?;
    put_half(header, 0, lowest);
    put_half(header, 2, step);

    let ladder = ladder(lowest, step);
    let level = |value: f32, rung: usize| round((value * ladder[rung].recip()).clamp(-8.0, 7.0));
    for (index, (group, logarithm)) in row.as_chunks::<GROUP>().0.iter().zip(logarithms).enumerate()
    {
        let error = |&rung: &usize| {
            let errors = group.iter().map(|&value| value - level(value, rung) * ladder[rung]);
            errors.map(|error| error * error).sum::<f32>().to_bits()
        };
        let rung = logarithm.map_or(Some(0), |logarithm| {
            let guess = round(((logarithm - lowest) / step).clamp(0.0, top)) as usize;
            (guess.saturating_sub(2)..RUNGS.min(guess + 2)).min_by_key(error)
        })?;
        let nibbles = group.map(|value| (level(value, rung) + 8.0) as u8);
        put_fields::<4, 1>(&mut codes[index * GROUP / 2..], &nibbles, 0);
        let [low, high] = ((rung as u16) << (5 * index % 8)).to_le_bytes();
        rungs[5 * index / 8] |= low;
        rungs[(5 * index + 4) / 8] |= high;
    }
    Some(())
}
