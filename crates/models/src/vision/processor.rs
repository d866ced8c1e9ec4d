//! What a model's processor in transformers does to a picture: the sizes that it gives it, and the
//! text that it puts around its rows.
//!
//! A *cell* is the square of pixels that becomes one row of the decoder's prompt. A *tile* is a grid
//! of cells that goes through the tower by itself. Most pictures are one tile.

use quantmill_pictures::image::{RgbImage, imageops};
use quantmill_pictures::{Filter, resize};

use crate::{Error, Result};

/// Qwen's processor allows 16,384 cells, whose 65,536 patches would take gigabytes of scratch.
const DEFAULT_MOST_CELLS: usize = 4096;
/// The counts of cells that Gemma 4 was trained on.
const BUDGETS: [usize; 5] = [70, 140, 280, 560, 1120];
/// Qwen's processor refuses a picture whose sides differ by a larger factor.
const MAX_ASPECT: usize = 200;

/// How one model takes pictures.
#[derive(Clone, Debug)]
pub struct Processor {
    pub(super) resizing: Resizing,
    pub(super) filter: Filter,
    /// The side of a patch in pixels, and of a cell in patches.
    pub(super) patch: usize,
    pub(super) merge: usize,
    /// A sample from 0 to 1 becomes `(sample - mean) / deviation`, channel by channel.
    pub(super) mean: [f32; 3],
    pub(super) deviation: [f32; 3],
    /// Whether a patch lists one channel after another, and not one pixel after another.
    pub(super) channels_first: bool,
    /// The text that stands for a picture.
    pub tokens: PictureTokens,
}

/// The control tokens of a picture, as text.
#[derive(Clone, Copy, Debug)]
pub struct PictureTokens {
    /// What the chat template writes for a picture.
    pub marker: &'static str,
    /// What stands for each of its rows.
    pub placeholder: &'static str,
    pub(super) opening: &'static str,
    pub(super) closing: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub enum Resizing {
    /// To a square with this side.
    Square(usize),
    /// The longer side to `longest` pixels, and then into squares of `side`, unless `splits` is off.
    /// The whole picture follows as one more square.
    Tiles { side: usize, longest: usize, splits: bool },
    /// To the nearest whole cells, unless their count would be outside these bounds.
    Area { least: usize, most: usize },
    /// Up or down, to nearly this many cells.
    Budget(usize),
}

/// What becomes of a picture of one size.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The widths and heights that it is resized to, one after another.
    sizes: Vec<[usize; 2]>,
    /// The text before each tile, and its count of cells.
    pub tiles: Vec<(String, usize)>,
    /// The text after the last tile.
    pub closing: &'static str,
}

impl Processor {
    /// The side of a cell, in pixels.
    pub fn cell(&self) -> usize {
        self.patch * self.merge
    }

    /// The most cells in a tile. A very thin picture can have a few more under [`Resizing::Area`].
    pub(super) fn most_cells(&self) -> usize {
        match self.resizing {
            Resizing::Square(side) | Resizing::Tiles { side, .. } => (side / self.cell()).pow(2),
            Resizing::Area { most, .. } | Resizing::Budget(most) => most,
        }
    }

    /// Keeps pictures within this many cells, as far as the model has a choice of sizes.
    pub(super) fn limit(&mut self, cells: Option<usize>) {
        let of_tile = self.most_cells();
        match (&mut self.resizing, cells) {
            (Resizing::Area { least, most }, _) => {
                *most = cells.unwrap_or(DEFAULT_MOST_CELLS).min(*most);
                *least = (*least).min(*most);
            }
            (Resizing::Budget(budget), Some(cells)) => {
                *budget = BUDGETS.into_iter().rfind(|&it| it <= cells).unwrap_or(BUDGETS[0]);
            }
            (Resizing::Tiles { side, longest, .. }, Some(cells)) => {
                let across = (cells / of_tile).saturating_sub(1).isqrt().max(1);
                *longest = across.saturating_mul(*side).min(*longest);
            }
            _ => {}
        }
    }

    /// Plans a picture of this width and height.
    pub fn layout(&self, size: [usize; 2]) -> Result<Layout> {
        let (cell, PictureTokens { opening, closing, .. }) = (self.cell(), self.tokens);
        let grid = match self.resizing {
            _ if size.contains(&0) => return Err(Error::Image("it has no pixels".into())),
            Resizing::Square(side) | Resizing::Tiles { side, .. } => [side / cell; 2],
            Resizing::Area { least, most } => grid_within(size, cell, [least, most])?,
            Resizing::Budget(cells) => grid_of_budget(size, cell, cells),
        };
        let (mut sizes, mut tiles, cells) = (vec![], vec![], grid[0] * grid[1]);
        let mut text = String::new();
        if let Resizing::Tiles { side, longest, splits } = self.resizing {
            let scaled = with_longer_side(size, longest, |other| other.next_multiple_of(2));
            sizes.push(scaled);
            let longer = scaled[0].max(scaled[1]).next_multiple_of(side);
            if splits && longer > side {
                let whole = with_longer_side(scaled, longer, |it| it.max(1).next_multiple_of(side));
                sizes.push(whole);
                for row in 1..=whole[1] / side {
                    for column in 1..=whole[0] / side {
                        let before = std::mem::take(&mut text);
                        tiles.push((format!("{before}{closing}<row_{row}_col_{column}>"), cells));
                    }
                    text.push('\n');
                }
                text.push('\n');
            }
        }
        sizes.push(grid.map(|count| count * cell));
        tiles.push((text + opening, cells));
        Ok(Layout { sizes, tiles, closing })
    }

