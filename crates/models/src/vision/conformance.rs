//! A tiny seeded tower of each kind, for `quantmill check` to hold to the oracle.

use std::sync::Arc;

use quantmill_graph::conformance::{Case, Rounding};
use quantmill_graph::{self as graph, Bindings, Device, Limits, Precision};
use quantmill_pictures::image::{Rgb, RgbImage};
use quantmill_quant::{Format, Packed};
use serde_json::json;

use super::source::Entries;
use super::tensor::TowerTensor;
use super::{LoadedTower, TOWERS, Tower, TowerKind};
use crate::keys::Keys;

const WIDTH: usize = 64;
const PATCH: usize = 2;
/// The patches down and across each tile of a step. Their counts lie on both sides of a page.
const GRIDS: [[usize; 2]; 3] = [[6, 12], [2, 2], [8, 4]];

/// The cases `tower/KIND/fast` and `tower/KIND/exact`.
pub fn cases() -> impl Iterator<Item = Case> {
    TOWERS.iter().flat_map(|kind| {
        [(Precision::Fast, "fast"), (Precision::Exact, "exact")].map(|(precision, suffix)| {
            let name = format!("tower/{}/{suffix}", kind.projector);
            let run = move |device: &dyn Device, _| rows(kind, precision, device);
            Case::of_rows(name, precision, Rounding::Half, WIDTH, run)
        })
    })
}

fn rows(kind: &TowerKind, precision: Precision, device: &dyn Device) -> graph::Result<Vec<f32>> {
    // One configuration serves all kinds, since each reads only its own keys. Heads are 72 wide, as
    // in the published towers.
    let config = json!({
        "hidden_size": 144, "intermediate_size": 80, "num_hidden_layers": 2, "depth": 2,
        "num_attention_heads": 2, "num_heads": 2, "head_dim": 72, "patch_size": PATCH,
        "image_size": 12 * PATCH, "mm_tokens_per_image": 36, "pooling_kernel_size": 2,
        "num_position_embeddings": 25, "deepstack_visual_indexes": [0],
        "position_embedding_size": 12, "use_clipped_linears": true, "standardize": true,
        "mm_embed_dim": 96, "mm_posemb_size": 6,
    });
    let mut keys = Keys::of_checkpoint(&config, kind.defaults);
    let tower = Tower::trace(kind, &mut keys, Entries::new(), WIDTH)
        .map_err(|error| graph::Error::Input(error.to_string()))?;
    let mut bindings = Bindings::default();
    for (tensor, seed) in tower.tensors.iter().zip(1..) {
        let (name, packed) =
            (tensor.name.clone(), Packed::random(Format::F16, tensor.shape(), seed)?);
        if tensor.is_vector {
            let values = packed.decode().into_iter().map(|random| element(tensor, random));
            bindings.tensors.insert(name, device.upload(&Vec::from_iter(values))?);
        } else {
            bindings.weights.insert(name, device.load(&packed.renamed(&tensor.name))?);
        }
    }
    let table = tower.position_table.as_ref().map(|it| Packed::random(Format::F16, it.shape(), 0));
    let table = table.transpose()?.map_or(vec![], |table| table.decode());
    let (outputs, loaded) =
        (tower.outputs(), LoadedTower::new(Arc::new(tower), device, bindings, table)?);

    let tiles = GRIDS.map(|grid| {
        let [height, width] = grid.map(|patches| (patches * PATCH) as u32);
        let level = |x, y, step: u32| ((x * x + 7 * y * (y + x) + width) * step % 251) as u8;
        RgbImage::from_fn(width, height, |x, y| Rgb([3, 17, 29].map(|step| level(x, y, step))))
    });
    let limits = Limits { tokens: 108, sequences: 3, outputs: 27, images: 0, context: 72 };
    let mut executable = loaded.compile(device, limits, precision)?;
    loaded.run(executable.as_mut(), &tiles.each_ref())?;
    Ok((0..outputs).flat_map(|index| executable.floats(index)).copied().collect())
}

/// An element of a vector, made from a small random number.
fn element(tensor: &TowerTensor, random: f32) -> f32 {
    match &tensor.views[0].name {
        name if name.ends_with("bias") => random,
        name if name.ends_with("_min") => -2.0,
        name if name.ends_with("_max") => 2.5,
        // Gemma 4 leaves the scale of its scores to this weight.
        name if name.contains("attn_k_norm") => (1.0 + random) / 8.0,
        _ => 1.0 + random,
    }
}
