//! Qwen3.5, 3.6 and 3.8: three layers of Gated DeltaNet to each one of gated attention.

use quantmill_graph::Value;
use serde_json::json;

use super::{Family, GgufConvention, llama, qwen3};
use crate::Result;
use crate::keys::{KV_HEADS, Key, Keys, Unit, all_but_every};
use crate::layers::{Attention, Decoder, DeltaNet, Layer, Mlp, RmsNorm};
use crate::names::NameTable;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["qwen3_5", "qwen3_5_text"],
    defaults: r#"{
        "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288,
        "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "partial_rotary_factor": 0.25, "linear_num_key_heads": 16, "linear_num_value_heads": 32
    }"#,
    names: &[NAMES, llama::NAMES, qwen3::NAMES],
    // transformers 5.5 saved the tower within the decoder.
    unused: &["model.visual.", "model.language_model.visual.", "mtp."],
    gguf: GgufConvention::named("qwen35").in_ollama("qwen35", OLLAMA_NAMES),
    build,
};

pub const NAMES: NameTable = &[
    ("model.layers.#.post_attention_layernorm", "blk.#.post_attention_norm"),
    ("model.layers.#.linear_attn.in_proj_qkv", "blk.#.attn_qkv"),
    ("model.layers.#.linear_attn.in_proj_z", "blk.#.attn_gate"),
    ("model.layers.#.linear_attn.in_proj_b", "blk.#.ssm_beta"),
    ("model.layers.#.linear_attn.in_proj_a", "blk.#.ssm_alpha"),
    ("model.layers.#.linear_attn.conv1d", "blk.#.ssm_conv1d"),
    ("model.layers.#.linear_attn.A_log", "blk.#.ssm_a"),
    ("model.layers.#.linear_attn.dt_bias", "blk.#.ssm_dt.bias"),
    ("model.layers.#.linear_attn.norm", "blk.#.ssm_norm"),
    ("model.layers.#.linear_attn.out_proj", "blk.#.ssm_out"),
];

pub const OLLAMA_NAMES: NameTable = &[("blk.#.ssm_dt", "blk.#.ssm_dt.bias")];

const RECURRENT_LAYERS: Key =
    Key::new("layer_types", "attention.recurrent_layers", "").with(Unit::RecurrentLayerTypes);
const ATTENTION_INTERVAL: Key = Key::new("full_attention_interval", "full_attention_interval", "");
/// How M-RoPE divides the pairs among an image's axes. For text it is plain RoPE.
const ROPE_SECTIONS: Key = Key::new("", "rope.dimension_sections", "");
pub const DEFAULT_SECTIONS: [u32; 3] = [11, 11, 10];

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    record_rope_sections(keys, DEFAULT_SECTIONS)?;
    let mlp = Mlp::read(keys)?;
    build_with(keys, model, true, |_, _, _| Ok(&mlp))
}

/// The decoder, or its MTP block, with any MLP in each layer. `tiled` is as in [`DeltaNet::read`].
pub fn build_with<'a>(
    keys: &mut Keys,
    model: &mut Trace,
    tiled: bool,
    mlp_of: impl Fn(&mut Keys, &Trace, usize) -> Result<&'a dyn Layer>,
) -> Result<Value> {
    translate_ollamas_keys(keys);
    let plain = Decoder::read(keys)?;
    let norm = RmsNorm { zero_centred: true, ..plain.norm };
    let decoder = Decoder { norm, mlp_norm_name: "post_attention_norm", ..plain };
    let rope = keys.partial_rope(decoder.heads.dim)?;
    let rope_sections = rope_sections(keys);
    let attention =
        Attention { output_gate: true, rope_sections, ..qwen3::attention(keys, &decoder, &rope)? };
    let delta_net = DeltaNet::read(keys, &decoder, tiled)?;
    let default = all_but_every(keys.stated_or(ATTENTION_INTERVAL, 4)?, decoder.layers);
    let recurrent = keys.per_layer(RECURRENT_LAYERS, decoder.layers)?.unwrap_or(default);
    if model.target().is_ok() {
        let mlp = mlp_of(keys, &model.layer(decoder.layers), decoder.layers)?;
        return decoder.mtp_block(model, &attention, mlp);
    }

    let mut x = decoder.embed(model)?;
    for (index, is_recurrent) in keys.record(RECURRENT_LAYERS, recurrent).into_iter().enumerate() {
        let layer = &mut model.layer(index);
        let mixer: &dyn Layer = if is_recurrent { &delta_net } else { &attention };
        let mlp = mlp_of(keys, layer, index)?;
        x = decoder.block(layer, x, mixer, mlp)?;
    }
    decoder.head(model, x)
}

/// llama.cpp refuses a file without four sections.
pub fn record_rope_sections(keys: &mut Keys, default: [u32; 3]) -> Result<()> {
    // ollama's keys for them matter only to its own towers, which are not read.
    ["mrope_sections", "rope.mrope_section", "rope.mrope_interleaved"]
        .into_iter()
        .for_each(|name| keys.ignore(name));
    // transformers 4 calls the table `rope_scaling`.
    let table = keys.config_or("rope_parameters", json!({}))?;
    let in_config = keys.config_or("rope_scaling", table)?["mrope_section"].clone();
    let given = keys.peek(ROPE_SECTIONS)?.or(serde_json::from_value(in_config).ok());
    let mut sections: Vec<u32> = given.unwrap_or(default.into());
    sections.resize(4, 0);
    keys.record(ROPE_SECTIONS, sections);
    Ok(())
}

/// The recorded sections, if the model reads pictures.
pub fn rope_sections(keys: &Keys) -> Option<[usize; 3]> {
    let [time, row, column, _] = keys.recorded::<[usize; 4]>(ROPE_SECTIONS)?;
    keys.tower.map(|_| [time, row, column])
}

fn translate_ollamas_keys(keys: &mut Keys) {
    // ollama lists the KV heads of each layer, with 0 for the recurrent ones.
    if let Ok(Some(counts)) = keys.peek::<Vec<usize>>(KV_HEADS) {
        keys.assume("attention.recurrent_layers", Vec::from_iter(counts.iter().map(|&it| it == 0)));
        keys.replace("attention.head_count_kv", counts.into_iter().max());
    }
}
