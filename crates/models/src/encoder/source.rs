//! Brings an encoder's files into the form that tracing takes.

use quantmill_files::{Checkpoint, Entry, ModelFiles, safetensors_entries};
use quantmill_graph::Value;

use super::stages::{SCORE_LAYER, Scoring, Stages};
use super::{bert, is_encoder_family};
use crate::blueprint::ModelSource;
use crate::families::{Family, qwen3};
use crate::json::Object;
use crate::keys::Keys;
use crate::names::{EMBEDDING, HEAD, Role};
use crate::tensors::Tensors;
use crate::trace::Trace;
use crate::{Error, Result};

/// The layers before pooling.
#[derive(Clone, Copy, PartialEq)]
pub enum Trunk {
    Bert,
    Qwen3,
}

/// What config.json or GGUF calls the model's family.
pub fn architecture_of(files: &ModelFiles) -> &str {
    let name = match files {
        ModelFiles::Checkpoint(checkpoint) => checkpoint.config()["model_type"].as_str(),
        ModelFiles::Gguf(gguf) => gguf.metadata().get("general.architecture").ok().flatten(),
        ModelFiles::Cmf(_) => None,
    };
    name.unwrap_or_default()
}

impl Trunk {
    pub fn of(files: &ModelFiles) -> Result<Self> {
        match architecture_of(files) {
            "qwen3" => Ok(Self::Qwen3),
            name if is_encoder_family(name) => Ok(Self::Bert),
            name => Err(Error::UnknownArchitecture {
                name: name.into(),
                known: "for embedding and reranking, bert, xlm-roberta and qwen3".into(),
            }),
        }
    }

    fn family(self) -> &'static Family {
        match self {
            Self::Bert => &bert::FAMILY,
            Self::Qwen3 => &qwen3::FAMILY,
        }
    }

    /// The last hidden state of every token.
    fn apply(self, keys: &mut Keys, model: &mut Trace) -> Result<Value> {
        match self {
            Self::Bert => (bert::FAMILY.build)(keys, model),
            Self::Qwen3 => {
                let (decoder, x) = qwen3::hidden_states(keys, model)?;
                decoder.norm.apply(model, x, "output_norm")
            }
        }
    }

    /// The name that the family's table has for a checkpoint's tensor. Checkpoints differ by whether
    /// the trunk was saved alone or with a head.
    fn usual_name(self, name: &str) -> String {
        let is_in_trunk =
            ["embed_tokens.", "layers.", "norm."].iter().any(|it| name.starts_with(it));
        match self {
            Self::Bert => (name.trim_start_matches("bert.").trim_start_matches("roberta."))
                .replace(".gamma", ".weight")
                .replace(".beta", ".bias"),
            Self::Qwen3 if is_in_trunk => format!("model.{name}"),
            Self::Qwen3 if name == "score.weight" => format!("{SCORE_LAYER}.weight"),
            Self::Qwen3 => name.into(),
        }
    }
}

pub fn open(
    files: &ModelFiles,
    trunk: Trunk,
    stages: &Stages,
) -> Result<ModelSource<impl FnOnce(&mut Keys, &mut Trace) -> Result<Value>>> {
    let family = trunk.family();
    let (keys, mut tensors) = match files {
        ModelFiles::Checkpoint(checkpoint) => of_checkpoint(checkpoint, trunk, stages)?,
        ModelFiles::Gguf(gguf) => {
            let mut tensors = Tensors::gather(gguf.entries(), Role::in_gguf)?;
            let mut keys = Keys::of_gguf(gguf.metadata(), family.gguf.architecture, &mut tensors)?;
            ["pooling_type", "classifier.output_labels"].into_iter().for_each(|it| keys.ignore(it));
            (keys, tensors)
        }
        ModelFiles::Cmf(_) => return Err(Error::NoEncoder),
    };
    // A language model's head plays no part, and nor does BERT's pooler in an embedder.
    let embeds = stages.scoring.is_none();
    tensors.skip(|name| name == HEAD || embeds && name.starts_with("cls."));
    let build = move |keys: &mut Keys, model: &mut Trace| {
        let hidden_states = trunk.apply(keys, model)?;
        stages.apply(model, hidden_states)
    };
    Ok(ModelSource { family, build, names: family.names, keys, tensors })
}

fn of_checkpoint(
    checkpoint: &Checkpoint,
    trunk: Trunk,
    stages: &Stages,
) -> Result<(Keys, Tensors)> {
    let (family, config) = (trunk.family(), checkpoint.config());
    let mut keys = Keys::of_checkpoint(config, family.defaults);
    let mut entries = checkpoint.entries().to_vec();
    entries.retain(|entry| {
        let name = trunk.usual_name(&entry.name);
        !family.unused.iter().any(|start| name.starts_with(start))
    });
    let role = |name: &str| Role::translated(family.names, &trunk.usual_name(name));
    let mut tensors = Tensors::gather(&entries, role)?;

    for dense in &stages.dense {
        let Some(folder) = &dense.folder else { continue };
        for entry @ Entry { name, .. } in &safetensors_entries(folder, "model")? {
            let stored = quantmill_files::StoredTensor::whole(entry)?;
            tensors.insert(name.replacen("linear", &dense.module, 1), stored)?;
        }
    }
    // XLM-RoBERTa counts positions from past its padding token. GGUF has those rows cut off already.
    if config["model_type"] == "xlm-roberta"
        && let Some(table) = tensors.take(bert::POSITIONS)
    {
        let padding: u16 = Object(config).get("pad_token_id")?.unwrap_or(1);
        let rows = Vec::from_iter(usize::from(padding) + 1..table.shape.rows);
        keys.replace("max_position_embeddings", rows.len());
        tensors.insert(bert::POSITIONS.into(), table.select_rows(table.shape.rows, &rows)?)?;
    }
    if let Some(Scoring { answers: Some(answers), .. }) = &stages.scoring {
        let head = tensors.iter().filter(|(name, _)| [HEAD, EMBEDDING].contains(&name.as_str()));
        let head = head.min_by_key(|(name, _)| *name != HEAD).map(|(_, stored)| stored);
        let head = head.ok_or_else(|| Error::MissingTensor(HEAD.into()))?;
        if answers.iter().any(|&id| id >= head.shape.rows) {
            return Err(Error::Config("it scores a token outside its vocabulary".into()));
        }
        let rows = head.select_rows(head.shape.rows, answers)?;
        tensors.insert(format!("{SCORE_LAYER}.weight"), rows)?;
    }
    Ok((keys, tensors))
}
