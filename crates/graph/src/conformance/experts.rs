//! Routing and experts.
//!
//! Routers here copy the first columns of their input, which hold logits that are either equal or
//! far apart. So rounding cannot change a pick, and ids must equal the oracle's.

use quantmill_quant::{Format, Shape};

use super::trial::{Trial, whole_blocks};
use super::{Rounding, Table};
use crate::{Activation, Batch, Limits, Lora, Projection, Result, Routing, Scoring, Weight};

/// How rows spread over the experts.
#[derive(Clone, Copy)]
enum Load {
    Even,
    /// Every row ranks the experts alike, so most are idle.
    Crowded,
    /// Logits come in equal pairs.
    Tied,
}

#[derive(Clone, Copy)]
struct Variant {
    experts: usize,
    top_k: usize,
    load: Load,
    /// Of gate and up, then of down.
    formats: [Format; 2],
    /// Scales the norm, and so the hidden values by its square.
    gain: f32,
    /// Whether a dense block, which every row takes, is added too.
    shared: bool,
    /// The ranks of the low-rank terms of gate, up and down; 0 for none.
    ranks: [usize; 3],
    counts: &'static [usize],
    activation: Activation,
}

pub fn cases(table: &mut Table) {
    for (name, scoring, renormalise, biased, experts, top_k, load) in [
        ("softmax", Scoring::Softmax, false, false, 8, 2, Load::Even),
        ("renormalised", Scoring::Softmax, true, false, 128, 8, Load::Even),
        ("biased-sigmoid", Scoring::Sigmoid, true, true, 33, 5, Load::Even),
        ("ties", Scoring::Softmax, true, false, 70, 3, Load::Tied),
        ("all-experts", Scoring::Sigmoid, false, false, 3, 3, Load::Tied),
    ] {
        table.both(&format!("route/{name}"), Rounding::Half, move |trial| {
            // Whole steps of bias outweigh any score, and must not reach the shares.
            let bias: Vec<_> = (0..experts).map(|expert| (expert % 7 * 2) as f32).collect();
            let selection_bias = biased.then(|| trial.device.upload(&bias)).transpose()?;
            let routing = Routing { scoring, top_k, renormalise, selection_bias, scale: 2.5 };
            route(trial, experts, &routing, load)
        });
    }
    table.both("route/adapted", Rounding::Half, adapted_route);
    let base = Variant {
        experts: 5,
        top_k: 2,
        load: Load::Even,
        formats: [Format::Q4_K, Format::Q6_K],
        gain: 1.0,
        shared: false,
        ranks: [0; 3],
        counts: &[1, 2, 5, 21, 170],
        activation: Activation::Silu,
    };
    let by_format = Format::ALL.iter().map(|&format| {
        (format.to_string(), Variant { formats: [format; 2], counts: &[1, 40], ..base })
    });
    let others = [
        ("mixed-formats", base),
        ("many-experts", Variant { experts: 37, top_k: 8, counts: &[1, 3, 30], ..base }),
        // Too few picks to gather, in a step that a back end may round up.
        ("sparse-picks", Variant { experts: 37, counts: &[9, 16], ..base }),
        ("one-busy-expert", Variant { top_k: 1, load: Load::Crowded, ..base }),
        ("ties", Variant { top_k: 3, load: Load::Tied, counts: &[1, 21], ..base }),
        // The dense block keeps SiLU, so one program has both activations.
        ("gelu", Variant { activation: Activation::Gelu, shared: true, counts: &[1, 21], ..base }),
        ("shared-expert", Variant { shared: true, counts: &[1, 21], ..base }),
        ("adapted", Variant { ranks: [8, 16, 24], ..base }),
        ("partly-adapted", Variant { ranks: [0, 8, 0], counts: &[1, 21], ..base }),
        ("beyond-f16", Variant { gain: 1e3, counts: &[1, 21], ..base }),
    ];
    for (name, variant) in by_format.chain(others.map(|(name, variant)| (name.into(), variant))) {
        let rounding = Rounding::of(variant.formats[0]);
        table.both(&format!("experts/{name}"), rounding, move |trial| mix(trial, variant));
    }
}

/// A router whose logits are `factor` times the first `experts` columns of its input.
fn copying_router(trial: &Trial, experts: usize, width: usize, factor: f32) -> Result<Weight> {
    let diagonal = |at: usize| if at / width == at % width { factor } else { 0.0 };
    trial.matrix(width, &(0..experts * width).map(diagonal).collect::<Vec<_>>())
}

/// Random rows that start with their logits.
fn rows(trial: &mut Trial, count: usize, width: usize, experts: usize, load: Load) -> Vec<f32> {
    let mut rows = trial.floats(count * width, 1.0);
    for row in rows.chunks_mut(width) {
        let logits = &mut row[..experts];
        for (expert, logit) in logits.iter_mut().enumerate() {
            let rank = if matches!(load, Load::Tied) { expert / 2 * 2 } else { expert };
            *logit = 4.0 * rank as f32 / experts as f32 - 2.0;
        }
        if !matches!(load, Load::Crowded) {
            trial.rng.shuffle(logits);
        }
    }
    rows
}

