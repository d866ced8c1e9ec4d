//! A step that serves no request, to learn whether a device still works.

use crate::{Adaptation, Engine, Error, GenerationConfig, LogitProcessing, Request, RequestKind};

impl Engine {
    /// Whether the driver fails even a step of one token. Call this only straight after a step has
    /// failed, while the KV cache is empty, and only on an engine that samples. Waiting requests
    /// keep their places in the queue.
    pub fn device_is_lost(&mut self) -> bool {
        let kind = RequestKind::Generate(GenerationConfig {
            max_tokens: 1,
            sampling: GenerationConfig::DEFAULT_SAMPLING,
            seed: 0,
            end_tokens: vec![],
            processing: LogitProcessing::default(),
        });
        let empty = self.scheduler().empty_copy();
        let queue = std::mem::replace(self.scheduler(), empty);
        let submitted = self.submit(Request::new(vec![0], kind, Adaptation::BASE));
        let outcome = submitted.and_then(|_| self.step().map(drop));
        *self.scheduler() = queue;
        matches!(outcome, Err(Error::Graph(quantmill_graph::Error::Device { .. })))
    }
}
