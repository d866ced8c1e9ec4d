//! The first half of attention: applies the head norms and RoPE, and writes the KV cache.
//!
//! A page holds its KV heads in turn, each laid out as panels for the f32 kernel. Keys have a
//! position in each lane and a column for each element; values have an element in each lane and a
//! column for each position. In an f16 or int8 cache, each head's panels are followed by an f32 scale
//! for each position, which its key or value was divided by.

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use quantmill_graph::{
    Attention, AttentionLayer, Heads, KvCache, PAGE_TOKENS, QueryGrowth, Result, Rope, Sequence,
};

use crate::isa::{Floats, Isa, LANES, Lanes};
use crate::kernels::floats::FloatElement;
use crate::kernels::vector::{NormParams, Normed, ROUNDER, inverse_rms, load, vector_starts};
use crate::memory::Disjoint;
use crate::step::{Step, row_of};

/// A type that the KV cache is stored in.
pub trait KvElement: FloatElement {
    /// Elements that hold a head's scale, if it has one.
    const SCALE_LEN: usize;

    /// Whether queries and keys get a Hadamard transform.
    const SPREADS_OUTLIERS: bool = false;

    /// What a head with this largest magnitude is divided by.
    fn scale_to_fit(largest: f32) -> f32;

    fn narrow<I: Isa>(isa: I, vector: I::Floats) -> [Self; LANES];
}

impl KvElement for f32 {
    const SCALE_LEN: usize = 0;

    #[inline(always)]
    fn scale_to_fit(_: f32) -> f32 {
        1.0
    }

    #[inline(always)]
    fn narrow<I: Isa>(_: I, vector: I::Floats) -> [Self; LANES] {
        vector.to_array()
    }
}

impl KvElement for f16 {
    const SCALE_LEN: usize = 2;

    /// The power of two nearest to 1 that will do.
    #[inline(always)]
    fn scale_to_fit(largest: f32) -> f32 {
        let exponent = match largest.to_bits() >> 23 {
            0 => 0,
            biased => biased as i32 - 127,
        };
        let [min_exponent, max_exponent] = KvCache::EXPONENTS;
        let shift = exponent - exponent.clamp(min_exponent, max_exponent);
        power_of_two(shift.max(-KvCache::MAX_SCALE_EXPONENT))
    }

    #[inline(always)]
    fn narrow<I: Isa>(_: I, vector: I::Floats) -> [Self; LANES] {
        vector.to_f16()
    }
}

impl KvElement for i8 {
    const SCALE_LEN: usize = 4;
    const SPREADS_OUTLIERS: bool = true;

    #[inline(always)]
    fn scale_to_fit(largest: f32) -> f32 {
        match largest.is_finite() {
            true => (largest / 127.0).max(power_of_two(-KvCache::MAX_SCALE_EXPONENT)),
            false => f32::NAN,
        }
    }

