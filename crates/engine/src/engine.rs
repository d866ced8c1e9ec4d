//! A scheduler joined to a cache, and to a compiled program for each variant of a model.

use quantmill_graph::{Executable, KernelTime, Limits, NO_TOKEN, Program, RANKED_TOKENS};
use quantmill_models::{Head, LoadedModel, Variant};

use crate::{Error, Event, Goal, Job, Overlay, Request, RequestId, Result, Scheduler, Steering};

/// Runs requests on a model, a step at a time.
pub struct Engine {
    scheduler: Scheduler,
    /// The names of the skills, and the names and digests of the adapters.
    skills: Vec<String>,
    adapters: Vec<(String, u64)>,
    variants: Vec<Variant>,
    /// One for each variant.
    executables: Vec<Box<dyn Executable>>,
    /// Which of them ran the last step.
    last: usize,
    /// That step's token for each output row.
    results: Vec<u32>,
    /// The requests of the last step that failed.
    failed: Vec<RequestId>,
    head: Head,
    limits: Limits,
    vocabulary: usize,
    /// That of the base model.
    program: Program,
}

impl Engine {
    /// Allocates the KV cache, and compiles each variant of the model over it. The weights stay
    /// shared with `model`.
    pub fn new(model: &LoadedModel, job: &Job) -> Result<Self> {
        let (architecture, device) = (model.architecture(), model.device());
        let limits = job.limits(architecture, device.caps())?;
        let scheduler = Scheduler::new(limits, architecture.window(), job.cache_tokens);
        let cache = model.kv_cache(scheduler.load().pages, job.precision)?;
        let (variants, mut executables) = (model.variants(), vec![]);
        let program = |variant| model.program(job.head, variant, &cache);
        for &variant in &variants {
            executables.push(device.compile(&program(variant)?, limits)?);
        }
        Ok(Self {
            scheduler,
            skills: model.skills().map(String::from).collect(),
            adapters: model.adapters().iter().map(|it| (it.name.clone(), it.digest)).collect(),
            variants,
            executables,
            last: 0,
            results: vec![],
            failed: vec![],
            head: job.head,
            limits,
            vocabulary: architecture.vocabulary(),
            program: program(Variant::default())?,
        })
    }

    /// The overlay with the skill and the adapter of these names.
    pub fn overlay(&self, skill: Option<&str>, adapter: Option<&str>) -> Result<Overlay> {
        let find = |kind: &str, name: &str, known: Vec<&str>| {
            known.iter().position(|&it| it == name).ok_or_else(|| {
                let known = if known.is_empty() { "none".into() } else { known.join(", ") };
                Error::Request(format!("no {kind} `{name}` is loaded; these are: {known}"))
            })
        };
        let skills = self.skills.iter().map(String::as_str).collect();
        let adapters = self.adapters.iter().map(|it| it.0.as_str()).collect();
        let skill = skill.map(|name| find("skill", name, skills)).transpose()?;
        let adapter = adapter.map(|name| find("adapter", name, adapters)).transpose()?;
        Ok(self.overlay_of(skill, adapter))
    }

    /// Each skill and each adapter on its own, with its name.
    pub fn overlays(&self) -> impl Iterator<Item = (String, Overlay)> {
        let skills =
            self.skills.iter().zip(0..).map(|(id, at)| (id, self.overlay_of(Some(at), None)));
        let adapters =
            self.adapters.iter().zip(0..).map(|(it, at)| (&it.0, self.overlay_of(None, Some(at))));
        skills.chain(adapters).map(|(name, overlay)| (name.clone(), overlay))
    }

    fn overlay_of(&self, skill: Option<usize>, adapter: Option<usize>) -> Overlay {
        let index_of =
            |adapter| self.variants.iter().position(|&it| it == Variant { skill, adapter });
        // An adapter without saved modules runs in the variant that has none.
        let overlay = Overlay::skill(index_of(adapter).or(index_of(None)).unwrap_or_default());
        adapter.map_or(overlay, |id| overlay.with_adapter(id as u32, self.adapters[id].1))
    }

