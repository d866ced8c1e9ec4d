//! DeepSeek-V2: latent attention, and experts with shared ones after the first few layers.

use quantmill_graph::{Scoring, Value};

use super::{Family, GgufConvention, llama, mixtral, qwen2_moe};
use crate::keys::Keys;
use crate::layers::{Decoder, LatentAttention, Layer, Mlp, Moe};
use crate::names::NameTable;
use crate::trace::Trace;
use crate::{Error, Result};

pub const FAMILY: Family = Family {
    model_types: &["deepseek_v2"],
    defaults: r#"{
        "vocab_size": 102400, "hidden_size": 4096, "intermediate_size": 11008,
        "num_hidden_layers": 32, "num_attention_heads": 32,
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-6,
        "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128,
        "n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1407
    }"#,
    names: &[ATTENTION_NAMES, NAMES, llama::NAMES, mixtral::NAMES, qwen2_moe::EXPERT_NAMES],
    unused: &[],
    gguf: GgufConvention::interleaved("deepseek2"),
    build,
};

const ATTENTION_NAMES: NameTable = &[
    ("model.layers.#.self_attn.q_a_proj", "blk.#.attn_q_a"),
    ("model.layers.#.self_attn.q_a_layernorm", "blk.#.attn_q_a_norm"),
    ("model.layers.#.self_attn.q_b_proj", "blk.#.attn_q_b"),
    ("model.layers.#.self_attn.kv_a_proj_with_mqa", "blk.#.attn_kv_a_mqa"),
    ("model.layers.#.self_attn.kv_a_layernorm", "blk.#.attn_kv_a_norm"),
    ("model.layers.#.self_attn.kv_b_proj", "blk.#.attn_kv_b"),
];

/// Those of the experts, then those of the MTP block.
pub const NAMES: NameTable = &[
    ("model.layers.#.mlp.gate.e_score_correction_bias", "blk.#.exp_probs_b.bias"),
    ("model.layers.#.mlp.shared_experts.gate_proj", "blk.#.ffn_gate_shexp"),
    ("model.layers.#.mlp.shared_experts.up_proj", "blk.#.ffn_up_shexp"),
    ("model.layers.#.mlp.shared_experts.down_proj", "blk.#.ffn_down_shexp"),
    ("model.layers.#.eh_proj", "blk.#.nextn.eh_proj"),
    ("model.layers.#.enorm", "blk.#.nextn.enorm"),
    ("model.layers.#.hnorm", "blk.#.nextn.hnorm"),
    ("model.layers.#.embed_tokens", "blk.#.nextn.embed_tokens"),
    ("model.layers.#.shared_head.norm", "blk.#.nextn.shared_head_norm"),
    ("model.layers.#.shared_head.head", "blk.#.nextn.shared_head_head"),
];

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    ["norm_topk_prob", "rope_interleave"].into_iter().for_each(|name| keys.ignore_in_config(name));
    keys.insist("mlp_bias", false)?;
    match keys.config_or("topk_method", String::from("greedy"))?.as_str() {
        "greedy" => keys.ignore_in_config("n_group"),
        "group_limited_greedy" => {}
        other => return Err(Error::unsupported("topk_method", other)),
    }
    build_latent(keys, model, false)
}

/// The decoder with latent attention, or its MTP block. `is_sigmoid` says how a checkpoint's router
/// scores. A GGUF file that does not say has a selection bias if it takes the sigmoid.
pub fn build_latent(keys: &mut Keys, model: &mut Trace, is_sigmoid: bool) -> Result<Value> {
    let decoder = Decoder::read_with(keys, LatentAttention::read_heads)?;
    let attention = LatentAttention::read(keys, &decoder)?;
    let last = decoder.layers - usize::from(model.target().is_err());
    let is_sigmoid = model.layer(last).has("exp_probs_b.bias", is_sigmoid);
    let scoring = if is_sigmoid { Scoring::Sigmoid } else { Scoring::Softmax };
    let moe = Moe { selection_bias: is_sigmoid, ..Moe::read_routed(keys, scoring, false)? };
    build_with(keys, model, &decoder, &attention, moe)
}

/// The same with any attention and routing.
pub fn build_with(
    keys: &mut Keys,
    model: &mut Trace,
    decoder: &Decoder,
    attention: &dyn Layer,
    moe: Moe,
) -> Result<Value> {
    let (dense_layers, mlp, moe) =
        (Moe::dense_layers(keys)?, Mlp::read(keys)?, moe.with_shared(keys, None)?);
    if model.target().is_ok() {
        return decoder.mtp_block(model, attention, &moe);
    }
    let mut x = decoder.embed(model)?;
    for index in 0..decoder.layers {
        let mlp: &dyn Layer = if index < dense_layers { &mlp } else { &moe };
        x = decoder.block(&mut model.layer(index), x, attention, mlp)?;
    }
    decoder.head(model, x)
}
