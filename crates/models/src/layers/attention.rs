//! Causal grouped-query attention over a paged KV cache.

use quantmill_graph::{self as graph, AttentionLayer, Heads, Value};

use super::{Decoder, Layer, RmsNorm, Rope};
use crate::Result;
use crate::trace::Trace;

/// `output(softmax(scale * rope(q) rope(k)ᵀ) v)`, where q, k and v are projections of the input.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub heads: Heads,
    /// `None` for a layer without positions (NoPE).
    pub rope: Option<&'a Rope>,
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
}

impl<'a> Attention<'a> {
    /// Llama's: full attention with RoPE, and no norms or biases.
    pub fn gqa(decoder: &Decoder, rope: &'a Rope) -> Self {
        Self {
            heads: decoder.heads,
            rope: Some(rope),
            window: None,
            qk_norm: None,
            qk_norm_after_rope: false,
            qkv_bias: false,
            output_bias: false,
            scale: (decoder.heads.dim as f32).sqrt().recip(),
            softcap: None,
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
        graph::Rope { frequencies: layer.constant("rope", frequencies), magnitude }
    }
}

impl Layer for Attention<'_> {
    fn apply(&self, layer: &mut Trace, x: Value) -> Result<Value> {
        let Heads { query, key_value, dim } = self.heads;
        let queries = layer.rotated_linear(x, "attn_q", [query, dim], self.qkv_bias)?;
        let keys = layer.rotated_linear(x, "attn_k", [key_value, dim], self.qkv_bias)?;
        let values = layer.linear(x, "attn_v", key_value * dim, self.qkv_bias)?;
        let attention = AttentionLayer {
            heads: self.heads,
            query_norm: self.qk_norm.map(|norm| norm.declare(layer, "attn_q_norm", dim)),
            key_norm: self.qk_norm.map(|norm| norm.declare(layer, "attn_k_norm", dim)),
            norm_after_rope: self.qk_norm_after_rope,
            value_norm: None,
            rope: self.rotation(layer),
            cache: layer.kv_cache(self.heads),
            window: self.window,
            scale: self.scale,
            softcap: self.softcap,
            sinks: None,
            output_gate: false,
        };
        let attended = layer.ops().attention([queries, keys, values], &attention)?;
        layer.linear(attended, "attn_output", layer.width(x), self.output_bias)
    }
}
