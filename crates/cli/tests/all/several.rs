//! Embeddings, reranking and completions on one port.

use serde_json::{Value, json};

use crate::embed::{assert_close, expected, numbers};
use crate::serve::Server;
use crate::{GGUF, LLAMA, fixtures, quantmill};

const EMBEDDINGS: &str = "/v1/embeddings";

fn embeddings(server: &Server, request: Value) -> Value {
    let response = server.post(EMBEDDINGS, "key", &request);
    let data = response["data"].as_array().unwrap_or_else(|| panic!("{response}"));
    data.iter().map(|item| item["embedding"].clone()).collect()
}

#[test]
fn each_route_takes_the_model_that_is_named_or_the_first_of_its_kind() {
    let server =
        Server::start(&["encoders/bert", "encoders/qwen3", GGUF, "encoders/bert-reranker", "-t1"]);
    assert_eq!(server.ready["models"], json!(["bert", "qwen3", "model", "bert-reranker"]));
    assert_eq!(server.complete("model", "key")["object"], "text_completion");
    let (bert, texts) = (expected("bert")["embeddings"].take(), expected("bert")["texts"].take());
    for (name, model) in [(None, "bert"), (Some("qwen3"), "qwen3")] {
        let ours = embeddings(&server, json!({ "model": name, "input": texts, "truncate": true }));
        assert_close(&ours, &expected(model)["embeddings"], 2e-5, model);
    }
    // These are [CLS], "a" and [SEP].
    assert_close(&embeddings(&server, json!({ "input": [2, 14, 3] })), &bert[1], 2e-5, "ids");
    let [x, y, ..] = numbers(&bert[1])[..] else { panic!() };
    let cut = embeddings(&server, json!({ "input": "a", "dimensions": 2 }));
    assert_close(&cut, &json!([x / x.hypot(y), y / x.hypot(y)]), 1e-4, "dimensions");
    let packed = json!({ "input": "a", "dimensions": 1, "encoding_format": "base64" });
    assert_eq!(embeddings(&server, packed)[0], if x > 0.0 { "AACAPw==" } else { "AACAvw==" });
    // This takes several rounds of several steps.
    let many =
        embeddings(&server, json!({ "input": Vec::from_iter((0..400).map(|at| &texts[at % 4])) }));
    assert_close(&many, &Value::from_iter((0..400).map(|at| bert[at % 4].clone())), 2e-5, "many");

    let reference = expected("bert-reranker");
    let scores = numbers(&reference["scores"]);
    let mut order = Vec::from_iter(0..scores.len());
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let request = json!({ "query": reference["query"], "documents": texts, "top_n": 3, "truncate_prompt_tokens": -1 });
    let response = server.post("/v1/rerank", "key", &request);
    assert_eq!(response["results"].as_array().map(Vec::len), Some(3), "{response}");
    for (result, index) in response["results"].as_array().unwrap().iter().zip(order) {
        assert_eq!((&result["index"], &result["document"]["text"]), (&json!(index), &texts[index]));
        assert_close(&result["relevance_score"], &json!(scores[index]), 2e-5, "score");
    }

    for (request, cause) in [
        (json!({ "input": texts }), "`input[4]`: prompt is too long"),
        (json!({ "input": [] }), "it has 0 items"),
        (json!({ "input": [[2], []] }), "`input[1]`: it has no tokens"),
        (json!({ "input": [9999] }), "token 9999 is outside"),
        (json!({ "input": {} }), "it must be a text"),
        (json!({ "input": "a", "dimensions": 33 }), "at most 32"),
        (
            json!({ "input": "a", "model": "model" }),
            "is a language model, but this route needs an embedder",
        ),
        (json!({ "input": "a", "model": "other" }), "has bert, qwen3, model, bert-reranker"),
    ] {
        let response = server.post(EMBEDDINGS, "key", &request);
        assert!(
            response["error"]["message"].as_str().is_some_and(|it| it.contains(cause)),
            "{response}"
        );
    }
    let long = json!({ "query": " ".repeat(40_000), "documents": ["a"] });
    assert_eq!(server.post("/v1/rerank", "key", &long)["error"]["param"], "query");
    assert_eq!(server.post(EMBEDDINGS, "wrong", &json!({}))["error"]["code"], "invalid_api_key");
}

#[test]
fn a_language_model_that_lists_stages_of_another_family_is_served_as_a_language_model() {
    let folder = tempfile::tempdir().unwrap();
    for file in std::fs::read_dir(fixtures().join(LLAMA)).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    std::fs::write(folder.path().join("modules.json"), "[]").unwrap();
    let server = Server::start(&[folder.path().to_str().unwrap(), "--name=a", "-t1"]);
    assert_eq!(server.complete("a", "key")["object"], "text_completion");
}

/// `--memory` for this many copies of the tiny BERT, which the refusal of too little gives away.
fn memory_for(copies: f64) -> String {
    let refusal = quantmill("embed encoders/bert --precision exact --memory 1", &[], b"").stderr;
    let size = refusal.split_once("needs ").and_then(|it| it.1.split_once(',')).expect(&refusal).0;
    let (number, unit) = size.split_once(' ').unwrap();
    format!("--memory={}{unit}", number.parse::<f64>().unwrap() * copies)
}

#[test]
fn the_model_that_was_used_longest_ago_makes_room() {
    let names = ["--name=a", "--name=b", "--name=c", "-t1", &memory_for(2.5)];
    let mut server = Server::start(&[&["encoders/bert"; 3][..], &names].concat());
    for model in ["b", "a", "c", "a", "b"] {
        embeddings(&server, json!({ "model": model, "input": "a" }));
    }
    let swaps = server.log().filter_map(|line| Some(line.split_once("INFO")?.1.trim().to_owned()));
    let swaps = swaps.filter(|line| line.contains("loaded ")).take(4);
    assert_eq!(Vec::from_iter(swaps), ["unloaded b", "loaded c", "unloaded c", "loaded b"]);
}

#[test]
fn no_request_is_lost_while_models_take_turns() {
    let flags = ["--name=x", "--name=y", "--ctx=128", "--parallel=2", "-t1", "--log=off"];
    let alone = Server::start(&[GGUF, "-t1"]).complete("model", "key")["choices"][0]["text"].take();
    let mut server =
        Server::start(&[&[GGUF, GGUF, "encoders/bert", &memory_for(1.05)][..], &flags].concat());
    std::thread::scope(|scope| {
        for model in ["x", "bert", "y", "x", "bert", "y"] {
            let (server, alone) = (&server, &alone);
            scope.spawn(move || {
                for _ in 0..3 {
                    if model == "bert" {
                        let ours = embeddings(server, json!({ "input": "a" }));
                        assert_close(&ours, &expected("bert")["embeddings"][1], 2e-5, model);
                    } else {
                        assert_eq!(&server.complete(model, "key")["choices"][0]["text"], alone);
                    }
                }
            });
        }
    });
    assert!(server.stop().contains("is loaded on demand"));
}
