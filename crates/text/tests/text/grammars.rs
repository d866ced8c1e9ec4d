//! The grammars of tool calls, in every syntax.

use quantmill_text::reply::ChatFormat;
use quantmill_text::{Constraint, ReplyOptions, ReplySpec, Template, ToolChoice};
use serde_json::{Value, json};

use crate::harness::{
    COMPILER, accepted_start, accepts, call, calling, format, prepare, random_reply, split, tool,
};

fn required(format: ChatFormat, prompt: &str, tools: &[Value]) -> ReplySpec {
    let options = ReplyOptions { tool_choice: ToolChoice::Required, ..ReplyOptions::default() };
    ReplySpec::message(format, prompt, tools, &options).unwrap()
}

/// A syntax of each form of arguments, with the signs of its templates.
const FORMS: [&str; 6] = [
    "</tool_call>",
    "<function=<parameter=",
    "<arg_key>",
    "｜DSML｜",
    "<|tool_call>",
    "<|tool_call_start|>",
];

/// Whether a required call of `declared`, whose name is `f`, may have these arguments, in each
/// form.
fn allowed_forms(declared: &Value, arguments: &Value) -> [bool; 6] {
    FORMS.map(|signs| {
        let template = Template::new(&format!(
            "{{# {signs} #}}{{{{ messages | join(attribute='content') }}}}"
        ))
        .unwrap();
        let (written, _) =
            prepare(&template, json!({ "messages": [calling(&[call("a", "f", arguments)])] }))
                .unwrap();
        accepts(
            &required(template.chat_format(), "", std::slice::from_ref(declared)),
            &written.text,
        )
    })
}

#[test]
fn a_multiple_that_is_too_costly_leaves_the_rest_of_a_schema_enforced() {
    let bytes = json!({ "type": "integer", "minimum": 0, "maximum": (1u64 << 53) - 1, "multipleOf": 1 << 24 });
    let schema = json!({ "properties": { "bytes": bytes }, "required": ["bytes"] });
    let spec = required(format("Hermes"), "</think>", &[tool("f", schema, false)]);
    let guide = COMPILER.guide(&spec).unwrap();
    let allowed = [r#"{"bytes": 16777216}"#, r#"{"bytes": -1}"#, "{}"].map(|arguments| {
        let call =
            format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>");
        accepted_start(&guide, &call).is_some()
    });
    assert_eq!(allowed, [true, false, false]);
}

#[test]
fn whatever_a_required_call_allows_is_split_into_valid_calls() {
    let inner = json!({ "type": "object", "properties": { "y": { "type": "boolean" } }, "required": ["y"], "additionalProperties": false });
    let properties = json!({
        "x": { "$ref": "#/$defs/small" },
        "s": { "type": "string" },
        "code": { "type": ["string", "null"], "pattern": "^no[a-c]$" },
        "list": { "type": "array", "items": inner, "minItems": 1, "maxItems": 2 },
    });
    let schema = json!({ "properties": properties, "$defs": { "small": { "enum": [1, "é\""] } }, "required": ["x"], "additionalProperties": false });
    let fits = |(key, value): (&String, &Value)| match key.as_str() {
        "x" => *value == 1 || value == "é\"",
        "s" => value.is_string(),
        "code" => value.is_null() || ["noa", "nob", "noc"].iter().any(|it| value == it),
        "list" => value.as_array().is_some_and(|all| {
            (1..=2).contains(&all.len()) && all.iter().all(|it| it["y"].is_boolean())
        }),
        _ => false,
    };
    let mut rng = fastrand::Rng::with_seed(1);
    for format in ChatFormat::all() {
        for round in 0..24 {
            let tools = [tool("f", schema.clone(), round % 2 == 0), tool("f2", Value::Null, true)];
            let spec = required(format, ["", "<think>", "</think>"][round % 3], &tools);
            let text = random_reply(COMPILER.guide(&spec).unwrap(), &mut rng);
            let reply = split(&spec, [&*text], false);
            let is_valid = |(name, arguments): &(String, Value)| match name.as_str() {
                "f" => {
                    arguments.get("x").is_some() && arguments.as_object().unwrap().iter().all(fits)
                }
                _ => name == "f2" && *arguments == json!({}),
            };
            let calls = reply.parsed_calls();
            assert!(
                reply.content.is_empty() && !calls.is_empty() && calls.iter().all(is_valid),
                "{text:?} gave {reply:?}"
            );
        }
    }
}

#[test]
fn a_line_break_after_a_call_does_not_force_another() {
    let spec = required(format("Qwen XML"), "", &[tool("f", Value::Null, false)]);
    let one = "<tool_call>\n<function=f>\n</function>\n</tool_call>";
    for text in [one.into(), format!("{one}\n"), format!("{one}\n{one}\n")] {
        assert!(accepts(&spec, &text), "{text}");
    }
}

