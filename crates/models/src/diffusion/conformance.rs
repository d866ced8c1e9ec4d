//! A tiny seeded transformer of each family, for `quantmill check` to hold to the oracle.

use quantmill_graph::conformance::{Case, Rounding};
use quantmill_graph::{self as graph, Bindings, Device, Precision};
use quantmill_quant::{Format, Packed, Shape};

use super::family::{FAMILIES, Family, Sizes, Traced};
use super::{Denoiser, Pass};
use crate::{ParameterKind, Result};

const SIZES: Sizes = Sizes {
    width: 256,
    mlp: 128,
    head_dim: 128,
    depths: [1, 1],
    text_width: 96,
    channels: 64,
    time_widths: [64, 64],
};
const TEXT_ROWS: usize = 21;
/// An image whose rows pass a tile of 128 and are no multiple of 32, and a reference.
const GRIDS: [[usize; 2]; 2] = [[9, 15], [2, 3]];

/// Factors on the weights that give activations as large as Z-Image's own, far beyond f16: a million
/// in queries, keys and values, and seven million in the MLP's product.
const PLANTED: [(&str, f32); 4] = [
    ("attn_q.weight", 1e6),
    ("attn_k.weight", 1e6),
    ("attn_v.weight", 1e6),
    ("ffn_up.weight", 7e6),
];

/// The cases `model/FAMILY/PRECISION` and `model/FAMILY/beyond-f16/PRECISION`.
pub fn cases() -> Vec<Case> {
    let mut cases = vec![];
    for family in FAMILIES {
        for (kind, planted) in [("", &[][..]), ("beyond-f16/", &PLANTED)] {
            for (precision, suffix) in [(Precision::Fast, "fast"), (Precision::Exact, "exact")] {
                let name = format!("model/{}/{kind}{suffix}", family.facts().name.to_lowercase());
                let run = move |device: &dyn Device, _| {
                    velocity(family, planted, precision, device)
                        .map_err(|error| graph::Error::Input(error.to_string()))
                };
                cases.push(Case::of_rows(name, precision, Rounding::Half, SIZES.channels, run));
            }
        }
    }
    cases
}

fn velocity(
    family: &'static dyn Family,
    planted: &[(&str, f32)],
    precision: Precision,
    device: &dyn Device,
) -> Result<Vec<f32>> {
    let (traced, mut bindings) = (Traced::new(family, SIZES)?, Bindings::default());
    for (declared, seed) in traced.declarations.iter().zip(0..) {
        let name = declared.name.clone();
        let factor = planted.iter().find(|it| name.ends_with(it.0)).map_or(1.0, |it| it.1);
        let mut values = Packed::random(Format::F32, declared.shape, seed)?.decode();
        let mean = if name.ends_with("norm.weight") { 1.0 } else { 0.0 };
        values.iter_mut().for_each(|value| *value = mean + factor * *value);
        if declared.kind == ParameterKind::Vector {
            bindings.tensors.insert(name, device.upload(&values)?);
        } else {
            let floats =
                Packed::new(&name, Format::F32, declared.shape, bytemuck::cast_slice(&values))?;
            bindings.weights.insert(name.clone(), device.load(&floats.quantise(Format::BF16)?)?);
        }
    }
    let grids = &GRIDS[..if family.facts().takes_references { 2 } else { 1 }];
    let patches = grids.iter().map(|[height, width]| height * width).sum();
    let mut denoiser = Denoiser::new(traced, bindings, device, precision)?;
    let text = denoiser.condition(&unit_rows(TEXT_ROWS, SIZES.text_width)?)?;
    let latents = unit_rows(patches, SIZES.channels)?;
    denoiser.velocity(Pass { text: &text, grids, sigma: 0.75 }, &latents)
}

/// Seeded values with a magnitude of about 1.
fn unit_rows(rows: usize, width: usize) -> Result<Vec<f32>> {
    Ok(Packed::random(Format::F32, Shape::matrix(rows * width, 1), 7)?.decode())
}
