//! The fields of other servers, where defaults come from, and what is ignored.

use quantmill_engine::SamplingOptions;
use serde_json::{Value, json};

use crate::harness::{CHAT, END, MESSAGES, RESPONSES, TEXT, TestServer, chat, ids, with};

fn complete(server: &TestServer, fields: Value) -> Value {
    let request = with(json!({ "prompt": "x", "max_tokens": 40 }), fields);
    server.post_ok(TEXT, &request)["choices"][0].take()
}

/// Greedy, with `a` far likelier than any other token but `b`.
fn favouring_a(fields: Value) -> Value {
    let [a, b] = ["a", "b"].map(|letter| ids(letter)[0].to_string());
    with(json!({ "temperature": 0, "logit_bias": { a: 100, b: 60 } }), fields)
}

#[test]
fn neutral_and_unknown_fields_change_nothing() {
    let server = TestServer::new();
    let expected = complete(&server, json!({ "seed": 1 }));
    let front_end = json!({
        "seed": 1, "top_a": 0, "typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "top_n_sigma": -1,
        "xtc_probability": 0, "xtc_threshold": 0.1, "dry_multiplier": 0, "dry_base": 1.75,
        "dry_sequence_breakers": "[\"\\n\"]", "repeat_penalty": 1, "logit_bias": [], "grammar": "",
        "guided_choice": [], "length_penalty": 1, "early_stopping": false, "min_tokens": 0,
        "skip_special_tokens": true, "spaces_between_special_tokens": true, "best_of": 1,
        "suffix": "", "logprobs": false, "never_heard_of": { "a": [1] },
    });
    assert_eq!(complete(&server, front_end), expected);
    server.post_ok(CHAT, &chat(json!({ "max_tokens": 1, "tools": [{ "type": "web_search" }] })));
}

#[test]
fn all_that_would_change_the_answer_is_named_at_once() {
    let server = TestServer::new();
    let fields = json!({ "top_a": 0.5, "mirostat": 2, "audio": {}, "typical_p": 1, "other": 1 });
    let error = server.post(CHAT, &chat(fields)).json(400)["error"].take();
    let expected = "`audio`: it is not supported; `mirostat`: only 0 is supported; `top_a`: only 0 \
                    is supported";
    assert_eq!([&error["message"], &error["code"]], [expected, "unsupported_parameter"]);
    let request = json!({ "input": "a", "background": true, "n": 2, "top_logprobs": 1 });
    server.post(RESPONSES, &request).assert_error(400, "false is supported; `n`: only 1");
}

#[test]
fn minus_one_means_no_seed_and_no_limit() {
    let server = TestServer::new();
    let [first, second] =
        [0; 2].map(|_| complete(&server, json!({ "seed": -1, "ignore_eos": true })));
    assert_ne!(first, second);
    let long = "a".repeat(50);
    for fields in [json!({ "max_tokens": -1 }), json!({ "max_tokens": null, "n_predict": -1 })] {
        server.script(&long);
        assert_eq!(complete(&server, fields)["text"], long);
    }
}

#[test]
fn a_request_overrides_the_servers_defaults_in_every_protocol() {
    let greedy = SamplingOptions { top_k: Some(1), ..SamplingOptions::default() };
    let server = TestServer::with(|setup| setup.sampling = greedy);
    for (path, request, text) in [
        (TEXT, json!({ "prompt": "x" }), "/choices/0/text"),
        (CHAT, chat(json!({ "max_tokens": 16 })), "/choices/0/message/content"),
        (MESSAGES, chat(json!({ "max_tokens": 16 })), "/content/0/text"),
        (RESPONSES, json!({ "input": "x", "max_output_tokens": 16 }), "/output/0/content/0/text"),
    ] {
        let ask = |fields| {
            let request = with(with(request.clone(), json!({ "ignore_eos": true })), fields);
            server.post_ok(path, &request).pointer(text).unwrap().clone()
        };
        let expected = ask(json!({ "temperature": 0, "top_k": 0 }));
        assert_eq!(ask(json!({ "seed": 1 })), expected);
        assert_ne!(ask(json!({ "seed": 1, "top_k": 0 })), expected);
    }
}