    /// The program of a step, for working out what it costs.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The largest step.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// How many tokens the model has.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// Takes on a request, unless it could fail a step that others share.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        let suits = match &request.goal {
            Goal::Generate(how) if how.steering != Steering::default() => {
                self.head == Head::Steered
            }
            Goal::Generate(_) => !self.scores_rows(),
            Goal::Score { .. } => self.scores_rows(),
        };
        if !suits || request.overlay.skill >= self.executables.len() {
            return Err(Error::Request("this engine was not built for such a request".into()));
        }
        request.check(self.limits.context, self.vocabulary)?;
        Ok(self.scheduler.submit(request))
    }

    /// For cancelling and guiding, and for asking how requests are doing.
    pub fn scheduler(&mut self) -> &mut Scheduler {
        &mut self.scheduler
    }

    /// Runs one step, if any request can go on, and returns an event for each of its output rows.
    /// An error is the device's: it ends the step's requests and empties the cache.
    pub fn step(&mut self) -> Result<&[Event]> {
        self.advance(None)
    }

    /// The same, and appends the time of each kernel to `times`.
    pub fn profiled_step(&mut self, times: &mut Vec<KernelTime>) -> Result<&[Event]> {
        self.advance(Some(times))
    }

    /// The requests that the last error of a step ended.
    pub fn failed_requests(&self) -> &[RequestId] {
        &self.failed
    }

    /// The log-probabilities or logits of the last step, in the order of its events.
    pub fn scores(&self) -> &[f32] {
        self.executables[self.last].floats(0)
    }

    /// For an event of the last step whose request is [`Steering::ranked`]: its token, then the
    /// likeliest ones, each with its log-probability before any steering or temperature.
    pub fn ranking(&self, event: usize) -> impl Iterator<Item = (u32, f32)> {
        let (executable, row) = (&self.executables[self.last], event * RANKED_TOKENS);
        let pairs = executable.output(1)[row..].iter().zip(&executable.floats(2)[row..]);
        let pairs = pairs.take(RANKED_TOKENS).map(|(&id, &log_prob)| (id, log_prob));
        pairs.take_while(|&(id, _)| id != NO_TOKEN)
    }

    /// For each mixture, the experts that the last step picked, under [`Head::SampleWithRoutes`].
    pub fn routes(&self) -> impl Iterator<Item = &[u32]> {
        (1..self.program.outputs().len()).map(|index| self.executables[self.last].output(index))
    }

    fn advance(&mut self, times: Option<&mut Vec<KernelTime>>) -> Result<&[Event]> {
        if let Err(error) = self.run(times) {
            self.failed = self.scheduler.fail();
            return Err(error);
        }
        Ok(self.scheduler.complete(&self.results))
    }

    fn run(&mut self, times: Option<&mut Vec<KernelTime>>) -> Result<()> {
        let scores_rows = self.scores_rows();
        let (skill, batch) = self.scheduler.plan();
        self.results.clear();
        if batch.tokens.is_empty() {
            return Ok(());
        }
        self.last = skill;
        let executable = &mut self.executables[skill];
        if let Some(times) = times {
            // A step can be repeated: it writes the same keys and values to the same places.
            times.extend(executable.profile(batch, &[])?);
        }
        executable.run(batch, &[])?;
        if scores_rows {
            let width = if self.head == Head::Logits { self.vocabulary } else { 1 };
            let rows = executable.floats(0).chunks(width).zip(&batch.outputs);
            self.results.extend(rows.map(|(scores, output)| {
                if scores.iter().all(|score| score.is_finite()) { output.target } else { NO_TOKEN }
            }));
        } else {
            self.results.extend(executable.output(0));
        }
        Ok(())
    }

    fn scores_rows(&self) -> bool {
        matches!(self.head, Head::LogProb | Head::Logits)
    }
}
