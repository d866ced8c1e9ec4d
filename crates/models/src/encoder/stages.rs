//! What surrounds an encoder's trunk: its prompts, its pooling, its dense layers and its score.
//!
//! A folder of sentence-transformers lists these in `modules.json`. GGUF keeps only the pooling and
//! a reranker's layers and prompt.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Component, Path, PathBuf};

use quantmill_files::{Checkpoint, Gguf, ModelFiles, read_json, read_text};
use quantmill_graph::Value;
use serde_json::{Value as Json, json};

use super::source::{Trunk, architecture_of};
use crate::json::Object;
use crate::keys::{MAX_SIZE, within};
use crate::trace::Trace;
use crate::{Error, Result};

/// GGUF's name for a reranker's last layer.
pub const SCORE_LAYER: &str = "cls.output";

/// Qwen3-Reranker was trained with this prompt, and is near random without it.
const QWEN3_TEMPLATE: &str = "<|im_start|>system\nJudge whether the Document meets the requirements \
    based on the Query and the Instruct provided. Note that the answer can only be \"yes\" or \
    \"no\".<|im_end|>\n<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: \
    {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
const QWEN3_INSTRUCTION: &str =
    "Given a web search query, retrieve relevant passages that answer the query";
/// The ids of "yes" and "no" in Qwen3's vocabulary.
const QWEN3_ANSWERS: [usize; 2] = [9693, 2152];

/// Which of a text's rows stand for all of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pooling {
    /// The mean of all.
    #[default]
    Mean,
    /// The mean of those after the prompt.
    MeanAfterPrompt,
    /// The first, which is `[CLS]`.
    First,
    /// The last.
    Last,
}

/// How a reranker's row becomes its score. The logit is its first element, less the second if it has
/// two.
#[derive(Clone, Debug)]
pub struct Scoring {
    /// Whether the score is the sigmoid of the logit, and not the logit itself.
    pub sigmoid: bool,
    /// A prompt with `{query}` and `{document}`. Without one, the tokenizer joins the pair.
    pub template: Option<String>,
    /// The rows of a language model's head that are its last layer: "yes", then "no".
    pub(super) answers: Option<Vec<usize>>,
}

/// A linear layer after pooling.
#[derive(Clone, Debug)]
pub(super) struct Dense {
    pub module: String,
    /// Where its weights are, unless they are the trunk's neighbours.
    pub folder: Option<PathBuf>,
    width: usize,
    bias: bool,
    tanh: bool,
}

/// All that an encoder does beside its trunk.
#[derive(Clone, Debug, Default)]
pub struct Stages {
    /// Texts to put before an input, by name.
    pub prompts: BTreeMap<String, String>,
    /// The one for inputs that name none.
    pub default_prompt: String,
    /// Whether texts are put in lower case before they are tokenised.
    pub lowercase: bool,
    /// The most tokens in a text, if the files limit that beyond the count of positions.
    pub max_tokens: Option<usize>,
    /// Whether a text that is truncated loses its start, and not its end.
    pub truncates_start: bool,
    /// Its pooling.
    pub pooling: Pooling,
    pub(super) dense: Vec<Dense>,
    /// Whether embeddings are scaled to unit length.
    pub normalises: bool,
    /// How many of an embedding's dimensions are kept after that, if not all.
    pub dimensions: Option<NonZeroUsize>,
    /// Whether the pooling is only assumed, since the folder lists no stages.
    pub are_assumed: bool,
    /// Only a reranker has this.
    pub scoring: Option<Scoring>,
}

/// Whether the files say that a family which could also be a language model is an encoder.
pub fn are_declared(files: &ModelFiles) -> bool {
    match files {
        ModelFiles::Checkpoint(checkpoint) => {
            checkpoint.folder().join("modules.json").exists() || is_qwen3_reranker(checkpoint)
        }
        ModelFiles::Gguf(gguf) => {
            let key = format!("{}.pooling_type", architecture_of(files));
            matches!(gguf.metadata().get::<i64>(&key), Ok(Some(1..)))
        }
        ModelFiles::Cmf(_) => false,
    }
}

