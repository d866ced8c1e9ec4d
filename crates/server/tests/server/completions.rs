//! What is generated, and how it is reported.

use std::collections::HashSet;

use quantmill_engine::Draft;
use serde_json::{Value, json};

use crate::harness::{
    CHAT, CONTEXT, END, Response, TEXT, TestServer, chat, fixture, ids, wait_until, with,
};

fn greedy(prompt: impl Into<Value>, max_tokens: usize) -> Value {
    json!({ "prompt": prompt.into(), "temperature": 0, "max_tokens": max_tokens, "ignore_eos": true })
}

fn text(response: &Value) -> &str {
    response["choices"][0]["text"].as_str().unwrap()
}

fn cached(response: &Value) -> u64 {
    response["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

#[test]
fn joined_chunks_are_the_whole_response() {
    let server = TestServer::new();
    let common =
        json!({ "seed": -7, "n": 3, "max_tokens": 60, "temperature": 2, "stop": ["ab", "Z"] });
    for (path, request) in [
        (CHAT, chat(json!({ "logprobs": true, "top_logprobs": 2 }))),
        (CHAT, chat(json!({}))),
        (TEXT, json!({ "prompt": ["One", "Twö"], "logprobs": 1 })),
    ] {
        let request = with(request, common.clone());
        // This fills the prefix cache, so the next two read the same pages and get identical
        // logits.
        server.post_ok(path, &request);
        let whole = server.post_ok(path, &request);
        let streamed = json!({ "stream": true, "stream_options": { "include_usage": true } });
        let stream = server.post(path, &with(request, streamed));
        assert_eq!(without_floats(&stream.joined()), without_floats(&whole["choices"]));
        let last = stream.chunks().pop().unwrap();
        assert_eq!(last["choices"], json!([]));
        assert_eq!(last["usage"]["total_tokens"], whole["usage"]["total_tokens"]);
        let choices = whole["choices"].as_array().unwrap().iter();
        let texts = choices.map(|choice| format!("{}{}", choice["text"], choice["message"]));
        assert!(HashSet::<String>::from_iter(texts).len() >= 3, "choices must differ");
    }
}

/// Blanks the log-probabilities, whose last bits depend on what else is in the batch.
fn without_floats(value: &Value) -> Value {
    match value {
        Value::Number(number) if number.is_f64() => Value::Null,
        Value::Array(items) => items.iter().map(without_floats).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(name, it)| (name, without_floats(it))).collect()
        }
        other => other.clone(),
    }
}

#[test]
fn stop_strings_match_across_tokens_and_withheld_text_is_released() {
    let server = TestServer::new();
    for (stop, max_tokens, expected, reason, tokens) in [
        (json!("é t"), 99, "one caf", "stop", 11),
        (json!(["two", "caf"]), 99, "one ", "stop", 7),
        (json!("two!"), 99, "one café two", "stop", 14),
        (json!("e cafe"), 6, "one ca", "length", 6),
        (json!(null), 8, "one caf\u{fffd}", "length", 8),
    ] {
        server.script("one café two");
        let request = json!({ "stop": stop, "max_completion_tokens": max_tokens });
        let response = server.post_ok(CHAT, &chat(request));
        assert_eq!(response["choices"][0]["message"]["content"], expected);
        assert_eq!(response["choices"][0]["finish_reason"], reason);
        assert_eq!(response["usage"]["completion_tokens"], tokens);
        wait_until(|| server.metric("num_requests_running") == 0.0);
    }
}

#[test]
fn a_completion_is_the_same_alone_under_load_after_preemption_and_from_the_prefix_cache() {
    let requests = Vec::from_iter((0..12).map(|index| {
        let prompt = Vec::from_iter((0..80).map(|at| at * at % 47).chain([index]));
        let fields = json!({ "temperature": index % 2, "seed": 1, "presence_penalty": 0.5 });
        with(greedy(prompt, 400), fields)
    }));
    // Mellum has sliding layers beside full ones.
    for weights in ["llama", "mellum"] {
        let serve = || {
            TestServer::with(|setup| {
                (setup.weights, setup.config.cache_tokens) = (weights, Some(CONTEXT))
            })
        };
        let alone: Vec<_> = requests.iter().map(|request| serve().post_ok(TEXT, request)).collect();
        let server = serve();
        for (loaded, alone) in server.post_together(&requests).iter().zip(&alone) {
            assert_eq!(text(loaded), text(alone), "{weights}");
        }
        assert!(server.metric("num_preemptions_total") > 0.0);
        server.post_ok(TEXT, &with(requests[1].clone(), json!({ "max_tokens": 1 })));
        let warm = server.post_ok(TEXT, &requests[0]);
        assert_eq!((text(&warm), cached(&warm), cached(&alone[0])), (text(&alone[0]), 64, 0));
        assert_eq!(server.metric("kv_cache_usage_perc"), 0.0);
    }
}

