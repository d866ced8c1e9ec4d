//! Guided decoding with llguidance: before each token, a mask of the tokens that the grammar
//! allows.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::{ReasoningTags, Splitter, ToolCallFormat};
use crate::{Error, Result};

/// A function that a reply may call.
#[derive(Clone, Debug)]
pub struct Tool {
    /// The function's name.
    pub name: String,
    /// The JSON schema of its arguments, or null if it has none.
    pub parameters: Value,
    /// Whether a schema that cannot be enforced in full is an error.
    pub strict: bool,
}

/// What a reply may consist of: optional reasoning, and then either tool calls or content.
#[derive(Clone, Debug)]
pub struct ReplySpec {
    /// The tags of the reasoning that may come first. The grammar does not constrain it.
    pub reasoning_tags: Option<ReasoningTags>,
    /// The JSON schema of the content. Without one it is any text.
    pub schema: Option<Value>,
    /// The functions that may be called.
    pub tools: Vec<Tool>,
    /// How calls are written.
    pub call_format: ToolCallFormat,
    /// Whether there must be a call.
    pub must_call: bool,
    /// Whether there may be more than one.
    pub many_calls: bool,
}

impl ReplySpec {
    /// A reply with content only, which follows `schema` if there is one.
    pub fn of(schema: Option<Value>) -> Self {
        let call_format = ToolCallFormat::Hermes;
        Self {
            reasoning_tags: None,
            schema,
            tools: vec![],
            call_format,
            must_call: false,
            many_calls: true,
        }
    }

    /// Whether the reply has constraints that only a [`Guide`] can enforce.
    pub fn needs_grammar(&self) -> bool {
        let binds = |tool: &Tool| tool.strict || self.must_call || !self.many_calls;
        self.schema.is_some() || self.tools.iter().any(binds)
    }

    /// A splitter for such a reply.
    pub fn splitter(&self) -> Splitter {
        Splitter::new(self.reasoning_tags, (!self.tools.is_empty()).then_some(self.call_format))
    }

    /// The grammar, in llguidance's variant of Lark.
    fn lark(&self) -> Result<String> {
        let mut rules = vec![r"SPACE: /[ \n]{1,2}/".into(), "TEXT: /(?s:.*)/".into()];
        let mut bodies = vec![];
        if !self.tools.is_empty() {
            rules.extend(self.call_rules()?);
            bodies.push("SPACE? opening calls");
        }
        match &self.schema {
            _ if self.must_call => {}
            Some(schema) => {
                rules.push(format!("content: {}", json_rule(schema.clone(), true)?));
                bodies.push("SPACE? content");
            }
            None if self.call_format == ToolCallFormat::Llama3 => {
                bodies.push(r"/\s*[^\s{](?s:.*)/")
            }
            None => {
                rules.push(format!("preamble[lazy]: TEXT {}", quote(self.call_format.opening())));
                bodies = vec!["TEXT", "preamble calls"];
            }
        }
        let thought =
            self.reasoning_tags.map_or("", |ReasoningTags { opening, closing, is_open }| {
                let opening =
                    if is_open { String::new() } else { format!("SPACE? {}", quote(opening)) };
                rules.push(format!("thought[lazy]: {opening} TEXT {}", quote(closing)));
                if is_open { "thought" } else { "thought?" }
            });
        Ok(format!("start: {thought} ({})\n{}\n", bodies.join(" | "), rules.join("\n")))
    }

