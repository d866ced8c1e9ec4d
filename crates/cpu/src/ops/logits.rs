//! Logit processing, log-probabilities and top log-probabilities.

use quantmill_graph::{LogitBias, LogitEdits, NO_TOKEN, TOP_LOG_PROBS_WIDTH, Value};

use crate::isa::{Floats, Isa, LANES};
use crate::kernels::vector::{exp, finite_max};
use crate::memory::Disjoint;
use crate::step::{Step, row_of};

pub fn process_logits<I: Isa>(step: &Step<I>, logits: Value, out: &mut [f32]) {
    let (width, logits, batch) = (step.width(logits), step.read(logits), step.batch);
    step.for_rows(
        out,
        width,
        #[inline(always)]
        |row, out| {
            let edits = batch.outputs[row].edits;
            out.copy_from_slice(row_of(logits, width, row));
            for &LogitBias { token, amount, penalty } in batch.biases_of(edits) {
                let logit = &mut out[token as usize];
                *logit = amount + if *logit > 0.0 { *logit / penalty } else { *logit * penalty };
            }
            let mask = edits.mask.map_or(&[][..], |start| &batch.masks[start..]);
            for (logits, word) in out.chunks_mut(u32::BITS as usize).zip(mask) {
                for (bit, logit) in (0_u32..).zip(logits) {
                    *logit += if word >> bit & 1 == 0 { LogitEdits::FORBIDDEN } else { 0.0 };
                }
            }
        },
    );
}

pub fn log_prob<I: Isa>(step: &Step<I>, logits: Value, out: &mut [f32]) {
    let (isa, width, logits) = (step.isa, step.width(logits), step.read(logits));
    step.for_rows_with_cost(
        out,
        1,
        width,
        #[inline(always)]
        |row, out| {
            let softmax = LogSoftmax::new(isa, row_of(logits, width, row));
            out[0] = softmax.of(step.batch.outputs[row].target);
        },
    );
}

pub fn top_log_probs<I: Isa>(
    step: &Step<I>,
    [logits, sampled]: [Value; 2],
    ids: &mut [u32],
    log_probs: &mut [f32],
) {
    let (isa, width, outputs) = (step.isa, step.width(logits), &step.batch.outputs);
    let (logits, sampled) = (step.read(logits), step.read::<u32>(sampled));
    ids.fill(NO_TOKEN);
    log_probs.fill(0.0);
    if !outputs.iter().any(|output| output.top_log_probs) {
        return;
    }
    let log_probs = Disjoint::new(log_probs);
    step.for_rows_with_cost(
        ids,
        TOP_LOG_PROBS_WIDTH,
        width,
        #[inline(always)]
        |row, ids| {
            if !outputs[row].top_log_probs || sampled[row] == NO_TOKEN {
                return;
            }
            let logits = row_of(logits, width, row);
            let ids = &mut ids[..TOP_LOG_PROBS_WIDTH.min(1 + width)];
            ids[0] = sampled[row];
            top_ids(isa, logits, &mut ids[1..]);
            let (softmax, first) = (LogSoftmax::new(isa, logits), row * TOP_LOG_PROBS_WIDTH);
            // SAFETY: each row has places of its own.
            let log_probs = unsafe { log_probs.part(first..first + ids.len()) };
            log_probs.iter_mut().zip(ids).for_each(|(log_prob, id)| *log_prob = softmax.of(*id));
        },
    );
}

/// Fills `ids` with the tokens of the highest logits, the lowest id first on a tie.
#[inline(always)]
fn top_ids<I: Isa>(isa: I, logits: &[f32], ids: &mut [u32]) {
    let (last, mut threshold) = (ids.len() - 1, f32::NEG_INFINITY);
    for (index, chunk) in logits.chunks(LANES).enumerate() {
        if let Some(vector) = chunk.first_chunk()
            && isa.load(vector).max_lane() <= threshold
        {
            continue;
        }
        for (token, &logit) in (index * LANES..).zip(chunk) {
            if token <= last || logit > threshold {
                let place =
                    ids[..token.min(last)].partition_point(|&id| logits[id as usize] >= logit);
                ids.copy_within(place..last, place + 1);
                ids[place] = token as u32;
                if token >= last {
                    threshold = logits[ids[last] as usize];
                }
            }
        }
    }
}

/// The log-probabilities of a row, which are NaN unless all its logits are finite.
struct LogSoftmax<'a> {
    logits: &'a [f32],
    max: f32,
    /// The logarithm of the sum of `exp(logit - max)`.
    log_total: f32,
}

impl<'a> LogSoftmax<'a> {
    #[inline(always)]
    fn new<I: Isa>(isa: I, logits: &'a [f32]) -> Self {
        let max = finite_max(isa, logits).unwrap_or(f32::NAN);
        let (vectors, rest) = logits.as_chunks();
        let mut sums = isa.splat(0.0);
        for vector in vectors {
            sums = sums + exp(isa, isa.load(vector) - isa.splat(max));
        }
        let total = sums.sum() + rest.iter().map(|logit| (logit - max).exp()).sum::<f32>();
        Self { logits, max, log_total: total.ln() }
    }

    fn of(&self, token: u32) -> f32 {
        self.logits[token as usize] - self.max - self.log_total
    }
}
