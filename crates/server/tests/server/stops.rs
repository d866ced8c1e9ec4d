//! Stop strings that spell control tokens.

use quantmill_text::Template;
use serde_json::json;

use crate::harness::{CHAT, END, TEXT, TestServer, chat, ids, wait_until, with};

const IM_START: u32 = 256;

#[test]
fn a_stop_string_may_spell_a_control_token() {
    // With tools, white space and the start of a marker are held back from the stop strings.
    let server =
        TestServer::with(|setup| setup.template = Template::new("{# </tool_call> #}Hello").ok());
    let tools = json!([{ "type": "function", "function": { "name": "heat" } }]);
    for (before, stop, expected) in [
        ("a\n", "<|im_start|>", "a\n"),
        ("a<tool", "<|im_start|>", "a<tool"),
        ("a\n", "\n<|im_start|>user", "a"),
        ("a\n", "<|im_start|>system", "a\nuser"),
        ("a\n", "er<|im_end|>", "a\nus"),
        ("a\n", "_", "a\nuser"),
    ] {
        for (path, request, text) in [
            (TEXT, json!({ "prompt": "x" }), "/choices/0/text"),
            (CHAT, chat(json!({ "tools": tools })), "/choices/0/message/content"),
        ] {
            let script = [ids(before), vec![IM_START], ids("user"), vec![END]].concat();
            // A step may run on after a stop string, and must not take from the next script.
            wait_until(|| server.metric("num_requests_running") == 0.0);
            server.control.with_state(|it| it.script = script.into());
            let response = server.post_ok(path, &with(request, json!({ "stop": stop })));
            assert_eq!(response.pointer(text).unwrap(), expected, "{path}: {stop}");
            assert_eq!(response["choices"][0]["finish_reason"], "stop");
        }
    }
}
