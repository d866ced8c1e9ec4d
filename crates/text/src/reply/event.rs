//! What a reply is decoded into.

/// A piece of a reply. No event has empty text, and none splits a character.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplyEvent {
    /// More of the reasoning.
    Reasoning(String),
    /// More of the text that is meant for the user.
    Content(String),
    /// The start of a call of the function with this name.
    CallStart(String),
    /// The arguments of the call that has just started: a JSON object, as the model wrote it. A
    /// call is reported only once it has parsed, so both of its events come from the same token.
    CallArguments(String),
    /// The last event of the reply.
    End(Finish),
}

/// Why generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model wrote one of its end tokens.
    EndToken,
    /// The text reached a stop string.
    StopString,
    /// As many tokens were generated as were asked for.
    MaxTokens,
    /// The context has no room for another token.
    ContextFull,
}
