//! What the attention kernels share: their operands and the KV cache, and the launch that writes it.

use quantmill_graph::{Attention, Element, Heads, KvCache, Mask, Norm, PAGE_TOKENS, Result, Rows};
use wgpu::Buffer;

use super::{Lowering, THREADS};
use crate::launch::Launch;
use crate::shader::Constants;
use crate::tensor::bind_shards;

/// What a kernel does of an attention op.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It writes the KV cache if the op has keys and values, and prepares any queries that need it.
    Writes,
    Attends,
    WritesAndAttends,
}

impl Lowering<'_> {
    /// Launches `kv_cache_write.wgsl`, if it has anything to do.
    pub(super) fn kv_cache_write(&mut self, op: &Attention) -> Result<()> {
        let (Heads { query, key_value, dim }, prepared) =
            (op.layer.value_heads(), self.prepared(op)?);
        let key_heads = if op.keys_values.is_some() { self.rows * key_value } else { 0 };
        let query_heads = if prepared.is_some() { self.rows * query } else { 0 };
        if key_heads + query_heads == 0 {
            return Ok(());
        }
        let groups = |heads: usize| heads.div_ceil(THREADS / (dim / 8));
        let query_groups = match op.layer.latent {
            Some(_) => (query_heads * op.layer.heads.dim / 4).div_ceil(THREADS),
            None => groups(query_heads),
        };
        let launch =
            (self.with_kv_cache(self.launch("kv_cache_write", THREADS), op, Role::Writes)?)
                .with("PREPARES", prepared.is_some())
                .bind_some("prepared", prepared.as_ref())
                .groups(groups(key_heads) + query_groups)
                .dynamic_count(groups(key_heads));
        self.push(launch.work(key_value * dim, (12 * key_heads + 8 * query_heads) * dim, 0))
    }

    /// For an int8 cache: the queries after their norm, RoPE and Hadamard transform. Beside a latent:
    /// their rotated part.
    fn prepared(&mut self, op: &Attention) -> Result<Option<Buffer>> {
        let words = self.rows * op.layer.heads.query * op.layer.heads.dim;
        let is_int8 = op.layer.cache.element() == Element::I8;
        (is_int8 || op.layer.latent.is_some())
            .then(|| self.temporary("prepared queries", words))
            .transpose()
    }

    /// Fills in `attention.wgsl`.
    pub(super) fn with_kv_cache(
        &mut self,
        launch: Launch,
        op: &Attention,
        role: Role,
    ) -> Result<Launch> {
        let (layer, heads) = (&op.layer, op.layer.value_heads());
        let writes_cache = role != Role::Attends && op.keys_values.is_some();
        let operand = |read: bool, heads: usize, stride: usize, norm: Option<&Norm>| {
            (Constants::default().with("READ", read).with("HEADS", heads))
                .with("HEAD_STRIDE", stride / 4)
                .with("NORMED", norm.is_some())
                .with("EPSILON", norm.map_or(0.0, |norm| norm.epsilon))
        };
        let prepared = self.prepared(op)?.filter(|_| role == Role::Attends);
        let query_norm = layer.query_norm.as_ref().filter(|_| prepared.is_none());
        let query_stride = if prepared.is_some() { heads.dim } else { layer.query_stride() };
        let operands = vec![
            operand(true, heads.query, query_stride, query_norm)
                .with("PREPARED", prepared.is_some())
                .with("GROWS", layer.query_growth.is_some()),
            operand(writes_cache, heads.key_value, layer.heads.dim, layer.key_norm.as_ref()),
        ];
        let launch = match op.keys_values {
            Some([keys, values]) => {
                launch.bind("operand1", &self.value(keys)?).bind("new_values", &self.value(values)?)
            }
            None => launch,
        };
        let launch = match layer.query_growth {
            Some(growth) => launch
                .with("GROWTH_RATE", growth.rate)
                .with("GROWTH_PERIOD", growth.period.min(u32::MAX as usize)),
            None => launch,
        };
        let queries = match (&prepared, op.latent_queries) {
            (Some(_), Some(latent_queries)) => self.value(latent_queries)?,
            (Some(prepared), None) => prepared.clone(),
            (None, _) => self.value(op.queries)?,
        };
        let latent_norm = layer.latent.as_ref().map(|latent| &latent.norm);
        let value_epsilon = layer.value_norm.or(latent_norm.map(|norm| norm.epsilon));
        let norm_weight = |norm: Option<&Norm>| self.tensor(norm.map(|norm| &norm.weight));
        Ok((self.with_pages(launch, op)?.with("OPERAND", operands))
            .with("WRITES_CACHE", writes_cache)
            .with("OUTPUT_ROWS", self.kind == Rows::Outputs)
            .with("OCTET_COUNT", heads.dim / 8)
            .with("HADAMARD_OCTETS", KvCache::hadamard_width(heads) / 8)
            .with("QUERY_HEADS", heads.query)
            .with("WINDOW", layer.window.map_or(0, |window| window.min(i32::MAX as usize)))
            .with("BY_ROW", layer.mask == Mask::ByRow)
            .with("HAS_AXES", layer.rope.axes.is_some())
            .bind_some("axes", self.tensor(layer.rope.axes.as_ref())?.as_ref())
            .with("MAGNITUDE", layer.rope.magnitude)
            .with("SCALE", layer.scale)
            .with("ROTATED_QUADS", layer.rope.pairs() / 4)
            .with("NORM_AFTER_ROPE", layer.norm_after_rope)
            .with("QUERY_NORMED", query_norm.is_some())
            .with("VALUE_NORMED", value_epsilon.is_some())
            .with("VALUE_EPSILON", value_epsilon.unwrap_or(0.0))
            .with("SOFTCAPPED", layer.softcap.is_some())
            .with("SOFTCAP", layer.softcap.unwrap_or(0.0))
            .bind("frequencies", &self.device.buffer_of(&layer.rope.frequencies)?)
            .bind("operand0", &queries)
            .bind_some("prepared", prepared.as_ref())
            .bind_some("latent_weight", norm_weight(latent_norm)?.as_ref())
            .bind_some("norm_weight0", norm_weight(query_norm)?.as_ref())
            .bind_some("norm_weight1", norm_weight(layer.key_norm.as_ref())?.as_ref()))
    }

    /// Fills in `kv_cache.wgsl`.
    fn with_pages(&self, launch: Launch, op: &Attention) -> Result<Launch> {
        let (heads, cache, element) =
            (op.layer.value_heads(), &op.layer.cache, op.layer.cache.element());
        let tensors = [
            ("value_cache", self.device.any_buffer_of(&cache.values)?),
            ("key_cache", self.device.any_buffer_of(&cache.keys)?),
        ];
        let head_bytes = KvCache::spec(heads, 1, element).bytes() / heads.key_value;
        Ok((bind_shards(&self.device.gpu, launch, &tensors, ("SHARD_PAGES", head_bytes))?)
            .with("CACHE_INT8", element == Element::I8)
            .with("CACHE_F16", element == Element::F16)
            .with("CACHE_SCALES", element != Element::F32)
            .with("HEAD_DIM", heads.dim)
            .with("KEY_OCTETS", op.layer.heads.dim / 8)
            .with("LATENT", op.layer.latent.is_some())
            .with("KV_HEADS", heads.key_value)
            .with("PAGE_TOKENS", PAGE_TOKENS)
            .with("STATE_GROUP", op.group)
            .with("MIN_BIASED_EXPONENT", (127 + KvCache::EXPONENTS[0]) as usize)
            .with("MAX_BIASED_EXPONENT", (127 + KvCache::EXPONENTS[1]) as usize)
            .with("MAX_SCALE_EXPONENT", KvCache::MAX_SCALE_EXPONENT as usize))
    }
}
