//! Routes and fields that work on the prompt: echo, filling in the middle, and tokenising.

use quantmill_text::Tokenizer;
use serde_json::{Value, json};

use crate::harness::{CHAT, END, TEXT, TestServer, chat, fixture, ids, wait_until, with};

fn floats(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().filter_map(Value::as_f64).collect()
}

#[test]
fn an_echo_scores_its_prompt_as_the_model_did_when_it_wrote_it() {
    let server = TestServer::new();
    // More than one step of prefill, and more than a page, which must not come from the cache.
    let written =
        json!({ "prompt": "x", "max_tokens": 100, "logprobs": 1, "guided_regex": "[a-z]{100}" });
    let written = server.post_ok(TEXT, &written)["choices"][0].take();
    let prompt = format!("x{}", written["text"].as_str().unwrap());
    for max_tokens in [0, 1] {
        let request =
            json!({ "prompt": prompt, "echo": true, "logprobs": 1, "max_tokens": max_tokens });
        let response = server.post_ok(TEXT, &request);
        let (choice, count) = (&response["choices"][0], 101 + max_tokens);
        assert!(choice["text"].as_str().unwrap().starts_with(&prompt));
        assert_eq!(response["usage"]["total_tokens"], count);
        let logprobs = &choice["logprobs"];
        assert!(logprobs["token_logprobs"][0].is_null() && logprobs["top_logprobs"][0].is_null());
        assert_eq!(logprobs["text_offset"], json!(Vec::from_iter(0..count)));
        assert_eq!(logprobs["tokens"][100], prompt[100..]);
        let (found, expected) =
            (floats(&logprobs["token_logprobs"]), floats(&written["logprobs"]["token_logprobs"]));
        assert_eq!(found.len(), count - 1);
        assert!(
            found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-4)
        );
    }
}

#[test]
fn an_echo_is_the_same_in_a_stream_and_ranks_its_end_token() {
    let server = TestServer::new();
    let prompt = [vec![END], ids("é!")].concat();
    // The bias makes the end token come first, and lm-eval drops the last entry unseen.
    let request =
        json!({ "prompt": [prompt], "echo": true, "logprobs": 0, "logit_bias": { "257": 100 } });
    let whole = server.post_ok(TEXT, &request)["choices"][0].take();
    assert_eq!(whole["text"], "<|im_end|>é!");
    let tokens = json!(["<|im_end|>", "\u{fffd}", "\u{fffd}", "!", "<|im_end|>"]);
    assert_eq!(whole["logprobs"]["tokens"], tokens);
    assert_eq!(whole["logprobs"]["text_offset"], json!([0, 10, 11, 11, 12]));
    assert_eq!(server.post(TEXT, &with(request, json!({ "stream": true }))).joined()[0], whole);
}

#[test]
fn no_tokens_may_be_asked_for() {
    let server = TestServer::new();
    for (prompt, echo, expected) in [("abc", false, ""), ("abc", true, "abc"), ("a", true, "a")] {
        let request = json!({ "prompt": prompt, "echo": echo, "max_tokens": 0, "logprobs": 2 });
        let response = server.post_ok(TEXT, &request);
        let choice = &response["choices"][0];
        assert_eq!([&choice["text"], &choice["finish_reason"]], [expected, "length"]);
        assert_eq!(choice["logprobs"]["tokens"].as_array().unwrap().len(), expected.len());
        assert_eq!(response["usage"]["completion_tokens"], 0);
    }
    assert_eq!(server.metric("prompt_tokens_total"), 7.0);
}

/// The fixture's tokenizer, whose last three tokens are those for filling in the middle.
fn infill_tokenizer() -> Tokenizer {
    let text = std::fs::read_to_string(fixture().join("tokenizer.json")).unwrap();
    let text = text.replace("im_start", "fim_prefix").replace("im_end", "fim_suffix");
    let text = text.replace("~~", "<|fim_middle|>");
    let mut json: Value = serde_json::from_str(&text).unwrap();
    let added = json["added_tokens"].as_array_mut().unwrap();
    added.push(with(added[0].clone(), json!({ "id": 258, "content": "<|fim_middle|>" })));
    json["model"]["merges"] = json!([]);
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("tokenizer.json"), json.to_string()).unwrap();
    Tokenizer::from_folder(folder.path()).unwrap()
}

#[test]
fn a_gap_is_filled_on_either_route() {
    let tokenizer = infill_tokenizer();
    let server = TestServer::with(|setup| setup.tokenizer = tokenizer);
    let gap = [vec![256], ids("ab"), vec![257], ids("z"), vec![258]].concat();
    let request = json!({ "prompt": "ab", "suffix": "z", "max_tokens": 1 });
    assert_eq!(server.prompt_of(TEXT, &request), gap);
    let request =
        json!({ "input_prefix": "a", "prompt": "b", "input_suffix": "z", "n_predict": 1 });
    assert_eq!(server.prompt_of("/infill", &request), gap);
    let extra = json!({ "input_extra": [{ "filename": "f", "text": "other" }] });
    let prompt = server.prompt_of("/infill", &with(request.clone(), extra));
    assert!(prompt.ends_with(&[ids("other"), gap].concat()));

    let request = with(request, json!({ "n_predict": -1, "stop": ["\n"] }));
    server.script("cd\n");
    let whole = server.post_ok("/infill", &request);
    assert_eq!(
        [&whole["content"], &whole["stop_type"], &whole["stopping_word"]],
        ["cd", "word", "\n"]
    );
    assert_eq!([&whole["tokens_evaluated"], &whole["tokens_predicted"]], [6, 3]);
    wait_until(|| server.load() == [0, 0]);
    server.script("cd\n");
    let body = server.post("/infill", &with(request, json!({ "stream": true }))).body;
    let chunks = body.split_terminator("\n\n").map(|event| {
        let chunk: Value = serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap();
        json!([chunk["content"], chunk["stop"]])
    });
    assert_eq!(Value::from_iter(chunks), json!([["c", false], ["d", false], ["", true]]));
}

#[test]
fn the_last_message_can_be_continued() {
    let messages =
        json!([{ "role": "user", "content": "a" }, { "role": "assistant", "content": "b" }]);
    let request = json!({ "messages": messages, "continue_final_message": true });
    assert!(TestServer::new().prompt_of(CHAT, &request).ends_with(&ids("assistant\nb")));
}

#[test]
fn detokenising_undoes_tokenising() {
    let (server, text) = (TestServer::new(), " é<|im_end|>\r\n");
    for name in ["prompt", "content"] {
        let tokens = server.post_ok("/tokenize", &json!({ name: text }));
        assert_eq!(
            server.post_ok("/detokenize", &json!({ "tokens": tokens["tokens"] }))[name],
            text
        );
    }
    server.post("/detokenize", &json!({ "tokens": [259] })).assert_error(400, "token 259");
    let long = json!({ "messages": [{ "role": "user", "content": "a".repeat(100_000) }] });
    assert_eq!(server.post_ok("/tokenize", &chat(long))["count"], 100_019);
    let info = server.get("/tokenizer_info").json(200);
    assert_eq!([&info["eos_token"], &info["bos_token"]], [&json!("<|im_end|>"), &Value::Null]);
    assert!(info["chat_template"].as_str().unwrap().starts_with("{% for m in messages %}"));
}