#[test]
fn a_tool_that_is_not_strict_takes_its_arguments_in_any_order() {
    let pair = json!({ "type": "object", "properties": { "old": { "type": "string" }, "new": { "type": "string" } } });
    let properties = json!({ "a": { "type": "integer" }, "b": { "type": "string" }, "edits": { "type": "array", "items": pair } });
    let declared = tool("f", json!({ "properties": properties, "required": ["b"] }), false);
    for (arguments, expected) in [
        (json!({ "b": "x", "a": 1 }), true),
        (json!({ "edits": [{ "new": "x", "old": "y" }], "b": "x" }), true),
        (json!({ "unlisted": [1], "b": "x", "ab": "y" }), true),
        (json!({ "a": 1 }), false),
        (json!({ "b": "x", "a": "one" }), false),
    ] {
        assert_eq!(allowed_forms(&declared, &arguments), [expected; 6], "{arguments}");
    }
}

#[test]
fn a_tool_that_is_not_strict_is_never_refused() {
    let many =
        Value::from_iter((0..300).map(|index| (format!("p{index}"), json!({ "type": "integer" }))));
    let deep = (0..50).fold(json!({}), |inner, _| json!({ "type": "array", "items": inner }));
    for (property, value) in [
        (json!({ "type": "string", "pattern": "^(?!a)(b)\\1" }), json!("bb")),
        (json!({ "type": "string", "format": "path", "minLength": -1 }), json!("/")),
        (
            json!({ "type": "array", "uniqueItems": true, "items": [{ "type": "string" }] }),
            json!(["a"]),
        ),
        (json!({ "type": "integer", "minimum": 2, "maximum": 1 }), json!(1)),
        (json!({ "type": "str" }), json!("a")),
        (json!({ "type": "string", "nullable": true }), json!(null)),
        (json!({ "$ref": "#/$defs/missing" }), json!(1)),
        (json!({ "$ref": "#/properties/a" }), json!(1)),
        (json!({ "$ref": "#" }), json!({ "a": { "a": {} } })),
        (json!({ "oneOf": [{ "type": "number" }, { "type": "integer" }], "not": {} }), json!(1)),
        (
            json!({ "allOf": [{ "required": ["b"] }, { "type": "object", "properties": { "b": { "const": 1 } } }] }),
            json!({ "b": 1 }),
        ),
        (
            json!({ "patternProperties": { "^x": {} }, "additionalProperties": false }),
            json!({ "x1": 1 }),
        ),
        (
            json!({ "properties": many, "additionalProperties": false }),
            json!({ "p299": 1, "p0": 2 }),
        ),
        (deep, json!([[]])),
        (json!("string"), json!("a")),
    ] {
        let declared = tool("f", json!({ "properties": { "a": property } }), false);
        assert_eq!(allowed_forms(&declared, &json!({ "a": value })), [true; 6], "{value}");
    }
}

