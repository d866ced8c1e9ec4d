//! Chat templates, rendered byte for byte as transformers renders them.

mod json;
mod python;
mod rewrite;
mod sandbox;
mod text;

use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, ErrorKind, Value};

use self::rewrite::rewrite;
use self::sandbox::{Limits, stack_for};
use crate::chat::Abilities;
use crate::reply::ChatFormat;
use crate::{Chat, Error, Result};

/// Ten times the longest published template.
const MAX_SOURCE_BYTES: usize = 256 << 10;

/// A model may have many named templates. Only these two are used.
pub const DEFAULT: &str = "default";
pub const TOOL_USE: &str = "tool_use";

/// A compiled Jinja chat template.
#[derive(Clone, Debug)]
pub struct Template {
    environment: Environment<'static>,
    /// The source of the default variant, as it was given.
    source: Arc<str>,
    chat_format: ChatFormat,
    /// The system message of a chat that starts with none.
    pub(crate) system: Option<Arc<str>>,
    abilities: Arc<OnceLock<Abilities>>,
    /// The stack that a rendering needs, in bytes.
    stack: usize,
    /// The time that `strftime_now` gives, if that has been fixed.
    time: Option<Zoned>,
}

impl Template {
    /// Compiles a template.
    pub fn new(source: &str) -> Result<Self> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        environment.set_syntax(syntax);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.add_filter("tojson", json::to_json);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", |format: &str| strftime(&Zoned::now(), format));
        python::install(&mut environment);
        let chat_format = ChatFormat::default();
        Self {
            environment,
            source: source.into(),
            chat_format,
            system: None,
            abilities: Arc::default(),
            stack: 0,
            time: None,
        }
        .with(DEFAULT, source)
    }

    /// The same, with this system message for each chat that starts with none.
    pub fn with_system(self, system: Option<&str>) -> Self {
        Self { system: system.map(Into::into), ..self }
    }

    /// The text that it was compiled from.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// How the model marks reasoning and tool calls.
    pub fn chat_format(&self) -> ChatFormat {
        self.chat_format
    }

    /// What it renders without help. The first call takes a dozen small renderings to find out.
    pub(crate) fn abilities(&self) -> Result<Abilities> {
        let abilities =
            self.abilities.get().map_or_else(|| Abilities::of(self), |known| Ok(*known))?;
        Ok(*self.abilities.get_or_init(|| abilities))
    }

    /// Adds the variant that some models have for chats with tools.
    pub(crate) fn with_tool_use(self, source: &str) -> Result<Self> {
        self.with(TOOL_USE, source)
    }

    fn with(mut self, name: &'static str, source: &str) -> Result<Self> {
        if source.len() > MAX_SOURCE_BYTES {
            let problem =
                format!("it has {} bytes, above the limit of {MAX_SOURCE_BYTES}", source.len());
            return Err(Error::Template(problem));
        }
        let (rewritten, nesting) = rewrite(source)?;
        self.stack = self.stack.max(stack_for(nesting)?);
        self.environment.add_template_owned(name, rewritten)?;
        self.chat_format = ChatFormat::of(source);
        Ok(self)
    }

    /// Fixes the time that the template sees, in UTC.
    pub fn at(self, time: SystemTime) -> Result<Self> {
        let time = Timestamp::try_from(time).map_err(|error| Error::Template(error.to_string()))?;
        Ok(self.stopped_at(time.to_zoned(TimeZone::UTC)))
    }

    /// A copy that sees the same time in every rendering.
    pub(crate) fn with_stopped_clock(&self) -> Self {
        self.clone().stopped_at(self.time.clone().unwrap_or_else(Zoned::now))
    }

    fn stopped_at(mut self, time: Zoned) -> Self {
        self.time = Some(time.clone());
        self.environment.add_function("strftime_now", move |format: &str| strftime(&time, format));
        self
    }

    /// Whether `text` is anywhere in its source.
    pub(crate) fn mentions(&self, text: &str) -> bool {
        self.environment.templates().any(|(_, template)| template.source().contains(text))
    }

    /// The text of a chat. Names such as `bos_token` are among its variables.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        self.render_normalised(&chat.normalised())
    }

    pub(crate) fn render_normalised(&self, chat: &Chat) -> Result<String> {
        let list = |items: &[_]| items.iter().map(json::from_json).collect::<Value>();
        let has_tools = !chat.tools.is_empty();
        let variables =
            chat.variables.iter().map(|(name, value)| (&**name, json::from_json(value)));
        let absent = ["documents", "tools"].map(|name| (name, Value::from(())));
        let given = [
            ("messages", list(&chat.messages)),
            ("add_generation_prompt", chat.add_generation_prompt.into()),
        ];
        let tools = has_tools.then(|| ("tools", list(&chat.tools)));
        let context = absent.into_iter().chain(variables).chain(given).chain(tools);
        let for_tools = has_tools && self.environment.get_template(TOOL_USE).is_ok();
        let name = if for_tools { TOOL_USE } else { DEFAULT };
        let limits = Limits::new(self.stack, chat.messages.len(), chat.given_text().len());
        sandbox::render(self.environment.clone(), name, Value::from_pairs(context), limits)
    }
}

fn strftime(time: &Zoned, format: &str) -> python::Result<String> {
    jiff::fmt::strtime::format(format, time).map_err(python::invalid)
}

/// Distinguishes a template's `raise_exception` from an error in the template.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

fn raise_exception(message: &Value) -> python::Result<Value> {
    let error = minijinja::Error::from(ErrorKind::InvalidOperation);
    Err(error.with_source(Raised(message.to_string())))
}

impl From<minijinja::Error> for Error {
    fn from(error: minijinja::Error) -> Self {
        let first: &(dyn std::error::Error + 'static) = &error;
        let mut causes = std::iter::successors(Some(first), |error| error.source());
        match causes.find_map(|cause| cause.downcast_ref::<Raised>()) {
            Some(Raised(message)) => Self::Refused(message.clone()),
            None => Self::Template(error.to_string()),
        }
    }
}
