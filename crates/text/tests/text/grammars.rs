//! Guides over a vocabulary of bytes and a few longer tokens.

use std::sync::LazyLock;

use quantmill_text::reply::{GrammarCompiler, ReplySpec, Splitter, Tool, ToolCallFormat};
use serde_json::{Value, json};

use crate::replies::{reasoning_tags, split};

const END: u32 = 0;

/// An end token, another control token, and then those with bytes.
static TOKENS: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let words = ["", "", "<think>", "</think>", ">\n\n{", "<tool_call>", "[TOOL_CALLS]", "\"}}"];
    words.map(Vec::from).into_iter().chain((0..=255).map(|byte| vec![byte])).collect()
});

static COMPILER: LazyLock<GrammarCompiler> =
    LazyLock::new(|| GrammarCompiler::new(TOKENS.iter().map(Vec::as_slice), &[END]).unwrap());

fn allows(mask: &[u32], token: u32) -> bool {
    mask[token as usize / 32] >> (token % 32) & 1 == 1
}

fn accepts(spec: &ReplySpec, text: &str) -> bool {
    let mut guide = COMPILER.compile(spec).unwrap();
    let mut tokens = text.bytes().map(|byte| u32::from(byte) + 8);
    tokens.all(|token| allows(&guide.mask().unwrap(), token) && guide.advance(token).is_ok())
        && allows(&guide.mask().unwrap(), END)
}

fn schema() -> Value {
    json!({
        "type": "object",
        "properties": { "x": { "$ref": "#/$defs/small" } },
        "$defs": { "small": { "enum": [1, "é\""] } },
        "required": ["x"],
        "additionalProperties": false,
    })
}

fn calling(call_format: ToolCallFormat) -> ReplySpec {
    let tool = |name: &str, parameters| Tool { name: name.into(), parameters, strict: true };
    let tools = vec![tool("f", schema()), tool("f2", Value::Null)];
    ReplySpec {
        reasoning_tags: None,
        schema: None,
        tools,
        call_format,
        must_call: true,
        many_calls: true,
    }
}

#[test]
fn a_schema_applies_once_the_reasoning_has_ended() {
    for (prompt, text, accepted) in [
        ("", r#"{"x": 1}"#, true),
        ("", "<think>\n{not JSON, é\n</think>\n\n{\"x\": 1}", true),
        ("", "<think>a</think>", false),
        ("", "<think>a", false),
        ("", r#"<think>a</think>b</think>{"x": 1}"#, false),
        ("", r#"{"x": 2}"#, false),
        ("<think>", r#"a</think>{"x": 1}"#, true),
        ("<think>", r#"{"x": 1}"#, false),
        ("</think>", r#"<think>a</think>{"x": 1}"#, false),
    ] {
        let (reasoning_tags, schema, tools) = (reasoning_tags(prompt), Some(schema()), vec![]);
        let spec = ReplySpec {
            reasoning_tags,
            schema,
            tools,
            must_call: false,
            ..calling(ToolCallFormat::Hermes)
        };
        assert_eq!(accepts(&spec, text), accepted, "{prompt}{text}");
    }
}

#[test]
fn whatever_a_required_call_allows_is_split_into_valid_calls() {
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..200 {
        let (call_format, many_calls) = (ToolCallFormat::ALL[round % 4], round % 3 > 0);
        let reasoning_tags = reasoning_tags(["", "<think>", "</think>"][round % 5 % 3]);
        let spec = ReplySpec { reasoning_tags, many_calls, ..calling(call_format) };
        let (mut guide, mut bytes) = (COMPILER.compile(&spec).unwrap(), vec![]);
        loop {
            let mask = guide.mask().unwrap();
            assert!(!allows(&mask, 1));
            let allowed = (0..TOKENS.len() as u32).filter(|&token| allows(&mask, token));
            match rng.choice(allowed.collect::<Vec<_>>()).unwrap() {
                END => break,
                token => {
                    guide.advance(token).unwrap();
                    bytes.extend(&TOKENS[token as usize]);
                }
            }
        }
        let text = String::from_utf8(bytes).unwrap();
        let [_, content, calls] = split(Splitter::new(reasoning_tags, Some(call_format)), [&*text]);
        let valid = [r#"f({"x": 1})"#, r#"f({"x": "é\""})"#, "f2({})"];
        let calls: Vec<_> = calls.split_inclusive(')').collect();
        assert!(content.is_empty() && calls.iter().all(|call| valid.contains(call)), "{text}");
        assert!(calls.len() == 1 || many_calls && calls.len() > 1, "{text}");
    }
}

#[test]
fn an_optional_call_is_held_to_its_schema_and_text_is_free() {
    let hermes = |x| {
        format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {{\"x\": {x}}}}}\n</tool_call>")
    };
    let llama = |x| format!(r#"{{"name": "f", "parameters": {{"x": {x}}}}}"#);
    for (call_format, with_schema, text, accepted) in [
        (ToolCallFormat::Hermes, false, "Any <text>".into(), true),
        (ToolCallFormat::Hermes, false, hermes(1), true),
        (ToolCallFormat::Hermes, false, format!("<think>a</think>First: {}", hermes(1)), true),
        (ToolCallFormat::Hermes, false, format!("First: {}", hermes(2)), false),
        (ToolCallFormat::Hermes, true, hermes(1), true),
        (ToolCallFormat::Hermes, true, r#"{"x": 1}"#.into(), true),
        (ToolCallFormat::Hermes, true, "Any text".into(), false),
        (ToolCallFormat::Llama3, false, "Any {text}".into(), true),
        (ToolCallFormat::Llama3, false, llama(1), true),
        (ToolCallFormat::Llama3, false, llama(2), false),
        (ToolCallFormat::Llama3, true, llama(1), true),
        (ToolCallFormat::Llama3, true, r#"{"x": 1}"#.into(), true),
    ] {
        let (reasoning_tags, schema) = (reasoning_tags(""), with_schema.then(schema));
        let spec = ReplySpec { reasoning_tags, schema, must_call: false, ..calling(call_format) };
        assert_eq!(accepts(&spec, &text), accepted, "{text}");
    }
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_in_one_line() {
    for (schema, expected) in [
        (json!([]), "must be an object"),
        (json!({ "type": "array", "uniqueItems": true }), "uniqueItems"),
        (json!({ "type": "integer", "minimum": 2, "maximum": 1 }), "Unsatisfiable"),
        (json!({ "$ref": "#/$defs/missing" }), "missing"),
    ] {
        let spec =
            ReplySpec { schema: Some(schema), must_call: false, ..calling(ToolCallFormat::Hermes) };
        let error = COMPILER.compile(&spec).err().unwrap().to_string();
        assert!(error.contains(expected) && !error.contains('\n'), "{error}");
    }
}
