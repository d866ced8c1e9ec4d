//! Embedders and rerankers: models that turn a whole text into one row, and keep no state.
//!
//! Their program is a family's trunk, then pooling, then the dense layers that [`Stages`] lists.

mod bert;
pub(crate) mod conformance;
mod source;
mod stages;

use std::sync::Arc;

use quantmill_files::ModelFiles;
use quantmill_graph::{
    self as graph, Bindings, Builder, CacheType, Device, KvCache, Limits, Precision, Program,
    TensorSpec,
};

use self::source::Trunk;
pub use self::stages::{Pooling, Scoring, Stages};
use crate::{Architecture, Blueprint, Error, Recipe, Result};

/// The axes of a token's coordinates that hold its position and its token type.
pub const POSITION_AXIS: usize = 0;
/// See [`POSITION_AXIS`].
pub const TYPE_AXIS: usize = 1;

/// An embedder or a reranker that is still in its files.
#[derive(Clone, Debug)]
pub struct EncoderBlueprint {
    /// Its program and its tensors.
    pub model: Blueprint,
    /// What happens before and after its trunk.
    pub stages: Stages,
}

/// Whether config.json or GGUF gives this name to a family that is only ever an encoder.
pub fn is_encoder_family(name: &str) -> bool {
    bert::FAMILY.model_types.contains(&name)
}

/// Whether the files hold an embedder or a reranker, and not a language model.
pub fn is_encoder(files: &ModelFiles) -> bool {
    let family = source::architecture_of(files);
    is_encoder_family(family) || Trunk::of(files).is_ok() && stages::are_declared(files)
}

impl EncoderBlueprint {
    /// Checks that the files hold exactly the tensors that their family and their stages declare.
    pub fn read(files: &ModelFiles) -> Result<Self> {
        if !is_encoder(files) && !stages::are_declared(files) {
            return Err(Error::NoEncoder);
        }
        let trunk = Trunk::of(files)?;
        let stages = Stages::read(files, trunk)?;
        let model = Blueprint::match_tensors(source::open(files, trunk, &stages)?, None)?;
        if let Some(window) = model.architecture.window() {
            return Err(Error::unsupported("sliding_window", window));
        }
        Ok(Self { model, stages })
    }

    /// As [`Blueprint::set_formats`]. Positions, token types and the layers after pooling are small
    /// and sensitive, so they keep their own formats.
    pub fn set_formats(&mut self, recipe: Option<Recipe>) -> Option<String> {
        let warning = self.model.set_formats(recipe);
        for parameter in &mut self.model.parameters.list {
            if !["blk.", "token_embd."].iter().any(|start| parameter.name().starts_with(start)) {
                *parameter = parameter.clone().in_own_format();
            }
        }
        warning
    }

    /// The width of the row that the program gives for each text.
    pub fn width(&self) -> usize {
        let architecture = &self.model.architecture;
        architecture.body()[architecture.result()].width
    }

    /// How many token ids it has an embedding for.
    pub fn vocabulary(&self) -> usize {
        self.model.architecture.settings.get(crate::keys::VOCABULARY).unwrap_or_default()
    }

    /// The memory of the KV cache and the scratch, for steps within `limits`.
    pub fn working_bytes(&self, limits: Limits, precision: Precision) -> Result<usize> {
        let architecture = &self.model.architecture;
        let cache = cache_spec(architecture, limits, precision).map_or(0, TensorSpec::bytes);
        let scratch = program(architecture)?.scratch_bytes(limits)?;
        Ok(scratch.saturating_add(cache.saturating_mul(2)))
    }

    /// Loads the weights, and gives the program of a step within `limits`.
    pub fn load(
        &self,
        device: &Arc<dyn Device>,
        limits: Limits,
        precision: Precision,
    ) -> Result<Program> {
        let weights = self.model.load(device.clone(), |_| {})?.base;
        Ok(bind(&self.model.architecture, weights, device.as_ref(), limits, precision)?)
    }
}

fn program(architecture: &Architecture) -> graph::Result<Program> {
    let mut builder = Builder::extending(architecture.body().clone());
    builder.output(architecture.result())?;
    Ok(builder.finish())
}

fn cache_spec(
    architecture: &Architecture,
    limits: Limits,
    precision: Precision,
) -> Option<TensorSpec> {
    let element = KvCache::element_for(CacheType::F16, precision);
    let heads = architecture.attention_layers().next()?.heads;
    Some(KvCache::spec(heads, limits.scratch_pages(), element))
}

/// Nothing is kept between steps, so all layers get the same KV cache.
fn bind(
    architecture: &Architecture,
    mut bindings: Bindings,
    device: &dyn Device,
    limits: Limits,
    precision: Precision,
) -> graph::Result<Program> {
    if let Some(spec) = cache_spec(architecture, limits, precision) {
        let (keys, values) = (device.alloc(spec)?, device.alloc(spec)?);
        for layer in architecture.attention_layers() {
            for (slot, tensor) in [(&layer.cache.keys, &keys), (&layer.cache.values, &values)] {
                bindings.tensors.extend(slot.name().map(|name| (name.into(), tensor.clone())));
            }
        }
    }
    program(architecture)?.bind(&bindings, precision)
}
