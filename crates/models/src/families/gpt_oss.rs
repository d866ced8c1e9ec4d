//! gpt-oss: attention sinks, sliding and full layers in turn, and experts with biases and a clamped
//! gate. Its experts are published in MXFP4.

use quantmill_graph::{Activation, Value};
use serde_json::json;

use super::{Family, GgufConvention, llama};
use crate::Result;
use crate::keys::{Keys, MLP_WIDTH, all_but_every};
use crate::layers::{Attention, Decoder, Moe};
use crate::names::NameTable;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["gpt_oss"],
    defaults: r#"{
        "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
        "num_hidden_layers": 36, "num_attention_heads": 64, "num_key_value_heads": 8,
        "head_dim": 64, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "sliding_window": 128, "rope_theta": 150000, "attention_bias": true,
        "num_local_experts": 128, "num_experts_per_tok": 4
    }"#,
    names: &[NAMES, llama::NAMES],
    unused: &[],
    gguf: GgufConvention::named("gpt-oss").in_ollama("gptoss", OLLAMA_NAMES),
    build,
};

/// Experts that are not in MXFP4 are stored transposed.
const NAMES: NameTable = &[
    ("model.layers.#.self_attn.sinks", "blk.#.attn_sinks"),
    ("model.layers.#.post_attention_layernorm", "blk.#.post_attention_norm"),
    ("model.layers.#.mlp.router", "blk.#.ffn_gate_inp"),
    ("model.layers.#.mlp.experts.gate_up_proj_blocks", "blk.#.ffn_alternating_exps"),
    ("model.layers.#.mlp.experts.gate_up_proj", "blk.#.ffn_alternating_exps.T"),
    ("model.layers.#.mlp.experts.gate_up_proj_bias", "blk.#.ffn_alternating_exps.bias"),
    ("model.layers.#.mlp.experts.down_proj_blocks", "blk.#.ffn_down_exps"),
    ("model.layers.#.mlp.experts.down_proj", "blk.#.ffn_down_exps.T"),
    ("model.layers.#.mlp.experts.down_proj_bias", "blk.#.ffn_down_exps.bias"),
];

const OLLAMA_NAMES: NameTable = &[
    ("blk.#.attn_sinks", "blk.#.attn_sinks"),
    ("blk.#.attn_out", "blk.#.attn_output"),
    ("blk.#.ffn_norm", "blk.#.post_attention_norm"),
    ("blk.#.ffn_gate_up_exps", "blk.#.ffn_alternating_exps"),
];

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    complete_keys(keys)?;
    let decoder = Decoder { mlp_norm_name: "post_attention_norm", ..Decoder::read(keys)? };
    let rope = keys.untruncated_rope(decoder.heads.dim)?;
    keys.insist("rope.freq_base_swa", rope.base)?;
    let windows = keys.windows(all_but_every(2, decoder.layers))?;
    let has_biases = model.layer(0).shape("attn_output.bias").is_some();
    let attention = Attention { sinks: true, ..Attention::gqa(&decoder, &rope) }
        .biased(keys.config_or("attention_bias", has_biases)?);
    let width = keys.require(MLP_WIDTH)?;
    let moe =
        Moe { activation: Activation::ClampedSwiglu, bias: true, ..Moe::read(keys, width, true)? };

    let mut x = decoder.embed(model)?;
    for (index, window) in windows.into_iter().enumerate() {
        let layer = &mut model.layer(index);
        layer.join("ffn_alternating_exps", width, &[("ffn_gate_exps", 1), ("ffn_up_exps", 1)]);
        x = decoder.block(layer, x, &Attention { window, ..attention }, &moe)?;
    }
    decoder.head(model, x)
}

fn complete_keys(keys: &mut Keys) -> Result<()> {
    keys.ignore_in_config("hidden_act");
    keys.insist("swiglu_limit", Activation::LIMIT)?;
    // This is `Activation::ALPHA` before it is rounded to f32.
    keys.insist("swiglu_alpha", 1.702)?;
    let yarn = json!({
        "rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false,
    });
    keys.assume("rope_parameters", yarn);
    // ollama's files have YaRN's factor, but do not name its type.
    if keys.has("rope.scaling.original_context_length") {
        keys.assume("rope.scaling.type", "yarn");
    }
    Ok(())
}
