//! Multi-head latent attention (MLA), which caches only the latent and one rotated key.
//!
//! A head's key and value are products of the latent with two matrices. Here the first multiplies the
//! head's query instead, and the second its result. [`graph::Latent`] has the formula between them.

use quantmill_graph::{self as graph, AttentionLayer, Heads, KvCache, Latent, Value};
use quantmill_quant::Shape;

use super::{Decoder, Layer, RmsNorm, Rope, RopeScaling};
use crate::convention::{Axis, Permutation};
use crate::keys::{self, FileKind, Key, Keys, MAX_SIZE};
use crate::trace::Trace;
use crate::{Error, ParameterKind, Result};

const ROPE_DIM: usize = Latent::ROPE_DIM;
/// transformers gives the two inner norms this epsilon, whatever the model's is.
const NORM: RmsNorm = RmsNorm { epsilon: 1e-6, zero_centred: false, scale: 1.0 };

const QUERY_RANK: Key = Key::new("q_lora_rank", "attention.q_lora_rank", "");
const LATENT_DIM: Key = Key::new("kv_lora_rank", "attention.kv_lora_rank", "");
const KEY_DIM: Key = Key::new("", "attention.key_length_mla", "");
const VALUE_DIM: Key = Key::new("v_head_dim", "attention.value_length_mla", "");

pub struct LatentAttention {
    heads: Heads,
    /// The width that queries pass through, if they have two projections.
    query_rank: Option<usize>,
    latent_dim: usize,
    /// The part of a query or a key that RoPE leaves alone.
    plain_dim: usize,
    value_dim: usize,
    rope: Rope,
    /// Whether RoPE pairs neighbours in checkpoints, as it always does in GGUF.
    pairs_neighbours: bool,
    scale: f32,
}

impl LatentAttention {
    /// For [`Decoder::read_with`]: the heads of what RoPE rotates.
    pub fn read_heads(keys: &mut Keys) -> Result<Heads> {
        keys.insist("qk_rope_head_dim", ROPE_DIM)?;
        keys.ignore("attention.head_count_kv");
        let query = keys.count(keys::HEADS, "head count", MAX_SIZE)?;
        Ok(Heads { query, key_value: keys.record(keys::KV_HEADS, 1), dim: ROPE_DIM })
    }

    pub fn read(keys: &mut Keys, decoder: &Decoder) -> Result<Self> {
        keys.insist("attention_bias", false)?;
        let latent_dim = keys.count(LATENT_DIM, "latent width", Heads::MAX_DIM)?;
        if !latent_dim.is_multiple_of(64) {
            return Err(Error::unsupported("kv_lora_rank", latent_dim));
        }
        // In GGUF the usual keys describe the cache, but in older files they describe a head.
        // ollama's have it the other way round: there, the keys for a head describe the cache.
        if keys.kind() == FileKind::Gguf
            && keys.peek(KEY_DIM)? == Some(latent_dim + ROPE_DIM)
            && keys.peek(VALUE_DIM)? == Some(latent_dim)
        {
            keys.ignore("attention.key_length_mla");
            keys.ignore("attention.value_length_mla");
        }
        let [key_dim, value_dim] =
            [keys::HEAD_DIM, keys::VALUE_DIM].map(|key| keys.peek::<usize>(key));
        let key_dim = match keys.kind() {
            FileKind::Checkpoint => {
                keys.config_or("qk_nope_head_dim", 0_usize)?.saturating_add(ROPE_DIM)
            }
            _ => key_dim?.unwrap_or(0),
        };
        let key_dim = keys.stated_or(KEY_DIM, key_dim)?;
        let value_dim = keys.stated_or(VALUE_DIM, value_dim?.unwrap_or(0))?;
        keys.record(keys::HEAD_DIM, latent_dim + ROPE_DIM);
        keys.record(keys::VALUE_DIM, latent_dim);

        let (rope, strength) = keys.rope_with_mscale(ROPE_DIM, 0.1)?;
        let mscale =
            if let RopeScaling::Yarn(yarn) = &rope.scaling { yarn.mscale(strength) } else { 1.0 };
        let query_rank = Some(keys.or(QUERY_RANK, 0)?).filter(|&rank| rank > 0);
        Ok(Self {
            heads: decoder.heads,
            query_rank: query_rank
                .map(|rank| keys::within("query rank", rank, MAX_SIZE))
                .transpose()?,
            latent_dim,
            plain_dim: keys::within(
                "key width without RoPE",
                key_dim.saturating_sub(ROPE_DIM),
                Heads::MAX_DIM,
            )?,
            value_dim: keys::within("value width", value_dim, Heads::MAX_DIM)?,
            rope,
            pairs_neighbours: keys.config_or("rope_interleave", true)?,
            scale: (mscale * mscale / (key_dim as f64).sqrt()) as f32,
        })
    }

