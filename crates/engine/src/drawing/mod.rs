//! From a prompt to a picture, with a diffusion model.
//!
//! A [`Planner`] checks a [`DrawRequest`], and needs no device. A [`Pipeline`] encodes the job's
//! prompts and images once, and then denoises and decodes a picture for each seed.

mod noise;
mod parts;
mod request;
mod sampler;

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use quantmill_files::{Checkpoint, ModelFiles};
use quantmill_graph::{Device, ImageShape};
use quantmill_models::autoencoder::{Direction, Image};
use quantmill_models::diffusion::{Denoiser, Pass, TextStream};
pub use quantmill_models::diffusion::{DiffusionModel, DiffusionSource, MAX_TEXT_ROWS};
use quantmill_pictures::image::RgbImage;
use quantmill_text::Tokenizer;
use rayon::prelude::*;

use crate::{Error, Result};
use noise::Generator;
use parts::Parts;
pub use request::{DrawJob, DrawRequest, Planner};
use sampler::{Picture, Sampler, pack, unpack};

/// How far a picture has come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DrawProgress {
    /// This fraction of the named part is on the device.
    Loading(&'static str, f32),
    /// This many steps of that many have been taken.
    Denoising(usize, usize),
}

/// Is told the progress, and may cancel the work between two steps.
pub type Observer<'a> = &'a mut dyn FnMut(DrawProgress) -> ControlFlow<()>;

/// A diffusion model on a device.
pub struct Pipeline {
    planner: Planner,
    parts: Parts,
}

/// What all pictures of a job share.
pub struct Conditioning {
    job: Arc<DrawJob>,
    /// One for each prompt.
    texts: Vec<TextStream>,
    /// The encoder's result for the image to start from.
    moments: Option<Image>,
    /// The rows of all references.
    references: Vec<f32>,
}

impl Planner {
    /// Takes the tokenizer from a folder, a GGUF file or a CMF file, or else the model's own.
    pub fn open(model: DiffusionModel, tokenizer: Option<&Path>) -> Result<Self> {
        let path = tokenizer.unwrap_or(&model.tokenizer);
        let tokenizer = if path.is_dir() || path.ends_with("tokenizer.json") {
            let in_pipeline = Some(path.join("tokenizer")).filter(|it| it.is_dir());
            let folder = in_pipeline.as_deref().unwrap_or(Checkpoint::folder_of(path));
            if !folder.join("tokenizer.json").exists() {
                return Err(Error::NoTokenizer(folder.into()));
            }
            Tokenizer::from_folder(folder)?
        } else {
            Tokenizer::of(&ModelFiles::open(path)?)?
        };
        Self::new(model, tokenizer)
    }
}

impl Pipeline {
    /// Loads nothing yet. `memory_limit` is the most device memory to use, in bytes.
    pub fn new(planner: Planner, device: Arc<dyn Device>, memory_limit: Option<usize>) -> Self {
        Self { parts: Parts::new(Arc::clone(&planner.model), device, memory_limit), planner }
    }

    /// What checks its requests.
    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    /// Where it runs.
    pub fn device(&self) -> &dyn Device {
        self.parts.device.as_ref()
    }

    /// Checks that each part fits on the device, if need be alone.
    pub fn check_fits(&self, job: &DrawJob) -> Result<()> {
        self.parts.check_fits(self.planner.rows(job))
    }

    /// Loads the two large parts ahead of a job like this one, as far as they fit together.
    pub fn load(&mut self, job: &DrawJob) -> Result<()> {
        let observer = &mut |_| ControlFlow::Continue(());
        self.check_fits(job)?;
        self.parts.text_encoder(observer)?;
        self.parts.denoiser(self.planner.rows(job), observer).map(drop)
    }

    /// Encodes a job's images and prompts.
    pub fn condition(&mut self, job: &Arc<DrawJob>, observer: Observer) -> Result<Conditioning> {
        self.check_fits(job)?;
        let model = Arc::clone(&self.planner.model);
        let mut encode = |pixels| {
            self.parts.autoencode(Direction::Encode, model.autoencoder.prepare(pixels, 1)?)
        };
        let moments = job.image.as_ref().map(&mut encode).transpose()?;
        let others = job.references.iter().map(encode).collect::<Result<Vec<_>>>()?;
        let mut references = vec![];
        for moments in moments.iter().filter(|_| model.takes_references).chain(&others) {
            references.extend(self.rows_of(moments)?);
        }

        let encoder = self.parts.text_encoder(observer)?;
        let encoded =
            job.prompts.iter().map(|prompt| Ok(encoder.encode(&prompt.tokens, prompt.real)?));
        let encoded = encoded.collect::<Result<Vec<_>>>()?;
        let denoiser = self.parts.denoiser(self.planner.rows(job), observer)?;
        let texts = encoded.iter().map(|rows| Ok(denoiser.condition(rows)?));
        let texts = texts.collect::<Result<_>>()?;
        Ok(Conditioning { job: Arc::clone(job), texts, moments, references })
    }

