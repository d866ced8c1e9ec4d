//! The tower of SmolVLM and Idefics3: SigLIP on each tile, then one projection of each cell's patches.

use quantmill_pictures::Filter;

use super::TowerKind;
use super::network::Network;
use super::processor::{PictureTokens, Processor, Resizing};
use super::vit::{self, MAX_MERGE, MAX_SIDE, SIGLIP_NAMES, Vit};
use crate::Result;
use crate::keys::{Key, Keys, within};

pub const TOWER: TowerKind = TowerKind {
    projector: "idefics3",
    model_types: &["idefics3", "smolvlm"],
    decoders: &["llama"],
    defaults: r#"{
        "hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 16, "image_size": 224, "patch_size": 32, "scale_factor": 2
    }"#,
    modules: &["model.vision_model.", "model.connector."],
    names: &[SIGLIP_NAMES, &[("modality_projection.proj", "mm.model.fc")]],
    build,
};

const TOKENS: PictureTokens = PictureTokens {
    marker: "<image>",
    placeholder: "<image>",
    opening: "<fake_token_around_image><global-img>",
    closing: "<fake_token_around_image>",
};

const MERGE: Key = Key::new("scale_factor", "projector.scale_factor", "");
const LONGEST: Key = Key::new("size.longest_edge", "preproc_image_size", "");

fn build(keys: &mut Keys, net: &mut Network) -> Result<Processor> {
    let (patch, merge) = (vit::patch_size(keys)?, keys.count(MERGE, "scale factor", MAX_MERGE)?);
    let side = vit::tile_side(keys, patch * merge)?;
    keys.insist("max_image_size.longest_edge", side)?;

    let x = Vit::read(keys)?.siglip(net, patch, side / patch)?;
    let cells = net.ops.merge_rows(x, merge * merge)?;
    let rows = net.linear(cells, "mm.model.fc", net.output_width, false)?;
    net.ops.output(rows)?;

    let longest = within("longest edge", keys.or(LONGEST, 4 * side)?, MAX_SIDE)?;
    let splits = keys.config_or("do_image_splitting", true)?;
    let resizing = Resizing::Tiles { side, longest, splits };
    vit::processor(keys, TOKENS, resizing, Filter::Lanczos, [patch, merge])
}
