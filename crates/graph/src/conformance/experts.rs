//! Routing and experts.
//!
//! Routers here copy the first columns of their input, which hold logits that are either equal or
//! far apart. So rounding cannot change the selection, and ids must equal the oracle's.

use quantmill_quant::{Format, Shape};

use super::harness::{Harness, row_length};
use super::{CaseList, Rounding};
use crate::{
    Activation, Batch, ExpertGroups, Limits, Lora, Projection, Result, Routing, Scoring, Tensor,
    Weight,
};

/// How rows spread over the experts.
#[derive(Clone, Copy)]
enum Balance {
    Even,
    /// Every row ranks the experts alike, so most are idle.
    Skewed,
    /// Logits come in equal pairs.
    Tied,
}

#[derive(Clone, Copy)]
struct ExpertsCase {
    experts: usize,
    top_k: usize,
    balance: Balance,
    /// The format of gate and up, then that of down.
    formats: [Format; 2],
    /// Scales the norm weight, and so the hidden values by its square.
    norm_scale: f32,
    /// Whether there is also a shared expert, which every row goes through.
    shared: bool,
    /// The LoRA ranks of gate, up and down; 0 for none.
    ranks: [usize; 3],
    counts: &'static [usize],
    /// With `ReluSquared`, nothing has a gate.
    activation: Activation,
    biased: bool,
    /// The least widths of the input and of an expert's hidden rows.
    widths: [usize; 2],
    /// Whether each expert has its own order of columns in gate and up, and in down.
    reordered: [bool; 2],
}

