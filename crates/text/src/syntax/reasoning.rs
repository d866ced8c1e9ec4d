//! The markers around a reply's reasoning, one row for each kind.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReasoningSyntax {
    /// A text in the source of a template with this syntax.
    pub sign: &'static str,
    pub opening: &'static str,
    pub closing: &'static str,
    /// Whether the opening counts anywhere in a reply, and not only at its start.
    pub reopens: bool,
    /// Pairs of markers that the model may put around its content.
    pub wrappers: &'static [(&'static str, &'static str)],
}

const fn tags(opening: &'static str, closing: &'static str) -> ReasoningSyntax {
    ReasoningSyntax { sign: closing, opening, closing, reopens: false, wrappers: &[] }
}

const THINK: ReasoningSyntax = tags("<think>", "</think>");

/// A template has the first syntax whose sign it has. Harmony's reasoning is a channel, which
/// `reply/harmony.rs` reads.
pub const REASONING_SYNTAXES: &[ReasoningSyntax] = &[
    // Gemma 4 writes an empty channel even where it was told not to think.
    ReasoningSyntax { reopens: true, ..tags("<|channel>thought", "<channel|>") },
    // Granite 3.3
    ReasoningSyntax {
        sign: "<response></response>",
        wrappers: &[("<response>", "</response>")],
        ..THINK
    },
    THINK,
    ReasoningSyntax { sign: "<think>", ..THINK },
    tags("[THINK]", "[/THINK]"),
    tags("<seed:think>", "</seed:think>"),
    // Apertus
    tags("<|inner_prefix|>", "<|inner_suffix|>"),
    // Command
    ReasoningSyntax {
        wrappers: &[("<|START_RESPONSE|>", "<|END_RESPONSE|>"), ("<|START_TEXT|>", "<|END_TEXT|>")],
        ..tags("<|START_THINKING|>", "<|END_THINKING|>")
    },
    // Apriel
    ReasoningSyntax {
        wrappers: &[("", "[END FINAL RESPONSE]")],
        ..tags("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]")
    },
];

impl ReasoningSyntax {
    /// All of its markers.
    pub fn texts(&self) -> impl Iterator<Item = &'static str> {
        let wrappers = self.wrappers.iter().flat_map(|&(opening, closing)| [opening, closing]);
        [self.opening, self.closing].into_iter().chain(wrappers)
    }
}
