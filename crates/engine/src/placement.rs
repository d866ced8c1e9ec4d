//! Decides how a model lies on a list of devices, and sizes its engines to match.

use std::fmt;
use std::sync::Arc;

use quantmill_graph::{Caps, Device};
use quantmill_models::{Parameter, ParameterKind};
use quantmill_placement::{
    Needs, Plan, Role, Share, Spread, WeightSize, layer_of, least_streamed_tokens,
    small_step_limits,
};

use crate::builder::size_on;
use crate::{Bytes, EngineBuilder, EngineConfig, Error, Result};

/// One part in this many of a GPU's budget is kept for what the estimates leave out.
const MARGIN: usize = 64;

/// While weights spill to the host, the sizes that a configuration leaves open may take one part in
/// this many of the GPUs' budgets from them.
const OPEN_SHARE: usize = 8;

/// Steps are shortened until their scratch takes at most one part in this many of a GPU's budget.
const SCRATCH_SHARE: usize = 4;
const LEAST_STEP_TOKENS: usize = 128;

/// The budget of a GPU that does not tell its memory.
const UNKNOWN_BUDGET: usize = usize::MAX >> 16;

/// Where a model is to be loaded.
pub struct Placement {
    /// One of the devices, or a spread over several.
    pub device: Arc<dyn Device>,
    /// The configurations that it was made for, with every open size fitted.
    pub configs: Vec<EngineConfig>,
    /// What each device holds. This is empty if one holds everything.
    pub shares: Vec<Share>,
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.shares.is_empty() {
            return write!(f, "{} holds everything", self.device.caps().id);
        }
        let shares = self.shares.iter().map(|Share { device, contents, bytes }| {
            format!("{device} holds {contents} ({})", Bytes(*bytes))
        });
        f.write_str(&Vec::from_iter(shares).join("; "))
    }
}

/// The devices of a spread, and what a plan may take of each.
struct Spreading<'a> {
    builder: &'a EngineBuilder,
    devices: &'a [Arc<dyn Device>],
    caps: Caps,
    budgets: Vec<usize>,
    weights: Vec<WeightSize>,
}

impl EngineBuilder {
    /// Places the model for each of `configs` in turn, without loading anything. The GPUs of a list
    /// share the layers. A processor comes last, and is used only if they cannot hold everything.
    pub fn place(
        &self,
        configs: &[EngineConfig],
        devices: &[Arc<dyn Device>],
    ) -> Result<Placement> {
        let gpus = match devices {
            [] => return Err(Error::Request("a model needs a device".into())),
            [gpus @ .., last] if !gpus.is_empty() && last.caps().id == "cpu" => gpus,
            all => all,
        };
        if let [only] = gpus {
            match configs.iter().map(|config| self.fit(config, only.as_ref())).collect() {
                Ok(configs) => {
                    return Ok(Placement { device: Arc::clone(only), configs, shares: vec![] });
                }
                Err(Error::DoesNotFit { .. }) if devices.len() > 1 => {}
                Err(error) => return Err(error),
            }
        }
        let budget = |gpu: &Arc<dyn Device>| {
            let bounds = [self.budget(gpu.as_ref()), gpu.free_memory(), Some(UNKNOWN_BUDGET)];
            bounds.into_iter().flatten().min().map_or(0, |budget| budget - budget / MARGIN)
        };
        let spreading = Spreading {
            builder: self,
            devices,
            caps: Spread::caps_of(devices),
            budgets: gpus.iter().map(budget).collect(),
            weights: self.weight_sizes(devices),
        };
        let configs = configs.iter().map(|it| spreading.fit(it)).collect::<Result<Vec<_>>>()?;
        let plan = spreading.plan(&configs)?;
        Ok(Placement { shares: plan.shares.clone(), device: Arc::new(plan.into_spread()), configs })
    }

    fn weight_sizes(&self, devices: &[Arc<dyn Device>]) -> Vec<WeightSize> {
        let (mut sizes, parameters) = (vec![], &self.blueprint.parameters);
        let head = parameters.get("output.weight").map(Parameter::name);
        for parameter in self.blueprint.all_parameters() {
            let role = match parameter.kind() {
                _ if Some(parameter.name()) == head => Role::Head,
                ParameterKind::Vector => continue,
                ParameterKind::Embedding => Role::Table,
                ParameterKind::Head => Role::Head,
                ParameterKind::Experts => Role::Experts,
                ParameterKind::Heads | ParameterKind::Projection | ParameterKind::Router => {
                    Role::Dense
                }
            };
            let bytes = devices.iter().map(|device| size_on(device.as_ref(), parameter)).collect();
            sizes.push(WeightSize { name: parameter.name().into(), role, bytes });
        }
        sizes
    }
}

