//! Granite 3: Llama with constant factors on its embeddings, attention scores, branches and logits.

use quantmill_graph::Value;

use super::{Family, GgufConvention, llama};
use crate::Result;
use crate::keys::{ATTENTION_SCALE, EMBEDDING_SCALE, Key, Keys, LOGIT_DIVISOR, RESIDUAL_SCALE};
use crate::layers::{Attention, Decoder, Layer, Mamba, Mlp};
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["granite"],
    defaults: r#"{
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
        "num_hidden_layers": 32, "num_attention_heads": 32,
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "attention_multiplier": 1.0
    }"#,
    names: &[llama::NAMES],
    unused: &[],
    gguf: GgufConvention::interleaved("granite"),
    build,
};

/// llama.cpp's converter turns RoPE off with this key, for Granite 4 models with Mamba layers.
const HAS_ROPE: Key = Key::new("", "rope.scaling.finetuned", "");

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    let mlp = Mlp { bias: keys.config_or("mlp_bias", false)?, ..Mlp::read(keys)? };
    let mixers = Mixers::plain(keys)?;
    build_with(keys, model, mixers, &mlp)
}

/// What comes before each layer's MLP.
pub struct Mixers {
    /// Which layers attend, unless all do. The others have Mamba-2.
    pub attending: Option<Vec<bool>>,
    /// Whether attention has RoPE, unless a GGUF file says otherwise.
    pub has_rope: bool,
}

impl Mixers {
    /// Granite 3's. A Granite 4 without Mamba layers is the same in GGUF, but lists its key heads.
    pub fn plain(keys: &mut Keys) -> Result<Self> {
        Ok(Self { attending: keys.attending_in_gguf()?, has_rope: true })
    }
}

/// Granite with any MLP.
pub fn build_with(
    keys: &mut Keys,
    model: &mut Trace,
    mixers: Mixers,
    mlp: &dyn Layer,
) -> Result<Value> {
    let decoder = Decoder {
        embedding_scale: keys.stated_or(EMBEDDING_SCALE, 1.0)?,
        residual_scale: keys.stated_or(RESIDUAL_SCALE, 1.0)?,
        logit_divisor: keys.stated_or(LOGIT_DIVISOR, 1.0)?,
        ..Decoder::read(keys)?
    };
    let rope = keys.rope(decoder.heads.dim)?;
    let llama = Attention::gqa(&decoder, &rope).biased(keys.config_or("attention_bias", false)?);
    let attention = Attention {
        rope: (if mixers.has_rope {
            keys.or(HAS_ROPE, true)?
        } else {
            keys.record(HAS_ROPE, false)
        })
        .then_some(&rope),
        scale: keys.stated_or(ATTENTION_SCALE, llama.scale)?,
        ..llama
    };

    let attending = keys.record_attending(&decoder, mixers.attending)?;
    let width = decoder.hidden.saturating_mul(keys.config_or("mamba_expand", 2)?);
    let mamba =
        attending.contains(&false).then(|| Mamba::read(keys, &decoder, width)).transpose()?;
    Mamba::ignore(keys);

    let mut x = decoder.embed(model)?;
    for (index, attends) in attending.into_iter().enumerate() {
        let mixer: &dyn Layer = match &mamba {
            Some(mamba) if !attends => mamba,
            _ => &attention,
        };
        x = decoder.block(&mut model.layer(index), x, mixer, mlp)?;
    }
    decoder.head(model, x)
}
