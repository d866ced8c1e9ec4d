//! The ops that mix the rows of a sequence, and keep state between steps.

use super::{Builder, check_vector, is_softcap};
use crate::{
    Attention, AttentionLayer, CausalConvolution, DeltaHeads, DeltaNet, DeltaNetLayer, Error,
    Heads, KvCache, Latent, Mamba, MambaLayer, Mask, Op, Result, Rows, ShortConvolution, Tensor,
    Value,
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
        self.push_attention(queries, None, Some([keys, values]), layer)
    }

    /// Attention in a layer with a [`Latent`]. The operands are the queries and the key that RoPE
    /// rotates, then the latent queries and the latent before its norm.
    pub fn latent_attention(
        &mut self,
        operands: [Value; 4],
        layer: &AttentionLayer,
    ) -> Result<Value> {
        const OP: &str = "attention";
        check_layer(layer)?;
        let (Heads { query, dim, .. }, width) = (layer.heads, layer.value_heads().dim);
        let plain = AttentionLayer {
            scale: layer.scale,
            latent: layer.latent.clone(),
            ..AttentionLayer::new(
                Heads { query, key_value: 1, dim: Latent::ROPE_DIM },
                layer.rope.clone(),
                layer.cache.clone(),
            )
        };
        let is_plain =
            *layer == plain && layer.rope.axes.is_none() && 2 * layer.rope.pairs() == dim;
        ensure!(
            is_plain,
            OP,
            "a layer with a latent has one rotated key of 64, and no other option"
        );
        let fits = width.is_multiple_of(64) && (64..=Heads::MAX_DIM).contains(&width);
        ensure!(fits, OP, "the latent is {width} wide, not a multiple of 64 up to 512");
        check_vector(
            OP,
            "the latent's norm weight",
            layer.latent.as_ref().map(|it| &it.norm.weight),
            width,
        )?;
        for (operand, heads) in
            operands.into_iter().zip([[query, dim], [1, dim], [query, width], [1, width]])
        {
            self.check_heads(OP, operand, Rows::Tokens, heads)?;
        }
        let [queries, keys, latent_queries, latents] = operands;
        self.push_attention(queries, Some(latent_queries), Some([keys, latents]), layer)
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
        self.push_attention(queries, None, None, layer)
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

    /// Mamba-2. The operands are those of [`Mamba`], in order: `gate`, `ubc` and `time_step`.
    pub fn mamba(&mut self, operands: [Value; 3], layer: &MambaLayer) -> Result<Value> {
        const OP: &str = "mamba";
        let (heads, taps) = (layer.heads, layer.convolution.taps);
        ensure!(
            heads.is_supported() && taps == Mamba::TAPS,
            OP,
            "there is no kernel for {heads:?} with {taps} taps"
        );
        let widths = [[heads.count, heads.dim], [heads.channels(), 1], [heads.count, 1]];
        for (operand, heads) in operands.into_iter().zip(widths) {
            self.check_heads(OP, operand, Rows::Tokens, heads)?;
        }
        check_convolution(OP, &layer.convolution, heads.channels())?;
        for (what, tensor, len) in [
            ("the decay rate", &layer.decay_rate, heads.count),
            ("the time step's bias", &layer.time_step_bias, heads.count),
            ("the skip weight", &layer.skip, heads.count),
            ("the norm weight", &layer.norm.weight, heads.width()),
        ] {
            check_vector(OP, what, Some(tensor), len)?;
        }
        let ([gate, ubc, time_step], layer) = (operands, layer.clone());
        let output = self.floats(Rows::Tokens, heads.width());
        self.push_recurrent(OP, Op::Mamba(Mamba { gate, ubc, time_step, layer, output }), output)
    }

    /// A [`ShortConvolution`] of rows that are `[B | C | u]`.
    pub fn short_convolution(
        &mut self,
        input: Value,
        convolution: &CausalConvolution,
        state: &Tensor,
    ) -> Result<Value> {
        const OP: &str = "short convolution";
        let channels = self.shape(OP, input)?.1 / 3;
        self.check_heads(OP, input, Rows::Tokens, [3, channels])?;
        check_convolution(OP, convolution, channels)?;
        let output = self.floats(Rows::Tokens, channels);
        let op = ShortConvolution {
            input,
            convolution: convolution.clone(),
            state: state.clone(),
            output,
        };
        self.push_recurrent(OP, Op::ShortConvolution(op), output)
    }

    fn push_recurrent(&mut self, name: &'static str, op: Op, output: Value) -> Result<Value> {
        let is_whole = op.recurrent_state().is_some_and(|state| state.is_whole());
        ensure!(is_whole, name, "the state is not whole slots of floats");
        self.push(op, output)
    }

    fn push_attention(
        &mut self,
        queries: Value,
        latent_queries: Option<Value>,
        keys_values: Option<[Value; 2]>,
        layer: &AttentionLayer,
    ) -> Result<Value> {
        let (KvCache { keys, values }, precision) = (&layer.cache, self.program.precision);
        let matches = layer.latent.is_some() == latent_queries.is_some();
        ensure!(matches, "attention", "a latent and latent queries come together");
        let paged = layer.cache_suits(precision) && !keys.is(values);
        ensure!(
            paged,
            "attention",
            "the cache is {keys:?} and {values:?}, not two tensors of whole pages in {precision:?} \
             precision"
        );
        let output =
            self.floats(self.program[queries].rows, layer.heads.query * layer.value_heads().dim);
        let (group, layer) = (self.program.declare(layer.state_group()), layer.clone());
        self.push(
            Op::Attention(Attention { queries, keys_values, latent_queries, layer, group, output }),
            output,
        )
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

fn check_convolution(
    op: &'static str,
    convolution: &CausalConvolution,
    channels: usize,
) -> Result<()> {
    let (taps, max) = (convolution.taps, CausalConvolution::MAX_TAPS);
    ensure!((2..=max).contains(&taps), op, "the convolution has {taps} taps, not from 2 to {max}");
    ensure!(channels.is_multiple_of(16), op, "{channels} channels are not a multiple of 16");
    check_vector(op, "the convolution", Some(&convolution.filters), channels * taps)?;
    check_vector(op, "the convolution's bias", convolution.bias.as_ref(), channels)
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
    ensure!(
        layer.query_growth.is_none_or(|it| it.period > 0),
        OP,
        "queries grow with a period of 0"
    );
    let pairs = layer.rope.pairs().next_multiple_of(4).clamp(4, dim / 2);
    check_vector(OP, "the frequencies", Some(&layer.rope.frequencies), pairs)?;
    check_vector(OP, "the axes", layer.rope.axes.as_ref(), pairs)?;
    for norm in [&layer.query_norm, &layer.key_norm].into_iter().flatten() {
        check_vector(OP, "a head's norm weight", Some(&norm.weight), dim)?;
    }
    check_vector(OP, "the sinks", layer.sinks.as_ref(), query)
}
