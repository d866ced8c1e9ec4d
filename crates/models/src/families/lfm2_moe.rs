//! LFM2-MoE: LFM2 with experts under a sigmoid router, after the first few layers.

use quantmill_graph::{Scoring, Value};

use super::{Family, GgufConvention, lfm2, llama};
use crate::Result;
use crate::keys::Keys;
use crate::layers::{Layer, Mlp, Moe};
use crate::names::NameTable;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["lfm2_moe"],
    defaults: r#"{
        "vocab_size": 65536, "hidden_size": 2048, "intermediate_size": 7168,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": 128000, "norm_eps": 1e-5, "rope_theta": 1e6,
        "tie_word_embeddings": true, "conv_L_cache": 3, "num_dense_layers": 2,
        "num_local_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792
    }"#,
    names: &[NAMES, lfm2::NAMES, llama::NAMES],
    unused: &[],
    gguf: GgufConvention::named("lfm2moe"),
    build,
};

const NAMES: NameTable = &[
    ("model.layers.#.feed_forward.gate", "blk.#.ffn_gate_inp"),
    ("model.layers.#.feed_forward.expert_bias", "blk.#.exp_probs_b.bias"),
    ("model.layers.#.feed_forward.experts.#.w1", "blk.#.ffn_gate.#"),
    ("model.layers.#.feed_forward.experts.#.w3", "blk.#.ffn_up.#"),
    ("model.layers.#.feed_forward.experts.#.w2", "blk.#.ffn_down.#"),
    ("model.layers.#.feed_forward.experts.gate_up_proj", "blk.#.ffn_gate_up_exps"),
    ("model.layers.#.feed_forward.experts.down_proj", "blk.#.ffn_down_exps"),
];

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    keys.rename("num_dense_layers", "first_k_dense_replace");
    let (dense_layers, mlp) = (Moe::dense_layers(keys)?, Mlp::read(keys)?);
    let is_biased = keys.config_or("use_expert_bias", true)?;
    let moe = Moe {
        selection_bias: model.layer(dense_layers).has("exp_probs_b.bias", is_biased),
        ..Moe::read_routed(keys, Scoring::Sigmoid, true)?
    };
    lfm2::build_with(keys, model, |index| -> &dyn Layer {
        if index < dense_layers { &mlp } else { &moe }
    })
}
