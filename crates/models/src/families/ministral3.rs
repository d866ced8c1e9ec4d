//! Ministral 3 and Devstral 2: Mistral with queries that grow with their position. GGUF gives Mistral
//! Small 3.1 and 3.2 this architecture too, without the growth.

use quantmill_graph::{QueryGrowth, Value};
use serde_json::json;

use super::{Family, GgufConvention, llama, mistral};
use crate::json::Object;
use crate::keys::{Key, Keys};
use crate::layers::{Attention, Decoder, Mlp, RopeScaling};
use crate::trace::Trace;
use crate::{Error, Result};

pub const FAMILY: Family = Family {
    model_types: &["ministral3"],
    defaults: r#"{
        "vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 34, "num_attention_heads": 32, "num_key_value_heads": 8,
        "head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5
    }"#,
    names: &[llama::NAMES],
    unused: mistral::FAMILY.unused,
    gguf: GgufConvention::interleaved("mistral3"),
    build,
};

const GROWTH_RATE: Key = Key::new("", "attention.temperature_scale", "");

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    translate_ollamas_keys(keys)?;
    let decoder = Decoder::read(keys)?;
    if !keys.has("rope_scaling") {
        let table = json!({
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1,
            "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1,
        });
        keys.assume("rope_parameters", table);
    }
    let (rope, _) = keys.rope_with_mscale(decoder.heads.dim, 1.0)?;
    let in_config = Object(&keys.rope_members()?).get("llama_4_scaling_beta")?;
    let query_growth = match (keys.stated_or(GROWTH_RATE, in_config.unwrap_or(0.0))?, &rope.scaling)
    {
        (0.0, _) => None,
        (rate, RopeScaling::Yarn(yarn)) => {
            Some(QueryGrowth { rate, period: yarn.original_context as usize })
        }
        _ => {
            return Err(Error::Config(
                "`llama_4_scaling_beta` needs YaRN's original context".into(),
            ));
        }
    };
    keys.ignore_in_config("layer_types");
    let (windows, mlp) = (keys.windows(vec![true; decoder.layers])?, Mlp::read(keys)?);

    let mut x = decoder.embed(model)?;
    for (index, window) in windows.into_iter().enumerate() {
        let attention = Attention { window, query_growth, ..Attention::gqa(&decoder, &rope) };
        x = decoder.block(&mut model.layer(index), x, &attention, &mlp)?;
    }
    decoder.head(model, x)
}

fn translate_ollamas_keys(keys: &mut Keys) -> Result<()> {
    // GGUF has one key for both of YaRN's strengths, so they must be equal.
    if keys.has("rope.scaling.mscale_all_dim") {
        let strength: Option<f64> = keys.named("rope.scaling.mscale_all_dim")?;
        keys.insist("rope.scaling.mscale", strength)?;
    }
    for (theirs, usual) in [
        ("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
        ("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
        ("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier"),
        ("rope.scaling_beta", "attention.temperature_scale"),
    ] {
        keys.rename(theirs, usual);
    }
    Ok(())
}
