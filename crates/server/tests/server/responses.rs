//! OpenAI's Responses API.

use serde_json::{Value, json};

use crate::harness::{RESPONSES, Response, TestServer, call, types, wait_until, with};

fn tools() -> Value {
    let function = |name| json!({ "type": "function", "name": name, "description": "Does", "parameters": { "type": "object" } });
    json!([
        function("heat"),
        { "type": "custom", "name": "apply_patch", "description": "Edits" },
        { "type": "namespace", "name": "mcp__home", "description": "", "tools": [function("cool")] },
        { "type": "web_search" },
    ])
}

fn without_ids(output: &Value) -> Value {
    let mut output = output.clone();
    for item in output.as_array_mut().unwrap() {
        item.as_object_mut().unwrap().retain(|key, _| !key.ends_with("id"));
    }
    output
}

/// Checks that a stream's events build its final response, and returns that.
fn checked(events: &[Value]) -> Value {
    let response = &events.last().unwrap()["response"];
    for (index, event) in events.iter().enumerate() {
        assert_eq!(event["sequence_number"], index);
    }
    for (index, item) in response["output"].as_array().unwrap().iter().enumerate() {
        let own = Vec::from_iter(events.iter().filter(|event| event["output_index"] == index));
        assert_eq!([&own[0]["item"]["id"], &own[1]["item_id"]], [&item["id"]; 2]);
        assert_eq!(&own.last().unwrap()["item"], item);
        let joined: String = own.iter().filter_map(|event| event["delta"].as_str()).collect();
        let texts = [&item["content"][0]["text"], &item["arguments"], &item["input"]];
        assert_eq!(Some(&*joined), texts.iter().find_map(|text| text.as_str()));
    }
    response.clone()
}

fn both_ways(server: &TestServer, script: &str, request: &Value) -> [Value; 2] {
    [false, true].map(|stream| {
        wait_until(|| server.load() == [0, 0]);
        server.script(script);
        let response = server.post(RESPONSES, &with(request.clone(), json!({ "stream": stream })));
        if stream { checked(&response.events()) } else { response.json(200) }
    })
}

