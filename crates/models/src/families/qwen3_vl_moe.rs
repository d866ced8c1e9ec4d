//! Qwen3-VL-MoE's decoder: Qwen3-VL's with Qwen3-MoE's experts.

use quantmill_files::Entry;
use quantmill_graph::Value;

use super::{Family, GgufConvention, qwen2_moe, qwen3_moe, qwen3_vl};
use crate::Result;
use crate::keys::Keys;
use crate::layers::Mlp;
use crate::names::NameTable;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["qwen3_vl_moe", "qwen3_vl_moe_text"],
    defaults: r#"{
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
        "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 16,
        "max_position_embeddings": 128000, "rms_norm_eps": 1e-6, "rope_theta": 5e5,
        "num_local_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408
    }"#,
    names: qwen3_moe::FAMILY.names,
    unused: qwen3_vl::FAMILY.unused,
    gguf: GgufConvention::named("qwen3vlmoe"),
    build,
};

const TRANSPOSED_NAMES: NameTable = &[
    ("model.layers.#.mlp.experts.gate_up_proj", "blk.#.ffn_gate_up_exps.T"),
    ("model.layers.#.mlp.experts.down_proj", "blk.#.ffn_down_exps.T"),
];

/// The names that come before the family's for these tensors. The published checkpoints have their
/// experts transposed, and those that transformers saves do not.
pub fn names_for(entries: &[Entry]) -> NameTable {
    let dims = |ending| entries.iter().find(|it| it.name.ends_with(ending)).map(|it| &it.dims[..]);
    match (dims("experts.gate_up_proj"), dims("experts.down_proj")) {
        (Some(&[_, _, both]), Some(&[_, width, _])) if both != width => TRANSPOSED_NAMES,
        _ => &[],
    }
}

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    // Its router always renormalises.
    keys.ignore_in_config("norm_topk_prob");
    let (mlp, moe) = (Mlp::read(keys)?, qwen3_moe::experts(keys)?);
    qwen3_vl::build_with(keys, model, |keys, layer, index| {
        Ok(if qwen2_moe::is_dense(keys, layer, index)? { &mlp } else { &moe })
    })
}
