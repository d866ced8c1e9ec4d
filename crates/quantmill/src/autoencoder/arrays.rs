//! What goes into a decoder and what comes out of it, and their files.

use std::fmt;
use std::path::Path;

use quantmill_engine::drawing::to_rgb;
use quantmill_files as files;
use quantmill_graph::ImageShape;
use quantmill_models::autoencoder::Image;
use quantmill_pictures::{Encoding, encode};

use crate::{Error, Picture, Result, Shape, Space};

/// The latents of one picture.
#[derive(Clone, Debug, PartialEq)]
pub struct Latents {
    /// The channels, the height and the width.
    pub shape: [usize; 3],
    /// The values, with their axes in that order, as PyTorch has them.
    pub values: Vec<f32>,
    /// The width and the height of the picture before it was padded. Decoding crops to it.
    pub size: Option<[usize; 2]>,
    /// What the values mean. Without it, the autoencoder's options and its files decide.
    pub space: Option<Space>,
}

/// A decoder's result as floats, from about -1 to 1.
pub struct Decoded {
    pub(crate) image: Image,
    /// How it was drawn.
    pub(crate) settings: Option<String>,
}

impl Latents {
    /// The endings of their files: ComfyUI's, NumPy's, and safetensors.
    pub const ENDINGS: &[&str] = &["latent", "npy", "safetensors"];

    /// The latents of each picture in a file.
    pub fn open(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        let path = path.as_ref();
        let is_npy = path.extension().is_some_and(|it| it.eq_ignore_ascii_case("npy"));
        let read = if is_npy { files::Latents::read_npy } else { files::Latents::read_safetensors };
        let files::Latents { shape, values, size, space } = read(path)?;
        let (Shape { stack: channels, rows: height, columns: width }, count) =
            (shape, shape.weights());
        // This refuses an empty shape.
        Image::reserve(ImageShape { height, width, channels })?;
        let side = |digits: &str| digits.parse().ok().filter(|&side| side > 0);
        let sides = size.as_ref().and_then(|size| size.split_once('x'));
        let size = sides.and_then(|(width, height)| Some([side(width)?, side(height)?]));
        let shape = [channels, height, width];
        Ok(values.chunks(count).map(|it| Self { shape, values: it.into(), size, space }).collect())
    }

    /// The bytes of a file with one of [`Self::ENDINGS`]. `npy` keeps neither the size nor the space,
    /// and `latent` needs [`Space::ComfyUi`].
    pub fn to_file(&self, ending: &str) -> Result<Vec<u8>> {
        self.check()?;
        let [stack, rows, columns] = self.shape;
        let file = files::Latents {
            shape: Shape { stack, rows, columns },
            values: self.values.clone(),
            size: self.size.map(|[width, height]| format!("{width}x{height}")),
            space: self.space,
        };
        let mut bytes = vec![];
        let written = match (ending, self.space) {
            ("npy", _) => file.write_npy(&mut bytes),
            ("safetensors", _) | ("latent", Some(Space::ComfyUi)) => {
                file.write_safetensors(&mut bytes)
            }
            _ => return Err(Error::of_input(format!("these latents have no .{ending} form"))),
        };
        written.map(|()| bytes).map_err(Error::of_input)
    }

    pub(crate) fn of(image: &Image, size: Option<[usize; 2]>, space: Option<Space>) -> Self {
        let ImageShape { height, width, channels } = image.shape;
        Self { shape: [channels, height, width], values: image.planes().collect(), size, space }
    }

    pub(super) fn to_image(&self) -> Result<Image> {
        self.check()?;
        let [channels, height, width] = self.shape;
        Ok(Image::from_planes(ImageShape { height, width, channels }, &self.values)?)
    }

    fn check(&self) -> Result<()> {
        let (shape, count) = (self.shape, self.values.len());
        Error::check_shape(
            count > 0 && shape.into_iter().try_fold(1, usize::checked_mul) == Some(count),
            || format!("{count} values are no latents of the shape {shape:?}"),
        )
    }
}

impl Decoded {
    /// The endings of its files. `npy` keeps the floats, as `[1, channels, height, width]`.
    pub const ENDINGS: &[&str] = &["png", "jpg", "jpeg", "webp", "npy"];

    /// Its width and its height.
    pub fn size(&self) -> [usize; 2] {
        [self.image.shape.width, self.image.shape.height]
    }

    /// The floats as `[height][width][channels]`.
    pub fn values(&self) -> &[f32] {
        &self.image.values
    }

    /// Clamps and rounds it to eight bits.
    pub fn to_picture(&self) -> Result<Picture> {
        Ok(Picture::new(to_rgb(&self.image)?))
    }

    /// The bytes of a file with one of [`Self::ENDINGS`].
    pub fn to_file(&self, ending: &str) -> Result<Vec<u8>> {
        if ending == "npy" {
            return Latents::of(&self.image, None, None).to_file(ending);
        }
        let encoding = Encoding::named(ending)
            .ok_or_else(|| Error::of_input(format!("a picture has no .{ending} form")))?;
        encode(&to_rgb(&self.image)?, encoding, self.settings.as_deref()).map_err(Error::of_input)
    }
}

impl fmt::Debug for Decoded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Decoded").field(&self.size()).finish()
    }
}
