//! Images and latents on the host.

use quantmill_graph::ImageShape;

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
    pub fn from_fn(shape: ImageShape, value: impl Fn(usize, usize, usize) -> f32) -> Result<Self> {
        let mut image = Self::reserve(shape)?;
        for (y, x) in (0..shape.height).flat_map(|y| (0..shape.width).map(move |x| (y, x))) {
            image.values.extend((0..shape.channels).map(|channel| value(y, x, channel)));
        }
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
