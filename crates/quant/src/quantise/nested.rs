//! The quantiser for superblocks (K-quants), in which each group's scale and offset are small
//! integer multiples of the block's.
//!
//! Each group first finds its best scale and offset. The block's are then set so that the largest
//! of those take the largest factors. Each group tries the factors nearest to its own best, and
//! finally the block's scale and offset are refitted to the chosen factors.

use std::ops::RangeInclusive;

use super::as_half;
use super::levels::{Affine, Levels, extreme, reciprocal, round};
use super::search::{Group, Moments, cheapest};
use crate::{Planes, Scales};

/// A group's factors of the block's scale and offset, and the levels that they led to.
#[derive(Clone, Copy)]
struct GroupChoice {
    factors: [f32; 2],
    moments: Moments,
}

fn times(block: Affine, [scale, offset]: [f32; 2]) -> Affine {
    Affine { scale: block.scale * scale, offset: block.offset * offset }
}

pub fn block(
    levels: Levels,
    scales: Scales,
    factors: &RangeInclusive<i8>,
    values: &[f32],
    planes: &mut Planes,
) {
    let Scales::Nested { group: length, offset: with_offset } = scales else {
        unreachable!("only nested scales have factors")
    };
    let groups: Vec<_> = values.chunks(length).map(|values| Group::new(levels, values)).collect();
    let affines: Vec<_> = groups.iter().map(|group| group.best_affine(with_offset)).collect();
    let range = f32::from(*factors.start())..=f32::from(*factors.end());
    let unit = |field: fn(&Affine) -> f32| {
        let largest = extreme(&affines.iter().map(field).collect::<Vec<_>>());
        as_half(largest / extreme(&[*range.start(), *range.end()]))
    };
    let first = Affine { scale: unit(|affine| affine.scale), offset: unit(|affine| affine.offset) };

    let choose = |(group, affine): (&Group, &Affine)| {
        let pairs = around(affine.scale, first.scale, &range).flat_map(|scale| {
            around(affine.offset, first.offset, &range).map(move |offset| [scale, offset])
        });
        if with_offset {
            best_choice::<12>(group, first, pairs)
        } else {
            best_choice::<4>(group, first, pairs)
        }
    };
    let choices: Vec<_> = groups.iter().zip(&affines).map(choose).collect();
    let cost = |block| choices.iter().map(|c| c.moments.cost(times(block, c.factors))).sum();
    let block = cheapest([first, refit(&choices)].into_iter().map(|block| (cost(block), block)));

    planes.scales.push(block.scale);
    planes.offsets.extend(with_offset.then_some(block.offset));
    for (values, GroupChoice { factors, .. }) in values.chunks(length).zip(choices) {
        levels.encode(times(block, factors), values, &mut planes.codes);
        planes.group_scales.push(factors[0] as i8);
        planes.group_offsets.extend(with_offset.then_some(factors[1] as u8));
    }
}

/// The best of up to `N` pairs of factors of the block's scale and offset.
fn best_choice<const N: usize>(
    group: &Group,
    block: Affine,
    pairs: impl Iterator<Item = [f32; 2]>,
) -> GroupChoice {
    let mut candidates = [[0.0; 2]; N];
    let count = pairs.zip(&mut candidates).map(|(pair, place)| *place = pair).count();
    let affines = candidates.map(|factors| times(block, factors));
    let rounded = group.round(&affines);
    let at = rounded.cheapest(count, |at, moments| moments.cost(affines[at]));
    GroupChoice { factors: candidates[at], moments: rounded.at(at) }
}

/// The factor of `unit` that is nearest to `wanted`, then its neighbours if they differ from it.
fn around(wanted: f32, unit: f32, range: &RangeInclusive<f32>) -> impl Iterator<Item = f32> {
    let nearest = round((wanted * reciprocal(unit)).max(*range.start()).min(*range.end()));
    let factors = [nearest, nearest - 1.0, nearest + 1.0].into_iter();
    factors.take(if unit == 0.0 { 1 } else { 3 }).filter(|factor| range.contains(factor))
}

/// The least-squares scale and offset of the block, given every factor and level.
fn refit(choices: &[GroupChoice]) -> Affine {
    // A weight `x` is modelled as `scale * a + offset * b`. These sums form the normal equations.
    let [mut aa, mut ab, mut bb, mut ax, mut bx] = [0.0; 5];
    for &GroupChoice { factors: [scale, offset], moments } in choices {
        aa += f64::from(scale * scale * moments.qq);
        ab += f64::from(scale * offset * moments.q);
        bb += f64::from(offset * offset * moments.count);
        ax += f64::from(scale * moments.qx);
        bx += f64::from(offset * moments.x);
    }
    let (scale, offset) = match aa * bb - ab * ab {
        determinant if determinant > 0.0 => {
            ((ax * bb - bx * ab) / determinant, (bx * aa - ax * ab) / determinant)
        }
        _ => (ax / aa.max(1.0), 0.0),
    };
    Affine { scale: as_half(scale as f32), offset: as_half(offset as f32) }
}
