//! `quantmill perplexity`

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use quantmill::{Tokenizer, UnloadedModel};
use serde_json::json;

use crate::adaptations::AdaptationFlags;
use crate::input;
use crate::model::ModelArg;
use crate::output::{StatusLine, warn};
use crate::{Common, WrongUsage};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quantmill perplexity model.gguf wiki.test.raw --chunks 4
  quantmill perplexity path/to/checkpoint wiki.test.raw --quant Q4_K_M")]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    adaptations: AdaptationFlags,
    /// The text to score
    file: PathBuf,
    /// Tokens in each chunk, which starts from an empty KV cache
    #[arg(short, long, value_name = "N", default_value_t = 512)]
    ctx: usize,
    /// Score only the first K chunks
    #[arg(long, value_name = "K")]
    chunks: Option<NonZeroUsize>,
    /// Leave the first W predictions of each chunk unscored [default: half of --ctx]
    #[arg(long, value_name = "W")]
    warmup: Option<usize>,
}

pub fn main(args: &Args, common: &Common) -> Result<()> {
    let (context, warmup) = (args.ctx, args.warmup.unwrap_or(args.ctx / 2));
    ensure!(
        warmup < context.saturating_sub(1),
        WrongUsage(format!(
            "a warm-up of {warmup} leaves nothing to score in a chunk of {context}"
        ))
    );
    let text = input::file_text(&args.file)?;
    args.adaptations.check_single()?;
    let mut options = common.load.for_language();
    (options.context, options.draft) = (Some(context), quantmill::Draft::Off);
    args.adaptations.add_with_one_skill(&mut options)?;
    let model = UnloadedModel::open(&args.model.model, &options)?;
    warn(model.warnings());
    let tokenizer = model.tokenizer().clone();
    let most_chunks = args.chunks.map_or(usize::MAX, NonZeroUsize::get);
    let start = first_tokens(&tokenizer, &text, most_chunks.saturating_mul(context))?;
    let tokens: Vec<_> = tokenizer.bos().into_iter().chain(start).collect();
    let (file, length) = (args.file.display(), tokens.len());
    ensure!(length >= context, "{file} has {length} tokens, fewer than one chunk of {context}");
    let count = most_chunks.min(length / context);

    let scorer = model.load_scorer(&common.device.open()?);
    let mut scorer = scorer.map_err(|error| common.device.with_cure(error))?;
    let (line, mut scored, mut sum, mut value) = (StatusLine::new(), 0, 0.0, f64::NAN);
    for (done, chunk) in (1..=count).zip(tokens.chunks_exact(context)) {
        let mut chunk = chunk.to_vec();
        chunk[0] = tokenizer.bos().unwrap_or(chunk[0]);
        let log_probs = scorer.score(&chunk, warmup, args.adaptations.of_sequence(0))?;
        scored += log_probs.len();
        sum += log_probs.into_iter().map(f64::from).sum::<f64>();
        value = (-sum / scored as f64).exp();
        line.set(format_args!("chunk {done} of {count}: {value:.4}"));
    }
    drop(line);

    let device = scorer.device();
    Ok(common.output.result(
        format_args!("perplexity {value:.4} over {scored} tokens ({count} x {context} read)"),
        json!({ "perplexity": value, "tokens": scored, "chunks": count, "device": device }),
    )?)
}

/// The first `count` tokens of `text`, or all if it has fewer. Tokenising takes a hundred times a
/// text's size in memory, so it is given only a start, which grows until it is long enough.
fn first_tokens(tokenizer: &Tokenizer, text: &str, count: usize) -> Result<Vec<u32>> {
    // A cut changes the tokens just before it, so it is made this many tokens later.
    const MARGIN: usize = 1024;
    let wanted = count.saturating_add(MARGIN);
    let mut bytes = wanted.saturating_mul(4);
    loop {
        let mut tokens = tokenizer.encode_plain(&text[..text.floor_char_boundary(bytes)])?;
        if tokens.len() >= wanted || bytes >= text.len() {
            tokens.truncate(count);
            return Ok(tokens);
        }
        bytes *= 2;
    }
}
