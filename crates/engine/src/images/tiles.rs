//! MiniMax-H3's overlapping tiles. Each tile has its own norm statistics, so the tiling changes the
//! result and must match the reference's.

use quantmill_graph::ImageShape;
use quantmill_models::autoencoder::{Autoencoder, Image};

use crate::Result;

/// How one image is cut.
pub struct Tiling {
    /// The size of every tile.
    pub tile: ImageShape,
    rows: Axis,
    columns: Axis,
    /// Pixels along a side for each latent.
    factor: usize,
}

/// The tiles along one side, measured in latents.
struct Axis {
    starts: Vec<usize>,
    side: usize,
}

impl Tiling {
    /// The tiling of an image from [`Autoencoder::prepare`], or `None` if the model uses no tiles.
    pub fn of(model: &Autoencoder, shape: ImageShape) -> Option<Self> {
        let factor = model.factor;
        let [side, overlap] = model.tiling()?.map(|pixels| pixels / factor);
        let [rows, columns] =
            [shape.height, shape.width].map(|it| Axis::new(it / factor, side, overlap));
        let tile = ImageShape { height: rows.side * factor, width: columns.side * factor, ..shape };
        Some(Self { tile, rows, columns, factor })
    }

    pub fn count(&self) -> usize {
        self.rows.starts.len() * self.columns.starts.len()
    }

    /// The tiles, row after row.
    pub fn cut(&self, image: &Image) -> Result<Vec<Image>> {
        let size = [self.tile.height, self.tile.width];
        let corners =
            self.rows.starts.iter().flat_map(|&y| self.columns.starts.iter().map(move |&x| [y, x]));
        corners.map(|corner| Ok(image.region(corner.map(|it| it * self.factor), size)?)).collect()
    }

    /// Blends each tile's output linearly with the tile above, then with the tile to its left. Both
    /// neighbours are read unblended.
    pub fn join(&self, tiles: &[Image]) -> Result<Image> {
        let (rows, columns) = (&self.rows, &self.columns);
        let shape = ImageShape { height: rows.length(), width: columns.length(), ..tiles[0].shape };
        Ok(Image::from_fn(shape, |y, x, channel| {
            let at = |row: usize, column: usize| {
                let tile = &tiles[row * columns.starts.len() + column];
                tile.at(y - rows.starts[row], x - columns.starts[column], channel)
            };
            let ((row, row_blend), (column, column_blend)) = (rows.locate(y), columns.locate(x));
            let mut value = at(row, column);
            if let Some(weight) = row_blend {
                value = (1.0 - weight) * at(row - 1, column) + weight * value;
            }
            if let Some(weight) = column_blend {
                value = (1.0 - weight) * at(row, column - 1) + weight * value;
            }
            value
        })?)
    }
}

impl Axis {
    /// The fewest tiles that cover `length`. Any surplus is spread evenly over the overlaps.
    fn new(length: usize, side: usize, overlap: usize) -> Self {
        let gaps = length.saturating_sub(side).div_ceil(side - overlap);
        let surplus = (side + gaps * (side - overlap)).saturating_sub(length);
        let mut starts = vec![0];
        for gap in 0..gaps {
            let share = surplus / gaps + usize::from(gap < surplus % gaps);
            starts.push(starts[gap] + side - overlap - share);
        }
        Self { starts, side: side.min(length) }
    }

    fn length(&self) -> usize {
        self.starts[self.starts.len() - 1] + self.side
    }

    /// The last tile that covers a position, and its blend weight if the tile before covers it too.
    fn locate(&self, position: usize) -> (usize, Option<f32>) {
        let tile = self.starts.partition_point(|&start| start <= position) - 1;
        let overlap = tile
            .checked_sub(1)
            .map_or(0, |before| self.starts[before] + self.side - self.starts[tile]);
        let within = position - self.starts[tile];
        (tile, (within < overlap).then(|| within as f32 / overlap as f32))
    }
}

#[cfg(test)]
mod tests {
    use super::Axis;

    #[test]
    fn tiles_start_where_the_model_puts_them() {
        for (pixels, starts) in [
            (32, &[0][..]),
            (256, &[0]),
            (288, &[0, 32]),
            (464, &[0, 96, 208]),
            (512, &[0, 128, 256]),
            (1024, &[0, 192, 384, 576, 768]),
        ] {
            let axis = Axis::new(pixels / 16, 16, 4);
            assert_eq!(Vec::from_iter(axis.starts.iter().map(|start| 16 * start)), starts);
            assert_eq!(16 * axis.length(), pixels);
        }
    }
}
