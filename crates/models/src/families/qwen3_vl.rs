//! Qwen3-VL's decoder: Qwen3 with M-RoPE. With DeepStack, a picture's rows also get a further output
//! of the tower added after each of the first layers.

use quantmill_graph::Value;

use super::{Family, GgufConvention, qwen3, qwen3_5};
use crate::Result;
use crate::keys::{Key, Keys};
use crate::layers::{Attention, Decoder, Layer, Mlp};
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["qwen3_vl", "qwen3_vl_text"],
    defaults: r#"{
        "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
        "head_dim": 128, "max_position_embeddings": 128000, "rms_norm_eps": 1e-6, "rope_theta": 5e5
    }"#,
    names: qwen3::FAMILY.names,
    unused: &["model.visual."],
    gguf: GgufConvention::named("qwen3vl"),
    build,
};

const DEEPSTACK_LAYERS: Key = Key::new("", "n_deepstack_layers", "");

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    let mlp = Mlp::read(keys)?;
    build_with(keys, model, |_, _, _| Ok(&mlp))
}

/// The decoder with any MLP in each layer.
pub fn build_with<'a>(
    keys: &mut Keys,
    model: &mut Trace,
    mlp_of: impl Fn(&mut Keys, &Trace, usize) -> Result<&'a dyn Layer>,
) -> Result<Value> {
    qwen3_5::record_rope_sections(keys, [24, 20, 20])?;
    let tower: serde_json::Value = keys.config_or("vision_config", Default::default())?;
    let listed = tower["deepstack_visual_indexes"].as_array().map_or(0, Vec::len);
    let deepstack_layers = keys.stated_or(DEEPSTACK_LAYERS, listed)?;
    let decoder = Decoder::read(keys)?;
    let rope = keys.rope(decoder.heads.dim)?;
    let plain = qwen3::attention(keys, &decoder, &rope)?;
    let attention = Attention { rope_sections: qwen3_5::rope_sections(keys), ..plain };

    let mut x = decoder.embed(model)?;
    for index in 0..decoder.layers {
        let layer = &mut model.layer(index);
        let mlp = mlp_of(keys, layer, index)?;
        x = decoder.block(layer, x, &attention, mlp)?;
        if decoder.reads_pictures && index < deepstack_layers {
            let rows = decoder.picture_rows(layer)?;
            x = layer.ops().add_patches(x, rows)?;
        }
    }
    decoder.head(model, x)
}
