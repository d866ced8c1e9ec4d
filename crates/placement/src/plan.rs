//! Decides what goes where.
//!
//! The GPUs take consecutive layers, in proportion to their budgets. If they cannot hold everything,
//! the host takes what is read least for its size, from the first layer on:
//!
//! 1. Routed experts, of which a token reads a few.
//! 2. A layer's other weights.
//! 3. The head.
//! 4. KV caches and recurrent states. These go last because weights can be streamed through a GPU
//!    for a long prompt, but attention would then have to run on the host.
//!
//! Lookup tables are always the host's, if there is one.

use std::collections::HashMap;
use std::sync::Arc;

use quantmill_graph::{Device, Linear};

use crate::device::host_of;
use crate::{Site, Spread, Streaming};

/// Streaming may take one part in this many of a GPU's budget.
const STREAMING_SHARE: usize = 3;

/// What a weight is to a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Only ever read a row at a time.
    Table,
    /// The matrix that makes logits, even if it is a table too.
    Head,
    /// A stack of routed experts.
    Experts,
    /// Any other.
    Dense,
}

/// A weight that is to be loaded.
#[derive(Clone, Debug)]
pub struct WeightSize {
    /// Its name in GGUF.
    pub name: String,
    /// What it is for.
    pub role: Role,
    /// Its size on each device.
    pub bytes: Vec<usize>,
}

/// The memory that a model needs, in bytes.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    /// Its weights.
    pub weights: Vec<WeightSize>,
    /// For each layer, what stays with its owner: its state, vectors and LoRA factors.
    pub layers: Vec<usize>,
    /// What each GPU needs for the activations of a step.
    pub scratch: usize,
    /// What it needs besides if it streams weights, or `None` if no step would.
    pub small_step_scratch: Option<usize>,
    /// All else, such as a drafter. It goes to the last GPU.
    pub rest: usize,
}

/// What one device holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share {
    /// Its id.
    pub device: String,
    /// In words.
    pub contents: String,
    /// Its memory for all of that. A GPU's scratch is included.
    pub bytes: usize,
}

/// A site for every weight of a model.
pub struct Plan {
    devices: Vec<Arc<dyn Device>>,
    sites: HashMap<String, Site>,
    last_gpu: usize,
    streaming: Streaming,
    /// What each device holds. Those with nothing are left out.
    pub shares: Vec<Share>,
    /// The bytes on the host, but for lookup tables.
    pub spilled_bytes: usize,
}

/// What the host takes, as counts of layers from the first on.
#[derive(Clone, Copy, Default)]
struct Spill {
    experts: usize,
    dense: usize,
    head: bool,
    state: usize,
}

/// A layer, or after the last one, the head and the rest.
#[derive(Clone, Default)]
struct Unit {
    /// What its owner holds of it, if that is each GPU in turn.
    bytes: Vec<usize>,
    has_host_weights: bool,
}

struct Planner<'a> {
    needs: &'a Needs,
    host: Option<usize>,
    gpus: usize,
    /// The unit of each weight.
    units: Vec<usize>,
}

/// The layer that a tensor belongs to, by its name in GGUF.
pub fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split('.').next()?.parse().ok()
}

impl Plan {
    /// The plan that leaves the least to the host, if there is one. `budgets` has one for each GPU.
    pub fn new(devices: &[Arc<dyn Device>], budgets: &[usize], needs: &Needs) -> Option<Self> {
        let layers = needs.layers.len();
        let unit_of = |weight: &WeightSize| match weight.role {
            Role::Head => layers,
            _ => layer_of(&weight.name).unwrap_or(0).min(layers),
        };
        let (host, units) = (host_of(devices), needs.weights.iter().map(unit_of).collect());
        let planner = Planner { needs, host, gpus: budgets.len(), units };
        // Where results must not depend on the batch, a weight must always run on one device.
        let may_stream = !Spread::caps_of(devices).batch_invariant;
        planner.spills().find_map(|spill| {
            let (buffers, bytes) =
                if may_stream { planner.streaming(spill, budgets) } else { (0, 0) };
            let owners = planner.balanced(&planner.units(spill), budgets, bytes)?;
            Some(planner.plan(devices, spill, owners, Streaming { buffers, least_tokens: None }))
        })
    }

