//! Gemma 4's drafter: a few narrow layers with queries alone, which attend over the last sliding and
//! the last full KV cache of the model that they draft for.

use quantmill_graph::{Activation, Heads, Value};

use super::gemma3::{self, ATTENTION_NORMS};
use super::{Family, GgufConvention, gemma4, llama, qwen3};
use crate::keys::Keys;
use crate::layers::{Attention, Decoder, KeysValues, Layer, Mlp};
use crate::names::NameTable;
use crate::trace::Trace;
use crate::{Architecture, Error, Result};

pub const FAMILY: Family = Family {
    model_types: &["gemma4_assistant", "gemma4_unified_assistant"],
    defaults: gemma4::FAMILY.defaults,
    names: &[gemma3::NAMES, llama::NAMES, qwen3::NAMES, gemma4::NAMES, NAMES],
    // With these, transformers scores only some clusters of tokens, to save time.
    unused: &["masked_embedding."],
    gguf: GgufConvention::named("gemma4-assistant"),
    build,
};

const NAMES: NameTable =
    &[("pre_projection", "nextn.pre_projection"), ("post_projection", "nextn.post_projection")];

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    let target = model.target()?;
    gemma4::complete_config(keys)?;
    // Every layer shares a KV cache, and the width of the projections is checked by their shapes.
    keys.ignore("attention.shared_kv_layers");
    keys.ignore("embedding_length_out");
    let decoder = gemma3::decoder(keys, |keys| Decoder::read_with(keys, gemma4::sliding_heads))?;
    let windows = gemma4::windows(keys, decoder.layers)?;
    let (heads, full_dim) = gemma4::heads_of_layers(keys, &decoder, &windows)?;
    let [full_rope, sliding_rope] = keys.ropes([full_dim, decoder.heads.dim])?;
    let mlp = Mlp { activation: Activation::Gelu, ..Mlp::read(keys)? };
    let attention = Attention { scale: 1.0, ..qwen3::attention(keys, &decoder, &full_rope)? };

    let (hidden, embedded) = model.drafter_inputs()?;
    let x = model.linear_of_pair([embedded, hidden], "nextn.pre_projection", decoder.hidden)?;
    let mut x = model.output_rows(x)?;
    for (index, window) in windows.iter().enumerate() {
        let layer = &mut model.layer(index);
        let rope = Some(if window.is_some() { &sliding_rope } else { &full_rope });
        let own = Attention { heads: heads[index], window: *window, rope, ..attention };
        x = decoder.sandwich(layer, x, &sharing_with(target, own)?, ATTENTION_NORMS)?;
        let normed = decoder.norm.apply(layer, x, "ffn_norm")?;
        let branch = mlp.apply(layer, normed)?;
        let scale = layer.vector("layer_output_scale.weight", 1);
        x = decoder.norm.add(layer, [x, branch], "post_ffw_norm", Some(&scale))?;
    }
    let normed = decoder.norm.apply(model, x, "output_norm")?;
    let projected = model.linear(normed, "nextn.post_projection", target.hidden(), false)?;
    model.drafter_output(projected)?;
    // The head is tied to an embedding that has no other use.
    decoder.embedding(model);
    Decoder { logit_softcap: None, ..decoder }.logits(model, normed)
}

/// `own` over the last KV cache of its kind in `target`, whose key heads and window it takes.
fn sharing_with<'a>(target: &Architecture, own: Attention<'a>) -> Result<Attention<'a>> {
    let caches = target.body().kv_cache_owners().map(|op| &op.layer).enumerate();
    let last = caches.filter(|(_, it)| it.window.is_some() == own.window.is_some()).last();
    let (owner, layer) = last.filter(|(_, it)| it.heads.dim == own.heads.dim).ok_or_else(|| {
        Error::Mismatch("the drafter's heads do not fit the model's KV caches".into())
    })?;
    Ok(Attention {
        heads: Heads { query: own.heads.query, ..layer.heads },
        window: layer.window,
        keys_values: KeysValues::SharedWith(owner),
        ..own
    })
}
