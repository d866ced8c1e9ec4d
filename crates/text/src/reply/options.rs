//! What a request asks of a reply.

use serde_json::Value;

/// The settings of a chat's reply, apart from sampling.
#[derive(Clone, Debug)]
pub struct ReplyOptions {
    /// Which of the chat's tools the reply may or must call.
    pub tool_choice: ToolChoice,
    /// Whether there may be more than one call.
    pub parallel_tool_calls: bool,
    /// What the content must match.
    pub constraint: Option<Constraint>,
    /// Whether the reply goes on with the last message, in place of starting a new one.
    pub continue_final_message: bool,
    /// A prompt that is far longer than this is refused before it is tokenised whole.
    pub max_prompt_tokens: usize,
}

impl Default for ReplyOptions {
    fn default() -> Self {
        Self {
            tool_choice: ToolChoice::Auto,
            parallel_tool_calls: true,
            constraint: None,
            continue_final_message: false,
            max_prompt_tokens: usize::MAX,
        }
    }
}

/// OpenAI's `tool_choice`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// The model is not shown the tools.
    None,
    /// It may call any of them.
    #[default]
    Auto,
    /// It must make a call.
    Required,
    /// It must call this tool, once.
    Function(String),
}

/// What the content of a reply must match. Reasoning is never constrained.
#[derive(Clone, Debug, PartialEq)]
pub enum Constraint {
    /// JSON on one line.
    Json {
        /// Its JSON schema.
        schema: Value,
        /// Whether a schema that cannot be enforced in full is an error.
        strict: bool,
    },
    /// A regular expression, in the syntax of the `regex` crate.
    Regex(String),
    /// One of these texts.
    Choice(Vec<String>),
    /// A grammar in GBNF or Lark.
    Grammar(String),
}
