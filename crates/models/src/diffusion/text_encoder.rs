//! The text encoder of every family: the first blocks of Qwen3, without its last norm or its head.

use std::sync::Arc;

use quantmill_files::{Entry, ModelFiles};
use quantmill_graph::{
    Batch, CacheType, Device, Executable, Limits, Mask, PAGE_TOKENS, Precision, Program, Value,
};
use rayon::prelude::*;
use serde_json::json;

use super::MAX_TEXT_ROWS;
use super::family::{FAMILIES, Facts};
use super::files::Component;
use crate::blueprint::ModelSource;
use crate::families::{Build, qwen3};
use crate::keys::Keys;
use crate::layers::{Attention, Decoder, Mlp};
use crate::trace::Trace;
use crate::{Blueprint, Error, Head, LoadedModel, Result, Variant};

const LIMITS: Limits =
    Limits { tokens: MAX_TEXT_ROWS, sequences: 1, outputs: 0, images: 0, context: MAX_TEXT_ROWS };

/// A text encoder that is still in its files.
#[derive(Clone, Debug)]
pub struct TextEncoder {
    pub(super) blueprint: Blueprint,
    taps: usize,
}

/// A text encoder on a device.
pub struct LoadedTextEncoder {
    executable: Box<dyn Executable>,
    taps: usize,
    hidden: usize,
}

impl TextEncoder {
    /// From a language model's GGUF or CMF file.
    pub(super) fn of_model(files: &ModelFiles, facts: &Facts) -> Result<Self> {
        Self::new(ModelSource::open(files, None)?, facts)
    }

    /// From tensors with the names of transformers. If they have no configuration, it is that of the
    /// published Qwen3 models, with the sizes of the tensors.
    pub(super) fn of_component(component: &Component, facts: &Facts) -> Result<Self> {
        let is_embedding = |entry: &'_ Entry| entry.name.ends_with("embed_tokens.weight");
        let embedding = component.entries.iter().find(|entry| is_embedding(entry));
        let embedding = embedding.ok_or(Error::MissingTensor("embed_tokens.weight".into()))?;
        let prefix = embedding.name.trim_end_matches("embed_tokens.weight");
        let mut entries = component.entries.clone();
        entries.retain(|entry| entry.name.starts_with(prefix) && !entry.name.contains("lm_head."));
        entries.retain(|entry| !entry.name.ends_with("config_json"));
        entries.iter_mut().for_each(|it| it.name.replace_range(..prefix.len(), "model."));

        let mut config = config_of(&entries)?;
        for (key, value) in component.config.as_object().into_iter().flatten() {
            config[key] = value.clone();
        }
        Self::new(ModelSource::of_checkpoint(&config, entries)?, facts)
    }

    fn new(mut source: ModelSource, facts: &Facts) -> Result<Self> {
        if source.family.name() != qwen3::FAMILY.name() {
            let (name, found) = (facts.name, source.family.name());
            return Err(Error::Mismatch(format!("{name} needs Qwen3 to encode text, not {found}")));
        }
        let depth = facts.taps[facts.taps.len() - 1];
        let layer_of = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse().ok();
        source.tensors.skip(|name| layer_of(name) >= Some(depth) || name.starts_with("output"));
        let builds: [Build; FAMILIES.len()] = [build::<0>, build::<1>];
        let family = FAMILIES.iter().position(|family| family.facts().name == facts.name);
        source.build = builds[family.unwrap_or(0)];
        Ok(Self { blueprint: Blueprint::match_tensors(source, None)?, taps: facts.taps.len() })
    }

    /// The width of a row of its result.
    pub fn width(&self) -> usize {
        self.taps * self.blueprint.architecture.hidden()
    }

