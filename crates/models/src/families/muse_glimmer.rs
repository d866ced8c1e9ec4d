//! Muse Glimmer: Gemma's four norms, gated attention, and three sliding layers to each full one,
//! which has no RoPE.

use quantmill_graph::{Norm, Value};

use super::{Family, GgufConvention, gemma3, llama};
use crate::Result;
use crate::keys::{FileKind, Key, Keys, all_but_every};
use crate::layers::{Attention, Decoder, Layer, Mlp, RmsNorm, SeparateGate};
use crate::names::NameTable;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["muse_glimmer", "muse_glimmer_text"],
    defaults: r#"{
        "vocab_size": 202048, "hidden_size": 6656, "intermediate_size": 19968,
        "num_hidden_layers": 52, "num_attention_heads": 32, "num_key_value_heads": 2,
        "head_dim": 128, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "sliding_window": 2048, "final_logit_softcapping": 20,
        "output_multiplier": 0.19611613513818404
    }"#,
    names: &[NAMES, gemma3::NAMES, llama::NAMES],
    unused: &["model.vision_"],
    gguf: GgufConvention::interleaved("muse-glimmer"),
    build,
};

const NAMES: NameTable = &[("model.layers.#.self_attn.gate_proj", "blk.#.attn_gate")];

const LOGIT_FACTOR: Key = Key::new("output_multiplier", "logit_scale", "");
const POST_EPSILON: Key = Key::new("post_norm_eps", "", "");

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    keys.insist("hidden_activation", "silu")?;
    let decoder = Decoder {
        logit_divisor: keys.require::<f32>(LOGIT_FACTOR)?.recip(),
        logit_softcap: Some(keys.or(gemma3::LOGIT_SOFTCAP, 0.0)?).filter(|&softcap| softcap != 0.0),
        ..Decoder::read(keys)?
    };
    let pre = RmsNorm { zero_centred: true, ..decoder.norm };
    let post = RmsNorm { epsilon: keys.or(POST_EPSILON, 1e-8)?, ..pre };
    let rope = keys.rope(decoder.heads.dim)?;
    // A checkpoint counts its periods from the last layer, and lists a base of 0 for no RoPE.
    let from_last = Vec::from_iter((0..decoder.layers).rev().map(|after| after % 4 > 0));
    let is_gguf = keys.kind() == FileKind::Gguf;
    let windows =
        keys.windows(if is_gguf { all_but_every(4, decoder.layers) } else { from_last.clone() })?;
    let rotates = match keys.config_or::<Option<Vec<f64>>>("layer_rope_theta", None)? {
        Some(bases) => bases.iter().map(|&base| base != 0.0).collect(),
        None if is_gguf => windows.iter().map(Option::is_some).collect(),
        None => from_last,
    };
    let sliding = Attention {
        qk_norm: Some(decoder.norm),
        constant_norms: Some([keys.config_or("qk_scale_factor", 3.87)?, 1.0]),
        separate_gate: Some(SeparateGate::Element),
        ..Attention::gqa(&decoder, &rope).biased(keys.config_or("attention_bias", false)?)
    };
    let mlp = Mlp::read(keys)?;

    let embedded = decoder.embed(model)?;
    let weight = model.constant("ones", vec![1.0; decoder.hidden]);
    let mut x = model.ops().norm(embedded, &Norm { weight, epsilon: pre.epsilon })?;
    for (index, window) in windows.into_iter().enumerate() {
        let (layer, rope) =
            (&mut model.layer(index), (rotates.get(index) == Some(&true)).then_some(&rope));
        let branches: [&dyn Layer; 2] = [&Attention { window, rope, ..sliding }, &mlp];
        for (branch, [before, after]) in
            branches.into_iter().zip([gemma3::ATTENTION_NORMS, gemma3::MLP_NORMS])
        {
            let normed = pre.apply(layer, x, before)?;
            let result = branch.apply(layer, normed)?;
            x = post.add(layer, [x, result], after, None)?;
        }
    }
    decoder.head(model, x)
}
