//! Prepares a chat: its prompt, and the spec of its reply.

use crate::reply::{self, GrammarCompiler, Guide, MarkerTokens, ReplyDecoder, Tool};
use crate::{
    Chat, Constraint, Error, Prompt, ReplyOptions, Result, Template, Tokenizer, ToolChoice,
};

/// How a reply is decoded and constrained. The default is a continuation of a raw prompt.
#[derive(Clone, Debug)]
pub struct ReplySpec {
    inner: reply::ReplySpec,
    constraint: Option<Constraint>,
    markers: MarkerTokens,
    is_chat: bool,
}

impl Default for ReplySpec {
    fn default() -> Self {
        Self::completion(None, MarkerTokens::default())
    }
}

impl ReplySpec {
    /// A continuation of a raw prompt.
    pub fn completion(constraint: Option<Constraint>, markers: MarkerTokens) -> Self {
        let schema = match &constraint {
            Some(Constraint::Json { schema, .. }) => Some(schema.clone()),
            _ => None,
        };
        Self { inner: reply::ReplySpec::of(schema), constraint, markers, is_chat: false }
    }

    /// A decoder that ends the content before the first of `stop`.
    pub fn decoder(&self, stop: &[String]) -> ReplyDecoder {
        ReplyDecoder::new(self.is_chat, stop)
            .with_splitter(self.inner.splitter(), self.markers.clone())
    }

    /// Whether the reply has constraints that only a [`Guide`] can enforce.
    pub fn needs_guide(&self) -> bool {
        self.constraint.is_some() || self.inner.needs_grammar()
    }
}

impl GrammarCompiler {
    /// Compiles `spec` to a guide at the start of a reply.
    pub fn guide(&self, spec: &ReplySpec) -> Result<Guide> {
        if spec.constraint.is_some() && spec.inner.schema.is_none() {
            return Err(Error::Grammar("only JSON schemas are supported".into()));
        }
        self.compile(&spec.inner)
    }
}

impl Tokenizer {
    /// The prompt for a chat in OpenAI's shape, and the spec of its reply.
    pub fn prepare_chat(
        &self,
        template: &Template,
        chat: &Chat,
        options: &ReplyOptions,
    ) -> Result<(Prompt, ReplySpec)> {
        let refused = |field: &str, problem: &str| Error::Request {
            field: field.into(),
            problem: problem.into(),
        };
        if options.continue_final_message {
            return Err(refused("continue_final_message", "it is not supported"));
        }
        let (mut chat, format) = (chat.clone(), template.chat_format());
        let mut spec =
            ReplySpec::completion(options.constraint.clone(), MarkerTokens::new(self, template));
        if options.tool_choice == ToolChoice::None {
            chat.tools.clear();
        }
        let inner = &mut spec.inner;
        inner.tools.extend(chat.tools.iter().map(|tool| &tool["function"]).map(|it| Tool {
            name: it["name"].as_str().unwrap_or("").into(),
            parameters: it["parameters"].clone(),
            strict: it["strict"] == true,
        }));
        (inner.call_format, inner.many_calls) = (format.call_format(), options.parallel_tool_calls);
        inner.must_call = options.tool_choice == ToolChoice::Required;
        if let ToolChoice::Function(name) = &options.tool_choice {
            inner.tools.retain(|tool| tool.name == *name);
            (inner.must_call, inner.many_calls) = (true, false);
        }
        if inner.must_call && inner.tools.is_empty() {
            return Err(refused("tool_choice", "it asks for a function that is not in `tools`"));
        }
        format.inline_tools(&mut chat);
        let prompt = self.encode_chat(template, &chat)?;
        (inner.reasoning_tags, spec.is_chat) = (format.reasoning_after(&prompt.text), true);
        Ok((prompt, spec))
    }
}
