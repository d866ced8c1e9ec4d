//! The settings that several families share, with their names in each kind of file. A setting of
//! one family alone is in that family's file.

use serde_json::{Value, json};

use super::FileKind;

/// One setting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Key {
    /// In config.json, in GGUF and in CMF; empty where that kind of file has no such key.
    names: [&'static str; 3],
    pub(super) unit: Unit,
}

/// How a file's value differs from the one that families see.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    /// Not at all.
    Same,
    /// Not at all, and the tensors say the same, so nothing is lost without it.
    Descriptive,
    /// CMF has `1 / value`.
    ReciprocalInCmf,
    /// CMF has `1 / value²`.
    InverseSquareInCmf,
    /// A flag for each layer, which config.json and CMF write as the words for its attention.
    LayerTypes,
    /// The same, for a flag that says whether a layer is recurrent.
    RecurrentLayerTypes,
    /// A flag for each layer, which config.json writes as 0 or 1.
    Bits,
}

#[rustfmt::skip]
mod keys {
    use super::{Key, Unit::*};

    //                                          config.json                GGUF                                CMF
    pub const VOCABULARY: Key =        Key::new("vocab_size",              "vocab_size",                       "vocab_size");
    pub const HIDDEN: Key =            Key::new("hidden_size",             "embedding_length",                 "hidden_size");
    pub const LAYERS: Key =            Key::new("num_hidden_layers",       "block_count",                      "num_layers");
    pub const CONTEXT: Key =           Key::new("max_position_embeddings", "context_length",                   "max_position_embeddings");
    pub const EPSILON: Key =           Key::new("rms_norm_eps",            "attention.layer_norm_rms_epsilon", "rms_norm_eps");
    pub const TIED: Key =              Key::new("tie_word_embeddings",     "",                                 "tie_word_embeddings").with(Descriptive);

    pub const HEADS: Key =             Key::new("num_attention_heads",     "attention.head_count",             "num_attention_heads");
    pub const KV_HEADS: Key =          Key::new("num_key_value_heads",     "attention.head_count_kv",          "num_kv_heads");
    pub const HEAD_DIM: Key =          Key::new("head_dim",                "attention.key_length",             "head_dim");
    pub const VALUE_DIM: Key =         Key::new("",                        "attention.value_length",           "").with(Descriptive);
    pub const WINDOW: Key =            Key::new("sliding_window",          "attention.sliding_window",         "sliding_window");
    pub const SLIDING_LAYERS: Key =    Key::new("layer_types",             "attention.sliding_window_pattern", "layer_types").with(LayerTypes);

    pub const MLP_WIDTH: Key =         Key::new("intermediate_size",       "feed_forward_length",              "intermediate_size").with(Descriptive);
    pub const EXPERTS: Key =           Key::new("num_local_experts",       "expert_count",                     "moe.num_experts");
    pub const TOP_K: Key =             Key::new("num_experts_per_tok",     "expert_used_count",                "moe.top_k");
    pub const EXPERT_WIDTH: Key =      Key::new("moe_intermediate_size",   "expert_feed_forward_length",       "moe.moe_intermediate_size");
    pub const RENORMALISE: Key =       Key::new("",                        "expert_weights_norm",              "moe.norm_topk_prob");
    pub const SHARED_WIDTH: Key =      Key::new("shared_expert_intermediate_size", "expert_shared_feed_forward_length", "moe.shared_expert_intermediate_size");

    pub const EMBEDDING_SCALE: Key =   Key::new("embedding_multiplier",    "embedding_scale",                  "embed_multiplier");
    pub const ATTENTION_SCALE: Key =   Key::new("attention_multiplier",    "attention.scale",                  "query_pre_attn_scalar").with(InverseSquareInCmf);
    pub const RESIDUAL_SCALE: Key =    Key::new("residual_multiplier",     "residual_scale",                   "");
    pub const LOGIT_DIVISOR: Key =     Key::new("logits_scaling",          "logit_scale",                      "logit_multiplier").with(ReciprocalInCmf);
}
pub use keys::*;

impl Key {
    pub const fn new(checkpoint: &'static str, gguf: &'static str, cmf: &'static str) -> Self {
        Self { names: [checkpoint, gguf, cmf], unit: Unit::Same }
    }

    pub const fn with(self, unit: Unit) -> Self {
        Self { unit, ..self }
    }

    pub fn name(self, kind: FileKind) -> Option<&'static str> {
        Some(self.names[kind as usize]).filter(|name| !name.is_empty())
    }

    /// The first name that it has, for messages.
    pub(super) fn any_name(self) -> &'static str {
        self.names.into_iter().find(|name| !name.is_empty()).unwrap_or_default()
    }
}

impl Unit {
    /// From a file's value to a family's. The error is a word that has no meaning here.
    pub(super) fn read(self, kind: FileKind, value: Value) -> Result<Value, String> {
        let flag = |item: &Value| match self.words(kind) {
            Some(words) if words.contains(item) => Ok(json!(*item == words[1])),
            Some(_) => Err(item.as_str().map_or(item.to_string(), String::from)),
            None => Ok(item.clone()),
        };
        Ok(match (self, kind, value.as_f64(), value.as_array()) {
            (Self::ReciprocalInCmf, FileKind::Cmf, Some(number), _) => finite(number.recip())?,
            (Self::InverseSquareInCmf, FileKind::Cmf, Some(number), _) => {
                finite(number.powf(-0.5))?
            }
            (_, _, _, Some(items)) => items.iter().map(flag).collect::<Result<_, _>>()?,
            _ => value,
        })
    }

    /// From a family's value to a file's.
    pub(super) fn write(self, kind: FileKind, value: &Value) -> Value {
        match (self, kind, value.as_f64(), value.as_array().zip(self.words(kind))) {
            (Self::ReciprocalInCmf, FileKind::Cmf, Some(number), _) => json!(number.recip()),
            (Self::InverseSquareInCmf, FileKind::Cmf, Some(number), _) => json!(number.powi(-2)),
            (_, _, _, Some((flags, words))) => {
                flags.iter().map(|flag| words[usize::from(*flag == true)].clone()).collect()
            }
            _ => value.clone(),
        }
    }

    /// What a file writes for a flag that is off, and for one that is on.
    fn words(self, kind: FileKind) -> Option<[Value; 2]> {
        match (self, kind) {
            (Self::LayerTypes, FileKind::Checkpoint) => {
                Some(["full_attention", "sliding_attention"].map(Value::from))
            }
            (Self::LayerTypes, FileKind::Cmf) => {
                Some(["FullAttention", "SlidingAttention"].map(Value::from))
            }
            (Self::RecurrentLayerTypes, FileKind::Checkpoint) => {
                Some(["full_attention", "linear_attention"].map(Value::from))
            }
            (Self::Bits, FileKind::Checkpoint) => Some([0, 1].map(Value::from)),
            _ => None,
        }
    }
}

/// JSON would make null of an infinity, and null means that the default applies.
fn finite(number: f64) -> Result<Value, String> {
    number.is_finite().then(|| json!(number)).ok_or_else(|| "a number out of range".into())
}
