//! Images and latents on the host.

use quantmill_graph::ImageShape;
use rayon::prelude::*;

use crate::{Error, Result};

/// Floats as `[height][width][channels]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    /// Its size.
    pub shape: ImageShape,
    /// Its `shape.elements()` values.
    pub values: Vec<f32>,
}

impl Image {
    /// An empty image with capacity for all its values. Activations can take many gigabytes, so a
    /// failed allocation is an error and not an abort.
    pub fn reserve(shape: ImageShape) -> Result<Self> {
        let ImageShape { height, width, channels } = shape;
        if ![height, width, channels].iter().all(|side| (1..=ImageShape::MAX_SIDE).contains(side)) {
            let max = ImageShape::MAX_SIDE;
            let problem = format!("{width}x{height}x{channels} has a side outside 1 to {max}");
            return Err(Error::Image(problem));
        }
        let mut values = vec![];
        values.try_reserve_exact(shape.elements()).map_err(|_| {
            Error::Image(format!("the host has no memory for {width}x{height}x{channels} floats"))
        })?;
        Ok(Self { shape, values })
    }

    /// An image whose value at each row, column and channel is given by a function.
    pub fn from_fn(
        shape: ImageShape,
        value: impl Fn(usize, usize, usize) -> f32 + Sync,
    ) -> Result<Self> {
        let mut image = Self::reserve(shape)?;
        image.values.resize(shape.elements(), 0.0);
        image.values.par_chunks_mut(shape.width * shape.channels).enumerate().for_each(
            |(y, row)| {
                for (x, pixel) in row.chunks_mut(shape.channels).enumerate() {
                    pixel
                        .iter_mut()
                        .enumerate()
                        .for_each(|(channel, to)| *to = value(y, x, channel));
                }
            },
        );
        Ok(image)
    }

    /// From `[channels][height][width]`, as PyTorch has it.
    pub fn from_planes(shape: ImageShape, planes: &[f32]) -> Result<Self> {
        Self::from_fn(shape, |y, x, channel| planes[(channel * shape.height + y) * shape.width + x])
    }

    /// Its values as `[channels][height][width]`.
    pub fn planes(&self) -> impl Iterator<Item = f32> {
        let channels = self.shape.channels;
        (0..channels).flat_map(move |first| self.values[first..].iter().step_by(channels).copied())
    }

    /// Whether no value is infinite or NaN.
    pub fn is_finite(&self) -> bool {
        // A fold, since `all` stops early and so is not vectorised.
        let is_finite = |run: &[f32]| run.iter().fold(true, |all, value| all & value.is_finite());
        self.values.par_chunks(1 << 16).all(is_finite)
    }

    /// One value.
    pub fn at(&self, y: usize, x: usize, channel: usize) -> f32 {
        self.values[(y * self.shape.width + x) * self.shape.channels + channel]
    }

    /// The values of some whole rows.
    pub fn rows(&self, first: usize, count: usize) -> &[f32] {
        let row = self.shape.width * self.shape.channels;
        &self.values[first * row..][..count * row]
    }

    /// A rectangular crop. Where it extends past the bottom or the right, the edge pixels repeat.
    pub fn region(&self, [top, left]: [usize; 2], [height, width]: [usize; 2]) -> Result<Self> {
        let (last_y, last_x) = (self.shape.height - 1, self.shape.width - 1);
        Self::from_fn(ImageShape { height, width, ..self.shape }, |y, x, channel| {
            self.at((top + y).min(last_y), (left + x).min(last_x), channel)
        })
    }
}
