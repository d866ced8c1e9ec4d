//! Images and latents on the host.

use quantmill_graph::Grid;

use crate::{Error, Result};

/// Floats as `[height][width][channels]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    /// Its size.
    pub grid: Grid,
    /// As many as the grid has elements.
    pub values: Vec<f32>,
}

impl Image {
    /// One that has no values yet, but room for all. Activations can be many gigabytes.
    pub fn reserve(grid: Grid) -> Result<Self> {
        let Grid { height, width, channels } = grid;
        if ![height, width, channels].iter().all(|side| (1..=Grid::MAX_SIDE).contains(side)) {
            let most = Grid::MAX_SIDE;
            let problem = format!("{width}x{height}x{channels} has a side outside 1 to {most}");
            return Err(Error::Image(problem));
        }
        let mut values = vec![];
        values.try_reserve_exact(grid.elements()).map_err(|_| {
            Error::Image(format!("the host has no memory for {width}x{height}x{channels} floats"))
        })?;
        Ok(Self { grid, values })
    }

    /// One whose value at each row, column and channel is given by a function.
    pub fn from_fn(grid: Grid, value: impl Fn(usize, usize, usize) -> f32) -> Result<Self> {
        let mut image = Self::reserve(grid)?;
        for (y, x) in (0..grid.height).flat_map(|y| (0..grid.width).map(move |x| (y, x))) {
            image.values.extend((0..grid.channels).map(|channel| value(y, x, channel)));
        }
        Ok(image)
    }

    /// From `[channels][height][width]`, as PyTorch has it.
    pub fn from_planes(grid: Grid, planes: &[f32]) -> Result<Self> {
        Self::from_fn(grid, |y, x, channel| planes[(channel * grid.height + y) * grid.width + x])
    }

    /// Its values as `[channels][height][width]`.
    pub fn planes(&self) -> impl Iterator<Item = f32> {
        let channels = self.grid.channels;
        (0..channels).flat_map(move |first| self.values[first..].iter().step_by(channels).copied())
    }

    /// One value.
    pub fn at(&self, y: usize, x: usize, channel: usize) -> f32 {
        self.values[(y * self.grid.width + x) * self.grid.channels + channel]
    }

    /// The values of some whole rows.
    pub fn rows(&self, first: usize, count: usize) -> &[f32] {
        let row = self.grid.width * self.grid.channels;
        &self.values[first * row..][..count * row]
    }

    /// A rectangle of it. Past its bottom and right, the edge repeats.
    pub fn region(&self, [top, left]: [usize; 2], [height, width]: [usize; 2]) -> Result<Self> {
        let (last_y, last_x) = (self.grid.height - 1, self.grid.width - 1);
        Self::from_fn(Grid { height, width, ..self.grid }, |y, x, channel| {
            self.at((top + y).min(last_y), (left + x).min(last_x), channel)
        })
    }
}
