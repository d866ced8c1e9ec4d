//! From logits to a token, or to a token's log-probability.

use quantmill_graph::{Error, NO_TOKEN, Result, Sampling, Value};

use super::Lowering;
use crate::launch::Launch;

/// Ids are compared as f32.
const MAX_VOCABULARY: usize = 1 << f32::MANTISSA_DIGITS;

impl Lowering<'_> {
    pub(super) fn sample(&mut self, logits: Value, output: Value) -> Result<()> {
        let (size, limit) = (self.width(logits), MAX_VOCABULARY);
        if size > limit {
            return Err(Error::TooLarge { what: "the vocabulary".into(), size, limit });
        }
        let candidates = self.temporary("sampling candidates", self.rows * size)?;
        let launch = self.over_logits("sample", logits, output)?.bind("candidates", &candidates);
        self.push(launch.with("REACH", Sampling::REACH).with("NO_TOKEN", NO_TOKEN as usize))
    }

    pub(super) fn log_prob(&mut self, logits: Value, output: Value) -> Result<()> {
        self.push(self.over_logits("log_prob", logits, output)?)
    }

    fn over_logits(&self, file: &'static str, logits: Value, output: Value) -> Result<Launch> {
        let vocabulary = self.width(logits);
        Ok((self.reducing(file, self.max_threads()).with("VOCABULARY", vocabulary))
            .bind("logits", &self.value(logits)?)
            .bind("output", &self.value(output)?)
            .groups(self.rows)
            .work(vocabulary, 4 * self.rows * vocabulary, 0))
    }
}
