//! Between GGUF's metadata and [`Keys`]. GGUF leaves some settings to its tensors.

use quantmill_files::{self as files, Metadata};
use quantmill_quant::Shape;
use serde_json::{Value, json};

use super::{EXPERT_WIDTH, FileKind, Keys, LAYERS, MLP_WIDTH, SHARED_WIDTH, VOCABULARY, Values};
use crate::names::EMBEDDING;
use crate::tensors::Tensors;
use crate::{Error, Result};

/// The tensor that divides RoPE's frequencies. It is a setting, and is read and written as one.
pub const ROPE_FACTORS: &str = "rope_freqs.weight";
/// LongRoPE's two such tensors, short first.
pub const LONG_ROPE_FACTORS: [&str; 2] = ["rope_factors_short.weight", "rope_factors_long.weight"];
const ALL_FACTORS: [&str; 3] = [ROPE_FACTORS, LONG_ROPE_FACTORS[0], LONG_ROPE_FACTORS[1]];

/// Keys that change nothing, or nothing unless a key that is read brings them into play.
const HARMLESS: &[&str] = &[
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "attention.sliding_window_pattern",
    "rope.freq_base_swa",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "tensor_data_layout",
];

/// The starts of the keys with which ollama's files describe their towers.
const OF_TOWERS: &[&str] =
    &["vision.", "audio.", "mm.", "vision_", "image_token_", "spatial_merge_size"];

impl Keys {
    /// The keys of `architecture`, and those that follow from the tensors. It takes from `tensors`
    /// the RoPE factors, and the layers for multi-token prediction, which the decoder does not use.
    pub fn of_gguf(metadata: &Metadata, architecture: &str, tensors: &mut Tensors) -> Result<Self> {
        let prefix = format!("{architecture}.");
        let own =
            |(key, value): (&str, _)| Some((key.strip_prefix(&prefix)?.into(), to_json(value)));
        let mut keys =
            Self::new(FileKind::Gguf, &prefix, metadata.iter().filter_map(own).collect());
        keys.from_gguf_file = true;
        // This is ollama's name for it.
        keys.rename("norm_top_k_prob", "expert_weights_norm");

        // The count of layers includes the MTP blocks. In a drafter's own file they are all of them.
        if let Some(extra @ 1..) = keys.named::<usize>("nextn_predict_layers")?
            && keys.peek(LAYERS)? != Some(extra)
        {
            let layers = keys.require::<usize>(LAYERS)?.saturating_sub(extra);
            keys.values.insert("block_count".into(), json!(layers));
            tensors.skip_layers_from(layers);
        }
        for name in ALL_FACTORS {
            let Some(factors) = tensors.take(name) else { continue };
            let expected = Shape::matrix(1, factors.shape.columns);
            if factors.shape != expected {
                return Err(Error::WrongShape {
                    name: factors.name,
                    found: factors.shape,
                    expected,
                });
            }
            keys.values.insert(name.into(), json!(factors.read()?.decode()));
        }
        for (key, tensor) in [
            (VOCABULARY, EMBEDDING),
            (SHARED_WIDTH, "ffn_up_shexp.weight"),
            (EXPERT_WIDTH, "ffn_up_exps.weight"),
            (MLP_WIDTH, "ffn_up_exps.weight"),
        ] {
            let shape =
                tensors.iter().find(|(name, _)| name.ends_with(tensor)).map(|it| it.1.shape);
            let (Some(name), Some(shape)) = (key.name(FileKind::Gguf), shape) else { continue };
            // The stated size of a vocabulary may leave out the embedding's padding.
            if key == VOCABULARY || !keys.values.contains_key(name) {
                keys.values.insert(name.into(), json!(shape.rows));
            }
        }
        Ok(keys)
    }

    /// An unknown key that is zero or false turns off something that the family lacks anyway.
    pub(super) fn refuse_unread_gguf_keys(&self) -> Result<()> {
        let matters = |(name, value): &(&String, &Value)| {
            let off = **value == false || value.as_f64() == Some(0.0);
            let of_tower = OF_TOWERS.iter().any(|start| name.starts_with(start));
            !off && !of_tower && !self.asked.contains(*name) && !HARMLESS.contains(&name.as_str())
        };
        let unread = self.values.iter().find(matters);
        unread.map_or(Ok(()), |(name, value)| {
            Err(Error::unsupported(
                format!("{}{name}", self.prefix),
                format!("{:.60}", value.to_string()),
            ))
        })
    }
}

/// The metadata of `architecture`, and the tensors of RoPE factors that it needs.
pub fn to_metadata(
    architecture: &str,
    mut values: Values,
) -> (Metadata, Vec<(&'static str, Vec<f32>)>) {
    let take = |name| Some((name, serde_json::from_value(values.remove(name)?).ok()?));
    let factors = ALL_FACTORS.into_iter().filter_map(take).collect();
    let mut metadata = Metadata::default();
    metadata.insert("general.architecture", files::Value::Text(architecture.into()));
    for (name, value) in values {
        metadata.insert(format!("{architecture}.{name}"), from_json(value));
    }
    (metadata, factors)
}

/// Makes a decoder's settings describe a file that also has an MTP block, which is its last layer.
pub fn add_mtp_block(values: &mut Values, layers: usize) {
    values.insert("block_count".into(), json!(layers + 1));
    values.insert("nextn_predict_layers".into(), json!(1));
    if let Some(Value::Array(flags)) = values.get_mut("attention.recurrent_layers") {
        flags.push(json!(false));
    }
    // These are 0 in a layer that lacks attention or an MLP, and the block has both.
    for name in ["attention.head_count_kv", "feed_forward_length"] {
        if let Some(Value::Array(sizes)) = values.get_mut(name) {
            sizes.push(json!(sizes.iter().filter_map(Value::as_u64).max()));
        }
    }
}

fn to_json(value: &files::Value) -> Value {
    match value {
        files::Value::Bool(flag) => json!(flag),
        files::Value::Integer(number) => json!(number),
        files::Value::Float(number) if number.is_finite() => json!(number),
        files::Value::Text(text) => json!(text),
        files::Value::Bools(list) => json!(list),
        files::Value::Integers(list) => json!(list),
        // No family reads these, so they only ever appear in an error.
        other => json!(other.to_string()),
    }
}

fn from_json(value: Value) -> files::Value {
    match value {
        Value::Bool(flag) => files::Value::Bool(flag),
        Value::Number(number) => match number.as_i64() {
            Some(integer) => files::Value::Integer(integer),
            None => files::Value::Float(number.as_f64().unwrap_or(f64::NAN)),
        },
        Value::Array(list) if list.iter().all(Value::is_i64) => {
            files::Value::Integers(list.iter().filter_map(Value::as_i64).collect())
        }
        Value::Array(flags) => files::Value::Bools(flags.iter().map(|it| *it == true).collect()),
        other => files::Value::Text(other.as_str().unwrap_or_default().into()),
    }
}
