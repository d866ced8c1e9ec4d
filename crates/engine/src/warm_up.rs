//! Steps that answer no request: to prepare kernels, and to learn whether a device still works.

use crate::{Engine, Error, Generation, Goal, Overlay, Request, Result, Steering};

impl Engine {
    /// Runs prompts and batches of every order of size. A GPU prepares its kernels for each size of
    /// step when it first meets one, which takes seconds, and no request should wait for that. The
    /// engine must be idle and must sample. Its cache is left empty.
    pub fn warm_up(&mut self, overlay: Overlay) -> Result<()> {
        let limits = self.limits();
        let sizes = |most: usize| (0..=most.ilog2() + 1).map(move |power| most.min(1 << power));
        let prompts = sizes(limits.tokens.min(limits.context)).map(|tokens| (1, tokens));
        for (requests, tokens) in prompts.chain(sizes(limits.sequences).map(|count| (count, 1))) {
            (0..requests).try_for_each(|_| self.submit(dummy(tokens, overlay)).map(drop))?;
            self.step()?;
            self.scheduler().reset();
        }
        Ok(())
    }

    /// Whether the driver fails even a step of one token. Ask only straight after a step's error,
    /// while the cache is empty. The engine must sample. Waiting requests keep their places.
    pub fn device_is_lost(&mut self) -> bool {
        let empty = self.scheduler().empty_copy();
        let queue = std::mem::replace(self.scheduler(), empty);
        let outcome = self.submit(dummy(1, Overlay::BASE)).and_then(|_| self.step().map(drop));
        *self.scheduler() = queue;
        matches!(outcome, Err(Error::Graph(quantmill_graph::Error::Device { .. })))
    }
}

/// A request for one token, after a prompt of this length.
fn dummy(tokens: usize, overlay: Overlay) -> Request {
    let goal = Goal::Generate(Generation {
        max_tokens: 1,
        sampling: Generation::USUAL_SAMPLING,
        seed: 0,
        end_tokens: vec![],
        steering: Steering::default(),
    });
    Request::new(vec![0; tokens], goal, overlay)
}
