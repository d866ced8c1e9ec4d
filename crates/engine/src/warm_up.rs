//! A GPU prepares its kernels for each size of step when it first meets one, which takes seconds.

use crate::{Engine, Generation, Goal, Overlay, Request, Result, Steering};

impl Engine {
    /// Runs prompts and batches of every order of size, so that no request waits for that. The
    /// engine must be idle and must sample. Its cache is left empty.
    pub fn warm_up(&mut self, overlay: Overlay) -> Result<()> {
        let limits = self.limits();
        let sizes = |most: usize| (0..=most.ilog2() + 1).map(move |power| most.min(1 << power));
        let prompts = sizes(limits.tokens.min(limits.context)).map(|tokens| (1, tokens));
        for (requests, tokens) in prompts.chain(sizes(limits.sequences).map(|count| (count, 1))) {
            let goal = Goal::Generate(Generation {
                max_tokens: 1,
                sampling: Generation::USUAL_SAMPLING,
                seed: 0,
                end_tokens: vec![],
                steering: Steering::default(),
            });
            let request = Request { prompt: vec![0; tokens], goal, overlay };
            (0..requests).try_for_each(|_| self.submit(request.clone()).map(drop))?;
            self.step()?;
            self.scheduler().reset();
        }
        Ok(())
    }
}
