//! The flags of speculative decoding, which `run`, `serve` and `bench` share.

use std::path::{Path, PathBuf};

use quantmill::{Draft, ModelOptions};

#[derive(clap::Args)]
pub struct DraftFlags {
    /// Speculative decoding: auto; off; ngram, from the context; mtp, with the model's own drafter;
    /// or the path or hub id of a drafter or a smaller model [default: auto, and off in bench]
    #[arg(long, value_name = "SOURCE", value_parser = source)]
    draft: Option<Source>,
    /// The most tokens that a completion drafts for one step; with mtp or a model, always so many
    /// [default: 7, and 4 in a recurrent model]
    #[arg(long, value_name = "N", value_parser = count)]
    draft_tokens: Option<usize>,
}

#[derive(Clone)]
struct Source {
    draft: Draft,
    /// The path or hub id of a drafter that was named.
    model: Option<PathBuf>,
}

impl DraftFlags {
    /// These flags for a further model, which a drafter that they ask for would not fit.
    pub fn without_drafter(&self) -> Self {
        Self { draft: self.draft.clone().filter(|source| source.draft != Draft::Model), ..*self }
    }

    /// Without `--draft`, the options keep their own.
    pub fn apply(&self, options: &mut ModelOptions) {
        if let Some(source) = self.draft.clone() {
            (options.draft, options.draft_model) = (source.draft, source.model);
        }
        options.draft_tokens = self.draft_tokens;
    }
}

fn source(name: &str) -> Result<Source, &'static str> {
    let (draft, model) = match name {
        "auto" => (Draft::Auto, None),
        "off" => (Draft::Off, None),
        "ngram" => (Draft::Ngram, None),
        "mtp" => (Draft::Model, None),
        _ if name.contains('/') || Path::new(name).exists() => (Draft::Model, Some(name.into())),
        _ => return Err("it is auto, off, ngram, mtp, or a model's path or hub id"),
    };
    Ok(Source { draft, model })
}

fn count(text: &str) -> Result<usize, String> {
    let most = ModelOptions::MAX_DRAFT_TOKENS;
    let count = text.parse().ok().filter(|&count| count <= most);
    count.ok_or_else(|| format!("it is a count from 0 to {most}"))
}
