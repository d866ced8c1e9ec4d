//! Autoencoders, from pictures to latents and back.

mod arrays;
mod space;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use quantmill_engine::images::Runner;
use quantmill_engine::{self as engine, Bytes};
use quantmill_models::autoencoder::{self, AutoencoderFiles, Direction, Image, LatentSpace};

pub use self::arrays::{Decoded, Latents};
use crate::device::Backend;
use crate::source::{self, Need};
use crate::{Device, Error, Observer, Picture, Precision, Result, Space};

/// A diffusion model's autoencoder on a device. Threads may share it, and take turns.
///
/// Only the half that was used last is on the device. A picture that does not fit goes in strips.
pub struct Autoencoder {
    model: autoencoder::Autoencoder,
    path: PathBuf,
    device: Device,
    options: AutoencoderOptions,
    loaded: Mutex<Loaded>,
}

#[derive(Default)]
struct Loaded {
    /// It is chosen for the first picture.
    backend: Option<Backend>,
    half: Option<(Direction, Runner)>,
    has_used_strips: bool,
}

/// Settings for [`Autoencoder::load_with`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AutoencoderOptions {
    /// Latents are in the autoencoder's own space, and not in that of its diffusion model: they have
    /// no scaling, shift or packing.
    pub raw: bool,
    /// The scale in `latent = (z - shift) * scale`, in place of the model's. A file without a
    /// config.json may need it.
    pub scale: Option<f32>,
    /// The same for the shift.
    pub shift: Option<f32>,
    /// The precision of the arithmetic.
    pub precision: Precision,
    /// The most memory to use on the device, in bytes.
    pub memory: Option<usize>,
    /// Is told of downloads, and of the device that is chosen.
    pub observer: Observer,
}

/// What a [`Space`] comes to in one autoencoder. It prints as a description.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LatentLayout {
    /// The scale in `latent = (z - shift) * scale`.
    pub scale: f32,
    /// The shift.
    pub shift: f32,
    /// The pixels along each side of the square that one latent stands for.
    pub pixels: usize,
    description: String,
}

impl Autoencoder {
    /// Opens a diffusers folder, a safetensors file or a hub id. The weights go to the device with the
    /// first picture.
    pub fn load(device: &Device, path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(device, path, &AutoencoderOptions::default())
    }

    /// Like [`Self::load`], with settings.
    pub fn load_with(
        device: &Device,
        path: impl AsRef<Path>,
        options: &AutoencoderOptions,
    ) -> Result<Self> {
        let path = source::resolve(path.as_ref(), Need::Autoencoder, &options.observer)?;
        let model = autoencoder::Autoencoder::read(AutoencoderFiles::open(&path)?)?;
        let (device, options) = (device.clone(), options.clone());
        Ok(Self { model, path, device, options, loaded: Mutex::default() })
    }

    /// The files that it reads.
    pub fn files(&self) -> Vec<PathBuf> {
        source::files_of(&self.path)
    }

    /// The layout of latents that record this space, or none. A space that contradicts the options
    /// is an error.
    pub fn layout(&self, space: Option<Space>) -> Result<LatentLayout> {
        let space = self.options.space(&self.model, space)?;
        let (pixels, description) = (self.model.factor * space.patch, space.to_string());
        Ok(LatentLayout { scale: space.scale, shift: space.shift, pixels, description })
    }

    /// The mean of the posterior. The bottom and right edges repeat up to a whole number of latents.
    pub fn encode(&self, picture: &Picture) -> Result<Latents> {
        self.posterior(picture, None).map(|[mean, _]| mean)
    }

    /// Its mean and its variance, in this space or else in that of the options.
    pub fn posterior(&self, picture: &Picture, space: Option<Space>) -> Result<[Latents; 2]> {
        let own = self.options.space(&self.model, space)?;
        let moments = self.moments(&picture.to_floats(), &own)?;
        let space = space.unwrap_or(self.options.to_record(&own));
        let both = [own.latents_of(&moments)?, own.variance_of(&moments)?];
        Ok(both.map(|it| Latents::of(&it, Some(picture.size()), Some(space))))
    }

    /// The picture that these latents stand for.
    pub fn decode(&self, latents: &Latents) -> Result<Picture> {
        self.decode_floats(latents)?.to_picture()
    }

