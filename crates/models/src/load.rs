//! Moves a model's tensors from its files to a device, and binds its program to them.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use quantmill_graph::{
    self as graph, Attention, Bindings, CacheType, Device, Element, KvCache, Precision, Program,
};

use crate::adapter::LoraPool;
use crate::names::{EMBEDDING, HEAD};
use crate::vision::LoadedTower;
use crate::{Architecture, Blueprint, DraftBlueprint, Head, ParameterKind, Parameters, Result};

/// A model whose weights are on a device. Clones share them.
#[derive(Clone)]
pub struct LoadedModel {
    architecture: Architecture,
    device: Arc<dyn Device>,
    pub(crate) base: Bindings,
    /// Each skill's id, and the tensors that it replaces.
    skills: Vec<(String, Bindings)>,
    adapters: Vec<LoadedAdapter>,
    drafter: Option<Box<DraftBlueprint>>,
    tower: Option<LoadedTower>,
}

/// An adapter whose factors are on the device. Its place in the list is its id in a batch.
#[derive(Clone)]
pub struct LoadedAdapter {
    /// What requests call it.
    pub name: String,
    /// As in [`crate::Adapter::digest`].
    pub digest: u64,
    /// As in [`crate::Adapter::changes_tower`].
    pub changes_tower: bool,
    saved_modules: Option<Bindings>,
}

/// A combination of replaced tensors, which needs its own program. LoRA factors need none, because
/// each row of a batch selects its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Variant {
    /// The index of its skill.
    pub skill: Option<usize>,
    /// The index of the adapter whose saved modules it has.
    pub adapter: Option<usize>,
}

/// The KV cache or recurrent state of every layer. All variants of a model can share it.
pub struct KvCaches {
    pub(crate) tensors: Bindings,
    precision: Precision,
}

impl Blueprint {
    /// Loads every tensor onto the device, those of skills and adapters included, and calls
    /// `progress` with the size of each. File pages are released on the way, so that only one
    /// tensor at a time is in memory twice.
    pub fn load(
        &self,
        device: Arc<dyn Device>,
        progress: impl FnMut(usize),
    ) -> Result<LoadedModel> {
        self.load_as("", device, progress)
    }

    /// The same with `prefix` before the names that the device is told, which it may place weights by.
    pub(crate) fn load_as(
        &self,
        prefix: &str,
        device: Arc<dyn Device>,
        mut progress: impl FnMut(usize),
    ) -> Result<LoadedModel> {
        let mut upload = |parameters| upload(parameters, prefix, device.as_ref(), &mut progress);
        let mut base = upload(&self.parameters)?;
        let (mut skills, mut adapters) = (vec![], vec![]);
        for skill in &self.skills {
            skills.push((skill.id.clone(), upload(&skill.changes)?));
        }
        for adapter in &self.adapters {
            let saved_modules = adapter.saved_modules.as_ref().map(&mut upload).transpose()?;
            adapters.push(LoadedAdapter {
                name: adapter.name.clone(),
                digest: adapter.digest,
                changes_tower: adapter.changes_tower,
                saved_modules,
            });
        }
        for pool in LoraPool::all(&self.adapters) {
            let order = self.parameters.get(pool.weight).and_then(|it| it.column_order());
            base.loras.insert(pool.weight.into(), pool.load(device.as_ref(), order.as_deref())?);
            progress(pool.bytes());
        }
        self.architecture.upload_constants(device.as_ref(), &mut base)?;
        let (architecture, drafter) = (self.architecture.clone(), self.drafter.clone());
        let tower = self.tower.as_ref().map(|it| it.load(device.as_ref(), progress)).transpose()?;
        Ok(LoadedModel { architecture, device, base, skills, adapters, drafter, tower })
    }

    /// Every variant, the base model first.
    pub fn variants(&self) -> Vec<Variant> {
        variants(self.skills.len(), self.adapters.iter().map(|it| it.saved_modules.is_some()))
    }
}

impl Architecture {
    pub(crate) fn upload_constants(
        &self,
        device: &dyn Device,
        bindings: &mut Bindings,
    ) -> graph::Result<()> {
        for (name, values) in &self.constants {
            bindings.tensors.insert(name.clone(), device.upload(values)?);
        }
        Ok(())
    }

    /// `pages` has the page count of each state group, and `slots` is that of recurrent layers.
    pub(crate) fn allocate_kv_cache(
        &self,
        device: &dyn Device,
        element: Element,
        pages: &[usize],
        slots: usize,
        bindings: &mut Bindings,
    ) -> graph::Result<()> {
        for Attention { layer, group, .. } in self.body().kv_cache_owners() {
            let names =
                [&layer.cache.keys, &layer.cache.values].into_iter().flat_map(|it| it.name());
            for (name, spec) in names.zip(layer.cache_specs(pages[*group], element)) {
                bindings.tensors.insert(name.into(), device.alloc(spec)?);
            }
        }
        for state in self.body().recurrent_states() {
            let tensor = device.alloc(state.spec(slots))?;
            bindings.tensors.extend(state.tensor.name().map(|name| (name.into(), tensor)));
        }
        Ok(())
    }
}

