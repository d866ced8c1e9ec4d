//! How the checkpoints that mlx-lm writes differ from those of transformers.

use quantmill_files::Entry;

use crate::names::NameTable;

/// Its own modules, in every family. Experts are always stacks.
pub const NAMES: NameTable = &[
    ("model.layers.#.switch.gate_proj", "blk.#.ffn_gate_exps"),
    ("model.layers.#.switch.up_proj", "blk.#.ffn_up_exps"),
    ("model.layers.#.switch.down_proj", "blk.#.ffn_down_exps"),
    ("model.layers.#.switch.fc1", "blk.#.ffn_up_exps"),
    ("model.layers.#.switch.fc2", "blk.#.ffn_down_exps"),
    ("model.layers.#.self_attn.embed_q", "blk.#.attn_k_b"),
    ("model.layers.#.self_attn.unembed_out", "blk.#.attn_v_b"),
    ("model.layers.#.feed_forward.gate_proj", "blk.#.ffn_gate"),
    ("model.layers.#.feed_forward.up_proj", "blk.#.ffn_up"),
    ("model.layers.#.feed_forward.down_proj", "blk.#.ffn_down"),
];

/// What mlx-vlm calls its towers.
pub const UNUSED: &[&str] = &[
    "vision_tower.",
    "vision_embedder.",
    "multi_modal_projector.",
    "audio_tower.",
    "embed_vision.",
    "embed_audio.",
];

/// What the families call a layer's stacks of experts. [`NAMES`] has them all as `switch`.
const SWITCHES: [&str; 5] = [
    ".mlp.switch_mlp.",
    ".block_sparse_moe.switch_mlp.",
    ".feed_forward.switch_mlp.",
    ".mixer.switch_mlp.",
    ".experts.switch_glu.",
];

/// Gives entries the names in [`NAMES`], and convolutions the dimensions that transformers has.
/// Returns whether zero-centred norm weights have their 1 already. mlx-lm adds it only in the
/// families with a delta net, and tells by that layer's convolution whether it has.
pub fn normalise(entries: &mut [Entry]) -> bool {
    let mut gains_are_whole = false;
    for Entry { name, dims, .. } in entries {
        let is_convolution = name.ends_with(".conv1d.weight") || name.ends_with(".conv.weight");
        if is_convolution && matches!(dims[..], [_, (2..), 1]) {
            dims.swap(1, 2);
            gains_are_whole |= name.contains(".linear_attn.");
        }
        // gpt-oss's stacks are modules here, but bare parameters in transformers.
        let is_stack = name.split_once(".mlp.experts.").is_some_and(|(_, rest)| {
            matches!(rest.split_once('.'), Some(("gate_proj" | "up_proj" | "down_proj", _)))
        });
        let mut switches = SWITCHES.into_iter().chain(is_stack.then_some(".mlp.experts."));
        if let Some(switch) = switches.find(|switch| name.contains(switch)) {
            *name = name.replace(switch, ".switch.");
        }
    }
    gains_are_whole
}
