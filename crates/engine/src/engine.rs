//! A scheduler joined to one compiled program and its cache.

use quantmill_graph::{Executable, KernelTime, NO_TOKEN};
use quantmill_models::{Decoder, Head};

use crate::pages::Pools;
use crate::{Error, Event, Goal, Job, Request, RequestId, Result, Scheduler};

/// Runs requests on a model, a step at a time.
pub struct Engine {
    scheduler: Scheduler,
    executable: Box<dyn Executable>,
    head: Head,
    vocabulary: usize,
    output_count: usize,
}

impl Engine {
    /// Allocates the cache and compiles the model. The weights stay shared with `decoder`.
    pub fn new(decoder: &Decoder, job: &Job) -> Result<Self> {
        let (config, device) = (decoder.config(), decoder.device());
        let limits = job.limits(config, device.caps())?;
        let caches = decoder.caches(Pools::counts(limits, config.window), job.precision)?;
        let program = decoder.program(job.head, &caches)?;
        Ok(Self {
            scheduler: Scheduler::new(limits, config.window),
            executable: device.compile(&program, limits)?,
            head: job.head,
            vocabulary: config.vocabulary,
            output_count: program.outputs().len(),
        })
    }

    /// Takes on a request, unless it could fail a step that others share.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        if matches!(request.goal, Goal::Generate(_)) != self.samples() {
            return Err(Error::Request(format!("this engine was built for {:?}", self.head)));
        }
        let size = self.vocabulary;
        if let Some(id) = request.prompt.iter().find(|&&id| id as usize >= size) {
            return Err(Error::Request(format!("token {id} is outside the model's {size} tokens")));
        }
        self.scheduler.submit(request)
    }

    /// For cancelling, and for asking how requests are doing.
    pub fn scheduler(&mut self) -> &mut Scheduler {
        &mut self.scheduler
    }

    /// Runs one step, and returns an event for each of its output rows. A failure ends every
    /// request and empties the cache.
    pub fn step(&mut self) -> Result<&[Event]> {
        self.advance(None)
    }

    /// The same, and appends the time of each kernel to `times`.
    pub fn profiled_step(&mut self, times: &mut Vec<KernelTime>) -> Result<&[Event]> {
        self.advance(Some(times))
    }

    /// The log-probabilities or logits of the last step, in the order of its events.
    pub fn scores(&self) -> &[f32] {
        self.executable.floats(0)
    }

    /// For each mixture, the experts that the last step picked, under [`Head::SampleWithRoutes`].
    pub fn routes(&self) -> impl Iterator<Item = &[u32]> {
        (1..self.output_count).map(|index| self.executable.output(index))
    }

    fn advance(&mut self, times: Option<&mut Vec<KernelTime>>) -> Result<&[Event]> {
        if self.scheduler.is_idle() {
            return Ok(&[]);
        }
        if let Err(error) = self.run(times) {
            self.scheduler.reset();
            return Err(error);
        }
        Ok(self.scheduler.complete(self.executable.output(0)))
    }

    fn run(&mut self, times: Option<&mut Vec<KernelTime>>) -> Result<()> {
        let batch = self.scheduler.plan();
        if let Some(times) = times {
            // A step can be repeated: it writes the same keys and values to the same places.
            times.extend(self.executable.profile(batch, &[])?);
        }
        self.executable.run(batch, &[])?;
        let sound = if self.samples() {
            !self.executable.output(0).contains(&NO_TOKEN)
        } else {
            self.scores().iter().all(|score| score.is_finite())
        };
        if sound { Ok(()) } else { Err(Error::NotFinite) }
    }

    fn samples(&self) -> bool {
        matches!(self.head, Head::Sample | Head::SampleWithRoutes | Head::Steered)
    }
}
