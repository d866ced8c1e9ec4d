//! Mixtral: Mistral with a mixture of experts in place of every MLP.

use quantmill_graph::Value;

use super::{Family, GgufConvention, llama};
use crate::Result;
use crate::keys::{EXPERTS, Keys, MLP_WIDTH};
use crate::layers::{Attention, Decoder, Moe};
use crate::names::NameTable;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["mixtral"],
    defaults: r#"{
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "num_local_experts": 8, "num_experts_per_tok": 2
    }"#,
    names: &[llama::NAMES, NAMES, PUBLISHED_NAMES],
    unused: &[],
    gguf: GgufConvention { marker: Some(EXPERTS), ..llama::FAMILY.gguf },
    build,
};

/// The modules of transformers 5, which stacks the experts.
pub const NAMES: NameTable = &[
    ("model.layers.#.mlp.gate", "blk.#.ffn_gate_inp"),
    ("model.layers.#.mlp.experts.gate_up_proj", "blk.#.ffn_gate_up_exps"),
    ("model.layers.#.mlp.experts.down_proj", "blk.#.ffn_down_exps"),
];

/// Those of the published checkpoints, which have a module for each expert.
pub const PUBLISHED_NAMES: NameTable = &[
    ("model.layers.#.block_sparse_moe.gate", "blk.#.ffn_gate_inp"),
    ("model.layers.#.block_sparse_moe.experts.#.w1", "blk.#.ffn_gate.#"),
    ("model.layers.#.block_sparse_moe.experts.#.w3", "blk.#.ffn_up.#"),
    ("model.layers.#.block_sparse_moe.experts.#.w2", "blk.#.ffn_down.#"),
];

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    let decoder = Decoder::read(keys)?;
    let rope = keys.rope(decoder.heads.dim)?;
    keys.ignore_in_config("layer_types");
    let windows = keys.windows(vec![true; decoder.layers])?;
    let width = keys.require(MLP_WIDTH)?;
    let moe = Moe::read(keys, width, true)?;

    let mut x = decoder.embed(model)?;
    for (index, window) in windows.into_iter().enumerate() {
        let attention = Attention { window, ..Attention::gqa(&decoder, &rope) };
        x = decoder.block(&mut model.layer(index), x, &attention, &moe)?;
    }
    decoder.head(model, x)
}