    /// The same before it is rounded.
    pub fn decode_floats(&self, latents: &Latents) -> Result<Decoded> {
        self.model.check(Direction::Decode)?;
        let space = self.options.space(&self.model, latents.space)?;
        self.decoded(&latents.to_image()?, &space, latents.size)
    }

    /// Encodes a picture and decodes it again. Also returns the PSNR, in dB.
    pub fn round_trip(&self, picture: &Picture) -> Result<(Decoded, f64)> {
        self.model.check(Direction::Decode)?;
        let (space, pixels) = (self.options.space_of_round_trip(&self.model)?, picture.to_floats());
        let latents = space.latents_of(&self.moments(&pixels, &space)?)?;
        let decoded = self.decoded(&latents, &space, Some(picture.size()))?;
        let squares = (decoded.values().iter().zip(&pixels.values))
            .map(|(found, given)| f64::from((found / 2.0 + 0.5).clamp(0.0, 1.0) - given).powi(2));
        let psnr = -10.0 * (squares.sum::<f64>() / pixels.values.len() as f64).log10();
        Ok((decoded, psnr))
    }

    fn moments(&self, pixels: &Image, space: &LatentSpace) -> Result<Image> {
        self.run(Direction::Encode, self.model.prepare(pixels, space.patch)?)
    }

    fn decoded(
        &self,
        latents: &Image,
        space: &LatentSpace,
        size: Option<[usize; 2]>,
    ) -> Result<Decoded> {
        let input = space.decoder_input(latents)?;
        let whole = [input.shape.width, input.shape.height].map(|side| side * self.model.factor);
        let [width, height] = size.unwrap_or(whole);
        Error::check_shape(
            (1..=whole[0]).contains(&width) && (1..=whole[1]).contains(&height),
            || {
                let whole = format!("{}x{}", whole[0], whole[1]);
                format!(
                    "these latents make an image of {whole}, which cannot be cropped to {width}x{height}"
                )
            },
        )?;
        let image = self.run(Direction::Decode, input)?.region([0, 0], [height, width])?;
        Ok(Decoded { image, settings: None })
    }

    fn run(&self, direction: Direction, input: Image) -> Result<Image> {
        let Self { model, options, .. } = self;
        let Loaded { backend, half, has_used_strips } =
            &mut *self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        // Only one of the encoder and the decoder is on the device at a time.
        half.take_if(|it| it.0 != direction);
        let (_, runner) = match half {
            Some(half) => half,
            None => {
                half.insert((direction, options.runner(model, direction, &self.device, backend)?))
            }
        };
        if !*has_used_strips && !runner.fits_whole(model, input.shape)? {
            options
                .observer
                .note("the image does not fit on the device at once, so it goes in strips");
            *has_used_strips = true;
        }
        Ok(runner.run(model, input)?)
    }
}

impl AutoencoderOptions {
    /// Loads one half on `backend`, which is chosen if there is none yet. The runner fits images into
    /// whatever memory the weights leave.
    pub(crate) fn runner(
        &self,
        model: &autoencoder::Autoencoder,
        direction: Direction,
        device: &Device,
        backend: &mut Option<Backend>,
    ) -> Result<Runner> {
        let backend = match backend {
            Some(chosen) => self.check_room(model, direction, chosen).map(|()| chosen)?,
            None => backend.insert(self.backend(model, &[direction], device)?),
        };
        Ok(Runner::new(model.load(direction, backend.clone(), self.precision)?, self.memory))
    }

    /// A device that has room for each of these halves alone.
    pub(crate) fn backend(
        &self,
        model: &autoencoder::Autoencoder,
        directions: &[Direction],
        device: &Device,
    ) -> Result<Backend> {
        directions.iter().try_for_each(|&direction| model.check(direction))?;
        device.choose_one(&self.observer, |backend| {
            directions.iter().try_for_each(|&it| self.check_room(model, it, backend))
        })
    }

    fn check_room(
        &self,
        model: &autoencoder::Autoencoder,
        half: Direction,
        on: &Backend,
    ) -> Result<()> {
        model.check(half)?;
        let (needed, bounds) = (Bytes(model.weight_bytes(half)), [self.memory, on.free_memory()]);
        Ok(engine::Error::check_room("the weights need", needed, bounds, on.as_ref())?)
    }
}

impl fmt::Display for LatentLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

impl fmt::Debug for Autoencoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Autoencoder").field("path", &self.path).finish_non_exhaustive()
    }
}
