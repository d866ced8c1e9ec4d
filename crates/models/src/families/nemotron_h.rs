//! Nemotron-H and Nemotron 3: each layer is one branch, which is Mamba-2, attention without RoPE, an
//! MLP or experts. No MLP has a gate. An MTP block has attention, then experts.

use quantmill_graph::{Activation, Residual, Scoring, Value};

use super::{Family, GgufConvention};
use crate::keys::{self, FileKind, Key, Keys, MAX_SIZE, MLP_WIDTH, SHARED_WIDTH};
use crate::layers::{Attention, Decoder, Layer, Mamba, Mlp, Moe, Rope};
use crate::names::NameTable;
use crate::trace::Trace;
use crate::{Error, Result};

pub const FAMILY: Family = Family {
    model_types: &["nemotron_h"],
    defaults: r#"{
        "vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 21504,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
        "max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5,
        "hybrid_override_pattern": "ME*-", "mamba_num_heads": 128, "n_groups": 8,
        "n_routed_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": true,
        "moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688
    }"#,
    names: &[NAMES],
    unused: &["mtp."],
    gguf: GgufConvention {
        with_experts: Some("nemotron_h_moe"),
        ..GgufConvention::interleaved("nemotron_h").in_ollama("nemotron_h_moe", OLLAMA_NAMES)
    },
    build,
};

const NAMES: NameTable = &[
    ("model.embeddings", "token_embd"),
    ("model.layers.#.norm", "blk.#.attn_norm"),
    ("model.layers.#.mixer.in_proj", "blk.#.ssm_in"),
    ("model.layers.#.mixer.conv1d", "blk.#.ssm_conv1d"),
    ("model.layers.#.mixer.dt_bias", "blk.#.ssm_dt.bias"),
    ("model.layers.#.mixer.A_log", "blk.#.ssm_a"),
    ("model.layers.#.mixer.D", "blk.#.ssm_d"),
    ("model.layers.#.mixer.norm", "blk.#.ssm_norm"),
    ("model.layers.#.mixer.out_proj", "blk.#.ssm_out"),
    ("model.layers.#.mixer.q_proj", "blk.#.attn_q"),
    ("model.layers.#.mixer.k_proj", "blk.#.attn_k"),
    ("model.layers.#.mixer.v_proj", "blk.#.attn_v"),
    ("model.layers.#.mixer.o_proj", "blk.#.attn_output"),
    ("model.layers.#.mixer.up_proj", "blk.#.ffn_up"),
    ("model.layers.#.mixer.down_proj", "blk.#.ffn_down"),
    ("model.layers.#.mixer.gate", "blk.#.ffn_gate_inp"),
    ("model.layers.#.mixer.gate.e_score_correction_bias", "blk.#.exp_probs_b.bias"),
    ("model.layers.#.mixer.experts.#.up_proj", "blk.#.ffn_up.#"),
    ("model.layers.#.mixer.experts.#.down_proj", "blk.#.ffn_down.#"),
    ("model.layers.#.mixer.experts.up_proj", "blk.#.ffn_up_exps"),
    ("model.layers.#.mixer.experts.down_proj", "blk.#.ffn_down_exps"),
    ("model.layers.#.mixer.shared_experts.up_proj", "blk.#.ffn_up_shexp"),
    ("model.layers.#.mixer.shared_experts.down_proj", "blk.#.ffn_down_shexp"),
    ("model.layers.#.mixer.fc1_latent_proj", "blk.#.ffn_latent_down"),
    ("model.layers.#.mixer.fc2_latent_proj", "blk.#.ffn_latent_up"),
    ("model.norm_f", "output_norm"),
    ("lm_head", "output"),
];

const OLLAMA_NAMES: NameTable = &[
    ("blk.#.ffn_latent_in", "blk.#.ffn_latent_down"),
    ("blk.#.ffn_latent_out", "blk.#.ffn_latent_up"),
];

const LATENT_WIDTH: Key = Key::new("moe_latent_size", "moe_latent_size", "");

