//! Moves a drafter to its target's device, and binds its programs.

use quantmill_graph::{
    Bindings, Builder, CacheType, Op, Precision, Program, Projection, Tensor, Weight,
};

use super::{
    DraftBlueprint, DraftKind, HIDDEN_INPUT, HIDDEN_OUTPUT, TARGET_EMBEDDING, TARGET_HEAD,
};
use crate::architecture::Trunk;
use crate::names::{EMBEDDING, HEAD};
use crate::{Architecture, Blueprint, Head, KvCaches, LoadedModel, Parameter, Result};

/// The rows of the head that score the shortlist.
const SHORT_HEAD: &str = "shortlist.weight";

/// The state that a drafter gets.
#[derive(Clone, Copy, Debug)]
pub struct DraftSizes {
    /// The pages of each of its KV caches, the sliding ones too.
    pub pages: usize,
    /// Its slots, if it is recurrent.
    pub slots: usize,
    /// The precision of the arithmetic.
    pub precision: Precision,
    /// The format of its KV caches.
    pub cache_type: CacheType,
}

/// A drafter whose weights and state are on a device.
pub struct LoadedDrafter {
    architecture: Architecture,
    bindings: Bindings,
    precision: Precision,
}

impl DraftBlueprint {
    /// What it computes.
    pub fn architecture(&self) -> &Architecture {
        &self.model.architecture
    }

    /// The size of its weights as they are loaded.
    pub fn weight_bytes(&self) -> Result<usize> {
        Ok(self.as_loaded()?.weight_bytes())
    }

    /// Loads it beside `target`, whose KV caches are `cache`.
    pub fn load(
        &self,
        target: &LoadedModel,
        cache: &KvCaches,
        DraftSizes { pages, slots, precision, cache_type }: DraftSizes,
    ) -> Result<LoadedDrafter> {
        let own = self.as_loaded()?.load_as("drafter.", target.device().clone(), |_| {})?;
        let pages = vec![pages; self.architecture().body().state_groups().len()];
        let own_cache = own.kv_cache(&pages, slots, precision, cache_type)?;
        let cache = if self.kind == DraftKind::Assistant { cache } else { &own_cache };
        let mut bindings = own.base;
        bindings.tensors.extend(cache.tensors.tensors.clone());
        for (ours, theirs) in [(TARGET_EMBEDDING, EMBEDDING), (TARGET_HEAD, HEAD)] {
            let weight = target.base.weights.get(theirs);
            bindings.weights.extend(weight.map(|weight| (ours.into(), weight.clone())));
        }
        Ok(LoadedDrafter { architecture: self.architecture().clone(), bindings, precision })
    }

    /// A step of its target, changed to store the result of its last norm: for each output row in
    /// `outputs`, and for an MTP block also for each token in `tokens`. The logits keep their bits.
    pub fn tap(&self, step: Program, tokens: &Tensor, outputs: &Tensor) -> Result<Program> {
        let last_norm = step.ops().iter().rev().find_map(|op| match op {
            Op::Norm { input, norm, .. } => Some((*input, norm.clone())),
            _ => None,
        });
        let Some((selected, norm)) = last_norm.filter(|_| self.kind != DraftKind::Model) else {
            return Ok(step);
        };
        let all = step.ops().iter().find_map(|op| match *op {
            Op::Gather { input, output } if output == selected => Some(input),
            _ => None,
        });
        let all = all.filter(|_| self.kind == DraftKind::Mtp).map(|all| (all, tokens));
        let mut builder = Builder::extending(step);
        for (rows, tensor) in all.into_iter().chain([(selected, outputs)]) {
            let normed = builder.norm(rows, &norm)?;
            builder.store(normed, tensor)?;
        }
        Ok(builder.finish())
    }

    /// Its model with the tensors that its programs name.
    fn as_loaded(&self) -> Result<Blueprint> {
        let mut model = self.model.clone();
        model.parameters.list = Vec::from_iter(self.short_head());
        for parameter in &self.model.parameters.list {
            match parameter.declaration.is_halved {
                true => model.parameters.list.extend(parameter.halves()?),
                false => model.parameters.list.push(parameter.clone()),
            }
        }
        Ok(model)
    }

    /// Gemma's tokenizer puts single characters last, so its first ids are no use as a shortlist.
    fn short_head(&self) -> Option<Parameter> {
        let (head, tokens) = (self.head.as_ref()?, self.shortlist.tokens);
        let pays = 2 * head.stored.shape.rows >= 3 * tokens && self.kind != DraftKind::Assistant;
        // A head in one of CMF's formats cannot be cut by rows, so it gets no shortlist.
        head.first_rows(SHORT_HEAD, tokens).ok().filter(|_| pays)
    }
}

impl LoadedDrafter {
    /// Its ops up to the logits. They read the hidden state from `hidden`, unless it is a whole
    /// model, and write that of each output row to `next_hidden`.
    pub fn body(&self, hidden: &Tensor, next_hidden: &Tensor) -> Result<Program> {
        self.bind(self.architecture.body(), hidden, next_hidden)
    }

    /// The programs that sample a draft: with the whole head, then with the shortlist if it has
    /// one. Each replaces the state in `hidden` with that for the next draft.
    pub fn samplers(&self, hidden: &Tensor) -> Result<Vec<Program>> {
        let mut programs = vec![self.architecture.program(Head::Sample)?];
        if let Some((head, trunk)) =
            self.bindings.weights.get(SHORT_HEAD).zip(self.architecture.trunk.as_ref())
        {
            programs.push(trunk.sampling_with(Weight::named(SHORT_HEAD, head.shape()))?);
        }
        programs.iter().map(|program| self.bind(program, hidden, hidden)).collect()
    }

    fn bind(&self, program: &Program, input: &Tensor, output: &Tensor) -> Result<Program> {
        let mut bindings = self.bindings.clone();
        bindings.tensors.insert(HIDDEN_INPUT.into(), input.clone());
        bindings.tensors.insert(HIDDEN_OUTPUT.into(), output.clone());
        Ok(program.bind(&bindings, self.precision)?)
    }
}

impl Trunk {
    fn sampling_with(&self, head: Weight) -> Result<Program> {
        let mut builder = Builder::extending(self.program.clone());
        let mut logits = builder.linear(self.normed, &Projection::of(head))?;
        if let Some(softcap) = self.softcap {
            logits = builder.softcap(logits, softcap)?;
        }
        let token = builder.sample(logits)?;
        builder.output(token)?;
        Ok(builder.finish())
    }
}