/// It was first published as a plain language model, which only its name gives away.
fn is_qwen3_reranker(checkpoint: &Checkpoint) -> bool {
    let path = std::path::absolute(checkpoint.folder()).unwrap_or_default();
    // A hub cache has the name two levels above the files.
    let in_cache = path.parent().filter(|it| it.ends_with("snapshots")).and_then(Path::parent);
    let name = in_cache.unwrap_or(&path).file_name().unwrap_or_default().to_string_lossy();
    checkpoint.config()["model_type"] == "qwen3" && name.to_lowercase().contains("qwen3-reranker")
}

impl Stages {
    pub(super) fn read(files: &ModelFiles, trunk: Trunk) -> Result<Self> {
        match files {
            ModelFiles::Checkpoint(checkpoint) => Self::of_checkpoint(checkpoint, trunk),
            ModelFiles::Gguf(gguf) => Self::of_gguf(gguf, architecture_of(files), trunk),
            ModelFiles::Cmf(_) => Err(Error::NoEncoder),
        }
    }

    /// The row of each text, from the hidden states of its tokens. The batch says which are pooled.
    pub(super) fn apply(&self, model: &mut Trace, hidden_states: Value) -> Result<Value> {
        let mut x = model.ops().pool(hidden_states)?;
        for dense in &self.dense {
            x = model.linear(x, &dense.module, dense.width, dense.bias)?;
            x = if dense.tanh { model.ops().softcap(x, 1.0)? } else { x };
        }
        Ok(x)
    }

    fn of_gguf(gguf: &Gguf, architecture: &str, trunk: Trunk) -> Result<Self> {
        let (metadata, key) = (gguf.metadata(), |name| format!("{architecture}.{name}"));
        let has = |module| gguf.entries().iter().any(|it| it.name == format!("{module}.weight"));
        let mut stages = Self::default();
        match metadata.get::<i64>(&key("pooling_type"))? {
            _ if has(SCORE_LAYER) && trunk == Trunk::Bert && !has("cls") => {
                let problem = "llama.cpp's converter has dropped this reranker's pooler, without \
                               which its scores are wrong; use its checkpoint";
                return Err(Error::Mismatch(problem.into()));
            }
            _ if has(SCORE_LAYER) && trunk == Trunk::Bert => {
                stages.score_first_row(metadata.require(&key("embedding_length"))?, true);
            }
            Some(4) if trunk == Trunk::Qwen3 => {
                let template = metadata.require::<&str>("tokenizer.chat_template.rerank")?;
                let scoring =
                    Scoring { sigmoid: true, template: Some(template.into()), answers: None };
                stages.score_last_row(2, scoring);
            }
            None | Some(1) => stages.pooling = Pooling::Mean,
            Some(2) => stages.pooling = Pooling::First,
            Some(3) => stages.pooling = Pooling::Last,
            Some(other) => return Err(Error::unsupported(key("pooling_type"), other)),
        }
        // GGUF does not say, and llama.cpp's server normalises.
        stages.normalises = stages.scoring.is_none();
        Ok(stages)
    }