    /// The device that follows it. Weights that it does not know, as a drafter's, go to the last GPU.
    pub fn into_spread(self) -> Spread {
        let Self { devices, sites, last_gpu, streaming, .. } = self;
        Spread::new(&devices, streaming, move |name, _| {
            sites.get(name).copied().unwrap_or(Site { holder: last_gpu, owner: last_gpu })
        })
    }
}

/// The GPU that owns each unit, or `None` for the host, and the memory that each GPU then needs.
type Owners = (Vec<Option<usize>>, Vec<usize>);

impl Planner<'_> {
    /// Every spill, from the least to the most. A GPU always keeps the last layer's state.
    fn spills(&self) -> impl Iterator<Item = Spill> {
        let (all, none) = (self.needs.layers.len(), Spill::default());
        let spills = ((0..=all).map(move |experts| Spill { experts, ..none }))
            .chain((1..=all).map(move |dense| Spill { experts: all, dense, ..none }))
            .chain((0..all).map(move |state| Spill {
                experts: all,
                dense: all,
                head: true,
                state,
            }));
        spills.take(if self.host.is_some() { usize::MAX } else { 1 })
    }

    /// Each weight with its unit, and whether the host holds it.
    fn weights(&self, spill: Spill) -> impl Iterator<Item = (&WeightSize, usize, bool)> {
        self.needs.weights.iter().zip(&self.units).map(move |(weight, &unit)| {
            let is_on_host = match weight.role {
                Role::Table => self.host.is_some(),
                Role::Head => spill.head,
                Role::Experts => unit < spill.experts,
                Role::Dense => unit < spill.dense,
            };
            (weight, unit, is_on_host)
        })
    }

    /// `None` for the units that are wholly the host's.
    fn units(&self, spill: Spill) -> Vec<Option<Unit>> {
        let kept = self.needs.layers.iter().chain([&self.needs.rest]);
        let unit = |&bytes| Unit { bytes: vec![bytes; self.gpus], has_host_weights: false };
        let mut units = Vec::from_iter(kept.map(unit));
        for (weight, unit, is_on_host) in self.weights(spill) {
            let Unit { bytes, has_host_weights } = &mut units[unit];
            *has_host_weights |= is_on_host && is_streamed(weight);
            for (sum, own) in bytes.iter_mut().zip(&weight.bytes).filter(|_| !is_on_host) {
                *sum = sum.saturating_add(*own);
            }
        }
        units
            .into_iter()
            .enumerate()
            .map(|(at, unit)| (at >= spill.state).then_some(unit))
            .collect()
    }

    /// The sets of buffers that the first GPU has room for, and the memory that streaming then takes.
    fn streaming(&self, spill: Spill, budgets: &[usize]) -> (usize, usize) {
        // A set holds the weights of one op at a time, so the largest few kinds bound its size.
        let mut kinds = HashMap::new();
        for (weight, ..) in self.weights(spill).filter(|it| it.2 && is_streamed(it.0)) {
            let kind = weight.name.splitn(3, '.').last();
            let largest = kinds.entry(kind).or_insert(0);
            *largest = weight.bytes.iter().copied().fold(*largest, usize::max);
        }
        let mut sizes = Vec::from_iter(kinds.into_values());
        sizes.sort_unstable();
        let set: usize = sizes.iter().rev().take(Linear::MAX_PROJECTIONS).sum();
        let sets = (budgets[0] / STREAMING_SHARE).checked_div(set).unwrap_or(0).min(2);
        let scratch = self.needs.small_step_scratch.filter(|_| sets > 0);
        scratch.map_or((0, 0), |scratch| (sets, sets * set + scratch))
    }

    /// The owners under the least share of every budget that suffices.
    fn balanced(
        &self,
        units: &[Option<Unit>],
        budgets: &[usize],
        streaming: usize,
    ) -> Option<Owners> {
        const WHOLE: u128 = 1 << 64;
        let within = |share: u128| {
            let budgets = budgets.iter().map(|&budget| (budget as u128 * share / WHOLE) as usize);
            self.fill(units, budgets, streaming)
        };
        let (mut too_little, mut enough, mut owners) = (0, WHOLE, within(WHOLE)?);
        while budgets.len() > 1 && too_little + 1 < enough {
            let share = u128::midpoint(too_little, enough);
            match within(share) {
                Some(found) => (enough, owners) = (share, found),
                None => too_little = share,
            }
        }
        Some(owners)
    }

    /// Fills the GPUs in turn.
    fn fill(
        &self,
        units: &[Option<Unit>],
        budgets: impl Iterator<Item = usize>,
        streaming: usize,
    ) -> Option<Owners> {
        let mut owners = vec![None; units.iter().filter(|unit| unit.is_none()).count()];
        let mut totals = vec![];
        for (gpu, budget) in budgets.enumerate() {
            let (mut held, mut streams, mut total) = (self.needs.scratch, false, 0);
            for unit in units[owners.len()..].iter().flatten() {
                held = held.saturating_add(unit.bytes[gpu]);
                streams |= unit.has_host_weights;
                let needed = held.saturating_add(if streams { streaming } else { 0 });
                if needed > budget {
                    break;
                }
                total = needed;
                owners.push(Some(gpu));
            }
            totals.push(total);
        }
        (owners.len() == units.len()).then_some((owners, totals))
    }

    fn plan(
        &self,
        devices: &[Arc<dyn Device>],
        spill: Spill,
        (owners, mut totals): Owners,
        streaming: Streaming,
    ) -> Plan {
        let host = self.host.unwrap_or_default();
        let (mut sites, mut tables) = (HashMap::new(), 0);
        let mut spilled_bytes: usize = self.needs.layers[..spill.state].iter().sum();
        for (weight, unit, is_on_host) in self.weights(spill) {
            let owner = owners[unit].unwrap_or(host);
            let site = Site { holder: if is_on_host { host } else { owner }, owner };
            sites.insert(weight.name.clone(), site);
            let sum = if weight.role == Role::Table { &mut tables } else { &mut spilled_bytes };
            *sum += if is_on_host { weight.bytes[host] } else { 0 };
        }
        totals.extend(self.host.map(|_| spilled_bytes + tables));

        let share = |(index, bytes): (usize, usize)| {
            let contents = match Some(index) == self.host {
                true => self.host_contents(spill),
                false => gpu_contents(&owners, index, spill),
            };
            Share { device: devices[index].caps().id.clone(), contents: listed(contents), bytes }
        };
        let shares =
            totals.into_iter().enumerate().filter(|&(_, bytes)| bytes > 0).map(share).collect();
        let last_gpu = owners.last().copied().flatten().unwrap_or_default();
        Plan { devices: devices.into(), sites, last_gpu, streaming, shares, spilled_bytes }
    }

    fn host_contents(&self, spill: Spill) -> Vec<String> {
        let count = |role| {
            let held = self.weights(spill).filter(|it| it.2 && it.0.role == role);
            let mut units = Vec::from_iter(held.map(|(_, unit, _)| unit));
            units.sort_unstable();
            units.dedup();
            units.len()
        };
        let [experts, dense, tables] = [Role::Experts, Role::Dense, Role::Table].map(count);
        let weights = if experts > 0 { "the other weights" } else { "the weights" };
        let of_layers = [("the experts", experts), (weights, dense), ("the caches", spill.state)];
        (of_layers.into_iter().filter(|&(_, count)| count > 0))
            .map(|(what, count)| format!("{what} of {}", layers(count)))
            .chain(spill.head.then(|| "the head".into()))
            .chain((tables > 0).then(|| "the lookup tables".into()))
            .collect()
    }
}

fn is_streamed(weight: &WeightSize) -> bool {
    matches!(weight.role, Role::Experts | Role::Dense)
}

fn gpu_contents(owners: &[Option<usize>], gpu: usize, spill: Spill) -> Vec<String> {
    let own = |units: std::ops::Range<usize>| units.filter(|&it| owners[it] == Some(gpu)).count();
    let last = owners.len() - 1;
    let (whole, caches) = (own(spill.dense..last), own(0..spill.dense));
    let contents = [
        (whole > 0).then(|| layers(whole)),
        (caches > 0).then(|| format!("the caches of {}", layers(caches))),
        (owners[last] == Some(gpu) && !spill.head).then(|| "the head".into()),
    ];
    contents.into_iter().flatten().collect()
}

fn layers(count: usize) -> String {
    format!("{count} layer{}", if count == 1 { "" } else { "s" })
}

/// "a, b and c"
fn listed(mut items: Vec<String>) -> String {
    let last = items.pop().unwrap_or_else(|| "scratch memory".into());
    if items.is_empty() { last } else { format!("{} and {last}", items.join(", ")) }
}
