//! The warm-up must find every kernel, or else some request would wait for a compiler.

use quantmill_graph::{
    Activation, Batch, Builder, Device, Heads, Limits, Lora, NO_ADAPTER, OutputRow, Phase,
    Precision, Program, Projection, Result, Routing, Scoring,
};
use quantmill_quant::{Format, Packed, Shape};

use super::programs::{attention_layer, hybrid};
use super::shared;
use crate::executable::WgpuExecutable;

const LIMITS: Limits = Limits { tokens: 600, sequences: 40, outputs: 40, images: 0, context: 5000 };
const WIDTH: usize = 256;

/// One layer with attention, experts and an adapter.
fn decoder(device: &dyn Device) -> Result<Program> {
    let projection = |stack, rows| -> Result<_> {
        Ok(Projection::of(device.load(&Packed::random(
            Format::Q4_K,
            Shape { stack, rows, columns: WIDTH },
            1,
        )?)?))
    };
    let layer = attention_layer(device, Heads { query: 4, key_value: 1, dim: 64 })?;
    let factor = || device.upload(&[0.0; 8 * WIDTH]);
    let adapted = Projection {
        lora: Some(Lora { down: factor()?, up: factor()?, rank: 8 }),
        ..projection(1, WIDTH)?
    };
    let routing = Routing {
        scoring: Scoring::Softmax,
        top_k: 2,
        renormalise: true,
        selection_bias: None,
        expert_scales: None,
        groups: None,
        scale: 1.0,
    };

    let mut builder = Builder::new(Precision::Fast);
    let x = builder.input(WIDTH)?;
    let (queries, keys) = (builder.linear(x, &adapted)?, builder.linear(x, &projection(1, 64)?)?);
    let x = builder.attention([queries, keys, keys], &layer)?;
    let picks = builder.route(x, &projection(1, 8)?, &routing)?;
    let stack = projection(8, WIDTH)?;
    let x = builder.experts(x, picks, [stack.clone(), stack.clone(), stack], Activation::Silu)?;
    let wanted = builder.select_outputs(x)?;
    let logits = builder.linear(wanted, &adapted)?;
    let token = builder.sample(logits)?;
    builder.output(token)?;
    Ok(builder.finish().fused())
}

fn random_batch(rng: &mut fastrand::Rng) -> Batch {
    let (mut batch, most_rows, most_context) =
        (Batch::default(), 1 << rng.usize(..10), 4000 >> rng.usize(..6));
    let most_decode_rows = 1 << rng.usize(..4);
    for _ in 0..(rng.usize(..LIMITS.sequences) >> rng.usize(..5)) + 1 {
        let rows =
            if rng.bool() { rng.usize(1..=most_decode_rows) } else { rng.usize(1..=most_rows) };
        let rows = rows.min(LIMITS.tokens - batch.tokens.len());
        if rows > 0 {
            let row = batch.push(vec![0; rows], rng.usize(..most_context), []).start;
            batch
                .outputs
                .extend((rng.u8(..4) > 0).then_some(OutputRow { row, ..OutputRow::default() }));
        }
    }
    batch.adapters = vec![if rng.bool() { 0 } else { NO_ADAPTER }; batch.tokens.len()];
    batch.phase = Some(if rng.bool() { Phase::Prefill } else { Phase::Decode });
    batch
}

#[test]
fn no_batch_takes_a_kernel_that_the_warm_up_misses() -> Result<()> {
    let Some(device) = shared() else { return Ok(()) };
    for program in [decoder(&device)?, hybrid(&device)?] {
        let mut steps = WgpuExecutable::new(device.clone(), program, LIMITS)?;
        let (warmed, mut rng) = (steps.all_shaders()?, fastrand::Rng::with_seed(3));
        for _ in 0..3000 {
            let bucket = steps.buckets.of(&random_batch(&mut rng));
            let missed =
                Vec::from_iter(steps.shaders(bucket)?.difference(&warmed).map(|it| it.file));
            assert_eq!(missed, [""; 0], "{bucket:?}");
        }
    }
    Ok(())
}
