//! Granite 4: Granite with Mamba-2 in most layers or in none, and an MLP that may have experts
//! beside it.

use quantmill_graph::Value;

use super::{Family, GgufConvention, granite, granite_moe, llama};
use crate::Result;
use crate::keys::{EXPERTS, FileKind, HIDDEN, Keys, LAYERS, MLP_WIDTH, SHARED_WIDTH};
use crate::layers::{Layer, MAX_LAYERS, Mlp};
use crate::names::NameTable;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["granitemoehybrid"],
    defaults: r#"{
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
        "num_hidden_layers": 32, "num_attention_heads": 32,
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "attention_multiplier": 1.0,
        "num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024,
        "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256
    }"#,
    names: &[NAMES, llama::NAMES, granite_moe::NAMES],
    unused: &[],
    gguf: GgufConvention::interleaved("granitehybrid"),
    build,
};

const NAMES: NameTable = &[
    ("model.layers.#.mamba.in_proj", "blk.#.ssm_in"),
    ("model.layers.#.mamba.conv1d", "blk.#.ssm_conv1d"),
    ("model.layers.#.mamba.dt_bias", "blk.#.ssm_dt.bias"),
    ("model.layers.#.mamba.A_log", "blk.#.ssm_a"),
    ("model.layers.#.mamba.D", "blk.#.ssm_d"),
    ("model.layers.#.mamba.norm", "blk.#.ssm_norm"),
    ("model.layers.#.mamba.out_proj", "blk.#.ssm_out"),
    ("model.layers.#.shared_mlp.input_linear", "blk.#.shared_in"),
    ("model.layers.#.shared_mlp.output_linear", "blk.#.shared_out"),
];

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    for (own, usual) in [
        ("mamba_n_heads", "mamba_num_heads"),
        ("mamba_n_groups", "n_groups"),
        ("mamba_d_state", "ssm_state_size"),
        ("mamba_d_conv", "conv_kernel"),
        ("mamba_conv_bias", "use_conv_bias"),
        ("layers_block_type", "layer_types"),
    ] {
        keys.rename(own, usual);
    }
    keys.insist("mamba_proj_bias", false)?;
    let layers = MAX_LAYERS.min(keys.require(LAYERS)?);
    keys.assume("layer_types", vec!["mamba"; layers]);
    let attending = keys.attending(&["mamba", "linear_attention"])?;
    let has_rope = keys.kind() != FileKind::Checkpoint
        || keys.config_or("position_embedding_type", String::new())? == "rope";

    let mixers = granite::Mixers { attending, has_rope };
    // Checkpoints have one name for the MLP. GGUF calls it a shared expert only beside others.
    let (mlp, width, suffix): (&dyn Layer, _, _) = if keys.peek::<usize>(EXPERTS)? > Some(0) {
        keys.rename("shared_intermediate_size", "shared_expert_intermediate_size");
        let shared = keys.require(SHARED_WIDTH)?;
        (&granite_moe::experts(keys, Some(shared))?, shared, "_shexp")
    } else {
        keys.rename("shared_intermediate_size", "intermediate_size");
        (&Mlp::read(keys)?, keys.require(MLP_WIDTH)?, "")
    };
    let ([gate, up, down], hidden) =
        (["gate", "up", "down"].map(|it| format!("ffn_{it}{suffix}")), keys.require(HIDDEN)?);
    for index in 0..layers {
        model.layer(index).join("shared_in", 1, &[(&gate, width), (&up, width)]);
        model.layer(index).join("shared_out", 1, &[(&down, hidden)]);
    }
    granite::build_with(keys, model, mixers, mlp)
}
