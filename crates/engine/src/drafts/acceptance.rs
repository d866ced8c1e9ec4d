//! Learns how often a drafting model is right, for each request.
//!
//! A request whose drafts fail stops drafting, and so would never learn that they have become
//! right. It therefore tries one draft after a pause, which doubles each time that this fails.

use std::collections::HashMap;

use crate::RequestId;

/// The rate that is assumed before any draft has been seen, and for a draft after a pause.
const FIRST_RATE: f32 = 0.7;

/// A request's rate is the mean of its outcomes, until it is a moving average over the larger of
/// these counts. The rate that it starts from weighs as the smaller.
const OUTCOMES: [f32; 2] = [4.0, 16.0];

/// The rate of all requests is a moving average over this many outcomes.
const SHARED_OUTCOMES: f32 = 32.0;

/// The pause in tokens: after a right draft, at first, and at most.
const PAUSES: [usize; 3] = [2, 16, 128];

#[derive(Debug)]
pub struct Acceptance {
    /// The rate of all requests, which a new one starts from.
    shared_rate: f32,
    requests: HashMap<RequestId, Record>,
}

#[derive(Debug)]
struct Record {
    /// The chance that a draft is right if those before it are.
    rate: f32,
    outcomes: f32,
    /// Its last drafts, until they have been judged.
    drafts: Vec<u32>,
    /// That of the first of those, or else where its pause began.
    position: usize,
    pause: usize,
}

impl Acceptance {
    pub fn new() -> Self {
        Self { shared_rate: FIRST_RATE, requests: HashMap::new() }
    }

    /// As in [`super::Drafter::chances`].
    pub fn chances(&mut self, request: RequestId, tokens: &[u32], most: usize) -> Vec<f32> {
        let record = self.requests.entry(request).or_insert_with(|| Record {
            rate: self.shared_rate,
            outcomes: OUTCOMES[0],
            drafts: vec![],
            position: tokens.len(),
            pause: PAUSES[1],
        });
        if tokens.len() > record.position && !record.drafts.is_empty() {
            let written = &tokens[std::mem::replace(&mut record.position, tokens.len())..];
            for (draft, &token) in record.drafts.drain(..).zip(written) {
                let outcome = f32::from(draft == token);
                record.outcomes = (record.outcomes + 1.0).min(OUTCOMES[1]);
                record.rate += (outcome - record.rate) / record.outcomes;
                self.shared_rate += (outcome - self.shared_rate) / SHARED_OUTCOMES;
                if draft != token {
                    break;
                }
                record.pause = PAUSES[0];
            }
        }
        let has_paused = tokens.len() >= record.position + record.pause;
        let first = if has_paused { record.rate.max(FIRST_RATE) } else { record.rate };
        let chances = std::iter::successors(Some(first), |chance| Some(chance * record.rate));
        chances.take(most).collect()
    }

    /// Remembers the drafts that follow the first `position` tokens of a request.
    pub fn expect(&mut self, request: RequestId, position: usize, drafts: &[u32]) {
        let Some(record) = self.requests.get_mut(&request) else { return };
        if position >= record.position + record.pause {
            record.pause = (2 * record.pause).min(PAUSES[2]);
        }
        (record.position, record.drafts) = (position, drafts.into());
    }

    pub fn forget(&mut self, request: RequestId) {
        self.requests.remove(&request);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The positions at which a request drafts, if it needs this chance and drafts are right from
    /// some position on.
    fn drafting_positions(acceptance: &mut Acceptance, id: u64, right_from: usize) -> Vec<usize> {
        let (id, mut positions) = (RequestId(id), vec![]);
        for position in 1..400 {
            if acceptance.chances(id, &vec![1; position], 1)[0] > 0.25 {
                acceptance.expect(id, position, &[u32::from(position >= right_from)]);
                positions.push(position);
            }
        }
        positions
    }

    #[test]
    fn drafts_that_fail_become_rare_and_return_once_they_are_right() {
        let mut acceptance = Acceptance::new();
        let failing = drafting_positions(&mut acceptance, 0, usize::MAX);
        assert_eq!(failing, [1, 2, 3, 4, 5, 6, 7, 8, 25, 58, 123, 252, 381]);
        (1..4).for_each(|id| _ = drafting_positions(&mut acceptance, id, usize::MAX));
        let recovering = drafting_positions(&mut acceptance, 4, 100);
        assert_eq!(recovering[..3], [17, 50, 115]);
        assert!(recovering.len() > 270);
    }
}
