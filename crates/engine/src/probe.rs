//! A step that serves no request, to learn whether a device still works.

use quantmill_graph::{self as graph, Batch, Builder, Device, Limits, Precision};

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
        matches!(outcome, Err(Error::Graph(graph::Error::Device { .. })))
    }
}

/// Whether `error` comes from a device whose driver now fails even the sum of two numbers. This is for
/// models that keep nothing between steps.
pub fn is_device_lost(device: &dyn Device, error: &Error) -> bool {
    let add = || {
        let mut builder = Builder::new(Precision::Exact);
        let input = builder.input(1)?;
        let sum = builder.add(input, input, 1.0)?;
        builder.output(sum)?;
        device.compile(&builder.finish(), Limits::rows(1))?.run(&Batch::of_rows(1), &[&[1.0]])
    };
    let (Error::Graph(error) | Error::Model(quantmill_models::Error::Graph(error))) = error else {
        return false;
    };
    let is_drivers = |error: &graph::Error| matches!(error, graph::Error::Device { .. });
    is_drivers(error) && add().as_ref().is_err_and(is_drivers)
}
