//! Gives an engine its drafter, and counts the memory that this takes.

use quantmill_graph::{Attention, Element, Limits, Program, Tensor, TensorSpec};
use quantmill_models::{DraftBlueprint, DraftKind, DraftSizes, Head, KvCaches, LoadedModel};

use super::acceptance::Acceptance;
use super::follower::DraftShape;
use super::model::ModelDrafter;
use super::{Drafter, Follower, NgramDrafter, Speculation, StepCosts};
use crate::{Bytes, Capacity, Draft, EngineConfig, Error, MemoryEstimate, Result};

/// An engine's drafting, while the engine is being built.
pub struct Drafting<'a> {
    model: &'a LoadedModel,
    config: &'a EngineConfig,
    plan: Plan,
    /// The drafting model if one is used, with the tensors that receive the target's hidden state:
    /// for each token, and for each output row.
    drafter: Option<(&'a DraftBlueprint, [Tensor; 2])>,
}

/// The sizes of a drafting model, which follow from its target's.
#[derive(Clone, Copy)]
struct Plan {
    /// Those of the target.
    limits: Limits,
    first_own_slot: usize,
    sizes: DraftSizes,
}

impl Plan {
    fn new(config: &EngineConfig, limits: Limits, capacity: &Capacity) -> Self {
        let EngineConfig { precision, cache_type, .. } = *config;
        let slots = capacity.slots.saturating_add(capacity.draft_slots.min(limits.sequences));
        let sizes = DraftSizes { pages: capacity.pages[0].1, slots, precision, cache_type };
        Self { limits, first_own_slot: capacity.slots, sizes }
    }

    fn follower_limits(self) -> Limits {
        Limits { outputs: 1, ..self.limits }
    }

    fn sampler_limits(self) -> Limits {
        let Limits { outputs, sequences, .. } = self.limits;
        Limits { tokens: outputs, outputs: sequences.min(outputs), ..self.limits }
    }

    /// The tensors of [`Drafting::drafter`], for a target of this width.
    fn hidden(self, kind: DraftKind, width: usize) -> [TensorSpec; 2] {
        let tokens = if kind == DraftKind::Mtp { self.limits.tokens } else { 1 };
        [tokens, self.limits.outputs].map(|rows| TensorSpec::floats(rows * width))
    }
}

impl<'a> Drafting<'a> {
    pub fn new(
        model: &'a LoadedModel,
        config: &'a EngineConfig,
        limits: Limits,
        capacity: &Capacity,
    ) -> Result<Self> {
        if config.draft == Draft::Model && model.drafter().is_none() {
            return Err(Error::NoDrafter);
        }
        let (plan, architecture) = (Plan::new(config, limits, capacity), model.architecture());
        let mut drafting = Self { model, config, plan, drafter: None };
        if let Some(drafter) = model.drafter().filter(|_| config.drafts_with_model()) {
            let specs = plan.hidden(drafter.kind, architecture.hidden());
            let [tokens, outputs] = specs.map(|spec| model.device().alloc(spec));
            drafting.drafter = Some((drafter, [tokens?, outputs?]));
        }
        Ok(drafting)
    }

    /// A step of the target, changed to leave what its drafter reads.
    pub fn tap(&self, step: Program) -> Result<Program> {
        match &self.drafter {
            Some((drafter, [tokens, outputs])) => Ok(drafter.tap(step, tokens, outputs)?),
            None => Ok(step),
        }
    }

    /// Loads and compiles any drafting model. The target's `step` runs over `cache`, and leaves its
    /// tokens in `sampled`.
    pub fn finish(
        &self,
        step: &Program,
        cache: &KvCaches,
        sampled: &Tensor,
    ) -> Result<(Option<Speculation>, Option<Follower>)> {
        let Self { model, plan, .. } = *self;
        let Some((blueprint, [of_tokens, of_outputs])) = &self.drafter else {
            return Ok((self.speculation(Box::new(NgramDrafter::default()), step, None), None));
        };
        let (device, kind) = (model.device(), blueprint.kind);
        let (loaded, steps_in_flight) =
            (blueprint.load(model, cache, plan.sizes)?, device.caps().steps_in_flight);
        let vocabulary = model.architecture().vocabulary();
        let own = blueprint.architecture();
        let embedded = if kind == DraftKind::Model { own.vocabulary() } else { vocabulary };
        let shape = DraftShape::new(own.body(), embedded);

        let mut follower = None;
        if kind != DraftKind::Assistant {
            let body = loaded.body(of_tokens, of_outputs)?.with_feedback(sampled)?;
            let executable = device.compile(&body, plan.follower_limits())?;
            follower = Some(Follower::new(kind, executable, shape, steps_in_flight));
        }
        let (samplers, limits) = (loaded.samplers(of_outputs)?, plan.sampler_limits());
        let drafts = device.alloc(TensorSpec { element: Element::U32, len: limits.outputs })?;
        let compile = |it: &Program| device.compile(&it.clone().with_feedback(&drafts)?, limits);
        let drafter = ModelDrafter {
            kind,
            executables: samplers.iter().map(compile).collect::<quantmill_graph::Result<_>>()?,
            shortlist: blueprint.shortlist,
            shape,
            vocabulary,
            first_own_slot: plan.first_own_slot,
            steps_in_flight,
            acceptance: Acceptance::new(),
        };
        Ok((self.speculation(Box::new(drafter), step, samplers.last()), follower))
    }

    /// `sampler` is the drafter's program, if it has one.
    fn speculation(
        &self,
        drafter: Box<dyn Drafter>,
        step: &Program,
        sampler: Option<&Program>,
    ) -> Option<Speculation> {
        let (config, architecture) = (self.config, self.model.architecture());
        let adapts = match config.draft {
            Draft::Model => config.draft_tokens.is_none(),
            other => other == Draft::Auto,
        };
        let top_k = architecture.experts().map_or(1, |(_, top_k)| top_k);
        let costs = adapts.then(|| StepCosts::of(step, top_k, sampler, self.model.device().caps()));
        let tokens = config.most_drafts(architecture.body());
        (tokens > 0).then_some(Speculation { drafter, tokens, costs })
    }
}

impl EngineConfig {
    /// What a drafting model adds to the memory of a target that has this width.
    pub(crate) fn drafter_memory(
        &self,
        drafter: &DraftBlueprint,
        width: usize,
        limits: Limits,
        capacity: &Capacity,
    ) -> Result<MemoryEstimate> {
        let (plan, body) = (Plan::new(self, limits, capacity), drafter.architecture().body());
        let sampler = drafter.architecture().program(Head::Sample)?;
        let mut scratch = 2 * sampler.scratch_bytes(plan.sampler_limits())?;
        if drafter.kind != DraftKind::Assistant {
            scratch += body.scratch_bytes(plan.follower_limits())?;
        }
        let hidden: usize = plan.hidden(drafter.kind, width).map(TensorSpec::bytes).iter().sum();
        Ok(MemoryEstimate {
            weights: Bytes(drafter.weight_bytes()?),
            kv_cache: Bytes(self.kv_bytes(body, |_: &Attention| plan.sizes.pages)),
            state: Bytes(body.slot_bytes().saturating_mul(plan.sizes.slots)),
            scratch: Bytes(scratch + hidden),
        })
    }
}
