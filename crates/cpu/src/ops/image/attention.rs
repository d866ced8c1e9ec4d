//! Flash attention over the pixels of an image, with one head of any width.

use quantmill_graph::{ImageShape, Value};

use crate::isa::{Floats, Isa, LANES, Lanes};
use crate::kernels::floats::{Strided, TILE_ROWS, multiply};
use crate::kernels::vector::{exp_scores, load, store};
use crate::memory::{Disjoint, HostBuffer};
use crate::step::{Step, row_of};
use crate::workspace::{WorkspaceSize, saturating_product};

/// Keys in one block of the online softmax.
const KV_BLOCK: usize = 128;

/// The most queries in an item.
const MAX_QUERIES: usize = 8 * TILE_ROWS;

pub fn workspace_size(image_shape: ImageShape) -> WorkspaceSize {
    let padded =
        [image_shape.pixels(), image_shape.channels].map(|side| side.next_multiple_of(LANES));
    WorkspaceSize {
        staging_floats: saturating_product([2, padded[0], padded[1]]),
        ..WorkspaceSize::default()
    }
}

pub fn attend<I: Isa>(
    step: &Step<I>,
    operands: [Value; 3],
    scale: f32,
    staging: &mut HostBuffer,
    out: &mut [f32],
) {
    let (isa, image_shape) = (step.isa, step.program.image_shape(operands[0]));
    let (pixels, channels) = (image_shape.pixels(), image_shape.channels);
    // Take fewer queries where the accumulators of a very wide head would not fit in a thread's
    // scratch.
    let query_count = MAX_QUERIES.min(ImageShape::MAX_SIDE / channels);
    for (image, out) in out.chunks_mut(image_shape.elements()).enumerate() {
        let [queries, keys, values] =
            operands.map(|value| row_of(step.read(value), image_shape.elements(), image));
        let lengths = [pixels.div_ceil(LANES) * channels, channels.div_ceil(LANES) * pixels];
        let [key_panels, value_panels] = staging.split::<Lanes, 2>(lengths);
        step.for_rows_with_cost(key_panels, channels, LANES * channels, |panel, columns| {
            columns.fill([0.0; LANES]);
            for (lane, key) in keys.chunks(channels).skip(panel * LANES).take(LANES).enumerate() {
                columns.iter_mut().zip(key).for_each(|(column, &x)| column[lane] = x * scale);
            }
        });
        step.for_rows_with_cost(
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
        let (kv, out) = (
            PackedKv { isa, image_shape, keys: key_panels, values: value_panels },
            Disjoint::new(out),
        );
        step.for_each(
            pixels.div_ceil(query_count),
            image_shape.elements(),
            #[inline(always)]
            |item, scratch| {
                let range =
                    item * query_count * channels..pixels.min((item + 1) * query_count) * channels;
                // SAFETY: each item has pixels of its own.
                kv.attend(&queries[range.clone()], scratch, unsafe { out.part(range) });
            },
        );
    }
}

/// Keys with a pixel in each lane, and values with a channel in each.
struct PackedKv<'a, I> {
    isa: I,
    image_shape: ImageShape,
    keys: &'a [Lanes],
    values: &'a [Lanes],
}

impl<I: Isa> PackedKv<'_, I> {
    #[inline(always)]
    fn attend(&self, queries: &[f32], scratch: &mut HostBuffer, out: &mut [f32]) {
        let (isa, pixels, channels) =
            (self.isa, self.image_shape.pixels(), self.image_shape.channels);
        let query_count = queries.len() / channels;
        let lengths =
            [1, KV_BLOCK / LANES, channels.div_ceil(LANES)].map(|each| each * query_count);
        let [scores, probabilities, accumulators] = scratch.split(lengths);
        // Each query's running maximum, and its running sum of exponentials.
        let mut totals = [[f32::MIN, 0.0]; MAX_QUERIES];
        accumulators.fill([0.0; LANES]);
        for first in (0..pixels).step_by(KV_BLOCK) {
            let count = KV_BLOCK.min(pixels - first);
            for panel in 0..count.div_ceil(LANES) {
                let keys = row_of(self.keys, channels, first / LANES + panel);
                let rows = Strided { values: queries, stride: channels };
                scores.fill([0.0; LANES]);
                multiply(isa, keys, keys.as_ptr_range().end.cast(), rows, scores);
                for (probabilities, scores) in
                    probabilities.chunks_mut(KV_BLOCK / LANES).zip(&*scores)
                {
                    probabilities[panel] = *scores;
                }
            }
            for (query, probabilities) in probabilities.chunks_mut(KV_BLOCK / LANES).enumerate() {
                let [old_max, total] = totals[query];
                let [max, added] = exp_scores(isa, probabilities, 0..count, old_max);
                let rescale = (old_max - max).exp();
                totals[query] = [max, total * rescale + added];
                if max > old_max {
                    for accumulator in accumulators[query..].iter_mut().step_by(query_count) {
                        *accumulator = (isa.load(accumulator) * isa.splat(rescale)).to_array();
                    }
                }
            }
            let rows = Strided { values: probabilities.as_flattened(), stride: KV_BLOCK };
            for (panel, accumulators) in accumulators.chunks_mut(query_count).enumerate() {
                let values = &self.values[panel * pixels + first..][..count];
                multiply(
                    isa,
                    values,
                    values.as_ptr().wrapping_add(pixels).cast(),
                    rows,
                    accumulators,
                );
            }
        }
        for (query, out) in out.chunks_mut(channels).enumerate() {
            let factor = isa.splat(totals[query][1].recip());
            for (panel, accumulators) in accumulators.chunks(query_count).enumerate() {
                store(isa.load(&accumulators[query]) * factor, out, panel * LANES);
            }
        }
    }
}
