//! Requests that are rejected, and their errors.

use quantmill_text::Template;
use serde_json::json;

use crate::harness::{CHAT, Response, TEXT, TestServer, chat};

#[test]
fn a_request_that_cannot_be_met_is_told_why() {
    let server = TestServer::new();
    let said = |content| json!({ "messages": [{ "role": "user", "content": content }] });
    let schema = |it| json!({ "response_format": { "type": "json_schema", "json_schema": { "schema": it, "strict": true } } });
    let tool = |function| json!({ "tools": [{ "type": "function", "function": function }] });
    for (fields, expected) in [
        (said(json!("a".repeat(2000))), "prompt is too long: 2019 tokens > 1024 maximum"),
        (
            said(json!([{ "type": "image_url" }])),
            "`messages[0]`: a part has the type \"image_url\"",
        ),
        (said(json!("a".repeat(3 << 20))), "prompt is too long: at least"),
        (said(json!(null)), "content must be"),
        (json!({ "messages": [{ "role": "<|im_end|>", "content": "" }] }), "role must be"),
        (json!({ "messages": [{ "role": "assistant", "tool_calls": [1] }] }), "name a function"),
        (json!({ "messages": [] }), "at least one"),
        (json!({ "messages": null }), "`messages`: it is required"),
        (json!({ "temperature": "hot" }), "`temperature`: it cannot be read: invalid type"),
        (json!({ "temperature": -1 }), "temperature must be"),
        (json!({ "temperature": 1e300 }), "`temperature`: it cannot be read: number out of range"),
        (json!({ "top_p": 1.5 }), "top-p must be"),
        (json!({ "max_tokens": 0 }), "at least 1"),
        (json!({ "n": 129 }), "at most 128"),
        (json!({ "n": 21 }), "room for 20"),
        (json!({ "stop": 1 }), "a string or a list"),
        (json!({ "stop": vec!["a"; 65] }), "64 strings"),
        (json!({ "top_logprobs": 2 }), "needs `logprobs`"),
        (json!({ "logprobs": true, "top_logprobs": 21 }), "at most 20"),
        (json!({ "logit_bias": { "259": 1 } }), "token 259"),
        (json!({ "logit_bias": { "x": 1 } }), "`logit_bias`"),
        (json!({ "presence_penalty": 3 }), "-2 to 2"),
        (json!({ "repetition_penalty": 0 }), "repetition penalty must be"),
        (json!({ "stop_token_ids": vec![1; 65] }), "64 tokens"),
        (json!({ "guided_regex": "a", "grammar": "root ::= \"a\"" }), "only one"),
        (json!({ "response_format": { "type": "json_schema" } }), "`response_format.schema`"),
        (json!({ "tool_choice": "required" }), "not in `tools`"),
        (json!({ "tool_choice": "always" }), "none, auto, required"),
        (json!({ "tools": [{ "type": "custom" }] }), "only /v1/responses"),
        (tool(json!({ "name": "a b" })), "ASCII letters"),
        (tool(json!({ "name": "a", "description": "a".repeat(1 << 20) })), "limit of 1048576"),
        (schema(json!({ "title": "a".repeat(1 << 18) })), "limit of 262144"),
        (schema(json!({ "type": "array", "uniqueItems": true })), "cannot be enforced"),
        (json!({ "response_format": { "type": "json_object" }, "ignore_eos": true }), "ignore_eos"),
    ] {
        server.post(CHAT, &chat(fields)).assert_error(400, expected);
    }
    for (request, expected) in [
        (json!({ "prompt": "" }), "no tokens"),
        (json!({ "prompt": [[1], [999]] }), "token 999"),
        (json!({ "prompt": vec!["a"; 65], "n": 2 }), "at most 128"),
        (json!({ "prompt": [1, "a"] }), "a list of either"),
        (json!({ "prompt": "a", "suffix": "b" }), "no fill-in-the-middle tokens"),
        (json!({ "prompt": "a", "suffix": "b", "echo": true }), "no `echo`"),
        (json!([]), "not a JSON object"),
    ] {
        server.post(TEXT, &request).assert_error(400, expected);
    }
    server.post(CHAT, &chat(json!({ "model": "other" }))).assert_error(404, "has tiny/llama");
    server.get("/v1/moderations").assert_error(404, "no route");
    server.get(CHAT).assert_error(405, "no route GET");
    let post = |body: &str| Response::read(server.send(&format!("POST {CHAT}"), "", body));
    let deep = ["[", "]"].map(|bracket| bracket.repeat(100_000)).concat();
    post(&format!("{{\"messages\": {deep}}}")).assert_error(400, "recursion limit");
    post(&" ".repeat((4 << 20) + 1)).assert_error(413, "limit of 4194304");
    assert_eq!(server.control.with_state(|it| it.started), 0);
}

