//! PNG, JPEG and WebP files. Internal to quantmill: use the `quantmill` crate.

#![forbid(unsafe_code)]

mod colour;
mod decode;
mod encode;
mod resize;

pub use decode::{MAX_PIXELS, decode};
pub use encode::{Encoding, encode};
pub use image;
pub use resize::{Filter, resize};

use image::{DynamicImage, Rgb, Rgb32FImage, RgbImage, Rgba};

/// The result of reading or writing an image.
pub type Result<T> = std::result::Result<T, Error>;

/// Why an image cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error("the file is cut short; fetch or save it again")]
    CutShort,
    #[error(
        "it is {width}x{height}, and the limit is {max_pixels} pixels and {} along a side",
        decode::MAX_SIDE
    )]
    TooLarge { width: u32, height: u32, max_pixels: u64 },
    #[error("its colour profile cannot be applied; convert it to sRGB: {0}")]
    Profile(#[from] moxcms::CmsError),
    #[error("{0}")]
    Codec(String),
}

impl From<image::ImageError> for Error {
    fn from(error: image::ImageError) -> Self {
        match error {
            image::ImageError::IoError(io) if io.kind() == std::io::ErrorKind::UnexpectedEof => {
                Self::CutShort
            }
            other => Self::Codec(other.to_string()),
        }
    }
}

/// An image as RGB from 0 to 1, with its transparent parts laid over white.
pub fn over_white(image: &DynamicImage) -> Rgb32FImage {
    let mut flat = Rgb32FImage::new(image.width(), image.height());
    // A row at a time, so that there is no second copy of the whole in floats.
    for (row, y) in flat.rows_mut().zip(0..) {
        let given = image.crop_imm(0, y, image.width(), 1).into_rgba32f();
        for (pixel, &Rgba([colours @ .., alpha])) in row.zip(given.pixels()) {
            *pixel = Rgb(colours.map(|colour| alpha * colour + (1.0 - alpha)));
        }
    }
    flat
}

/// The same in 8 bits.
pub fn opaque(image: DynamicImage) -> RgbImage {
    if !image.has_alpha() {
        return image.into_rgb8();
    }
    let given = image.into_rgba8();
    RgbImage::from_fn(given.width(), given.height(), |x, y| {
        let [colours @ .., alpha] = given[(x, y)].0.map(u32::from);
        Rgb(colours.map(|colour| ((alpha * colour + (255 - alpha) * 255 + 127) / 255) as u8))
    })
}

/// Whether any pixel is less than opaque.
pub fn has_transparency(image: &DynamicImage) -> bool {
    use image::GenericImageView;
    image.has_alpha() && image.pixels().any(|(_, _, Rgba([.., alpha]))| alpha < u8::MAX)
}
