//! The flags of speculative decoding, which `run`, `serve` and `bench` share.

use quantmill_engine::{Draft, EngineConfig};

#[derive(clap::Args)]
pub struct DraftFlags {
    /// Speculative decoding: auto, off, or ngram to draft from the context whenever it repeats
    /// [default: auto, and off in bench]
    #[arg(long, value_name = "SOURCE", value_parser = source)]
    draft: Option<Draft>,
    /// The most tokens that a completion drafts for one step
    #[arg(long, value_name = "N", value_parser = count)]
    #[arg(default_value_t = EngineConfig::DEFAULT_DRAFT_TOKENS)]
    draft_tokens: usize,
}

impl DraftFlags {
    /// `config` with these flags, and with `default` if there is no `--draft`.
    pub fn apply(&self, config: EngineConfig, default: Draft) -> EngineConfig {
        EngineConfig {
            draft: self.draft.unwrap_or(default),
            draft_tokens: self.draft_tokens,
            ..config
        }
    }
}

fn source(name: &str) -> Result<Draft, &'static str> {
    match name {
        "auto" => Ok(Draft::Auto),
        "off" => Ok(Draft::Off),
        "ngram" => Ok(Draft::Ngram),
        _ => Err("it is auto, off or ngram"),
    }
}

fn count(text: &str) -> Result<usize, String> {
    let most = EngineConfig::MAX_DRAFT_TOKENS;
    let count = text.parse().ok().filter(|&count| count <= most);
    count.ok_or_else(|| format!("it is a count from 0 to {most}"))
}
