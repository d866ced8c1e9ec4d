//! Layers and programs that several tests use.

use quantmill_graph::{
    Activation, AttentionLayer, Builder, DeltaHeads, DeltaNet, DeltaNetLayer, Device, Element,
    Heads, KvCache, Norm, Precision, Program, Result, Rope,
};

pub fn floats(len: usize) -> Vec<f32> {
    (0..len).map(|at| (at as f32 * 1.7).sin()).collect()
}

pub fn norm(device: &dyn Device, width: usize) -> Result<Norm> {
    Ok(Norm { weight: device.upload(&floats(width))?, epsilon: 1e-6 })
}

/// A layer with four pages, no options, and a RoPE that does not rotate.
pub fn attention_layer(device: &dyn Device, heads: Heads) -> Result<AttentionLayer> {
    let cache = || device.alloc(KvCache::spec(heads, 4, Element::F16));
    let rope =
        Rope { frequencies: device.upload(&vec![0.0; heads.dim / 2])?, magnitude: 1.0, axes: None };
    let cache = KvCache { keys: cache()?, values: cache()? };
    Ok(AttentionLayer { scale: 1.0, ..AttentionLayer::new(heads, rope, cache) })
}

pub fn delta_net_layer(
    device: &dyn Device,
    heads: DeltaHeads,
    slots: usize,
) -> Result<DeltaNetLayer> {
    Ok(DeltaNetLayer {
        heads,
        convolution: device.upload(&floats(heads.channels() * DeltaNet::TAPS))?,
        decay_rate: device.upload(&vec![-0.1; heads.value])?,
        decay_bias: device.upload(&floats(heads.value))?,
        norm: norm(device, DeltaNet::DIM)?,
        state: device.alloc(heads.state_spec(slots))?,
    })
}

/// DeltaNet, the clamped gate, a post-norm, and attention with wide heads, every option and a
/// shared KV cache.
pub fn hybrid(device: &dyn Device) -> Result<Program> {
    let mut builder = Builder::new(Precision::Fast);
    let heads = DeltaHeads { key: 2, value: 4, tiled: true };
    let width = heads.value * DeltaNet::DIM;
    let (qkv, x) = (builder.input(heads.channels())?, builder.input(width)?);
    let scalars = builder.input(heads.value)?;
    let branch =
        builder.delta_net([qkv, x, scalars, scalars], &delta_net_layer(device, heads, 1)?)?;
    let branch = builder.gate_columns(branch, qkv, width, Activation::ClampedSwiglu)?;
    let x = builder.post_norm(x, branch, &norm(device, width)?, Some(&device.upload(&[0.5])?))?;
    for dim in [256, 512] {
        let heads = Heads { query: 8 * width / dim, key_value: width / dim, dim };
        let layer = AttentionLayer {
            query_norm: Some(norm(device, dim)?),
            key_norm: Some(norm(device, dim)?),
            value_norm: Some(1e-6),
            sinks: Some(device.upload(&floats(heads.query))?),
            output_gate: true,
            ..attention_layer(device, heads)?
        };
        let queries = builder.input(heads.query * layer.query_stride())?;
        let of_tokens = builder.attention([queries, x, x], &layer)?;
        let queries = builder.select_outputs(queries)?;
        let of_outputs = builder.shared_attention(queries, &layer)?;
        builder.output(of_tokens)?;
        builder.output(of_outputs)?;
    }
    Ok(builder.finish().fused())
}