    /// The latents of one picture, in the space of the transformer.
    pub fn denoise(
        &mut self,
        given: &Conditioning,
        seed: u64,
        observer: Observer,
    ) -> Result<Image> {
        let (job, facts) = (&*given.job, self.planner.model.transformer.facts());
        let mut generator = Generator::new(seed);
        // As in diffusers, Z-Image starts from a sample of the posterior, and klein from its mean.
        let original = given.moments.as_ref().map(|moments| match facts.takes_references {
            true => self.rows_of(moments),
            false => self.rows_of(&sample(moments, &mut generator)?),
        });
        let original = original.transpose()?;
        let noise = self.noise(job, &mut generator)?;
        let picture = Picture {
            text: &given.texts[0],
            guidance: given.texts.get(1).map(|negative| (negative, job.guidance)),
            grids: &job.grids,
            noise: &noise,
            original: original.as_deref(),
            mask: job.mask.as_deref(),
            references: &given.references,
            velocity_sign: facts.velocity_sign(),
        };

        let (rows, device) = (self.planner.rows(job), Arc::clone(&self.parts.device));
        let denoiser = self.parts.denoiser(rows, observer)?;
        let mut sampler = Sampler::new(device, denoiser.reserve(rows)?, picture, job.sigmas[0])?;
        let steps = job.sigmas.len() - 1;
        for step in 0..=steps {
            if observer(DrawProgress::Denoising(step, steps)).is_break() {
                return Err(Error::Cancelled);
            }
            if let [sigma, next, ..] = job.sigmas[step..] {
                sampler.step(denoiser, [sigma, next])?;
            }
        }
        unpack(sampler.finish()?, facts.patch)
    }

    /// The pixels for some latents, from -1 to 1.
    pub fn decode(&mut self, latents: &Image) -> Result<Image> {
        self.parts.autoencode(Direction::Decode, self.planner.model.space.decoder_input(latents)?)
    }

    /// The transformer with noise for its latents, and a pass of a job, for timing passes alone.
    pub fn pass<'a>(&mut self, given: &'a Conditioning) -> Result<(&mut Denoiser, Pass<'a>)> {
        let (rows, device) = (self.planner.rows(&given.job), Arc::clone(&self.parts.device));
        let noise = self.noise(&given.job, &mut Generator::new(0))?;
        let denoiser = self.parts.denoiser(rows, &mut |_| ControlFlow::Continue(()))?;
        device.write(&denoiser.reserve(rows)?.latents, 0, bytemuck::cast_slice(&noise.values))?;
        Ok((denoiser, Pass { text: &given.texts[0], grids: &given.job.grids, sigma: 0.9 }))
    }

    /// The transformer's rows for a picture of pure noise.
    fn noise(&self, job: &DrawJob, generator: &mut Generator) -> Result<Image> {
        let model = &self.planner.model;
        let patch = model.transformer.facts().patch;
        let [height, width] = job.grids[0].map(|side| side * patch);
        let shape = ImageShape { height, width, channels: model.space.packed_channels() };
        pack(generator.normal(shape)?, patch)
    }

    /// The transformer's rows for the mean of an encoder's result.
    fn rows_of(&self, moments: &Image) -> Result<Vec<f32>> {
        let model = &self.planner.model;
        Ok(pack(model.space.latents_of(moments)?, model.transformer.facts().patch)?.values)
    }
}

/// A sample of the posterior whose means and log-variances are the channels of `moments`.
fn sample(moments: &Image, generator: &mut Generator) -> Result<Image> {
    let shape = ImageShape { channels: moments.shape.channels / 2, ..moments.shape };
    let noise = generator.normal(shape)?;
    Ok(Image::from_fn(shape, |y, x, channel| {
        let log_variance = moments.at(y, x, shape.channels + channel).clamp(-30.0, 20.0);
        moments.at(y, x, channel) + (log_variance / 2.0).exp() * noise.at(y, x, channel)
    })?)
}

/// Rounds a decoder's result, from -1 to 1, to eight bits.
pub fn to_rgb(decoded: &Image) -> Result<RgbImage> {
    let ImageShape { height, width, channels } = decoded.shape;
    // The cast saturates, which clamps.
    let bytes = decoded.values.par_iter().map(|value| (127.5 * value + 128.0) as u8);
    let image = RgbImage::from_raw(width as u32, height as u32, bytes.collect());
    let problem = || format!("the decoder makes {channels} channels, not RGB; write them as .npy");
    image.filter(|_| channels == 3).ok_or_else(|| Error::Request(problem()))
}