    /// The pixels of each of a layout's tiles.
    pub fn tiles(&self, mut image: RgbImage, layout: &Layout) -> Vec<RgbImage> {
        let (&last, earlier) = layout.sizes.split_last().expect("a layout has a size");
        earlier.iter().for_each(|&size| image = resize(&image, size, self.filter));
        let (side, across) = (last[0] as u32, image.width() / last[0] as u32);
        let crop = |index| {
            let (x, y) = (index % across * side, index / across * side);
            imageops::crop_imm(&image, x, y, side, side).to_image()
        };
        let crops = (0..layout.tiles.len() as u32 - 1).map(crop);
        crops.chain([resize(&image, last, self.filter)]).collect()
    }

    /// The row and column of each patch of a tile. Those of a cell follow one another.
    pub(super) fn patches(&self, tile: &RgbImage) -> impl Iterator<Item = [usize; 2]> + use<> {
        let (merge, across) = (self.merge, tile.width() as usize / self.cell());
        (0..tile.len() / 3 / self.patch.pow(2)).map(move |index| {
            let (cell, within) = (index / (merge * merge), index % (merge * merge));
            [cell / across * merge + within / merge, cell % across * merge + within % merge]
        })
    }

    /// Appends the normalised samples of each patch of a tile.
    pub(super) fn write_patches(&self, tile: &RgbImage, out: &mut Vec<f32>) {
        let levels = [0, 1, 2].map(|channel| {
            let (mean, deviation) = (self.mean[channel], self.deviation[channel]);
            std::array::from_fn::<_, 256, _>(|level| (level as f32 / 255.0 - mean) / deviation)
        });
        let (side, width) = (self.patch, tile.width() as usize);
        let (pixels, area) = (tile.as_chunks::<3>().0, side * side);
        let (pixel_stride, channel_stride) = if self.channels_first { (1, area) } else { (3, 1) };
        for [row, column] in self.patches(tile) {
            let start = out.len();
            out.resize(start + 3 * area, 0.0);
            let lines = pixels[(row * width + column) * side..].chunks(width).take(side);
            for (index, pixel) in lines.flat_map(|line| &line[..side]).enumerate() {
                for (channel, &sample) in pixel.iter().enumerate() {
                    out[start + index * pixel_stride + channel * channel_stride] =
                        levels[channel][usize::from(sample)];
                }
            }
        }
    }
}

/// A size of the same shape whose longer side is `longer`. The other is rounded down, then adjusted.
fn with_longer_side(
    size: [usize; 2],
    longer: usize,
    adjust: impl Fn(usize) -> usize,
) -> [usize; 2] {
    let (aspect, adjust) = (size[0] as f64 / size[1] as f64, |it: f64| adjust(it as usize).max(1));
    match size[0] >= size[1] {
        true => [longer, adjust(longer as f64 / aspect)],
        false => [adjust(longer as f64 * aspect), longer],
    }
}

/// The cells across and down under [`Resizing::Area`].
fn grid_within(size: [usize; 2], cell: usize, [least, most]: [usize; 2]) -> Result<[usize; 2]> {
    let [width, height] = size;
    if width.max(height) > MAX_ASPECT * width.min(height) {
        return Err(Error::Image(format!(
            "it is {width}x{height}, and this model takes no side over {MAX_ASPECT} times the other"
        )));
    }
    let (sides, pixels) = (size.map(|side| side as f64), (width * height) as f64);
    let (area_of, cell) = (|cells: usize| (cells * cell * cell) as f64, cell as f64);
    let nearest = sides.map(|side| (side / cell).round_ties_even());
    let grid = match (nearest[0] * nearest[1]) as usize {
        cells if cells > most => {
            sides.map(|side| (side / (pixels / area_of(most)).sqrt() / cell).floor().max(1.0))
        }
        cells if cells < least => {
            sides.map(|side| (side * (area_of(least) / pixels).sqrt() / cell).ceil())
        }
        _ => nearest,
    };
    Ok(grid.map(|count| count as usize))
}

/// The cells across and down under [`Resizing::Budget`].
fn grid_of_budget([width, height]: [usize; 2], cell: usize, cells: usize) -> [usize; 2] {
    let factor = ((cells * cell * cell) as f64 / (width * height) as f64).sqrt();
    match [width, height].map(|side| (factor * side as f64 / cell as f64) as usize) {
        [_, 0] => [(width / height).clamp(1, cells), 1],
        [0, _] => [1, (height / width).clamp(1, cells)],
        grid => grid,
    }
}
