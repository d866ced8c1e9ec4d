//! Searches for the scale and offset that quantise a group of weights with the least squared error.
//!
//! Given each weight's level, the best scale and offset are a least-squares fit. Given those, the
//! best levels are the nearest. So the search tries candidates that put the extreme weights at or
//! around the end levels, refits each, and keeps the best.

use super::as_half;
use super::levels::{Affine, Levels, bounds, extreme, reciprocal};
use crate::Planes;

/// Sums over a group's weights `x` and the levels `q` that they got.
#[derive(Clone, Copy)]
pub struct Moments {
    pub count: f32,
    pub x: f32,
    pub q: f32,
    pub qq: f32,
    pub qx: f32,
}

impl Moments {
    /// The squared error with this scale and offset, minus the sum of squared weights, which is
    /// constant.
    pub fn cost(self, Affine { scale, offset }: Affine) -> f32 {
        scale * (scale * self.qq + 2.0 * (offset * self.q - self.qx))
            + offset * (offset * self.count - 2.0 * self.x)
    }

    /// The least-squares scale and offset. The offset is at most 0, and is 0 unless `with_offset`.
    fn fit(self, with_offset: bool) -> Affine {
        let determinant = self.count * self.qq - self.q * self.q;
        if with_offset && determinant > 0.0 {
            let scale = (self.count * self.qx - self.q * self.x) / determinant;
            let offset = (self.x - scale * self.q) / self.count;
            if offset <= 0.0 {
                return Affine { scale, offset };
            }
        }
        Affine { scale: self.qx * reciprocal(self.qq), offset: 0.0 }
    }
}

/// The 16 or 32 weights that share a scale and an offset.
#[derive(Clone, Copy)]
pub struct Group<'a> {
    levels: Levels,
    values: &'a [f32],
    sum: f32,
}

impl<'a> Group<'a> {
    pub fn new(levels: Levels, values: &'a [f32]) -> Self {
        Self { levels, values, sum: values.iter().sum() }
    }

    /// Rounds each weight to its nearest level, and returns the sums that a refit needs.
    pub fn round(self, affine: Affine) -> Moments {
        let factor = reciprocal(affine.scale);
        let rounded = &mut [0.0; 32][..self.values.len()];
        for (level, value) in rounded.iter_mut().zip(self.values) {
            *level = (value - affine.offset) * factor;
        }
        self.levels.snap(rounded);
        let [q, qq, qx] = [&[1.0; 32], &*rounded, self.values].map(|other| dot(rounded, other));
        Moments { count: self.values.len() as f32, x: self.sum, q, qq, qx }
    }

    pub fn best_affine(self, with_offset: bool) -> Affine {
        let (low, high) = self.levels.ends();
        if with_offset {
            // How far past each end level the extreme weights fall, in levels.
            const OVERHANGS: [f32; 5] = [-0.45, -0.2, 0.0, 0.2, 0.45];
            let (min, max) = bounds(self.values);
            let min = min.min(0.0);
            let affines = OVERHANGS.into_iter().flat_map(|below| {
                OVERHANGS.map(|above| {
                    let scale = (max - min) / (high - low + below + above);
                    Affine { scale, offset: min + scale * (below - low) }
                })
            });
            self.best_of(affines, true)
        } else {
            let (extreme, gap) = (extreme(self.values), self.levels.level(1) - low);
            let affines = (-6..=6).flat_map(|step| {
                let overhang = gap * step as f32 / 6.0;
                [low - overhang, high + overhang]
                    .map(|end| Affine { scale: extreme / end, offset: 0.0 })
            });
            self.best_of(affines, false)
        }
    }

    fn best_of(self, affines: impl Iterator<Item = Affine>, with_offset: bool) -> Affine {
        let refit = |affine| {
            let moments = self.round(affine);
            let fitted = moments.fit(with_offset);
            // Keep the candidate if the refit is worse, as for a group of equal weights, which has
            // no slope to fit.
            let (before, after) = (moments.cost(affine), moments.cost(fitted));
            if after <= before { (after, fitted) } else { (before, affine) }
        };
        refit(cheapest(affines.map(refit))).1
    }
}

/// A dot product in four separate lanes, which the compiler can vectorise.
#[inline(never)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0; 4];
    for (a, b) in a.as_chunks::<4>().0.iter().zip(b.as_chunks::<4>().0) {
        lanes = std::array::from_fn(|lane| lanes[lane] + a[lane] * b[lane]);
    }
    lanes.iter().sum()
}

/// The first choice with the lowest cost.
pub fn cheapest<T>(choices: impl Iterator<Item = (f32, T)>) -> T {
    let best = choices.reduce(|best, next| if next.0 < best.0 { next } else { best });
    best.expect("there is always a choice").1
}

/// A block with one f16 scale.
pub fn block(levels: Levels, values: &[f32], planes: &mut Planes) {
    let scale = as_half(Group::new(levels, values).best_affine(false).scale);
    levels.encode(Affine { scale, offset: 0.0 }, values, &mut planes.codes);
    planes.scales.push(scale);
}
