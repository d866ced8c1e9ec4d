//! Clients that stop sending, stop reading, or open too many connections.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::{Response, TEXT, TestServer, wait_until};

fn short() -> Value {
    json!({ "prompt": "a", "max_tokens": 1 })
}

/// A connection that has sent this much, and then nothing.
fn stalled(server: &TestServer, start: &str) -> TcpStream {
    let mut stream = TcpStream::connect(server.address).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream.write_all(start.as_bytes()).unwrap();
    stream
}

fn unfinished_upload(server: &TestServer) -> TcpStream {
    stalled(server, "POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
}

/// A stream that is never read, and far larger than the buffers of a socket: every chunk repeats the
/// name of the model.
fn unread_stream(server: &TestServer) -> TcpStream {
    let request = json!({
        "model": long_name(), "prompt": "a", "max_tokens": 600, "logprobs": 0, "ignore_eos": true, "stream": true,
    });
    let stream = server.start(TEXT, &request);
    wait_until(|| server.metric("generation_tokens_total") > 0.0 && server.load() == [0, 0]);
    stream
}

fn long_name() -> &'static str {
    "a".repeat(1 << 16).leak()
}

fn one_place(client_timeout: Duration) -> TestServer {
    TestServer::with(|setup| {
        (setup.config.sequences, setup.settings.queue) = (1, 0);
        setup.settings.client_timeout = client_timeout;
        setup.adapters = vec![(long_name(), "llama-patterns", 1.0)];
    })
}

/// All that arrives until the server closes or resets the connection.
fn rest(mut stream: TcpStream) -> String {
    let mut bytes = vec![];
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    String::from_utf8_lossy(&bytes).into()
}

#[test]
fn clients_that_neither_send_nor_read_hold_no_place_and_do_not_block_the_shutdown() {
    let mut server = one_place(Duration::from_secs(600));
    let _held = [unfinished_upload(&server), unread_stream(&server), stalled(&server, "GET /he")];
    server.post_ok(TEXT, &short());
    server.signal.send(()).unwrap();
    let thread = server.thread.take().unwrap();
    wait_until(|| thread.is_finished());
    thread.join().unwrap().unwrap();
}

#[test]
fn a_client_that_is_silent_for_too_long_is_dropped() {
    let server = one_place(Duration::from_millis(500));
    let [silent, half_a_head, idle] =
        ["", "GET /he", "GET /health HTTP/1.1\r\n\r\n"].map(|start| stalled(&server, start));
    Response::read(unfinished_upload(&server)).assert_error(408, "the body took over 500ms");
    assert_eq!([rest(silent), rest(half_a_head)], ["", ""]);
    assert!(rest(idle).ends_with(r#"{"status":"ok"}"#));
}

#[test]
fn a_client_that_reads_nothing_for_too_long_is_dropped() {
    let server = one_place(Duration::from_millis(500));
    let mut stream = unread_stream(&server);
    // Only a write can tell, without reading, that the server has closed its end.
    wait_until(|| (&stream).write_all(b" ").is_err());
    let mut bytes = vec![];
    _ = stream.read_to_end(&mut bytes);
    assert!(!bytes.ends_with(b"[DONE]\n\n"));
}

#[test]
fn at_the_limit_the_longest_idle_connection_makes_room_and_a_busy_one_never_does() {
    let server = TestServer::paused(|setup| setup.settings.connections = 8);
    let busy = server.start(TEXT, &short());
    server.hold_after(0);
    let mut idle = Vec::from_iter((0..20).map(|_| stalled(&server, "")));
    server.get("/health").json(200);
    let mut youngest = idle.pop().unwrap();
    idle.into_iter().take(12).for_each(|stream| assert_eq!(rest(stream), ""));
    youngest.write_all(b"GET /health HTTP/1.0\r\n\r\n").unwrap();
    Response::read(youngest).json(200);
    server.control.with_state(|it| it.allowed = None);
    Response::read(busy).json(200);
}
