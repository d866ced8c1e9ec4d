//! Gemma 4's tower: layers like its decoder's, with RoPE by column and row, then each cell's mean.

use quantmill_graph::{Activation, AttentionLayer, Norm, Value};
use quantmill_pictures::Filter;

use super::TowerKind;
use super::network::{COLUMN_AXIS, Network, PaddedHeads, ROW_AXIS};
use super::processor::{PictureTokens, Processor, Resizing};
use super::tensor::View;
use super::vit::{self, MAX_MERGE, MAX_SIDE, MAX_WIDTH, Vit};
use crate::Result;
use crate::keys::{FileKind, Key, Keys, within};
use crate::names::NameTable;

pub const TOWER: TowerKind = TowerKind {
    projector: "gemma4v",
    model_types: &["gemma4"],
    decoders: &["gemma4"],
    defaults: r#"{
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16,
        "num_attention_heads": 12, "head_dim": 64, "patch_size": 16,
        "position_embedding_size": 10240
    }"#,
    modules: &["model.vision_tower.", "model.embed_vision."],
    names: &[NAMES],
    build,
};

const NAMES: NameTable = &[
    ("patch_embedder.input_proj", "v.patch_embd"),
    ("patch_embedder.position_embedding_table", POSITIONS),
    ("encoder.layers.#.input_layernorm", "v.blk.#.ln1"),
    ("encoder.layers.#.self_attn.q_proj", "v.blk.#.attn_q"),
    ("encoder.layers.#.self_attn.k_proj", "v.blk.#.attn_k"),
    ("encoder.layers.#.self_attn.v_proj", "v.blk.#.attn_v"),
    ("encoder.layers.#.self_attn.q_norm", "v.blk.#.attn_q_norm"),
    ("encoder.layers.#.self_attn.k_norm", "v.blk.#.attn_k_norm"),
    ("encoder.layers.#.self_attn.o_proj", "v.blk.#.attn_out"),
    ("encoder.layers.#.post_attention_layernorm", "v.blk.#.attn_post_norm"),
    ("encoder.layers.#.pre_feedforward_layernorm", "v.blk.#.ln2"),
    ("encoder.layers.#.mlp.gate_proj", "v.blk.#.ffn_gate"),
    ("encoder.layers.#.mlp.up_proj", "v.blk.#.ffn_up"),
    ("encoder.layers.#.mlp.down_proj", "v.blk.#.ffn_down"),
    ("encoder.layers.#.post_feedforward_layernorm", "v.blk.#.ffn_post_norm"),
    ("std_bias", "v.std_bias"),
    ("std_scale", "v.std_scale"),
    ("embedding_projection", "mm.input_projection"),
];

const TOKENS: PictureTokens = PictureTokens {
    marker: "<|image|>",
    placeholder: "<|image|>",
    opening: "<|image>",
    closing: "<image|>",
};

pub const POSITIONS: &str = "v.position_embd.weight";
const MERGE: Key = Key::new("pooling_kernel_size", "projector.scale_factor", "");
const ROPE_BASE: f32 = 100.0;

fn build(keys: &mut Keys, net: &mut Network) -> Result<Processor> {
    let (vit, patch, merge) = (Vit::read(keys)?, vit::patch_size(keys)?, merge(keys)?);
    let has = |name| net.entries.contains_key(name);
    let is_standardised = keys.config_or("standardize", has("v.std_bias"))?;
    let is_clipped = keys.config_or("use_clipped_linears", has("v.blk.0.attn_q.input_min"))?;
    let rope = (keys.config_or("rope_parameters.rope_theta", ROPE_BASE)?, [COLUMN_AXIS, ROW_AXIS]);

    let samples = net.ops.input(3 * patch * patch)?;
    let embedded = net.linear(samples, "v.patch_embd", vit.hidden, false)?;
    let count = position_count(keys, net, "position_embedding_size")?;
    let mut x = add_positions(net, embedded, count, |table, row| table * count + row)?;
    let attention = AttentionLayer { scale: 1.0, ..net.attention(vit.heads, Some(rope)) };
    for index in 0..vit.layers {
        x = Layer { vit, index, is_clipped }.apply(net, x, attention.clone())?;
    }

    let pooled = net.ops.pool(x)?;
    let root = net.constant(vec![(vit.hidden as f32).sqrt(); vit.hidden]);
    let cells = if is_standardised {
        let bias = net.vector("v.std_bias", vit.hidden, None);
        net.last_declared().scale = -1.0;
        let centred = net.ops.affine(pooled, &root, Some(&bias))?;
        let scale = net.vector("v.std_scale", vit.hidden, None);
        net.ops.affine(centred, &scale, None)?
    } else {
        net.ops.affine(pooled, &root, None)?
    };
    project(net, cells, vit.epsilon)?;
    // The model itself takes the samples to the range from -1 to 1.
    Ok(Processor { mean: [0.5; 3], deviation: [0.5; 3], ..processor(keys, [patch, merge])? })
}

struct Layer {
    vit: Vit,
    index: usize,
    /// Whether each projection clamps its input and its output.
    is_clipped: bool,
}

