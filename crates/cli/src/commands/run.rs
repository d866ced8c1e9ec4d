//! `quantmill run`

use std::io::{self, IsTerminal};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use quantmill_engine::{
    Completion, CompletionRequest, CompletionStats, Engine, EngineBuilder, EngineConfig, Error,
    Finish, GenerationConfig,
};
use quantmill_text::{Chat, Template, Tokenizer};
use rustyline::error::ReadlineError;
use rustyline::history::DefaultHistory;
use rustyline::{Config, DefaultEditor};
use serde_json::json;

use super::sampling_flags::SamplingFlags;
use crate::adaptations::AdaptationFlags;
use crate::input;
use crate::model::{self, ContextArg, ModelArg};
use crate::output::{Output, note};
use crate::signals::CtrlCGuard;
use crate::{Common, WrongUsage};

const HELP: &str = "Ctrl-C stops an answer; /clear starts a new chat; /exit or Ctrl-D leaves";

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quantmill run model.gguf
  quantmill run owner/name:Q4_K_M -p \"Name three rivers.\" --temp 0
  git diff | quantmill run model.gguf -p \"Review this change.\"
  quantmill run model.gguf --lora adapters/sql:0.5 < prompt.txt")]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    adaptations: AdaptationFlags,
    /// The prompt, which follows any text on stdin [default: an interactive chat on a terminal]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens in a completion [default: until it ends or the context is full]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<NonZeroUsize>,
    /// The sampling seed [default: a new one each time]
    #[arg(short, long, value_name = "S")]
    seed: Option<u64>,
    /// End the completion before this text; may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Tokens of prompt and completion together [default: the prompt, and -n or 4096 more]
    #[arg(short, long, value_name = "N")]
    ctx: Option<ContextArg>,
    #[command(flatten)]
    sampling: SamplingFlags,
}

impl Args {
    /// The piped text, then `-p`. A chat message has a blank line between them, and a raw prompt
    /// nothing.
    fn whole_prompt(&self) -> Result<String> {
        let Some(prompt) = &self.prompt else { return input::stdin_text() };
        if io::stdin().is_terminal() {
            return Ok(prompt.clone());
        }
        let piped = input::stdin_text_beside_prompt()?;
        Ok(match self.raw || piped.is_empty() || prompt.is_empty() {
            true => piped + prompt,
            false => format!("{}\n\n{prompt}", piped.trim_end_matches('\n')),
        })
    }

    fn new_chat(&self) -> Chat {
        let mut chat = Chat::default();
        self.system.iter().for_each(|system| chat.push("system", system));
        chat
    }
}

pub fn main(args: &Args, common: &Common) -> Result<()> {
    args.adaptations.check_single()?;
    let builder = args.adaptations.builder(common, args.model.open()?)?;
    let tokenizer = Arc::new(model::tokenizer(&builder.files)?);
    let template = (!args.raw).then(|| tokenizer.template()).transpose();
    let template = template.context("cannot chat (--raw continues a text without a template)")?;
    let limit = args.max_tokens.map(NonZeroUsize::get);
    let sampling = args.sampling.options().or(&builder.sampling);
    let mut generation =
        sampling.or(&GenerationConfig::DEFAULT_SAMPLING.into()).generation(&tokenizer);
    generation.max_tokens = limit.unwrap_or(usize::MAX);
    if let Some(problem) = generation.problem() {
        bail!(WrongUsage(problem.into()));
    }
    let completer = Completer { args, tokenizer, template, generation, output: common.output };

    if args.prompt.is_none() && io::stdin().is_terminal() {
        let extra_tokens = EngineConfig::DEFAULT_CONTEXT.saturating_add(limit.unwrap_or(0));
        return completer.chat_loop(&mut build_engine(
            &builder,
            &completer,
            common,
            0,
            extra_tokens,
        )?);
    }
    let text = args.whole_prompt()?;
    ensure!(
        args.raw || !text.is_empty(),
        WrongUsage("the prompt is empty; give one with -p".into())
    );
    let prompt = completer.encode(&mut args.new_chat(), &text)?;
    let mut engine = build_engine(
        &builder,
        &completer,
        common,
        prompt.len(),
        limit.unwrap_or(EngineConfig::DEFAULT_CONTEXT),
    )?;
    completer.complete(&mut engine, prompt, None).map(drop)
}

/// Builds an engine whose default context holds a prompt of `tokens`, and `extra_tokens` more.
fn build_engine(
    builder: &EngineBuilder,
    completer: &Completer,
    common: &Common,
    tokens: usize,
    extra_tokens: usize,
) -> Result<Engine> {
    let (args, most) = (completer.args, builder.blueprint.architecture.context);
    let context =
        args.ctx.map_or(tokens.saturating_add(extra_tokens).min(most), |it| it.tokens(builder));
    let advice = if tokens < most { "raise --ctx" } else { "that is too long for this model" };
    ensure!(tokens <= context, "{}; {advice}", Error::PromptTooLong { tokens, context });
    let config =
        EngineConfig::new(completer.generation.processing.head(), common.load.precision, context);
    Ok(common.build(builder, config)?.engine)
}

/// Turns messages into prompts, and prints their completions.
struct Completer<'a> {
    args: &'a Args,
    tokenizer: Arc<Tokenizer>,
    /// Absent under `--raw`.
    template: Option<Template>,
    generation: GenerationConfig,
    output: Output,
}

