//! `quantmill tokenize`

use std::path::PathBuf;

use anyhow::{Context, Result};
use quantmill::Tokenizer;
use serde_json::json;

use crate::model::ModelArg;
use crate::output::warn;
use crate::{Common, input, progress};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quantmill tokenize model.gguf -p \"Hello world\"
  quantmill tokenize model.gguf --chat chat.json")]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The text [default: stdin, byte for byte]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Add no BOS token, and read special tokens as text
    #[arg(long)]
    plain: bool,
    /// Render {"messages": [...], "tools": [...]} with the generation prompt
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "plain"])]
    chat: Option<PathBuf>,
    /// A Jinja chat template to use instead of the model's
    #[arg(long, value_name = "FILE", requires = "chat")]
    template: Option<PathBuf>,
}

pub fn main(args: &Args, common: &Common) -> Result<()> {
    let tokenizer = Tokenizer::open(&args.model.model, &progress::observer())?;
    warn(tokenizer.warnings());
    let (text, ids) = if let Some(path) = &args.chat {
        let template = args.template.as_deref().map(input::file_text).transpose()?;
        let rendered = tokenizer.render(&input::file_text(path)?, template.as_deref());
        let (text, ids) = rendered.with_context(|| format!("cannot render {}", path.display()))?;
        common.output.text(&text)?;
        (text, ids)
    } else {
        let text = args.prompt.clone().map_or_else(input::stdin_exactly, Ok)?;
        let ids = if args.plain { tokenizer.encode_plain(&text) } else { tokenizer.encode(&text) }?;
        (text, ids)
    };
    let words: Vec<_> = ids.iter().map(u32::to_string).collect();
    Ok(common.output.result(words.join(" "), json!({ "text": text, "ids": ids }))?)
}
