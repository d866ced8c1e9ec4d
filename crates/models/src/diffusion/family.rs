//! What a family of diffusion transformers has to say about itself, and the programs that it traces.

use std::fmt::Debug;

use quantmill_graph::{AXES, Program};

use super::names::ModuleTable;
use super::{flux2, z_image};
use crate::json::Object;
use crate::keys::FileKind;
use crate::trace::{Recording, Shapes, Trace};
use crate::{Declaration, Result};

pub const FAMILIES: [&dyn Family; 2] = [&flux2::Klein, &z_image::ZImage];

/// One architecture of diffusion transformer, with the pipeline that it was trained in.
pub trait Family: Debug + Sync {
    /// What is the same for all of its models.
    fn facts(&self) -> &'static Facts;

    /// Works the sizes out from the tensors, because single files state none. `config` is null for
    /// those, and is only checked.
    fn sizes(&self, shapes: &Shapes, config: Object) -> Result<Sizes>;

    /// Adds its ops, and declares its weights.
    fn trace(&self, sizes: &Sizes, model: &mut Trace) -> Result<Programs>;

    /// The coordinates of the rows for a prompt of `text_rows`, and for grids of `[height, width]`
    /// patches: the image that is generated, then each reference.
    fn layout(&self, text_rows: usize, grids: &[[usize; 2]]) -> Layout;

    /// What its time embedding is given at a noise level.
    fn timestep(&self, sigma: f32) -> f32;

    /// Whether a file with this name, in lower case, holds a distilled model. Nothing in it says so.
    fn is_named_as_distilled(&self, name: &str) -> bool;

    /// How its distilled or its base models are sampled.
    fn sampling(&self, is_distilled: bool) -> SamplingDefaults;
}

/// The constants of a family.
#[derive(Debug)]
pub struct Facts {
    /// What users call it.
    pub name: &'static str,
    /// A repository that has the text encoder and the autoencoder of its smallest model.
    pub repository: &'static str,
    /// A module that only its files have, by its original name and by that in diffusers.
    pub markers: [&'static str; 2],
    /// What files call its modules.
    pub modules: ModuleTable,
    /// What follows the chat turn of a prompt.
    pub prompt_suffix: &'static str,
    /// Whether the transformer attends to all of a prompt's padding too.
    pub pads_prompt: bool,
    /// A row of text is Qwen3's residual stream after each of these counts of blocks, end to end.
    pub taps: &'static [usize],
    /// The side of the square of latents that makes one row, channels innermost.
    pub patch: usize,
    /// Whether it was trained with reference images.
    pub takes_references: bool,
    /// Whether its output is the velocity's negative.
    pub negates_velocity: bool,
}

impl Facts {
    /// What turns its output into the velocity.
    pub fn velocity_sign(&self) -> f32 {
        if self.negates_velocity { -1.0 } else { 1.0 }
    }
}

/// The sizes of one transformer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    /// That of the residual stream.
    pub width: usize,
    /// The MLP's hidden units.
    pub mlp: usize,
    /// The width of one head.
    pub head_dim: usize,
    /// The blocks in which text and image have weights of their own, and those that they share.
    pub depths: [usize; 2],
    /// The width of a row of text.
    pub text_width: usize,
    /// The width of a row of latents.
    pub channels: usize,
    /// The hidden units and the outputs of the time embedding.
    pub time_widths: [usize; 2],
}

/// What is assumed where a request is silent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SamplingDefaults {
    /// Euler steps.
    pub steps: usize,
    /// The scale of classifier-free guidance. At 1 there is none.
    pub guidance: f32,
    /// The shift of the noise schedule, unless it depends on the image's size.
    pub shift: Option<f32>,
}

/// The RoPE coordinates of each row. A stream may end in filler rows.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub text: Vec<[u32; AXES]>,
    pub image: Vec<[u32; AXES]>,
}

/// One pass of a transformer. The programs hand their results on in named tensors.
#[derive(Clone, Debug)]
pub struct Programs {
    /// From one row of [`super::layers::time_features`] to the modulation of every block.
    pub time: Program,
    /// From the encoder's rows, as patches, to the text stream. It runs once for each prompt.
    pub text: Program,
    /// From the latents, as patches, to the image stream, if that first attends to itself alone.
    pub refiner: Option<Program>,
    /// From both streams, with the image's rows as patches, to the prediction.
    pub joint: Program,
}

/// A transformer without its weights.
#[derive(Clone, Debug)]
pub struct Traced {
    pub family: &'static dyn Family,
    pub sizes: Sizes,
    pub programs: Programs,
    pub declarations: Vec<Declaration>,
    pub constants: Vec<(String, Vec<f32>)>,
}

impl Traced {
    pub fn new(family: &'static dyn Family, sizes: Sizes) -> Result<Self> {
        let shapes = Shapes::new();
        let mut recording = Recording::new(FileKind::Checkpoint, &shapes, None);
        let programs = family.trace(&sizes, &mut recording.model())?;
        let Recording { declarations, constants, .. } = recording;
        Ok(Self { family, sizes, programs, declarations, constants })
    }

    pub fn declaration(&self, name: &str) -> Option<&Declaration> {
        self.declarations.iter().find(|declaration| declaration.name == name)
    }
}
