//! 3x3 convolution by Winograd's F(4x4, 3x3), in a quarter of the multiplications.
//!
//! A tile is 4x4 output pixels. Its 6x6 input and the filter are each transformed to 36 points, at
//! each of which the convolution is a plain product over channels. One job transforms the inputs
//! of some runs of tiles. In the next, an item is one run times one panel: it transforms the filter
//! as it goes, so the resident weights stay the file's.

use std::array::from_fn;
use std::ops::Range;

use super::convolution::Job;
use crate::isa::{Floats, Isa, LANES, Lanes};
use crate::kernels::floats::{Strided, TILE_ROWS, multiply};
use crate::kernels::vector::starts;
use crate::memory::{Disjoint, Memory};
use crate::step::Step;

const POINTS: usize = 36;

/// The transforms evaluate at 0, ±A, ±B and infinity. These lose fewer bits than 1 and 2.
const A: f32 = 0.625;
const B: f32 = 1.5;

/// The most tiles in a run. Their sums and the transformed filter share the second-level cache.
const RUN_TILES: usize = 12 * TILE_ROWS;

/// Input channels whose filter is transformed at a time.
const DEPTH: usize = 64;

/// Vectors in one run's transformed input: `[block of DEPTH channels][point][tile][channel]`.
fn run_vectors(channels: usize) -> usize {
    channels.div_ceil(DEPTH) * POINTS * RUN_TILES * DEPTH / LANES
}

/// Runs that are transformed at a time, to stay within the last-level cache.
fn runs_at_once(channels: usize) -> usize {
    ((6 << 20) / (run_vectors(channels) * size_of::<Lanes>())).max(1)
}

pub fn operand_bytes(channels: usize) -> usize {
    runs_at_once(channels) * run_vectors(channels) * size_of::<Lanes>()
}

pub fn convolve<I: Isa>(step: &Step<I>, job: &Job<I>, operand: &mut Memory) {
    let (channels, panels) = (job.input.grid.channels, job.weight.count());
    let count = job.images * job.grid.height.div_ceil(4) * job.grid.width.div_ceil(4);
    let length = count.div_ceil(count.div_ceil(RUN_TILES)).next_multiple_of(TILE_ROWS);
    for first in (0..count).step_by(length * runs_at_once(channels)) {
        let end = count.min(first + length * runs_at_once(channels));
        let run = |index: usize| first + index * length..end.min(first + (index + 1) * length);
        let points = Disjoint::new(operand.as_mut_slice());
        step.for_each(
            end - first,
            POINTS * channels,
            #[inline(always)]
            |item, _| {
                let (index, tile) = (item / length, item % length);
                let start = index * run_vectors(channels) + tile * DEPTH / LANES;
                transform_tile(job, first + item, run(index).len(), start, &points);
            },
        );
        let points = operand.as_slice();
        step.for_each(
            (end - first).div_ceil(length) * panels,
            POINTS * length * channels,
            #[inline(always)]
            |item, scratch| {
                let points = &points[item / panels * run_vectors(channels)..];
                multiply_run(job, run(item / panels), item % panels, points, scratch);
            },
        );
    }
}

/// A tile's image, and the row and column of its first pixel.
#[inline(always)]
fn locate<I>(job: &Job<I>, tile: usize) -> [usize; 3] {
    let (down, across) = (job.grid.height.div_ceil(4), job.grid.width.div_ceil(4));
    [tile / across / down, tile / across % down * 4, tile % across * 4]
}

/// Writes the points of one of a run's `tiles` tiles, the first at `start`.
#[inline(always)]
fn transform_tile<I: Isa>(
    job: &Job<I>,
    tile: usize,
    tiles: usize,
    start: usize,
    points: &Disjoint<Lanes>,
) {
    let (isa, from, [image, top, left]) = (job.isa, job.input.grid, locate(job, tile));
    // Zeros stand for what only pixels beyond the output would read.
    let sources = |first: usize, outputs: usize, side: usize| -> [_; 6] {
        from_fn(|tap| job.window.source(first, tap, side).filter(|_| first + tap < outputs + 2))
    };
    let (ys, xs) =
        (sources(top, job.grid.height, from.height), sources(left, job.grid.width, from.width));
    for at in starts(from.channels) {
        let channels = job.input.channels(isa, image, at);
        let mut rows = [[isa.splat(0.0); 6]; 6];
        for (row, y) in rows.iter_mut().zip(ys) {
            for (pixel, x) in row.iter_mut().zip(xs) {
                if let Some((y, x)) = y.zip(x) {
                    *pixel = channels.read(y * from.width + x);
                }
            }
            *row = input_points(isa, *row);
        }
        for x in 0..6 {
            for (y, point) in input_points(isa, column(&rows, x)).into_iter().enumerate() {
                let row = (at / DEPTH * POINTS + 6 * y + x) * tiles;
                let place = start + (row * DEPTH + at % DEPTH) / LANES;
                // SAFETY: each tile has places of its own.
                (unsafe { points.part(place..place + 1) })[0] = point.to_array();
            }
        }
    }
}

