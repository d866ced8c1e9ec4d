//! Reads the images that a command is given.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result};
use quantmill::internal::pictures::image::{DynamicImage, guess_format};
use quantmill::internal::pictures::{MAX_PIXELS, decode};

/// A PNG, JPEG or WebP file, upright and in sRGB.
pub fn open(path: &Path) -> Result<DynamicImage> {
    let read = || {
        // The start is checked first, since a file of another kind may be huge.
        let (mut reader, mut file) = (BufReader::new(File::open(path)?), vec![]);
        quantmill::internal::files::check_genuine(reader.fill_buf()?)?;
        guess_format(reader.buffer())?;
        reader.read_to_end(&mut file)?;
        anyhow::Ok(decode(&file, MAX_PIXELS)?)
    };
    read().with_context(|| format!("cannot read {} as an image", path.display()))
}
