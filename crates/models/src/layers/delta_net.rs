//! Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next. [`graph::DeltaNet`] has its
//! formula.

use quantmill_graph::{self as graph, DeltaHeads, DeltaNetLayer, Value};

use super::{Decoder, Layer, RmsNorm};
use crate::convention::{Axis, Permutation, ValueMap};
use crate::keys::{Key, Keys, Unit};
use crate::trace::Trace;
use crate::{Error, Result};

const DIM: usize = graph::DeltaNet::DIM;
const TAPS: usize = graph::DeltaNet::TAPS;
const MAX_HEADS: usize = 1 << 10;

const KEY_HEADS: Key = Key::new("linear_num_key_heads", "ssm.group_count", "");
const VALUE_HEADS: Key = Key::new("linear_num_value_heads", "ssm.time_step_rank", "");
const KEY_DIM: Key = Key::new("linear_key_head_dim", "ssm.state_size", "");
const VALUE_WIDTH: Key = Key::new("", "ssm.inner_size", "").with(Unit::Descriptive);
const CONVOLUTION_TAPS: Key = Key::new("linear_conv_kernel_dim", "ssm.conv_kernel", "");

/// `output(delta_net(qkv(x), gate(x), beta(x), alpha(x)))`
#[derive(Clone, Copy)]
pub struct DeltaNet {
    heads: DeltaHeads,
    norm: RmsNorm,
}

impl DeltaNet {
    /// `tiled` says whether the family's GGUF files tile its value heads. Checkpoints never do, so
    /// theirs are then tiled as they are read: quantised columns cannot be moved the other way.
    pub fn read(keys: &mut Keys, decoder: &Decoder, tiled: bool) -> Result<Self> {
        let key = keys.count(KEY_HEADS, "count of DeltaNet key heads", MAX_HEADS)?;
        let value = keys.count(VALUE_HEADS, "count of DeltaNet value heads", MAX_HEADS)?;
        if !value.is_multiple_of(key) {
            return Err(Error::Config(format!("{value} value heads cannot share {key} key heads")));
        }
        for (setting, supported) in
            [(KEY_DIM, DIM), (VALUE_WIDTH, value * DIM), (CONVOLUTION_TAPS, TAPS)]
        {
            keys.stated_or(setting, supported)?;
            setting.name(keys.kind()).map_or(Ok(()), |name| keys.insist(name, supported))?;
        }
        keys.insist("linear_value_head_dim", DIM)?;
        // Only ollama's files have this key.
        keys.insist("ssm.v_head_reordered", tiled)?;
        let norm = RmsNorm { zero_centred: false, ..decoder.norm };
        Ok(Self { heads: DeltaHeads { key, value, tiled }, norm })
    }

    /// Says where the value heads are in the tensor that was declared last: along `axis`, after
    /// `others` heads of the same width.
    fn mark_value_heads(&self, layer: &mut Trace, axis: Axis, others: usize) {
        let DeltaHeads { key, value, tiled } = self.heads;
        let grouped = (0..value).map(|head| others + head % key * (value / key) + head / key);
        let runs = (0..others).chain(grouped).collect();
        layer.last_declared().conversion.order = tiled.then_some(Permutation { axis, runs });
    }

    fn declare_joins(&self, layer: &mut Trace) {
        let DeltaHeads { key, value, tiled } = self.heads;
        if tiled {
            let segments = [("attn_qkv", self.heads.channels()), ("attn_gate", value * DIM)];
            layer.join("attn_qkv_gate", 1, &segments);
            layer.join("ssm_beta_alpha", 1, &[("ssm_beta", value), ("ssm_alpha", value)]);
        } else {
            // Qwen3-Next keeps together all rows that belong to one key head.
            let (group, qkv) = (value / key, "attn_qkv");
            let segments = [(qkv, DIM), (qkv, DIM), (qkv, group * DIM), ("attn_gate", group * DIM)];
            layer.join("ssm_in", key, &segments);
            let rates = layer.join("ssm_ba", key, &[("ssm_beta", group), ("ssm_alpha", group)]);
            rates.is_required_in_gguf = true;
        }
    }
}

impl Layer for DeltaNet {
    fn apply(&self, layer: &mut Trace, x: Value) -> Result<Value> {
        let (heads, DeltaHeads { key, value, .. }) = (self.heads, self.heads);
        self.declare_joins(layer);
        let mut project = |module, rows, other_heads| -> Result<Value> {
            let output = layer.linear(x, module, rows, false)?;
            self.mark_value_heads(layer, Axis::Rows, other_heads);
            Ok(output)
        };
        let operands = [
            project("attn_qkv", heads.channels(), 2 * key)?,
            project("attn_gate", value * DIM, 0)?,
            project("ssm_beta", value, 0)?,
            project("ssm_alpha", value, 0)?,
        ];

        let convolution = layer.vectors("ssm_conv1d.weight", heads.channels(), TAPS);
        self.mark_value_heads(layer, Axis::Rows, 2 * key);
        let decay_rate = layer.vector("ssm_a", value);
        self.mark_value_heads(layer, Axis::Columns, 0);
        layer.last_declared().conversion.values = ValueMap::NegatedExp;
        let decay_bias = layer.vector("ssm_dt.bias", value);
        self.mark_value_heads(layer, Axis::Columns, 0);
        let (norm, state) = (
            self.norm.declare(layer, "ssm_norm", DIM),
            layer.recurrent_state(heads.state_spec(1).len),
        );
        let op = DeltaNetLayer { heads, convolution, decay_rate, decay_bias, norm, state };
        let mixed = layer.ops().delta_net(operands, &op)?;

        let output = layer.linear(mixed, "ssm_out", layer.width(x), false)?;
        self.mark_value_heads(layer, Axis::Columns, 0);
        Ok(output)
    }
}
