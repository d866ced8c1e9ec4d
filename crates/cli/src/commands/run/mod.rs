//! `quantmill run`

mod chat;
mod constraint;
mod display;
mod editor;

use std::io::{self, IsTerminal};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use quantmill::{
    Answer, ErrorKind, GenerateOptions, Message, Model, ModelOptions, Picture, Reasoning,
    UnloadedModel,
};

use self::chat::Session;
use self::constraint::ConstraintFlags;
use self::display::ReplyDisplay;
use super::draft_flags::DraftFlags;
use super::picture_flags::PictureFlags;
use super::sampling_flags::SamplingFlags;
use crate::adaptations::AdaptationFlags;
use crate::model::{ContextArg, ModelArg};
use crate::output::{Output, warn};
use crate::signals::CtrlCGuard;
use crate::{Common, WrongUsage, as_usage, input};

/// Without `--ctx`, the context has room for this many tokens beside the prompt, if they fit in
/// memory. Reasoning alone often takes more than 4,096.
const WANTED_ROOM: usize = 32_768;

/// The room that it keeps however short memory is.
const LEAST_ROOM: usize = 4096;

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
    fn model_options(&self, common: &Common) -> Result<ModelOptions> {
        let mut options = common.load.for_language();
        options.parallel = Some(1);
        options.template = self.template.as_deref().map(input::file_text).transpose()?;
        self.adaptations.check_single()?;
        self.adaptations.add_with_one_skill(&mut options)?;
        self.drafts.apply(&mut options);
        // Without pictures, no tower is loaded.
        if !self.image.is_empty() {
            self.pictures.apply(&mut options);
        }
        Ok(options)
    }

    /// The flags over the model's defaults.
    fn generate_options(&self, model: &UnloadedModel) -> Result<GenerateOptions> {
        let mut options = model.default_options();
        self.sampling.apply(&mut options);
        options.max_tokens = self.max_tokens.map(NonZeroUsize::get);
        (options.min_tokens, options.stop_token_ids) =
            (self.min_tokens, self.stop_token_id.clone());
        options.stop.extend_from_slice(&self.stop);
        options.seed = self.seed.and_then(|seed| seed.try_into().ok());
        options.adapter = self.adaptations.of_sequence(0).map(String::from);
        options.constraint = self.constraint.read()?;
        options.reasoning = self.reasoning.as_deref().map(|mode| match mode {
            "on" => Reasoning::On,
            "off" => Reasoning::Off,
            effort => Reasoning::Effort(effort.into()),
        });
        model.check_options(&options).map_err(as_usage)?;
        Ok(options)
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

    /// Loads the model for one prompt of this many tokens, or else for an interactive chat.
    fn load(
        &self,
        mut model: UnloadedModel,
        prompt_tokens: Option<usize>,
        common: &Common,
    ) -> Result<Model> {
        let (tokens, most) = (prompt_tokens.unwrap_or(0), model.max_context());
        let with_room =
            |room| tokens.saturating_add(self.max_tokens.map_or(room, NonZeroUsize::get));
        let (context, least_context) = match (self.ctx, prompt_tokens) {
            (Some(ContextArg(0)), _) => (most, None),
            (Some(ContextArg(context)), _) => (context, None),
            (None, None) => (most, Some(LEAST_ROOM)),
            (None, Some(_)) => (with_room(WANTED_ROOM).min(most), Some(with_room(LEAST_ROOM))),
        };
        let advice = if tokens < most { "raise --ctx" } else { "that is too long for this model" };
        ensure!(tokens <= context, too_long(tokens, context, advice));
        model.set_context(context, least_context);
        model.load(&common.device.open()?).map_err(|error| common.device.with_cure(error))
    }
}

pub fn main(args: &Args, common: &Common) -> Result<()> {
    let model = UnloadedModel::open(&args.model.model, &args.model_options(common)?)?;
    warn(model.warnings());
    ensure!(
        args.image.is_empty() || model.reads_pictures(),
        "--image needs a model with a vision tower; a GGUF model gets one from --mmproj"
    );
    let completer = Completer {
        is_raw: args.raw,
        pictures: args.image.iter().map(Picture::open).collect::<Result<_, _>>()?,
        options: args.generate_options(&model)?,
        output: common.output,
    };
    let chat_of = |text: &str| {
        let system = args.system.iter().map(Message::system);
        Vec::from_iter(system.chain([completer.message(text, true)]))
    };
    let count_tokens = |text: &str| {
        let ids = match args.raw {
            true => model.tokenizer().encode(text),
            false => model.tokenize_chat(&chat_of(text), &completer.options),
        };
        let advice =
            "cannot chat (--raw continues a text without a template, and --template gives one)";
        ids.map(|ids| ids.len()).map_err(|error| match error.kind() {
            ErrorKind::Model => anyhow::Error::from(error).context(advice),
            _ => error.into(),
        })
    };

    if args.prompt().is_none() && io::stdin().is_terminal() {
        // This finds a fault of the template, a picture or a constraint before the weights are loaded.
        count_tokens("Hello")?;
        let own_system = model.system_message().map(String::from);
        return Session::new(completer, args.load(model, None, common)?, args, own_system).run();
    }
    let text = args.whole_prompt()?;
    ensure!(
        args.raw || !text.is_empty() || !args.image.is_empty(),
        WrongUsage("the prompt is empty; give one with -p".into())
    );
    let (tokens, chat) = (count_tokens(&text)?, chat_of(&text));
    completer.complete(&args.load(model, Some(tokens), common)?, &chat, &text, None).map(drop)
}

fn too_long(tokens: usize, context: usize, advice: &str) -> String {
    format!("the prompt has {tokens} tokens, but the context holds {context}; {advice}")
}

/// Prints completions, with what all those of a run share.
struct Completer {
    is_raw: bool,
    pictures: Vec<Picture>,
    options: GenerateOptions,
    output: Output,
}

impl Completer {
    /// A message of the user's. The first has the pictures.
    fn message(&self, text: &str, is_first: bool) -> Message {
        let pictures = self.pictures.iter().filter(|_| is_first).cloned();
        pictures.fold(Message::user(text), Message::with_picture)
    }

    /// Prints the completion of `chat`, or under `--raw` of its last `text` alone.
    fn complete(
        &self,
        model: &Model,
        chat: &[Message],
        text: &str,
        ctrl_c: Option<&CtrlCGuard>,
    ) -> Result<Answer<'static>> {
        let mut options = self.options.clone();
        let seed = *options.seed.get_or_insert_with(|| fastrand::u32(..).into());
        let mut answer =
            if self.is_raw { model.complete(text, &options) } else { model.chat(chat, &options) }?;
        let mut display = ReplyDisplay::new(self.output);
        while !ctrl_c.is_some_and(CtrlCGuard::has_caught)
            && let Some(piece) = answer.next_within(CTRL_C_PERIOD)
        {
            piece?;
            display.update(&answer)?;
        }
        answer.stop();
        display.finish(&answer, seed)?;
        Ok(answer)
    }
}
