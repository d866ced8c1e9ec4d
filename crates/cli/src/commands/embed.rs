//! `quantmill embed`

use std::fmt;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use quantmill::internal::engine::Error;
use quantmill::internal::engine::encoder::{EncoderInput, EncoderSpec, InputOptions};
use serde_json::{Value, json};

use crate::model::{ContextArg, ModelArg};
use crate::output::note;
use crate::{Common, WrongUsage, input};

/// Results are printed after this many lines, so that those of a large file need not all be in memory.
const CHUNK_LINES: usize = 4096;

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
    let builder = common.encoder_builder(&args.model.open()?, args.ctx)?;
    let spec = &builder.spec;
    let inputs = args.inputs(spec)?;
    let device =
        common.device.open(|it| Ok(builder.check_fits(it.as_ref(), common.load.memory)?))?;
    let mut encoder = builder.build(&device)?;

    let start = Instant::now();
    for (chunk, first) in inputs.chunks(CHUNK_LINES).zip((0..).step_by(CHUNK_LINES)) {
        for (row, index) in encoder.run(&Vec::from_iter(chunk))?.into_iter().zip(first..) {
            let mut result = json!({ "index": index, "tokens": inputs[index].tokens() });
            if spec.is_reranker() {
                let score = spec.score(&row)?;
                result["score"] = score.into();
                common.output.result(score, result)?;
            } else {
                let embedding = spec.embedding(row, args.dimensions)?;
                result["embedding"] = Value::from(&embedding[..]);
                common.output.result(Row(&embedding), result)?;
            }
        }
    }
    let (tokens, seconds) =
        (inputs.iter().map(EncoderInput::tokens).sum::<usize>(), start.elapsed().as_secs_f64());
    note(format_args!("{tokens} tokens in {seconds:.2} s"));
    Ok(())
}

impl Args {
    /// Every line is checked before any is run.
    fn inputs(&self, spec: &EncoderSpec) -> Result<Vec<EncoderInput>> {
        ensure!(
            self.query.is_some() == spec.is_reranker(),
            WrongUsage("a reranker needs --query, and an embedder takes none".into())
        );
        ensure!(
            self.dimensions.is_none_or(|count| (1..=spec.width).contains(&count)),
            WrongUsage(format!("--dimensions must be from 1 to the model's {}", spec.width))
        );
        let text = self.file.as_deref().map_or_else(input::stdin_text, input::file_text)?;
        let lines = Vec::from_iter(text.lines().map(String::from));
        let truncate_to = self.truncate.then_some(usize::MAX);
        let options = InputOptions { prompt_name: self.prompt_name.clone(), truncate_to };
        let inputs = match &self.query {
            Some(query) => spec.pairs(query, &lines, &options),
            None => spec.texts(&lines, &options),
        };
        inputs.map_err(|error| match error {
            Error::EncoderInput { index, error } => {
                let is_long = matches!(
                    *error,
                    Error::Tokenizer(quantmill::internal::text::Error::TooLong { .. })
                );
                anyhow!(
                    "line {}: {error}{}",
                    index + 1,
                    if is_long { "; see --truncate" } else { "" }
                )
            }
            error => error.into(),
        })
    }
}

impl fmt::Display for Row<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separators = std::iter::once("").chain(std::iter::repeat(" "));
        separators.zip(self.0).try_for_each(|(separator, number)| write!(f, "{separator}{number}"))
    }
}
