//! Mamba-2 and LFM's short convolution. [`graph::Mamba`] and [`graph::ShortConvolution`] have their
//! formulas.

use quantmill_graph::{self as graph, CausalConvolution, MambaHeads, MambaLayer, Norm, Value};
use serde_json::json;

use super::{Decoder, Layer};
use crate::convention::ValueMap;
use crate::keys::{self, Key, Keys, MAX_SIZE};
use crate::trace::Trace;
use crate::{Error, Result};

const HEADS: Key = Key::new("mamba_num_heads", "ssm.time_step_rank", "");
const WIDTH: Key = Key::new("", "ssm.inner_size", "");
const GROUPS: Key = Key::new("n_groups", "ssm.group_count", "");
const STATE_DIM: Key = Key::new("ssm_state_size", "ssm.state_size", "");
const TAPS: Key = Key::new("conv_kernel", "ssm.conv_kernel", "");
const SHORT_TAPS: Key = Key::new("conv_L_cache", "shortconv.l_cache", "");

/// `output(mamba(input(x)))`
#[derive(Clone, Copy)]
pub struct Mamba {
    heads: MambaHeads,
    epsilon: f32,
    convolution_bias: bool,
}

impl Mamba {
    /// Reads a checkpoint's settings by Nemotron's names. `width` is that of all its heads.
    pub fn read(keys: &mut Keys, decoder: &Decoder, width: usize) -> Result<Self> {
        let count = keys.count(HEADS, "count of Mamba heads", MAX_SIZE)?;
        let width = keys::within("Mamba width", keys.stated_or(WIDTH, width)?, MAX_SIZE)?;
        let heads = MambaHeads { count, dim: width / count, groups: keys.require(GROUPS)? };
        if !heads.is_supported() || heads.width() != width {
            return Err(Error::Config(format!(
                "its {count} Mamba heads in {} groups are {width} wide in all, but groups must be \
                 equal, and each head a multiple of 16 up to {}",
                heads.groups,
                graph::Mamba::MAX_DIM
            )));
        }
        for (key, supported) in [(STATE_DIM, graph::Mamba::STATE_DIM), (TAPS, graph::Mamba::TAPS)] {
            keys.stated_or(key, supported)?;
            key.name(keys.kind()).map_or(Ok(()), |name| keys.insist(name, supported))?;
        }
        let limits = keys.config_or("time_step_limit", json!([0, "Infinity"]))?;
        let is_infinite = [&limits[1], &limits[1]["__float__"]].contains(&&json!("Infinity"));
        if limits[0].as_f64() != Some(0.0) || !is_infinite {
            return Err(Error::unsupported("time_step_limit", limits));
        }
        let convolution_bias = keys.config_or("use_conv_bias", true)?;
        Ok(Self { heads, epsilon: decoder.norm.epsilon, convolution_bias })
    }

    /// Accepts the keys that llama.cpp's converter writes even for a model without Mamba layers.
    pub fn ignore(keys: &mut Keys) {
        let all = [HEADS, WIDTH, GROUPS, STATE_DIM, TAPS].map(|key| key.name(keys.kind()));
        all.into_iter().flatten().for_each(|name| keys.ignore(name));
    }
}

impl Layer for Mamba {
    fn apply(&self, layer: &mut Trace, x: Value) -> Result<Value> {
        let (heads, MambaHeads { count, groups, .. }) = (self.heads, self.heads);
        let parts = [
            ("ssm_in_gate", heads.width()),
            ("ssm_in_ubc", heads.channels()),
            ("ssm_in_dt", count),
        ];
        layer.join("ssm_in", 1, &parts).is_required_in_gguf = true;
        let [gate, ubc, time_step] =
            parts.map(|(module, rows)| layer.linear(x, module, rows, false));

        let shape = [heads.channels(), graph::Mamba::TAPS];
        let convolution = declare_convolution(layer, "ssm_conv1d", shape, self.convolution_bias);
        let decay_rate = layer.vectors("ssm_a", count, 1);
        layer.last_declared().conversion.values = ValueMap::NegatedExp;
        let weight = layer.vectors("ssm_norm.weight", groups, heads.width() / groups);
        let op = MambaLayer {
            heads,
            convolution,
            decay_rate,
            time_step_bias: layer.vector("ssm_dt.bias", count),
            skip: layer.vectors("ssm_d", count, 1),
            norm: Norm { weight, epsilon: self.epsilon },
            state: layer.recurrent_state(heads.slot_len()),
        };
        let mixed = layer.ops().mamba([gate?, ubc?, time_step?], &op)?;
        layer.linear(mixed, "ssm_out", layer.width(x), false)
    }
}

/// `output(C * convolution(B * u))`, where `[B | C | u] = input(x)`.
#[derive(Clone, Copy)]
pub struct ShortConvolution {
    taps: usize,
    /// Whether the convolution and both projections have biases.
    bias: bool,
}

impl ShortConvolution {
    pub fn read(keys: &mut Keys) -> Result<Self> {
        let taps = keys.count(SHORT_TAPS, "count of taps", CausalConvolution::MAX_TAPS)?;
        Ok(Self { taps, bias: keys.config_or("conv_bias", false)? })
    }
}

impl Layer for ShortConvolution {
    fn apply(&self, layer: &mut Trace, x: Value) -> Result<Value> {
        let width = layer.width(x);
        let input = layer.linear(x, "shortconv.in_proj", 3 * width, self.bias)?;
        let convolution =
            declare_convolution(layer, "shortconv.conv", [width, self.taps], self.bias);
        let state = layer.recurrent_state(convolution.history_len());
        let mixed = layer.ops().short_convolution(input, &convolution, &state)?;
        layer.linear(mixed, "shortconv.out_proj", width, self.bias)
    }
}

fn declare_convolution(
    layer: &mut Trace,
    module: &str,
    [channels, taps]: [usize; 2],
    bias: bool,
) -> CausalConvolution {
    let (filters, name) =
        (layer.vectors(&format!("{module}.weight"), channels, taps), format!("{module}.bias"));
    let bias = layer.has(&name, bias).then(|| layer.vector(&name, channels));
    CausalConvolution { filters, bias, taps }
}
