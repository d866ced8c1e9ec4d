//! Diffusion models, from a prompt to a picture.

use std::fmt;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use quantmill_engine::drawing::{
    DiffusionModel, DiffusionSource, DrawProgress, DrawRequest, Pipeline, Planner, to_rgb,
};

use crate::source::{self, Need};
use crate::{Device, Observer, Picture, Precision, Progress, Recipe, Result};

/// FLUX.2-klein or Z-Image on a device. Threads may share it, and take turns.
pub struct Painter {
    planner: Planner,
    pipeline: Mutex<Pipeline>,
}

/// Settings for [`Painter::load_with`]. Each part is a path or a hub id.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PainterOptions {
    /// A Qwen3 model in any kind of file, or a pipeline that has one, in place of the model's own.
    pub text_encoder: Option<PathBuf>,
    /// Its tokenizer, if the text encoder comes without one.
    pub tokenizer: Option<PathBuf>,
    /// An autoencoder, or a pipeline that has one, in place of the model's own.
    pub autoencoder: Option<PathBuf>,
    /// LoRAs with their strengths. They add up.
    pub loras: Vec<(PathBuf, f32)>,
    /// Whether it gets the defaults of a distilled model. By default its files or its name say.
    pub is_distilled: Option<bool>,
    /// What to quantise the weights to while loading.
    pub recipe: Option<Recipe>,
    /// The precision of the arithmetic.
    pub precision: Precision,
    /// The most memory to use on the device, in bytes. Parts that do not fit together take turns.
    pub memory: Option<usize>,
    /// Is told of downloads.
    pub observer: Observer,
}

/// Settings for [`Painter::draw`]. What is left open gets the model's default.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DrawOptions {
    /// The width and the height, in multiples of 16. The default is that of `image` or the first
    /// reference, or else 1024 by 1024.
    pub size: Option<[usize; 2]>,
    /// Steps from pure noise.
    pub steps: Option<usize>,
    /// Gives the noise of diffusers' CPU generator. By default each picture has a new one.
    pub seed: Option<u64>,
    /// The scale of classifier-free guidance. At 1 there is none.
    pub guidance: Option<f32>,
    /// What guidance leads away from.
    pub negative_prompt: Option<String>,
    /// The shift of the noise schedule.
    pub shift: Option<f32>,
    /// Pictures for klein to edit or to draw from.
    pub references: Vec<Picture>,
    /// A picture to start from, in place of pure noise.
    pub image: Option<Picture>,
    /// The fraction of the steps to take from `image`. The default is 0.6, or 1 with a mask.
    pub strength: Option<f64>,
    /// Where `image` may change: in the mask's transparent parts, or else in its white ones.
    pub mask: Option<Picture>,
    /// Is told of loading and of each step.
    pub observer: Observer,
}

impl Painter {
    /// Opens a diffusers folder or a hub id. The weights go to the device with the first picture.
    pub fn load(device: &Device, path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(device, path, &PainterOptions::default())
    }

    /// Like [`Self::load`], with settings. A transformer's own file needs the other parts named.
    pub fn load_with(
        device: &Device,
        path: impl AsRef<Path>,
        options: &PainterOptions,
    ) -> Result<Self> {
        let planner = options.planner(path.as_ref())?;
        let pipeline = Pipeline::new(planner.clone(), device.backend().clone(), options.memory);
        Ok(Self { planner, pipeline: Mutex::new(pipeline) })
    }

    /// Draws or edits one picture.
    pub fn draw(&self, prompt: &str, options: &DrawOptions) -> Result<Picture> {
        let job = self.planner.plan(&options.request(prompt))?;
        let observer = &mut |progress| {
            let told = options.observer.tell(match progress {
                DrawProgress::Loading(part, done) => Progress::Loading(part, done),
                DrawProgress::Denoising(step, steps) => Progress::Denoising(step, steps),
            });
            if told.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let mut pipeline = self.pipeline.lock().unwrap_or_else(PoisonError::into_inner);
        let conditioning = pipeline.condition(&job, observer)?;
        let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
        let latents = pipeline.denoise(&conditioning, seed, observer)?;
        Ok(Picture::new(to_rgb(&pipeline.decode(&latents)?)?))
    }
}

impl PainterOptions {
    /// Finds the parts of the model `name`, which needs no device.
    #[doc(hidden)]
    pub fn planner(&self, name: &Path) -> anyhow::Result<Planner> {
        let resolve = |name: &Path, need| source::resolve(name, need, &self.observer);
        let part = |name: &Option<PathBuf>, need| {
            name.as_deref().map(|name| resolve(name, need)).transpose()
        };
        let own_parts = Need::Diffusion {
            text_encoder: self.text_encoder.is_none(),
            vae: self.autoencoder.is_none(),
        };
        let mut model = DiffusionModel::open(&DiffusionSource {
            model: resolve(name, own_parts)?,
            name: name.file_name().unwrap_or(name.as_os_str()).to_string_lossy().into(),
            text_encoder: part(&self.text_encoder, Need::TextEncoder)?,
            autoencoder: part(&self.autoencoder, Need::Autoencoder)?,
            is_distilled: self.is_distilled,
            recipe: self.recipe.map(|it| it.0),
            precision: self.precision,
        })?;
        for (lora, strength) in &self.loras {
            model.transformer.add_lora(&resolve(lora, Need::DiffusionLora)?, *strength)?;
        }
        Ok(Planner::open(model, part(&self.tokenizer, Need::Tokenizer)?.as_deref())?)
    }
}

impl DrawOptions {
    fn request(&self, prompt: &str) -> DrawRequest {
        DrawRequest {
            prompt: prompt.into(),
            negative_prompt: self.negative_prompt.clone(),
            size: self.size,
            steps: self.steps,
            guidance: self.guidance,
            shift: self.shift,
            references: self.references.iter().map(Picture::image).collect(),
            image: self.image.as_ref().map(Picture::image),
            strength: self.strength,
            mask: self.mask.as_ref().map(Picture::image),
        }
    }
}

impl fmt::Debug for Painter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.planner.model.transformer.facts().name;
        f.debug_struct("Painter").field("model", &name).finish_non_exhaustive()
    }
}
