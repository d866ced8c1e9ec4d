//! `quantmill run`

mod chat;
mod constraint;
mod display;
mod editor;

use std::io::{self, IsTerminal};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use quantmill::internal::EngineThread;
use quantmill::internal::engine::vision::{Picture, PictureReader};
use quantmill::internal::engine::{
    Adaptation, Draft, EngineBuilder, EngineConfig, Error, GenerationConfig, Head, PreparedPrompt,
    Prompter,
};
use quantmill::internal::text::{Chat, Constraint, Template, Tokenizer};

use self::chat::Session;
use self::constraint::ConstraintFlags;
use self::display::ReplyDisplay;
use super::draft_flags::DraftFlags;
use super::picture_flags::PictureFlags;
use super::sampling_flags::SamplingFlags;
use crate::adaptations::AdaptationFlags;
use crate::model::{self, ContextArg, ModelArg};
use crate::output::Output;
use crate::signals::CtrlCGuard;
use crate::{Common, WrongUsage, input, picture};

/// Without `--ctx`, the context has room for this many tokens beside the prompt, if they fit in
/// memory. Reasoning alone often takes more than 4,096.
const WANTED_ROOM: usize = 32_768;

/// The longest wait for a token before Ctrl-C is looked at again.
const CTRL_C_PERIOD: Duration = Duration::from_millis(50);

const REASONING_MODES: [&str; 6] = ["on", "off", "low", "medium", "high", "xhigh"];

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quantmill run model.gguf
  quantmill run owner/name:Q4_K_M \"Name three rivers.\" --temp 0
  git diff | quantmill run model.gguf -p \"Review this change.\"
  quantmill run model.gguf -p \"Is 91 a prime?\" --choice yes --choice no
  quantmill run owner/name --image photo.jpg -p \"What is this?\"
  quantmill run model.gguf --lora adapters/sql:0.5 < prompt.txt")]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    adaptations: AdaptationFlags,
    /// The prompt, which follows any text on stdin [default: an interactive chat on a terminal]
    #[arg(value_name = "PROMPT", conflicts_with = "prompt")]
    message: Option<String>,
    /// The same as a flag, whose text may start with a hyphen
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A PNG, JPEG or WebP file to put before the first message; may be given several times
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    image: Vec<PathBuf>,
    /// The system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    system: Option<String>,
    /// A Jinja chat template to use in place of the model's own
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    template: Option<PathBuf>,
    /// Neither read nor write the file that keeps a chat's messages between runs
    #[arg(long)]
    no_history: bool,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens in a completion [default: until it ends or the context is full]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<NonZeroUsize>,
    /// Sample no end token before this many others
    #[arg(long, value_name = "N", default_value_t = 0)]
    min_tokens: usize,
    /// Whether the model reasons first, or with what effort [default: as its template says]
    #[arg(long, value_name = "MODE", conflicts_with = "raw", value_parser = REASONING_MODES)]
    reasoning: Option<String>,
    /// The sampling seed [default: -1, a new one each time]
    #[arg(short, long, value_name = "S", allow_negative_numbers = true, value_parser = seed)]
    seed: Option<i128>,
    /// End the completion before this text; may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// End the completion at this token; may be given several times
    #[arg(long, value_name = "ID")]
    stop_token_id: Vec<u32>,
    /// Tokens of prompt and completion together, such as 32k; 0 is the model's own [default: the
    /// prompt, and -n or up to 32k more; in a chat, the model's own or what fits]
    #[arg(short, long, value_name = "N")]
    ctx: Option<ContextArg>,
    #[command(flatten)]
    sampling: Box<SamplingFlags>,
    #[command(flatten)]
    constraint: Box<ConstraintFlags>,
    #[command(flatten)]
    drafts: DraftFlags,
    #[command(flatten)]
    pictures: PictureFlags,
}

fn seed(text: &str) -> Result<i128, &'static str> {
    let seed = text.parse().ok().filter(|seed| (-1..=u64::MAX.into()).contains(seed));
    seed.ok_or("it is a whole number of up to 64 bits, or -1 for a new one")
}

