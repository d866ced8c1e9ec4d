//! Gemma 3: a norm before and after each branch, GELU, and five sliding layers to each full one.

use quantmill_graph::{Activation, Mask, Value};
use serde_json::json;

use super::{Family, GgufConvention, llama, qwen3};
use crate::Result;
use crate::keys::{Key, Keys, Values, all_but_every};
use crate::layers::{Attention, Decoder, Mlp, RmsNorm};
use crate::names::NameTable;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["gemma3", "gemma3_text"],
    defaults: r#"{
        "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 131072, "rms_norm_eps": 1e-6,
        "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096
    }"#,
    names: &[NAMES, llama::NAMES, qwen3::NAMES],
    unused: &[
        "vision_tower.",
        "multi_modal_projector.",
        "model.vision_tower.",
        "model.multi_modal_projector.",
    ],
    gguf: GgufConvention::named("gemma3"),
    build,
};

pub const NAMES: NameTable = &[
    ("model.layers.#.post_attention_layernorm", "blk.#.post_attention_norm"),
    ("model.layers.#.pre_feedforward_layernorm", "blk.#.ffn_norm"),
    ("model.layers.#.post_feedforward_layernorm", "blk.#.post_ffw_norm"),
];

pub const ATTENTION_NORMS: [&str; 2] = ["attn_norm", "post_attention_norm"];
pub const MLP_NORMS: [&str; 2] = ["ffn_norm", "post_ffw_norm"];
pub const SLIDING_PERIOD: usize = 6;
pub const SLIDING_BASE: f64 = 1e4;
pub const FULL_BASE: f64 = 1e6;

pub const LOGIT_SOFTCAP: Key = Key::new("final_logit_softcapping", "final_logit_softcapping", "");
/// Scores are divided by its square root.
const QUERY_SCALAR: Key = Key::new("query_pre_attn_scalar", "", "");
/// GGUF has no key for the query scalar, and llama.cpp knows the one size whose scalar is not the
/// width of a head by its layers.
const LAYERS_OF_27B: usize = 62;

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    complete_ollamas_keys(keys);
    keys.insist("use_bidirectional_attention", false)?;
    if keys.config_or("model_type", String::new())? == "gemma3" {
        // The multimodal class in transformers applies no softcap.
        keys.ignore_in_config("final_logit_softcapping");
    }
    let plain = decoder(keys, Decoder::read)?;
    let decoder = Decoder { norm: RmsNorm { zero_centred: true, ..plain.norm }, ..plain };
    let Decoder { layers, hidden, heads, .. } = decoder;
    nest_rope_parameters(keys)?;
    let [full_rope, sliding_rope] = keys.ropes([heads.dim; 2])?;
    let period = keys.config_or("sliding_window_pattern", SLIDING_PERIOD)?;
    let windows = keys.windows(all_but_every(period, layers))?;
    let scalar = if layers == LAYERS_OF_27B { hidden / heads.query } else { heads.dim };
    let full = Attention {
        scale: keys.or(QUERY_SCALAR, scalar as f32)?.sqrt().recip(),
        // The rows of a picture see each other both ways.
        mask: if decoder.reads_pictures { Mask::ByRow } else { Mask::Causal },
        ..qwen3::attention(keys, &decoder, &full_rope)?
    };
    let mlp = Mlp { activation: Activation::Gelu, ..Mlp::read(keys)? };

    let mut x = decoder.embed(model)?;
    for (index, window) in windows.into_iter().enumerate() {
        let layer = &mut model.layer(index);
        let sliding = window.map(|_| Attention { window, rope: Some(&sliding_rope), ..full });
        x = decoder.sandwich(layer, x, &sliding.unwrap_or(full), ATTENTION_NORMS)?;
        x = decoder.sandwich(layer, x, &mlp, MLP_NORMS)?;
    }
    decoder.head(model, x)
}

/// What Gemma 3 and 4 add to the decoder that `read` gives.
pub fn decoder(keys: &mut Keys, read: fn(&mut Keys) -> Result<Decoder>) -> Result<Decoder> {
    keys.ignore_in_config("hidden_act");
    keys.insist("hidden_activation", "gelu_pytorch_tanh")?;
    keys.assume("rope.freq_base", FULL_BASE);
    keys.assume("rope.freq_base_swa", SLIDING_BASE);
    let plain = read(keys)?;
    Ok(Decoder {
        embedding_scale: (plain.hidden as f32).sqrt(),
        logit_softcap: Some(keys.or(LOGIT_SOFTCAP, 0.0)?).filter(|&softcap| softcap != 0.0),
        ..plain
    })
}

/// Published checkpoints spread the two tables over three keys, and scale only the full layers'.
fn nest_rope_parameters(keys: &mut Keys) -> Result<()> {
    let given: serde_json::Value = keys.config_or("rope_parameters", json!({}))?;
    let mut table = |layer_type: &str, base_key: &str, default_base: f64| -> Result<Values> {
        let own = given[layer_type].as_object().cloned();
        let mut table = own.unwrap_or(Values::from_iter([("rope_type".into(), "default".into())]));
        table.entry("rope_theta").or_insert(keys.config_or(base_key, default_base)?.into());
        Ok(table)
    };
    let mut full = table("full_attention", "rope_theta", FULL_BASE)?;
    let sliding = table("sliding_attention", "rope_local_base_freq", SLIDING_BASE)?;
    full.extend(keys.config_or("rope_scaling", Values::new())?);
    keys.ignore_in_config("rope_scaling");
    keys.replace(
        "rope_parameters",
        json!({ "full_attention": full, "sliding_attention": sliding }),
    );
    Ok(())
}

fn complete_ollamas_keys(keys: &mut Keys) {
    if keys.has("rope.local.freq_base") && keys.has("attention.sliding_window") {
        // ollama's converter wrote Gemma 2's softcap into these files, and ollama ignores it.
        keys.ignore("final_logit_softcapping");
    }
    keys.rename("rope.global.freq_base", "rope.freq_base");
    keys.rename("rope.local.freq_base", "rope.freq_base_swa");
    keys.assume("attention.layer_norm_rms_epsilon", 1e-6);
    // Every size that has a vision tower scales RoPE, but ollama's files do not say so.
    if keys.has("vision.block_count") {
        keys.assume("rope.scaling.factor", 8.0);
    }
}
