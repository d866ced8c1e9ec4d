//! Qwen1.5-MoE and Qwen2-MoE: Qwen2 with routed experts, and a shared one that has a gate.

use quantmill_graph::Value;

use super::{Family, GgufConvention, llama, mixtral, qwen2};
use crate::Result;
use crate::keys::{EXPERT_WIDTH, FileKind, Keys, MAX_SIZE, SHARED_WIDTH};
use crate::layers::{Attention, Decoder, Layer, Mlp, Moe, SharedExpert};
use crate::names::NameTable;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["qwen2_moe"],
    defaults: r#"{
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
        "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 16,
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "qkv_bias": true,
        "sliding_window": 4096, "max_window_layers": 28,
        "num_local_experts": 60, "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632
    }"#,
    names: &[llama::NAMES, mixtral::NAMES, EXPERT_NAMES, SHARED_NAMES],
    unused: &[],
    gguf: GgufConvention::named("qwen2moe"),
    build,
};

pub const EXPERT_NAMES: NameTable = &[
    ("model.layers.#.mlp.experts.#.gate_proj", "blk.#.ffn_gate.#"),
    ("model.layers.#.mlp.experts.#.up_proj", "blk.#.ffn_up.#"),
    ("model.layers.#.mlp.experts.#.down_proj", "blk.#.ffn_down.#"),
];

pub const SHARED_NAMES: NameTable = &[
    ("model.layers.#.mlp.shared_expert.gate_proj", "blk.#.ffn_gate_shexp"),
    ("model.layers.#.mlp.shared_expert.up_proj", "blk.#.ffn_up_shexp"),
    ("model.layers.#.mlp.shared_expert.down_proj", "blk.#.ffn_down_shexp"),
    ("model.layers.#.mlp.shared_expert_gate", "blk.#.ffn_gate_inp_shexp"),
];

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    let decoder = Decoder::read(keys)?;
    let rope = keys.rope(decoder.heads.dim)?;
    let end = keys.config_or("max_window_layers", 0)?;
    let lower_even = (0..decoder.layers).map(|layer| layer < end && layer % 2 == 0);
    let windows = qwen2::windows_if_enabled(keys, lower_even.collect())?;
    let qkv_bias = keys.config_or("qkv_bias", false)?;
    let renormalise = keys.config_or("norm_topk_prob", false)?;
    let (mlp, moe) = (Mlp::read(keys)?, experts(keys, renormalise)?);

    let mut x = decoder.embed(model)?;
    for (index, window) in windows.into_iter().enumerate() {
        let layer = &mut model.layer(index);
        let attention = Attention { window, qkv_bias, ..Attention::gqa(&decoder, &rope) };
        let mlp: &dyn Layer = if is_dense(keys, layer, index)? { &mlp } else { &moe };
        x = decoder.block(layer, x, &attention, mlp)?;
    }
    decoder.head(model, x)
}

/// Routed experts, and a shared one with a gate. `renormalise` is as in [`Moe::read`].
pub fn experts(keys: &mut Keys, renormalise: bool) -> Result<Moe> {
    let width = keys.require(EXPERT_WIDTH)?;
    let shared =
        SharedExpert { width: keys.count(SHARED_WIDTH, "shared width", MAX_SIZE)?, gated: true };
    Ok(Moe { shared: Some(shared), ..Moe::read(keys, width, renormalise)? })
}

/// Whether a layer has an MLP in place of experts. GGUF says so only by its tensors.
pub fn is_dense(keys: &mut Keys, layer: &Trace, index: usize) -> Result<bool> {
    if keys.kind() != FileKind::Checkpoint {
        return Ok(layer.shape("ffn_up.weight").is_some());
    }
    let listed: Vec<usize> = keys.config_or("mlp_only_layers", vec![])?;
    let step = keys.config_or("decoder_sparse_step", 1)?;
    Ok(listed.contains(&index) || !(index + 1).is_multiple_of(step))
}