#[test]
fn reasoning_text_and_calls_are_items_whether_streamed_or_not() {
    let calls = [
        call("heat", r#"{"n": 1}"#),
        call("apply_patch", r#"{"input": "*** \"é\"\n\ud83d\ude00\\"}"#),
        call("mcp__home__cool", "{}"),
    ];
    let script = format!("<think>Hm.</think>Wait.{}", calls.concat());
    let request =
        json!({ "input": "a", "tools": tools(), "model": "gpt-5-codex", "temperature": 0.7 });
    for response in both_ways(&TestServer::agentic(), &script, &request) {
        let (status, text) = (
            "completed",
            json!({ "type": "output_text", "text": "Wait.", "annotations": [], "logprobs": [] }),
        );
        let expected = json!([
            { "type": "reasoning", "summary": [], "content": [{ "type": "reasoning_text", "text": "Hm." }], "status": status },
            { "type": "message", "role": "assistant", "content": [text], "status": status },
            { "type": "function_call", "name": "heat", "arguments": r#"{"n": 1}"#, "status": status },
            { "type": "custom_tool_call", "name": "apply_patch", "input": "*** \"é\"\n😀\\", "status": status },
            { "type": "function_call", "name": "cool", "namespace": "mcp__home", "arguments": "{}", "status": status },
        ]);
        assert_eq!(without_ids(&response["output"]), expected);
        assert_eq!([&response["status"], &response["model"]], [status, "tiny/llama"]);
        assert_eq!([&response["tools"], &response["temperature"]], [&tools(), &json!(0.7)]);
        assert_eq!(response["usage"]["output_tokens"], script.len() + 1);
    }
}

#[test]
fn a_stream_has_its_events_in_order_and_a_free_form_input_comes_as_it_is_written() {
    let server = TestServer::agentic();
    server.script(&format!("Hi{}", call("apply_patch", r#"{"input": "abc"}"#)));
    let events =
        server.post(RESPONSES, &json!({ "input": "a", "tools": tools(), "stream": true })).events();
    let expected = "created in_progress output_item.added content_part.added output_text.delta \
        output_text.done content_part.done output_item.done output_item.added \
        custom_tool_call_input.delta custom_tool_call_input.done output_item.done completed";
    assert_eq!(types(&events).join(" ").replace("response.", ""), expected);
    let deltas = Vec::from_iter(events.iter().filter_map(|event| event["delta"].as_str()));
    assert_eq!(deltas, ["H", "i", "a", "b", "c"]);
}

#[test]
fn a_response_at_its_limit_is_incomplete() {
    let request = json!({ "input": "a", "max_output_tokens": 2 });
    for response in both_ways(&TestServer::new(), "abc", &request) {
        assert_eq!([&response["status"], &response["output"][0]["status"]], ["incomplete"; 2]);
        assert_eq!(response["incomplete_details"]["reason"], "max_output_tokens");
    }
    let server = TestServer::agentic();
    server.script(&call("apply_patch", r#"{"input": "rm -r build/cache and more"}"#));
    let request = json!({ "input": "a", "tools": tools(), "max_output_tokens": 69 });
    let item = server.post_ok(RESPONSES, &request)["output"][0].take();
    assert!(item["input"].as_str().unwrap().starts_with(r#"{"input": "rm -r"#), "{item}");
}

#[test]
fn a_history_gives_the_prompt_of_the_same_chat() {
    let parts = |kind, text| json!([{ "type": kind, "text": text }]);
    let request = json!({
        "instructions": "Be brief.",
        "reasoning": { "effort": "high", "summary": "auto" },
        "text": { "verbosity": "low" },
        "include": ["reasoning.encrypted_content"],
        "tools": [tools()[3]],
        "input": [
            { "type": "additional_tools", "role": "developer", "tools": [tools()[2]] },
            { "type": "message", "role": "user", "content": parts("input_text", "Go.") },
            { "type": "reasoning", "summary": parts("summary_text", "Hm."), "encrypted_content": "x" },
            { "type": "web_search_call", "id": "ws_1" },
            { "id": "msg_1", "role": "assistant", "content": parts("output_text", "Wait.") },
            { "type": "function_call", "call_id": "a", "name": "cool", "namespace": "mcp__home", "arguments": "{}" },
            { "type": "custom_tool_call", "call_id": "b", "name": "apply_patch", "input": "x\n" },
            { "type": "function_call_output", "call_id": "a", "output": "Cool" },
            { "type": "custom_tool_call_output", "call_id": "b", "output": parts("input_text", "Done") },
        ],
    });
    let called = |id, name, arguments| json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } });
    let function = json!({ "name": "mcp__home__cool", "description": "Does", "parameters": { "type": "object" } });
    let calls =
        [called("a", "mcp__home__cool", "{}"), called("b", "apply_patch", r#"{"input": "x\n"}"#)];
    let same = json!({
        "reasoning_effort": "high",
        "tools": [{ "type": "function", "function": function }],
        "messages": [
            { "role": "system", "content": "Be brief." },
            { "role": "user", "content": "Go." },
            { "role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls },
            { "role": "tool", "tool_call_id": "a", "content": "Cool" },
            { "role": "tool", "tool_call_id": "b", "content": "Done" },
        ],
    });
    let server = TestServer::agentic();
    server.assert_prompt(RESPONSES, &request, &same);
    let count = server.post_ok("/v1/responses/input_tokens", &request);
    assert_eq!(count["input_tokens"], server.post_ok("/tokenize", &same)["count"]);
}

#[test]
fn a_stored_response_can_be_continued_but_its_instructions_are_not_kept() {
    let server = TestServer::agentic();
    let said = |role, text| json!({ "role": role, "content": text });
    for first in both_ways(&server, "b", &json!({ "instructions": "Old", "input": "a" })) {
        server.script("d");
        let second = server
            .post_ok(RESPONSES, &json!({ "previous_response_id": first["id"], "input": "c" }));
        let third =
            json!({ "previous_response_id": second["id"], "instructions": "New", "input": "e" });
        let turns = [
            ("system", "New"),
            ("user", "a"),
            ("assistant", "b"),
            ("user", "c"),
            ("assistant", "d"),
            ("user", "e"),
        ];
        let messages = turns.map(|(role, text)| said(role, text));
        server.assert_prompt(RESPONSES, &third, &json!({ "messages": messages }));

        let reference = json!({ "type": "item_reference", "id": first["output"][0]["id"] });
        let input = json!({ "input": [messages[1], reference, messages[3]] });
        server.assert_prompt(RESPONSES, &input, &json!({ "messages": messages[1..4] }));
    }
}

fn send(server: &TestServer, key: &str, line: &str, body: &Value) -> Response {
    Response::read(server.send(
        line,
        &format!("Authorization: Bearer {key}\r\n"),
        &body.to_string(),
    ))
}

fn create(server: &TestServer, key: &str, fields: Value) -> Response {
    let request =
        with(json!({ "input": "a", "max_output_tokens": 1, "logit_bias": { "70": 100 } }), fields);
    send(server, key, "POST /v1/responses", &request)
}

fn path_of(response: &Value) -> String {
    format!("{RESPONSES}/{}", response["id"].as_str().unwrap())
}

#[test]
fn only_its_own_client_can_reach_a_stored_response() {
    let server = TestServer::with(|setup| setup.settings.api_keys = vec!["a".into(), "b".into()]);
    let response = create(&server, "a", json!({})).json(200);
    let (path, none) = (path_of(&response), Value::Null);
    let by_id = json!({ "previous_response_id": response["id"] });
    let by_item = json!({ "input": [{ "id": response["output"][0]["id"] }] });
    let statuses = |key| {
        let [get, delete] = ["GET", "DELETE"].map(|method| format!("{method} {path}"));
        let uses = [&by_id, &by_item].map(|fields| create(&server, key, fields.clone()).status);
        (uses, [get, delete].map(|line| send(&server, key, &line, &none).status))
    };
    assert_eq!(send(&server, "a", &format!("GET {path}"), &none).json(200), response);
    assert_eq!(statuses("b"), ([400; 2], [404; 2]));
    assert_eq!(statuses("a"), ([200; 2], [200; 2]));
    assert_eq!(statuses("a"), ([400; 2], [404; 2]), "it was deleted");
    let unstored = create(&server, "a", json!({ "store": false })).json(200);
    let error = create(&server, "a", json!({ "previous_response_id": unstored["id"] })).json(400);
    assert_eq!(error["error"]["code"], "previous_response_not_found");
}

#[test]
fn a_client_that_fills_the_store_loses_its_own_oldest() {
    let server = TestServer::with(|setup| {
        (setup.settings.api_keys, setup.settings.store_bytes) =
            (vec!["a".into(), "b".into()], 10_000);
    });
    let modest = create(&server, "a", json!({})).json(200);
    let many = Vec::from_iter((0..30).map(|_| create(&server, "b", json!({})).json(200)));
    let status = |key, response| {
        send(&server, key, &format!("GET {}", path_of(response)), &Value::Null).status
    };
    assert_eq!(
        [status("a", &modest), status("b", &many[0]), status("b", &many[29])],
        [200, 404, 200]
    );
}

#[test]
fn calls_can_be_forced_and_output_held_to_a_schema() {
    let server = TestServer::new();
    let schema = json!({ "type": "object", "additionalProperties": false });
    let function = |name| json!({ "type": "function", "name": name, "parameters": schema });
    let named = json!({ "type": "function", "name": "b" });
    let allowed = json!({ "type": "allowed_tools", "mode": "required", "tools": [named] });
    for choice in [named, allowed] {
        let tools = [function("a"), function("b")];
        let request = json!({ "input": "a", "tools": tools, "tool_choice": choice, "parallel_tool_calls": false });
        let item = server.post_ok(RESPONSES, &request)["output"][0].take();
        assert_eq!([&item["name"], &item["arguments"]], ["b", "{}"]);
    }
    let format =
        json!({ "type": "json_schema", "name": "x", "schema": { "const": 42 }, "strict": true });
    let response =
        server.post_ok(RESPONSES, &json!({ "input": "a", "text": { "format": format } }));
    assert_eq!(response["output"][0]["content"][0]["text"].as_str().unwrap().trim(), "42");
}

#[test]
fn what_cannot_be_done_is_refused_and_an_overflow_fails_a_stream() {
    let (server, hosted) = (TestServer::new(), json!({ "type": "web_search" }));
    let long = json!({ "input": "a".repeat(2000) });
    for (fields, expected) in [
        (json!({ "input": null }), "`input`: there must be"),
        (
            json!({ "input": [{ "role": "user", "content": [{ "type": "input_image" }] }] }),
            "only text",
        ),
        (json!({ "input": [{ "type": "function_call", "name": "a" }] }), "`input[0].call_id`"),
        (json!({ "input": [{ "type": "compaction" }] }), "compacted"),
        (json!({ "tools": [hosted], "tool_choice": hosted }), "no hosted tools"),
        (json!({ "tools": [hosted], "tool_choice": "required" }), "`tool_choice`"),
        (json!({ "conversation": "c" }), "`conversation`"),
        (long.clone(), "exceeds the context window"),
    ] {
        server.post(RESPONSES, &with(json!({ "input": "a" }), fields)).assert_error(400, expected);
    }
    server
        .post(RESPONSES, &json!({ "input": "a", "model": "gpt-oss" }))
        .assert_error(404, "no model");
    let events = server.post(RESPONSES, &with(long, json!({ "stream": true }))).events();
    assert_eq!(events.last().unwrap()["response"]["error"]["code"], "context_length_exceeded");
}
