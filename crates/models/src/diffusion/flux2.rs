//! FLUX.2-klein: double-stream blocks, in which text and image have weights of their own, then
//! single-stream blocks, which run attention and the MLP side by side. All blocks of a kind share
//! one modulation.

use quantmill_graph::{Activation, LayerNorm, Rows, Tensor, Value};
use serde_json::json;

use super::family::{Facts, Family, Layout, Programs, SamplingDefaults, Sizes};
use super::layers::{FullAttention, TEXT_STREAM, finish, keep, keep_scale, mlp, stream};
use super::layers::{LATENTS, finish_with_prediction, time_embedding};
use super::names::ModuleTable;
use crate::Result;
use crate::json::Object;
use crate::layers::{Layer, RmsNorm};
use crate::trace::{Shapes, Trace};

const EPSILON: f32 = 1e-6;
const ROPE_BASE: f64 = 2000.0;
/// The distance between two references along the first axis of RoPE.
const REFERENCE_SPACING: u32 = 10;

const FACTS: Facts = Facts {
    name: "FLUX.2-klein",
    repository: "black-forest-labs/FLUX.2-klein-4B",
    markers: ["single_stream_modulation.lin", "single_stream_modulation.linear"],
    modules: MODULES,
    prompt_suffix: "<think>\n\n</think>\n\n",
    pads_prompt: true,
    taps: &[9, 18, 27],
    patch: 1,
    takes_references: true,
    negates_velocity: false,
};

#[rustfmt::skip]
const MODULES: ModuleTable = &[
    // The original names.
    ("img_in",                                     "image_in"),
    ("txt_in",                                     "text_in"),
    ("time_in.in_layer",                           "time_in"),
    ("time_in.out_layer",                          "time_out"),
    ("double_stream_modulation_img.lin",           "image.shift1+scale1+gate1+shift2+scale2+gate2"),
    ("double_stream_modulation_txt.lin",           "text.shift1+scale1+gate1+shift2+scale2+gate2"),
    ("single_stream_modulation.lin",               "single.shift+scale+gate"),
    ("double_blocks.#.img_attn.qkv",               "double.#.image.attn_q+attn_k+attn_v"),
    ("double_blocks.#.img_attn.norm.query_norm",   "double.#.image.attn_q_norm"),
    ("double_blocks.#.img_attn.norm.key_norm",     "double.#.image.attn_k_norm"),
    ("double_blocks.#.img_attn.proj",              "double.#.image.attn_output"),
    ("double_blocks.#.img_mlp.0",                  "double.#.image.ffn_gate+ffn_up"),
    ("double_blocks.#.img_mlp.2",                  "double.#.image.ffn_down"),
    ("double_blocks.#.txt_attn.qkv",               "double.#.text.attn_q+attn_k+attn_v"),
    ("double_blocks.#.txt_attn.norm.query_norm",   "double.#.text.attn_q_norm"),
    ("double_blocks.#.txt_attn.norm.key_norm",     "double.#.text.attn_k_norm"),
    ("double_blocks.#.txt_attn.proj",              "double.#.text.attn_output"),
    ("double_blocks.#.txt_mlp.0",                  "double.#.text.ffn_gate+ffn_up"),
    ("double_blocks.#.txt_mlp.2",                  "double.#.text.ffn_down"),
    ("single_blocks.#.linear1",                    "single.#.attn_q+attn_k+attn_v+ffn_gate+ffn_up"),
    ("single_blocks.#.linear2",                    "single.#.attn_output|ffn_down"),
    ("single_blocks.#.norm.query_norm",            "single.#.attn_q_norm"),
    ("single_blocks.#.norm.key_norm",              "single.#.attn_k_norm"),
    ("final_layer.adaLN_modulation.1",             "final.shift+scale"),
    ("final_layer.linear",                         "image_out"),
    // Those of diffusers.
    ("x_embedder",                                 "image_in"),
    ("context_embedder",                           "text_in"),
    ("time_guidance_embed.timestep_embedder.linear_1", "time_in"),
    ("time_guidance_embed.timestep_embedder.linear_2", "time_out"),
    ("double_stream_modulation_img.linear",        "image.shift1+scale1+gate1+shift2+scale2+gate2"),
    ("double_stream_modulation_txt.linear",        "text.shift1+scale1+gate1+shift2+scale2+gate2"),
    ("single_stream_modulation.linear",            "single.shift+scale+gate"),
    ("transformer_blocks.#.attn.to_q",             "double.#.image.attn_q"),
    ("transformer_blocks.#.attn.to_k",             "double.#.image.attn_k"),
    ("transformer_blocks.#.attn.to_v",             "double.#.image.attn_v"),
    ("transformer_blocks.#.attn.norm_q",           "double.#.image.attn_q_norm"),
    ("transformer_blocks.#.attn.norm_k",           "double.#.image.attn_k_norm"),
    ("transformer_blocks.#.attn.to_out.0",         "double.#.image.attn_output"),
    ("transformer_blocks.#.ff.linear_in",          "double.#.image.ffn_gate+ffn_up"),
    ("transformer_blocks.#.ff.linear_out",         "double.#.image.ffn_down"),
    ("transformer_blocks.#.attn.add_q_proj",       "double.#.text.attn_q"),
    ("transformer_blocks.#.attn.add_k_proj",       "double.#.text.attn_k"),
    ("transformer_blocks.#.attn.add_v_proj",       "double.#.text.attn_v"),
    ("transformer_blocks.#.attn.norm_added_q",     "double.#.text.attn_q_norm"),
    ("transformer_blocks.#.attn.norm_added_k",     "double.#.text.attn_k_norm"),
    ("transformer_blocks.#.attn.to_add_out",       "double.#.text.attn_output"),
    ("transformer_blocks.#.ff_context.linear_in",  "double.#.text.ffn_gate+ffn_up"),
    ("transformer_blocks.#.ff_context.linear_out", "double.#.text.ffn_down"),
    ("single_transformer_blocks.#.attn.to_qkv_mlp_proj", "single.#.attn_q+attn_k+attn_v+ffn_gate+ffn_up"),
    ("single_transformer_blocks.#.attn.to_out",    "single.#.attn_output|ffn_down"),
    ("single_transformer_blocks.#.attn.norm_q",    "single.#.attn_q_norm"),
    ("single_transformer_blocks.#.attn.norm_k",    "single.#.attn_k_norm"),
    ("norm_out.linear",                            "final.scale+shift"),
    ("proj_out",                                   "image_out"),
];

