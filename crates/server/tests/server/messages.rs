//! Anthropic's Messages API.

use serde_json::{Value, json};

use crate::harness::{MESSAGES, Response, TestServer, call, chat, types, wait_until, with};

fn ask(fields: Value) -> Value {
    with(chat(json!({ "max_tokens": 500 })), fields)
}

fn tools() -> Value {
    let schema = json!({ "type": "object", "properties": { "n": { "enum": [1] } }, "required": ["n"], "additionalProperties": false });
    json!([
        { "name": "heat", "description": "Heats", "input_schema": schema },
        { "type": "web_search_20250305", "name": "web_search" },
    ])
}

/// The message that a stream's events build, as the SDKs build it.
fn accumulate(events: &[Value]) -> Value {
    let (mut message, mut input) = (events[0]["message"].clone(), String::new());
    for event in events {
        let (index, delta) = (event["index"].as_u64().unwrap_or(0) as usize, &event["delta"]);
        match (event["type"].as_str().unwrap(), delta["type"].as_str()) {
            ("content_block_start", _) => {
                message["content"]
                    .as_array_mut()
                    .unwrap()
                    .insert(index, event["content_block"].clone());
            }
            (_, Some("input_json_delta")) => input += delta["partial_json"].as_str().unwrap(),
            (_, Some(kind)) => {
                let key = kind.strip_suffix("_delta").unwrap();
                let Value::String(text) = &mut message["content"][index][key] else {
                    panic!("{event}")
                };
                *text += delta[key].as_str().unwrap();
            }
            ("content_block_stop", _) if !input.is_empty() => {
                message["content"][index]["input"] = std::mem::take(&mut input).parse().unwrap();
            }
            ("message_delta", _) => {
                message = with(with(message, delta.clone()), json!({ "usage": event["usage"] }));
            }
            _ => {}
        }
    }
    message
}

/// The answers to a request, whole and streamed, of a model that says `script`.
fn both_ways(server: &TestServer, script: &str, request: &Value) -> [Value; 2] {
    [false, true].map(|stream| {
        wait_until(|| server.load() == [0, 0]);
        server.script(script);
        let response = server.post(MESSAGES, &with(request.clone(), json!({ "stream": stream })));
        if stream { accumulate(&response.events()) } else { response.json(200) }
    })
}

