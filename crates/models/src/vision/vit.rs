//! The vision transformer that towers share, and SigLIP, which is its plainest form.

use quantmill_graph::{Activation, AttentionLayer, Heads, Value};
use quantmill_pictures::Filter;

use super::network::{INDEX_AXIS, Network, PaddedHeads};
use super::processor::{PictureTokens, Processor, Resizing};
use super::tensor::View;
use crate::keys::{self, Key, Keys, within};
use crate::names::NameTable;
use crate::{Error, Result};

/// Far above any published size, and small enough for lists of rows to be made from them.
pub const MAX_WIDTH: usize = 1 << 16;
pub const MAX_SIDE: usize = 1 << 12;
pub const MAX_MERGE: usize = 16;
const MAX_LAYERS: usize = 256;
const MAX_PATCH: usize = 64;

pub const EPSILON: Key = Key::new("layer_norm_eps", "attention.layer_norm_epsilon", "");
pub const IMAGE_SIZE: Key = Key::new("image_size", "image_size", "");
const PATCH: Key = Key::new("patch_size", "patch_size", "");

pub const SIGLIP_NAMES: NameTable = &[
    ("embeddings.patch_embedding", "v.patch_embd"),
    ("embeddings.position_embedding", "v.position_embd"),
    ("encoder.layers.#.layer_norm1", "v.blk.#.ln1"),
    ("encoder.layers.#.self_attn.q_proj", "v.blk.#.attn_q"),
    ("encoder.layers.#.self_attn.k_proj", "v.blk.#.attn_k"),
    ("encoder.layers.#.self_attn.v_proj", "v.blk.#.attn_v"),
    ("encoder.layers.#.self_attn.out_proj", "v.blk.#.attn_out"),
    ("encoder.layers.#.layer_norm2", "v.blk.#.ln2"),
    ("encoder.layers.#.mlp.fc1", "v.blk.#.ffn_up"),
    ("encoder.layers.#.mlp.fc2", "v.blk.#.ffn_down"),
    ("post_layernorm", "v.post_ln"),
];

/// The sizes of a tower's layers.
#[derive(Clone, Copy)]
pub struct Vit {
    pub hidden: usize,
    pub mlp_width: usize,
    pub layers: usize,
    pub heads: PaddedHeads,
    pub epsilon: f32,
}

impl Vit {
    pub fn read(keys: &mut Keys) -> Result<Self> {
        keys.insist("hidden_act", "gelu_pytorch_tanh")?;
        keys.insist("hidden_activation", "gelu_pytorch_tanh")?;
        let hidden = keys.count(keys::HIDDEN, "tower's width", MAX_WIDTH)?;
        let count = keys.count(keys::HEADS, "tower's head count", hidden)?;
        keys.insist("num_key_value_heads", count)?;
        let dim =
            within("tower's head width", keys.or(keys::HEAD_DIM, hidden / count)?, MAX_WIDTH)?;
        let heads = PaddedHeads { count, dim };
        if !dim.is_multiple_of(8) || !Heads::supports_dim(heads.padded_dim()) {
            return Err(Error::unsupported("vision_config.head_dim", dim));
        }
        Ok(Self {
            hidden,
            mlp_width: keys.count(keys::MLP_WIDTH, "tower's MLP width", MAX_WIDTH)?,
            layers: keys.count(keys::LAYERS, "tower's layer count", MAX_LAYERS)?,
            heads,
            epsilon: epsilon(keys)?,
        })
    }