#[test]
fn a_strict_string_is_held_to_its_keywords_with_quotes_or_without() {
    for (keywords, good, bad) in [
        (json!({ "pattern": "\\d+/" }), "a12/b", "a/"),
        (json!({ "pattern": "^[^a]$" }), "b", "bb"),
        (json!({ "minLength": 2, "maxLength": 3 }), "éé", "éééé"),
        (json!({ "minLength": 1, "maxLength": 2000 }), "<b>", ""),
        (json!({ "format": "date" }), "2024-02-29", "2024-13-01"),
        (json!({ "format": "date-time" }), "2025-01-31T09:05:01Z", "2025-01-31 09:05"),
        (json!({ "format": "duration" }), "P1DT2H", "P"),
        (json!({ "format": "email" }), "a.b@c.org", "a.b"),
        (json!({ "format": "ipv4" }), "10.0.0.255", "10.0.0.256"),
        (json!({ "format": "ipv6" }), "fe80::1", "fe80"),
        (json!({ "format": "uuid" }), "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
    ] {
        let declared = tool(
            "f",
            json!({ "properties": { "a": { "type": "string", "allOf": [keywords] } } }),
            true,
        );
        assert_eq!(allowed_forms(&declared, &json!({ "a": good })), [true; 6], "{good}");
        assert_eq!(allowed_forms(&declared, &json!({ "a": bad })), [false; 6], "{bad}");
    }
}

#[test]
fn the_refusal_of_a_strict_tool_names_it_and_the_property() {
    let nested = json!({ "type": "array", "items": { "$ref": "#/$defs/row" } });
    let row = json!({ "properties": { "tags": { "type": "array", "uniqueItems": true } } });
    for (property, path, cause) in [
        (json!({ "type": "string", "pattern": "^(?!a)" }), "`to`", "look-around"),
        (json!({ "type": "string", "format": "path" }), "`to`", "Unknown format: path"),
        (json!({ "$ref": "#/$defs/missing" }), "`to`", "missing"),
        (nested, "`to.tags`", "uniqueItems"),
    ] {
        let schema = json!({ "properties": { "fine": { "type": "string" }, "to": property }, "$defs": { "row": row } });
        let tools = [tool("other", json!({}), true), tool("mail", schema, true)];
        for signs in FORMS {
            let error = COMPILER
                .guide(&required(ChatFormat::of(signs), "", &tools))
                .err()
                .unwrap()
                .to_string();
            assert!(
                [path, "`mail`", cause].iter().all(|it| error.contains(it))
                    && !error.contains('\n'),
                "{error}"
            );
        }
    }
}

#[test]
fn a_custom_tool_s_text_is_held_to_its_grammar() {
    // The shape of the grammar that Codex sends for patches.
    let lark = r#"start: open file+ close
open: "*** Begin" LF
close: "*** End" LF?

?file: "*** Add: " name LF line+  // A comment
    | "*** Delete: " name LF
name: /(.+)/
line: ("+" | "-")~1..2 /(.*)/ LF -> row

%import common.LF
"#;
    let custom =
        |format: Value| json!({ "type": "custom", "custom": { "name": "f", "format": format } });
    let flat = |syntax, definition| {
        custom(json!({ "type": "grammar", "syntax": syntax, "definition": definition }))
    };
    let nested = custom(
        json!({ "type": "grammar", "grammar": { "syntax": "regex", "definition": "a+|b" } }),
    );
    let patch = "*** Begin\n*** Add: a/b.py\n+print(\"\\n\té\")\n+\n*** Delete: c\n*** End\n";
    for (declared, input, expected) in [
        (flat("lark", lark), patch, true),
        (flat("lark", lark), &patch.replace("+print", "print"), false),
        (flat("lark", lark), "*** Begin\n*** Delete: c\n", false),
        (nested.clone(), "aa", true),
        (nested, "ab", false),
        (flat("lark", "start: \"(\" [start] \")\""), "(())", true),
        (custom(json!({ "type": "text" })), "Any\ntext", true),
    ] {
        assert_eq!(allowed_forms(&declared, &json!({ "input": input })), [expected; 6], "{input}");
    }
    let spec = |tool| {
        ReplySpec::message(ChatFormat::default(), "", &[tool], &ReplyOptions::default()).unwrap()
    };
    assert!(spec(flat("lark", lark)).needs_guide() && !spec(custom(Value::Null)).needs_guide());
}

#[test]
fn an_optional_call_is_held_to_its_schema_and_text_is_free() {
    let schema = json!({ "type": "object", "properties": { "number": { "const": 1 } }, "required": ["number"] });
    let hermes = |x| {
        format!(
            "<tool_call>\n{{\"name\": \"f\", \"arguments\": {{\"number\": {x}}}}}\n</tool_call>"
        )
    };
    let llama = |x| format!(r#"{{"name": "f", "parameters": {{"number": {x}}}}}"#);
    let harmony = |x| {
        format!(
            r#"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{{"number":{x}}}"#
        )
    };
    let (analysis, last) = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    );
    let muse = |x| {
        let argument = format!(r#"<atem:parameter name="number">{x}</atem:parameter>"#);
        let invoke = format!("<atem:invoke name=\"f\">\n{argument}\n</atem:invoke>");
        format!(" to=f<|message|><atem:function_calls>\n{invoke}\n</atem:function_calls>")
    };
    let thought = " to=self<|message|>Hm.<|eom|><|start|>assistant";
    for (syntax, with_schema, text, accepted) in [
        ("Muse", false, format!("{thought} to=user<|message|>Any text"), true),
        ("Muse", false, format!("{thought}{}", muse(1)), true),
        ("Muse", false, format!("{thought}{}", muse(2)), false),
        ("Muse", true, format!("{thought} to=user<|message|>{{\"number\": 1}}"), true),
        ("Muse", true, format!("{thought} to=user<|message|>Any text"), false),
        ("Hermes", false, "Any <text>".into(), true),
        ("Hermes", false, hermes(1), true),
        ("Hermes", false, format!("<think>a</think>First: {}", hermes(1)), true),
        ("Hermes", false, format!("First: {}", hermes(2)), false),
        ("Hermes", true, hermes(1), true),
        ("Hermes", true, format!("<think>Still open {}", hermes(1)), true),
        ("Hermes", true, r#"{"number": 1}"#.into(), true),
        ("Hermes", true, "Any text".into(), false),
        ("Llama 3", false, "Any {text}".into(), true),
        ("Llama 3", false, llama(1), true),
        ("Llama 3", false, llama(2), false),
        ("Llama 3", true, llama(1), true),
        ("Llama 3", true, r#"{"number": 1}"#.into(), true),
        ("Harmony", false, format!("{analysis}{last}Any text"), true),
        ("Harmony", false, format!("{analysis}{}", harmony(1)), true),
        ("Harmony", false, format!("{analysis}{}", harmony(2)), false),
        ("Harmony", true, format!("{analysis}{last}{{\"number\": 1}}"), true),
        ("Harmony", true, format!("{analysis}{last}Any text"), false),
        ("Harmony", true, r#"{"number": 1}"#.into(), false),
    ] {
        let constraint =
            with_schema.then(|| Constraint::Json { schema: schema.clone(), strict: true });
        let options = ReplyOptions { constraint, ..ReplyOptions::default() };
        let spec =
            ReplySpec::message(format(syntax), "", &[tool("f", schema.clone(), true)], &options)
                .unwrap();
        assert_eq!(accepts(&spec, &text), accepted, "{text}");
    }
}