    #[inline(always)]
    fn narrow<I: Isa>(isa: I, vector: I::Floats) -> [Self; LANES] {
        (vector + isa.splat(ROUNDER) - isa.splat(ROUNDER)).to_i8()
    }
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

/// The vector at which one head's part of a page starts, in keys and in values.
#[inline(always)]
pub fn head_start<E: KvElement>(heads: Heads, page: u32, head: usize) -> usize {
    (page as usize * heads.key_value + head) * (PAGE_TOKENS * (heads.dim + E::SCALE_LEN) / LANES)
}

/// The scales of one head of one page, given a slice from its [`head_start`] on. An f32 cache has
/// none.
#[inline(always)]
pub fn scales<E: KvElement>(heads: Heads, part: &[[E; LANES]]) -> &[Lanes] {
    cast_slice(&part[PAGE_TOKENS * heads.dim / LANES..][..PAGE_TOKENS * E::SCALE_LEN / LANES])
}

/// The largest magnitude in a head. Magnitudes sort as their bits do, with NaN last.
#[inline(always)]
fn largest_magnitude(head: &[f32]) -> f32 {
    f32::from_bits(head.iter().fold(0, |largest, element| largest.max(element.abs().to_bits())))
}

/// The Walsh-Hadamard transform of each run of `width` elements, without its factor `1 / √width`.
#[inline(always)]
fn hadamard(head: &mut [f32], width: usize) {
    #[inline(always)]
    fn butterflies(elements: &mut [f32], distance: usize) {
        for pairs in elements.chunks_exact_mut(2 * distance) {
            let (firsts, seconds) = pairs.split_at_mut(distance);
            for (x, y) in firsts.iter_mut().zip(seconds) {
                (*x, *y) = (*x + *y, *x - *y);
            }
        }
    }
    // These loops have constant lengths, and so compile to shuffles.
    for vector in head.as_chunks_mut::<LANES>().0 {
        butterflies(vector, 1);
        butterflies(vector, 2);
        butterflies(vector, 4);
        butterflies(vector, 8);
    }
    for stage in LANES.ilog2()..width.ilog2() {
        butterflies(head, 1 << stage);
    }
}

/// The sequence that a row belongs to, and its position there.
fn locate(sequences: &[Sequence], row: usize) -> (&Sequence, usize) {
    let sequence = &sequences[sequences.partition_point(|each| each.rows.end <= row)];
    (sequence, sequence.position_of(row))
}

/// Writes the RoPE table: for each row, its cosines and then its sines.
pub fn rope_table<I: Isa>(
    step: &Step<I>,
    sequences: &[Sequence],
    frequencies: &[f32],
    axes: Option<&[f32]>,
    out: &mut [f32],
) {
    let width = 2 * frequencies.len();
    step.for_rows_with_cost(out, width, 16 * width, |row, out| {
        let (cosines, sines) = out.split_at_mut(frequencies.len());
        let position = locate(sequences, row).1 as f32;
        let by_axis = axes.map(|axes| (axes, step.batch.coordinates_of(row)));
        for (pair, (sine, cosine)) in sines.iter_mut().zip(cosines).enumerate() {
            let position =
                by_axis.map_or(position, |(axes, own)| own[Rope::axis(axes[pair])] as f32);
            (*sine, *cosine) = (position * frequencies[pair]).sin_cos();
        }
    });
}

/// Writes keys and values, if the op has any, to the KV cache. Also writes the queries, multiplied by
/// the softmax scale, as `[KV head][row][query head in the group]`.
pub fn write<'a, I: Isa, E: KvElement>(
    step: &Step<'a, I>,
    op: &'a Attention,
    sequences: &[Sequence],
    rope_table: &[f32],
    [cached_keys, cached_values]: [&mut [E]; 2],
    ordered_queries: &mut [f32],
) -> Result<()> {
    let (isa, layer, rows) = (step.isa, &op.layer, step.program[op.queries].rows.count(step.batch));
    let (heads, dim, group) = (layer.heads, layer.heads.dim, layer.heads.group());
    let query_norm = step.norm(layer.query_norm.as_ref())?;
    let key_norm = step.norm(layer.key_norm.as_ref())?;
    let latent_norm = step.norm(layer.latent.as_ref().map(|latent| &latent.norm))?;
    let (queries, value_heads) = (step.read(op.queries), layer.value_heads());
    let keys_values = op.keys_values.map(|both| both.map(|value| step.read::<f32>(value)));
    let (cached_keys, cached_values) = (Disjoint::new(cached_keys), Disjoint::new(cached_values));
    let ordered_queries = Disjoint::new(ordered_queries);
    let hadamard_width = E::SPREADS_OUTLIERS.then(|| KvCache::hadamard_width(heads));
    // The queries take the factors of both transforms.
    let query_factor = layer.scale / hadamard_width.unwrap_or(1) as f32;
    step.for_each(
        heads.key_value * rows,
        (group + 2) * dim + 2 * value_heads.dim,
        #[inline(always)]
        |item, scratch| {
            let (head, row) = (item / rows, item % rows);
            let source = row * heads.key_value + head;
            let rotation = row_of(rope_table, 2 * layer.rope.pairs(), row);
            let [key, spare, normed] = scratch.split([dim, dim, value_heads.dim]);
            let growth = |growth: QueryGrowth| growth.factor(locate(sequences, row).1);
            let query_factor = query_factor * layer.query_growth.map_or(1.0, growth);
            for member in 0..group {
                let (query, at) = (source * group + member, (item * group + member) * dim);
                // SAFETY: each item has `group` queries of its own.
                let out = unsafe { ordered_queries.part(at..at + dim) };
                norm_and_rotate(
                    isa,
                    layer,
                    &row_of(queries, layer.query_stride(), query)[..dim],
                    query_norm,
                    rotation,
                    spare,
                    out,
                );
                out.iter_mut().for_each(|element| *element *= query_factor);
                if let Some(width) = hadamard_width {
                    hadamard(out, width);
                }
            }
            let Some([keys, values]) = keys_values else { return };
            norm_and_rotate(isa, layer, row_of(keys, dim, source), key_norm, rotation, spare, key);
            if let Some(width) = hadamard_width {
                hadamard(key, width);
            }

            let (sequence, position) = locate(sequences, row);
            let page = step.batch.table(sequence, op.group)[position / PAGE_TOKENS];
            let (start, slot) = (head_start::<E>(heads, page, head), position % PAGE_TOKENS);
            let value_start = head_start::<E>(value_heads, page, head);
            let mut value = row_of(values, value_heads.dim, source);
            if let Some(epsilon) = layer.value_norm {
                let factor = inverse_rms(isa, value, epsilon);
                normed.iter_mut().zip(value).for_each(|(out, element)| *out = element * factor);
                value = normed;
            } else if latent_norm.is_some() {
                Normed::new(isa, value, latent_norm).write_to(isa, normed);
                value = normed;
            }
            let mut factors = [1.0; 2];
            if E::SCALE_LEN > 0 {
                let scales =
                    [largest_magnitude(key), largest_magnitude(value)].map(E::scale_to_fit);
                let places =
                    [(&cached_keys, start, dim), (&cached_values, value_start, value.len())];
                for ((cached, start, dim), scale) in places.into_iter().zip(scales) {
                    let at = start * LANES + PAGE_TOKENS * dim + slot * E::SCALE_LEN;
                    // SAFETY: a step writes each slot of a page for one row only.
                    cast_slice_mut(unsafe { cached.part(at..at + E::SCALE_LEN) })[0] = scale;
                }
                factors = scales.map(f32::recip);
            }
            let (key_factor, value_factor) = (isa.splat(factors[0]), isa.splat(factors[1]));
            for at in vector_starts(dim) {
                let first = (start + slot / LANES * dim + at) * LANES + slot % LANES;
                let elements = E::narrow(isa, load(isa, key, at) * key_factor);
                for (lane, element) in elements.into_iter().enumerate() {
                    let place = first + lane * LANES;
                    // SAFETY: a step writes each slot of a page for one row only.
                    (unsafe { cached_keys.part(place..place + 1) })[0] = element;
                }
            }
            for at in vector_starts(value.len()) {
                let first = (value_start + at / LANES * PAGE_TOKENS + slot) * LANES;
                let value = E::narrow(isa, load(isa, value, at) * value_factor);
                // SAFETY: as for the key.
                unsafe { cached_values.part(first..first + LANES) }.copy_from_slice(&value);
            }
        },
    );
    Ok(())
}

/// Applies the norm and RoPE to one head, in the order that the layer asks for.
#[inline(always)]
fn norm_and_rotate<I: Isa>(
    isa: I,
    layer: &AttentionLayer,
    head: &[f32],
    norm: Option<NormParams>,
    rotation: &[f32],
    spare: &mut [f32],
    out: &mut [f32],
) {
    if layer.norm_after_rope {
        spare.copy_from_slice(head);
        rotate(spare, rotation, layer.rope.magnitude);
        Normed::new(isa, spare, norm).write_to(isa, out);
    } else {
        Normed::new(isa, head, norm).write_to(isa, out);
        rotate(out, rotation, layer.rope.magnitude);
    }
}

#[inline(always)]
fn rotate(head: &mut [f32], rotation: &[f32], factor: f32) {
    let (cosines, sines) = rotation.split_at(rotation.len() / 2);
    let (firsts, seconds) = head.split_at_mut(cosines.len());
    for ((x, y), (cos, sin)) in firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines)) {
        (*x, *y) = (factor * (*x * cos - *y * sin), factor * (*y * cos + *x * sin));
    }
}
