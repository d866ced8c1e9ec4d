//! Gemma 4 12B, which has no layers for pictures: each cell is one patch, projected between norms.

use super::network::Network;
use super::processor::Processor;
use super::vit::{self, MAX_WIDTH};
use super::{TowerKind, gemma4};
use crate::Result;
use crate::keys::{FileKind, Key, Keys};
use crate::names::NameTable;

pub const TOWER: TowerKind = TowerKind {
    projector: "gemma4uv",
    model_types: &["gemma4_unified"],
    decoders: &["gemma4"],
    defaults: r#"{ "patch_size": 16, "mm_embed_dim": 3840, "mm_posemb_size": 1120 }"#,
    modules: &["model.vision_embedder.", "model.embed_vision."],
    names: &[NAMES],
    build,
};

const NAMES: NameTable = &[
    ("patch_ln1", "v.patch_norm.1"),
    ("patch_dense", "v.patch_embd"),
    ("patch_ln2", "v.patch_norm.2"),
    ("pos_embedding", gemma4::POSITIONS),
    ("pos_norm", "v.patch_norm.3"),
    ("embedding_projection", "mm.input_projection"),
    ("multimodal_embedder.embedding_projection", "mm.input_projection"),
];

const HIDDEN: Key = Key::new("mm_embed_dim", "embedding_length", "");
/// PyTorch's default, which no setting changes.
const LAYER_NORM_EPSILON: f32 = 1e-5;

fn build(keys: &mut Keys, net: &mut Network) -> Result<Processor> {
    let patch = vit::patch_size(keys)? * gemma4::merge(keys)?;
    let hidden = keys.count(HIDDEN, "tower's width", MAX_WIDTH)?;
    let count = gemma4::position_count(keys, net, "mm_posemb_size")?;
    // A checkpoint interleaves the two tables.
    let is_gguf = keys.kind() == FileKind::Gguf;
    let place = |table, row| if is_gguf { table * count + row } else { 2 * row + table };

    let mut x = net.ops.input(3 * patch * patch)?;
    x = net.layer_norm(x, "v.patch_norm.1", LAYER_NORM_EPSILON)?;
    x = net.linear(x, "v.patch_embd", hidden, true)?;
    x = net.layer_norm(x, "v.patch_norm.2", LAYER_NORM_EPSILON)?;
    x = gemma4::add_positions(net, x, count, place)?;
    x = net.layer_norm(x, "v.patch_norm.3", LAYER_NORM_EPSILON)?;
    let cells = net.ops.select_outputs(x)?;
    gemma4::project(net, cells, vit::epsilon(keys)?)?;
    Ok(Processor { mean: [0.0; 3], deviation: [1.0; 3], ..gemma4::processor(keys, [patch, 1])? })
}
