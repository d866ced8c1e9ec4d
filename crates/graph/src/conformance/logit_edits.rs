//! Logit biases and masks before sampling, and top log-probabilities after it.

use super::harness::Harness;
use super::{CaseList, Rounding};
use crate::{Batch, Limits, LogitBias, LogitEdits, OutputRow, Result, Sampling};

const ROWS: usize = 12;

pub fn cases(table: &mut CaseList) {
    for vocabulary in [7, 64, 50_001] {
        let body = move |harness: &mut Harness| biased(harness, vocabulary);
        table.fast(&format!("sample/biased/{vocabulary}"), Rounding::None, body);
        let body = move |harness: &mut Harness| processed_with_top_log_probs(harness, vocabulary);
        table.fast(&format!("sample/processed-and-ranked/{vocabulary}"), Rounding::None, body);
    }
}

/// A row's biases: none, a few, or as many as are allowed.
fn biases(harness: &mut Harness, row: usize, vocabulary: usize) -> Vec<LogitBias> {
    let count = [0, 3, LogitEdits::MAX_REQUEST_BIASES][row % 3];
    let mut tokens = harness.rng.choose_multiple(0..vocabulary as u32, count);
    tokens.sort_unstable();
    tokens
        .into_iter()
        .map(|token| {
            // Powers of two keep logits on their grid.
            let penalty = [1.0, 1.0, 2.0, 0.5][harness.rng.usize(..4)];
            LogitBias { token, amount: harness.rng.i8(-9..9).into(), penalty }
        })
        .collect()
}

/// Compares the processed logits. It has no mask, whose huge values would hide any error.
fn biased(harness: &mut Harness, vocabulary: usize) -> Result<()> {
    let mut builder = harness.builder();
    let input = builder.input(vocabulary)?;
    let logits = builder.select_outputs(input)?;
    let processed = builder.process_logits(logits)?;
    builder.output(processed)?;
    let mut compiled = harness.compile(builder, Limits { outputs: ROWS, ..Limits::rows(ROWS) })?;
    let mut batch = Batch::of_rows(ROWS);
    for row in 0..ROWS {
        let edits = batch.push_edits(biases(harness, row, vocabulary), None);
        batch.outputs.push(OutputRow { row, edits, ..OutputRow::default() });
    }
    let logits = harness.floats(ROWS * vocabulary, 1.0);
    harness.step(&mut compiled, &batch, &[&logits])
}

fn processed_with_top_log_probs(harness: &mut Harness, vocabulary: usize) -> Result<()> {
    let mut builder = harness.builder();
    let input = builder.input(vocabulary)?;
    let logits = builder.select_outputs(input)?;
    let processed = builder.process_logits(logits)?;
    let sampled = builder.sample(processed)?;
    let (ids, log_probs) = builder.top_log_probs(logits, sampled)?;
    for value in [sampled, ids, log_probs] {
        builder.output(value)?;
    }
    let mut compiled = harness.compile(builder, Limits { outputs: ROWS, ..Limits::rows(ROWS) })?;

    // On a coarse grid, logits tie often and are otherwise too far apart for rounding to reorder.
    let logits = harness.floats(ROWS * vocabulary, 3.0);
    let mut logits: Vec<_> = logits.iter().map(|x| (x * 4.0).round() / 4.0 + 50.125).collect();
    logits[vocabulary + 5] = f32::NAN;
    let warm = Sampling { temperature: 0.8, ..Sampling::default() };
    let filtered = Sampling { top_k: 40, top_p: 0.7, min_p: 0.05, ..warm };
    for sampling in [Sampling::default(), warm, filtered, Sampling { temperature: 1e-30, ..warm }] {
        let mut batch = Batch::of_rows(ROWS);
        for row in 0..ROWS {
            let mask = mask(harness, row, vocabulary);
            let edits = batch.push_edits(biases(harness, row, vocabulary), mask.as_deref());
            let sampling = Sampling { seed: harness.rng.u32(..), ..sampling };
            batch.outputs.push(OutputRow {
                pooled: 0,
                row,
                sampling,
                edits,
                top_log_probs: row != 6,
                target: 0,
            });
        }
        harness.step(&mut compiled, &batch, &[&logits])?;
    }
    // A step that asks for nothing, after steps that did.
    let outputs = (0..3).map(|row| OutputRow { row, ..OutputRow::default() }).collect();
    harness.step(&mut compiled, &Batch { outputs, ..Batch::of_rows(ROWS) }, &[&logits])
}

/// No mask, or one that allows the last token and with it none, a few or half of the others.
fn mask(harness: &mut Harness, row: usize, vocabulary: usize) -> Option<Vec<u32>> {
    let others = [None, Some(0), Some(3), Some(vocabulary / 2)][row % 4]?;
    let mut words = vec![0; LogitEdits::mask_words(vocabulary)];
    for token in (0..others).map(|_| harness.rng.usize(..vocabulary)).chain([vocabulary - 1]) {
        words[token / 32] |= 1 << (token % 32);
    }
    Some(words)
}