#[test]
fn reasoning_text_and_calls_are_blocks_whether_streamed_or_not() {
    let server = TestServer::agentic();
    let script =
        format!("<think>Hm.</think>Wait.{}{}", call("heat", r#"{"n": "é"}"#), call("heat", "{}"));
    let messages = both_ways(&server, &script, &ask(json!({ "tools": tools() })));
    for mut message in messages.clone() {
        let blocks = message["content"].as_array_mut().unwrap();
        assert!(
            blocks[0]["signature"].take() != "" && blocks[2]["id"].take() != blocks[3]["id"].take()
        );
        let expected = json!([
            { "type": "thinking", "thinking": "Hm.", "signature": null },
            { "type": "text", "text": "Wait." },
            { "type": "tool_use", "id": null, "name": "heat", "input": { "n": "é" } },
            { "type": "tool_use", "id": null, "name": "heat", "input": {} },
        ]);
        assert_eq!((&message["content"], &message["stop_reason"]), (&expected, &json!("tool_use")));
        assert_eq!(message["usage"]["output_tokens"], script.len() + 1);
        assert_eq!(
            message["usage"]["output_tokens_details"]["thinking_tokens"],
            "<think>Hm.".len()
        );
    }
    // The input is what was not cached, and with the rest it is what `count_tokens` gives.
    let count = server.post_ok("/v1/messages/count_tokens", &chat(json!({ "tools": tools() })));
    let count = count["input_tokens"].as_u64().unwrap();
    let inputs = messages
        .map(|it| json!([it["usage"]["input_tokens"], it["usage"]["cache_read_input_tokens"]]));
    let cached = (count - 1) / 32 * 32;
    assert_eq!(inputs, [json!([count, 0]), json!([count - cached, cached])]);
}

#[test]
fn a_stream_has_its_events_in_order() {
    let server = TestServer::new();
    server.script("Hi");
    let events = server.post(MESSAGES, &ask(json!({ "stream": true }))).events();
    let expected = "message_start content_block_start content_block_delta content_block_stop \
                    message_delta message_stop";
    assert_eq!(types(&events).join(" "), expected);
}

#[test]
fn each_ending_has_its_reason() {
    let (server, long) = (TestServer::new(), "a".repeat(2000));
    for (script, fields, reason, sequence) in [
        ("one two", json!({}), "end_turn", None),
        ("one two", json!({ "max_tokens": 2 }), "max_tokens", None),
        ("one two", json!({ "max_tokens": 0 }), "max_tokens", None),
        ("one two", json!({ "stop_sequences": ["six", "tw"] }), "stop_sequence", Some("tw")),
        (&long, json!({ "max_tokens": 32_000 }), "model_context_window_exceeded", None),
    ] {
        for message in both_ways(&server, script, &ask(fields)) {
            assert_eq!(
                json!([message["stop_reason"], message["stop_sequence"]]),
                json!([reason, sequence])
            );
        }
    }
}

#[test]
fn a_call_that_is_cut_short_fits_no_tool() {
    let server = TestServer::agentic();
    server.script(&call("heat", r#"{"n": "a long text that never ends"}"#));
    let message = server.post_ok(MESSAGES, &ask(json!({ "tools": tools(), "max_tokens": 56 })));
    assert_eq!(message["stop_reason"], "max_tokens");
    assert!(
        message["content"][0]["input"]["INVALID_JSON"]
            .as_str()
            .unwrap()
            .starts_with(r#"{"n": "a "#)
    );
}

#[test]
fn a_call_keeps_every_digit_of_a_long_integer() {
    let (server, digits) = (TestServer::agentic(), "123456789012345678901234567890");
    server.script(&call("heat", &format!(r#"{{"n": {digits}}}"#)));
    let response = server.post(MESSAGES, &ask(json!({ "tools": tools() })));
    assert_eq!(response.json(200)["stop_reason"], "tool_use");
    assert!(response.body.contains(digits), "{}", response.body);
}

#[test]
fn a_history_gives_the_prompt_of_the_same_chat() {
    let text = |text: &str| json!({ "type": "text", "text": text, "cache_control": { "type": "ephemeral" } });
    let used = |id| json!({ "type": "tool_use", "id": id, "name": "heat", "input": { "n": 1 } });
    let note = json!({ "type": "document", "title": "Note", "source": { "type": "text", "data": "Cold" } });
    let request = ask(json!({
        "model": "claude-sonnet-4-5",
        "system": [text("x-anthropic-billing-header: cc_version=2; cch=a5145;"), text("Be"), text("brief.")],
        "thinking": { "type": "enabled", "budget_tokens": 1024 },
        "output_config": { "effort": "low" },
        "context_management": { "edits": [] },
        "tools": tools(),
        "messages": [
            { "role": "user", "content": [note, text("Heat it.")] },
            { "role": "assistant", "content": [
                { "type": "thinking", "thinking": "Hm.", "signature": "x" },
                { "type": "redacted_thinking", "data": "x" },
                text("Wait."), used("toolu_1"), used("toolu_2"),
            ] },
            { "role": "user", "content": [
                { "type": "tool_result", "tool_use_id": "toolu_1", "content": [text("Done"), { "type": "image" }] },
                { "type": "tool_result", "tool_use_id": "toolu_2", "content": "No", "is_error": true },
                text("And?"),
            ] },
        ],
    }));
    let called = |id| json!({ "id": id, "type": "function", "function": { "name": "heat", "arguments": r#"{"n":1}"# } });
    let function =
        json!({ "name": "heat", "description": "Heats", "parameters": tools()[0]["input_schema"] });
    let image = "[The result has a part of type image, which this model cannot read.]";
    let same = json!({
        "reasoning_effort": "low",
        "tools": [{ "type": "function", "function": function }],
        "messages": [
            { "role": "system", "content": "Be\nbrief." },
            { "role": "user", "content": "Note\nCold\nHeat it." },
            { "role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [called("toolu_1"), called("toolu_2")] },
            { "role": "tool", "tool_call_id": "toolu_1", "content": format!("Done\n{image}") },
            { "role": "tool", "tool_call_id": "toolu_2", "content": "Error: No" },
            { "role": "user", "content": "And?" },
        ],
    });
    let server = TestServer::agentic();
    server.assert_prompt(MESSAGES, &request, &same);

    let off = json!({ "chat_template_kwargs": { "enable_thinking": false } });
    server.assert_prompt(MESSAGES, &ask(json!({ "thinking": { "type": "disabled" } })), &chat(off));
    let prefill =
        json!([{ "role": "user", "content": "a" }, { "role": "assistant", "content": "b" }]);
    let continued = json!({ "messages": prefill, "continue_final_message": true });
    server.assert_prompt(MESSAGES, &ask(json!({ "messages": prefill })), &continued);
}

#[test]
fn calls_can_be_forced_and_output_held_to_a_schema() {
    let server = TestServer::agentic();
    let off = json!({ "tools": tools(), "seed": 1 });
    for choice in [
        json!({ "type": "any", "disable_parallel_tool_use": true }),
        json!({ "type": "tool", "name": "heat" }),
    ] {
        server.control.with_state(|it| it.script = crate::harness::ids("<think></think>").into());
        let message =
            server.post_ok(MESSAGES, &with(ask(off.clone()), json!({ "tool_choice": choice })));
        let [block] = &message["content"].as_array().unwrap()[..] else { panic!("{message}") };
        assert_eq!(block["input"], json!({ "n": 1 }));
    }
    let format = json!({ "format": { "type": "json_schema", "schema": { "const": 42 } } });
    let message = TestServer::new().post_ok(MESSAGES, &ask(json!({ "output_config": format })));
    assert_eq!(message["content"][0]["text"].as_str().unwrap().trim(), "42");
}

#[test]
fn a_user_has_a_scope_of_their_own() {
    let server = TestServer::new();
    let cached = ["a", "b", "a"].map(|user| {
        let request = ask(
            json!({ "system": "a".repeat(32), "max_tokens": 1, "metadata": { "user_id": user } }),
        );
        server.post_ok(MESSAGES, &request)["usage"]["cache_read_input_tokens"].take()
    });
    assert_eq!(cached, [0, 0, 64]);
}

#[test]
fn errors_and_models_have_anthropics_shapes() {
    let server = TestServer::new();
    let said = |content| ask(json!({ "messages": [{ "role": "user", "content": content }] }));
    let invalid = "invalid_request_error";
    for (request, status, kind, expected) in [
        (chat(json!({})), 400, invalid, "`max_tokens`: it is required"),
        (
            said(json!("a".repeat(2000))),
            400,
            invalid,
            "prompt is too long: 2019 tokens > 1024 maximum",
        ),
        (said(json!([{ "type": "image" }])), 400, invalid, "`messages[0].content[0].type`"),
        (said(json!(null)), 400, invalid, "`messages[0].content`: it is required"),
        (ask(json!({ "messages": [] })), 400, invalid, "at least one"),
        (
            ask(
                json!({ "tool_choice": { "type": "tool", "name": "web_search" }, "tools": tools() }),
            ),
            400,
            invalid,
            "`tool_choice`",
        ),
        (ask(json!({ "model": "other" })), 404, "not_found_error", "has tiny/llama"),
    ] {
        let response = server.post(MESSAGES, &request);
        let body = response.json(status);
        assert_eq!([&body["type"], &body["error"]["type"]], ["error", kind]);
        assert!(body["error"]["message"].as_str().unwrap().contains(expected), "{body}");
        assert_eq!(
            body["request_id"].as_str().unwrap().to_lowercase(),
            response.header("request-id")
        );
    }
    let get = |line| Response::read(server.send(line, "anthropic-version: 2023-06-01\r\n", ""));
    assert_eq!(get("GET /v1/models/other").json(404)["error"]["type"], "not_found_error");
    assert_eq!(get("GET /v1/models").json(200)["data"][0]["max_input_tokens"], 1024);
}
