//! Blocks whose groups' lines are small multiples of the block's own.
//!
//! Each group first finds its best line. The block's line is set so that the largest of those take
//! the largest factors, each group tries the factors around its own, and the block's line is then
//! refitted to what they chose.

use std::ops::RangeInclusive;

use super::as_half;
use super::grid::{Grid, Line, extreme, reciprocal, round};
use super::search::{Group, Moments, cheapest};
use crate::{Planes, Scales};

/// A group's factors of the block's scale and offset, and the levels that they led to.
#[derive(Clone, Copy)]
struct Choice {
    factors: [f32; 2],
    moments: Moments,
}

fn times(block: Line, [scale, offset]: [f32; 2]) -> Line {
    Line { scale: block.scale * scale, offset: block.offset * offset }
}

pub fn block(
    grid: Grid,
    scales: Scales,
    factors: &RangeInclusive<i8>,
    values: &[f32],
    planes: &mut Planes,
) {
    let Scales::Nested { group: length, offset: with_offset } = scales else {
        unreachable!("only nested scales have factors")
    };
    let groups: Vec<_> = values.chunks(length).map(|values| Group::new(grid, values)).collect();
    let lines: Vec<_> = groups.iter().map(|group| group.best_line(with_offset)).collect();
    let range = f32::from(*factors.start())..=f32::from(*factors.end());
    let unit = |field: fn(&Line) -> f32| {
        let largest = extreme(&lines.iter().map(field).collect::<Vec<_>>());
        as_half(largest / extreme(&[*range.start(), *range.end()]))
    };
    let first = Line { scale: unit(|line| line.scale), offset: unit(|line| line.offset) };

    let choose = |(group, line): (&Group, &Line)| {
        let scales = around(line.scale, first.scale, &range);
        cheapest(scales.flat_map(|scale| {
            around(line.offset, first.offset, &range).map(move |offset| {
                let (factors, line) = ([scale, offset], times(first, [scale, offset]));
                let moments = group.round(line);
                (moments.cost(line), Choice { factors, moments })
            })
        }))
    };
    let choices: Vec<_> = groups.iter().zip(&lines).map(choose).collect();
    let cost = |block| choices.iter().map(|c| c.moments.cost(times(block, c.factors))).sum();
    let block = cheapest([first, refit(&choices)].into_iter().map(|block| (cost(block), block)));

    planes.scales.push(block.scale);
    planes.offsets.extend(with_offset.then_some(block.offset));
    for (values, Choice { factors, .. }) in values.chunks(length).zip(choices) {
        grid.encode(times(block, factors), values, &mut planes.codes);
        planes.group_scales.push(factors[0] as i8);
        planes.group_offsets.extend(with_offset.then_some(factors[1] as u8));
    }
}

/// The factor of `unit` that is nearest to `wanted`, then its neighbours if they differ from it.
fn around(wanted: f32, unit: f32, range: &RangeInclusive<f32>) -> impl Iterator<Item = f32> {
    let nearest = round((wanted * reciprocal(unit)).max(*range.start()).min(*range.end()));
    let factors = [nearest, nearest - 1.0, nearest + 1.0].into_iter();
    factors.take(if unit == 0.0 { 1 } else { 3 }).filter(|factor| range.contains(factor))
}

/// The least-squares line of the block, given every factor and level.
fn refit(choices: &[Choice]) -> Line {
    // A weight is `scale * a + offset * b`; these are the sums of products of `a`, `b` and it.
    let [mut aa, mut ab, mut bb, mut ax, mut bx] = [0.0; 5];
    for &Choice { factors: [scale, offset], moments } in choices {
        aa += f64::from(scale * scale * moments.qq);
        ab += f64::from(scale * offset * moments.q);
        bb += f64::from(offset * offset * moments.count);
        ax += f64::from(scale * moments.qx);
        bx += f64::from(offset * moments.x);
    }
    let (scale, offset) = match aa * bb - ab * ab {
        spread if spread > 0.0 => ((ax * bb - bx * ab) / spread, (bx * aa - ax * ab) / spread),
        _ => (ax / aa.max(1.0), 0.0),
    };
    Line { scale: as_half(scale as f32), offset: as_half(offset as f32) }
}
