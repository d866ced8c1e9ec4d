//! 3x3 convolution by Winograd's F(4x4, 3x3), in a quarter of the multiplications.
//!
//! A tile is 4x4 output pixels. Its 6x6 input and the filter are each transformed to 36 points, and
//! at each point the convolution is a plain matmul over channels. One job transforms the inputs of
//! some chunks of tiles. In the next, a work item is one chunk times one panel. It transforms the
//! filter on the fly, so weights take no more memory than in the file.

use std::array::from_fn;
use std::ops::Range;

use super::convolution::ConvOperands;
use crate::isa::{Floats, Isa, LANES, Lanes};
use crate::kernels::floats::{Strided, TILE_ROWS, multiply};
use crate::kernels::vector::vector_starts;
use crate::memory::{Disjoint, HostBuffer};
use crate::step::Step;

const POINTS: usize = 36;

/// The transforms evaluate at 0, ±A, ±B and infinity. These lose fewer bits than 1 and 2.
const A: f32 = 0.625;
const B: f32 = 1.5;

/// The most tiles in a chunk. Their accumulators and the transformed filter must fit in the L2
/// cache together.
const CHUNK_TILES: usize = 12 * TILE_ROWS;

/// Input channels whose filter is transformed at a time.
const DEPTH: usize = 64;

/// Vectors in one chunk's transformed input: `[block of DEPTH channels][point][tile][channel]`.
fn chunk_vectors(channels: usize) -> usize {
    channels.div_ceil(DEPTH) * POINTS * CHUNK_TILES * DEPTH / LANES
}

/// How many chunks are transformed at a time, to stay within the last-level cache.
fn chunks_at_once(channels: usize) -> usize {
    ((6 << 20) / (chunk_vectors(channels) * size_of::<Lanes>())).max(1)
}

pub fn operand_bytes(channels: usize) -> usize {
    chunks_at_once(channels) * chunk_vectors(channels) * size_of::<Lanes>()
}

pub fn convolve<I: Isa>(step: &Step<I>, conv: &ConvOperands<I>, operand: &mut HostBuffer) {
    let (channels, panels) = (conv.input.image_shape.channels, conv.weight.count());
    let count =
        conv.images * conv.image_shape.height.div_ceil(4) * conv.image_shape.width.div_ceil(4);
    let length = count.div_ceil(count.div_ceil(CHUNK_TILES)).next_multiple_of(TILE_ROWS);
    for first in (0..count).step_by(length * chunks_at_once(channels)) {
        let end = count.min(first + length * chunks_at_once(channels));
        let chunk = |index: usize| first + index * length..end.min(first + (index + 1) * length);
        let points = Disjoint::new(operand.as_mut_slice());
        step.for_each(
            end - first,
            POINTS * channels,
            #[inline(always)]
            |item, _| {
                let (index, tile) = (item / length, item % length);
                let start = index * chunk_vectors(channels) + tile * DEPTH / LANES;
                transform_tile(conv, first + item, chunk(index).len(), start, &points);
            },
        );
        let points = operand.as_slice();
        step.for_each(
            (end - first).div_ceil(length) * panels,
            POINTS * length * channels,
            #[inline(always)]
            |item, scratch| {
                let points = &points[item / panels * chunk_vectors(channels)..];
                multiply_chunk(conv, chunk(item / panels), item % panels, points, scratch);
            },
        );
    }
}

/// A tile's image, and the row and column of its first pixel.
#[inline(always)]
fn locate<I>(conv: &ConvOperands<I>, tile: usize) -> [usize; 3] {
    let (down, across) = (conv.image_shape.height.div_ceil(4), conv.image_shape.width.div_ceil(4));
    [tile / across / down, tile / across % down * 4, tile % across * 4]
}

