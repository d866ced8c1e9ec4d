//! Z-Image: text and image each pass through refiner blocks of their own, and then through one stack
//! together. Every branch lies between two RMS norms, whose weights the timestep modulates.

use quantmill_graph::{Activation, LayerNorm, Norm, Rows, Tensor, TensorSpec, Value};
use quantmill_quant::Shape;
use serde_json::json;

use super::family::{Facts, Family, Layout, Programs, SamplingDefaults, Sizes};
use super::layers::{FullAttention, TEXT_STREAM, finish, keep, keep_scale, mlp, stream};
use super::layers::{LATENTS, finish_with_prediction, time_embedding};
use super::names::ModuleTable;
use crate::json::Object;
use crate::layers::{Layer, RmsNorm};
use crate::trace::{Shapes, Trace};
use crate::{ParameterKind, Result};

const NORM: RmsNorm = RmsNorm { epsilon: 1e-5, zero_centred: false, scale: 1.0 };
const FINAL_EPSILON: f32 = 1e-6;
const ROPE_BASE: f64 = 256.0;
/// Each stream is filled to a multiple of this many rows with a learned row, which is attended to.
const ROW_MULTIPLE: usize = 32;
/// The tensor that holds the refined image.
const IMAGE_STREAM: &str = "image_stream";

const FACTS: Facts = Facts {
    name: "Z-Image",
    repository: "Tongyi-MAI/Z-Image-Turbo",
    markers: ["cap_embedder.1"; 2],
    modules: MODULES,
    prompt_suffix: "",
    pads_prompt: false,
    taps: &[35],
    patch: 2,
    takes_references: false,
    negates_velocity: true,
};

#[rustfmt::skip]
const MODULES: ModuleTable = &[
    ("t_embedder.mlp.0",                       "time_in"),
    ("t_embedder.mlp.2",                       "time_out"),
    ("cap_embedder.0",                         "text_norm"),
    ("cap_embedder.1",                         "text_in"),
    ("cap_pad_token",                          "text_filler"),
    ("x_pad_token",                            "image_filler"),
    ("*.#.adaLN_modulation.0",                 "*.#.attn_scale+attn_gate+mlp_scale+mlp_gate"),
    ("*.#.attention_norm1",                    "*.#.attn_norm"),
    ("*.#.attention_norm2",                    "*.#.attn_post_norm"),
    ("*.#.ffn_norm1",                          "*.#.mlp_norm"),
    ("*.#.ffn_norm2",                          "*.#.mlp_post_norm"),
    ("*.#.feed_forward.w1",                    "*.#.ffn_gate"),
    ("*.#.feed_forward.w3",                    "*.#.ffn_up"),
    ("*.#.feed_forward.w2",                    "*.#.ffn_down"),
    // The original names.
    ("x_embedder",                             "image_in"),
    ("*.#.attention.qkv",                      "*.#.attn_q+attn_k+attn_v"),
    ("*.#.attention.q_norm",                   "*.#.attn_q_norm"),
    ("*.#.attention.k_norm",                   "*.#.attn_k_norm"),
    ("*.#.attention.out",                      "*.#.attn_output"),
    ("final_layer.adaLN_modulation.1",         "final_scale"),
    ("final_layer.linear",                     "image_out"),
    ("norm_final",                             ""),
    // Those of diffusers.
    ("all_x_embedder.2-1",                     "image_in"),
    ("*.#.attention.to_q",                     "*.#.attn_q"),
    ("*.#.attention.to_k",                     "*.#.attn_k"),
    ("*.#.attention.to_v",                     "*.#.attn_v"),
    ("*.#.attention.norm_q",                   "*.#.attn_q_norm"),
    ("*.#.attention.norm_k",                   "*.#.attn_k_norm"),
    ("*.#.attention.to_out.0",                 "*.#.attn_output"),
    ("all_final_layer.2-1.adaLN_modulation.1", "final_scale"),
    ("all_final_layer.2-1.linear",             "image_out"),
];

