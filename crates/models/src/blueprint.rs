//! A model whose tensors have been matched with its architecture, before any is read.

use std::sync::Arc;

use quantmill_files::{Entry, ModelFiles, StoredTensor};
use quantmill_graph::{Op, Value};
use quantmill_quant::Format;

use crate::adapter::LoraPool;
use crate::convention::ValueMap;
use crate::families::{self, Build, Family, cmf, qwen3_vl_moe};
use crate::json::Object;
use crate::keys::{FileKind, Keys, LAYERS, TIED};
use crate::names::{EMBEDDING, HEAD, NameTable, Role};
use crate::tensors::Tensors;
use crate::trace::Trace;
use crate::vision::Tower;
use crate::{
    Adapter, Architecture, DraftBlueprint, Error, Parameter, Parameters, Recipe, Result, Skill,
    encoder, mlx,
};

/// ollama's files keep these beside the decoder: the vision and audio towers, their projectors, and
/// the layers for multi-token prediction. Some files of Gemma 4's drafter keep its clusters of tokens.
const UNUSED_IN_GGUF: &[&str] = &["v.", "a.", "mm.", "model.vision_tower.", "mtp.", "masked_embd_"];

/// A complete model that is still in its files.
#[derive(Clone, Debug)]
pub struct Blueprint {
    /// What it computes.
    pub architecture: Architecture,
    /// Its tensors.
    pub parameters: Parameters,
    /// The skills that are loaded beside it.
    pub skills: Vec<Skill>,
    /// The adapters that are loaded beside it.
    pub adapters: Vec<Adapter>,
    /// The model that can draft for it. An engine loads that only if it is going to draft.
    pub drafter: Option<Box<DraftBlueprint>>,
    /// The vision tower that is loaded beside it.
    pub tower: Option<Arc<Tower>>,
    /// What it is quantised to while loading.
    pub(crate) recipe: Option<Recipe>,
    /// What checkpoints, and so PEFT's adapters, call its modules.
    pub(crate) names: &'static [NameTable],
    /// The names of tensors in its files that play no part in the logits.
    pub(crate) skipped: Vec<String>,
}

impl Blueprint {
    /// Checks that the files hold exactly the tensors that their family declares. Those of `skill`
    /// take the place of the base model's.
    pub fn read(files: &ModelFiles, skill: Option<&str>) -> Result<Self> {
        if files.entries().is_empty() {
            return Err(Error::NoWeights);
        }
        let is_encoder =
            |error| if encoder::is_encoder(files) { Error::EncoderOnly } else { error };
        let source = ModelSource::open(files, skill).map_err(is_encoder)?;
        if source.is_mtp_block_alone(files) {
            return Err(Error::DrafterAlone);
        }
        Self::match_tensors(source, None).map_err(is_encoder)
    }

    /// Traces a model, or a drafter for `target`, and finds each tensor that it declares.
    pub(crate) fn match_tensors(
        source: ModelSource<impl FnOnce(&mut Keys, &mut Trace) -> Result<Value>>,
        target: Option<&Architecture>,
    ) -> Result<Self> {
        let ModelSource { family, build, names, keys, mut tensors } = source;
        let file = keys.kind();
        let interleaved = file == FileKind::Gguf && family.gguf.interleaved_rope;
        let architecture = Architecture::trace_for(target, family, build, keys, &tensors.shapes())?;
        tensors.arrange_for(&architecture)?;
        let tied = architecture.settings.get(TIED) == Some(true) && tie_head(&mut tensors)?;

        let mut list = vec![];
        for declaration in architecture.declarations.iter().filter(|it| !tied || it.name != HEAD) {
            let name = &declaration.name;
            let stored = match declaration.conversion.values {
                ValueMap::Constant(_) if file == FileKind::Checkpoint => {
                    StoredTensor::zeros(name, declaration.shape)
                }
                _ => tensors.take(name).ok_or_else(|| Error::MissingTensor(name.clone()))?,
            };
            let mut own = declaration.clone();
            if tensors.gains_are_whole && own.conversion.values == ValueMap::AddOne {
                own.conversion.values = ValueMap::Identity;
            }
            let mut parameter = Parameter::new(own, stored, file)?;
            if interleaved && let Some(order) = declaration.deinterleaving() {
                parameter.stored = order.apply(&parameter.stored)?;
            }
            list.push(parameter);
        }
        tensors.drop_zero_biases()?;
        if let Some((_, StoredTensor { name, .. })) = tensors.iter().next() {
            return Err(Error::UnknownTensor {
                name: name.clone(),
                architecture: architecture.name,
            });
        }
        let (skills, adapters, drafter, tower, recipe) = Default::default();
        let (parameters, skipped) = (Parameters { list, tied }, tensors.skipped);
        let mut blueprint = Self {
            architecture,
            parameters,
            skills,
            adapters,
            drafter,
            tower,
            recipe,
            names,
            skipped,
        };
        blueprint.unify_expert_formats();
        Ok(blueprint)
    }

    /// Lets it be converted without the tensors that it does not read, such as those of its towers.
    /// Returns their names.
    pub fn drop_unread_tensors(&mut self) -> Vec<String> {
        std::mem::take(&mut self.skipped)
    }

    /// The size of all weights as they are loaded, those of skills, adapters and a tower included.
    pub fn weight_bytes(&self) -> usize {
        let lora = self.lora_bytes().map(|(_, bytes)| bytes);
        let tower = self.tower.as_ref().map(|tower| tower.weight_bytes);
        self.all_parameters().map(Parameter::bytes).chain(lora).chain(tower).sum()
    }

