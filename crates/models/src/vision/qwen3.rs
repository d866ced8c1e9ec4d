//! The tower of Qwen3-VL and Qwen3.5: a picture at its own size, with RoPE by row and column, and an
//! MLP that merges each cell. With DeepStack, some inner layers have mergers and outputs too.

use quantmill_graph::{Activation, Projection, Value};
use quantmill_pictures::Filter;

use super::TowerKind;
use super::network::{COLUMN_AXIS, Network, ROW_AXIS};
use super::processor::{PictureTokens, Processor, Resizing};
use super::tensor::View;
use super::vit::{self, MAX_MERGE, MAX_WIDTH, Vit};
use crate::keys::{FileKind, Key, Keys, within};
use crate::names::NameTable;
use crate::{Error, Result};

pub const TOWER: TowerKind = TowerKind {
    projector: "qwen3vl_merger",
    model_types: &["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"],
    decoders: &["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"],
    defaults: r#"{
        "hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16,
        "patch_size": 16, "num_position_embeddings": 2304
    }"#,
    modules: &["model.visual.", "model.language_model.visual."],
    names: &[NAMES],
    build,
};

const NAMES: NameTable = &[
    ("patch_embed.proj", "v.patch_embd"),
    ("pos_embed", "v.position_embd"),
    ("blocks.#.norm1", "v.blk.#.ln1"),
    ("blocks.#.attn.qkv", "v.blk.#.attn_qkv"),
    ("blocks.#.attn.proj", "v.blk.#.attn_out"),
    ("blocks.#.norm2", "v.blk.#.ln2"),
    ("blocks.#.mlp.linear_fc1", "v.blk.#.ffn_up"),
    ("blocks.#.mlp.linear_fc2", "v.blk.#.ffn_down"),
    ("merger.norm", "v.post_ln"),
    ("merger.linear_fc1", "mm.0"),
    ("merger.linear_fc2", "mm.2"),
    ("deepstack_merger_list.#.norm", "v.deepstack.#.norm"),
    ("deepstack_merger_list.#.linear_fc1", "v.deepstack.#.fc1"),
    ("deepstack_merger_list.#.linear_fc2", "v.deepstack.#.fc2"),
];

const TOKENS: PictureTokens = PictureTokens {
    marker: "<|vision_start|><|image_pad|><|vision_end|>",
    placeholder: "<|image_pad|>",
    opening: "<|vision_start|>",
    closing: "<|vision_end|>",
};

const MERGE: Key = Key::new("spatial_merge_size", "spatial_merge_size", "");
/// Despite their names in a checkpoint, these are areas.
const LEAST_PIXELS: Key = Key::new("size.shortest_edge", "image_min_pixels", "");
const MOST_PIXELS: Key = Key::new("size.longest_edge", "image_max_pixels", "");
/// The published processors' bounds, in cells. Most GGUF files leave them out.
const CELLS: [usize; 2] = [64, 16_384];
const ROPE_BASE: f32 = 1e4;
/// No setting changes it in transformers.
const EPSILON: f32 = 1e-6;

fn build(keys: &mut Keys, net: &mut Network) -> Result<Processor> {
    keys.rename("depth", "num_hidden_layers");
    keys.rename("num_heads", "num_attention_heads");
    let (vit, patch) = (Vit { epsilon: EPSILON, ..Vit::read(keys)? }, vit::patch_size(keys)?);
    let merge = within("merge size", keys.or(MERGE, 2)?, MAX_MERGE)?;
    let is_gguf = keys.kind() == FileKind::Gguf;

    let mut x = embed(keys, net, vit.hidden, patch)?;
    let attention = net.attention(vit.heads, Some((ROPE_BASE, [ROW_AXIS, COLUMN_AXIS])));
    let mut deep = vec![];
    for index in 0..vit.layers {
        x = vit.block(net, x, index, &attention, true)?;
        if let Some(place) = deepstack_layers(keys)?.iter().position(|&layer| layer == index) {
            // GGUF numbers these mergers by their layers, and checkpoints in turn.
            let name = |it| format!("v.deepstack.{}.{it}", if is_gguf { index } else { place });
            let cells = net.ops.merge_rows(x, merge * merge)?;
            let normed = net.layer_norm(cells, &name("norm"), EPSILON)?;
            deep.push(merger(net, normed, [&name("fc1"), &name("fc2")])?);
        }
    }
    let normed = net.layer_norm(x, "v.post_ln", EPSILON)?;
    let cells = net.ops.merge_rows(normed, merge * merge)?;
    let rows = merger(net, cells, ["mm.0", "mm.2"])?;
    [rows].into_iter().chain(deep).try_for_each(|output| net.ops.output(output).map(drop))?;

    keys.rename("min_pixels", "size.shortest_edge");
    keys.rename("max_pixels", "size.longest_edge");
    let area = (patch * merge).pow(2);
    let mut cells = |key, default: usize| -> Result<usize> {
        Ok((keys.or(key, default * area)? / area).clamp(1, MAX_WIDTH))
    };
    let (least, most) = (cells(LEAST_PIXELS, CELLS[0])?, cells(MOST_PIXELS, CELLS[1])?);
    vit::processor(keys, TOKENS, Resizing::Area { least, most }, Filter::Bicubic, [patch, merge])
}

/// Patches are two frames deep, and a still picture is both frames, so their kernels are summed.
fn embed(keys: &mut Keys, net: &mut Network, hidden: usize, patch: usize) -> Result<Value> {
    const KERNEL: &str = "v.patch_embd.weight";
    const TABLE: &str = "v.position_embd.weight";
    let area = patch * patch;
    let frames = [0, 1].map(|frame| match keys.kind() {
        FileKind::Gguf => View::whole(format!("{KERNEL}{}", ["", ".1"][frame]), [hidden, 3 * area]),
        _ => {
            let picks = (0..3 * area).map(|at| Some((at / area * 2 + frame) * area + at % area));
            View { columns: Some(picks.collect()), ..View::whole(KERNEL, [hidden, 6 * area]) }
        }
    });
    let (weight, bias) = (net.matrix(frames), Some(net.vector("v.patch_embd.bias", hidden, None)));
    let (samples, positions) = (net.ops.input(3 * area)?, net.ops.input(hidden)?);
    let embedded = net.ops.linear(samples, &Projection { weight, bias, lora: None })?;

    let stored = net.entries.get(TABLE).and_then(|entry| entry.dims.first().copied());
    let count = keys.config_or("num_position_embeddings", stored.unwrap_or(1))?;
    if within("count of positions", count, MAX_WIDTH)?.isqrt().pow(2) != count {
        return Err(Error::unsupported("num_position_embeddings", count));
    }
    net.matrix([View::whole(TABLE, [count, hidden])]);
    net.position_table = net.tensors.pop();
    Ok(net.ops.add(positions, embedded, 1.0)?)
}

fn deepstack_layers(keys: &mut Keys) -> Result<Vec<usize>> {
    let flags: Vec<bool> = keys.named("is_deepstack_layers")?.unwrap_or_default();
    keys.config_or("deepstack_visual_indexes", (0..flags.len()).filter(|&it| flags[it]).collect())
}

fn merger(net: &mut Network, cells: Value, [first, second]: [&str; 2]) -> Result<Value> {
    let inner = net.linear(cells, first, net.width(cells), true)?;
    let activated = net.ops.activation(inner, Activation::ErfGelu)?;
    net.linear(activated, second, net.output_width, true)
}
