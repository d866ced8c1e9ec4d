//! Grouped-query attention over a paged KV cache.

use quantmill_graph::{self as graph, Activation, AttentionLayer, Heads, Mask, QueryGrowth, Value};

use super::{Decoder, Layer, RmsNorm, Rope};
use crate::Result;
use crate::convention::ValueMap;
use crate::trace::Trace;

/// `output(softmax(scale * rope(q) rope(k)ᵀ) v)`, where q, k and v are projections of the input.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub heads: Heads,
    /// `None` for a layer without positions (NoPE).
    pub rope: Option<&'a Rope>,
    /// M-RoPE: how many pairs turn by a picture's time, by its row and by its column.
    pub rope_sections: Option<[usize; 3]>,
    pub mask: Mask,
    /// How many positions a row sees, its own included.
    pub window: Option<usize>,
    /// Applied to each query head and each key head.
    pub qk_norm: Option<RmsNorm>,
    pub qk_norm_after_rope: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub scale: f32,
    /// Scores become `softcap * tanh(score / softcap)`.
    pub softcap: Option<f32>,
    /// The epsilon of a norm without a weight, which is applied to each value head.
    pub value_norm: Option<f32>,
    /// Whether each query head has a learned score that takes part in the softmax.
    pub sinks: bool,
    /// Whether the query projection also makes a sigmoid gate for each head's result.
    pub output_gate: bool,
    /// A sigmoid gate on the results that has a projection of its own.
    pub separate_gate: Option<SeparateGate>,
    pub query_growth: Option<QueryGrowth>,
    /// What every weight of the query norm and of the key norm is, if checkpoints have none.
    pub constant_norms: Option<[f32; 2]>,
    pub keys_values: KeysValues,
}

/// What one element of a gate applies to.
#[derive(Clone, Copy, PartialEq)]
pub enum SeparateGate {
    Element,
    Head,
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy, PartialEq)]
pub enum KeysValues {
    /// Each has a projection.
    Separate,
    /// The key projection serves as the value projection too.
    Same,
    /// The layer makes none, and reads the KV cache of the earlier layer with this index.
    SharedWith(usize),
}

impl<'a> Attention<'a> {
    /// Llama's: full attention with RoPE, and no norms or biases.
    pub fn gqa(decoder: &Decoder, rope: &'a Rope) -> Self {
        Self {
            heads: decoder.heads,
            rope: Some(rope),
            rope_sections: None,
            mask: Mask::Causal,
            window: None,
            qk_norm: None,
            qk_norm_after_rope: false,
            qkv_bias: false,
            output_bias: false,
            scale: (decoder.heads.dim as f32).sqrt().recip(),
            softcap: None,
            value_norm: None,
            sinks: false,
            output_gate: false,
            separate_gate: None,
            query_growth: None,
            constant_norms: None,
            keys_values: KeysValues::Separate,
        }
    }

    /// The same with a bias on all four projections, or on none.
    pub fn biased(self, bias: bool) -> Self {
        Self { qkv_bias: bias, output_bias: bias, ..self }
    }

    /// A rotation by the angle 0 is exact, so NoPE needs no kernel of its own.
    fn rotation(&self, layer: &mut Trace) -> graph::Rope {
        let dim = self.heads.dim;
        let frequencies = self.rope.map_or(vec![0.0; dim / 2], |rope| rope.frequencies(dim));
        let magnitude = self.rope.map_or(1.0, |rope| rope.magnitude as f32);
        // The pairs take the three axes in turn, until a section is used up.
        let axes = self.rope_sections.map(|sections| {
            let axis = |pair: usize| if pair / 3 < sections[pair % 3] { pair % 3 } else { 0 };
            let axes = (0..frequencies.len()).map(|pair| axis(pair) as f32);
            layer.constant("rope_axes", axes.collect())
        });
        graph::Rope { frequencies: layer.constant("rope", frequencies), magnitude, axes }
    }

    /// The step's keys and values, unless it shares them.
    fn project_keys_values(&self, layer: &mut Trace, x: Value) -> Result<Option<[Value; 2]>> {
        let Heads { key_value, dim, .. } = self.heads;
        if let KeysValues::SharedWith(_) = self.keys_values {
            // Published files keep these from training.
            ["attn_k", "attn_v", "attn_k_norm"].into_iter().for_each(|module| layer.ignore(module));
            return Ok(None);
        }
        let keys = layer.rotated_linear(x, "attn_k", [key_value, dim], self.qkv_bias)?;
        Ok(Some(match self.keys_values {
            KeysValues::Same => [keys, keys],
            _ => [keys, layer.linear(x, "attn_v", key_value * dim, self.qkv_bias)?],
        }))
    }
}

impl Layer for Attention<'_> {
    fn apply(&self, layer: &mut Trace, x: Value) -> Result<Value> {
        let Heads { query, key_value, dim } = self.heads;
        let (stride, width) = (if self.output_gate { 2 * dim } else { dim }, key_value * dim);
        layer.join(
            "attn_qkv",
            1,
            &[("attn_q", query * stride), ("attn_k", width), ("attn_v", width)],
        );
        let queries = layer.rotated_linear(x, "attn_q", [query, stride], self.qkv_bias)?;
        let keys_values = self.project_keys_values(layer, x)?;
        let gates = self
            .separate_gate
            .map(|gate| if gate == SeparateGate::Head { query } else { query * dim });
        let gates = gates.map(|rows| layer.linear(x, "attn_gate", rows, false)).transpose()?;
        let mut declare_norm = |index: usize, name| {
            let norm = self.qk_norm?.declare(layer, name, dim);
            if let Some(weights) = self.constant_norms {
                layer.last_declared().conversion.values = ValueMap::Constant(weights[index]);
            }
            Some(norm)
        };
        let attention = AttentionLayer {
            heads: self.heads,
            query_norm: declare_norm(0, "attn_q_norm"),
            key_norm: keys_values.and_then(|_| declare_norm(1, "attn_k_norm")),
            norm_after_rope: self.qk_norm_after_rope,
            value_norm: self.value_norm.filter(|_| keys_values.is_some()),
            rope: self.rotation(layer),
            cache: match self.keys_values {
                KeysValues::SharedWith(owner) => layer.layer(owner).kv_cache(self.heads),
                _ => layer.kv_cache(self.heads),
            },
            mask: self.mask,
            window: self.window,
            scale: self.scale,
            softcap: self.softcap,
            sinks: self.sinks.then(|| layer.vector("attn_sinks.weight", query)),
            output_gate: self.output_gate,
            query_growth: self.query_growth,
            latent: None,
        };
        let mut attended = match keys_values {
            Some([keys, values]) => layer.ops().attention([queries, keys, values], &attention)?,
            None => layer.ops().shared_attention(queries, &attention)?,
        };
        if let Some(gates) = gates {
            attended = layer.ops().gate_heads(gates, attended, Activation::Sigmoid)?;
        }
        layer.linear(attended, "attn_output", layer.width(x), self.output_bias)
    }
}