/// Each layer's kind, by its letter in `hybrid_override_pattern`.
type Pattern = Vec<u8>;

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    for (name, supported) in [("mlp_hidden_act", "relu2"), ("mamba_hidden_act", "silu")] {
        keys.insist(name, supported)?;
    }
    ["use_bias", "mlp_bias"].into_iter().try_for_each(|name| keys.insist(name, false))?;
    ["rope.dimension_count", "rope.freq_base"].into_iter().for_each(|name| keys.ignore(name));
    keys.rename("layer_norm_epsilon", "rms_norm_eps");
    keys.rename("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon");
    let pattern =
        if keys.kind() == FileKind::Gguf { pattern_in_gguf(keys, model)? } else { pattern(keys)? };
    let decoder = Decoder { mlp_norm_name: "post_attention_norm", ..Decoder::read(keys)? };
    keys.record_attending(&decoder, Some(pattern.iter().map(|&kind| kind == b'*').collect()))?;

    let unused = Rope::plain(1.0);
    let attention = Attention { rope: None, ..Attention::gqa(&decoder, &unused) };
    let heads = keys.config_or("mamba_num_heads", 0_usize)?;
    let width = heads.saturating_mul(keys.config_or("mamba_head_dim", 64)?);
    let mamba = Mamba::read(keys, &decoder, width)?;
    // ollama's files show the width of the experts' latent only by a tensor.
    let to_latent = |index| model.shape(&format!("blk.{index}.ffn_latent_down.weight"));
    if let Some(shape) = (0..decoder.layers).find_map(to_latent) {
        keys.assume("moe_latent_size", shape.rows);
    }
    let is_mtp_block = model.target().is_ok();
    let moe = (is_mtp_block || pattern.contains(&b'E')).then(|| experts(keys)).transpose()?;
    let mut widths = keys.per_layer_sizes(MLP_WIDTH, decoder.layers)?;
    if let Some(moe) = moe.filter(|_| is_mtp_block) {
        return decoder.mtp_block(model, &attention, &moe);
    }

    let mut x = decoder.embed(model)?;
    for (index, (kind, width)) in pattern.into_iter().zip(&mut widths).enumerate() {
        let branch: &dyn Layer = match (kind, &moe) {
            (b'M', _) => &mamba,
            (b'*', _) => &attention,
            (b'E', Some(moe)) => moe,
            _ => &Mlp {
                width: keys::within("MLP width", *width, MAX_SIZE)?,
                activation: Activation::ReluSquared,
                bias: false,
            },
        };
        let layer = &mut model.layer(index);
        let normed = decoder.norm.apply(layer, x, "attn_norm")?;
        x = branch.add_to(layer, normed, Residual { base: x, scale: 1.0 })?;
        *width = match (kind, moe) {
            (b'M' | b'*', _) => 0,
            (b'E', Some(moe)) => moe.width,
            _ => *width,
        };
    }
    keys.record(MLP_WIDTH, widths);
    decoder.head(model, x)
}

fn experts(keys: &mut Keys) -> Result<Moe> {
    keys.rename("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size");
    let shared = keys.require(SHARED_WIDTH)?;
    let latent = Some(keys.or(LATENT_WIDTH, 0)?).filter(|&width| width > 0);
    Ok(Moe {
        activation: Activation::ReluSquared,
        latent: latent.map(|width| keys::within("latent width", width, MAX_SIZE)).transpose()?,
        ..Moe::read_routed(keys, Scoring::Sigmoid, false)?.with_shared(keys, Some(shared))?
    })
}

fn pattern(keys: &mut Keys) -> Result<Pattern> {
    keys.rename("layer_types", "layers_block_type");
    let letters = keys.config_or("hybrid_override_pattern", String::new())?;
    let words =
        keys.config_or("layers_block_type", Vec::from_iter(letters.chars().map(String::from)))?;
    keys.replace("num_hidden_layers", words.len());
    let letter = |word: &String| match word.as_str() {
        "M" | "mamba" | "linear_attention" => Ok(b'M'),
        "*" | "attention" | "full_attention" => Ok(b'*'),
        "E" | "moe" => Ok(b'E'),
        "-" | "mlp" => Ok(b'-'),
        other => Err(Error::unsupported("layers_block_type", other)),
    };
    words.iter().map(letter).collect()
}

fn pattern_in_gguf(keys: &mut Keys, model: &mut Trace) -> Result<Pattern> {
    let attending = keys.attending_in_gguf()?.unwrap_or_default();
    let widths = keys.per_layer_sizes(MLP_WIDTH, attending.len())?;
    let letter = |(index, (attends, width))| match (attends, width) {
        (true, _) => b'*',
        (_, 0) => b'M',
        _ if model.layer(index).shape("ffn_gate_inp.weight").is_some() => b'E',
        _ => b'-',
    };
    Ok(attending.into_iter().zip(widths).enumerate().map(letter).collect())
}