/// Transforms the input of one tile, in a chunk of `tiles` tiles. Its first point goes to
/// `points[start]`.
#[inline(always)]
fn transform_tile<I: Isa>(
    conv: &ConvOperands<I>,
    tile: usize,
    tiles: usize,
    start: usize,
    points: &Disjoint<Lanes>,
) {
    let (isa, from, [image, top, left]) = (conv.isa, conv.input.image_shape, locate(conv, tile));
    // Inputs that only affect pixels beyond the output's edge are taken as zeros.
    let sources = |first: usize, outputs: usize, side: usize| -> [_; 6] {
        from_fn(|tap| conv.window.source(first, tap, side).filter(|_| first + tap < outputs + 2))
    };
    let (ys, xs) = (
        sources(top, conv.image_shape.height, from.height),
        sources(left, conv.image_shape.width, from.width),
    );
    for at in vector_starts(from.channels) {
        let channels = conv.input.channels(isa, image, at);
        let mut rows = [[isa.splat(0.0); 6]; 6];
        for (row, y) in rows.iter_mut().zip(ys) {
            for (pixel, x) in row.iter_mut().zip(xs) {
                if let Some((y, x)) = y.zip(x) {
                    *pixel = channels.read(y * from.width + x);
                }
            }
            *row = transform_input(isa, *row);
        }
        for x in 0..6 {
            for (y, point) in transform_input(isa, column(&rows, x)).into_iter().enumerate() {
                let row = (at / DEPTH * POINTS + 6 * y + x) * tiles;
                let place = start + (row * DEPTH + at % DEPTH) / LANES;
                // SAFETY: each tile has places of its own.
                (unsafe { points.part(place..place + 1) })[0] = point.to_array();
            }
        }
    }
}

#[inline(always)]
fn multiply_chunk<I: Isa>(
    conv: &ConvOperands<I>,
    tiles: Range<usize>,
    panel: usize,
    points: &[Lanes],
    scratch: &mut HostBuffer,
) {
    // One more than a power of two, so that the points fall into different cache sets.
    const STRIDE: usize = DEPTH + 1;
    let (isa, channels) = (conv.isa, conv.input.image_shape.channels);
    let [filter, sums] = scratch.split([POINTS * STRIDE, POINTS * tiles.len()]);
    let taps: [_; 9] = from_fn(|tap| conv.tap(panel, tap));
    let mut inputs = points.as_flattened().chunks(tiles.len() * DEPTH);
    sums.fill([0.0; LANES]);
    for first in (0..channels).step_by(DEPTH) {
        let depth = DEPTH.min(channels - first);
        for channel in 0..depth {
            let mut rows = [[isa.splat(0.0); 6]; 3];
            for (row, taps) in rows.iter_mut().zip(taps.as_chunks().0) {
                let [left, middle, right] = taps.map(|tap: &[Lanes]| &tap[first + channel]);
                *row = transform_filter(isa, [isa.load(left), isa.load(middle), isa.load(right)]);
            }
            for x in 0..6 {
                for (y, point) in transform_filter(isa, column(&rows, x)).into_iter().enumerate() {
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
            *column = transform_output(isa, points);
        }
        let [image, top, left] = locate(conv, tile);
        for y in 0..4.min(conv.image_shape.height - top) {
            let row = (image * conv.image_shape.height + top + y) * conv.image_shape.width;
            for (x, sum) in
                (left..conv.image_shape.width).zip(transform_output(isa, column(&columns, y)))
            {
                // SAFETY: no other item has both this tile and this panel.
                unsafe { conv.write(row + x, panel, sum) };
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

/// The input transform along one axis: six pixels to six points. It includes the interpolation's
/// divisors, because inputs are transformed once but filters once for every chunk.
#[inline(always)]
fn transform_input<I: Isa>(isa: I, d: [I::Floats; 6]) -> [I::Floats; 6] {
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

/// The filter transform along one axis: three taps to six points.
#[inline(always)]
fn transform_filter<I: Isa>(isa: I, [first, middle, last]: [I::Floats; 3]) -> [I::Floats; 6] {
    let (a, b) = (last.mul_add(isa.splat(A * A), first), last.mul_add(isa.splat(B * B), first));
    let (odd_a, odd_b) = (middle * isa.splat(A), middle * isa.splat(B));
    [first, a + odd_a, a - odd_a, b + odd_b, b - odd_b, last]
}

/// The output transform along one axis: six points to four pixels.
#[inline(always)]
fn transform_output<I: Isa>(isa: I, m: [I::Floats; 6]) -> [I::Floats; 4] {
    let (even_a, odd_a, even_b, odd_b) = (m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]);
    [
        m[0] + even_a + even_b,
        odd_a.mul_add(isa.splat(A), odd_b * isa.splat(B)),
        even_a.mul_add(isa.splat(A * A), even_b * isa.splat(B * B)),
        odd_a.mul_add(isa.splat(A * A * A), odd_b.mul_add(isa.splat(B * B * B), m[5])),
    ]
}
