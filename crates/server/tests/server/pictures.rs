//! Pictures through each protocol, and their limits.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use quantmill_pictures::image::{Rgb, RgbImage};
use quantmill_pictures::{Encoding, encode};
use quantmill_text::Tokenizer;
use serde_json::{Value, json};

use crate::harness::{CHAT, MESSAGES, RESPONSES, Response, TestServer, fixture, with};

fn server() -> TestServer {
    TestServer::with(|setup| {
        setup.weights = "vision/qwen3-vl";
        setup.tokenizer = Tokenizer::from_folder(&fixture().with_file_name(setup.weights)).unwrap();
        setup.template = setup.tokenizer.template().ok();
    })
}

/// A PNG file of seeded noise, in base64.
fn picture(width: u32, height: u32, seed: u64) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    let image = RgbImage::from_fn(width, height, |_, _| Rgb([0; 3].map(|_| random.u8(..))));
    BASE64_STANDARD.encode(encode(&image, Encoding::Png, None).unwrap())
}

fn url(data: &str) -> String {
    format!("data:image/png;base64,{data}")
}

fn part(url: &str) -> Value {
    json!({ "type": "image_url", "image_url": { "url": url } })
}

fn ask(parts: &[Value]) -> Value {
    json!({ "messages": [{ "role": "user", "content": parts }], "max_tokens": 6, "temperature": 0 })
}

#[test]
fn all_protocols_give_the_same_prompt_for_pictures_in_messages_and_in_tool_results() {
    let (server, first, second) = (server(), picture(64, 64, 1), picture(128, 32, 2));
    let text = |kind: &str, text: &str| json!({ "type": kind, "text": text });
    let call = json!({ "id": "a", "function": { "name": "look", "arguments": "{}" } });
    let chat = json!({ "messages": [
        { "role": "user", "content": [part(&url(&first)), text("text", "<|image_pad|>?")] },
        { "role": "assistant", "tool_calls": [call] },
        { "role": "tool", "tool_call_id": "a", "content": [text("text", "Seen"), part(&url(&second))] },
    ] });
    let block = |data| json!({ "type": "image", "source": { "type": "base64", "data": data } });
    let result = [text("text", "Seen"), block(&second)];
    let messages = json!({ "max_tokens": 6, "messages": [
        { "role": "user", "content": [block(&first), text("text", "<|image_pad|>?")] },
        { "role": "assistant", "content": [{ "type": "tool_use", "id": "a", "name": "look" }] },
        { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "a", "content": result }] },
    ] });
    let input = |data| json!({ "type": "input_image", "image_url": url(data) });
    let output = [text("input_text", "Seen"), input(&second)];
    let responses = json!({ "input": [
        { "role": "user", "content": [input(&first), text("input_text", "<|image_pad|>?")] },
        { "type": "function_call", "call_id": "a", "name": "look", "arguments": "{}" },
        { "type": "function_call_output", "call_id": "a", "output": output },
    ] });

    // Each picture is 64 cells, and the spelling in the user's text stays text.
    let tokens = server.post_ok("/tokenize", &chat)["tokens"].take();
    let placeholder =
        &server.post_ok("/tokenize", &json!({ "prompt": "<|image_pad|>" }))["tokens"][0];
    let tokens = tokens.as_array().unwrap();
    assert_eq!(tokens.iter().filter(|&token| token == placeholder).count(), 128);
    assert_eq!(
        server.post_ok("/v1/messages/count_tokens", &messages)["input_tokens"],
        tokens.len()
    );

    // The prefix cache finds pictures by their content, so a hit shows that they are the same.
    let usage = &server.post_ok(CHAT, &with(chat, json!({ "max_tokens": 1 })))["usage"];
    assert_eq!(usage["prompt_tokens"], tokens.len());
    let cached = (tokens.len() - 1) / 32 * 32;
    let usage = &server.post_ok(MESSAGES, &messages)["usage"];
    assert_eq!(usage["cache_read_input_tokens"], cached);
    let usage =
        &server.post_ok(RESPONSES, &with(responses, json!({ "max_output_tokens": 1 })))["usage"];
    assert_eq!(usage["input_tokens"], tokens.len());
    assert_eq!(usage["input_tokens_details"]["cached_tokens"], cached);
}

#[test]
fn a_picture_may_take_a_body_past_the_limit_for_text() {
    let (server, large) = (server(), url(&picture(1100, 1000, 3)));
    assert!(large.len() > 4 << 20);
    server.post_ok("/tokenize", &json!({ "messages": ask(&[part(&large)])["messages"] }));
    let as_text = ask(&[json!({ "type": "text", "text": large })]);
    Response::read(server.start(CHAT, &as_text)).assert_error(413, "above the limit");
}

#[test]
fn pictures_that_cannot_be_used_are_refused_with_the_cause() {
    let (server, good) = (server(), picture(64, 64, 1));
    let path = fixture().with_file_name("vision/wide.png").display().to_string();
    for (parts, problem) in [
        (vec![part(&format!("http://{}/health", server.address))], "fetches no URL"),
        (vec![part(&format!("file://{path}"))], "opens no path"),
        (vec![part(&url(&good)), part(&url("?"))], "picture 2: its data is not base64"),
        (vec![part(&url("AAAA"))], "no PNG, JPEG or WebP"),
        (vec![part(&url(&good[..400]))], "cut short"),
        (vec![part(&url(&picture(402, 2, 0)))], "no side over 200 times the other"),
        (vec![part(&url(&picture(40_000, 1, 0)))], "the limit is 67108864 pixels"),
        (vec![part(&url("AAAA")); 257], "may have 256 pictures"),
        (vec![part(&url(&good)); 20], "at least 1088"),
    ] {
        server.post(CHAT, &ask(&parts)).assert_error(400, problem);
    }
    TestServer::new().post(CHAT, &ask(&[part(&url(&good))])).assert_error(400, "only text");
}