    /// Its tensors, then those that skills and adapters put in their place.
    pub fn all_parameters(&self) -> impl Iterator<Item = &Parameter> {
        let of_skills = self.skills.iter().map(|skill| &skill.changes);
        let of_adapters = self.adapters.iter().flat_map(|adapter| &adapter.saved_modules);
        let sets = [&self.parameters].into_iter().chain(of_skills).chain(of_adapters);
        sets.flat_map(|set| &set.list)
    }

    /// The name of each weight that adapters change, and the size of their factors for it.
    pub fn lora_bytes(&self) -> impl Iterator<Item = (&str, usize)> {
        LoraPool::all(&self.adapters).map(|pool| (pool.weight, pool.bytes()))
    }

    pub(crate) fn check_name_is_free(&self, name: &str) -> Result<()> {
        let skills = self.skills.iter().map(|skill| &skill.id);
        let mut names = skills.chain(self.adapters.iter().map(|adapter| &adapter.name));
        if names.any(|taken| taken == name) { Err(Error::NameTaken(name.into())) } else { Ok(()) }
    }

    /// One kernel reads both the gate and the up weights of experts, so this gives both a format
    /// that holds either without loss.
    pub(crate) fn unify_expert_formats(&mut self) {
        for op in self.architecture.body().ops() {
            let Op::Experts(op) = op else { continue };
            let names = [op.first_stage().0.weight.name(), op.up.weight.name()];
            let list = self.parameters.list.iter_mut();
            let mut pair: Vec<_> = list.filter(|it| names.contains(&it.name())).collect();
            if let [gate, up] = &mut pair[..] {
                // They read one input too, so both have the same order of columns, or neither has any.
                let common = match (gate.column_order(), up.column_order()) {
                    (None, None) => gate.format.common(up.format),
                    (first, second) if first == second && gate.format == up.format => up.format,
                    _ => Format::F32,
                };
                (gate.format, up.format) = (common, common);
            }
        }
    }
}

/// What a model's files provide, in the same form for every kind of file.
pub(crate) struct ModelSource<B = Build> {
    pub family: &'static Family,
    pub build: B,
    pub names: &'static [NameTable],
    pub keys: Keys,
    pub tensors: Tensors,
}

impl ModelSource {
    pub fn of_checkpoint(config: &serde_json::Value, mut entries: Vec<Entry>) -> Result<Self> {
        let family = Family::of_model_type(families::decoder_type(
            config,
            &Object(config).require::<String>("model_type")?,
        ))?;
        let mut keys = Keys::of_checkpoint(config, family.defaults);
        let mut names = family.names.to_vec();
        if family.name() == qwen3_vl_moe::FAMILY.name() {
            names.insert(0, qwen3_vl_moe::names_for(&entries));
        }
        names.push(mlx::NAMES);
        let gains_are_whole = mlx::normalise(&mut entries);
        let mut tensors = gather(entries, &names, &[family.unused, mlx::UNUSED].concat())?;
        tensors.gains_are_whole = gains_are_whole;
        if let (Some(1..), Some(layers)) =
            (keys.named::<usize>("num_nextn_predict_layers")?, keys.peek(LAYERS)?)
        {
            tensors.skip_layers_from(layers);
        }
        Ok(Self { family, build: family.build, names: family.names, keys, tensors })
    }

    pub fn open(files: &ModelFiles, skill: Option<&str>) -> Result<Self> {
        let entries = files.entries_with(skill)?;
        match files {
            ModelFiles::Checkpoint(checkpoint) => Self::of_checkpoint(checkpoint.config(), entries),
            ModelFiles::Cmf(file) => {
                let arch = &file.header()["arch"];
                let family = cmf::family(&Object(arch).require::<String>("arch_name")?)?;
                let (keys, tensors) =
                    (Keys::of_cmf(arch), gather(entries, cmf::NAMES, cmf::UNUSED)?);
                Ok(Self { family, build: cmf::build, names: cmf::NAMES, keys, tensors })
            }
            ModelFiles::Gguf(gguf) => {
                let architecture = gguf.metadata().require("general.architecture")?;
                let names = [families::ollama_names(architecture)];
                let mut tensors = gather(entries, &names, UNUSED_IN_GGUF)?;
                let mut keys = Keys::of_gguf(gguf.metadata(), architecture, &mut tensors)?;
                let family = Family::of_gguf(architecture, &mut keys)?;
                Ok(Self { family, build: family.build, names: family.names, keys, tensors })
            }
        }
    }
}

/// Gathers the entries whose names start with none of `unused`. The others may have any type.
fn gather(entries: Vec<Entry>, names: &[NameTable], unused: &[&str]) -> Result<Tensors> {
    let is_unused = |entry: &Entry| unused.iter().any(|start| entry.name.starts_with(start));
    let (skipped, entries): (Vec<_>, _) = entries.into_iter().partition(is_unused);
    let mut tensors = Tensors::gather(&entries, |name| Role::translated(names, name))?;
    tensors.skipped.extend(skipped.into_iter().map(|entry| entry.name));
    Ok(tensors)
}

/// Ties the head to the embedding as transformers does: a file may have either of them or two equal
/// copies, but a head that differs is kept. Returns whether they are tied.
fn tie_head(tensors: &mut Tensors) -> Result<bool> {
    let (embedding, head) = match (tensors.take(EMBEDDING), tensors.take(HEAD)) {
        (Some(embedding), Some(head)) if !head.has_values_of(&embedding)? => {
            (Some(embedding), Some(head))
        }
        (embedding, head) => (embedding.or(head), None),
    };
    let tied = head.is_none();
    for (name, stored) in [(EMBEDDING, embedding), (HEAD, head)] {
        stored.map_or(Ok(()), |stored| tensors.insert(name.into(), stored))?;
    }
    Ok(tied)
}