#[derive(Debug)]
pub struct ZImage;

impl Family for ZImage {
    fn facts(&self) -> &'static Facts {
        &FACTS
    }

    fn sizes(&self, shapes: &Shapes, config: Object) -> Result<Sizes> {
        let sizes = Sizes::read(shapes, ["noise_refiner", "layers"], "layers.0.ffn_down")?;
        config.insist("axes_dims", json!(axes(&sizes)))?;
        config.insist("rope_theta", json!(ROPE_BASE))?;
        config.insist("norm_eps", json!(1e-5))?;
        config.insist("t_scale", json!(1000))?;
        Ok(sizes)
    }

    fn trace(&self, sizes: &Sizes, model: &mut Trace) -> Result<Programs> {
        let [refiners, layers] = sizes.depths;
        let attention = FullAttention::new(model, sizes, &axes(sizes), ROPE_BASE, NORM);
        let blocks = Blocks { sizes, attention };

        let time = time_embedding(model, sizes, true)?;
        let of_refiners = blocks.norms(model, "noise_refiner", refiners, Some(time))?;
        let of_layers = blocks.norms(model, "layers", layers, Some(time))?;
        let activated = model.ops().activation(time, Activation::Silu)?;
        let scale = model.linear(activated, "final_scale", sizes.width, true)?;
        let weight = Some(keep_scale(model, scale, None)?);
        let time = finish(model, None)?;

        let encoded = model.ops().input_in(Rows::Patches, sizes.text_width)?;
        let normed = NORM.apply(model, encoded, "text_norm")?;
        let x = embed_and_fill(model, normed, "text", sizes)?;
        let norms = blocks.norms(model, "context_refiner", refiners, None)?;
        let x = blocks.apply(model, "context_refiner", x, &norms)?;
        let text = finish(model, Some(x))?;

        let latents = stream(model, LATENTS, Rows::Patches, sizes.channels)?;
        let x = embed_and_fill(model, latents, "image", sizes)?;
        let x = blocks.apply(model, "noise_refiner", x, &of_refiners)?;
        model.ops().store(x, &Tensor::named(IMAGE_STREAM, TensorSpec::floats(sizes.width)))?;
        let refiner = Some(finish(model, None)?);

        let text_rows = stream(model, TEXT_STREAM, Rows::Text, sizes.width)?;
        let image_rows = stream(model, IMAGE_STREAM, Rows::Patches, sizes.width)?;
        let x = model.ops().join(text_rows, image_rows)?;
        let x = blocks.apply(model, "layers", x, &of_layers)?;
        let image = model.ops().gather(x, Rows::Patches)?;
        let norm = LayerNorm { weight, bias: None, epsilon: FINAL_EPSILON };
        let normed = model.ops().layer_norm(image, &norm)?;
        let prediction = model.linear(normed, "image_out", sizes.channels, true)?;
        Ok(Programs { time, text, refiner, joint: finish_with_prediction(model, prediction)? })
    }

    fn layout(&self, text_rows: usize, grids: &[[usize; 2]]) -> Layout {
        let filled = text_rows.next_multiple_of(ROW_MULTIPLE) as u32;
        let [height, width] = grids.first().map_or([0; 2], |grid| grid.map(|side| side as u32));
        let row = |y| (0..width).map(move |x| [filled + 1, y, x, 0]);
        let mut image = Vec::from_iter((0..height).flat_map(row));
        image.resize(image.len().next_multiple_of(ROW_MULTIPLE), [0; 4]);
        Layout { text: (1..=filled).map(|row| [row, 0, 0, 0]).collect(), image }
    }

    fn timestep(&self, sigma: f32) -> f32 {
        1000.0 - 1000.0 * sigma
    }

    /// The base model is called just Z-Image. Fine-tunes have any name, and are mostly of Turbo.
    fn is_named_as_distilled(&self, name: &str) -> bool {
        let base_names = ["base", "z_image", "z-image", "zimage"];
        name.contains("turbo") || !base_names.iter().any(|it| name.contains(it))
    }

    fn sampling(&self, is_distilled: bool) -> SamplingDefaults {
        let (steps, guidance, shift) = if is_distilled { (8, 1.0, 3.0) } else { (50, 6.0, 6.0) };
        SamplingDefaults { steps, guidance, shift: Some(shift) }
    }
}

