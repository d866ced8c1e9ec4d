//! From logits to a token, and to tokens' log-probabilities.

use quantmill_graph::{Error, LogitEdits, NO_TOKEN, Result, Sampling, TOP_LOG_PROBS_WIDTH, Value};

use super::{Lowering, THREADS};
use crate::launch::Launch;

/// Ids are compared as f32.
const MAX_VOCABULARY: usize = 1 << f32::MANTISSA_DIGITS;

impl Lowering<'_> {
    pub(super) fn process_logits(&mut self, logits: Value, output: Value) -> Result<()> {
        let (vocabulary, elements) = (self.width(logits), self.rows * self.width(logits));
        let launch = (self.launch("process_logits", THREADS).with("VOCABULARY", vocabulary))
            .with("FORBIDDEN", LogitEdits::FORBIDDEN)
            .bind("logits", &self.value(logits)?)
            .bind("output", &self.value(output)?)
            .groups(elements.div_ceil(THREADS));
        self.push(launch.work(vocabulary, 8 * elements, 0))
    }

    pub(super) fn sample(&mut self, logits: Value, output: Value) -> Result<()> {
        let launch = self.over_logits("sample", logits)?.with("NOISE_RANGE", Sampling::NOISE_RANGE);
        let candidates = self.temporary("sampling candidates", self.rows * self.width(logits))?;
        self.push(launch.bind("candidates", &candidates).bind("output", &self.value(output)?))
    }

    pub(super) fn log_prob(&mut self, logits: Value, output: Value) -> Result<()> {
        self.push(self.over_logits("log_prob", logits)?.bind("output", &self.value(output)?))
    }

    pub(super) fn top_log_probs(
        &mut self,
        logits: Value,
        sampled: Value,
        [ids, log_probs]: [Value; 2],
    ) -> Result<()> {
        let launch = (self
            .over_logits("top_log_probs", logits)?
            .with("TOP_LOG_PROBS_WIDTH", TOP_LOG_PROBS_WIDTH))
        .bind("sampled", &self.value(sampled)?)
        .bind("ids", &self.value(ids)?)
        .bind("log_probs", &self.value(log_probs)?);
        self.push(launch)
    }

    /// Starts a launch that includes `logits.wgsl`.
    fn over_logits(&self, file: &'static str, logits: Value) -> Result<Launch> {
        let (size, limit) = (self.width(logits), MAX_VOCABULARY);
        if size > limit {
            return Err(Error::TooLarge { what: "the vocabulary".into(), size, limit });
        }
        Ok((self.reducing(file, self.max_threads()).with("VOCABULARY", size))
            .with("NO_TOKEN", NO_TOKEN as usize)
            .bind("logits", &self.value(logits)?)
            .groups(self.rows)
            .work(size, 4 * self.rows * size, 0))
    }
}
