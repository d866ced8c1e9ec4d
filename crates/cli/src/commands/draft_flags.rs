//! The flags of speculative decoding, which `run`, `serve` and `bench` share.

use std::path::Path;

use anyhow::Result;
use quantmill::internal::engine::{Draft, EngineBuilder, EngineConfig};

use crate::hub::{self, Need};
use crate::model::ModelArg;
use crate::output::note;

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
    model: Option<String>,
}

impl DraftFlags {
    /// What `--draft` asks for, if it is there.
    pub fn draft(&self) -> Option<Draft> {
        self.draft.as_ref().map(|source| source.draft)
    }

    /// These flags for a further model, which a drafter that they ask for would not fit.
    pub fn without_drafter(&self) -> Self {
        Self { draft: self.draft.clone().filter(|source| source.draft != Draft::Model), ..*self }
    }

    /// Gives `builder` the drafter that these flags call for, with `default` if there is no
    /// `--draft`. `target` is the model that it has opened.
    pub fn add_drafter(
        &self,
        builder: &mut EngineBuilder,
        target: &ModelArg,
        default: Draft,
    ) -> Result<()> {
        if let Some(Source { model: Some(model), .. }) = &self.draft {
            builder.add_drafter(&hub::resolve(model, Need::Model)?)?;
        }
        let elsewhere = || hub::drafters_of(&target.model);
        let warning = builder.find_drafter(self.draft().unwrap_or(default), elsewhere)?;
        warning.into_iter().for_each(|warning| note(format_args!("warning: {warning}")));
        Ok(())
    }

    /// `config` with these flags, and with `default` if there is no `--draft`.
    pub fn apply(&self, config: EngineConfig, default: Draft) -> EngineConfig {
        let draft = self.draft().unwrap_or(default);
        EngineConfig { draft, draft_tokens: self.draft_tokens, ..config }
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
    let most = EngineConfig::MAX_DRAFT_TOKENS;
    let count = text.parse().ok().filter(|&count| count <= most);
    count.ok_or_else(|| format!("it is a count from 0 to {most}"))
}
