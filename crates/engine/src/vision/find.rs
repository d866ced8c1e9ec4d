//! Finds the vision tower of a model: in its own files, or in an `mmproj` file.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use quantmill_files::ModelFiles;
use quantmill_models::Error::Mismatch;
use quantmill_models::vision::has_tower;

use super::PictureReader;
use crate::drafts::ranked_beside;
use crate::{EngineBuilder, Error, Result};

impl EngineBuilder {
    /// Lets the model read pictures with the tower at `path`: an `mmproj` file, or a checkpoint.
    /// `most_tokens` bounds the rows of a picture, as far as the tower has a choice of sizes.
    pub fn add_tower(&mut self, path: &Path, most_tokens: Option<usize>) -> Result<()> {
        let mut add = || -> Result<()> {
            Ok(self.blueprint.add_tower(&self.files, &ModelFiles::open(path)?, most_tokens)?)
        };
        add().map_err(|error| Error::Tower { path: path.into(), error: error.into() })
    }

    /// Adds the tower of the model's own files, or else the first of the files from `elsewhere` that
    /// fits, and returns that file. There need be none. After an error the model still reads text.
    pub fn find_tower(
        &mut self,
        most_tokens: Option<usize>,
        elsewhere: impl FnOnce() -> Vec<PathBuf>,
    ) -> Result<Option<PathBuf>> {
        if has_tower(&self.files) {
            self.blueprint.add_tower(&self.files, &self.files, most_tokens)?;
            return Ok(None);
        }
        if !matches!(self.files, ModelFiles::Gguf(_)) || !self.blueprint.may_have_tower() {
            return Ok(None);
        }
        let mut first_error = None;
        for path in elsewhere() {
            match self.add_tower(&path, most_tokens) {
                Ok(()) => return Ok(Some(path)),
                // A folder may have the towers of other models.
                Err(Error::Tower { error, .. }) if matches!(*error, Error::Model(Mismatch(_))) => {}
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        first_error.map_or(Ok(None), Err)
    }

    /// What prepares its pictures, if it has a tower.
    pub fn picture_reader(&self) -> Option<PictureReader> {
        let tower = self.blueprint.tower.as_ref()?;
        Some(PictureReader::new(&self.blueprint.architecture, &tower.processor))
    }
}

/// The `mmproj` files in the folder of the file `model`, likeliest to be its own first.
pub fn projectors_beside(model: &Path) -> Vec<PathBuf> {
    ranked_beside(model, rank_projectors)
}

/// The GGUF files with `mmproj` in their names, in the order of how much of the name of `model` the
/// rest starts with. Folders play no part. On a tie, F16 comes first, then BF16, then Q8_0.
pub fn rank_projectors<'a>(model: &str, files: &'a [String]) -> Vec<&'a str> {
    let name = |file: &str| file.rsplit('/').next().unwrap_or(file).to_lowercase();
    let model = name(model);
    let rank = |file: &'a String| {
        let name = name(file);
        let stem = name.strip_suffix(".gguf").filter(|stem| stem.contains("mmproj"))?;
        // The type is no part of the likeness, so a Q8_0 model does not prefer a Q8_0 tower.
        let (rest, kind) = stem.rsplit_once(['-', '.']).unwrap_or((stem, ""));
        let rest = rest.trim_start_matches("mmproj").trim_start_matches(['-', '_', '.']);
        let shared = rest.bytes().zip(model.bytes()).take_while(|(a, b)| a == b).count();
        let preference = ["q8_0", "bf16", "f16"].iter().position(|&it| it == kind);
        Some((Reverse((shared, preference)), file.as_str()))
    };
    let mut ranked = Vec::from_iter(files.iter().filter_map(rank));
    ranked.sort();
    ranked.into_iter().map(|(_, file)| file).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tower_with_the_models_name_comes_first_and_then_f16() {
        let expected = [
            "mmproj-Qwen3.6-27B-f16.gguf",
            "mmproj-Qwen3.6-27B-Q8_0.gguf",
            "Qwen3.5-27B.mmproj-f16.gguf",
            "mmproj-F16.gguf",
            "mmproj-BF16.gguf",
            "mmproj-F32.gguf",
        ];
        let others = ["Qwen3.6-27B-Q8_0.gguf", "mmproj.md"];
        let files = Vec::from_iter(expected.iter().rev().chain(&others).map(|&it| it.to_owned()));
        assert_eq!(rank_projectors("Q8_0/Qwen3.6-27B-Q8_0.gguf", &files), expected);
    }
}
