//! Autoencoders, from pictures to latents and back.

use std::fmt;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use quantmill_engine::drawing::to_rgb;
use quantmill_engine::images::Runner;
use quantmill_engine::{self as engine, Bytes};
use quantmill_graph::ImageShape;
use quantmill_models::autoencoder::{self, AutoencoderFiles, Direction, Image, LatentSpace};
use quantmill_pictures::over_white;

use crate::source::{self, Need};
use crate::{Device, Error, Observer, Picture, Precision, Result};

/// A diffusion model's autoencoder on a device. Threads may share it, and take turns.
///
/// Only the half that was used last is on the device. A picture that does not fit goes in strips.
pub struct Autoencoder {
    model: autoencoder::Autoencoder,
    space: LatentSpace,
    device: Device,
    options: AutoencoderOptions,
    loaded: Mutex<Option<(Direction, Runner)>>,
}

/// Settings for [`Autoencoder::load_with`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AutoencoderOptions {
    /// The scale and the shift in `latent = (z - shift) * scale`, in place of the model's. A file
    /// without a config.json needs them.
    pub scaling: Option<(f32, f32)>,
    /// The precision of the arithmetic.
    pub precision: Precision,
    /// The most memory to use on the device, in bytes.
    pub memory: Option<usize>,
    /// Is told of downloads.
    pub observer: Observer,
}

/// The latents of one picture, in the space of the autoencoder's diffusion model.
#[derive(Clone, Debug, PartialEq)]
pub struct Latents {
    /// The channels, the height and the width.
    pub shape: [usize; 3],
    /// The values, with their axes in that order, as PyTorch has them.
    pub values: Vec<f32>,
}

impl Autoencoder {
    /// Opens a diffusers folder, a safetensors file or a hub id.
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
        let mut space = model.latent_space()?;
        if let Some((scale, shift)) = options.scaling {
            Error::check_input(scale.is_normal() && shift.is_finite(), || {
                "the latent scale and shift must be finite, and the scale not 0".into()
            })?;
            space = space.scaled(scale, shift);
        }
        Error::check_input(space.candidates.is_none(), || {
            "without its config.json, this autoencoder needs to be given its `scaling`".into()
        })?;
        let (device, options) = (device.clone(), options.clone());
        Ok(Self { model, space, device, options, loaded: Mutex::default() })
    }

    /// The mean of the posterior. The bottom and right edges repeat up to a whole number of latents.
    pub fn encode(&self, picture: &Picture) -> Result<Latents> {
        let [width, height] = picture.size();
        let shape = ImageShape { height, width, channels: 3 };
        let pixels = Image { shape, values: over_white(&picture.image()).into_raw() };
        let moments =
            self.run(Direction::Encode, self.model.prepare(&pixels, self.space.patch)?)?;
        let latents = self.space.latents_of(&moments)?;
        let ImageShape { height, width, channels } = latents.shape;
        Ok(Latents { shape: [channels, height, width], values: latents.planes().collect() })
    }

    /// The picture that these latents stand for.
    pub fn decode(&self, latents: &Latents) -> Result<Picture> {
        let (shape @ [channels, height, width], count) = (latents.shape, latents.values.len());
        Error::check_shape(
            count > 0 && shape.into_iter().try_fold(1, usize::checked_mul) == Some(count),
            || format!("{count} values are no latents of the shape {shape:?}"),
        )?;
        let latents = Image::from_planes(ImageShape { height, width, channels }, &latents.values)?;
        let decoded = self.run(Direction::Decode, self.space.decoder_input(&latents)?)?;
        Ok(Picture::new(to_rgb(&decoded)?))
    }

    fn run(&self, direction: Direction, input: Image) -> Result<Image> {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = loaded.take().filter(|it| it.0 == direction).map(|it| it.1);
        let runner = kept.map_or_else(|| self.runner(direction), Ok)?;
        Ok(loaded.insert((direction, runner)).1.run(&self.model, input)?)
    }

    fn runner(&self, direction: Direction) -> Result<Runner> {
        let (device, AutoencoderOptions { precision, memory, .. }) =
            (self.device.backend(), &self.options);
        self.model.check(direction)?;
        let (needed, bounds) =
            (Bytes(self.model.weight_bytes(direction)), [*memory, device.free_memory()]);
        engine::Error::check_room("the weights need", needed, bounds, device.as_ref())?;
        Ok(Runner::new(self.model.load(direction, device.clone(), *precision)?, *memory))
    }
}

impl fmt::Debug for Autoencoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Autoencoder").field("space", &self.space).finish_non_exhaustive()
    }
}