    fn rotated(&self, layer: &mut Trace, x: Value, module: &str, heads: usize) -> Result<Value> {
        let output = layer.rotated_linear(x, module, [heads, ROPE_DIM], false)?;
        let order = || Permutation::deinterleaving(Axis::Rows, heads, ROPE_DIM);
        layer.last_declared().conversion.order = self.pairs_neighbours.then(order);
        Ok(output)
    }

    fn declare_joins(&self, layer: &mut Trace) {
        let (heads, queries) =
            (self.heads.query, if self.query_rank.is_some() { "attn_q_b" } else { "attn_q" });
        let parts = [("attn_q_plain", self.plain_dim), ("attn_q_rope", ROPE_DIM)];
        layer.join(queries, heads, &parts).is_required_in_gguf = true;
        let parts = [("attn_latent", self.latent_dim), ("attn_k_rope", ROPE_DIM)];
        layer.join("attn_kv_a_mqa", 1, &parts).is_required_in_gguf = true;
        let join = layer.join(
            "attn_kv_b",
            heads,
            &[("attn_k_b", self.plain_dim), ("attn_v_b", self.value_dim)],
        );
        join.transposed_part = Some(join.segments[0].0.clone());
    }

    fn per_head(&self, layer: &mut Trace, x: Value, module: &str, rows: usize) -> Result<Value> {
        let shape =
            Shape { stack: self.heads.query, rows, columns: layer.width(x) / self.heads.query };
        let stack = layer.weight(module, ParameterKind::Heads, shape);
        Ok(layer.ops().head_linear(x, &stack)?)
    }
}

impl Layer for LatentAttention {
    fn apply(&self, layer: &mut Trace, x: Value) -> Result<Value> {
        self.declare_joins(layer);
        let latents = layer.linear(x, "attn_latent", self.latent_dim, false)?;
        let keys = self.rotated(layer, x, "attn_k_rope", 1)?;
        let mut source = x;
        if let Some(rank) = self.query_rank {
            let narrow = layer.linear(x, "attn_q_a", rank, false)?;
            source = NORM.apply(layer, narrow, "attn_q_a_norm")?;
        }
        let plain =
            layer.linear(source, "attn_q_plain", self.heads.query * self.plain_dim, false)?;
        let queries = self.rotated(layer, source, "attn_q_rope", self.heads.query)?;
        let latent_queries = self.per_head(layer, plain, "attn_k_b", self.latent_dim)?;

        let frequencies = layer.constant("rope", self.rope.frequencies(ROPE_DIM));
        let rope = graph::Rope { frequencies, magnitude: self.rope.magnitude as f32, axes: None };
        let values = layer.kv_cache(Heads { dim: self.latent_dim, ..self.heads }).values;
        let attention = AttentionLayer {
            scale: self.scale,
            latent: Some(Latent { norm: NORM.declare(layer, "attn_kv_a_norm", self.latent_dim) }),
            ..AttentionLayer::new(
                self.heads,
                rope,
                KvCache { values, ..layer.kv_cache(self.heads) },
            )
        };
        let mixed =
            layer.ops().latent_attention([queries, keys, latent_queries, latents], &attention)?;
        let results = self.per_head(layer, mixed, "attn_v_b", self.value_dim)?;
        layer.linear(results, "attn_output", layer.width(x), false)
    }
}