pub fn cases(table: &mut CaseList) {
    for (name, scoring, renormalise, biased, experts, top_k, balance) in [
        ("softmax", Scoring::Softmax, false, false, 8, 2, Balance::Even),
        ("renormalised", Scoring::Softmax, true, false, 128, 8, Balance::Even),
        ("biased-sigmoid", Scoring::Sigmoid, true, true, 33, 5, Balance::Even),
        ("ties", Scoring::Softmax, true, false, 70, 3, Balance::Tied),
        ("all-experts", Scoring::Sigmoid, false, false, 3, 3, Balance::Tied),
    ] {
        table.both(&format!("route/{name}"), Rounding::Half, move |harness| {
            // The biases differ by more than any two scores, so they decide the selection. They
            // must not affect the routing weights.
            let bias: Vec<_> = (0..experts).map(|expert| (expert % 7 * 2) as f32).collect();
            let selection_bias = biased.then(|| harness.device.upload(&bias)).transpose()?;
            let routing = Routing {
                scoring,
                top_k,
                renormalise,
                selection_bias,
                scale: 2.5,
                expert_scales: None,
                groups: None,
            };
            route(harness, experts, &routing, balance, None)
        });
    }
    table.both("route/logit-bias", Rounding::Half, |harness| {
        // Each expert's bias has its own fraction of the gap between logits, so no two sums tie.
        let (experts, gap) = (32, 4.0 / 32.0);
        let bias = (0..experts).map(|id| gap * ((id % 5 * 3) as f32 + id as f32 / experts as f32));
        let bias = harness.device.upload(&Vec::from_iter(bias))?;
        route(harness, experts, &softmax_routing(4), Balance::Even, Some(bias))
    });
    table.both("route/expert-scales", Rounding::Half, |harness| {
        let expert_scales = Some(harness.norm(128)?.weight);
        route(harness, 128, &Routing { expert_scales, ..softmax_routing(8) }, Balance::Even, None)
    });
    for (name, scoring, experts, top_k, groups) in [
        ("best-two", Scoring::Sigmoid, 128, 8, ExpertGroups { count: 8, kept: 2, ranked_by: 2 }),
        ("best-one", Scoring::Softmax, 160, 6, ExpertGroups { count: 8, kept: 3, ranked_by: 1 }),
    ] {
        table.both(&format!("route/groups/{name}"), Rounding::Half, move |harness| {
            // The biases decide the groups. The one with the best expert is not among the best two.
            let bias = |id: usize| match id {
                3 => 9.0,
                40 | 41 => 6.0,
                100 | 111 => 8.0,
                _ => 0.0,
            };
            let selection_bias = (scoring == Scoring::Sigmoid)
                .then(|| harness.device.upload(&Vec::from_iter((0..experts).map(bias))))
                .transpose()?;
            let routing =
                Routing { scoring, selection_bias, groups: Some(groups), ..softmax_routing(top_k) };
            route(harness, experts, &routing, Balance::Even, None)
        });
    }
    table.both("route/adapted", Rounding::Half, route_with_lora);
    let base = ExpertsCase {
        experts: 5,
        top_k: 2,
        balance: Balance::Even,
        formats: [Format::Q4_K, Format::Q6_K],
        norm_scale: 1.0,
        shared: false,
        ranks: [0; 3],
        counts: &[1, 2, 5, 21, 170],
        activation: Activation::Silu,
        biased: false,
        widths: [150, 75],
        reordered: [false; 2],
    };
    let plain = ExpertsCase { formats: [Format::Q8_0; 2], ..base };
    let ungated = ExpertsCase { activation: Activation::ReluSquared, shared: true, ..base };
    let by_format = Format::sampled().map(|format| {
        (format.to_string(), ExpertsCase { formats: [format; 2], counts: &[1, 40], ..base })
    });
    let others = [
        ("mixed-formats", base),
        ("many-experts", ExpertsCase { experts: 37, top_k: 8, counts: &[1, 3, 30], ..base }),
        // Too few selected experts to be worth gathering rows, at row counts that a back end may
        // round up.
        ("sparse-picks", ExpertsCase { experts: 37, counts: &[7, 9, 16], ..base }),
        ("one-busy-expert", ExpertsCase { top_k: 1, balance: Balance::Skewed, ..base }),
        ("ties", ExpertsCase { top_k: 3, balance: Balance::Tied, counts: &[1, 21], ..base }),
        // The dense block keeps SiLU, so one program has both activations.
        (
            "gelu",
            ExpertsCase { activation: Activation::Gelu, shared: true, counts: &[1, 21], ..base },
        ),
        ("biased", ExpertsCase { biased: true, ranks: [8, 0, 8], ..base }),
        (
            "clamped-swiglu",
            ExpertsCase {
                formats: [Format::MXFP4; 2],
                norm_scale: 5.0,
                activation: Activation::ClampedSwiglu,
                biased: true,
                ..base
            },
        ),
        ("relu-squared", ungated),
        (
            "relu-squared/1856",
            ExpertsCase {
                formats: [Format::Q5_0, Format::Q8_0],
                widths: [2688, 1856],
                experts: 3,
                counts: &[1, 10],
                shared: false,
                ..ungated
            },
        ),
        (
            "relu-squared/adapted",
            ExpertsCase { ranks: [0, 8, 8], biased: true, counts: &[1, 21], ..ungated },
        ),
        ("shared-expert", ExpertsCase { shared: true, counts: &[1, 21], ..base }),
        // Enough tiles of a short down projection that one block of a GPU takes several.
        ("wide", ExpertsCase { experts: 64, top_k: 2, widths: [4000, 30], counts: &[70], ..plain }),
        ("one-gated-expert", ExpertsCase { experts: 1, top_k: 1, ..base }),
        ("adapted", ExpertsCase { ranks: [8, 16, 24], ..base }),
        ("partly-adapted", ExpertsCase { ranks: [0, 8, 0], counts: &[1, 21], ..base }),
        ("act-order", ExpertsCase { reordered: [true; 2], counts: &[1, 3, 21], ..plain }),
        (
            "act-order/adapted",
            ExpertsCase { reordered: [true; 2], ranks: [8, 0, 8], counts: &[2, 21], ..plain },
        ),
        (
            "act-order/one-expert",
            ExpertsCase {
                reordered: [false, true],
                experts: 1,
                top_k: 1,
                counts: &[1, 21],
                ..plain
            },
        ),
        ("beyond-f16", ExpertsCase { norm_scale: 1e3, counts: &[1, 21], ..base }),
    ];
    for (name, case) in by_format.chain(others.map(|(name, case)| (name.into(), case))) {
        let rounding = Rounding::of(case.formats[0]);
        table.both(&format!("experts/{name}"), rounding, move |harness| moe_block(harness, case));
    }
}