impl Completer<'_> {
    /// The prompt for the user's next message, which joins the chat.
    fn encode(&self, chat: &mut Chat, text: &str) -> Result<Vec<u32>> {
        let Some(template) = &self.template else { return Ok(self.tokenizer.encode(text)?) };
        chat.push("user", text);
        Ok(self.tokenizer.encode_chat(template, chat)?.ids)
    }

    fn chat_loop(&self, engine: &mut Engine) -> Result<()> {
        note(HELP);
        let (mut history, mut chat) = (DefaultHistory::new(), self.args.new_chat());
        loop {
            let line = match read_line(&mut history) {
                Err(ReadlineError::Eof) => return Ok(()),
                // A Ctrl-C that arrives just after a reply has ended must not end the chat.
                Err(ReadlineError::Interrupted) => {
                    note(HELP);
                    continue;
                }
                line => line?,
            };
            match line.trim() {
                "" => {}
                "/exit" => return Ok(()),
                "/clear" => chat = self.args.new_chat(),
                _ => self.take_turn(engine, &mut chat, &line)?,
            }
        }
    }

    /// Runs one turn of the chat. A message that does not fit in the context is rejected, and the
    /// chat stays as it was. A reply that Ctrl-C interrupts is kept as far as it got.
    fn take_turn(&self, engine: &mut Engine, chat: &mut Chat, text: &str) -> Result<()> {
        let (earlier, ctrl_c) = (chat.messages.len(), CtrlCGuard::ctrl_c()?);
        match self.complete(engine, self.encode(chat, text)?, Some(&ctrl_c)) {
            Ok(reply) if reply.is_empty() && ctrl_c.has_caught() => {
                chat.messages.truncate(earlier);
            }
            Ok(reply) => chat.push("assistant", &reply),
            Err(error) if matches!(error.downcast_ref(), Some(Error::PromptTooLong { .. })) => {
                chat.messages.truncate(earlier);
                note(format_args!("error: {error}; /clear the chat, or raise --ctx"));
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn complete(
        &self,
        engine: &mut Engine,
        prompt: Vec<u32>,
        ctrl_c: Option<&CtrlCGuard>,
    ) -> Result<String> {
        let args = self.args;
        let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
        let generation = GenerationConfig { seed, ..self.generation.clone() };
        let request = CompletionRequest {
            prompt,
            is_chat: !args.raw,
            generation,
            adaptation: args.adaptations.of_sequence(engine, 0)?,
            stop: &args.stop,
        };
        let mut completion = Completion::new(engine, &self.tokenizer, request)?;
        let (mut text, mut shown) = (String::new(), 0);
        while completion.stats.finish.is_none() && !ctrl_c.is_some_and(CtrlCGuard::has_caught) {
            text += &completion.step()?;
            // A trailing `\r` is held back, since it is escaped unless `\n` follows.
            let settled = text.strip_suffix('\r').unwrap_or(&text).len();
            self.output.piece(&text[shown..settled])?;
            shown = settled;
        }
        self.output.piece(&text[shown..])?;

        let stats = &completion.stats;
        let [prompt_rate, rate] = rates(stats);
        let finish_reason = match stats.finish {
            Some(Finish::MaxTokens | Finish::ContextFull) => "length",
            Some(_) => "stop",
            None => "interrupted",
        };
        let json = json!({
            "text": text,
            "ids": stats.ids,
            "finish_reason": finish_reason,
            "seed": seed,
            "prompt_tokens": stats.prompt_tokens,
            "cached_tokens": stats.cached_tokens,
            "prompt_tokens_per_s": prompt_rate,
            "tokens_per_s": rate,
        });
        self.output.result("", json)?;
        summarise(stats);
        Ok(text)
    }
}

/// A line editor handles SIGINT for as long as it exists, so each line gets a new editor.
fn read_line(history: &mut DefaultHistory) -> rustyline::Result<String> {
    let mut editor = DefaultEditor::with_history(Config::default(), std::mem::take(history))?;
    let line = editor.readline("> ");
    if let Ok(line) = &line {
        editor.add_history_entry(line)?;
    }
    *history = std::mem::take(editor.history_mut());
    line
}

/// The prefill and decode rates, in tokens per second. The first token belongs to the prefill.
fn rates(stats: &CompletionStats) -> [Option<f64>; 2] {
    let read = (stats.prompt_tokens - stats.cached_tokens, stats.prefill_time);
    let written = (stats.ids.len().saturating_sub(1), stats.decode_time);
    // If there is no token, Ctrl-C came before the prefill had finished.
    let rate = |(tokens, time): (usize, Duration)| {
        (tokens > 0 && !stats.ids.is_empty()).then(|| tokens as f64 / time.as_secs_f64())
    };
    [read, written].map(rate)
}

fn summarise(stats: &CompletionStats) {
    let (read, written) = (stats.prompt_tokens, stats.ids.len());
    if stats.finish == Some(Finish::ContextFull) {
        note("the answer was cut short because the context is full; --ctx sets its size");
    }
    let cached = match stats.cached_tokens {
        0 => String::new(),
        reused => format!(" ({reused} cached)"),
    };
    let [reading, writing] = rates(stats)
        .map(|rate| rate.map(|rate| format!(" at {rate:.1} tok/s")).unwrap_or_default());
    note(format_args!("prompt: {read} tokens{cached}{reading}; answer: {written} tokens{writing}"));
}
