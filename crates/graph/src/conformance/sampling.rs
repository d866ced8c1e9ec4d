//! Sampling and log-probabilities. Ids must equal the oracle's.

use super::trial::{Compiled, Trial};
use super::{Rounding, Table};
use crate::{Batch, Limits, OutputRow, Result, Sampling};

const ROWS: usize = 12;

pub fn cases(table: &mut Table) {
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
        ("nearly-greedy", Sampling { temperature: 1e-30, ..warm }),
    ];
    for (name, sampling) in settings {
        for vocabulary in [37, 50_001] {
            let body = move |trial: &mut Trial| sample(trial, vocabulary, sampling);
            table.fast(&format!("sample/{name}/{vocabulary}"), Rounding::None, body);
        }
    }
    table.fast("sample/non-finite", Rounding::None, move |trial| non_finite(trial, [greedy, warm]));
    for vocabulary in [3, 40_004, 50_001] {
        let body = move |trial: &mut Trial| log_prob(trial, vocabulary);
        table.fast(&format!("sample/log-prob/{vocabulary}"), Rounding::None, body);
    }
}

fn compile(trial: &mut Trial, vocabulary: usize, sampled: bool) -> Result<Compiled> {
    let mut builder = trial.builder();
    let input = builder.input(vocabulary)?;
    let logits = builder.select_outputs(input)?;
    let result = if sampled { builder.sample(logits)? } else { builder.log_prob(logits)? };
    builder.output(result)?;
    trial.compile(builder, Limits { outputs: ROWS, ..Limits::rows(ROWS) })
}

fn batch(output: impl FnMut(usize) -> OutputRow) -> Batch {
    Batch { outputs: (0..ROWS).map(output).collect(), ..Batch::of_rows(ROWS) }
}

fn sample(trial: &mut Trial, vocabulary: usize, sampling: Sampling) -> Result<()> {
    let mut compiled = compile(trial, vocabulary, true)?;
    // Logits on a coarse grid tie often, and are otherwise too far apart for rounding to reorder.
    let logits = trial.floats(ROWS * vocabulary, 3.0);
    let logits: Vec<_> = logits.iter().map(|logit| (logit * 4.0).round() / 4.0 + 0.125).collect();
    let batch = batch(|row| {
        let sampling = Sampling { seed: trial.rng.u32(..), ..sampling };
        OutputRow { row, sampling, ..OutputRow::default() }
    });
    trial.step(&mut compiled, &batch, &[&logits])
}

fn non_finite(trial: &mut Trial, settings: [Sampling; 2]) -> Result<()> {
    let vocabulary = 3000;
    let mut compiled = compile(trial, vocabulary, true)?;
    let mut logits = trial.floats(ROWS * vocabulary, 3.0);
    let spoilers = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].into_iter().cycle();
    for (row, spoiler) in logits.chunks_mut(vocabulary).take(6).zip(spoilers) {
        row[trial.rng.usize(..vocabulary)] = spoiler;
    }
    let batch = batch(|row| OutputRow { row, sampling: settings[row % 2], ..OutputRow::default() });
    trial.step(&mut compiled, &batch, &[&logits])
}

fn log_prob(trial: &mut Trial, vocabulary: usize) -> Result<()> {
    let mut compiled = compile(trial, vocabulary, false)?;
    // Far from 0, where a softmax that skips the maximum overflows.
    let logits: Vec<_> = trial.floats(ROWS * vocabulary, 4.0).iter().map(|x| x + 100.0).collect();
    let batch = batch(|row| OutputRow {
        row,
        target: trial.rng.u32(..vocabulary as u32),
        ..OutputRow::default()
    });
    trial.step(&mut compiled, &batch, &[&logits])
}
