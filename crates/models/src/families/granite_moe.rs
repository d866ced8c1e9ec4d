//! GraniteMoe: Granite with a mixture of experts in place of every MLP.

use quantmill_graph::Value;

use super::{Family, GgufConvention, granite, llama};
use crate::Result;
use crate::keys::{FileKind, Keys, MLP_WIDTH, SHARED_WIDTH};
use crate::layers::Moe;
use crate::names::NameTable;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["granitemoe"],
    defaults: r#"{
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
        "num_hidden_layers": 32, "num_attention_heads": 32,
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "attention_multiplier": 1.0,
        "num_local_experts": 8, "num_experts_per_tok": 2
    }"#,
    names: &[llama::NAMES, NAMES],
    unused: &[],
    gguf: GgufConvention::interleaved("granitemoe"),
    build,
};

/// Those of the published checkpoints, then those of transformers 5.
pub const NAMES: NameTable = &[
    ("model.layers.#.block_sparse_moe.router.layer", "blk.#.ffn_gate_inp"),
    ("model.layers.#.block_sparse_moe.input_linear", "blk.#.ffn_gate_up_exps"),
    ("model.layers.#.block_sparse_moe.output_linear", "blk.#.ffn_down_exps"),
    ("model.layers.#.block_sparse_moe.router", "blk.#.ffn_gate_inp"),
    ("model.layers.#.block_sparse_moe.experts.gate_up_proj", "blk.#.ffn_gate_up_exps"),
    ("model.layers.#.block_sparse_moe.experts.down_proj", "blk.#.ffn_down_exps"),
];

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    // A Granite 4 without Mamba layers has this architecture in GGUF.
    let shared = keys.peek(SHARED_WIDTH)?.filter(|_| keys.kind() == FileKind::Gguf);
    let (moe, mixers) = (experts(keys, shared)?, granite::Mixers::plain(keys)?);
    granite::build_with(keys, model, mixers, &moe)
}

/// Its experts, beside a shared one of this width.
pub fn experts(keys: &mut Keys, shared: Option<usize>) -> Result<Moe> {
    let width = keys.require(MLP_WIDTH)?;
    let moe = Moe::read(keys, width, true)?;
    if shared.is_some() { moe.with_shared(keys, shared) } else { Ok(moe) }
}
