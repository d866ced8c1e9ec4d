//! Flash attention over the pixels of an image, with one head of any width.

use quantmill_graph::{ImageShape, Value};

use crate::isa::{Floats, Isa, LANES, Lanes};
use crate::kernels::floats::{Strided, TILE_ROWS, multiply};
use crate::kernels::vector::{load, softmax, store};
use crate::memory::{Disjoint, Memory};
use crate::step::{Step, row_of};
use crate::workspace::{Needs, size};

/// Keys whose scores exist at a time.
const SPAN: usize = 128;

/// The most queries in an item.
const LINES: usize = 8 * TILE_ROWS;

pub fn needs(grid: ImageShape) -> Needs {
    let padded = [grid.pixels(), grid.channels].map(|side| side.next_multiple_of(LANES));
    Needs { stage_floats: size([2, padded[0], padded[1]]), ..Needs::default() }
}

pub fn attend<I: Isa>(
    step: &Step<I>,
    operands: [Value; 3],
    scale: f32,
    stages: &mut Memory,
    out: &mut [f32],
) {
    let (isa, grid) = (step.isa, step.program.image_shape(operands[0]));
    let (pixels, channels) = (grid.pixels(), grid.channels);
    // Fewer where the sums of a very wide head would outgrow a thread's scratch.
    let lines = LINES.min(ImageShape::MAX_SIDE / channels);
    for (image, out) in out.chunks_mut(grid.elements()).enumerate() {
        let [queries, keys, values] =
            operands.map(|value| row_of(step.read(value), grid.elements(), image));
        let lengths = [pixels.div_ceil(LANES) * channels, channels.div_ceil(LANES) * pixels];
        let [key_panels, value_panels] = stages.carve::<Lanes, 2>(lengths);
        step.for_costly_rows(key_panels, channels, LANES * channels, |panel, columns| {
            columns.fill([0.0; LANES]);
            for (lane, key) in keys.chunks(channels).skip(panel * LANES).take(LANES).enumerate() {
                columns.iter_mut().zip(key).for_each(|(column, &x)| column[lane] = x * scale);
            }
        });
        step.for_costly_rows(
            value_panels,
            pixels,
            LANES * pixels,
            #[inline(always)]
            |panel, columns| {
                for (column, value) in columns.iter_mut().zip(values.chunks(channels)) {
                    *column = load(isa, value, panel * LANES).to_array();
                }
            },
        );
        let (head, out) =
            (Head { isa, grid, keys: key_panels, values: value_panels }, Disjoint::new(out));
        step.for_each(
            pixels.div_ceil(lines),
            grid.elements(),
            #[inline(always)]
            |item, scratch| {
                let cells = item * lines * channels..pixels.min((item + 1) * lines) * channels;
                // SAFETY: each item has pixels of its own.
                head.attend(&queries[cells.clone()], scratch, unsafe { out.part(cells) });
            },
        );
    }
}

/// Keys with a pixel in each lane, and values with a channel in each.
struct Head<'a, I> {
    isa: I,
    grid: ImageShape,
    keys: &'a [Lanes],
    values: &'a [Lanes],
}

impl<I: Isa> Head<'_, I> {
    #[inline(always)]
    fn attend(&self, queries: &[f32], scratch: &mut Memory, out: &mut [f32]) {
        let (isa, pixels, channels) = (self.isa, self.grid.pixels(), self.grid.channels);
        let lines = queries.len() / channels;
        let lengths = [1, SPAN / LANES, channels.div_ceil(LANES)].map(|each| each * lines);
        let [scores, weights, sums] = scratch.carve(lengths);
        // Each line's highest score so far, and the sum of its weights.
        let mut totals = [[f32::MIN, 0.0]; LINES];
        sums.fill([0.0; LANES]);
        for first in (0..pixels).step_by(SPAN) {
            let count = SPAN.min(pixels - first);
            for panel in 0..count.div_ceil(LANES) {
                let keys = row_of(self.keys, channels, first / LANES + panel);
                let rows = Strided { values: queries, stride: channels };
                scores.fill([0.0; LANES]);
                multiply(isa, keys, keys.as_ptr_range().end.cast(), rows, scores);
                for (weights, scores) in weights.chunks_mut(SPAN / LANES).zip(&*scores) {
                    weights[panel] = *scores;
                }
            }
            for (line, weights) in weights.chunks_mut(SPAN / LANES).enumerate() {
                let [before, total] = totals[line];
                let [highest, added] = softmax(isa, weights, 0..count, before);
                let kept = (before - highest).exp();
                totals[line] = [highest, total * kept + added];
                if highest > before {
                    for sum in sums[line..].iter_mut().step_by(lines) {
                        *sum = (isa.load(sum) * isa.splat(kept)).to_array();
                    }
                }
            }
            let rows = Strided { values: weights.as_flattened(), stride: SPAN };
            for (panel, sums) in sums.chunks_mut(lines).enumerate() {
                let values = &self.values[panel * pixels + first..][..count];
                multiply(isa, values, values.as_ptr().wrapping_add(pixels).cast(), rows, sums);
            }
        }
        for (line, out) in out.chunks_mut(channels).enumerate() {
            let factor = isa.splat(totals[line][1].recip());
            for (panel, sums) in sums.chunks(lines).enumerate() {
                store(isa.load(&sums[line]) * factor, out, panel * LANES);
            }
        }
    }
}
