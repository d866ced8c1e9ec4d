//! Searches for the scale and offset that quantise a group of weights with the least squared error.
//!
//! Given each weight's level, the best scale and offset are a least-squares fit. Given those, the
//! best levels are the nearest. So the search tries candidates that put the extreme weights at or
//! around the end levels, refits each, and keeps the best.

use super::as_half;
use super::levels::{Affine, Levels, bounds, extreme, nearest_between, nearest_in, reciprocal};
use crate::{Codes, Planes};

/// A search has 25 or 26 candidates, and repeats its first ones to fill whole vectors.
const CANDIDATES: usize = 28;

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
    #[inline(always)]
    pub fn cost(self, Affine { scale, offset }: Affine) -> f32 {
        scale * (scale * self.qq + 2.0 * (offset * self.q - self.qx))
            + offset * (offset * self.count - 2.0 * self.x)
    }

    /// The least-squares scale and offset. The offset is at most 0, and is 0 unless `with_offset`.
    #[inline(always)]
    fn fit(self, with_offset: bool) -> Affine {
        let determinant = self.count * self.qq - self.q * self.q;
        let scale = (self.count * self.qx - self.q * self.x) / determinant;
        let offset = (self.x - scale * self.q) / self.count;
        let plain = self.qx * reciprocal(self.qq);
        // Without branches, a loop over candidates is vectorised.
        let has_offset = with_offset & (determinant > 0.0) & (offset <= 0.0);
        Affine {
            scale: if has_offset { scale } else { plain },
            offset: if has_offset { offset } else { 0.0 },
        }
    }
}

/// The [`Moments`] of one group under `N` candidates.
pub struct Candidates<const N: usize> {
    count: f32,
    x: f32,
    q: [f32; N],
    qq: [f32; N],
    /// A sum for each place in a quad of weights. The other two are exact in any order.
    qx: [[f32; N]; 4],
}

impl<const N: usize> Candidates<N> {
    #[inline(always)]
    pub fn at(&self, at: usize) -> Moments {
        let Self { count, x, q, qq, qx } = self;
        let qx = qx[0][at] + qx[1][at] + qx[2][at] + qx[3][at];
        Moments { count: *count, x: *x, q: q[at], qq: qq[at], qx }
    }

    /// The first of the first `count` whose cost is the lowest.
    #[inline(always)]
    pub fn cheapest(&self, count: usize, cost: impl Fn(usize, Moments) -> f32) -> usize {
        let mut costs = [0.0; N];
        for (at, place) in costs.iter_mut().enumerate() {
            *place = cost(at, self.at(at));
        }
        let lowest =
            costs[..count].iter().fold(costs[0], |low, &it| if it < low { it } else { low });
        costs.iter().position(|&it| it == lowest).unwrap_or(0)
    }
}

/// The 16 or 32 weights that share a scale and an offset.
#[derive(Clone, Copy)]
pub struct Group<'a> {
    levels: Levels,
    /// The lowest and the highest level.
    ends: (f32, f32),
    values: &'a [f32],
    sum: f32,
}

impl<'a> Group<'a> {
    pub fn new(levels: Levels, values: &'a [f32]) -> Self {
        Self { levels, ends: levels.ends(), values, sum: values.iter().sum() }
    }

    /// Rounds each weight to its nearest level under each candidate, and returns the sums that a
    /// refit needs. `N` should be a multiple of the vector width.
    #[inline(never)]
    pub fn round<const N: usize>(&self, affines: &[Affine; N]) -> Candidates<N> {
        match self.levels.0 {
            Codes::Table(table) => {
                let table = table.map(f32::from);
                self.moments(affines, |target| nearest_in(&table, target))
            }
            _ => self.moments(affines, |target| nearest_between(self.ends, target)),
        }
    }

    /// The compiler vectorises this across the candidates.
    #[inline(always)]
    fn moments<const N: usize>(
        &self,
        affines: &[Affine; N],
        nearest: impl Fn(f32) -> f32,
    ) -> Candidates<N> {
        let (offsets, factors) =
            (affines.map(|it| it.offset), affines.map(|it| reciprocal(it.scale)));
        let (mut q, mut qq, mut qx) = ([0.0; N], [0.0; N], [[0.0; N]; 4]);
        for quad in self.values.as_chunks::<4>().0 {
            for at in 0..N {
                for (value, qx) in quad.iter().zip(&mut qx) {
                    let level = nearest((value - offsets[at]) * factors[at]);
                    q[at] += level;
                    qq[at] += level * level;
                    qx[at] += level * value;
                }
            }
        }
        Candidates { count: self.values.len() as f32, x: self.sum, q, qq, qx }
    }

    pub fn best_affine(self, with_offset: bool) -> Affine {
        let (low, high) = self.ends;
        if with_offset {
            // How far past each end level the extreme weights fall, in levels.
            const OVERHANGS: [f32; 5] = [-0.45, -0.2, 0.0, 0.2, 0.45];
            let (min, max) = bounds(self.values);
            let min = min.min(0.0);
            let affines = std::array::from_fn(|at| {
                let (below, above) = (OVERHANGS[at / 5 % 5], OVERHANGS[at % 5]);
                let scale = (max - min) / (high - low + below + above);
                Affine { scale, offset: min + scale * (below - low) }
            });
            self.best_of(affines, true)
        } else {
            let (extreme, gap) = (extreme(self.values), self.levels.level(1) - low);
            let affines = std::array::from_fn(|at| {
                let overhang = gap * ((at / 2 % 13) as f32 - 6.0) / 6.0;
                Affine { scale: extreme / [low - overhang, high + overhang][at % 2], offset: 0.0 }
            });
            self.best_of(affines, false)
        }
    }

    fn best_of(self, affines: [Affine; CANDIDATES], with_offset: bool) -> Affine {
        let refit = |affine: Affine, moments: Moments| {
            let fitted = moments.fit(with_offset);
            // Keep the candidate if the refit is worse, as for a group of equal weights, which has
            // no slope to fit.
            let (before, after) = (moments.cost(affine), moments.cost(fitted));
            if after <= before { (after, fitted) } else { (before, affine) }
        };
        let rounded = self.round(&affines);
        let at = rounded.cheapest(CANDIDATES, |at, moments| refit(affines[at], moments).0);
        let best = refit(affines[at], rounded.at(at)).1;
        refit(best, self.round(&[best; 4]).at(0)).1
    }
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
