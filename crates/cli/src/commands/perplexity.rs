//! `quantmill perplexity`

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use quantmill::internal::engine::{BuiltEngine, Head, Perplexity};
use quantmill::internal::text::Tokenizer;
use serde_json::json;

use crate::adaptations::AdaptationFlags;
use crate::input;
use crate::model::{self, ModelArg};
use crate::output::Progress;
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
    let builder = args.adaptations.builder(common, args.model.open()?)?;
    let tokenizer = model::tokenizer(&builder.files)?;
    let most_chunks = args.chunks.map_or(usize::MAX, NonZeroUsize::get);
    let start = first_tokens(&tokenizer, &text, most_chunks.saturating_mul(context))?;
    let tokens: Vec<_> = tokenizer.bos().into_iter().chain(start).collect();
    let (file, length) = (args.file.display(), tokens.len());
    ensure!(length >= context, "{file} has {length} tokens, fewer than one chunk of {context}");
    let count = most_chunks.min(length / context);

    let config = common.load.config(Head::LogProb, context);
    let BuiltEngine { mut engine, device, .. } = common.build(&builder, config)?;
    let adaptation = args.adaptations.of_sequence(&engine, 0)?;
    let (progress, mut perplexity) = (Progress::new(), Perplexity::default());
    for (done, chunk) in (1..=count).zip(tokens.chunks_exact(context)) {
        let mut chunk = chunk.to_vec();
        chunk[0] = tokenizer.bos().unwrap_or(chunk[0]);
        perplexity.add_chunk(&mut engine, chunk, warmup, adaptation)?;
        progress.set(format_args!("chunk {done} of {count}: {:.4}", perplexity.value()));
    }
    drop(progress);

    let (value, scored) = (perplexity.value(), perplexity.tokens);
    let device = &device.caps().id;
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
