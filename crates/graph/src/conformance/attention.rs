//! Attention over shuffled pages of a cache that starts as NaN.

use quantmill_quant::{Format, Shape};

use super::harness::Harness;
use super::{CaseList, Rounding};
use crate::{
    AttentionLayer, Batch, Builder, CacheType, Heads, KvCache, Limits, Mask, NO_PAGE, OutputRow,
    PAGE_TOKENS, QueryGrowth, Result, Rope,
};

/// For each step, how many tokens each sequence adds.
pub type Schedule = &'static [&'static [usize]];

pub const CHUNKS_THEN_DECODE: Schedule = &[&[1], &[1], &[29], &[1], &[1], &[1], &[130], &[1], &[3]];
pub const RAGGED: Schedule = &[&[70, 1, 33], &[1, 1, 1], &[1, 64, 0], &[0, 1, 2], &[1, 1, 1]];
const AROUND_WINDOW: Schedule = &[&[38, 2], &[1, 1], &[1, 0], &[1, 200], &[90, 1], &[1, 1]];
const LONG: Schedule = &[&[1100, 255], &[1, 1], &[1, 1], &[1, 0], &[70, 1]];

/// Decodes that bring drafts: every row count, from position 0, up to and across the edges of
/// pages, and beside single rows and prefills.
pub const DRAFTS: Schedule = &[
    &[28, 3, 60],
    &[4, 2, 3],
    &[2, 1, 8],
    &[3, 8, 1],
    &[5, 20, 6],
    &[7, 0, 0],
    &[0, 4, 0],
    &[0, 0, 2],
];
pub const LONG_DRAFTS: Schedule =
    &[&[1021, 250], &[4, 8], &[2, 1], &[8, 0], &[3, 30], &[1, 5], &[4, 0]];

/// Too many decodes for a matvec: beside a long prefill, alone, beside a short one, and with drafts.
const MANY: Schedule = &[&beside_decodes(100), &[1; 34], &beside_decodes(12), &beside_decodes(3)];

const fn beside_decodes(rows: usize) -> [usize; 34] {
    let mut step = [1; 34];
    step[5] = rows;
    step
}

#[derive(Clone, Copy)]
struct AttentionCase {
    heads: Heads,
    cache_type: CacheType,
    head_norms: bool,
    norm_after_rope: bool,
    /// The pairs of a head that rotate.
    pairs: usize,
    softcap: Option<f32>,
    window: Option<usize>,
    sinks: bool,
    output_gate: bool,
    query_growth: Option<QueryGrowth>,
    /// Whether the values are the keys as they come in, under a norm of their own.
    normed_keys_as_values: bool,
    /// Whether two more layers share the cache: one for all rows, and one for the output rows.
    shared: bool,
    /// Whether projections come before and after it, as in a model.
    projected: bool,
    schedule: Schedule,
    magnitudes: Magnitudes,
    /// How many times larger than the others one channel of the keys is. Queries have 0 there.
    key_outlier: Option<f32>,
}

/// How large queries, keys and values are.
#[derive(Clone, Copy)]
struct Magnitudes {
    /// The standard deviation of each input. A head norm's weight has the same magnitude as its
    /// input.
    std_devs: [f32; 3],
    /// Each head of each row is multiplied by one of these, at random.
    factors: [&'static [f32]; 3],
}

impl Magnitudes {
    const ORDINARY: Self = Self { std_devs: [1.0; 3], factors: [&[1.0]; 3] };

