//! Reasoning, tool calls and schemas, apart and together.

use quantmill_text::{Template, Tokenizer};
use serde_json::{Value, json};

use crate::harness::{CHAT, END, TEXT, TestServer, chat, fixture, ids, with};

/// A server whose chat template contains these markers.
fn with_markers(markers: &str) -> TestServer {
    let source = format!("{{# {markers} #}}{{{{ messages[-1].content }}}}");
    TestServer::with(|setup| setup.template = Some(Template::new(&source).unwrap()))
}

fn schema() -> Value {
    let properties = json!({ "unit": { "enum": ["C", "F"] } });
    json!({ "type": "object", "properties": properties, "required": ["unit"], "additionalProperties": false })
}

fn format() -> Value {
    json!({ "type": "json_schema", "json_schema": { "name": "reading", "schema": schema() } })
}

fn tools() -> Value {
    let tool =
        |name| json!({ "type": "function", "function": { "name": name, "parameters": schema() } });
    json!([tool("heat"), tool("cold")])
}

fn fits_schema(text: &Value) -> bool {
    let value: Value = serde_json::from_str(text.as_str().unwrap()).unwrap();
    value == json!({ "unit": "C" }) || value == json!({ "unit": "F" })
}

#[test]
fn reasoning_content_and_calls_come_apart_whether_streamed_or_not() {
    let server = with_markers("<think> </tool_call>");
    let call =
        |name| format!(r#"<tool_call>{{"name": "{name}", "arguments": {{"é": 1}}}}</tool_call>"#);
    for stream in [false, true] {
        server.script(&format!(
            "<think>\nNo STOP.\n</think>\n\nWait.\n{}\n{}",
            call("heat"),
            call("cold")
        ));
        let request = chat(json!({ "tools": tools(), "stream": stream, "stop": "STOP" }));
        let response = server.post(CHAT, &request);
        let choice =
            &if stream { response.joined() } else { response.json(200)["choices"].take() }[0];
        let message = &choice["message"];
        assert_eq!([&message["reasoning_content"], &message["content"]], ["No STOP.", "Wait."]);
        assert_eq!(choice["finish_reason"], "tool_calls");
        let calls = message["tool_calls"].as_array().unwrap();
        assert!(calls.len() == 2 && calls[0]["id"] != calls[1]["id"]);
        for (index, (call, name)) in calls.iter().zip(["heat", "cold"]).enumerate() {
            assert_eq!(call["function"], json!({ "name": name, "arguments": r#"{"é": 1}"# }));
            assert_eq!(
                (&call["type"], &call["index"]),
                (&json!("function"), &json!(stream.then_some(index)))
            );
            assert_eq!(call["id"].as_str().unwrap().len(), 9);
        }
    }
}

#[test]
fn a_marker_may_be_a_control_token() {
    let (folder, original) = (tempfile::tempdir().unwrap(), fixture().join("tokenizer.json"));
    let renamed =
        std::fs::read_to_string(original).unwrap().replace("<|im_start|>", "[TOOL_CALLS]");
    std::fs::write(folder.path().join("tokenizer.json"), renamed).unwrap();
    let tokenizer = Tokenizer::from_folder(folder.path()).unwrap();
    let marker = tokenizer.control_token("[TOOL_CALLS]").unwrap();
    let template = Template::new("{# [TOOL_CALLS] #}Hello").ok();
    let server =
        TestServer::with(|setup| (setup.tokenizer, setup.template) = (tokenizer, template));
    for choice in ["auto", "required"] {
        let call = ids(r#"[{"name": "cold", "arguments": {"unit": "F"}}]"#);
        server.control.with_state(|it| it.script = [&[marker][..], &call, &[END]].concat().into());
        let response =
            server.post_ok(CHAT, &chat(json!({ "tools": tools(), "tool_choice": choice })));
        assert_eq!(response["choices"][0]["message"]["tool_calls"][0]["function"]["name"], "cold");
    }
}

#[test]
fn no_call_is_found_where_none_may_be_made() {
    let (server, text) =
        (with_markers("</tool_call>"), r#"<tool_call>{"name": "heat"}</tool_call>"#);
    for fields in [json!({}), json!({ "tools": tools(), "tool_choice": "none" })] {
        server.script(text);
        let response = server.post_ok(CHAT, &chat(fields));
        assert_eq!(
            response["choices"][0]["message"],
            json!({ "role": "assistant", "content": text })
        );
    }
}

#[test]
fn a_model_of_random_weights_can_be_made_to_call_in_every_style() {
    let llama = r#"<|start_header_id|> "parameters": dictionary"#;
    let named = json!({ "type": "function", "function": { "name": "cold" } });
    for markers in ["", "</tool_call>", llama, "[TOOL_CALLS]", "[TOOL_CALLS] [ARGS]"] {
        let server = with_markers(markers);
        for choice in [json!("required"), named.clone()] {
            let fields =
                json!({ "tool_choice": choice, "parallel_tool_calls": false, "n": 3, "seed": 1 });
            let response = server.post_ok(CHAT, &with(chat(fields), json!({ "tools": tools() })));
            for returned in response["choices"].as_array().unwrap() {
                let message = &returned["message"];
                assert_eq!(
                    (&returned["finish_reason"], &message["content"]),
                    (&json!("tool_calls"), &Value::Null)
                );
                let [call] = &message["tool_calls"].as_array().unwrap()[..] else {
                    panic!("{message}")
                };
                assert!(fits_schema(&call["function"]["arguments"]));
                assert!(choice != named || call["function"]["name"] == "cold");
            }
        }
    }
}

#[test]
fn a_schema_binds_only_what_follows_the_reasoning() {
    let server = with_markers("<think>");
    for (prompt, thought) in [("Hello", "<think>not JSON</think>"), ("<think>", "not JSON</think>")]
    {
        server.control.with_state(|it| it.script = ids(thought).into());
        let messages = json!([{ "role": "user", "content": prompt }]);
        let response =
            server.post_ok(CHAT, &json!({ "messages": messages, "response_format": format() }));
        let message = &response["choices"][0]["message"];
        assert!(message["reasoning_content"] == "not JSON" && fits_schema(&message["content"]));
    }
    let request = json!({ "prompt": "x", "response_format": format(), "max_tokens": 99 });
    assert!(fits_schema(&server.post_ok(TEXT, &request)["choices"][0]["text"]));
}

#[test]
fn earlier_calls_reach_the_template_with_their_arguments_as_objects() {
    let source = "{# </tool_call> #}{% for message in messages %}{% for call in message.tool_calls %}\
                  {{ call.function.arguments.x }}{% endfor %}{% endfor %}{{ tools | length }}";
    let server = TestServer::with(|setup| setup.template = Some(Template::new(source).unwrap()));
    let call = json!({ "id": "a", "function": { "name": "heat", "arguments": r#"{"x": 7}"# } });
    let messages = json!([{ "role": "assistant", "content": null, "tool_calls": [call] }]);
    let response = server.post_ok("/tokenize", &json!({ "messages": messages, "tools": tools() }));
    assert_eq!(response["tokens"], json!(ids("72")));
}
