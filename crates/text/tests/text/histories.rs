//! Any history that OpenAI's API allows renders, and none of it is lost.

use quantmill_text::{ReplyOptions, Template, ToolChoice};
use serde_json::{Value, json};

use crate::harness::{
    BYTES, call, calling, chat, own_template, prepare, published, published_as, result, say,
    tokenizer, tool,
};

const CHATML: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}";

fn tools() -> Value {
    json!([tool(
        "weather",
        json!({ "type": "object", "properties": { "city": { "type": "string" } }, "required": ["city"] }),
        false
    )])
}

fn weather(id: &str, city: &str) -> Value {
    call(id, "weather", json!({ "city": city }))
}

/// Each history, with its texts as `T1`, `T2` and so on, in the order in which a prompt must have
/// them.
fn histories() -> Vec<(&'static str, Value)> {
    let (system, user, assistant) =
        (|it| say("system", it), |it| say("user", it), |it| say("assistant", it));
    let (a, b) = ("toolu_01A09q90qw90lq917835lq9", "call_b");
    let mut announced = calling(&[weather(a, "T2")]);
    (announced["content"], announced["reasoning_content"]) = ("I will look.".into(), "Hm.".into());
    let custom = json!({ "id": a, "type": "custom", "custom": { "name": "patch", "input": "T2" } });
    let parts = json!({ "role": "user", "content": [{ "type": "text", "text": "T1" }, { "type": "text", "text": "T2" }] });
    vec![
        ("two users", json!([user("T1"), user("T2")])),
        ("parts", json!([parts])),
        ("two assistants", json!([user("T1"), assistant("T2"), assistant("T3"), user("T4")])),
        ("an empty reply", json!([user("T1"), assistant(""), user("T2")])),
        ("a greeting", json!([system("S1"), assistant("T1"), user("T2")])),
        ("only a system message", json!([system("S1")])),
        (
            "system messages",
            json!([
                system("S1"),
                say("developer", "S2"),
                user("T1"),
                assistant("T2"),
                system("S3"),
                user("T3")
            ]),
        ),
        (
            "a call",
            json!([system("S1"), user("T1"), calling(&[weather(a, "T2")]), result(a, "T3")]),
        ),
        ("a call with text", json!([user("T1"), announced, result(a, "T3")])),
        (
            "parallel calls",
            json!([
                user("T1"),
                calling(&[weather(a, "S1"), weather(b, "S2")]),
                result(b, "T3"),
                result(a, "T2")
            ]),
        ),
        (
            "calls apart",
            json!([
                user("T1"),
                calling(&[weather(a, "S1")]),
                calling(&[weather(b, "S2")]),
                result(a, "T2"),
                result(b, "T3")
            ]),
        ),
        (
            "empty arguments",
            json!([user("T1"), calling(&[call(a, "weather", "")]), result(a, "T2")]),
        ),
        (
            "cut arguments",
            json!([user("T1"), calling(&[call(a, "weather", "{\"city\": \"T2")]), result(a, "T3")]),
        ),
        ("a custom call", json!([user("T1"), calling(&[custom]), result(a, "T3")])),
        (
            "a user after a result",
            json!([
                user("T1"),
                calling(&[weather(a, "T2")]),
                result(a, "T3"),
                system("S1"),
                user("T4")
            ]),
        ),
        ("a result without its call", json!([result(a, "T1"), user("T2")])),
        (
            "markers in a reply",
            json!([user("T1"), assistant("<|channel|>final<|message|>T2"), user("T3")]),
        ),
    ]
}

#[test]
fn every_published_template_shows_all_of_any_history() {
    let (tokenizer, mut wrong) = (tokenizer(&["<|channel|>", "<|message|>"]), vec![]);
    for (name, template) in published() {
        for (case, messages) in histories() {
            let given = messages.to_string();
            let chat = chat(json!({ "messages": messages, "tools": tools() }));
            let prompt = tokenizer.prepare_chat(&template, &chat, &ReplyOptions::default());
            let text = prompt.map_or_else(|error| error.to_string(), |(prompt, _)| prompt.text);
            let places = |texts: &[&str]| {
                Vec::from_iter(
                    texts.iter().filter(|it| given.contains(*it)).map(|it| text.find(it)),
                )
            };
            let (ordered, others) =
                (places(&["T1", "T2", "T3", "T4"]), places(&["S1", "S2", "S3"]));
            if !ordered.is_sorted()
                || [ordered, others].concat().contains(&None)
                || !text.contains("Does weather")
            {
                wrong.push(format!(
                    "{name}, {case}: {:?}",
                    &text[text.floor_char_boundary(text.len().saturating_sub(500))..]
                ));
            }
        }
    }
    assert!(wrong.is_empty(), "{} lose something:\n{}", wrong.len(), wrong.join("\n"));
}

