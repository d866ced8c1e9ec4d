//! Latent attention over shuffled pages that start as NaN, and the ops that treat each head alone.

use quantmill_quant::{Format, Shape};

use super::attention::{CHUNKS_THEN_DECODE, DRAFTS, LONG_DRAFTS, RAGGED, Schedule};
use super::harness::Harness;
use super::slots::compile_for;
use super::{CaseList, Rounding};
use crate::{
    Activation, AttentionLayer, Batch, CacheType, Heads, KvCache, Latent, Limits, PAGE_TOKENS,
    Result, Rope,
};

/// The standard deviations of the queries, the key, the latent queries and the normed latent.
type Magnitudes = [f32; 4];

const SHORT: Schedule = &[&[35, 1], &[1, 1], &[3, 10]];

pub fn cases(table: &mut CaseList) {
    let ordinary = [1.5, 1.5, 1.0, 1.0];
    for (name, shape, schedule, magnitudes) in [
        ("20-heads", [20, 512], SHORT, ordinary),
        ("128-heads", [128, 512], &[&[9], &[1], &[2]], ordinary),
        ("chunks", [2, 512], CHUNKS_THEN_DECODE, ordinary),
        ("ragged", [16, 64], RAGGED, ordinary),
        ("drafts", [5, 256], DRAFTS, ordinary),
        ("long", [1, 64], LONG_DRAFTS, ordinary),
        ("beyond-f16/large-latents", [3, 128], RAGGED, [1e6, 1e-6, 3e-6, 3e5]),
        ("beyond-f16/large-keys", [3, 128], RAGGED, [1e-5, 1e5, 1e7, 1e-7]),
    ] {
        table.both(&format!("latent-attention/{name}"), Rounding::Half, move |harness| {
            attend(harness, shape, schedule, magnitudes)
        });
    }
    for (format, [stack, rows, columns]) in [
        (Format::Q8_0, [20, 512, 192]),
        (Format::Q5_0, [3, 72, 96]),
        (Format::Q4_K, [5, 256, 512]),
        (Format::BF16, [4, 24, 40]),
    ] {
        table.both(&format!("head-linear/{format}"), Rounding::of(format), move |harness| {
            let weight = harness.weight(format, Shape { stack, rows, columns })?;
            let mut builder = harness.builder();
            let input = builder.input(stack * columns)?;
            let output = builder.head_linear(input, &weight)?;
            builder.output(output)?;
            harness.map_rows(builder, if stack > 4 { &[1, 3, 10] } else { &[1, 8, 21, 150] }, 1.0)
        });
    }
    table.both("rows/sigmoid-gate", Rounding::None, |harness| {
        let mut builder = harness.builder();
        let (gates, input) = (builder.input(5)?, builder.input(120)?);
        for gates in [input, gates] {
            let output = builder.gate_heads(gates, input, Activation::Sigmoid)?;
            builder.output(output)?;
        }
        let mut compiled = harness.compile(builder, Limits::rows(40))?;
        [1, 3, 40].into_iter().try_for_each(|rows| {
            let [gates, input] = [5, 120].map(|width| harness.floats(rows * width, 2.0));
            harness.step(&mut compiled, &Batch::of_rows(rows), &[&gates, &input])
        })
    });
}

fn attend(
    harness: &mut Harness,
    [query, width]: [usize; 2],
    schedule: Schedule,
    magnitudes: Magnitudes,
) -> Result<()> {
    const DIM: usize = Latent::ROPE_DIM;
    let sequences = schedule[0].len();
    let length = |sequence: usize| schedule.iter().map(|step| step[sequence]).sum::<usize>();
    let pages_each = (0..sequences).map(length).max().unwrap_or(0).div_ceil(PAGE_TOKENS);
    let mut pages = Vec::from_iter(0..(sequences * pages_each) as u32);
    harness.rng.shuffle(&mut pages);
    let (mut positions, mut batches) = (vec![0; sequences], vec![]);
    for step in schedule {
        let mut batch = Batch::default();
        for ((&count, position), table) in
            step.iter().zip(&mut positions).zip(pages.chunks(pages_each))
        {
            if count > 0 {
                batch.push(vec![0; count], *position, [table]);
                *position += count;
            }
        }
        batches.push(batch);
    }

    let (heads, element) = (
        Heads { query, key_value: 1, dim: DIM },
        KvCache::element_for(CacheType::F16, harness.precision),
    );
    let [keys, values] = [DIM, width]
        .map(|dim| harness.poisoned(KvCache::spec(Heads { dim, ..heads }, pages.len(), element)));
    let frequencies = Vec::from_iter((0..DIM / 2).map(|pair| 0.75_f32.powi(pair as i32)));
    let rope =
        Rope { frequencies: harness.device.upload(&frequencies)?, magnitude: 1.1, axes: None };
    let layer = AttentionLayer {
        scale: ((width + 4 * DIM) as f32).sqrt().recip(),
        latent: Some(Latent { norm: harness.scaled_norm(width, magnitudes[3])? }),
        ..AttentionLayer::new(heads, rope, KvCache { keys: keys?, values: values? })
    };
    let widths = [query * DIM, DIM, query * width, width];
    let mut builder = harness.builder();
    let [queries, keys, latent_queries, latents] = widths.map(|width| builder.input(width));
    let output = builder.latent_attention([queries?, keys?, latent_queries?, latents?], &layer)?;
    builder.output(output)?;
    let mut compiled = compile_for(harness, builder, &batches)?;
    let std_devs = [magnitudes[0], magnitudes[1], magnitudes[2], 3.0];
    batches.iter().try_for_each(|batch| {
        let inputs: [_; 4] =
            std::array::from_fn(|at| harness.floats(batch.tokens.len() * widths[at], std_devs[at]));
        harness.step(&mut compiled, batch, &inputs.each_ref().map(Vec::as_slice))
    })
}
