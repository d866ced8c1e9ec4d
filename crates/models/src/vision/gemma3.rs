//! Gemma 3's tower: SigLIP on one square, then the mean of each cell, a norm and a projection.

use quantmill_pictures::Filter;

use super::TowerKind;
use super::network::Network;
use super::processor::{PictureTokens, Processor, Resizing};
use super::tensor::View;
use super::vit::{self, IMAGE_SIZE, MAX_MERGE, SIGLIP_NAMES, Vit};
use crate::Result;
use crate::keys::{FileKind, Key, Keys, within};
use crate::names::NameTable;

pub const TOWER: TowerKind = TowerKind {
    projector: "gemma3",
    model_types: &["gemma3"],
    decoders: &["gemma3"],
    defaults: r#"{
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 12, "image_size": 224, "patch_size": 16, "mm_tokens_per_image": 256
    }"#,
    modules: &[
        "vision_tower.vision_model.",
        "vision_tower.",
        "multi_modal_projector.",
        "model.vision_tower.vision_model.",
        "model.vision_tower.",
        "model.multi_modal_projector.",
    ],
    names: &[SIGLIP_NAMES, NAMES],
    build,
};

const NAMES: NameTable = &[
    ("mm_soft_emb_norm", "mm.soft_emb_norm"),
    ("mm_input_projection_weight", "mm.input_projection.weight"),
];

const TOKENS: PictureTokens = PictureTokens {
    marker: "<start_of_image>",
    placeholder: "<image_soft_token>",
    opening: "\n\n<start_of_image>",
    closing: "<end_of_image>\n\n",
};

const MERGE: Key = Key::new("", "projector.scale_factor", "");

fn build(keys: &mut Keys, net: &mut Network) -> Result<Processor> {
    keys.insist("do_pan_and_scan", false)?;
    let (vit, patch) = (Vit::read(keys)?, vit::patch_size(keys)?);
    let across = keys.require::<usize>(IMAGE_SIZE)? / patch;
    let cells: Option<usize> = keys.config_or("mm_tokens_per_image", None)?;
    let implied = cells.map_or(4, |cells| across / cells.isqrt().max(1));
    let merge = within("pooling size", keys.or(MERGE, implied)?, MAX_MERGE)?;
    let side = vit::tile_side(keys, patch * merge)?;

    let x = vit.siglip(net, patch, across)?;
    let pooled = net.ops.pool(x)?;
    let norm = net.rms_norm(pooled, "mm.soft_emb_norm", vit.epsilon);
    // Checkpoints store this weight minus 1.
    net.last_declared().offset = f32::from(keys.kind() == FileKind::Checkpoint);
    let normed = net.ops.norm(pooled, &norm)?;
    let projection = View::whole("mm.input_projection", [net.output_width, vit.hidden]);
    let rows = net.linear_of(normed, View { is_transposed: true, ..projection }, false)?;
    net.ops.output(rows)?;

    vit::processor(keys, TOKENS, Resizing::Square(side), Filter::Bilinear, [patch, merge])
}