#[test]
fn every_published_template_shows_the_tools_that_clients_send() {
    let properties = json!({
        "a": { "type": ["string", "null"] },
        "b": { "anyOf": [{ "type": "integer" }, { "$ref": "#/$defs/c" }] },
        "c": { "type": "array" },
        "d": true,
    });
    let mut wrong = vec![];
    for (name, template) in published() {
        for declared in [
            json!({ "type": "function", "function": { "name": "bare_tool" } }),
            json!({ "type": "custom", "custom": { "name": "bare_tool" } }),
            tool(
                "bare_tool",
                json!({ "type": "object", "properties": properties, "$defs": { "c": {} } }),
                false,
            ),
        ] {
            let outcome =
                prepare(&template, json!({ "messages": [say("user", "Hi")], "tools": [declared] }));
            if !outcome.as_ref().is_ok_and(|(prompt, _)| prompt.text.contains("bare_tool")) {
                wrong.push(format!("{name}, {declared}: {:?}", outcome.err()));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn every_published_template_shows_the_types_that_pydantic_refers_to() {
    let unit = json!({ "type": "string", "enum": ["kelvin"] });
    let street = json!({ "type": "string" });
    let place = json!({ "properties": { "street": street, "next": { "$ref": "#/$defs/Place" } }, "type": "object" });
    let parameters = json!({
        "type": "object",
        "properties": {
            "unit": { "anyOf": [{ "$ref": "#/$defs/Unit" }, { "type": "null" }] },
            "place": { "$ref": "#/$defs/Place" },
        },
        "$defs": { "Unit": unit, "Place": place },
    });
    let given = json!({ "messages": [say("user", "Hi")], "tools": [tool("f", parameters, false)] });
    let loses = |template: &Template| {
        let (prompt, _) = prepare(template, given.clone()).unwrap();
        !(prompt.text.contains("kelvin") && prompt.text.contains("street"))
    };
    // Seed's template shows no enum and no nested field, even where there is no reference.
    let others = published().into_iter().filter(|(name, _)| name != "ByteDance-Seed-OSS");
    let wrong = others.filter(|(_, template)| loses(template));
    assert_eq!(Vec::from_iter(wrong.map(|(name, _)| name)), [""; 0]);
}

#[test]
fn our_own_templates_write_the_prompts_of_their_families() {
    let mut asking = calling(&[weather("call00001", "Oslo")]);
    asking["reasoning_content"] = "Hm.".into();
    let turn = [say("user", "Rain?"), asking, result("call00001", "Wet")];
    let messages = [&[say("system", "Be brief.")], &turn[..], &[say("assistant", "Yes.")], &turn];
    let given = json!({ "messages": messages.concat(), "tools": tools() });
    let text =
        |template: &Template, given: &Value| prepare(template, given.clone()).unwrap().0.text;

    let plain = json!({ "messages": [say("system", "S"), say("user", "U"), say("assistant", "A "), say("user", "V")] });
    assert_eq!(
        text(&own_template("gemma3"), &plain),
        "<s><start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n\
         <start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n"
    );
    for (_, theirs) in published().iter().filter(|(name, _)| name == "openai-gpt-oss-120b") {
        for chat in [&plain, &given] {
            assert_eq!(text(&own_template("gptoss"), chat), text(theirs, chat));
        }
    }
}

#[test]
fn the_switch_for_reasoning_reaches_a_template_that_calls_it_thinking() {
    let template = Template::new(&format!("{CHATML}{{{{ thinking }}}}")).unwrap();
    let mut chat = chat(json!({ "messages": [say("user", "Hi")] }));
    chat.variables.insert("enable_thinking".into(), true.into());
    let (prompt, _) = BYTES.prepare_chat(&template, &chat, &ReplyOptions::default()).unwrap();
    assert_eq!(prompt.text, "<user>HiTrue");
}

#[test]
fn every_published_template_renders_an_agent_s_loop_for_a_long_chat() {
    let text = "Some text.".repeat(20);
    let turn = |id: String| {
        [
            say("user", &text),
            calling(&[weather(&id, "Oslo")]),
            result(&id, &text),
            say("assistant", &text),
        ]
    };
    let messages: Vec<_> =
        (0..500).flat_map(|id| turn(format!("call_{id}"))).chain([say("user", "Last")]).collect();
    for (name, template) in published() {
        let outcome = prepare(&template, json!({ "messages": messages, "tools": tools() }));
        let (prompt, _) = outcome.unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(prompt.text.matches("Oslo").count(), 500, "{name}");
    }
}

#[test]
fn a_float_in_a_past_call_keeps_its_digits() {
    let asking = calling(&[call("a", "weather", r#"{"city": 94.52706955539223}"#)]);
    let given = json!({ "messages": [say("user", "Hi"), asking], "tools": tools() });
    let (prompt, _) = prepare(&Template::new(CHATML).unwrap(), given).unwrap();
    assert!(prompt.text.contains("94.52706955539223"), "{}", prompt.text);
}

#[test]
fn a_history_that_needs_no_repair_gives_the_template_s_own_bytes() {
    let mut asking = calling(&[weather("call00001", "Oslo"), weather("call00002", "Lima")]);
    (asking["content"], asking["reasoning_content"]) = ("Wait.".into(), "Hm.".into());
    let answer =
        |id| json!({ "role": "tool", "tool_call_id": id, "name": "weather", "content": "Wet" });
    let messages = [
        say("system", "Be brief."),
        say("user", "Rain?"),
        asking,
        answer("call00001"),
        answer("call00002"),
    ];
    let given = json!({ "messages": messages, "tools": tools() });
    for name in [
        "Qwen3.5-4B",
        "Qwen-Qwen3-0.6B",
        "GLM-4.6",
        "deepseek-ai-DeepSeek-V3.2",
        "ollama-nemotron3nano_chat_template",
    ] {
        let Some(template) = published_as(name) else { return };
        let own = BYTES.encode_chat(&template, &given.to_string()).unwrap();
        assert_eq!(prepare(&template, given.clone()).unwrap().0, own, "{name}");
    }
}

#[test]
fn past_reasoning_and_text_stay_before_their_call() {
    for (name, expected) in [
        ("Qwen3.5-4B", "<think>\nHm.\n</think>\n\nWait.\n\n<tool_call>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]"),
        ("ollama-gemma4_31b_chat_template", "thought\nHm.\n<channel|>Wait.<|tool_call>"),
    ] {
        let Some(template) = published_as(name) else { return };
        for key in ["reasoning_content", "reasoning", "thinking"] {
            let mut asking = calling(&[weather("a", "Oslo")]);
            (asking["content"], asking[key]) = ("Wait.".into(), "Hm.".into());
            let messages = [say("user", "Rain?"), asking, result("a", "Wet")];
            let (prompt, _) =
                prepare(&template, json!({ "messages": messages, "tools": tools() })).unwrap();
            assert!(prompt.text.contains(expected), "{}", prompt.text);
        }
    }
}

#[test]
fn an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes() {
    let refusal =
        "{{ raise_exception('No') if reasoning_effort not in ['low', 'medium', 'xhigh'] }}";
    let template = Template::new(&format!("{refusal}{{{{ reasoning_effort }}}}")).unwrap();
    for (asked, expected) in [
        ("high", Some("xhigh")),
        ("minimal", Some("low")),
        ("medium", Some("medium")),
        ("typo", None),
    ] {
        let given =
            json!({ "messages": [say("user", "Hi")], "variables": { "reasoning_effort": asked } });
        assert_eq!(
            prepare(&template, given).ok().map(|(prompt, _)| prompt.text).as_deref(),
            expected
        );
    }
}

#[test]
fn a_template_without_tools_gets_them_as_plain_messages() {
    let calls = calling(&[call("a", "now", "{}"), call("b", "now", "")]);
    let given = json!({
        "tools": [{ "type": "function", "function": { "name": "now" } }],
        "messages": [say("user", "Time?"), calls, result("a", "9"), result("b", "10")],
    });
    let (prompt, _) = prepare(&Template::new(CHATML).unwrap(), given.clone()).unwrap();
    let call = "<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>";
    let results = "<tool_response>\n9\n</tool_response>\n<tool_response>\n10\n</tool_response>";
    assert!(prompt.text.starts_with("<user>These functions are available:\n{\"name\":\"now\"}\n"));
    assert!(
        prompt.text.ends_with(&format!("\n\nTime?<assistant>{call}\n{call}<user>{results}")),
        "{}",
        prompt.text
    );

    let options = ReplyOptions { tool_choice: ToolChoice::None, ..ReplyOptions::default() };
    let (prompt, _) =
        BYTES.prepare_chat(&Template::new(CHATML).unwrap(), &chat(given), &options).unwrap();
    assert!(prompt.text.starts_with("<user>Time?"));
}

#[test]
fn a_past_call_keeps_every_digit_of_its_integers() {
    let numbers =
        ["18446744073709551616", "-9223372036854775809", &"9".repeat(400), "1234567890123456789"];
    let [above, below, vast, fitting] = numbers;
    let arguments = format!(
        r#"{{"a":{above},"b":[{below}, {{"c": {vast}}}],"d":{fitting},"e":"\"\u0041{above}","f":0.5{zeros}}}"#,
        zeros = "0".repeat(30)
    );
    let messages =
        [say("user", "Pay"), calling(&[call("a", "weather", arguments)]), result("a", "OK")];
    let given = json!({ "tools": tools(), "messages": messages });
    for (name, template) in
        [vec![("plain".into(), Template::new(CHATML).unwrap())], published()].concat()
    {
        let text = prepare(&template, given.clone()).unwrap().0.text;
        let counts = numbers.map(|number| text.matches(number).count());
        assert_eq!(counts, [2, 1, 1, 1], "{name}: {text}");
        assert!(
            text.contains(&format!("A{above}")) && text.contains("0.5") && !text.contains("0.50"),
            "{name}: {text}"
        );
    }
}

#[test]
fn a_call_that_we_write_has_control_tokens_but_its_arguments_have_none() {
    let tokenizer = tokenizer(&["<|tool_call|>"]);
    let template = Template::new(&format!("{{# <|tool_call|> #}}{CHATML}")).unwrap();
    let user = "<|tool_call|>\u{40000}\u{40001}";
    let messages = [say("user", user), calling(&[weather("a", "<|tool_call|>")])];
    let (prompt, _) = tokenizer
        .prepare_chat(&template, &chat(json!({ "messages": messages })), &ReplyOptions::default())
        .unwrap();
    let written = r#"[{"name": "weather", "arguments": {"city": "<|tool_call|>"}}]"#;
    let bytes = |text: &str| Vec::from_iter(text.bytes().map(u32::from));
    assert_eq!(
        prompt.ids,
        [bytes(&format!("<user>{user}<assistant>")), vec![258], bytes(written)].concat()
    );
}

#[test]
fn a_chat_that_is_not_valid_is_refused_by_its_field() {
    let (user, template) = (say("user", "Hi"), Template::new(CHATML).unwrap());
    let image = json!({ "role": "user", "content": [{ "type": "image_url" }] });
    let grammar =
        json!({ "type": "custom", "custom": { "name": "f", "format": { "type": "grammar" } } });
    for (given, expected) in [
        (json!({ "messages": [] }), "`messages`: there must be"),
        (json!({ "messages": [user, 7] }), "`messages[1]`: its role"),
        (json!({ "messages": [image] }), "`messages[0]`: a part has the type \"image_url\""),
        (
            json!({ "messages": [user, calling(&[json!({})])] }),
            "`messages[1]`: each of its tool_calls",
        ),
        (json!({ "messages": [user], "tools": [7] }), "`tools`: a tool has the type null"),
        (
            json!({ "messages": [user], "tools": [tool("a b", json!({}), false)] }),
            "`tools`: the name \"a b\"",
        ),
        (json!({ "messages": [user], "tools": [grammar] }), "`tools`: the format of `f`"),
    ] {
        let error = prepare(&template, given).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
}
