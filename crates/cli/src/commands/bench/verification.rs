//! The cost of steps that verify drafts, whatever becomes of those.

use std::time::Instant;

use anyhow::{Result, ensure};
use quantmill::internal::engine::{DraftRequest, Drafter, Engine, Speculation};
use quantmill::internal::graph::Batch;

use super::workload::{Run, Workload};

/// Drafts a request's own first tokens. They take no time, and are as good as always wrong.
#[derive(Debug)]
struct FreeDrafts;

impl Drafter for FreeDrafts {
    fn draft(
        &mut self,
        _: &Batch,
        _: &[u32],
        requests: &mut [DraftRequest],
    ) -> quantmill::internal::engine::Result<()> {
        for DraftRequest { tokens, count, drafts, .. } in requests {
            drafts.extend(tokens.iter().cycle().take(*count));
        }
        Ok(())
    }
}

/// Makes every step bring this many drafts for each sequence, without a drafter's cost.
pub fn draft_for_free(engine: &mut Engine, tokens: usize) {
    let drafter = Box::new(FreeDrafts);
    engine.scheduler().speculate(Speculation { drafter, tokens, costs: None });
}

/// Times the steps of a prepared test, each with the drafting that follows it.
pub fn time_steps(engine: &mut Engine, test: Workload) -> Result<Run> {
    // Skip two steps without drafts: the first, and the one that a GPU has queued behind it.
    (0..2).try_for_each(|_| engine.step().map(drop))?;
    let (drafted, start) = (engine.scheduler().stats().drafts.drafted, Instant::now());
    (0..test.tokens).try_for_each(|_| engine.step().map(drop))?;
    let seconds = start.elapsed().as_secs_f64();
    let found = engine.scheduler().stats().drafts.drafted - drafted;
    let wanted = test.token_count() * test.drafts;
    ensure!(found == wanted, "{test} needs {wanted} drafts, but its steps had room for {found}");
    Ok(Run { seconds, steps: test.tokens })
}
