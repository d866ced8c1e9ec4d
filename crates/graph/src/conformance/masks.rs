//! Attention whose rows see as far as the batch says, with RoPE by coordinates.

use super::harness::Harness;
use super::{CaseList, Rounding};
use crate::{AXES, AttentionLayer, Batch, CacheType, Heads, KvCache, Limits, Mask, Result, Rope};

/// The last position that a row sees, given its own and the end of its sequence in this step.
type Sight = fn(usize, usize) -> usize;

const BOTH_WAYS: Sight = |_, end| end - 1;

/// Padding after 21 real tokens, which sees only those.
const PADDED: Sight = |position, _| position.min(20);

/// Two images in a prompt, whose rows see each other. The second lies across two query tiles.
const IMAGES: Sight = |position, _| match position {
    3..7 => 6,
    100..215 => 214,
    _ => position,
};

/// For each step, how many tokens each sequence adds.
type Schedule = &'static [&'static [usize]];

const SHORT_TEXTS: Schedule = &[&[1, 2, 5, 8, 9, 16, 31, 32, 33, 3, 64, 65]];
const AROUND_TILES: Schedule = &[&[127, 128, 129]];
const PROMPTS: Schedule = &[&[2, 40, 8], &[5, 1, 1], &[230, 1, 3], &[1, 190, 0], &[1, 1, 1]];

#[derive(Clone, Copy)]
struct MaskCase {
    heads: Heads,
    cache_type: CacheType,
    sight: Sight,
    schedule: Schedule,
    window: Option<usize>,
    /// The pairs of a head that rotate.
    pairs: usize,
    /// Whether they rotate by coordinates, and queries and keys have norms.
    has_axes: bool,
    /// The standard deviations of queries, keys and values.
    std_devs: [f32; 3],
}

pub fn cases(table: &mut CaseList) {
    let plain = |query, key_value, dim, sight, schedule| MaskCase {
        heads: Heads { query, key_value, dim },
        cache_type: CacheType::F16,
        sight,
        schedule,
        window: None,
        pairs: dim / 2,
        has_axes: false,
        std_devs: [1.2; 3],
    };
    let with_axes = |case| MaskCase { has_axes: true, ..case };
    let diffusion = with_axes(plain(2, 2, 128, BOTH_WAYS, AROUND_TILES));
    let prompts = with_axes(plain(4, 2, 64, IMAGES, PROMPTS));
    for (name, case) in [
        ("short-texts", MaskCase { pairs: 4, ..plain(3, 3, 32, BOTH_WAYS, SHORT_TEXTS) }),
        ("tiny-text", plain(2, 2, 64, BOTH_WAYS, &[&[4]])),
        ("diffusion", diffusion),
        ("beyond-f16", MaskCase { std_devs: [1e7; 3], ..diffusion }),
        ("long", plain(1, 1, 128, BOTH_WAYS, &[&[650]])),
        ("tower", MaskCase { pairs: 36, ..with_axes(plain(2, 2, 80, BOTH_WAYS, &[&[200, 36]])) }),
        ("padded", plain(4, 1, 128, PADDED, &[&[160, 22]])),
        ("images", prompts),
        ("images-in-a-window", MaskCase { window: Some(40), ..plain(2, 1, 256, IMAGES, PROMPTS) }),
        (
            "coordinates",
            MaskCase { pairs: 32, ..with_axes(plain(4, 1, 256, |own, _| own, PROMPTS)) },
        ),
    ] {
        let body = move |harness: &mut Harness| run(harness, case);
        table.both(&format!("attention/by-row/{name}"), Rounding::Half, body);
    }
    let case = MaskCase { cache_type: CacheType::Q8_0, ..prompts };
    table.fast("attention/q8_0-cache/by-row", Rounding::Int8Cache, move |it| run(it, case));
}

/// Runs a layer with the mask, and then a causal one that must ignore it. If sequences are whole in
/// one step, as an encoder's are, the second layer overwrites the KV cache of the first.
fn run(harness: &mut Harness, case: MaskCase) -> Result<()> {
    let MaskCase { heads, schedule, .. } = case;
    let sequences = schedule[0].len();
    let (context, pages_each, pages) = harness.page_tables(schedule);

    let first = layer(harness, case, pages.len())?;
    let mut second = AttentionLayer { mask: Mask::Causal, ..layer(harness, case, pages.len())? };
    second.rope = Rope { axes: None, ..first.rope.clone() };
    if schedule.len() == 1 {
        second.cache = first.cache.clone();
    }
    let widths = [heads.query, heads.key_value, heads.key_value].map(|count| count * heads.dim);
    let mut builder = harness.builder();
    let [queries, keys, values] = widths.map(|width| builder.input(width));
    let operands = [queries?, keys?, values?];
    for layer in [&first, &second] {
        let output = builder.attention(operands, layer)?;
        builder.output(output)?;
    }
    let tokens = schedule.iter().map(|step| step.iter().sum()).max().unwrap_or(0);
    let mut compiled =
        harness.compile(builder, Limits { sequences, context, ..Limits::rows(tokens) })?;

    let mut positions = vec![0; sequences];
    for step in schedule {
        let mut batch = Batch::default();
        let parts = step.iter().zip(&mut positions).zip(pages.chunks(pages_each));
        for ((&count, position), table) in parts.filter(|((count, _), _)| **count > 0) {
            let (own, groups) =
                (*position..*position + count, 1 + usize::from(case.window.is_some()));
            batch.push(vec![0; count], own.start, vec![table; groups]);
            batch.set_last_visible(own.clone().map(|position| (case.sight)(position, own.end)));
            batch.set_coordinates(own.clone().map(|_| [(); AXES].map(|()| harness.rng.u32(..600))));
            *position = own.end;
        }
        let [queries, keys, values] = [0, 1, 2].map(|operand| {
            harness.floats(batch.tokens.len() * widths[operand], case.std_devs[operand])
        });
        harness.step(&mut compiled, &batch, &[&queries, &keys, &values])?;
    }
    Ok(())
}

fn layer(harness: &mut Harness, case: MaskCase, pages: usize) -> Result<AttentionLayer> {
    let MaskCase { heads, window, pairs, has_axes, .. } = case;
    let element = KvCache::element_for(case.cache_type, harness.precision);
    let spec = KvCache::spec(heads, pages, element);
    let frequency = |pair: usize| 256_f32.powf(-(pair as f32) / pairs as f32);
    let frequencies = harness.device.upload(&Vec::from_iter((0..pairs).map(frequency)))?;
    let axes = Vec::from_iter((0..pairs).map(|_| harness.rng.usize(..AXES) as f32));
    let axes = has_axes.then(|| harness.device.upload(&axes)).transpose()?;
    let cache = KvCache { keys: harness.poisoned(spec)?, values: harness.poisoned(spec)? };
    Ok(AttentionLayer {
        query_norm: has_axes.then(|| harness.norm(heads.dim)).transpose()?,
        key_norm: has_axes.then(|| harness.norm(heads.dim)).transpose()?,
        window,
        mask: Mask::ByRow,
        ..AttentionLayer::new(heads, Rope { frequencies, magnitude: 1.0, axes }, cache)
    })
}