impl Args {
    /// The flags over the model's defaults, and those over ours.
    fn generation(
        &self,
        builder: &EngineBuilder,
        tokenizer: &Arc<Tokenizer>,
    ) -> Result<GenerationConfig> {
        let sampling = self.sampling.options().or(&builder.sampling);
        let sampling = sampling.or(&GenerationConfig::DEFAULT_SAMPLING.into());
        let mut generation = sampling.generation(tokenizer);
        generation.max_tokens = self.max_tokens.map_or(usize::MAX, NonZeroUsize::get);
        generation.processing.min_tokens = self.min_tokens;
        generation.end_tokens.extend(&self.stop_token_id);
        match generation.problem() {
            Some(problem) => bail!(WrongUsage(problem.into())),
            None => Ok(generation),
        }
    }

    fn prompt(&self) -> Option<&String> {
        self.prompt.as_ref().or(self.message.as_ref())
    }

    /// The piped text, then `-p`. A chat message has a blank line between them, and a raw prompt
    /// nothing.
    fn whole_prompt(&self) -> Result<String> {
        let Some(prompt) = self.prompt() else { return input::stdin_text() };
        if io::stdin().is_terminal() {
            return Ok(prompt.clone());
        }
        let piped = input::stdin_text_beside_prompt()?;
        Ok(match self.raw || piped.is_empty() || prompt.is_empty() {
            true => piped + prompt,
            false => format!("{}\n\n{prompt}", piped.trim_end_matches('\n')),
        })
    }

    /// The pictures of `--image`, with their reader. Without any, no tower is loaded.
    fn read_pictures(
        &self,
        builder: &mut EngineBuilder,
    ) -> Result<Option<(PictureReader, Vec<Picture>)>> {
        if self.image.is_empty() {
            return Ok(None);
        }
        self.pictures.add_tower(builder, &self.model)?;
        let advice =
            "--image needs a model with a vision tower; a GGUF model gets one from --mmproj";
        let reader = builder.picture_reader().context(advice)?;
        let read = |path: &PathBuf| {
            let picture = reader.read(picture::open(path)?);
            picture.with_context(|| format!("cannot use {}", path.display()))
        };
        let pictures = self.image.iter().map(read).collect::<Result<_>>()?;
        Ok(Some((reader, pictures)))
    }

    fn new_chat(&self, system: Option<&str>) -> Chat {
        let mut chat = Chat::default();
        system.iter().for_each(|system| chat.push("system", system));
        if let Some(mode) = self.reasoning.as_deref() {
            chat.variables.insert("enable_thinking".into(), (mode != "off").into());
            if !["on", "off"].contains(&mode) {
                chat.variables.insert("reasoning_effort".into(), mode.into());
            }
        }
        chat
    }
}

pub fn main(args: &Args, common: &Common) -> Result<()> {
    args.adaptations.check_single()?;
    let constraint = args.constraint.read()?;
    let mut builder = args.adaptations.builder(common, args.model.open()?)?;
    args.drafts.add_drafter(&mut builder, &args.model, Draft::Auto)?;
    let pictures = args.read_pictures(&mut builder)?;
    let vocabulary = builder.blueprint.architecture.vocabulary();
    let mut prompter = Prompter::new(model::tokenizer(&builder.files)?, vocabulary);
    if let Some(path) = &args.template {
        prompter.set_template(Template::new(&input::file_text(path)?)?);
    } else if !args.raw {
        let advice =
            "cannot chat (--raw continues a text without a template, and --template gives one)";
        prompter.check_template().context(advice)?;
    }
    let generation = args.generation(&builder, prompter.tokenizer())?;
    let mut completer =
        Completer { args, prompter, pictures, generation, constraint, output: common.output };

    if args.prompt().is_none() && io::stdin().is_terminal() {
        let model = completer.load(&builder, common, None)?;
        return Session::new(completer, model).run();
    }
    let text = args.whole_prompt()?;
    ensure!(
        args.raw || !text.is_empty() || !args.image.is_empty(),
        WrongUsage("the prompt is empty; give one with -p".into())
    );
    let mut chat = args.new_chat(args.system.as_deref());
    completer.push_message(&mut chat, &text, true);
    let prompt = completer.encode(&chat, &text, true)?;
    let model = completer.load(&builder, common, Some(prompt.ids.len()))?;
    completer.complete(&model, prompt, None).map(drop)
}

