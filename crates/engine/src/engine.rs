//! A scheduler joined to a cache, and to a compiled program for each variant of a model.

use std::sync::Arc;

use quantmill_graph::{
    Device, Element, Executable, KernelTime, Limits, NO_TOKEN, Program, TOP_LOG_PROBS_WIDTH,
    TensorSpec,
};
use quantmill_models::{Head, LoadedModel, Variant};

use crate::drafts::{Drafting, Follower};
use crate::saved_state::SavedState;
use crate::vision::{CachedTower, PictureReader};
use crate::{
    Adaptation, Adaptations, EngineConfig, Error, Event, Phases, Request, RequestId, RequestKind,
    Result, Scheduler,
};

/// Runs requests on a model, a step at a time.
pub struct Engine {
    scheduler: Scheduler,
    device: Arc<dyn Device>,
    adaptations: Adaptations,
    /// One for each variant.
    executables: Vec<Box<dyn Executable>>,
    /// Which of them has the steps in flight, or else ran the last one.
    last: usize,
    /// Runs with every step, if a drafting model has state of its own.
    follower: Option<Follower>,
    /// Both are there if the model reads pictures.
    tower: Option<CachedTower>,
    picture_reader: Option<PictureReader>,
    /// How many steps are in flight, and how many the device takes.
    in_flight: usize,
    steps_in_flight: usize,
    /// The last step's token for each output row.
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
    /// Allocates the KV cache and any recurrent state, and compiles each variant of the model over
    /// them. The weights stay shared with `model`, but those of a drafter are loaded now.
    pub fn new(model: &LoadedModel, config: &EngineConfig) -> Result<Self> {
        let (architecture, device) = (model.architecture(), model.device());
        let limits = config.limits(architecture, device.caps())?;
        let capacity = config.capacity(architecture.body(), limits);
        let model = &model.for_context(limits.context)?;
        let pages = Vec::from_iter(capacity.pages.iter().map(|&(_, count)| count));
        let cache = model.kv_cache(&pages, capacity.slots, config.precision, config.cache_type)?;
        let sampled = device.alloc(TensorSpec { element: Element::U32, len: limits.outputs })?;
        let (variants, mut executables) = (model.variants(), vec![]);
        let drafting = Drafting::new(model, config, limits, &capacity)?;
        let program = |variant| {
            drafting.tap(model.program(config.head, variant, &cache)?.with_feedback(&sampled)?)
        };
        for &variant in &variants {
            executables.push(device.compile(&program(variant)?, limits)?);
        }
        let mut scheduler = Scheduler::new(limits, capacity).with_phases(Phases::of(device.caps()));
        let program = program(Variant::default())?;
        let (speculation, follower) = drafting.finish(&program, &cache, &sampled)?;
        speculation.into_iter().for_each(|speculation| scheduler.speculate(speculation));
        let tower = model.tower();
        Ok(Self {
            scheduler,
            device: Arc::clone(device),
            adaptations: Adaptations::of(model),
            executables,
            last: 0,
            follower,
            tower: tower.map(|it| CachedTower::new(it.clone(), device.clone(), config.precision)),
            picture_reader: tower.map(|it| PictureReader::new(architecture, &it.tower.processor)),
            in_flight: 0,
            steps_in_flight: device.caps().steps_in_flight,
            results: vec![],
            failed: vec![],
            head: config.head,
            limits,
            vocabulary: architecture.vocabulary(),
            program,
        })
    }

    /// The adaptation with the skill and the adapter of these names.
    pub fn adaptation(&self, skill: Option<&str>, adapter: Option<&str>) -> Result<Adaptation> {
        self.adaptations.find(skill, adapter)
    }