#[derive(Debug)]
pub struct Klein;

impl Family for Klein {
    fn facts(&self) -> &'static Facts {
        &FACTS
    }

    fn sizes(&self, shapes: &Shapes, config: Object) -> Result<Sizes> {
        let sizes = Sizes::read(shapes, ["double", "single"], "double.0.image.ffn_down")?;
        config.insist("axes_dims_rope", json!(axes(&sizes)))?;
        config.insist("rope_theta", json!(ROPE_BASE))?;
        config.insist("eps", json!(1e-6))?;
        config.insist("guidance_embeds", json!(false))?;
        Ok(sizes)
    }

    fn trace(&self, sizes: &Sizes, model: &mut Trace) -> Result<Programs> {
        let time = time_embedding(model, sizes, false)?;
        let time = model.ops().activation(time, Activation::Silu)?;
        let of_text = Modulation::pair(&mut model.scope("text"), time, sizes)?;
        let of_image = Modulation::pair(&mut model.scope("image"), time, sizes)?;
        let of_single = Modulation::new(&mut model.scope("single"), time, sizes, "")?;
        let final_norm = modulated_norm(&mut model.scope("final"), time, sizes, "")?;
        let time = finish(model, None)?;

        let encoded = model.ops().input_in(Rows::Patches, sizes.text_width)?;
        let embedded = model.linear(encoded, "text_in", sizes.width, false)?;
        let text = finish(model, Some(embedded))?;

        let norm = RmsNorm { epsilon: EPSILON, zero_centred: false, scale: 1.0 };
        let attention = FullAttention::new(model, sizes, &axes(sizes), ROPE_BASE, norm);
        let blocks = Blocks { sizes, attention };
        let latents = stream(model, LATENTS, Rows::Patches, sizes.channels)?;
        let mut streams = [
            stream(model, TEXT_STREAM, Rows::Text, sizes.width)?,
            model.linear(latents, "image_in", sizes.width, false)?,
        ];
        for index in 0..sizes.depths[0] {
            let block = &mut model.scope(&format!("double.{index}"));
            streams = blocks.double(block, streams, [&of_text, &of_image])?;
        }
        let mut x = model.ops().join(streams[0], streams[1])?;
        for index in 0..sizes.depths[1] {
            x = blocks.single(&mut model.scope(&format!("single.{index}")), x, &of_single)?;
        }
        let image = model.ops().gather(x, Rows::Patches)?;
        let normed = model.ops().layer_norm(image, &final_norm)?;
        let velocity = model.linear(normed, "image_out", sizes.channels, false)?;
        Ok(Programs { time, text, refiner: None, joint: finish_with_prediction(model, velocity)? })
    }

    fn layout(&self, text_rows: usize, grids: &[[usize; 2]]) -> Layout {
        let mut image = vec![];
        for (&[height, width], index) in grids.iter().zip(0..) {
            let row = |y| (0..width as u32).map(move |x| [REFERENCE_SPACING * index, y, x, 0]);
            image.extend((0..height as u32).flat_map(row));
        }
        Layout { text: (0..text_rows as u32).map(|row| [0, 0, 0, row]).collect(), image }
    }

    fn timestep(&self, sigma: f32) -> f32 {
        1000.0 * sigma
    }

    fn is_named_as_distilled(&self, name: &str) -> bool {
        !name.contains("base")
    }

    fn sampling(&self, is_distilled: bool) -> SamplingDefaults {
        let (steps, guidance) = if is_distilled { (4, 1.0) } else { (50, 4.0) };
        SamplingDefaults { steps, guidance, shift: None }
    }
}

