//! Phi-3, 3.5 and 4: Llama with joined projections, and LongRoPE.

use quantmill_graph::Value;

use super::{Family, GgufConvention, llama};
use crate::Result;
use crate::keys::{CONTEXT, Keys};
use crate::layers::{Attention, Decoder, Mlp};
use crate::names::NameTable;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["phi3"],
    defaults: r#"{
        "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192,
        "num_hidden_layers": 32, "num_attention_heads": 32, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096
    }"#,
    names: &[NAMES, llama::NAMES],
    unused: &[],
    gguf: GgufConvention::named("phi3"),
    build,
};

const NAMES: NameTable = &[
    ("model.layers.#.self_attn.qkv_proj", "blk.#.attn_qkv"),
    ("model.layers.#.mlp.gate_up_proj", "blk.#.ffn_up"),
];

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    let decoder = Decoder::read(keys)?;
    let rope = keys.long_rope(decoder.heads.dim)?;
    // Some sizes state a window that is longer than their context.
    let context: usize = keys.require(CONTEXT)?;
    let window = keys.windows_of(vec![true; decoder.layers])?[0].filter(|&window| window < context);
    let (attention, mlp) =
        (Attention { window, ..Attention::gqa(&decoder, &rope) }, Mlp::read(keys)?);

    let mut x = decoder.embed(model)?;
    for index in 0..decoder.layers {
        let layer = &mut model.layer(index);
        let parts = [("ffn_gate", mlp.width), ("ffn_up", mlp.width)];
        layer.join("ffn_up", 1, &parts).is_required_in_gguf = true;
        x = decoder.block(layer, x, &attention, &mlp)?;
    }
    decoder.head(model, x)
}
