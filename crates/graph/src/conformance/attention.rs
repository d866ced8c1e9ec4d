//! Attention over shuffled pages of a cache that starts as NaN.

use super::harness::Harness;
use super::{CaseList, Rounding};
use crate::{AttentionLayer, Batch, Heads, KvCache, Limits, NO_PAGE, PAGE_TOKENS, Result, Rope};

/// For each step, how many tokens each sequence adds.
type Schedule = &'static [&'static [usize]];

const CHUNKS_THEN_DECODE: Schedule = &[&[1], &[1], &[29], &[1], &[1], &[1], &[130], &[1], &[3]];
const RAGGED: Schedule = &[&[70, 1, 33], &[1, 1, 1], &[1, 64, 0], &[0, 1, 2], &[1, 1, 1]];
const AROUND_WINDOW: Schedule = &[&[38, 2], &[1, 1], &[1, 0], &[1, 200], &[90, 1], &[1, 1]];
const LONG: Schedule = &[&[1100, 255], &[1, 1], &[1, 1], &[1, 0], &[70, 1]];

#[derive(Clone, Copy)]
struct AttentionCase {
    heads: Heads,
    head_norms: bool,
    norm_after_rope: bool,
    /// The pairs of a head that rotate.
    pairs: usize,
    softcap: Option<f32>,
    window: Option<usize>,
    schedule: Schedule,
    magnitudes: Magnitudes,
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
        head_norms: false,
        norm_after_rope: false,
        pairs: dim / 2,
        softcap: None,
        window: None,
        schedule,
        magnitudes: Magnitudes::ORDINARY,
    };
    let normed = AttentionCase { head_norms: true, ..plain(8, 1, 128, RAGGED) };
    let cases = [
        ("grouped", plain(8, 2, 128, CHUNKS_THEN_DECODE)),
        ("odd-group", plain(9, 3, 64, RAGGED)),
        ("ungrouped", plain(3, 3, 80, RAGGED)),
        ("one-key-head", plain(20, 1, 16, RAGGED)),
        ("widest", plain(2, 1, 256, CHUNKS_THEN_DECODE)),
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

    // When queries are large, keys are small, and the reverse, so that scores stay moderate.
    for (name, magnitudes) in [
        ("large-queries", Magnitudes::varied([3e6, 3e-7, 1e-7])),
        ("large-keys", Magnitudes::varied([1e-5, 1e5, 1.0])),
        ("large-values", Magnitudes::varied([1.0, 1.0, 3e5])),
        ("extremes", Magnitudes::varied([1e-12, 1e12, 1e20])),
    ] {
        for (shape, case) in [
            ("grouped", plain(8, 2, 128, CHUNKS_THEN_DECODE)),
            ("head-norms", normed),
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
        let body = move |harness: &mut Harness| {
            run(harness, AttentionCase { magnitudes, ..plain(1, 1, 128, LONG) })
        };
        table.fast(&format!("attention/beyond-f16/{name}"), Rounding::Half, body);
    }
}

fn run(harness: &mut Harness, case: AttentionCase) -> Result<()> {
    let AttentionCase { heads, schedule, .. } = case;
    let sequences = schedule[0].len();
    let length = |sequence: usize| schedule.iter().map(|step| step[sequence]).sum::<usize>();
    let context = (0..sequences).map(length).max().unwrap_or(0);
    let pages_each = context.div_ceil(PAGE_TOKENS);
    let mut pages: Vec<u32> = (0..(sequences * pages_each) as u32).collect();
    harness.rng.shuffle(&mut pages);

    let layer = layer(harness, case, pages.len())?;
    let widths = [heads.query, heads.key_value, heads.key_value].map(|count| count * heads.dim);
    let mut builder = harness.builder();
    let [queries, keys, values] = widths.map(|width| builder.input(width));
    let output = builder.attention([queries?, keys?, values?], &layer)?;
    builder.output(output)?;
    let tokens = schedule.iter().map(|step| step.iter().sum()).max().unwrap_or(0);
    let mut compiled =
        harness.compile(builder, Limits { tokens, sequences, context, ..Limits::rows(0) })?;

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
        let [queries, keys, values] = std::array::from_fn(|operand| {
            let Magnitudes { std_devs, factors } = case.magnitudes;
            let len = batch.tokens.len() * widths[operand];
            // A norm's epsilon would swamp a small input.
            let min_std_dev = if case.head_norms && operand < 2 { 1.0 } else { 0.0 };
            let mut floats = harness.floats(len, 1.2 * std_devs[operand].max(min_std_dev));
            for head in floats.chunks_mut(heads.dim) {
                let factor = factors[operand][harness.rng.usize(..factors[operand].len())];
                head.iter_mut().for_each(|element| *element *= factor);
            }
            floats
        });
        harness.step(&mut compiled, &batch, &[&queries, &keys, &values])?;
    }
    Ok(())
}

fn layer(harness: &mut Harness, case: AttentionCase, pages: usize) -> Result<AttentionLayer> {
    let AttentionCase { heads, head_norms, norm_after_rope, pairs, softcap, window, .. } = case;
    let spec = KvCache::spec(heads, pages, harness.precision);
    let [keys, values] = [(); 2].map(|()| {
        let tensor = harness.device.alloc(spec)?;
        harness.device.write(&tensor, 0, &vec![0xff; spec.bytes()]).map(|()| tensor)
    });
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
        rope: Rope { frequencies: harness.device.upload(&frequencies)?, magnitude: 1.1 },
        cache: KvCache { keys: keys?, values: values? },
        window,
        scale: (heads.dim as f32).sqrt().recip(),
    })
}