    fn of_checkpoint(checkpoint: &Checkpoint, trunk: Trunk) -> Result<Self> {
        let (folder, config) = (checkpoint.folder(), checkpoint.config());
        let whole = optional_json(folder, "config_sentence_transformers.json")?;
        let first_stage = optional_json(folder, "sentence_bert_config.json")?;
        let tokenizer = optional_json(folder, "tokenizer_config.json")?;
        // A tokenizer without a limit has 1e30.
        let tokenizer_limit = tokenizer["model_max_length"].as_u64().map(|it| it as usize);
        let mut stages = Self {
            lowercase: Object(&first_stage).flag("do_lower_case")?,
            max_tokens: Object(&first_stage).get("max_seq_length")?.or(tokenizer_limit),
            truncates_start: tokenizer["truncation_side"] == "left",
            dimensions: Object(&whole).get("truncate_dim")?,
            ..Self::default()
        };
        stages.read_prompts(Object(&whole))?;
        let answers = stages.read_modules(folder)?;

        // Each version of sentence-transformers has kept a reranker's activation in another place.
        let activation = (whole["activation_fn"].as_str())
            .or(config["sentence_transformers"]["activation_fn"].as_str())
            .or(config["sbert_ce_default_activation_function"].as_str());
        let sigmoid = || is_activation("activation_fn", activation, "Sigmoid");
        let class = config["architectures"][0].as_str().unwrap_or_default();
        let classifies = class.ends_with("ForSequenceClassification");
        let pools = !classifies && answers.is_none() && !is_qwen3_reranker(checkpoint);
        match trunk {
            _ if pools => stages.are_assumed = !folder.join("modules.json").exists(),
            Trunk::Bert => {
                stages.score_first_row(Object(config).require("hidden_size")?, sigmoid()?)
            }
            Trunk::Qwen3 => {
                let template = Some(stages.take_qwen3_template(checkpoint)?);
                let answers = (!classifies).then(|| answers.unwrap_or(QWEN3_ANSWERS.into()));
                let width = answers.as_ref().map_or(1, Vec::len);
                stages.score_last_row(width, Scoring { sigmoid: sigmoid()?, template, answers });
            }
        }
        Ok(stages)
    }

    fn read_prompts(&mut self, config: Object) -> Result<()> {
        let prompts: Option<BTreeMap<String, Option<String>>> = config.get("prompts")?;
        // sentence-transformers gives every model these two.
        self.prompts = ["query", "document"].map(|name| (name.into(), String::new())).into();
        self.prompts
            .extend(prompts.into_iter().flatten().filter_map(|(name, it)| Some((name, it?))));
        if let Some(name) = config.get::<String>("default_prompt_name")? {
            let unknown = || Error::Config(format!("it lacks its default prompt, `{name}`"));
            self.default_prompt = self.prompts.get(&name).ok_or_else(unknown)?.clone();
        }
        Ok(())
    }

    /// Returns the ids of the tokens whose logits are scored, if a stage names any.
    fn read_modules(&mut self, folder: &Path) -> Result<Option<Vec<usize>>> {
        let mut answers = None;
        for module in optional_json(folder, "modules.json")?.as_array().into_iter().flatten() {
            let class: String = Object(module).require("type")?;
            let path: PathBuf = Object(module).require("path")?;
            if !path.components().all(|part| matches!(part, Component::Normal(_))) {
                return Err(Error::Config(format!("the stage {path:?} is outside its folder")));
            }
            let config = || read_json::<Json>(&folder.join(&path).join("config.json"));
            match class.rsplit('.').next() {
                Some("Transformer") if path.as_os_str().is_empty() => {}
                Some("Pooling") => self.pooling = pooling(Object(&config()?))?,
                Some("Dense") if !self.normalises => {
                    self.add_dense(Object(&config()?), folder.join(&path))?;
                }
                Some("Normalize") => self.normalises = true,
                Some("LogitScore") => {
                    let config = &config()?;
                    let (yes, no) = (
                        Object(config).require("true_token_id")?,
                        Object(config).get("false_token_id")?,
                    );
                    answers = Some([yes].into_iter().chain(no).collect());
                }
                _ => {
                    return Err(Error::unsupported("modules.json", format!("{class} at {path:?}")));
                }
            }
        }
        Ok(answers)
    }

