//! Finds the drafting model of a target: in the target's own files, or in others.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use quantmill_files::ModelFiles;
use quantmill_models::Error::Mismatch;
use quantmill_text::Tokenizer;

use crate::{Draft, EngineBuilder, Error, Result};

/// llama.cpp's converter starts the name of a drafter's file with this, and its model's follows.
const PREFIX: &str = "mtp-";

/// Models of one family may differ in a few control tokens: up to one token in this many.
const TOKENS_PER_DIFFERENCE: usize = 100;

impl EngineBuilder {
    /// Makes the model at `path` the drafter: an MTP block alone, Gemma 4's drafter, or a smaller
    /// model with the same vocabulary.
    pub fn add_drafter(&mut self, path: &Path) -> Result<()> {
        let mut add = || -> Result<()> {
            let files = ModelFiles::open(path)?;
            // A drafter's files need no tokenizer.
            if let (Ok(theirs), Ok(ours)) = (Tokenizer::of(&files), self.tokenizer()) {
                check_tokens(&theirs, &ours)?;
            }
            Ok(self.blueprint.add_drafter(&files)?)
        };
        add().map_err(|error| Error::Drafter { path: path.into(), error: error.into() })
    }

    /// If `draft` wants a drafter and none has been added, takes the MTP block of the model's own
    /// files, or else the first of the files from `elsewhere` that fits. With [`Draft::Auto`] there
    /// need be none, and the result is a warning for the user if one cannot be used.
    pub fn find_drafter(
        &mut self,
        draft: Draft,
        elsewhere: impl FnOnce() -> Vec<PathBuf>,
    ) -> Result<Option<String>> {
        if !matches!(draft, Draft::Auto | Draft::Model) || self.blueprint.drafter.is_some() {
            return Ok(None);
        }
        let mut error = self.blueprint.add_own_drafter(&self.files).err().map(Error::from);
        let may_be_apart = matches!(self.files, ModelFiles::Gguf(_))
            && self.blueprint.published_drafter().is_some();
        if may_be_apart && self.blueprint.drafter.is_none() {
            for path in elsewhere() {
                let Err(refusal) = self.add_drafter(&path) else { break };
                // A folder may have the drafters of other models.
                if draft == Draft::Model || !is_for_another_model(&refusal) {
                    error = error.or(Some(refusal));
                }
            }
        }
        match draft {
            _ if self.blueprint.drafter.is_some() => Ok(None),
            Draft::Model => Err(error.unwrap_or(Error::NoDrafter)),
            _ => Ok(error.map(|it| format!("the drafter is unusable, so n-grams draft: {it}"))),
        }
    }
}

/// The files `mtp-*.gguf` in the folder of the file `model`, likeliest to be its drafter first.
pub fn drafters_beside(model: &Path) -> Vec<PathBuf> {
    ranked_beside(model, rank_drafters)
}

/// The files in the folder of the file `model` that `rank` picks by their names, in its order.
pub(crate) fn ranked_beside(
    model: &Path,
    rank: for<'a> fn(&str, &'a [String]) -> Vec<&'a str>,
) -> Vec<PathBuf> {
    let folder = model.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let names = Vec::from_iter(names.filter(|name| !name.starts_with('.')));
    let ranked = rank(&model.file_name().unwrap_or_default().to_string_lossy(), &names);
    ranked.into_iter().map(|name| folder.join(name)).collect()
}

/// Those of `files` that are called `mtp-*.gguf`, in the order of how much of the name of `model`
/// follows that prefix. Folders, which end in `/`, play no part. On a tie, Q8_0 comes first.
pub fn rank_drafters<'a>(model: &str, files: &'a [String]) -> Vec<&'a str> {
    let name = |file: &str| file.rsplit('/').next().unwrap_or(file).to_lowercase();
    let model = name(model);
    let rank = |file: &'a String| {
        let name = name(file);
        let rest = name.strip_prefix(PREFIX)?.strip_suffix(".gguf")?;
        let shared = rest.bytes().zip(model.bytes()).take_while(|(a, b)| a == b).count();
        Some((Reverse(shared), !rest.contains("q8_0"), file.as_str()))
    };
    let mut ranked = Vec::from_iter(files.iter().filter_map(rank));
    ranked.sort();
    ranked.into_iter().map(|(.., file)| file).collect()
}

fn is_for_another_model(error: &Error) -> bool {
    matches!(error, Error::Drafter { error, .. } if matches!(**error, Error::Model(Mismatch(_))))
}

fn check_tokens(theirs: &Tokenizer, ours: &Tokenizer) -> Result<()> {
    let shared = theirs.vocab_size().min(ours.vocab_size());
    let differ = |&id: &u32| theirs.token_bytes(id) != ours.token_bytes(id);
    let count = (0..shared as u32).filter(differ).count();
    if count * TOKENS_PER_DIFFERENCE > shared {
        let problem = format!("{count} of its {shared} tokens differ from the model's");
        return Err(Mismatch(problem).into());
    }
    Ok(())
}