#[test]
fn the_repetition_penalty_has_the_window_of_the_name_that_it_is_given_under() {
    let server = TestServer::new();
    let text = |fields| {
        let common = json!({ "temperature": 0, "max_tokens": 200, "ignore_eos": true });
        complete(&server, with(common, fields))["text"].take()
    };
    let [off, recent, all] =
        [0, 64, -1].map(|last| text(json!({ "repetition_penalty": 9, "repeat_last_n": last })));
    assert!(off != recent && recent != all);
    assert_eq!(text(json!({})), off);
    assert_eq!(text(json!({ "repeat_penalty": 9 })), recent);
    assert_eq!(text(json!({ "repetition_penalty": 9 })), all);
}

#[test]
fn dry_breaks_a_run_unless_it_is_told_not_to() {
    let server = TestServer::new();
    let dry = json!({ "dry_multiplier": 100, "dry_allowed_length": 3, "max_tokens": 5 });
    for (fields, expected) in [
        (json!({}), "aaaab"),
        (json!({ "dry_allowed_length": 9 }), "aaaaa"),
        (json!({ "dry_penalty_last_n": 0 }), "aaaaa"),
        (json!({ "dry_sequence_breakers": ["a"] }), "aaaaa"),
    ] {
        assert_eq!(complete(&server, favouring_a(with(dry.clone(), fields)))["text"], expected);
    }
}

#[test]
fn tokens_can_end_a_completion_but_not_before_the_minimum() {
    let (server, [a, b]) = (TestServer::new(), ["a", "b"].map(|letter| ids(letter)[0]));
    for (fields, expected) in [
        (json!({ "stop_token_ids": [a] }), ""),
        (json!({ "stop_token_ids": [a], "min_tokens": 3 }), "bbb"),
        (json!({ "stop_token_ids": [a], "min_tokens": 3, "ignore_eos": true }), "bbb"),
        (json!({ "logit_bias": [[END, 100], [b, 60]], "min_tokens": 2 }), "bb"),
        (json!({ "logit_bias": [[a, false], [END, 60]] }), ""),
    ] {
        let choice = complete(&server, favouring_a(fields));
        assert_eq!([&choice["text"], &choice["finish_reason"]], [expected, "stop"]);
    }
}

#[test]
fn a_constraint_holds_under_each_of_its_names() {
    let server = TestServer::new();
    let (schema, grammar) = (json!({ "const": 42 }), r#"root ::= "4" [2]"#);
    for fields in [
        json!({ "json_schema": schema }),
        json!({ "guided_json": schema.to_string() }),
        json!({ "guided_regex": "4[2]" }),
        json!({ "guided_choice": ["42"] }),
        json!({ "guided_grammar": r#"start: "42""# }),
        json!({ "grammar": grammar }),
        json!({ "response_format": { "type": "json_object", "schema": schema } }),
        json!({ "structured_outputs": { "json": schema } }),
        json!({ "structured_outputs": { "regex": "42" } }),
        json!({ "structured_outputs": { "choice": ["42"] } }),
        json!({ "structured_outputs": { "grammar": grammar } }),
    ] {
        assert_eq!(
            complete(&server, fields.clone())["text"].as_str().unwrap().trim(),
            "42",
            "{fields}"
        );
        let message = &server.post_ok(CHAT, &chat(fields.clone()))["choices"][0]["message"];
        assert_eq!(message["content"].as_str().unwrap().trim(), "42", "{fields}");
    }
}

#[test]
fn every_response_carries_its_id() {
    let server = TestServer::new();
    for (path, request, prefix) in [
        (TEXT, json!({ "prompt": "x" }), "cmpl-"),
        (CHAT, chat(json!({ "max_tokens": 1 })), "chatcmpl-"),
        (MESSAGES, chat(json!({ "max_tokens": 1 })), "msg_"),
        (RESPONSES, json!({ "input": "x", "max_output_tokens": 1 }), "resp_"),
    ] {
        let response = server.post(path, &request);
        let id = response.json(200)["id"].as_str().unwrap().to_lowercase();
        assert_eq!(id, format!("{prefix}{}", response.header("x-request-id")));
        assert_eq!(response.header("request-id"), response.header("x-request-id"));
    }
    assert_eq!(server.get("/nowhere").header("x-request-id").len(), 24);
}