    /// The rule `calls`, for all that follows the first `opening`, and the rules that it uses.
    fn call_rules(&self) -> Result<Vec<String>> {
        let (mut rules, mut calls) = (vec![], vec![]);
        for (index, tool) in self.tools.iter().enumerate() {
            rules.push(format!("arguments{index}: {}", json_rule(tool.schema(), tool.strict)?));
            let name = quote(&tool.name);
            let head = quote(&match self.call_format {
                ToolCallFormat::Llama3 => format!(r#""name": {name}, "parameters": "#),
                ToolCallFormat::MistralNamed => tool.name.clone(),
                _ => format!(r#"{{"name": {name}, "arguments": "#),
            });
            calls.push(match self.call_format {
                ToolCallFormat::MistralNamed => format!("{head} id? \"[ARGS]\" arguments{index}"),
                _ => format!("{head} arguments{index} \"}}\""),
            });
        }
        let (first, further, last) = match self.call_format {
            ToolCallFormat::Hermes => {
                (r#""\n" call "\n</tool_call>""#, r#""\n<tool_call>\n" call "\n</tool_call>""#, "")
            }
            ToolCallFormat::Llama3 => ("call", r#""; {" call"#, ""),
            ToolCallFormat::MistralList => (r#""[" call"#, r#"", " call"#, r#""]""#),
            ToolCallFormat::MistralNamed => ("call", "opening call", ""),
        };
        let further = if self.many_calls { format!("({further})*") } else { String::new() };
        rules.extend([
            format!("opening: {}", quote(self.call_format.opening())),
            format!("calls: {first} {further} {last}"),
            format!("call: {}", calls.join(" | ")),
            r#"id: "[CALL_ID]" /[a-zA-Z0-9]{9}/"#.into(),
        ]);
        Ok(rules)
    }
}

impl Tool {
    /// The schema of the arguments. They are always an object, and properties that the schema does
    /// not list are forbidden unless it allows them.
    fn schema(&self) -> Value {
        let mut schema = match &self.parameters {
            Value::Null => json!({ "properties": {} }),
            parameters => parameters.clone(),
        };
        if let Some(fields) = schema.as_object_mut() {
            fields.insert("type".into(), "object".into());
            let composed = ["$ref", "allOf", "anyOf", "oneOf"].map(|key| fields.contains_key(key));
            if fields.contains_key("properties") && !composed.contains(&true) {
                fields.entry("additionalProperties").or_insert(false.into());
            }
        }
        schema
    }
}

fn quote(text: &str) -> String {
    Value::from(text).to_string()
}

/// A rule for JSON on one line. If white space were unconstrained, a weak model could write it
/// forever.
fn json_rule(mut schema: Value, strict: bool) -> Result<String> {
    let fields = schema.as_object_mut().ok_or_else(|| refused("a schema must be an object"))?;
    let options = json!({
        "whitespace_flexible": false,
        "item_separator": ", ",
        "key_separator": ": ",
        "lenient": !strict,
    });
    fields.insert("x-guidance".into(), options);
    Ok(format!("%json {schema}"))
}

/// Keeps the first line of an llguidance error. The rest is a dump of the grammar and the parser.
fn refused(problem: impl ToString) -> Error {
    Error::Grammar(problem.to_string().lines().next().unwrap_or("").into())
}

struct Vocabulary(TokTrie);

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.0
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.0.greedy_tokenize(bytes)
    }

    /// This stops llguidance from forcing tokens, so the model chooses how fixed text is tokenised.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}

/// Compiles grammars for one vocabulary.
pub struct GrammarCompiler(ParserFactory);

impl GrammarCompiler {
    /// `tokens` gives the bytes that each token adds to a reply. Of the tokens that add none, only
    /// `end_tokens` are ever allowed.
    pub fn new<'a>(tokens: impl Iterator<Item = &'a [u8]>, end_tokens: &[u32]) -> Result<Self> {
        let word = |(id, bytes): (u32, &[u8])| match bytes.is_empty() || end_tokens.contains(&id) {
            true => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{id}>").as_bytes()].concat(),
            false => bytes.to_vec(),
        };
        let words: Vec<_> = (0..).zip(tokens).map(word).collect();
        let count = words.len() as u32;
        let ends: Vec<_> = end_tokens.iter().copied().filter(|&id| id < count).collect();
        let &end = ends.first().ok_or_else(|| refused("the model has no end token"))?;
        let trie = TokTrie::from(&TokRxInfo::new(count, end), &words).with_eos_tokens(&ends);
        let vocabulary: TokEnv = Arc::new(Vocabulary(trie));
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(refused)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    /// Compiles `spec` to a guide at the start of a reply.
    pub fn compile(&self, spec: &ReplySpec) -> Result<Guide> {
        let parser = self.0.create_parser(TopLevelGrammar::from_lark(spec.lark()?));
        let mask_words = self.0.tok_env().tok_trie().vocab_size().div_ceil(32);
        Ok(Guide { matcher: Matcher::new(Ok(parser.map_err(refused)?)), mask_words })
    }
}

/// A grammar, and how far a reply has come in it.
pub struct Guide {
    matcher: Matcher,
    mask_words: usize,
}

impl Guide {
    /// Bit `t % 32` of word `t / 32` allows token `t`. End tokens are allowed where the reply is
    /// complete.
    pub fn mask(&mut self) -> Result<Vec<u32>> {
        let mask = self.matcher.compute_mask_or_eos().map_err(refused)?;
        Ok(mask.as_slice()[..self.mask_words].into())
    }

    /// Moves past a token that the mask allowed.
    pub fn advance(&mut self, token: u32) -> Result<()> {
        self.matcher.consume_token(token).map_err(refused)
    }
}

impl Clone for Guide {
    /// A shallow copy would share a lock with the original.
    fn clone(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), mask_words: self.mask_words }
    }
}