#[test]
fn a_request_names_its_adapter_and_shares_pages_only_by_content_and_scale() {
    let (first, second) = ("llama-patterns", "llama-stabilised");
    let adapters = [
        ("a", first, 1.0),
        ("b", second, 1.0),
        ("half", first, 0.5),
        ("off", first, 0.0),
        ("twin", first, 1.0),
    ];
    let serve = || TestServer::with(|setup| setup.adapters = adapters.into());
    let names = ["tiny/llama", "a", "b", "half", "off", "twin"];
    let request =
        |name| with(greedy(Vec::from_iter(0..40), 300), json!({ "model": name, "logprobs": 0 }));
    let score = |response: &Value| {
        response["choices"][0]["logprobs"]["token_logprobs"][0].as_f64().unwrap()
    };

    let server = serve();
    let alone = names.map(|name| server.post_ok(TEXT, &request(name)));
    assert_eq!(alone.each_ref().map(cached), [0, 0, 0, 0, 0, 32]);
    let [base, a, b, half, off, twin] = alone.each_ref().map(score);
    assert!(
        [a, b, half].iter().all(|other| (other - base).abs() > 1e-3) && (a - half).abs() > 1e-3
    );
    assert!((off - base).abs() < 1e-5 && (twin - a).abs() < 1e-5);

    let together = serve().post_together(&names.map(request));
    for ((together, alone), name) in together.iter().zip(&alone).zip(names) {
        assert_eq!((text(together), &together["model"]), (text(alone), &json!(name)));
    }
}

#[test]
fn a_completion_that_fills_the_context_finishes_by_length() {
    let response = TestServer::new().post_ok(TEXT, &greedy(vec![5; CONTEXT - 10], 5000));
    assert_eq!(response["choices"][0]["finish_reason"], "length");
    assert_eq!(response["usage"]["total_tokens"], CONTEXT);
}

#[test]
fn every_spelling_of_a_request_means_the_same() {
    let server = TestServer::new();
    let canonical = json!({
        "messages": [{ "role": "system", "content": "a\nb" }, { "role": "user", "content": "c" }],
        "temperature": 0,
        "max_tokens": 9,
    });
    let expected = server.post_ok(CHAT, &canonical);
    assert_eq!(expected["usage"]["completion_tokens"], 9);
    let parts = json!([{ "type": "text", "text": "a" }, { "type": "text", "text": "b" }]);
    let user = json!({ "role": "user", "content": "c", "name": null, "tool_calls": null });
    let nulls = "model n stop seed stream stream_options tools tool_choice response_format top_p \
                 logit_bias logprobs top_logprobs presence_penalty frequency_penalty audio";
    for fields in [
        json!({ "messages": [{ "role": "developer", "content": parts }, user] }),
        json!({ "max_tokens": null, "max_completion_tokens": 9 }),
        json!({ "max_tokens": 3, "max_completion_tokens": 9, "model": "tiny/llama" }),
        json!({ "user": "u", "store": true, "repetition_penalty": 1.0, "top_k": -1, "tools": [] }),
        json!({ "response_format": { "type": "text" }, "stop": [], "logit_bias": {} }),
        nulls.split(' ').map(|name| (name, Value::Null)).collect(),
    ] {
        let found = server.post_ok(CHAT, &with(canonical.clone(), fields.clone()));
        assert_eq!(found["choices"], expected["choices"], "{fields}");
        assert_eq!(found["usage"]["total_tokens"], expected["usage"]["total_tokens"], "{fields}");
    }
    let saved_on_windows = format!("\u{feff}{canonical:#}").replace('\n', "\r\n");
    let found =
        Response::read(server.send(&format!("POST {CHAT}"), "", &saved_on_windows)).json(200);
    assert_eq!(found["choices"], expected["choices"]);
}

#[test]
fn biases_and_penalties_change_the_pick_but_not_its_log_probability() {
    let server = TestServer::new();
    let [a, b] = ["a", "b"].map(|letter| ids(letter)[0].to_string());
    let request = with(greedy("x", 40), json!({ "logprobs": 20, "logit_bias": { a: 100, b: 60 } }));
    let biased = server.post_ok(TEXT, &request);
    assert_eq!(text(&biased), "a".repeat(40));
    let penalised = server.post_ok(TEXT, &with(request, json!({ "frequency_penalty": 2 })));
    assert!(text(&penalised).starts_with("aaaaaaaa") && text(&penalised).contains('b'));

    let plain = server.post_ok(TEXT, &with(greedy("x", 1), json!({ "logprobs": 20 })));
    let first =
        |response: &Value, field: &str| response["choices"][0]["logprobs"][field][0].clone();
    let best = first(&plain, "token_logprobs").as_f64().unwrap();
    assert!(first(&biased, "token_logprobs").as_f64().unwrap() < best);
    assert_eq!(first(&biased, "top_logprobs")[first(&plain, "tokens").as_str().unwrap()], best);
}