    fn add_dense(&mut self, config: Object, folder: PathBuf) -> Result<()> {
        const ACTIVATION: &str = "activation_function";
        config.insist("use_residual", json!(false))?;
        config.insist("module_input_name", json!("sentence_embedding"))?;
        self.dense.push(Dense {
            module: format!("dense_{}", self.dense.len()),
            folder: Some(folder),
            width: within("dense width", config.require("out_features")?, MAX_SIZE)?,
            bias: config.get("bias")?.unwrap_or(true),
            tanh: is_activation(ACTIVATION, config.0[ACTIVATION].as_str(), "Tanh")?,
        });
        Ok(())
    }

    /// The default prompt is the instruction within the template. Other rerankers are built on Qwen3
    /// too, and this template would silently spoil their scores.
    fn take_qwen3_template(&mut self, checkpoint: &Checkpoint) -> Result<String> {
        let own = read_text(&checkpoint.folder().join("chat_template.jinja")).unwrap_or_default();
        if !is_qwen3_reranker(checkpoint) && !own.contains("Judge whether the Document meets") {
            let problem = "of the rerankers on Qwen3, only Qwen3-Reranker is supported, and neither \
                           this folder's name nor its chat template is that model's";
            return Err(Error::Mismatch(problem.into()));
        }
        let given = std::mem::take(&mut self.default_prompt);
        let instruction = if given.is_empty() { QWEN3_INSTRUCTION } else { &given };
        Ok(QWEN3_TEMPLATE.replace("{instruction}", instruction))
    }

    /// `score(tanh(dense(first row)))`
    fn score_first_row(&mut self, hidden: usize, sigmoid: bool) {
        let layer = |module: &str, width, tanh| Dense {
            module: module.into(),
            folder: None,
            width,
            bias: true,
            tanh,
        };
        self.pooling = Pooling::First;
        self.dense = vec![layer("cls", hidden, true), layer(SCORE_LAYER, 1, false)];
        self.scoring = Some(Scoring { sigmoid, template: None, answers: None });
    }

    fn score_last_row(&mut self, width: usize, scoring: Scoring) {
        let module = SCORE_LAYER.into();
        self.pooling = Pooling::Last;
        self.dense = vec![Dense { module, folder: None, width, bias: false, tanh: false }];
        self.scoring = Some(scoring);
    }
}

fn optional_json(folder: &Path, name: &str) -> Result<Json> {
    let path = folder.join(name);
    Ok(if path.exists() { read_json(&path)? } else { Json::Null })
}

/// Whether PyTorch's class is `usual`, which is also the default. Its only alternative is none at all.
fn is_activation(key: &str, class: Option<&str>, usual: &str) -> Result<bool> {
    match class.and_then(|class| class.rsplit('.').next()).unwrap_or(usual) {
        "Identity" => Ok(false),
        name if name == usual => Ok(true),
        name => Err(Error::unsupported(key, name)),
    }
}

/// Newer files name their modes, and older ones have a flag for each.
fn pooling(config: Object) -> Result<Pooling> {
    let modes: Vec<&str> = match &config.0["pooling_mode"] {
        Json::String(mode) => vec![mode],
        Json::Array(modes) => modes.iter().filter_map(Json::as_str).collect(),
        _ => (config.0.as_object().into_iter().flatten())
            .filter_map(|(key, on)| key.strip_prefix("pooling_mode_").filter(|_| *on == true))
            .collect(),
    };
    match (&modes[..], config.get("include_prompt")?.unwrap_or(true)) {
        (["mean" | "mean_tokens"], true) => Ok(Pooling::Mean),
        (["mean" | "mean_tokens"], false) => Ok(Pooling::MeanAfterPrompt),
        (["cls" | "cls_token"], true) => Ok(Pooling::First),
        (["cls" | "cls_token"], false) => Err(Error::unsupported("include_prompt", false)),
        (["lasttoken"], _) => Ok(Pooling::Last),
        _ => Err(Error::unsupported("pooling_mode", format!("{modes:?}"))),
    }
}
