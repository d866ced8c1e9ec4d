//! What a reply may consist of: optional reasoning, and then content, tool calls or both.

use std::sync::Arc;

use serde_json::Value;

use super::{MarkerTokens, ReplyDecoder};
use crate::chat::Tool;
use crate::syntax::ChatFormat;
use crate::{Constraint, Error, ReplyOptions, Result, ToolChoice};

/// Where in a message the prompt ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Start {
    /// Where the model may still open its reasoning.
    Opening,
    Reasoning,
    #[default]
    Content,
}

/// How a reply is decoded and constrained. It is cheap to clone. The default is the continuation of
/// a raw prompt, all of which is content.
#[derive(Clone, Debug, Default)]
pub struct ReplySpec {
    pub(crate) format: ChatFormat,
    pub(crate) markers: MarkerTokens,
    pub(crate) start: Start,
    /// Whether the reply is a new message, and not the continuation of a text.
    pub(crate) starts_message: bool,
    /// The tools that may be called.
    pub(crate) tools: Arc<[Tool]>,
    pub(crate) must_call: bool,
    pub(crate) many_calls: bool,
    pub(crate) constraint: Option<Arc<Constraint>>,
}

impl ReplySpec {
    /// The continuation of a raw prompt, in which `markers` are spelled out.
    pub fn completion(constraint: Option<Constraint>, markers: MarkerTokens) -> Self {
        Self { constraint: constraint.map(Arc::new), markers, ..Self::default() }
    }

    /// A new message in this format, after a prompt that is already rendered. No marker is a
    /// control token. [`Tokenizer::prepare_chat`](crate::Tokenizer::prepare_chat) is the usual way
    /// to a spec.
    pub fn message(
        format: ChatFormat,
        prompt: &str,
        tools: &[Value],
        options: &ReplyOptions,
    ) -> Result<Self> {
        let tools = tools.iter().map(Tool::read).collect::<Result<_>>()?;
        Ok(Self::new(format, tools, options)?.after(prompt))
    }

    pub(crate) fn new(
        format: ChatFormat,
        mut tools: Vec<Tool>,
        options: &ReplyOptions,
    ) -> Result<Self> {
        let (must_call, many_calls) = match &options.tool_choice {
            ToolChoice::None => {
                tools.clear();
                (false, false)
            }
            ToolChoice::Auto => (false, options.parallel_tool_calls),
            ToolChoice::Required => (true, options.parallel_tool_calls),
            ToolChoice::Function(name) => {
                tools.retain(|tool| tool.name == *name);
                (true, false)
            }
        };
        if must_call && tools.is_empty() {
            return Err(Error::request(
                "tool_choice",
                "it asks for a function that is not in `tools`",
            ));
        }
        let constraint = options.constraint.clone().map(Arc::new);
        Ok(Self {
            format,
            tools: tools.into(),
            must_call,
            many_calls,
            constraint,
            ..Self::default()
        })
    }

    /// The reply is a new message after `prompt`, which may have opened or closed the reasoning.
    pub(crate) fn after(self, prompt: &str) -> Self {
        let start = match self.format.reasoning {
            _ if self.format.message_end().is_some() => Start::Opening,
            Some(syntax) if prompt.trim_end().ends_with(syntax.opening) => Start::Reasoning,
            Some(syntax) if !prompt.trim_end().ends_with(syntax.closing) => Start::Opening,
            _ => Start::Content,
        };
        Self { start, starts_message: true, ..self }
    }

    /// A decoder that ends the content before the first of `stop`.
    pub fn decoder(&self, stop: &[String]) -> ReplyDecoder {
        ReplyDecoder::new(self, stop)
    }

    /// Whether the reply has constraints that only a [`Guide`](super::Guide) can enforce.
    pub fn needs_guide(&self) -> bool {
        self.constraint.is_some() || self.must_call || self.tools.iter().any(Tool::needs_guide)
    }
}
