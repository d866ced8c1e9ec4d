//! Who shares cached prefixes with whom.

use serde_json::{Value, json};

use crate::harness::{Response, TEXT, TestServer, with};

/// Two whole pages, and a token to sample after.
fn request(fields: &Value) -> String {
    with(json!({ "prompt": vec![9; 65], "max_tokens": 1 }), fields.clone()).to_string()
}

fn cached_tokens(response: &Response) -> Value {
    response.json(200)["usage"]["prompt_tokens_details"]["cached_tokens"].take()
}

fn ask(server: &TestServer, key: &str, fields: &Value) -> Value {
    let header = format!("Authorization: Bearer {key}\r\n");
    cached_tokens(&Response::read(server.send(&format!("POST {TEXT}"), &header, &request(fields))))
}

#[test]
fn a_prefix_is_shared_only_under_the_same_key_and_the_same_fields() {
    let server = TestServer::with(|setup| setup.settings.api_keys = vec!["a".into(), "ab".into()]);
    let clients = [
        ("a", json!({})),
        ("ab", json!({})),
        ("a", json!({ "user": "b" })),
        ("a", json!({ "user": "bc" })),
        ("ab", json!({ "user": "c" })),
        ("a", json!({ "user": "null" })),
        ("a", json!({ "user": 7 })),
        ("a", json!({ "safety_identifier": "b" })),
        ("a", json!({ "cache_salt": "b" })),
        ("ab", json!({ "cache_salt": "b" })),
        ("a", json!({ "user": "b", "cache_salt": "c" })),
    ];
    for expected in [0, 64] {
        for (key, fields) in &clients {
            assert_eq!(ask(&server, key, fields), expected, "{key}, {fields}");
        }
    }
}

/// Only Linux has all of 127.0.0.0/8 on its loopback interface.
#[test]
#[cfg(target_os = "linux")]
fn without_keys_a_prefix_is_shared_only_from_the_same_address() {
    use std::io::Write;

    let (server, none) = (TestServer::new(), json!({}));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let from_another_address = || {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind("127.0.0.2:0".parse().unwrap()).unwrap();
        let mut stream =
            runtime.block_on(socket.connect(server.address)).unwrap().into_std().unwrap();
        stream.set_nonblocking(false).unwrap();
        let body = request(&none);
        write!(stream, "POST {TEXT} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len())
            .unwrap();
        cached_tokens(&Response::read(stream))
    };
    assert_eq!([ask(&server, "unused", &none), ask(&server, "any", &none)], [0, 64]);
    assert_eq!([from_another_address(), from_another_address()], [0, 64]);
    assert_eq!(ask(&server, "unused", &json!({ "user": "b" })), 0);
}
