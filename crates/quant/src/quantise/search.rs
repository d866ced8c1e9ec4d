//! The line through a group of weights with the least squared error.
//!
//! Given the levels, the best line is a least-squares fit; given the line, the best levels are the
//! nearest. So the search tries lines that put the extreme weights at or around the end levels,
//! refits each, and keeps the best.

use super::as_half;
use super::grid::{Grid, Line, bounds, extreme, reciprocal};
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
    /// The squared error under a line, less the sum of squared weights, which no choice changes.
    pub fn cost(self, Line { scale, offset }: Line) -> f32 {
        scale * (scale * self.qq + 2.0 * (offset * self.q - self.qx))
            + offset * (offset * self.count - 2.0 * self.x)
    }

    /// The best line with an offset of at most 0, or with none.
    fn fit(self, with_offset: bool) -> Line {
        let spread = self.count * self.qq - self.q * self.q;
        if with_offset && spread > 0.0 {
            let scale = (self.count * self.qx - self.q * self.x) / spread;
            let offset = (self.x - scale * self.q) / self.count;
            if offset <= 0.0 {
                return Line { scale, offset };
            }
        }
        Line { scale: self.qx * reciprocal(self.qq), offset: 0.0 }
    }
}

/// Weights that share a line: 16 or 32 of them.
#[derive(Clone, Copy)]
pub struct Group<'a> {
    grid: Grid,
    values: &'a [f32],
    sum: f32,
}

impl<'a> Group<'a> {
    pub fn new(grid: Grid, values: &'a [f32]) -> Self {
        Self { grid, values, sum: values.iter().sum() }
    }

    /// Gives each weight the level that is nearest under a line.
    pub fn round(self, line: Line) -> Moments {
        let factor = reciprocal(line.scale);
        let levels = &mut [0.0; 32][..self.values.len()];
        for (level, value) in levels.iter_mut().zip(self.values) {
            *level = (value - line.offset) * factor;
        }
        self.grid.snap(levels);
        let [q, qq, qx] = [&[1.0; 32], &*levels, self.values].map(|other| dot(levels, other));
        Moments { count: self.values.len() as f32, x: self.sum, q, qq, qx }
    }

    pub fn best_line(self, with_offset: bool) -> Line {
        let (low, high) = self.grid.ends();
        if with_offset {
            // How far past each end level the extreme weights fall, in levels.
            const OVERHANGS: [f32; 5] = [-0.45, -0.2, 0.0, 0.2, 0.45];
            let (least, most) = bounds(self.values);
            let least = least.min(0.0);
            let lines = OVERHANGS.into_iter().flat_map(|below| {
                OVERHANGS.map(|above| {
                    let scale = (most - least) / (high - low + below + above);
                    Line { scale, offset: least + scale * (below - low) }
                })
            });
            self.best_of(lines, true)
        } else {
            let (extreme, gap) = (extreme(self.values), self.grid.level(1) - low);
            let lines = (-6..=6).flat_map(|step| {
                let overhang = gap * step as f32 / 6.0;
                [low - overhang, high + overhang]
                    .map(|end| Line { scale: extreme / end, offset: 0.0 })
            });
            self.best_of(lines, false)
        }
    }

    fn best_of(self, lines: impl Iterator<Item = Line>, with_offset: bool) -> Line {
        let refit = |line| {
            let moments = self.round(line);
            let fitted = moments.fit(with_offset);
            // A group of equal weights has no slope to fit, and its line is right already.
            let (before, after) = (moments.cost(line), moments.cost(fitted));
            if after <= before { (after, fitted) } else { (before, line) }
        };
        refit(cheapest(lines.map(refit))).1
    }
}

/// Summed in separate lanes, which the compiler can vectorise.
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
pub fn block(grid: Grid, values: &[f32], planes: &mut Planes) {
    let scale = as_half(Group::new(grid, values).best_line(false).scale);
    grid.encode(Line { scale, offset: 0.0 }, values, &mut planes.codes);
    planes.scales.push(scale);
}
