//! How each family of models marks its reasoning and writes its tool calls.

mod calls;
mod cursor;
mod reasoning;
mod write;

pub use self::calls::{Arguments, CallSyntax, GEMMA_QUOTE, Tags};
use self::calls::{CALL_SYNTAXES, HARMONY, HERMES, MUSE};
pub use self::cursor::{Cursor, Miss, Scan, first_of};
use self::reasoning::REASONING_SYNTAXES;
pub use self::reasoning::ReasoningSyntax;
pub use self::write::write_value;

/// The syntaxes of one model. The default has no reasoning, and no tool calls of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChatFormat {
    pub(crate) calls: Option<&'static CallSyntax>,
    pub(crate) reasoning: Option<&'static ReasoningSyntax>,
}

impl ChatFormat {
    /// Detects the format from a template's source.
    pub fn of(source: &str) -> Self {
        let has = |sign: &&str| source.contains(sign);
        let calls = CALL_SYNTAXES.iter().find(|syntax| syntax.signs.iter().all(has));
        let reasoning = REASONING_SYNTAXES.iter().find(|syntax| has(&syntax.sign));
        let plain = Self { calls, reasoning: None };
        Self { reasoning: reasoning.filter(|_| plain.message_end().is_none()), ..plain }
    }

    /// A format for each syntax of calls, with reasoning in `<think>` tags. For tests.
    pub fn all() -> impl Iterator<Item = Self> {
        CALL_SYNTAXES.iter().map(|syntax| Self::of(&(syntax.signs.concat() + "<think>")))
    }

    /// The name of the syntax in which the model's calls are read.
    pub fn call_syntax_name(self) -> &'static str {
        self.call_syntax().name
    }

    pub(crate) fn call_syntax(self) -> &'static CallSyntax {
        self.calls.unwrap_or(&HERMES)
    }

    /// Whether a reply is a series of messages, each on a channel, as gpt-oss writes it.
    pub(crate) fn is_harmony(self) -> bool {
        self.calls.is_some_and(|syntax| syntax.name == HARMONY.name)
    }

    /// What ends a message that another follows, if a reply is a series of them, as in Harmony and Muse.
    pub(crate) fn message_end(self) -> Option<&'static str> {
        let mut ends = [(HARMONY.name, "<|end|>"), (MUSE.name, "<|eom|>")].into_iter();
        ends.find(|&(name, _)| name == self.call_syntax().name).map(|(_, end)| end)
    }

    /// All the fixed text of its replies, parts of which a vocabulary may have as control tokens.
    /// Hermes's is always among it, since a template may prove not to have the syntax of its signs.
    pub(crate) fn texts(self) -> impl Iterator<Item = &'static str> {
        let reasoning = self.reasoning.into_iter().flat_map(ReasoningSyntax::texts);
        reasoning.chain(self.call_syntax().texts()).chain(HERMES.texts())
    }
}