    /// Neighbouring heads also differ in magnitude, so applying a scale to the wrong head fails.
    const fn varied(std_devs: [f32; 3]) -> Self {
        Self { std_devs, factors: [&[1.0, 0.5, 0.125], &[2.0, 1.0, 0.125], &[1.0, 0.25, 0.01]] }
    }
}

/// One head in 200 is far larger than the rest, as those of attention sinks are.
const RARE_OUTLIERS: &[f32] = &{
    let mut factors = [1.0; 200];
    factors[0] = 3e5;
    factors
};

pub fn cases(table: &mut CaseList) {
    let plain = |query, key_value, dim, schedule| AttentionCase {
        heads: Heads { query, key_value, dim },
        cache_type: CacheType::F16,
        head_norms: false,
        norm_after_rope: false,
        pairs: dim / 2,
        softcap: None,
        window: None,
        sinks: false,
        output_gate: false,
        query_growth: None,
        normed_keys_as_values: false,
        shared: false,
        projected: false,
        schedule,
        magnitudes: Magnitudes::ORDINARY,
        key_outlier: None,
    };
    let normed = AttentionCase { head_norms: true, ..plain(8, 1, 128, RAGGED) };
    let with_sinks = |case| AttentionCase { sinks: true, ..case };
    let gated = |case| AttentionCase { output_gate: true, head_norms: true, pairs: 32, ..case };
    let tied = |case| AttentionCase { normed_keys_as_values: true, head_norms: true, ..case };
    let shared = |case| AttentionCase { shared: true, head_norms: true, ..case };
    let windowed = |case| AttentionCase { window: Some(40), schedule: AROUND_WINDOW, ..case };
    let query_growth = Some(QueryGrowth { rate: 0.4, period: 24 });
    let cases = [
        ("query-growth", AttentionCase { query_growth, ..plain(4, 1, 128, RAGGED) }),
        ("96", plain(2, 2, 96, CHUNKS_THEN_DECODE)),
        ("sinks/ragged", with_sinks(plain(16, 2, 64, RAGGED))),
        ("sinks/window", with_sinks(windowed(plain(4, 2, 32, RAGGED)))),
        ("sinks/long", with_sinks(plain(2, 1, 64, LONG))),
        ("output-gate/ragged", gated(plain(6, 1, 256, RAGGED))),
        ("output-gate/long", gated(plain(2, 1, 64, LONG))),
        ("value-norm/256", tied(windowed(plain(4, 2, 256, RAGGED)))),
        ("value-norm/512", tied(plain(8, 1, 512, RAGGED))),
        ("512/chunks", plain(4, 2, 512, CHUNKS_THEN_DECODE)),
        ("512/large-group", plain(16, 1, 512, &[&[40], &[1], &[1]])),
        ("512/long", plain(1, 1, 512, &[&[600], &[1], &[1]])),
        ("shared/ragged", shared(plain(4, 1, 512, RAGGED))),
        ("shared/window", shared(windowed(plain(4, 2, 256, RAGGED)))),
        ("shared/long", shared(plain(2, 1, 32, LONG))),
        ("grouped", plain(8, 2, 128, CHUNKS_THEN_DECODE)),
        ("odd-group", plain(9, 3, 64, RAGGED)),
        ("ungrouped", plain(3, 3, 80, RAGGED)),
        ("one-key-head", plain(20, 1, 16, RAGGED)),
        ("256", plain(2, 1, 256, CHUNKS_THEN_DECODE)),
        ("head-norms", normed),
        ("part-rotated", AttentionCase { pairs: 20, ..normed }),
        ("norms-last", AttentionCase { norm_after_rope: true, pairs: 32, ..normed }),
        ("capped", AttentionCase { softcap: Some(1.5), ..plain(2, 1, 64, CHUNKS_THEN_DECODE) }),
        ("window", AttentionCase { window: Some(40), ..plain(4, 2, 32, AROUND_WINDOW) }),
        ("window-of-one", AttentionCase { window: Some(1), ..plain(4, 2, 32, RAGGED) }),
        ("wide-window", AttentionCase { window: Some(40), ..plain(2, 1, 128, AROUND_WINDOW) }),
        ("wide-long", plain(1, 1, 128, LONG)),
        ("wide-long-window", AttentionCase { window: Some(300), ..plain(2, 1, 64, LONG) }),
        ("long", plain(4, 2, 32, LONG)),
        ("long-window", AttentionCase { window: Some(700), ..plain(4, 2, 32, LONG) }),
    ];
    for (name, case) in cases {
        table.both(&format!("attention/{name}"), Rounding::Half, move |harness| run(harness, case));
    }

    let within = |window, case| AttentionCase { window: Some(window), ..case };
    let extremes = Magnitudes::varied([1e-12, 1e12, 1e20]);
    for (name, case) in [
        ("grouped", plain(8, 2, 128, DRAFTS)),
        ("odd-group", plain(9, 3, 64, DRAFTS)),
        ("query-growth", AttentionCase { query_growth, ..plain(4, 2, 64, DRAFTS) }),
        ("group-of-7", plain(7, 1, 96, DRAFTS)),
        ("ungrouped", plain(3, 3, 80, DRAFTS)),
        ("one-key-head", plain(20, 1, 16, DRAFTS)),
        ("output-gate", gated(plain(6, 1, 256, DRAFTS))),
        ("512", tied(plain(8, 1, 512, DRAFTS))),
        ("sinks", with_sinks(within(40, plain(16, 2, 64, DRAFTS)))),
        ("capped", AttentionCase { softcap: Some(1.5), ..plain(2, 1, 64, DRAFTS) }),
        ("short-window", within(3, plain(4, 2, 32, DRAFTS))),
        ("shared", shared(within(40, plain(4, 2, 256, DRAFTS)))),
        ("long", plain(4, 1, 32, LONG_DRAFTS)),
        ("wide-long", with_sinks(plain(1, 1, 128, LONG_DRAFTS))),
        ("long-window", within(700, plain(2, 1, 32, LONG_DRAFTS))),
        ("beyond-f16", AttentionCase { magnitudes: extremes, ..plain(8, 2, 128, DRAFTS) }),
    ] {
        let body = move |harness: &mut Harness| run(harness, case);
        table.fast(&format!("attention/drafts/{name}"), Rounding::Half, body);
        // These schedules also have single rows and prefills, so they reach every kernel.
        let case = AttentionCase { cache_type: CacheType::Q8_0, ..case };
        let body = move |harness: &mut Harness| run(harness, case);
        table.fast(&format!("attention/q8_0-cache/{name}"), Rounding::Int8Cache, body);
    }
    let body = move |harness: &mut Harness| run(harness, within(40, plain(4, 2, 32, DRAFTS)));
    table.both("attention/drafts/window", Rounding::Half, body);
    // Only a device that spreads the outlier over the head is within the tolerance.
    let case = AttentionCase { pairs: 32, key_outlier: Some(25.0), ..plain(4, 1, 128, DRAFTS) };
    let body = move |harness: &mut Harness| {
        run(harness, AttentionCase { cache_type: CacheType::Q8_0, ..case })
    };
    table.fast("attention/q8_0-cache/outlier-channel", Rounding::Int8Cache, body);

    let tiny = Magnitudes { std_devs: [1e-7; 3], ..Magnitudes::ORDINARY };
    // Head norms leave only the values large, so that results lie across the end of f16's range.
    let large = Magnitudes { factors: [&[1e5]; 3], ..Magnitudes::ORDINARY };
    for (name, magnitudes, head_norms) in
        [("ordinary", Magnitudes::ORDINARY, false), ("tiny", tiny, false), ("large", large, true)]
    {
        let case =
            AttentionCase { projected: true, magnitudes, head_norms, ..plain(6, 2, 128, MANY) };
        let body = move |harness: &mut Harness| run(harness, case);
        table.fast(&format!("attention/projected/{name}"), Rounding::Half, body);
    }

    // When queries are large, keys are small, and the reverse, so that scores stay moderate.
    for (name, magnitudes) in [
        ("large-queries", Magnitudes::varied([3e6, 3e-7, 1e-7])),
        ("large-keys", Magnitudes::varied([1e-5, 1e5, 1.0])),
        ("large-values", Magnitudes::varied([1.0, 1.0, 3e5])),
        ("extremes", extremes),
    ] {
        for (shape, case) in [
            ("grouped", plain(8, 2, 128, CHUNKS_THEN_DECODE)),
            ("head-norms", normed),
            ("sinks", with_sinks(plain(4, 2, 64, RAGGED))),
            ("512", plain(2, 1, 512, RAGGED)),
            ("ungrouped", plain(3, 3, 80, RAGGED)),
            ("capped", AttentionCase { softcap: Some(1.5), ..plain(2, 1, 64, CHUNKS_THEN_DECODE) }),
            ("wide-window", AttentionCase { window: Some(40), ..plain(2, 1, 128, AROUND_WINDOW) }),
        ] {
            let body =
                move |harness: &mut Harness| run(harness, AttentionCase { magnitudes, ..case });
            table.fast(&format!("attention/beyond-f16/{name}/{shape}"), Rounding::Half, body);
        }
    }
    for (name, factors) in [
        ("rare-large-values", [&[1.0], &[1.0], RARE_OUTLIERS]),
        ("zero-heads", [&[1.0, 0.0][..]; 3]),
    ] {
        let magnitudes = Magnitudes { factors, ..Magnitudes::ORDINARY };
        let case = AttentionCase { magnitudes, ..plain(1, 1, 128, LONG) };
        let body = move |harness: &mut Harness| run(harness, case);
        table.fast(&format!("attention/beyond-f16/{name}"), Rounding::Half, body);
        let case = AttentionCase { cache_type: CacheType::Q8_0, schedule: RAGGED, ..case };
        let body = move |harness: &mut Harness| run(harness, case);
        table.fast(&format!("attention/q8_0-cache/{name}"), Rounding::Int8Cache, body);
    }
}

fn run(harness: &mut Harness, case: AttentionCase) -> Result<()> {
    let AttentionCase { heads, schedule, .. } = case;
    let sequences = schedule[0].len();
    let (context, pages_each, mut pages) = harness.page_tables(schedule);

    let layer = layer(harness, case, pages.len())?;
    let key_width = heads.key_value * heads.dim;
    let widths = [heads.query * layer.query_stride(), key_width, key_width];
    let mut builder = harness.builder();
    let [queries, keys, values] = widths.map(|width| builder.input(width));
    let (queries, keys) = (queries?, keys?);
    let values = if case.normed_keys_as_values { keys } else { values? };
    let output = if case.projected {
        let mut project = |builder: &mut Builder, input, rows| {
            let shape = Shape::matrix(rows, widths[0]);
            builder.linear(input, &harness.projection(Format::F32, shape, false)?)
        };
        let [queries, keys, values] = widths.map(|width| project(&mut builder, queries, width));
        let attended = builder.attention([queries?, keys?, values?], &layer)?;
        project(&mut builder, attended, widths[0])?
    } else {
        builder.attention([queries, keys, values], &layer)?
    };
    builder.output(output)?;
    if case.shared {
        let layer = AttentionLayer { query_norm: Some(harness.norm(heads.dim)?), ..layer.clone() };
        for queries in [queries, builder.select_outputs(queries)?] {
            let output = builder.shared_attention(queries, &layer)?;
            builder.output(output)?;
        }
    }
    let tokens = schedule.iter().map(|step| step.iter().sum()).max().unwrap_or(0);
    let limits = Limits { tokens, sequences, context, outputs: tokens, ..Limits::rows(0) };
    let mut compiled = harness.compile(builder, limits)?;

    let mut positions = vec![0; sequences];
    for step in schedule {
        let mut batch = Batch::default();
        let tables = pages.chunks_mut(pages_each);
        for ((&count, position), table) in step.iter().zip(&mut positions).zip(tables) {
            table[..layer.first_visible(*position) / PAGE_TOKENS].fill(NO_PAGE);
            match (count, layer.window) {
                (0, _) => continue,
                (_, None) => batch.push(vec![0; count], *position, [&*table]),
                (_, Some(_)) => batch.push(vec![0; count], *position, [&[][..], table]),
            };
            *position += count;
        }
        if case.shared {
            // A sequence's last row, and some that only scoring would ask for.
            let rows = batch.sequences.iter().flat_map(|it| it.rows.clone().rev().step_by(29));
            batch.outputs = rows.map(|row| OutputRow { row, ..OutputRow::default() }).collect();
        }
        let [queries, keys, values] = std::array::from_fn(|operand| {
            let Magnitudes { std_devs, factors } = case.magnitudes;
            let len = batch.tokens.len() * widths[operand];
            // A norm's epsilon would swamp a small input.
            let min_std_dev = if case.head_norms && operand < 2 { 1.0 } else { 0.0 };
            let mut floats = harness.floats(len, 1.2 * std_devs[operand].max(min_std_dev));
            for head in floats.chunks_mut(heads.dim) {
                let factor = factors[operand][harness.rng.usize(..factors[operand].len())];
                head.iter_mut().for_each(|element| *element *= factor);
                if let Some(outlier) = case.key_outlier.filter(|_| operand < 2) {
                    head[heads.dim - 1] = [0.0, 1.2 * outlier][operand];
                }
            }
            floats
        });
        harness.step(&mut compiled, &batch, &[&queries, &keys, &values])?;
    }
    Ok(())
}

fn layer(harness: &mut Harness, case: AttentionCase, pages: usize) -> Result<AttentionLayer> {
    let AttentionCase { heads, head_norms, norm_after_rope, pairs, softcap, window, .. } = case;
    let spec =
        KvCache::spec(heads, pages, KvCache::element_for(case.cache_type, harness.precision));
    let [query_norm, key_norm] = [0, 1].map(|operand| {
        head_norms
            .then(|| harness.scaled_norm(heads.dim, case.magnitudes.std_devs[operand]))
            .transpose()
    });
    let frequency = |pair: usize| 1e4_f32.powf(-(pair as f32) / pairs as f32);
    let frequencies: Vec<_> = (0..pairs).map(frequency).collect();
    Ok(AttentionLayer {
        heads,
        query_norm: query_norm?,
        key_norm: key_norm?,
        norm_after_rope,
        softcap,
        value_norm: case.normed_keys_as_values.then_some(1e-6),
        sinks: case.sinks.then(|| harness.tensor(heads.query, 3.0)).transpose()?,
        output_gate: case.output_gate,
        query_growth: case.query_growth,
        latent: None,
        rope: Rope {
            frequencies: harness.device.upload(&frequencies)?,
            magnitude: 1.1,
            axes: None,
        },
        cache: KvCache { keys: harness.poisoned(spec)?, values: harness.poisoned(spec)? },
        mask: Mask::Causal,
        window,
        scale: (heads.dim as f32).sqrt().recip(),
    })
}