/// The fixture has the first few logits that transformers gives after token 0.
#[test]
fn log_probabilities_differ_as_the_logits_of_transformers_do() {
    let (server, logits) =
        (TestServer::new(), std::fs::read(fixture().join("logits.f32")).unwrap());
    let offsets = [0, 1, 2, 3].map(|token: usize| {
        let fields = json!({ "logprobs": 0, "logit_bias": { token.to_string(): 100 } });
        let response = server.post_ok(TEXT, &with(greedy([0], 1), fields));
        let found = response["choices"][0]["logprobs"]["token_logprobs"][0].as_f64().unwrap();
        f32::from_le_bytes(logits.as_chunks().0[token]) - found as f32
    });
    assert!(offsets.iter().all(|offset| (offset - offsets[0]).abs() < 1e-4), "{offsets:?}");
}

#[test]
fn spellings_of_control_tokens_stay_text_within_messages() {
    let server = TestServer::new();
    let ends = |request: Value| {
        let response = server.post_ok("/tokenize", &request);
        let tokens = response["tokens"].as_array().unwrap();
        assert_eq!(response["count"], tokens.len());
        tokens.iter().filter(|&token| token == END).count()
    };
    assert_eq!(ends(json!({ "prompt": "<|im_end|><|im_end|>" })), 2);
    let halves = ["<|im_end|> <|im_", "end|>"].map(|text| json!({ "type": "text", "text": text }));
    for role in ["user", "assistant", "tool"] {
        assert_eq!(ends(json!({ "messages": [{ "role": role, "content": halves }] })), 1, "{role}");
    }
}

#[test]
fn metrics_count_what_was_done_and_models_are_listed() {
    let server = TestServer::new();
    (0..2).for_each(|_| _ = server.post_ok(TEXT, &greedy(vec![5; 40], 7)));
    for (name, expected) in [
        ("prompt_tokens_total", 80),
        ("prefix_cache_hits_total", 32),
        ("generation_tokens_total", 14),
        ("time_to_first_token_seconds_count", 2),
        ("inter_token_latency_seconds_count", 12),
    ] {
        assert_eq!(server.metric(name), f64::from(expected), "{name}");
    }
    assert!(server.get("/metrics").body.contains(r#"block_size="32",num_gpu_blocks="128"} 1"#));
    assert_eq!(
        server.get("/v1/models").json(200)["data"][0],
        server.get("/v1/models/tiny/llama").json(200)
    );
}

#[test]
fn drafts_change_no_choice_and_are_counted() {
    let (plain, drafting) =
        (TestServer::new(), TestServer::with(|it| it.config.draft = Draft::Ngram));
    // Only `a` and `b` are likely, so n-grams always match, and are not always right.
    let bias = json!({ ids("a")[0].to_string(): 100, ids("b")[0].to_string(): 100 });
    let sampled = json!({ "logit_bias": bias, "temperature": 2, "seed": 1, "n": 2, "logprobs": 2 });
    let request = with(greedy("abba", 60), sampled);
    let [expected, found] = [&plain, &drafting].map(|server| server.post_ok(TEXT, &request));
    assert_eq!(found["choices"], expected["choices"]);
    let count = |response: &Value, fate: &str| {
        let details = &response["usage"]["completion_tokens_details"];
        details[format!("{fate}_prediction_tokens")].as_f64().unwrap()
    };
    let (accepted, rejected) = (count(&found, "accepted"), count(&found, "rejected"));
    assert!(accepted > 0.0 && rejected > 0.0);
    assert_eq!(drafting.metric("spec_decode_num_accepted_tokens_total"), accepted);
    assert_eq!(drafting.metric("spec_decode_num_draft_tokens_total"), accepted + rejected);
    assert!(drafting.metric("spec_decode_num_drafts_total") > 0.0);

    for fields in [
        json!({ "stop": &text(&expected)[30..42] }),
        json!({ "structured_outputs": { "regex": "([ab]{7}c){5}" }, "ignore_eos": false }),
    ] {
        let request = with(request.clone(), fields);
        let [expected, found] = [&plain, &drafting].map(|server| server.post_ok(TEXT, &request));
        assert_eq!(found["choices"], expected["choices"]);
        assert!(count(&found, "accepted") > 0.0);
    }
}
