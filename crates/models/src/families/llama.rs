//! Llama 2 and 3, and the many models that copy them, such as SmolLM2 and SmolVLM's decoder.

use quantmill_graph::Value;

use super::{Family, GgufConvention};
use crate::Result;
use crate::keys::Keys;
use crate::layers::{Attention, Decoder, Mlp};
use crate::names::NameTable;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["llama", "idefics3", "smolvlm"],
    defaults: r#"{
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
        "num_hidden_layers": 32, "num_attention_heads": 32,
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-6
    }"#,
    names: &[NAMES],
    unused: &["model.vision_model.", "model.connector."],
    gguf: GgufConvention::interleaved("llama"),
    build,
};

pub const NAMES: NameTable = &[
    ("model.embed_tokens", "token_embd"),
    ("model.layers.#.input_layernorm", "blk.#.attn_norm"),
    ("model.layers.#.self_attn.q_proj", "blk.#.attn_q"),
    ("model.layers.#.self_attn.k_proj", "blk.#.attn_k"),
    ("model.layers.#.self_attn.v_proj", "blk.#.attn_v"),
    ("model.layers.#.self_attn.o_proj", "blk.#.attn_output"),
    ("model.layers.#.post_attention_layernorm", "blk.#.ffn_norm"),
    ("model.layers.#.mlp.gate_proj", "blk.#.ffn_gate"),
    ("model.layers.#.mlp.up_proj", "blk.#.ffn_up"),
    ("model.layers.#.mlp.down_proj", "blk.#.ffn_down"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
];

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    let decoder = Decoder::read(keys)?;
    let rope = keys.rope(decoder.heads.dim)?;
    let attention =
        Attention::gqa(&decoder, &rope).biased(keys.config_or("attention_bias", false)?);
    let mlp = Mlp { bias: keys.config_or("mlp_bias", false)?, ..Mlp::read(keys)? };

    let mut x = decoder.embed(model)?;
    for index in 0..decoder.layers {
        x = decoder.block(&mut model.layer(index), x, &attention, &mlp)?;
    }
    decoder.head(model, x)
}
