//! Pictures that go into models and come out of them.

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use quantmill_graph::ImageShape;
use quantmill_models::autoencoder::Image;
use quantmill_pictures::image::{DynamicImage, RgbImage, guess_format};
use quantmill_pictures::{
    Encoding, MAX_PIXELS, decode, encode, has_transparency, opaque, over_white,
};

use crate::{Error, Result};

/// An upright picture in sRGB. Clones share its pixels.
#[derive(Clone, PartialEq)]
pub struct Picture(Arc<DynamicImage>);

/// No picture here has pixels of floats.
impl Eq for Picture {}

impl Picture {
    /// Reads a PNG, JPEG or WebP file, and applies its orientation and its colour profile.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let read = || {
            // The start is checked first, since a file of another kind may be huge.
            let (mut reader, mut file) = (BufReader::new(File::open(&path)?), vec![]);
            quantmill_files::check_genuine(reader.fill_buf()?)?;
            guess_format(reader.buffer())?;
            reader.read_to_end(&mut file)?;
            anyhow::Ok(Self::decode(&file)?)
        };
        let path = path.as_ref().display();
        read()
            .map_err(|error| Error::of_input(format!("cannot read {path} as an image: {error:#}")))
    }

    /// The same for the bytes of such a file.
    pub fn decode(file: &[u8]) -> Result<Self> {
        decode(file, MAX_PIXELS).map(Self::new).map_err(Error::of_input)
    }

    /// Takes bytes as `[height][width][3]`.
    pub fn from_rgb(width: usize, height: usize, rgb: Vec<u8>) -> Result<Self> {
        let (count, sides) = (rgb.len(), u32::try_from(width).ok().zip(u32::try_from(height).ok()));
        let is_whole = count > 0 && width.saturating_mul(height).saturating_mul(3) == count;
        let image = sides.filter(|_| is_whole).and_then(|(w, h)| RgbImage::from_raw(w, h, rgb));
        let problem = || format!("{count} bytes are no RGB picture of {width}x{height}");
        image.map(Self::new).ok_or_else(|| Error::new(crate::ErrorKind::Shape, problem()))
    }

    /// Its width and its height.
    pub fn size(&self) -> [usize; 2] {
        [self.0.width(), self.0.height()].map(|side| side as usize)
    }

    /// Its bytes as `[height][width][3]`, with any transparent parts laid over white.
    pub fn to_rgb(&self) -> Vec<u8> {
        opaque(self.image()).into_raw()
    }

    /// The bytes of a PNG file of [`Self::to_rgb`].
    pub fn to_png(&self) -> Result<Vec<u8>> {
        encode(&opaque(self.image()), Encoding::Png, None).map_err(Error::of_input)
    }

    /// Whether any pixel is less than opaque.
    pub fn has_transparency(&self) -> bool {
        has_transparency(&self.0)
    }

    pub(crate) fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// RGB from 0 to 1, over white.
    pub(crate) fn to_floats(&self) -> Image {
        let [width, height] = self.size();
        let shape = ImageShape { height, width, channels: 3 };
        Image { shape, values: over_white(&self.0).into_raw() }
    }

    pub(crate) fn new(image: impl Into<DynamicImage>) -> Self {
        Self(Arc::new(image.into()))
    }

    pub(crate) fn image(&self) -> DynamicImage {
        DynamicImage::clone(&self.0)
    }
}

impl fmt::Debug for Picture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Picture").field(&self.size()).finish()
    }
}