    /// `x += attention(norm(x))`, then `x += down(gelu(up(norm(x))))`, all with biases. If
    /// `is_joined`, one matrix makes the queries, the keys and the values.
    pub fn block(
        &self,
        net: &mut Network,
        x: Value,
        index: usize,
        attention: &AttentionLayer,
        is_joined: bool,
    ) -> Result<Value> {
        let Self { hidden, mlp_width, heads, epsilon, .. } = *self;
        let (name, width) = (|module| format!("v.blk.{index}.{module}"), heads.count * heads.dim);
        let normed = net.layer_norm(x, &name("ln1"), epsilon)?;
        let mut project = |module, place: usize| {
            let (view, first) = match is_joined {
                true => (View::whole(name("attn_qkv"), [3 * width, hidden]), place * width),
                false => (View::whole(name(module), [width, hidden]), 0),
            };
            net.linear_of(normed, View { rows: Some(heads.picks(first, |at| at)), ..view }, true)
        };
        let operands = [project("attn_q", 0)?, project("attn_k", 1)?, project("attn_v", 2)?];
        let attended = net.ops.attention(operands, attention)?;
        let output = View::whole(name("attn_out"), [hidden, width]);
        let output = View { columns: Some(heads.picks(0, |at| at)), ..output };
        let branch = net.linear_of(attended, output, true)?;
        let x = net.ops.add(x, branch, 1.0)?;

        // Older GGUF files have these two names the wrong way round.
        let (mut up, mut down) = (name("ffn_up"), name("ffn_down"));
        if net.entries.get(&format!("{up}.bias")).is_some_and(|it| it.dims != [mlp_width]) {
            (up, down) = (down, up);
        }
        let normed = net.layer_norm(x, &name("ln2"), epsilon)?;
        let inner = net.linear(normed, &up, mlp_width, true)?;
        let activated = net.ops.activation(inner, Activation::Gelu)?;
        let branch = net.linear(activated, &down, hidden, true)?;
        Ok(net.ops.add(x, branch, 1.0)?)
    }

    /// SigLIP's last hidden state, for square tiles with this many patches along a side.
    pub fn siglip(&self, net: &mut Network, patch: usize, across: usize) -> Result<Value> {
        let samples = net.ops.input(3 * patch * patch)?;
        let embedded = net.linear(samples, "v.patch_embd", self.hidden, true)?;
        let table = View::whole("v.position_embd.weight", [across * across, self.hidden]);
        let mut x = net.add_positions(embedded, table, INDEX_AXIS)?;
        let attention = net.attention(self.heads, None);
        for index in 0..self.layers {
            x = self.block(net, x, index, &attention, false)?;
        }
        net.layer_norm(x, "v.post_ln", self.epsilon)
    }
}

pub fn epsilon(keys: &mut Keys) -> Result<f32> {
    keys.rename("rms_norm_eps", "layer_norm_eps");
    let epsilon = Some(keys.or(EPSILON, 1e-6)?).filter(|it| (0.0..f32::INFINITY).contains(it));
    epsilon.ok_or_else(|| Error::Config("its tower's epsilon is out of range".into()))
}

pub fn patch_size(keys: &mut Keys) -> Result<usize> {
    keys.count(PATCH, "patch size", MAX_PATCH)
}

/// The side of a square tile, which must be whole cells of this side.
pub fn tile_side(keys: &mut Keys, cell: usize) -> Result<usize> {
    let side = keys.count(IMAGE_SIZE, "image size", MAX_SIDE)?;
    side.is_multiple_of(cell).then_some(side).ok_or_else(|| Error::unsupported("image_size", side))
}

/// A processor with the files' filter and normalisation. `filter` holds where they name none.
pub fn processor(
    keys: &mut Keys,
    tokens: PictureTokens,
    resizing: Resizing,
    filter: Filter,
    [patch, merge]: [usize; 2],
) -> Result<Processor> {
    ["do_resize", "do_rescale"].into_iter().try_for_each(|name| keys.insist(name, true))?;
    // These are Pillow's numbers.
    let filter = match keys.named::<u8>("resample")? {
        None => filter,
        Some(1) => Filter::Lanczos,
        Some(2) => Filter::Bilinear,
        Some(3) => Filter::Bicubic,
        Some(other) => return Err(Error::unsupported("resample", other)),
    };
    let (mean, deviation) = match keys.named("do_normalize")? {
        Some(false) => (Some([0.0; 3]), Some([1.0; 3])),
        _ => (keys.named("image_mean")?, keys.named("image_std")?),
    };
    let [mean, deviation] = [mean, deviation].map(|given| given.unwrap_or([0.5; 3]));
    Ok(Processor { resizing, filter, patch, merge, mean, deviation, channels_first: true, tokens })
}
