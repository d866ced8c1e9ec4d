//! Pictures in prompts.
//!
//! A [`PictureReader`] resizes a picture into tiles on any thread. [`PromptPictures`] says where their
//! rows are in a prompt. The tower runs only when a step needs rows that its cache lacks, so a picture
//! within a cached prefix costs the device nothing.

mod find;
mod prompt;
mod tower;

use std::sync::Arc;

use quantmill_models::Architecture;
use quantmill_models::vision::{Layout, PictureTokens, Processor};
use quantmill_pictures::image::{DynamicImage, RgbImage};
use quantmill_pictures::opaque;
use quantmill_text::{PictureRun, PictureText};
use sha2::{Digest, Sha256};

pub use self::find::{projectors_beside, rank_projectors};
pub use self::prompt::PromptPictures;
pub(crate) use self::tower::CachedTower;
use crate::{Error, Result};

/// Prepares the pictures of one model.
#[derive(Clone, Debug)]
pub struct PictureReader {
    processor: Processor,
    has_mrope: bool,
    sees_both_ways: bool,
}

/// A picture that is ready for a prompt.
#[derive(Clone, Debug)]
pub struct Picture {
    /// What stands for it there. It has a run of rows for each tile.
    pub text: PictureText,
    tiles: Vec<Arc<Tile>>,
}

/// Pixels that go through the tower together.
pub(crate) struct Tile {
    pixels: RgbImage,
    /// Its cells down and across. Each becomes one row.
    grid: [usize; 2],
    /// SHA-256 of its size and its pixels.
    digest: [u8; 32],
}

impl PictureReader {
    pub(crate) fn new(architecture: &Architecture, processor: &Processor) -> Self {
        Self {
            processor: processor.clone(),
            has_mrope: architecture.has_mrope(),
            sees_both_ways: architecture.sees_pictures_both_ways(),
        }
    }

    /// What would stand for this picture in a prompt. That takes no resizing.
    pub fn text(&self, image: &DynamicImage) -> Result<PictureText> {
        self.layout(image).map(|layout| self.text_of(layout))
    }

    /// Lays a picture over white, and resizes it as the model's processor does.
    pub fn read(&self, image: DynamicImage) -> Result<Picture> {
        let layout = self.layout(&image)?;
        let tile = |pixels: RgbImage| {
            let grid =
                [pixels.height(), pixels.width()].map(|it| it as usize / self.processor.cell());
            let hash = Sha256::new().chain_update(pixels.width().to_le_bytes());
            let digest = hash.chain_update(pixels.as_raw()).finalize().into();
            Arc::new(Tile { pixels, grid, digest })
        };
        let tiles = self.processor.tiles(opaque(image), &layout).into_iter().map(tile).collect();
        Ok(Picture { text: self.text_of(layout), tiles })
    }

    /// The pictures of a prompt that was made from their texts, and has these runs.
    pub fn place(&self, pictures: &[Picture], runs: &[PictureRun]) -> PromptPictures {
        let tiles = runs.iter().map(|it| (it.start, pictures[it.picture].tiles[it.run].clone()));
        PromptPictures::new(tiles, self.has_mrope, self.sees_both_ways)
    }

    fn layout(&self, image: &DynamicImage) -> Result<Layout> {
        let size = [image.width(), image.height()].map(|side| side as usize);
        self.processor.layout(size).map_err(|error| Error::Request(error.to_string()))
    }

    fn text_of(&self, Layout { tiles, closing, .. }: Layout) -> PictureText {
        let PictureTokens { marker, placeholder, .. } = self.processor.tokens;
        PictureText { marker, placeholder, runs: tiles, closing }
    }
}

impl Tile {
    fn rows(&self) -> usize {
        self.grid[0] * self.grid[1]
    }
}

impl std::fmt::Debug for Tile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tile").field("grid", &self.grid).finish_non_exhaustive()
    }
}
