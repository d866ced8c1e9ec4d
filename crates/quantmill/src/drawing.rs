//! Diffusion models, from a prompt to a picture.

use std::fmt;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use quantmill_engine::drawing::{
    Conditioning, DiffusionModel, DiffusionSource, DrawJob, DrawProgress, DrawRequest, Pipeline,
    Planner,
};
use quantmill_engine::{self as engine, drawing};

use crate::source::{self, Need};
use crate::{
    Decoded, Device, Latents, Observer, Picture, Precision, Progress, Recipe, Result, Space,
};

/// FLUX.2-klein or Z-Image on a device. Threads may share it, and take turns.
pub struct Painter {
    planner: Planner,
    /// The last component of its path or its hub id, which tells no one where it is kept.
    name: String,
    device: Device,
    options: PainterOptions,
    /// It is made for the first picture, on a device that has room for that.
    pipeline: Mutex<Option<Pipeline>>,
}

/// A prompt and its settings, from which each seed makes a picture. The prompt is encoded once.
pub struct Drawing<'a> {
    painter: &'a Painter,
    job: Arc<DrawJob>,
    observer: Observer,
    conditioning: Option<Conditioning>,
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
    /// Is told of downloads, and of the device that is chosen.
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
        let options = options.with_local_loras()?;
        let (planner, name) = (options.planner(path.as_ref())?, short_name(path.as_ref()));
        Ok(Self { planner, name, device: device.clone(), options, pipeline: Mutex::default() })
    }

    /// The files that it reads.
    pub fn files(&self) -> Vec<PathBuf> {
        let paths =
            self.planner.model.paths.iter().chain(self.options.loras.iter().map(|it| &it.0));
        paths.flat_map(|path| source::files_of(path)).collect()
    }

    /// Draws or edits one picture.
    pub fn draw(&self, prompt: &str, options: &DrawOptions) -> Result<Picture> {
        let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
        self.prepare(prompt, options)?.picture(seed)?.to_picture()
    }

    /// Checks a prompt and its settings, for several seeds or for latents. The options' own seed is
    /// not used.
    pub fn prepare(&self, prompt: &str, options: &DrawOptions) -> Result<Drawing<'_>> {
        let (job, observer) =
            (self.planner.plan(&options.request(prompt))?, options.observer.clone());
        Ok(Drawing { painter: self, job: job.into(), observer, conditioning: None })
    }
}

impl Drawing<'_> {
    /// The steps from pure noise, as given or by the model's default.
    pub fn steps(&self) -> usize {
        self.job.steps
    }

    /// The width and the height.
    pub fn size(&self) -> [usize; 2] {
        self.job.size
    }

    /// Loads the model and encodes the prompt now, which the first picture would otherwise do.
    pub fn load(&mut self) -> Result<()> {
        self.with_pipeline(|_, _, _| Ok(()))
    }

    /// The picture of this seed. As a PNG file it records its settings.
    pub fn picture(&mut self, seed: u64) -> Result<Decoded> {
        let image = self.with_pipeline(|pipeline, given, observer| {
            let latents = pipeline.denoise(given, seed, observer)?;
            pipeline.decode(&latents)
        })?;
        Ok(Decoded { image, settings: Some(self.job.settings(seed, &self.painter.name)) })
    }

    /// Its latents, which are not decoded.
    pub fn latents(&mut self, seed: u64) -> Result<Latents> {
        let own = &self.painter.planner.model.space;
        let space = Space::Scaled { scale: own.scale, shift: own.shift };
        let latents =
            self.with_pipeline(|pipeline, given, it| pipeline.denoise(given, seed, it))?;
        Ok(Latents::of(&latents, None, Some(space)))
    }

    /// Other threads wait while `work` runs.
    fn with_pipeline<T>(
        &mut self,
        work: impl FnOnce(&mut Pipeline, &Conditioning, drawing::Observer) -> engine::Result<T>,
    ) -> Result<T> {
        let Painter { planner, device, options, pipeline, .. } = self.painter;
        let observer = &mut |progress| {
            let told = self.observer.tell(match progress {
                DrawProgress::Loading(part, done) => Progress::Loading(part, done),
                DrawProgress::Denoising(step, steps) => Progress::Denoising(step, steps),
            });
            if told.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let mut slot = pipeline.lock().unwrap_or_else(PoisonError::into_inner);
        let pipeline = match &mut *slot {
            Some(pipeline) => pipeline,
            none => none.insert(options.pipeline(planner, &self.job, device)?),
        };
        let conditioning = match &mut self.conditioning {
            Some(conditioning) => conditioning,
            none => none.insert(pipeline.condition(&self.job, observer)?),
        };
        Ok(work(pipeline, conditioning, observer)?)
    }
}

impl PainterOptions {
    /// The same options, with the file of each LoRA in place of its name.
    pub(crate) fn with_local_loras(&self) -> Result<Self> {
        let mut options = self.clone();
        for (lora, _) in &mut options.loras {
            *lora = source::resolve(lora, Need::DiffusionLora, &self.observer)?;
        }
        Ok(options)
    }

    /// Finds the parts of the model `name`, which needs no device. The LoRAs must be local.
    pub(crate) fn planner(&self, name: &Path) -> Result<Planner> {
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
            text_encoder: part(&self.text_encoder, Need::TextEncoder)?,
            autoencoder: part(&self.autoencoder, Need::Autoencoder)?,
            is_distilled: self.is_distilled,
            recipe: self.recipe.map(|it| it.0),
            precision: self.precision,
        })?;
        for (lora, strength) in &self.loras {
            model.transformer.add_lora(lora, *strength)?;
        }
        let variant = if model.is_distilled { "distilled" } else { "base" };
        self.observer.note(format_args!("{}, taken as {variant}", model.transformer.facts().name));
        Ok(Planner::open(model, part(&self.tokenizer, Need::Tokenizer)?.as_deref())?)
    }

    /// A pipeline on a device that has room for `job`.
    pub(crate) fn pipeline(
        &self,
        planner: &Planner,
        job: &DrawJob,
        device: &Device,
    ) -> Result<Pipeline> {
        let on = |device| Pipeline::new(planner.clone(), device, self.memory);
        Ok(on(device.choose_one(&self.observer, |device| Ok(on(device.clone()).check_fits(job)?))?))
    }
}

fn short_name(model: &Path) -> String {
    model.file_name().unwrap_or(model.as_os_str()).to_string_lossy().into()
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

impl fmt::Debug for Drawing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Drawing").field("size", &self.size()).finish_non_exhaustive()
    }
}
