//! Disconnections, full queues, device failures and shutdown.

use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::time::Duration;

use quantmill_graph::{Error, NO_TOKEN};
use serde_json::{Value, json};

use crate::harness::{
    MESSAGES, RESPONSES, Response, TEXT, TestServer, chat, types, wait_until, with,
};

/// Three steps of prefill, then `tokens` in all.
fn request(tokens: usize, stream: bool) -> Value {
    json!({ "prompt": vec![9; 150], "max_tokens": tokens, "ignore_eos": true, "stream": stream })
}

#[test]
fn disconnecting_cancels_a_request_during_prefill_or_decode() {
    for (stream, steps, bound) in
        [(false, 1, 250), (true, 1, 250), (false, 260, 500), (true, 260, 500)]
    {
        let server = TestServer::paused(|setup| setup.config.step_tokens = Some(1));
        let long = with(request(700, stream), json!({ "prompt": vec![9; 250] }));
        let connection = server.start(TEXT, &long);
        server.hold_after(steps);
        assert!(server.metric("kv_cache_usage_perc") > 0.0);
        drop(connection);
        server.step_until(0, 0);
        assert!(server.control.with_state(|it| it.started) < bound);
        assert_eq!(server.metric("kv_cache_usage_perc"), 0.0);
    }
}

#[test]
fn a_full_queue_refuses_until_a_queued_client_leaves() {
    for stream in [false, true] {
        let server =
            TestServer::paused(|setup| (setup.config.sequences, setup.settings.queue) = (1, 1));
        let _running = server.start(TEXT, &request(800, stream));
        server.hold_after(0);
        let queued = server.start(TEXT, &request(800, stream));
        server.step_until(1, 1);
        let refusal = server.post(TEXT, &request(1, stream));
        refusal.assert_error(429, "2 answers");
        assert!(refusal.head.contains("retry-after: 1"));

        drop(queued);
        server.step_until(1, 0);
        assert!(server.metric("prompt_tokens_total") <= 150.0, "it must never have run");
        wait_until(|| server.post("/tokenize", &json!({ "prompt": "a" })).status == 200);
    }
}

#[test]
fn a_stream_is_kept_alive_through_a_long_prefill_in_its_protocols_way() {
    let server = TestServer::paused(|setup| setup.settings.keep_alive = Duration::from_millis(5));
    for (path, request, expected) in [
        (TEXT, request(1, true), ":"),
        (MESSAGES, chat(json!({ "max_tokens": 1, "stream": true })), "event: ping"),
        (RESPONSES, json!({ "input": "a", "stream": true }), "event: response.in_progress"),
    ] {
        let lines = BufReader::new(server.start(path, &request)).lines().map(Result::unwrap);
        let body = lines.skip_while(|line| !line.is_empty());
        let names = body.filter(|line| !line.is_empty() && !line.starts_with("data"));
        assert_eq!(Vec::from_iter(names.skip(1).take(3)), [expected; 3]);
    }
}

#[test]
fn an_error_ends_a_stream_in_its_protocols_way() {
    let server = TestServer::new();
    let failed = |path, request| {
        server.control.with_state(|it| it.script = [70, NO_TOKEN].into());
        server.post(path, &with(request, json!({ "stream": true }))).events()
    };
    let last = failed(MESSAGES, chat(json!({ "max_tokens": 9 }))).pop().unwrap();
    assert_eq!([&last["type"], &last["error"]["type"]], ["error", "api_error"]);
    let events = failed(RESPONSES, json!({ "input": "a" }));
    assert!(types(&events).ends_with(&["error", "response.failed"]));
    let response = &events.last().unwrap()["response"];
    assert_eq!([&response["status"], &response["error"]["code"]], ["failed", "server_error"]);
}

#[test]
fn a_request_with_many_choices_makes_way_for_another() {
    let server = TestServer::paused(|_| {});
    let many = server.start(TEXT, &with(request(400, false), json!({ "n": 16 })));
    server.step_until(4, 12);
    let one = server.start(TEXT, &json!({ "prompt": "a", "max_tokens": 1 }));
    wait_until(|| server.load() == [4, 13]);
    let before = server.control.with_state(|it| it.started);
    server.step_until(4, 12);
    assert_eq!(Response::read(one).json(200)["usage"]["completion_tokens"], 1);
    assert!(server.control.with_state(|it| it.started) - before < 100);
    server.control.with_state(|it| it.allowed = None);
    assert_eq!(Response::read(many).json(200)["usage"]["completion_tokens"], 16 * 400);
}

