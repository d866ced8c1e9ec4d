//! Sampling and log-probabilities. Ids must equal the oracle's.

use super::harness::{CompiledProgram, Harness};
use super::{CaseList, Rounding};
use crate::{Batch, Limits, OutputRow, Result, Sampling};

const ROWS: usize = 12;

pub fn cases(table: &mut CaseList) {
    let greedy = Sampling::default();
    let warm = Sampling { temperature: 0.8, ..greedy };
    let settings = [
        ("greedy", greedy),
        ("temperature", warm),
        ("top-k", Sampling { top_k: 5, temperature: 3.0, ..warm }),
        ("top-k-of-one", Sampling { top_k: 1, ..warm }),
        ("top-k-above-vocabulary", Sampling { top_k: 1 << 20, ..warm }),
        ("top-p", Sampling { top_p: 0.4, ..warm }),
        ("top-p-of-zero", Sampling { top_p: 0.0, ..warm }),
        ("min-p", Sampling { min_p: 0.2, temperature: 2.0, ..warm }),
        ("all-filters", Sampling { top_k: 40, top_p: 0.7, min_p: 0.05, ..warm }),
        // GPUs keep up to 256 candidates in a shortlist. With their ties, 200 overflow it in some rows.
        ("top-k-of-200", Sampling { top_k: 200, top_p: 0.9, temperature: 9.0, ..warm }),
        ("top-k-of-600", Sampling { top_k: 600, top_p: 0.9, temperature: 9.0, ..warm }),
        ("top-k-with-min-p", Sampling { top_k: 40, min_p: 0.5, temperature: 2.0, ..warm }),
        ("top-k-with-top-p-of-zero", Sampling { top_k: 40, top_p: 0.0, ..warm }),
        ("nearly-greedy-top-k", Sampling { top_k: 40, temperature: 1e-30, ..warm }),
        ("nearly-greedy", Sampling { temperature: 1e-30, ..warm }),
    ];
    for (name, sampling) in settings {
        for vocabulary in [37, 50_001] {
            let body = move |harness: &mut Harness| sample(harness, vocabulary, sampling);
            table.fast(&format!("sample/{name}/{vocabulary}"), Rounding::None, body);
        }
    }
    table.fast("sample/clustered", Rounding::None, clustered);
    table.fast("sample/non-finite", Rounding::None, move |harness| {
        non_finite(harness, [greedy, warm])
    });
    for vocabulary in [3, 40_004, 50_001] {
        let body = move |harness: &mut Harness| log_prob(harness, vocabulary);
        table.fast(&format!("sample/log-prob/{vocabulary}"), Rounding::None, body);
    }
}

fn compile(harness: &mut Harness, vocabulary: usize, sampled: bool) -> Result<CompiledProgram> {
    let mut builder = harness.builder();
    let input = builder.input(vocabulary)?;
    let logits = builder.select_outputs(input)?;
    let result = if sampled { builder.sample(logits)? } else { builder.log_prob(logits)? };
    builder.output(result)?;
    harness.compile(builder, Limits { outputs: ROWS, ..Limits::rows(ROWS) })
}

fn batch(output: impl FnMut(usize) -> OutputRow) -> Batch {
    Batch { outputs: (0..ROWS).map(output).collect(), ..Batch::of_rows(ROWS) }
}

fn sample(harness: &mut Harness, vocabulary: usize, sampling: Sampling) -> Result<()> {
    let mut compiled = compile(harness, vocabulary, true)?;
    // Logits on a coarse grid tie often, and are otherwise too far apart for rounding to reorder.
    let logits = harness.floats(ROWS * vocabulary, 3.0);
    let logits: Vec<_> = logits.iter().map(|logit| (logit * 4.0).round() / 4.0 + 0.125).collect();
    let batch = batch(|row| {
        let sampling = Sampling { seed: harness.rng.u32(..), ..sampling };
        OutputRow { row, sampling, ..OutputRow::default() }
    });
    harness.step(&mut compiled, &batch, &[&logits])
}

/// Real vocabularies have their common tokens side by side. Each row has more of those, and they
/// are also 1,024 apart, so that a GPU's groups of tokens have many each or none.
fn clustered(harness: &mut Harness) -> Result<()> {
    let vocabulary = 130_000;
    let mut compiled = compile(harness, vocabulary, true)?;
    let mut logits = harness.floats(ROWS * vocabulary, 1.0);
    for (at, logit) in logits.iter_mut().enumerate() {
        let (row, id) = (at / vocabulary, at % vocabulary);
        let is_common = id < 20 * row || id % 1024 == 0 && id / 1024 < 10 * row;
        *logit = (*logit * 64.0).round() / 64.0 + if is_common { 6.0 } else { 0.0 };
    }
    let batch = batch(|row| {
        let seed = harness.rng.u32(..);
        let sampling = Sampling { temperature: 1.5, top_k: 40, top_p: 0.9, min_p: 0.0, seed };
        OutputRow { row, sampling, ..OutputRow::default() }
    });
    harness.step(&mut compiled, &batch, &[&logits])
}

fn non_finite(harness: &mut Harness, settings: [Sampling; 2]) -> Result<()> {
    let vocabulary = 3000;
    let mut compiled = compile(harness, vocabulary, true)?;
    let mut logits = harness.floats(ROWS * vocabulary, 3.0);
    let non_finite_values = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].into_iter().cycle();
    for (row, value) in logits.chunks_mut(vocabulary).take(6).zip(non_finite_values) {
        row[harness.rng.usize(..vocabulary)] = value;
    }
    let batch = batch(|row| OutputRow { row, sampling: settings[row % 2], ..OutputRow::default() });
    harness.step(&mut compiled, &batch, &[&logits])
}

fn log_prob(harness: &mut Harness, vocabulary: usize) -> Result<()> {
    let mut compiled = compile(harness, vocabulary, false)?;
    // The logits are far from 0, so a softmax that does not subtract the maximum overflows.
    let logits: Vec<_> = harness.floats(ROWS * vocabulary, 4.0).iter().map(|x| x + 100.0).collect();
    let batch = batch(|row| OutputRow {
        row,
        target: harness.rng.u32(..vocabulary as u32),
        ..OutputRow::default()
    });
    harness.step(&mut compiled, &batch, &[&logits])
}
