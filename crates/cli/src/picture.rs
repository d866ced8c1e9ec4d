//! Reads the images that a command is given.

use std::path::Path;

use anyhow::Result;
use quantmill::Picture;
use quantmill::internal::pictures::image::DynamicImage;

/// A PNG, JPEG or WebP file, upright and in sRGB.
pub fn open(path: &Path) -> Result<DynamicImage> {
    Ok(Picture::open(path)?.into_image())
}