#[test]
fn a_chat_fails_when_its_template_does_or_there_is_none() {
    let refusing = Template::new("{{ raise_exception('Roles must alternate') }}").ok();
    for (template, expected) in [(refusing, "Roles must alternate"), (None, "no chat template")] {
        let server = TestServer::with(|setup| setup.template = template);
        server.post(CHAT, &chat(json!({}))).assert_error(400, expected);
        server.post_ok(TEXT, &json!({ "prompt": "a" }));
    }
}

#[test]
fn the_key_guards_all_but_the_probes_and_the_page() {
    let server =
        TestServer::with(|setup| setup.settings.api_keys = vec!["other".into(), "secret".into()]);
    let guarded = "GET /v1/models,GET /v1/models/x,GET /tokenizer_info,POST /tokenize,\
        POST /detokenize,POST /infill,POST /v1/completions,POST /v1/chat/completions,\
        POST /v1/responses,POST /v1/responses/input_tokens,GET /v1/responses/x,\
        DELETE /v1/responses/x,POST /v1/messages,POST /v1/messages/count_tokens";
    for line in guarded.split(',') {
        for key in ["", "Bearer", "Bearer secre", "Bearer secrets", "Bearer Secret", "Basic secret"]
        {
            let header = format!("Authorization: {key}\r\n");
            let error = &Response::read(server.send(line, &header, "")).json(401)["error"];
            assert!(error["message"].as_str().unwrap().contains("API key"));
        }
        for (headers, is_refused) in [
            ("Authorization: bearer secret\r\n", false),
            ("X-Api-Key: secret\r\n", false),
            ("X-Api-Key: secret\r\nAuthorization: Bearer unused\r\n", false),
            ("X-Api-Key: secre\r\n", true),
        ] {
            assert_eq!(Response::read(server.send(line, headers, "")).status == 401, is_refused);
        }
    }
    for path in ["/health", "/metrics", "/", "/chat.js", "/chat.css"] {
        assert_eq!(server.get(path).status, 200);
    }
}

#[test]
fn cross_origin_requests_need_an_allowed_origin() {
    let server = TestServer::with(|setup| {
        setup.settings.origins = vec!["https://friend.example".into()];
        setup.settings.api_keys = vec!["k".into()];
    });
    for (line, origin, host, status, shared) in [
        ("GET /v1/models", "http://localhost:1", "localhost:1", 200, false),
        ("GET /v1/models", "http://[::1]:1", "[::1]:1", 200, false),
        ("GET /v1/models", "http://localhost:2", "localhost:1", 200, true),
        ("GET /v1/models", "https://127.0.0.1", "localhost:1", 200, true),
        ("GET /v1/models", "http://[::1]:2", "localhost:1", 200, true),
        ("GET /v1/models", "http://tauri.localhost", "localhost:1", 200, true),
        ("GET /v1/models", "tauri://localhost", "localhost:1", 200, true),
        ("GET /v1/models", "app://obsidian.md", "localhost:1", 200, true),
        ("OPTIONS /v1/messages", "vscode-webview://0a1b", "localhost:1", 204, true),
        ("GET /v1/models", "http://localhost.other.example", "localhost:1", 403, false),
        ("GET /v1/models", "http://127.0.0.1.other.example", "localhost:1", 403, false),
        ("GET /v1/models", "http://notlocalhost", "localhost:1", 403, false),
        ("GET /v1/models", "http://192.0.2.1", "localhost:1", 403, false),
        ("GET /v1/models", "null", "localhost:1", 403, false),
        ("POST /v1/completions", "https://other.example", "localhost:1", 403, false),
        ("POST /v1/completions", "http://rebound.example:1", "rebound.example:1", 403, false),
        ("OPTIONS /v1/completions", "https://other.example", "localhost:1", 403, false),
        ("OPTIONS /v1/completions", "https://friend.example", "localhost:1", 204, true),
        ("POST /v1/completions", "https://friend.example", "localhost:1", 400, true),
    ] {
        let key = if line.starts_with("OPTIONS") { "" } else { "Authorization: Bearer k\r\n" };
        let headers = format!("Origin: {origin}\r\nHost: {host}\r\n{key}");
        let response = Response::read(server.send(line, &headers, ""));
        let found = (response.status, response.head.contains("access-control-allow-origin"));
        assert_eq!(found, (status, shared), "{line} from {origin}");
    }
}