impl Layer {
    fn apply(&self, net: &mut Network, x: Value, attention: AttentionLayer) -> Result<Value> {
        let Vit { hidden, mlp_width, epsilon, .. } = self.vit;
        let norm = |net: &mut Network, module| net.rms_norm(x, &self.name(module), epsilon);
        let [before, after, before_mlp, after_mlp] =
            ["ln1", "attn_post_norm", "ln2", "ffn_post_norm"].map(|module| norm(net, module));
        let normed = net.ops.norm(x, &before)?;
        let branch = self.attend(net, normed, attention)?;
        let x = net.ops.post_norm(x, branch, &after, None)?;

        let normed = net.ops.norm(x, &before_mlp)?;
        let gate = self.linear(net, normed, self.view("ffn_gate", [mlp_width, hidden]))?;
        let up = self.linear(net, normed, self.view("ffn_up", [mlp_width, hidden]))?;
        let gated = net.ops.gate(gate, up, Activation::Gelu)?;
        let branch = self.linear(net, gated, self.view("ffn_down", [hidden, mlp_width]))?;
        Ok(net.ops.post_norm(x, branch, &after_mlp, None)?)
    }

    fn attend(&self, net: &mut Network, x: Value, mut layer: AttentionLayer) -> Result<Value> {
        let Vit { hidden, heads: heads @ PaddedHeads { count, dim }, epsilon, .. } = self.vit;
        // Each half of a stored head has its own pairs, but the op pairs a head's two halves. So the
        // second and the third quarter change places.
        let paired = |at: usize| [0, 2, 1, 3][at / (dim / 4)] * (dim / 4) + at % (dim / 4);
        let mut project = |module, picks| {
            let view = self.view(module, [count * dim, hidden]);
            self.linear(net, x, View { rows: Some(picks), ..view })
        };
        let operands = [
            project("attn_q", heads.picks(0, paired))?,
            project("attn_k", heads.picks(0, paired))?,
            project("attn_v", heads.picks(0, |at| at))?,
        ];
        // Padding lowers a head's mean square by this factor, which each norm must make up for.
        let share = dim as f32 / heads.padded_dim() as f32;
        [layer.query_norm, layer.key_norm] = ["attn_q_norm", "attn_k_norm"].map(|module| {
            let name = format!("{}.weight", self.name(module));
            let weight = net.vector(&name, dim, Some(heads.picks_of_one(paired)));
            net.last_declared().scale = share.sqrt();
            Some(Norm { weight, epsilon: epsilon * share })
        });
        layer.value_norm = Some(epsilon * share);
        let mut attended = net.ops.attention(operands, &layer)?;
        if share < 1.0 {
            let factor = net.constant(vec![share.sqrt(); net.width(attended)]);
            attended = net.ops.affine(attended, &factor, None)?;
        }
        let output = self.view("attn_out", [hidden, count * dim]);
        self.linear(net, attended, View { columns: Some(heads.picks(0, |at| at)), ..output })
    }

    fn linear(&self, net: &mut Network, x: Value, view: View) -> Result<Value> {
        let module = view.name.clone();
        let clamp = |net: &mut Network, x, side| -> Result<Value> {
            if !self.is_clipped {
                return Ok(x);
            }
            let [lower, upper] =
                ["min", "max"].map(|end| net.vector(&format!("{module}.{side}_{end}"), 1, None));
            Ok(net.ops.clamp(x, [&lower, &upper])?)
        };
        let input = clamp(net, x, "input")?;
        let output = net.linear_of(input, view, false)?;
        clamp(net, output, "output")
    }

    fn view(&self, module: &str, size: [usize; 2]) -> View {
        View::whole(self.name(module), size)
    }

    fn name(&self, module: &str) -> String {
        format!("v.blk.{}.{module}", self.index)
    }
}

/// The side of a cell, in patches.
pub fn merge(keys: &mut Keys) -> Result<usize> {
    within("pooling size", keys.or(MERGE, 3)?, MAX_MERGE)
}

/// The rows of each of the two tables of positions. `key` is config.json's name for that.
pub fn position_count(keys: &mut Keys, net: &Network, key: &str) -> Result<usize> {
    let stored = net.entries.get(POSITIONS).and_then(|entry| entry.dims.get(1).copied());
    within("count of positions", keys.config_or(key, stored.unwrap_or(1))?, MAX_WIDTH)
}

/// `x + table[0][column] + table[1][row]`. `place` gives the stored row for a table and its row.
pub fn add_positions(
    net: &mut Network,
    mut x: Value,
    count: usize,
    place: impl Fn(usize, usize) -> usize,
) -> Result<Value> {
    for (table, axis) in [COLUMN_AXIS, ROW_AXIS].into_iter().enumerate() {
        // Only the table's first rows are loaded: no picture has over `MAX_SIDE` patches a side.
        let rows = Some((0..count.min(MAX_SIDE)).map(|row| Some(place(table, row))).collect());
        let both = View::whole(POSITIONS, [2 * count, net.width(x)]);
        x = net.add_positions(x, View { rows, ..both }, axis)?;
    }
    Ok(x)
}

/// Ends the tower: a norm without a weight, and the projection to the decoder's width.
pub fn project(net: &mut Network, cells: Value, epsilon: f32) -> Result<()> {
    let weight = net.constant(vec![1.0; net.width(cells)]);
    let normed = net.ops.norm(cells, &Norm { weight, epsilon })?;
    let rows = net.linear(normed, "mm.input_projection", net.output_width, false)?;
    Ok(net.ops.output(rows).map(drop)?)
}

pub fn processor(keys: &mut Keys, sides: [usize; 2]) -> Result<Processor> {
    let cells = within("max_soft_tokens", keys.config_or("max_soft_tokens", 280)?, MAX_SIDE)?;
    let plain = vit::processor(keys, TOKENS, Resizing::Budget(cells), Filter::Bicubic, sides)?;
    // llama.cpp's converter reorders the weights that read a patch.
    Ok(Processor { channels_first: keys.kind() == FileKind::Gguf, ..plain })
}