/// A router whose logits are `factor` times the first `experts` columns of its input.
fn copying_router(harness: &Harness, experts: usize, width: usize, factor: f32) -> Result<Weight> {
    let diagonal = |at: usize| if at / width == at % width { factor } else { 0.0 };
    harness.matrix(width, &(0..experts * width).map(diagonal).collect::<Vec<_>>())
}

/// Random rows that start with their logits.
fn rows(
    harness: &mut Harness,
    count: usize,
    width: usize,
    experts: usize,
    balance: Balance,
) -> Vec<f32> {
    let mut rows = harness.floats(count * width, 1.0);
    for row in rows.chunks_mut(width).filter(|_| experts > 1) {
        let logits = &mut row[..experts];
        for (expert, logit) in logits.iter_mut().enumerate() {
            let rank = if matches!(balance, Balance::Tied) { expert / 2 * 2 } else { expert };
            *logit = 4.0 * rank as f32 / experts as f32 - 2.0;
        }
        if !matches!(balance, Balance::Skewed) {
            harness.rng.shuffle(logits);
        }
    }
    rows
}

fn route(
    harness: &mut Harness,
    experts: usize,
    routing: &Routing,
    balance: Balance,
    bias: Option<Tensor>,
) -> Result<()> {
    let width = 160;
    let router = copying_router(harness, experts, width, 1.0)?;
    let mut builder = harness.builder();
    let input = builder.input(width)?;
    let selection =
        builder.route(input, &Projection { bias, ..Projection::of(router) }, routing)?;
    builder.output(selection.experts)?;
    builder.output(selection.weights)?;
    let mut compiled = harness.compile(builder, Limits::rows(70))?;
    for count in [1, 3, 70] {
        let input = rows(harness, count, width, experts, balance);
        harness.step(&mut compiled, &Batch::of_rows(count), &[&input])?;
    }
    Ok(())
}

/// Adapter `a` multiplies the logits by `-1 - a`, which reverses the order of the experts.
fn route_with_lora(harness: &mut Harness) -> Result<()> {
    let (experts, width, adapters) = (8, 160, 3);
    let diagonals = |columns: usize, factor: fn(usize) -> f32| {
        let cell = |at: usize| {
            let (vector, column) = (at / columns, at % columns);
            if vector % experts == column { factor(vector / experts) } else { 0.0 }
        };
        harness.device.upload(&(0..adapters * experts * columns).map(cell).collect::<Vec<_>>())
    };
    let (down, up) = (diagonals(width, |_| 1.0)?, diagonals(experts, |id| -2.0 - id as f32)?);
    let lora = Lora { down, up, rank: experts };
    let weight = copying_router(harness, experts, width, 1.0)?;
    let router = Projection { weight, bias: None, lora: Some(lora) };
    let mut builder = harness.builder();
    let input = builder.input(width)?;
    let selection = builder.route(input, &router, &softmax_routing(3))?;
    builder.output(selection.experts)?;
    builder.output(selection.weights)?;
    let mut compiled = harness.compile(builder, Limits::rows(70))?;
    for count in [1, 3, 70] {
        let input = rows(harness, count, width, experts, Balance::Even);
        let batch = Batch { adapters: harness.adapters(count), ..Batch::of_rows(count) };
        harness.step(&mut compiled, &batch, &[&input])?;
    }
    Ok(())
}

fn softmax_routing(top_k: usize) -> Routing {
    Routing {
        scoring: Scoring::Softmax,
        top_k,
        renormalise: true,
        selection_bias: None,
        scale: 1.0,
        expert_scales: None,
        groups: None,
    }
}