impl Spreading<'_> {
    /// The configuration with no size left open.
    fn fit(&self, config: &EngineConfig) -> Result<EngineConfig> {
        let body = self.builder.blueprint.architecture.body();
        let config = self.with_short_enough_steps(*config)?;
        let least = self.plan(&[config.smallest(body)])?;
        let (budget, used) = (self.total_budget(), least.shares.iter().map(|it| it.bytes));
        let (headroom, most_spilled) = match least.spilled_bytes {
            0 => (budget.saturating_sub(used.sum()), 0),
            spilled => (budget / OPEN_SHARE, spilled + budget / OPEN_SHARE),
        };
        let fits =
            |it: &EngineConfig| self.plan(&[*it]).is_ok_and(|it| it.spilled_bytes <= most_spilled);
        Ok(config.sized(body, (budget < UNKNOWN_BUDGET / 2).then_some(headroom), fits))
    }

    fn total_budget(&self) -> usize {
        self.budgets.iter().sum()
    }

    fn with_short_enough_steps(&self, mut config: EngineConfig) -> Result<EngineConfig> {
        let architecture = &self.builder.blueprint.architecture;
        let most_scratch = self.budgets.iter().max().map_or(0, |budget| budget / SCRATCH_SHARE);
        let (is_open, mut tokens) = (config.step_tokens.is_none(), self.caps.step_tokens / 2);
        while is_open
            && tokens >= LEAST_STEP_TOKENS.max(config.sequences)
            && self.needs(&config.smallest(architecture.body()))?.scratch > most_scratch
        {
            (config.step_tokens, tokens) = (Some(tokens), tokens / 2);
        }
        Ok(config)
    }

    /// The plan that suits each of `configs` in turn.
    fn plan(&self, configs: &[EngineConfig]) -> Result<Plan> {
        let mut most = Needs { weights: self.weights.clone(), ..Needs::default() };
        for config in configs {
            let Needs { layers, scratch, small_step_scratch, rest, .. } = self.needs(config)?;
            most.layers.resize(layers.len(), 0);
            most.layers.iter_mut().zip(layers).for_each(|(most, own)| *most = own.max(*most));
            most.scratch = most.scratch.max(scratch);
            most.small_step_scratch = most.small_step_scratch.max(small_step_scratch);
            most.rest = most.rest.max(rest);
        }
        let Some(plan) = Plan::new(self.devices, &self.budgets, &most) else {
            return Err(Error::DoesNotFit {
                needed: configs[0].estimate_memory(&self.builder.blueprint, &self.caps)?,
                device: self.caps.id.clone(),
                available: Bytes(self.total_budget()),
                why: format!("on GPUs, each of which needs {} of scratch", Bytes(most.scratch)),
            });
        };
        if let Some(host) = self.devices.get(self.budgets.len())
            && let Some(free) = host.free_memory().filter(|&free| free < plan.spilled_bytes)
        {
            return Err(Error::DoesNotFit {
                needed: configs[0].estimate_memory(&self.builder.blueprint, &self.caps)?,
                device: host.caps().id.clone(),
                available: Bytes(free),
                why: format!(
                    "free for the {} that the GPUs cannot hold",
                    Bytes(plan.spilled_bytes)
                ),
            });
        }
        Ok(plan)
    }

    /// All that one configuration needs but the weights.
    fn needs(&self, config: &EngineConfig) -> Result<Needs> {
        let blueprint = &self.builder.blueprint;
        let (architecture, body) = (&blueprint.architecture, blueprint.architecture.body());
        let limits = config.limits(architecture, &self.caps)?;
        let capacity = config.capacity(body, limits);

        let caches = body.kv_cache_owners().map(|op| {
            let [keys, values] = config.cache_bytes(op, capacity.pages[op.group].1);
            (op.layer.cache.keys.name(), keys.saturating_add(values))
        });
        let states =
            body.recurrent_states().map(|it| (it.tensor.name(), it.spec(capacity.slots).bytes()));
        let (vectors, matrices): (Vec<_>, _) =
            blueprint.all_parameters().partition(|it| it.kind() == ParameterKind::Vector);
        let vectors = vectors.into_iter().map(|vector| (vector.name(), vector.bytes()));
        let tensors =
            vectors.chain(blueprint.lora_bytes()).map(|(name, bytes)| (Some(name), bytes));
        let mut layers = vec![0_usize; architecture.layers()];
        for (name, bytes) in caches.chain(states).chain(tensors) {
            if let Some(sum) = name.and_then(layer_of).and_then(|layer| layers.get_mut(layer)) {
                *sum = sum.saturating_add(bytes);
            }
        }

        let program = architecture.program(config.head)?;
        let scratch_of = |limits| -> Result<_> {
            Ok(program.scratch_bytes(limits)?.saturating_mul(blueprint.variants().len()))
        };
        let (scratch, streamed) =
            (scratch_of(limits)?, least_streamed_tokens(body, body.ops().iter()));
        let small_steps = (limits.tokens >= streamed).then(|| small_step_limits(limits, streamed));
        let counted =
            matrices.into_iter().map(Parameter::bytes).chain(layers.clone()).chain([scratch]);
        let total = config.estimate_memory(blueprint, &self.caps)?.total().0;
        Ok(Needs {
            rest: counted.fold(total, usize::saturating_sub),
            small_step_scratch: small_steps.map(scratch_of).transpose()?,
            weights: vec![],
            layers,
            scratch,
        })
    }
}