fn axes(sizes: &Sizes) -> [usize; 4] {
    [sizes.head_dim / 4; 4]
}

/// What the timestep does to one branch: `x + gate * branch(norm(x))`.
struct Modulation {
    norm: LayerNorm,
    gate: Tensor,
}

impl Modulation {
    fn new(scope: &mut Trace, time: Value, sizes: &Sizes, suffix: &str) -> Result<Self> {
        let gate = scope.linear(time, &format!("gate{suffix}"), sizes.width, false)?;
        Ok(Self { gate: keep(scope, gate)?, norm: modulated_norm(scope, time, sizes, suffix)? })
    }

    /// That of attention, and that of the MLP.
    fn pair(scope: &mut Trace, time: Value, sizes: &Sizes) -> Result<[Self; 2]> {
        Ok([Self::new(scope, time, sizes, "1")?, Self::new(scope, time, sizes, "2")?])
    }
}

/// `layer_norm(x) * (1 + scale) + shift`
fn modulated_norm(
    scope: &mut Trace,
    time: Value,
    sizes: &Sizes,
    suffix: &str,
) -> Result<LayerNorm> {
    let shift = scope.linear(time, &format!("shift{suffix}"), sizes.width, false)?;
    let scale = scope.linear(time, &format!("scale{suffix}"), sizes.width, false)?;
    let (weight, bias) = (keep_scale(scope, scale, None)?, keep(scope, shift)?);
    Ok(LayerNorm { weight: Some(weight), bias: Some(bias), epsilon: EPSILON })
}

struct Blocks<'a> {
    sizes: &'a Sizes,
    attention: FullAttention,
}

impl Blocks<'_> {
    /// The streams meet only within attention.
    fn double(
        &self,
        block: &mut Trace,
        streams: [Value; 2],
        modulations: [&[Modulation; 2]; 2],
    ) -> Result<[Value; 2]> {
        const STREAMS: [(&str, Rows); 2] = [("text", Rows::Text), ("image", Rows::Patches)];
        let [text, image] = [0, 1].map(|at| {
            let normed = block.ops().layer_norm(streams[at], &modulations[at][0].norm)?;
            self.attention.operands_of_stream(&mut block.scope(STREAMS[at].0), normed)
        });
        let attended = self.attention.join(block, text?, image?)?;
        let [text, image] = [0, 1].map(|at| -> Result<Value> {
            let ((name, rows), [of_attention, of_mlp]) = (STREAMS[at], modulations[at]);
            let own = &mut block.scope(name);
            let attended = own.ops().gather(attended, rows)?;
            let branch = own.linear(attended, "attn_output", self.sizes.width, false)?;
            let x = own.ops().add_scaled(streams[at], branch, &of_attention.gate)?;
            let normed = own.ops().layer_norm(x, &of_mlp.norm)?;
            let branch = mlp(self.sizes).apply(own, normed)?;
            Ok(own.ops().add_scaled(x, branch, &of_mlp.gate)?)
        });
        Ok([text?, image?])
    }

    /// `x + gate * (attention(norm(x)) + mlp(norm(x)))`
    fn single(&self, block: &mut Trace, x: Value, modulation: &Modulation) -> Result<Value> {
        let Sizes { width, mlp, .. } = *self.sizes;
        let normed = block.ops().layer_norm(x, &modulation.norm)?;
        let gate = block.linear(normed, "ffn_gate", mlp, false)?;
        let up = block.linear(normed, "ffn_up", mlp, false)?;
        let hidden = block.ops().gate(gate, up, Activation::Silu)?;
        let attended = self.attention.apply(block, normed)?;
        [(attended, "attn_output"), (hidden, "ffn_down")].into_iter().try_fold(
            x,
            |x, (input, name)| {
                let branch = block.linear(input, name, width, false)?;
                Ok(block.ops().add_scaled(x, branch, &modulation.gate)?)
            },
        )
    }
}