#[test]
fn logits_that_are_not_finite_fail_one_request_and_not_the_server() {
    let server = TestServer::new();
    server.control.with_state(|it| it.script = [70, NO_TOKEN, 70, NO_TOKEN].into());
    server.post(TEXT, &request(5, false)).assert_error(500, "not finite");
    let chunks = server.post(TEXT, &request(5, true)).chunks();
    assert!(chunks.len() == 2 && chunks[1]["error"]["type"] == "server_error");
    server.get("/health").json(200);
    server.post_ok(TEXT, &request(5, false));
}

#[test]
fn a_failed_step_fails_its_own_requests_and_not_the_queue_or_the_server() {
    let (device, what) = (|| "mock".to_owned(), || "a kernel".to_owned());
    let no_memory = || Error::OutOfMemory { device: device(), what: what(), bytes: 1, free: None };
    for errors in [
        vec![no_memory()],
        // The second is the error of the step that asks whether the device is lost.
        vec![no_memory(), no_memory()],
        vec![Error::Device { device: device(), reason: what() }],
    ] {
        let server = TestServer::paused(|setup| setup.config.sequences = 1);
        let running = server.start(TEXT, &request(800, false));
        server.hold_after(0);
        let queued = server.start(TEXT, &request(5, false));
        server.step_until(1, 1);
        server.control.with_state(|it| (it.errors, it.allowed) = (errors.into(), None));
        Response::read(running).assert_error(500, "a kernel");
        let usage = &Response::read(queued).json(200)["usage"];
        assert_eq!(usage["completion_tokens"], 5);
        assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], 0);
        server.get("/health").json(200);
        server.post_ok(TEXT, &request(5, false));
    }
}

#[test]
fn a_lost_device_fails_its_requests_and_the_health_check() {
    let server = TestServer::paused(|setup| setup.config.sequences = 1);
    let [whole, streamed] = [false, true].map(|stream| server.start(TEXT, &request(800, stream)));
    server.step_until(1, 1);
    server.control.with_state(|it| it.lost = true);
    Response::read(whole).assert_error(503, "it fell off");
    assert_eq!(Response::read(streamed).chunks().pop().unwrap()["error"]["code"], "device_lost");
    server.get("/health").assert_error(503, "it fell off");
    server.post(TEXT, &request(1, true)).assert_error(503, "it fell off");
}

#[test]
fn a_signal_closes_the_port_and_finishes_what_is_running_or_queued() {
    let mut server = TestServer::paused(|setup| setup.config.sequences = 1);
    let connections = [0; 2].map(|_| server.start(TEXT, &request(800, false)));
    server.step_until(1, 1);
    server.signal.send(()).unwrap();
    wait_until(|| TcpStream::connect(server.address).is_err());
    server.control.with_state(|it| it.allowed = None);
    for connection in connections {
        assert_eq!(Response::read(connection).json(200)["usage"]["completion_tokens"], 800);
    }
    server.thread.take().unwrap().join().unwrap().unwrap();
}

#[test]
fn during_the_delay_only_health_fails_and_a_second_signal_ends_it() {
    let mut server =
        TestServer::with(|setup| setup.settings.drain_delay = Duration::from_secs(600));
    server.signal.send(()).unwrap();
    wait_until(|| server.get("/health").status == 503);
    server.post_ok(TEXT, &request(5, false));
    server.signal.send(()).unwrap();
    assert!(server.thread.take().unwrap().join().unwrap().is_err());
}

#[test]
fn at_the_deadline_the_requests_that_are_left_are_told_so() {
    let mut server = TestServer::paused(|setup| setup.settings.drain_timeout = Duration::ZERO);
    let [whole, streamed] = [false, true].map(|stream| server.start(TEXT, &request(800, stream)));
    wait_until(|| server.load().iter().sum::<usize>() == 2);
    server.signal.send(()).unwrap();
    Response::read(whole).assert_error(503, "shutting down");
    assert_eq!(Response::read(streamed).chunks().pop().unwrap()["error"]["code"], "draining");
    server.control.with_state(|it| it.allowed = None);
    server.thread.take().unwrap().join().unwrap().unwrap();
}
