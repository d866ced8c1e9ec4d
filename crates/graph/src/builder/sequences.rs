//! The ops that mix the rows of a sequence, and keep state between steps.

use super::{Builder, check_vector, is_softcap};
use crate::{
    Attention, AttentionLayer, DeltaHeads, DeltaNet, DeltaNetLayer, Error, Heads, KvCache, Mask,
    Op, Result, Rows, Value,
};

impl Builder {
    /// Attention of the batch's sequences over their pages of the layer's KV cache.
    pub fn attention(&mut self, operands: [Value; 3], layer: &AttentionLayer) -> Result<Value> {
        let [queries, keys, values] = operands;
        check_layer(layer)?;
        let Heads { query, key_value, dim } = layer.heads;
        self.check_heads("attention", queries, Rows::Tokens, [query, layer.query_stride()])?;
        for operand in [keys, values] {
            self.check_heads("attention", operand, Rows::Tokens, [key_value, dim])?;
        }
        self.push_attention(queries, Some([keys, values]), layer)
    }

    /// Attention over the KV cache that an earlier [`Builder::attention`] has written. It writes
    /// nothing, so the queries may be those of the output rows alone.
    pub fn shared_attention(&mut self, queries: Value, layer: &AttentionLayer) -> Result<Value> {
        const OP: &str = "attention";
        check_layer(layer)?;
        let (rows, _) = self.shape(OP, queries)?;
        self.check_heads(OP, queries, rows, [layer.heads.query, layer.query_stride()])?;
        let is_plain = layer.mask == Mask::Causal && layer.rope.axes.is_none();
        ensure!(
            rows == Rows::Tokens || rows == Rows::Outputs && is_plain,
            OP,
            "this layer cannot attend from {rows:?} alone"
        );
        let layout = |it: &AttentionLayer| (it.heads.key_value, it.heads.dim, it.window);
        let is_owner = |it: &AttentionLayer| it.cache == layer.cache && layout(it) == layout(layer);
        let owners = self.program.kv_cache_owners().map(|op| &op.layer);
        let is_written = owners.chain(&self.foreign_layers).any(is_owner);
        ensure!(
            is_written,
            OP,
            "no earlier layer with these heads and this window writes the cache"
        );
        self.push_attention(queries, None, layer)
    }

    /// Gated DeltaNet. The operands are those of [`DeltaNet`], in order: `qkv`, `gate`, `beta` and
    /// `alpha`.
    pub fn delta_net(&mut self, operands: [Value; 4], layer: &DeltaNetLayer) -> Result<Value> {
        const OP: &str = "delta-net";
        const DIM: usize = DeltaNet::DIM;
        let DeltaHeads { key, value, .. } = layer.heads;
        let grouped = key > 0 && value >= key && value.is_multiple_of(key);
        ensure!(grouped, OP, "{value} value heads cannot share {key} key heads");
        let heads = [[2 * key + value, DIM], [value, DIM], [value, 1], [value, 1]];
        for (operand, heads) in operands.into_iter().zip(heads) {
            self.check_heads(OP, operand, Rows::Tokens, heads)?;
        }
        for (what, tensor, len) in [
            ("the convolution", &layer.convolution, layer.heads.channels() * DeltaNet::TAPS),
            ("the decay rate", &layer.decay_rate, value),
            ("the decay bias", &layer.decay_bias, value),
            ("the norm weight", &layer.norm.weight, DIM),
            ("the state", &layer.state, layer.heads.state_spec(layer.slots().max(1)).len),
        ] {
            check_vector(OP, what, Some(tensor), len)?;
        }
        let ([qkv, gate, beta, alpha], layer) = (operands, layer.clone());
        let output = self.floats(Rows::Tokens, value * DIM);
        self.push(Op::DeltaNet(DeltaNet { qkv, gate, beta, alpha, layer, output }), output)
    }

    fn push_attention(
        &mut self,
        queries: Value,
        keys_values: Option<[Value; 2]>,
        layer: &AttentionLayer,
    ) -> Result<Value> {
        let (KvCache { keys, values }, precision) = (&layer.cache, self.program.precision);
        let paged = layer.cache.suits(layer.heads, precision) && !keys.is(values);
        ensure!(
            paged,
            "attention",
            "the cache is {keys:?} and {values:?}, not two tensors of whole pages in {precision:?} \
             precision"
        );
        let output = self.floats(self.program[queries].rows, layer.heads.query * layer.heads.dim);
        let (group, layer) = (self.program.declare(layer.state_group()), layer.clone());
        self.push(Op::Attention(Attention { queries, keys_values, layer, group, output }), output)
    }

    /// Checks that an operand has these rows, each with `heads` heads of `dim`.
    fn check_heads(
        &self,
        op: &'static str,
        operand: Value,
        expected: Rows,
        [heads, dim]: [usize; 2],
    ) -> Result<()> {
        let (rows, width) = self.shape(op, operand)?;
        let fits = rows == expected && Some(width) == heads.checked_mul(dim);
        ensure!(fits, op, "{heads} heads of {dim} do not match {rows:?} rows of {width}");
        Ok(())
    }
}

fn check_layer(layer: &AttentionLayer) -> Result<()> {
    const OP: &str = "attention";
    let Heads { query, key_value, dim } = layer.heads;
    let grouped = key_value > 0 && query >= key_value && query.is_multiple_of(key_value);
    ensure!(grouped, OP, "{query} query heads cannot share {key_value} key heads");
    ensure!(
        Heads::supports_dim(dim),
        OP,
        "heads are {dim} wide, not a multiple of 16 up to 256, or 512"
    );
    ensure!(layer.window != Some(0), OP, "a window must hold at least one position");
    ensure!(layer.softcap.is_none_or(is_softcap), OP, "the softcap is not a positive number");
    let pairs = layer.rope.pairs().next_multiple_of(4).clamp(4, dim / 2);
    check_vector(OP, "the frequencies", Some(&layer.rope.frequencies), pairs)?;
    check_vector(OP, "the axes", layer.rope.axes.as_ref(), pairs)?;
    for norm in [&layer.query_norm, &layer.key_norm].into_iter().flatten() {
        check_vector(OP, "a head's norm weight", Some(&norm.weight), dim)?;
    }
    check_vector(OP, "the sinks", layer.sinks.as_ref(), query)
}