fn axes(sizes: &Sizes) -> [usize; 3] {
    [2, 3, 3].map(|eighths| sizes.head_dim * eighths / 8)
}

/// Projects the patches `x` to the stream `name`. Every other token gets that stream's filler row.
fn embed_and_fill(model: &mut Trace, x: Value, name: &str, sizes: &Sizes) -> Result<Value> {
    let embedded = model.linear(x, &format!("{name}_in"), sizes.width, true)?;
    let shape = Shape::matrix(1, sizes.width);
    let filler = model.weight(&format!("{name}_filler"), ParameterKind::Embedding, shape);
    let filler = model.ops().embed(&filler, 1.0)?;
    Ok(model.ops().join(filler, embedded)?)
}

/// The norms before and after attention, and those before and after the MLP.
type BlockNorms = [[Norm; 2]; 2];

struct Blocks<'a> {
    sizes: &'a Sizes,
    attention: FullAttention,
}

impl Blocks<'_> {
    /// Those of each block of a list, modulated if there is a time embedding.
    fn norms(
        &self,
        model: &mut Trace,
        list: &str,
        count: usize,
        time: Option<Value>,
    ) -> Result<Vec<BlockNorms>> {
        let of_block = |index| {
            let block = &mut model.scope(&format!("{list}.{index}"));
            Ok([self.branch_norms(block, "attn", time)?, self.branch_norms(block, "mlp", time)?])
        };
        (0..count).map(of_block).collect()
    }

    /// The first weight is multiplied by `1 + scale`, and the second by `tanh(gate)`.
    fn branch_norms(
        &self,
        block: &mut Trace,
        name: &str,
        time: Option<Value>,
    ) -> Result<[Norm; 2]> {
        let width = self.sizes.width;
        let [mut pre, mut post] =
            ["norm", "post_norm"].map(|norm| NORM.declare(block, &format!("{name}_{norm}"), width));
        if let Some(time) = time {
            let scale = block.linear(time, &format!("{name}_scale"), width, true)?;
            let gate = block.linear(time, &format!("{name}_gate"), width, true)?;
            pre.weight = keep_scale(block, scale, Some(pre.weight))?;
            let tanh = block.ops().softcap(gate, 1.0)?;
            let gated = block.ops().affine(tanh, &post.weight, None)?;
            post.weight = keep(block, gated)?;
        }
        Ok([pre, post])
    }

    /// `x += post(attention(pre(x)))`, then `x += post(mlp(pre(x)))`, for each block of a list.
    fn apply(
        &self,
        model: &mut Trace,
        list: &str,
        mut x: Value,
        norms: &[BlockNorms],
    ) -> Result<Value> {
        for (index, [of_attention, of_mlp]) in norms.iter().enumerate() {
            let block = &mut model.scope(&format!("{list}.{index}"));
            let normed = block.ops().norm(x, &of_attention[0])?;
            let attended = self.attention.apply(block, normed)?;
            let branch = block.linear(attended, "attn_output", self.sizes.width, false)?;
            x = block.ops().post_norm(x, branch, &of_attention[1], None)?;
            let normed = block.ops().norm(x, &of_mlp[0])?;
            let branch = mlp(self.sizes).apply(block, normed)?;
            x = block.ops().post_norm(x, branch, &of_mlp[1], None)?;
        }
        Ok(x)
    }
}