impl LoadedModel {
    /// What it computes.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// Where it is.
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// The ids of its skills.
    pub fn skills(&self) -> impl Iterator<Item = &str> {
        self.skills.iter().map(|(id, _)| id.as_str())
    }

    /// Its drafter, which has not been loaded.
    pub fn drafter(&self) -> Option<&DraftBlueprint> {
        self.drafter.as_deref()
    }

    /// Its vision tower.
    pub fn tower(&self) -> Option<&LoadedTower> {
        self.tower.as_ref()
    }

    /// Its adapters.
    pub fn adapters(&self) -> &[LoadedAdapter] {
        &self.adapters
    }

    /// Every variant, the base model first.
    pub fn variants(&self) -> Vec<Variant> {
        variants(self.skills.len(), self.adapters.iter().map(|it| it.saved_modules.is_some()))
    }

    /// The model as an engine with this context runs it. Only LongRoPE makes a difference.
    pub fn for_context(&self, context: usize) -> Result<Self> {
        let mut model = self.clone();
        let rope = self.architecture.settings.rope().and_then(|rope| rope.for_context(context));
        if let Some((rope, layer)) = rope.zip(self.architecture.attention_layers().next()) {
            let table = self.device.upload(&rope.frequencies(layer.heads.dim))?;
            model
                .base
                .tensors
                .extend(layer.rope.frequencies.name().map(|name| (name.into(), table)));
        }
        Ok(model)
    }

    /// Allocates the KV cache of every layer. `pages` has the page count of each state group.
    /// Each recurrent layer, if there is any, gets the state of `slots` sequences.
    pub fn kv_cache(
        &self,
        pages: &[usize],
        slots: usize,
        precision: Precision,
        cache_type: CacheType,
    ) -> Result<KvCaches> {
        let element = KvCache::element_for(cache_type, precision);
        let (device, mut tensors) = (self.device.as_ref(), Bindings::default());
        self.architecture.allocate_kv_cache(device, element, pages, slots, &mut tensors)?;
        Ok(KvCaches { tensors, precision })
    }

    /// One step of a variant over `cache`, in the cache's precision.
    pub fn program(&self, head: Head, variant: Variant, cache: &KvCaches) -> Result<Program> {
        let skill = variant.skill.map(|index| &self.skills[index].1);
        let adapter = variant.adapter.and_then(|index| self.adapters[index].saved_modules.as_ref());
        let mut bindings = self.base.clone();
        for replacements in skill.into_iter().chain(adapter).chain([&cache.tensors]) {
            bindings.weights.extend(replacements.weights.clone());
            bindings.tensors.extend(replacements.tensors.clone());
        }
        Ok(self.architecture.program(head)?.bind(&bindings, cache.precision)?)
    }
}

/// Every combination of a skill (or none) with an adapter that has saved modules (or none).
fn variants(skills: usize, have_saved_modules: impl Iterator<Item = bool>) -> Vec<Variant> {
    let adapters =
        have_saved_modules.enumerate().filter_map(|(index, has)| has.then_some(Some(index)));
    let with_skills = |adapter| {
        [None].into_iter().chain((0..skills).map(Some)).map(move |skill| Variant { skill, adapter })
    };
    [None].into_iter().chain(adapters).flat_map(with_skills).collect()
}

fn upload(
    parameters: &Parameters,
    prefix: &str,
    device: &dyn Device,
    progress: &mut impl FnMut(usize),
) -> Result<Bindings> {
    // Projections of one input have the same column order, and fuse if they share its tensor.
    let (mut bindings, mut orders) = (Bindings::default(), HashMap::new());
    // A tensor is in memory twice while it is uploaded, so the largest go while there is most room.
    let mut list = Vec::from_iter(&parameters.list);
    list.sort_by_key(|parameter| Reverse(parameter.bytes()));
    for parameter in list {
        let (name, packed) = (parameter.name().to_owned(), parameter.read()?);
        if parameter.kind() == ParameterKind::Vector {
            let scaled =
                packed.decode().into_iter().map(|value| parameter.declaration.scale * value);
            bindings.tensors.insert(name, device.upload(&Vec::from_iter(scaled))?);
        } else {
            let mut weight = device.load(&packed.renamed(&format!("{prefix}{name}")))?;
            if let Some(order) = parameter.column_order() {
                let floats = Vec::from_iter(order.iter().map(|&column| column as f32));
                weight = weight.with_column_order(
                    match orders.entry(order) {
                        Entry::Occupied(known) => known.into_mut(),
                        Entry::Vacant(new) => new.insert(device.upload(&floats)?),
                    }
                    .clone(),
                );
            }
            bindings.weights.insert(name, weight);
        }
        parameter.stored.release();
        progress(parameter.bytes());
    }
    if let Some(embedding) = bindings.weights.get(EMBEDDING).filter(|_| parameters.tied) {
        bindings.weights.insert(HEAD.into(), embedding.clone());
    }
    Ok(bindings)
}