#[inline(always)]
fn multiply_run<I: Isa>(
    job: &Job<I>,
    tiles: Range<usize>,
    panel: usize,
    points: &[Lanes],
    scratch: &mut Memory,
) {
    // One more than a power of two, so that the points fall into different cache sets.
    const STRIDE: usize = DEPTH + 1;
    let (isa, channels) = (job.isa, job.input.grid.channels);
    let [filter, sums] = scratch.carve([POINTS * STRIDE, POINTS * tiles.len()]);
    let taps: [_; 9] = from_fn(|tap| job.tap(panel, tap));
    let mut inputs = points.as_flattened().chunks(tiles.len() * DEPTH);
    sums.fill([0.0; LANES]);
    for first in (0..channels).step_by(DEPTH) {
        let depth = DEPTH.min(channels - first);
        for channel in 0..depth {
            let mut rows = [[isa.splat(0.0); 6]; 3];
            for (row, taps) in rows.iter_mut().zip(taps.as_chunks().0) {
                let [left, middle, right] = taps.map(|tap: &[Lanes]| &tap[first + channel]);
                *row = filter_points(isa, [isa.load(left), isa.load(middle), isa.load(right)]);
            }
            for x in 0..6 {
                for (y, point) in filter_points(isa, column(&rows, x)).into_iter().enumerate() {
                    filter[(6 * y + x) * STRIDE + channel] = point.to_array();
                }
            }
        }
        for ((filter, sums), values) in
            filter.chunks(STRIDE).zip(sums.chunks_mut(tiles.len())).zip(&mut inputs)
        {
            let next = filter.as_ptr_range().end.cast();
            multiply(isa, &filter[..depth], next, Strided { values, stride: DEPTH }, sums);
        }
    }
    for (index, tile) in tiles.clone().enumerate() {
        let mut columns = [[isa.splat(0.0); 4]; 6];
        for (x, column) in columns.iter_mut().enumerate() {
            let mut points = [isa.splat(0.0); 6];
            for (y, point) in points.iter_mut().enumerate() {
                *point = isa.load(&sums[(6 * y + x) * tiles.len() + index]);
            }
            *column = pixels(isa, points);
        }
        let [image, top, left] = locate(job, tile);
        for y in 0..4.min(job.grid.height - top) {
            let row = (image * job.grid.height + top + y) * job.grid.width;
            for (x, sum) in (left..job.grid.width).zip(pixels(isa, column(&columns, y))) {
                // SAFETY: no other item has both this tile and this panel.
                unsafe { job.write(row + x, panel, sum) };
            }
        }
    }
}

#[inline(always)]
fn column<T: Copy, const ROWS: usize, const WIDTH: usize>(
    rows: &[[T; WIDTH]; ROWS],
    x: usize,
) -> [T; ROWS] {
    from_fn(|y| rows[y][x])
}

/// Six pixels along one axis to six points. These carry the interpolation's divisors, since inputs
/// are transformed once and filters for every run.
#[inline(always)]
fn input_points<I: Isa>(isa: I, d: [I::Floats; 6]) -> [I::Floats; 6] {
    let (sum, product) = (isa.splat(-(A * A + B * B)), isa.splat(A * A * B * B));
    let zero = d[0].mul_add(product, d[2].mul_add(sum, d[4])) * isa.splat(1.0 / (A * A * B * B));
    let infinity = d[1].mul_add(product, d[3].mul_add(sum, d[5]));
    let mut points = [zero, zero, zero, zero, zero, infinity];
    for (at, own, other) in [(1, A, B), (3, B, A)] {
        let factor = 0.5 / (own * own * (own * own - other * other));
        let even = d[2].mul_add(isa.splat(-other * other), d[4]) * isa.splat(factor);
        let odd = d[1].mul_add(isa.splat(-other * other), d[3]) * isa.splat(factor * own);
        (points[at], points[at + 1]) = (even + odd, even - odd);
    }
    points
}

/// Three taps along one axis to six points.
#[inline(always)]
fn filter_points<I: Isa>(isa: I, [first, middle, last]: [I::Floats; 3]) -> [I::Floats; 6] {
    let (a, b) = (last.mul_add(isa.splat(A * A), first), last.mul_add(isa.splat(B * B), first));
    let (odd_a, odd_b) = (middle * isa.splat(A), middle * isa.splat(B));
    [first, a + odd_a, a - odd_a, b + odd_b, b - odd_b, last]
}

/// Six points along one axis to four pixels.
#[inline(always)]
fn pixels<I: Isa>(isa: I, m: [I::Floats; 6]) -> [I::Floats; 4] {
    let (even_a, odd_a, even_b, odd_b) = (m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]);
    [
        m[0] + even_a + even_b,
        odd_a.mul_add(isa.splat(A), odd_b * isa.splat(B)),
        even_a.mul_add(isa.splat(A * A), even_b * isa.splat(B * B)),
        odd_a.mul_add(isa.splat(A * A * A), odd_b.mul_add(isa.splat(B * B * B), m[5])),
    ]
}