    /// The memory that it takes on a device, with its KV cache and its scratch memory.
    pub fn bytes(&self, device: &dyn Device) -> Result<usize> {
        let weights = self
            .blueprint
            .all_parameters()
            .map(|it| device.weight_bytes(it.format, it.stored.shape).unwrap_or(0).max(it.bytes()));
        let architecture = &self.blueprint.architecture;
        let cached = architecture.attention_layers().map(|it| it.heads.key_value * it.heads.dim);
        let cache = 2 * size_of::<f32>() * MAX_TEXT_ROWS * cached.sum::<usize>();
        Ok(weights.sum::<usize>() + cache + architecture.body().scratch_bytes(LIMITS)?)
    }

    /// Loads it onto a device, and calls `progress` with the fraction that is there.
    pub fn load(
        &self,
        device: Arc<dyn Device>,
        precision: Precision,
        mut progress: impl FnMut(f32),
    ) -> Result<LoadedTextEncoder> {
        let (total, mut done) = (self.blueprint.weight_bytes(), 0);
        let model = self.blueprint.load(Arc::clone(&device), |bytes| {
            done += bytes;
            progress(done as f32 / total as f32);
        })?;
        let executable = device.compile(&program(&model, precision)?, LIMITS)?;
        Ok(LoadedTextEncoder { executable, taps: self.taps, hidden: self.width() / self.taps })
    }
}

impl LoadedTextEncoder {
    /// A row for each token. Those after the first `real` are padding, which sees only those.
    pub fn encode(&mut self, tokens: &[u32], real: usize) -> Result<Vec<f32>> {
        let mut batch = Batch::default();
        let rows = batch.push_bidirectional(tokens.iter().copied());
        batch.set_last_visible(rows.clone().map(|row| row.min(real.saturating_sub(1))));
        self.executable.run(&batch, &[])?;
        let taps = Vec::from_iter((0..self.taps).map(|tap| self.executable.floats(tap)));
        let (hidden, mut encoded) = (self.hidden, vec![0.0; rows.len() * self.taps * self.hidden]);
        encoded.par_chunks_mut(hidden).enumerate().for_each(|(index, to)| {
            to.copy_from_slice(&taps[index % taps.len()][index / taps.len() * hidden..][..hidden]);
        });
        Ok(encoded)
    }
}

/// The last tap takes the place of a language model's logits.
fn program(model: &LoadedModel, precision: Precision) -> Result<Program> {
    let cache = model.kv_cache(&[MAX_TEXT_ROWS / PAGE_TOKENS], 0, precision, CacheType::F16)?;
    model.program(Head::Logits, Variant::default(), &cache)
}

/// Outputs every tap of a family but the last, which it returns.
fn build<const FAMILY: usize>(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    let taps = FAMILIES[FAMILY].facts().taps;
    let decoder = Decoder::read(keys)?;
    let rope = keys.rope(decoder.heads.dim)?;
    let attention = Attention { mask: Mask::ByRow, ..qwen3::attention(keys, &decoder, &rope)? };
    let mlp = Mlp::read(keys)?;

    let mut x = decoder.embed(model)?;
    for index in 0..taps[taps.len() - 1] {
        if taps.contains(&index) {
            model.ops().output(x)?;
        }
        x = decoder.block(&mut model.layer(index), x, &attention, &mlp)?;
    }
    Ok(x)
}

fn config_of(entries: &[Entry]) -> Result<serde_json::Value> {
    let dims = |module: &str| {
        let name = format!("model.{module}.weight");
        let entry = entries.iter().find(|entry| entry.name == name && !entry.dims.is_empty());
        entry.map(|entry| &entry.dims).ok_or(Error::MissingTensor(name))
    };
    let head_dim = dims("layers.0.self_attn.q_norm")?[0].max(1);
    Ok(json!({
        "model_type": "qwen3",
        "vocab_size": dims("embed_tokens")?[0],
        "hidden_size": dims("layers.0.input_layernorm")?[0],
        "intermediate_size": dims("layers.0.mlp.up_proj")?[0],
        "head_dim": head_dim,
        "num_attention_heads": dims("layers.0.self_attn.q_proj")?[0] / head_dim,
        "num_key_value_heads": dims("layers.0.self_attn.k_proj")?[0] / head_dim,
        "rope_theta": 1e6,
    }))
}
