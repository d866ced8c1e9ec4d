//! One workload, from its name to its requests and their cost.

use std::fmt;
use std::time::Instant;

use anyhow::Result;
use quantmill::ModelOptions;
use quantmill::internal::engine::{
    Engine, EngineConfig, GenerationConfig, LogitProcessing, Request, RequestKind,
};
use quantmill::internal::graph::{Batch, Program, RowSlots, Rows, Sequence, StateSlots};
use quantmill::internal::models::Head;

use crate::adaptations::AdaptationFlags;

/// A benchmark of a language model, such as `pp512`, `tg32x8@1024` or `tg64+3`.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// Whether it times decode rather than prefill.
    pub generates: bool,
    /// Timed tokens in each sequence, or with `drafts`, timed steps.
    pub tokens: usize,
    pub sequences: usize,
    /// How many drafts each sequence brings to every step. With 0, that is left to `--draft`.
    pub drafts: usize,
    /// The tokens that each sequence has in the KV cache before the timing starts.
    pub depth: usize,
}

pub struct Run {
    pub seconds: f64,
    pub steps: usize,
}

impl Workload {
    /// What is timed when no test is named.
    pub const DEFAULTS: [Self; 2] = [
        Self { generates: false, tokens: 512, sequences: 1, drafts: 0, depth: 0 },
        Self { generates: true, tokens: 128, sequences: 1, drafts: 0, depth: 0 },
    ];

    pub fn parse(name: &str) -> Option<Self> {
        let count = |digits: &str| digits.parse::<u32>().ok().map(|count| count as usize);
        let (kind, rest) = name.split_at_checked(2).filter(|it| ["pp", "tg"].contains(&it.0))?;
        let (rest, depth) = rest.split_once('@').unwrap_or((rest, "0"));
        let (rest, drafts) = rest.split_once('+').unwrap_or((rest, "0"));
        let (tokens, sequences) = rest.split_once('x').unwrap_or((rest, "1"));
        let (tokens, sequences, depth) = (count(tokens)?, count(sequences)?, count(depth)?);
        let (generates, drafts) = (kind == "tg", count(drafts)?);
        let is_valid = tokens > 0 && sequences > 0 && (generates || drafts == 0);
        is_valid.then_some(Self { generates, tokens, sequences, drafts, depth })
    }

    /// The tokens that each sequence has room for. A test of drafts starts with two untimed
    /// steps, and all its drafts may be accepted.
    fn room(self) -> usize {
        if self.drafts == 0 {
            self.tokens
        } else {
            (self.tokens + 2).saturating_mul(self.drafts + 1)
        }
    }

    /// The KV cache holds every sequence in full, so that a test never times a preemption. There
    /// are no branch points, so that no prefill is split for a snapshot.
    pub fn config(self, options: &ModelOptions) -> EngineConfig {
        let context = self.room().saturating_add(self.depth + usize::from(self.generates));
        EngineConfig {
            cache_type: options.cache_type,
            draft: options.draft,
            draft_tokens: options.draft_tokens,
            sequences: self.sequences,
            cache_tokens: Some(usize::MAX),
            branch_points: Some(0),
            ..EngineConfig::new(Head::Sample, options.precision, context)
        }
    }

    pub fn token_count(self) -> usize {
        self.tokens * self.sequences
    }

    /// Empties the KV cache, fills it to the test's depth, and submits the requests that are timed.
    pub fn prepare(
        self,
        engine: &mut Engine,
        rng: &mut fastrand::Rng,
        adaptations: &AdaptationFlags,
    ) -> Result<()> {
        let vocabulary = engine.vocabulary();
        let (uncached, max_tokens) =
            if self.generates { (1, self.room()) } else { (self.tokens, 1) };
        let mut prompt =
            || (0..self.depth + uncached).map(|_| rng.u32(..vocabulary as u32)).collect();
        let prompts: Vec<Vec<u32>> = (0..self.sequences).map(|_| prompt()).collect();
        let mut submit =
            |engine: &mut Engine, sequence, prompt: &[u32], max_tokens, generated| -> Result<()> {
                let (sampling, seed) = (GenerationConfig::DEFAULT_SAMPLING, rng.u64(..));
                let kind = RequestKind::Generate(GenerationConfig {
                    max_tokens,
                    sampling,
                    seed,
                    end_tokens: vec![],
                    processing: LogitProcessing::default(),
                });
                let adaptation = engine.adaptation(None, adaptations.of_sequence(sequence))?;
                let request =
                    Request { generated, ..Request::new(prompt.into(), kind, adaptation) };
                Ok(engine.submit(request).map(drop)?)
            };
        engine.scheduler().reset();
        if self.depth > 0 {
            for (sequence, prompt) in prompts.iter().enumerate() {
                submit(engine, sequence, &prompt[..self.depth], 1, 0)?;
            }
            finish(engine)?;
        }
        (0..).zip(&prompts).try_for_each(|(sequence, prompt)| {
            submit(engine, sequence, prompt, max_tokens, self.generates.into())
        })
    }

    /// The minimum memory traffic in bytes, and the FLOPs, of one run that takes `steps` steps.
    pub fn cost(self, program: &Program, steps: usize, experts: f64) -> (f64, f64) {
        // Decode reads the KV cache again for each token, but prefill needs to read it only once.
        let (passes, outputs) = (if self.generates { self.tokens } else { 1 }, 1 + self.drafts);
        let rows = if self.generates { outputs } else { self.tokens };
        // Each pass reads the recurrent state, and writes it for each row that wants a result.
        let mut state_bytes = passes * (1 + outputs) * program.slot_bytes();
        let state_flops: usize = program.recurrent_states().map(|state| state.row_flops).sum();
        let row_flops = program.matmul_flops(Rows::Tokens) + state_flops;
        let mut flops = passes * (rows * row_flops + outputs * program.matmul_flops(Rows::Outputs));
        for position in self.depth..self.depth + passes {
            for op in program.attention_ops() {
                // A layer that shares a KV cache attends only from the rows that want a result.
                let skipped =
                    if program[op.queries].rows == Rows::Outputs { rows - outputs } else { 0 };
                let sequence = Sequence {
                    rows: skipped..rows,
                    position: position + skipped,
                    tables: 0,
                    table_len: 0,
                    slots: StateSlots::default(),
                    row_slots: RowSlots::default(),
                };
                let (bytes, arithmetic) = op.layer.work(&Batch::default(), &sequence);
                (state_bytes, flops) = (state_bytes + bytes, flops + arithmetic);
            }
        }
        let weight_bytes = steps as f64 * program.weight_traffic(experts);
        (weight_bytes + (self.sequences * state_bytes) as f64, (self.sequences * flops) as f64)
    }
}

/// Times the steps until every request is over.
pub fn finish(engine: &mut Engine) -> Result<Run> {
    let (start, mut steps) = (Instant::now(), 0);
    while !engine.scheduler().is_idle() {
        engine.step()?;
        steps += 1;
    }
    Ok(Run { seconds: start.elapsed().as_secs_f64(), steps })
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut name = format!("{}{}", if self.generates { "tg" } else { "pp" }, self.tokens);
        if self.sequences > 1 {
            name += &format!("x{}", self.sequences);
        }
        if self.drafts > 0 {
            name += &format!("+{}", self.drafts);
        }
        if self.depth > 0 {
            name += &format!("@{}", self.depth);
        }
        f.pad(&name)
    }
}