fn route(trial: &mut Trial, experts: usize, routing: &Routing, load: Load) -> Result<()> {
    let width = 160;
    let router = copying_router(trial, experts, width, 1.0)?;
    let mut builder = trial.builder();
    let input = builder.input(width)?;
    let selection = builder.route(input, &Projection::of(router), routing)?;
    builder.output(selection.experts)?;
    builder.output(selection.weights)?;
    let mut compiled = trial.compile(builder, Limits::rows(70))?;
    for count in [1, 3, 70] {
        let input = rows(trial, count, width, experts, load);
        trial.step(&mut compiled, &Batch::of_rows(count), &[&input])?;
    }
    Ok(())
}

/// Adapter `a` multiplies the logits by `-1 - a`, which reverses the picks.
fn adapted_route(trial: &mut Trial) -> Result<()> {
    let (experts, width, adapters) = (8, 160, 3);
    let diagonals = |columns: usize, factor: fn(usize) -> f32| {
        let cell = |at: usize| {
            let (vector, column) = (at / columns, at % columns);
            if vector % experts == column { factor(vector / experts) } else { 0.0 }
        };
        trial.device.upload(&(0..adapters * experts * columns).map(cell).collect::<Vec<_>>())
    };
    let (down, up) = (diagonals(width, |_| 1.0)?, diagonals(experts, |id| -2.0 - id as f32)?);
    let lora = Lora { down, up, rank: experts };
    let weight = copying_router(trial, experts, width, 1.0)?;
    let router = Projection { weight, bias: None, lora: Some(lora) };
    let mut builder = trial.builder();
    let input = builder.input(width)?;
    let selection = builder.route(input, &router, &softmax_of(3))?;
    builder.output(selection.experts)?;
    builder.output(selection.weights)?;
    let mut compiled = trial.compile(builder, Limits::rows(70))?;
    for count in [1, 3, 70] {
        let input = rows(trial, count, width, experts, Load::Even);
        let batch = Batch { adapters: trial.adapters(count), ..Batch::of_rows(count) };
        trial.step(&mut compiled, &batch, &[&input])?;
    }
    Ok(())
}

fn softmax_of(top_k: usize) -> Routing {
    Routing {
        scoring: Scoring::Softmax,
        top_k,
        renormalise: true,
        selection_bias: None,
        scale: 1.0,
    }
}

/// Norm, route, experts and residual.
fn mix(trial: &mut Trial, variant: Variant) -> Result<()> {
    let Variant { experts: stack, top_k, load, formats, gain, shared, ranks, counts, activation } =
        variant;
    let (width, hidden) = (whole_blocks(formats[0], 150), whole_blocks(formats[1], 75));
    let mut norm = trial.norm(width)?;
    let vary = |column: usize| if column < stack { 1.0 } else { 0.5 + (column % 5) as f32 / 4.0 };
    norm.weight = trial.device.upload(&(0..width).map(|at| gain * vary(at)).collect::<Vec<_>>())?;
    let router = copying_router(trial, stack, width, gain.recip())?;
    let gate = trial.weight(formats[0], Shape { stack, rows: hidden, columns: width })?;
    let up = trial.weight(formats[0], gate.shape())?;
    let down = trial.weight(formats[1], Shape { stack, rows: width, columns: hidden })?;
    let mut stacks = [&gate, &up, &down].map(|weight| Projection::of(weight.clone()));
    for (stack, rank) in stacks.iter_mut().zip(ranks) {
        stack.lora = (rank > 0).then(|| trial.lora(stack.shape(), rank)).transpose()?;
    }

    let mut builder = trial.builder();
    let input = builder.input(width)?;
    let normed = builder.norm(input, &norm)?;
    let selection = builder.route(normed, &Projection::of(router), &softmax_of(top_k))?;
    let branch = builder.experts(normed, selection, stacks, activation)?;
    let mut output = builder.add(input, branch, 4.0)?;
    if shared {
        let mut dense = |like: &Weight| {
            trial.projection(like.format(), Shape { stack: 1, ..like.shape() }, false)
        };
        let (gate, up) =
            (builder.linear(normed, &dense(&gate)?)?, builder.linear(normed, &dense(&up)?)?);
        let hidden = builder.gate(gate, up, Activation::Silu)?;
        let branch = builder.linear(hidden, &dense(&down)?)?;
        output = builder.add(output, branch, 2.0)?;
    }
    builder.output(output)?;
    let most = counts.iter().copied().max().unwrap_or(1);
    let mut compiled = trial.compile(builder, Limits::rows(most))?;
    for &count in counts {
        let input = rows(trial, count, width, stack, load);
        let plain = Batch::of_rows(count);
        trial.step(&mut compiled, &plain, &[&input])?;
        if ranks != [0; 3] {
            let mixed = Batch { adapters: trial.adapters(count), ..plain };
            trial.step(&mut compiled, &mixed, &[&input])?;
        }
    }
    Ok(())
}