/// The library's engine thread, over an engine that is sized for this run.
struct RunningModel {
    thread: Arc<EngineThread>,
    context: usize,
    adaptation: Adaptation,
}

/// Turns messages into prompts, and prints their completions.
struct Completer<'a> {
    args: &'a Args,
    prompter: Prompter,
    pictures: Option<(PictureReader, Vec<Picture>)>,
    generation: GenerationConfig,
    constraint: Option<Constraint>,
    output: Output,
}

impl Completer<'_> {
    /// Loads the model for one prompt of this many tokens, or else for an interactive chat.
    fn load(
        &self,
        builder: &EngineBuilder,
        common: &Common,
        prompt_tokens: Option<usize>,
    ) -> Result<RunningModel> {
        let (tokens, most) = (prompt_tokens.unwrap_or(0), builder.blueprint.architecture.context);
        let limit = self.args.max_tokens.map(NonZeroUsize::get);
        let with_room = |room: usize| tokens.saturating_add(limit.unwrap_or(room));
        let (context, least_context) = match (self.args.ctx, prompt_tokens) {
            (Some(context), _) => (context.tokens(builder), None),
            (None, None) => (most, Some(EngineConfig::DEFAULT_CONTEXT)),
            (None, Some(_)) => {
                (with_room(WANTED_ROOM).min(most), Some(with_room(EngineConfig::DEFAULT_CONTEXT)))
            }
        };
        let advice = if tokens < most { "raise --ctx" } else { "that is too long for this model" };
        ensure!(tokens <= context, "{}; {advice}", Error::PromptTooLong { tokens, context });
        let head = match self.constraint {
            Some(_) => Head::SampleProcessed,
            None => self.generation.processing.head(),
        };
        let config = common.load.config(head, context);
        let config = self.args.drafts.apply(EngineConfig { least_context, ..config }, Draft::Auto);
        let engine = common.build(builder, config)?.engine;
        Ok(RunningModel {
            context: engine.limits().context,
            adaptation: self.args.adaptations.of_sequence(&engine, 0)?,
            thread: EngineThread::start(engine, self.prompter.tokenizer().clone())?,
        })
    }

    /// Adds a message of the user's to `chat`. The first has the pictures.
    fn push_message(&self, chat: &mut Chat, text: &str, is_first: bool) {
        match self.pictures.as_ref().filter(|_| is_first) {
            Some((_, pictures)) => chat.push_with_pictures(pictures.len(), text),
            None => chat.push("user", text),
        }
    }

    /// The prompt for `chat`, or under `--raw` for its last `text` alone.
    fn encode(&mut self, chat: &Chat, text: &str, has_first: bool) -> Result<PreparedPrompt> {
        if self.args.raw {
            return Ok(self.prompter.raw(text, self.constraint.clone())?);
        }
        let pictures = self.pictures.as_ref().filter(|_| has_first);
        let pictures = pictures.map(|(reader, pictures)| (reader, &pictures[..]));
        Ok(self.prompter.chat_with(chat, pictures, self.constraint.clone())?)
    }

    /// Prints the completion of a prompt, and returns its content and its reasoning.
    fn complete(
        &self,
        model: &RunningModel,
        prompt: PreparedPrompt,
        ctrl_c: Option<&CtrlCGuard>,
    ) -> Result<(String, String)> {
        let args = self.args;
        let chosen_seed = args.seed.and_then(|seed| u64::try_from(seed).ok());
        let seed = chosen_seed.unwrap_or_else(|| fastrand::u32(..).into());
        let generation = GenerationConfig { seed, ..self.generation.clone() };
        let mut answer =
            model.thread.answer(prompt, generation, model.adaptation, &args.stop, None)?;
        let mut display = ReplyDisplay::new(self.output);
        while !ctrl_c.is_some_and(CtrlCGuard::has_caught)
            && let Some(piece) = answer.next_within(CTRL_C_PERIOD)
        {
            display.update(answer.reasoning(), &piece?)?;
        }
        answer.stop();
        display.finish(&answer, seed)?;
        Ok((display.content, answer.reasoning().into()))
    }
}
