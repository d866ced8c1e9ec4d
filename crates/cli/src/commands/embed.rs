//! `quantmill embed`

use std::fmt;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use quantmill::{EncodeOptions, Encoded, Encoder, ErrorKind};
use serde_json::{Value, json};

use crate::model::{ContextArg, ModelArg};
use crate::output::{note, warn};
use crate::{Common, WrongUsage, as_usage, input};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quantmill embed sentence-transformers/all-MiniLM-L6-v2 -f lines.txt --json
  quantmill embed cross-encoder/ms-marco-MiniLM-L6-v2 --query \"Where is Paris?\" <lines.txt")]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// A file with one text on each line [default: stdin]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// What a reranker scores each line against
    #[arg(long, value_name = "TEXT")]
    query: Option<String>,
    /// One of the model's own prompts to put before each text, such as query
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,
    /// Keep only the first so many dimensions
    #[arg(long, value_name = "N", conflicts_with = "query")]
    dimensions: Option<usize>,
    /// Cut a text that is too long, in place of refusing it
    #[arg(long)]
    truncate: bool,
    /// The most tokens of one text; 0 is all of the model's positions [default: what its files
    /// state, up to 8192]
    #[arg(short, long, value_name = "N")]
    ctx: Option<ContextArg>,
}

/// Numbers with spaces between them.
struct Row<'a>(&'a [f32]);

pub fn main(args: &Args, common: &Common) -> Result<()> {
    let options = common.load.for_encoder(args.ctx);
    let encoder = Encoder::load_with(&common.device.open_one()?, &args.model.model, &options)?;
    warn(encoder.warnings());
    ensure!(
        args.query.is_some() == encoder.dimensions().is_none(),
        WrongUsage("a reranker needs --query, and an embedder takes none".into())
    );
    let text = args.file.as_deref().map_or_else(input::stdin_text, input::file_text)?;
    let mut options = EncodeOptions::default();
    (options.prompt_name, options.dimensions) = (args.prompt_name.clone(), args.dimensions);
    options.truncate = args.truncate;

    // A spreadsheet on a Mac may end its lines with a carriage return alone.
    let lines = Vec::from_iter(text.split_terminator(['\n', '\r']));
    let results = encoder.each(args.query.as_deref(), &lines, &options);
    let (results, start, mut total) = (results.map_err(with_line)?, Instant::now(), 0);
    for (index, result) in results.enumerate() {
        let Encoded { values, tokens, .. } = result?;
        let mut json = json!({ "index": index, "tokens": tokens });
        match args.query {
            Some(_) => json["score"] = values[0].into(),
            None => json["embedding"] = Value::from(&values[..]),
        }
        common.output.result(Row(&values), json)?;
        total += tokens;
    }
    note(format_args!("{total} tokens in {:.2} s", start.elapsed().as_secs_f64()));
    Ok(())
}

/// Names the line at fault, in place of its index.
fn with_line(error: quantmill::Error) -> anyhow::Error {
    let Some(index) = error.input() else { return as_usage(error) };
    let (message, start) = (error.to_string(), format!("input {index}: "));
    let cure = if error.kind() == ErrorKind::TooLarge { "; see --truncate" } else { "" };
    anyhow!("line {}: {}{cure}", index + 1, message.trim_start_matches(&start))
}

impl fmt::Display for Row<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separators = std::iter::once("").chain(std::iter::repeat(" "));
        separators.zip(self.0).try_for_each(|(separator, number)| write!(f, "{separator}{number}"))
    }
}