/// Norm, route, experts and residual.
fn moe_block(harness: &mut Harness, case: ExpertsCase) -> Result<()> {
    let ExpertsCase {
        experts: stack,
        top_k,
        balance,
        formats,
        norm_scale,
        shared,
        ranks,
        counts,
        activation,
        biased,
        widths,
        reordered,
    } = case;
    let (width, hidden) = (row_length(formats[0], widths[0]), row_length(formats[1], widths[1]));
    let mut norm = harness.norm(width)?;
    let vary = |column: usize| if column < stack { 1.0 } else { 0.5 + (column % 5) as f32 / 4.0 };
    norm.weight =
        harness.device.upload(&(0..width).map(|at| norm_scale * vary(at)).collect::<Vec<_>>())?;
    let router = copying_router(harness, stack, width, norm_scale.recip())?;
    let gate = harness.weight(formats[0], Shape { stack, rows: hidden, columns: width })?;
    let up = harness.weight(formats[0], gate.shape())?;
    let down = harness.weight(formats[1], Shape { stack, rows: width, columns: hidden })?;
    let mut stacks = [&gate, &up, &down].map(|weight| Projection::of(weight.clone()));
    for (stack, rank) in stacks.iter_mut().zip(ranks) {
        let rows = stack.shape().stack * stack.shape().rows;
        stack.bias = biased.then(|| harness.tensor(rows, 1.0)).transpose()?;
        stack.lora = (rank > 0).then(|| harness.lora(stack.shape(), rank)).transpose()?;
    }
    let (gate_and_up, last) = stacks.split_at_mut(2);
    for (stage, _) in [gate_and_up, last].into_iter().zip(reordered).filter(|it| it.1) {
        let columns = stage[0].shape().columns;
        let mut orders = Vec::from_iter((0..stack * columns).map(|at| (at % columns) as f32));
        orders.chunks_mut(columns).for_each(|order| harness.rng.shuffle(order));
        let orders = harness.device.upload(&orders)?;
        for Projection { weight, .. } in stage {
            *weight = weight.clone().with_column_order(orders.clone());
        }
    }

    let mut builder = harness.builder();
    let input = builder.input(width)?;
    let normed = builder.norm(input, &norm)?;
    // A lone expert is gated by a sigmoid, since a softmax would always give it 1.
    let routing = match stack {
        1 => Routing { scoring: Scoring::Sigmoid, renormalise: false, ..softmax_routing(1) },
        _ => softmax_routing(top_k),
    };
    let selection = builder.route(normed, &Projection::of(router), &routing)?;
    let is_gated = activation != Activation::ReluSquared;
    let branch = match stacks {
        [_, up, down] if !is_gated => {
            builder.ungated_experts(normed, selection, [up, down], activation)?
        }
        _ => builder.experts(normed, selection, stacks, activation)?,
    };
    let mut output = builder.add(input, branch, 4.0)?;
    if shared {
        let mut dense = |like: &Weight| {
            harness.projection(like.format(), Shape { stack: 1, ..like.shape() }, false)
        };
        let gate = builder.linear(normed, &dense(&gate)?)?;
        let hidden = if is_gated {
            let up = builder.linear(normed, &dense(&up)?)?;
            builder.gate(gate, up, Activation::Silu)?
        } else {
            builder.activation(gate, activation)?
        };
        let branch = builder.linear(hidden, &dense(&down)?)?;
        output = builder.add(output, branch, 2.0)?;
    }
    builder.output(output)?;
    let max_rows = counts.iter().copied().max().unwrap_or(1);
    let mut compiled = harness.compile(builder, Limits::rows(max_rows))?;
    for &count in counts {
        let input = rows(harness, count, width, stack, balance);
        let plain = Batch::of_rows(count);
        harness.step(&mut compiled, &plain, &[&input])?;
        if ranks != [0; 3] {
            let mixed = Batch { adapters: harness.adapters(count), ..plain };
            harness.step(&mut compiled, &mixed, &[&input])?;
        }
    }
    Ok(())
}