    /// The skills and adapters that requests may choose.
    pub fn adaptations(&self) -> &Adaptations {
        &self.adaptations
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

    /// What prepares its pictures, if it has a vision tower.
    pub fn picture_reader(&self) -> Option<&PictureReader> {
        self.picture_reader.as_ref()
    }

    /// How many tiles of pictures its tower has encoded.
    pub fn encoded_tiles(&self) -> u64 {
        self.tower.as_ref().map_or(0, |tower| tower.encoded_tiles)
    }

    /// Takes on a request, unless it could fail a step that others share.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        let suits = match &request.kind {
            RequestKind::Generate(params) if params.processing.head() != Head::Sample => {
                self.head == Head::SampleProcessed
            }
            RequestKind::Generate(_) => !self.scores_rows(),
            RequestKind::Score { .. } => self.scores_rows(),
        };
        let lacks_tower = request.pictures.end() > 0 && self.tower.is_none();
        if !suits || lacks_tower || request.adaptation.variant >= self.executables.len() {
            return Err(Error::Request("this engine was not built for such a request".into()));
        }
        request.check(self.limits.context, self.vocabulary)?;
        if request.pictures.end() > 0 {
            self.adaptations.check_for_pictures(request.adaptation)?;
        }
        if let (rows, most) = (request.pictures.most_indivisible_rows(), self.limits.tokens)
            && rows > most
        {
            let problem =
                format!("a picture needs a step of {rows} tokens, and the most is {most}");
            return Err(Error::Request(problem));
        }
        Ok(self.scheduler.submit(request))
    }

    /// For cancelling and guiding, and for asking how requests are doing.
    pub fn scheduler(&mut self) -> &mut Scheduler {
        &mut self.scheduler
    }

    /// Compiles every kernel that a step can need. A GPU would otherwise do so when it first meets
    /// each size of step, which takes seconds.
    pub fn warm_up(&mut self) -> Result<()> {
        self.executables.iter_mut().try_for_each(|executable| executable.warm_up())?;
        self.follower.iter_mut().try_for_each(Follower::warm_up)?;
        self.tower.iter_mut().try_for_each(CachedTower::warm_up)?;
        self.scheduler.warm_up_drafter()
    }

    /// Completes one step, if any request can go on, and returns an event for each of its output
    /// rows but those of rejected drafts. On a GPU, the next step has usually been submitted by then,
    /// and runs while the caller deals with these. An error is the device's: it ends the requests of
    /// the steps in flight, and empties the KV cache.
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

    /// The log-probabilities or logits of the last step, by output row.
    pub fn scores(&self) -> &[f32] {
        self.executables[self.last].floats(0)
    }

    /// For an event of the last step whose request is [`crate::LogitProcessing::ranked`], or that scores
    /// a token of the prompt: its token, then the likeliest ones, each with its log-probability before
    /// any processing or temperature.
    pub fn ranking(&self, event: &Event) -> impl Iterator<Item = (u32, f32)> {
        let (executable, row) = (&self.executables[self.last], event.row * TOP_LOG_PROBS_WIDTH);
        let pairs = executable.output(1)[row..].iter().zip(&executable.floats(2)[row..]);
        let pairs = pairs.take(TOP_LOG_PROBS_WIDTH).map(|(&id, &log_prob)| (id, log_prob));
        pairs.take_while(|&(id, _)| id != NO_TOKEN)
    }

    /// For each mixture, the experts that the last step picked, under [`Head::SampleWithRoutes`].
    pub fn routes(&self) -> impl Iterator<Item = &[u32]> {
        (1..self.program.outputs().len()).map(|index| self.executables[self.last].output(index))
    }

    fn advance(&mut self, times: Option<&mut Vec<KernelTime>>) -> Result<&[Event]> {
        match self.run(times) {
            Ok(true) => Ok(self.scheduler.complete(&self.results)),
            Ok(false) => Ok(&[]),
            Err(error) => {
                // The first error is the one that tells the cause.
                (0..std::mem::take(&mut self.in_flight))
                    .for_each(|_| _ = self.executables[self.last].wait());
                self.failed = self.scheduler.fail();
                Err(error)
            }
        }
    }

    /// Fills the device's queue, then waits for the oldest step. Returns whether there was one.
    fn run(&mut self, mut times: Option<&mut Vec<KernelTime>>) -> Result<bool> {
        // Profiling repeats a step. That writes the same keys and values to the same places, but it
        // would replace the tokens that the step takes from the one before.
        let most = if times.is_some() { 1 } else { self.steps_in_flight };
        while self.in_flight < most
            && let Some((variant, _)) = self.scheduler.plan()
        {
            self.last = variant;
            let batch = self.scheduler.last_planned();
            let inputs = self.tower.as_mut().map_or(Ok(vec![]), |it| it.inputs(&self.scheduler))?;
            if let Some(times) = &mut times {
                let saved = SavedState::save(self.device.as_ref(), &self.program, batch)?;
                times.extend(self.executables[variant].profile(batch, &inputs)?);
                saved.restore(self.device.as_ref())?;
            }
            let executable = self.executables[variant].as_mut();
            match &mut self.follower {
                Some(follower) => follower.submit_with(executable, &inputs, &self.scheduler)?,
                None => executable.submit(batch, &inputs)?,
            }
            self.in_flight += 1;
        }
        // The drafter ran after the last step, whose tokens were good, so its error fails this one.
        self.scheduler.check_drafter()?;
        if self.in_flight == 0 {
            return Ok(false);
        }
        self.in_flight -= 1;
        self.executables[self.last].wait()?;
        self.read_results();
        Ok(true)
    }

    /// A scored row has no token, so its result only says whether its scores are finite.
    fn read_results(&mut self) {
        let executable = &self.executables[self.last];
        self.results.clear();
        if self.scores_rows() {
            let width = if self.head == Head::Logits { self.vocabulary } else { 1 };
            let result =
                |scores: &[f32]| if scores.iter().all(|it| it.is_finite()) { 0 } else { NO_TOKEN };
            self.results.extend(executable.floats(0).chunks(width).map(result));
        } else {
            self.results.extend(executable.output(0));
        }
    }

    fn scores_rows(&self) -> bool {
        matches!(self.head, Head::LogProb | Head::Logits)
    }
}
