//! A call that a published template renders parses back to itself, and the grammar allows it.

use quantmill_text::reply::ChatFormat;
use quantmill_text::{ReplyOptions, ReplySpec, Template};
use serde_json::{Map, Value, json};

use crate::harness::{
    COMPILER, accepted_start, call, calling, prepare, published, say, split, split_anywhere, tool,
};

/// Templates whose own syntax is not parsed. They are asked for Hermes's.
const UNPARSED: [&str; 2] = ["GigaChat3-10B-A1.8B", "meetkai-functionary-medium-v3.2"];

/// Each syntax, and the start of the name of a published template that has it.
const SYNTAXES: &[(&str, &str)] = &[
    ("Apertus", "Apertus"),
    ("Apriel", "Apriel"),
    ("Apriel", "unsloth-Apriel"),
    ("Seed", "ByteDance"),
    ("Command", "Cohere2MoE"),
    ("Command", "CohereForAI-c4ai-command-r7b"),
    ("GLM", "GLM"),
    ("GLM", "ollama-laguna"),
    ("Kimi K2", "Kimi-K2"),
    ("LFM2", "LFM2"),
    ("Mistral 3.2", "Mistral-Small"),
    ("Mistral 3", "mistralai-Ministral"),
    ("Mistral Nemo", "mistralai-Mistral-Nemo"),
    ("Qwen XML", "Qwen3.5"),
    ("Qwen XML", "Qwen3-Coder"),
    ("Qwen XML", "ollama-qwen38"),
    ("Qwen XML", "ollama-nemotron3"),
    ("Qwen XML", "stepfun"),
    ("DeepSeek R1", "deepseek-ai-DeepSeek-R1"),
    ("DeepSeek R1", "llama-cpp-deepseek-r1"),
    ("DeepSeek V3.1", "deepseek-ai-DeepSeek-V3.1"),
    ("DeepSeek V3.2", "deepseek-ai-DeepSeek-V3.2"),
    ("DeepSeek V4", "deepseek-ai-DeepSeek-V4"),
    ("Gemma 4", "google-gemma-4"),
    ("Gemma 4", "ollama-gemma4"),
    ("Granite 3", "ibm-granite-granite-3"),
    ("Functionary 3.1", "meetkai-functionary-medium-v3.1"),
    ("Llama 3", "meta-llama"),
    ("Harmony", "openai-gpt-oss"),
    ("Harmony", "our gptoss"),
    ("Muse", "muse-glimmer"),
    ("Qwen XML", "LFM3"),
    ("MiniMax M2", "MiniMax-M2"),
    ("Nemotron 2", "NVIDIA-Nemotron-Nano-v2"),
];

fn tools(strict: bool) -> Value {
    let about = |kind: &str| json!({ "type": kind, "description": "Some" });
    let mut properties = json!({ "text": about("string"), "count": about("integer"), "ratio": about("number"), "flag": about("boolean"), "list": about("array"), "map": about("object") });
    properties["list"]["items"] = about("string");
    let parameters = json!({ "type": "object", "properties": properties, "required": ["text"] });
    json!([
        tool("write_file", parameters, false),
        tool("now", json!({ "type": "object", "properties": {} }), strict)
    ])
}

fn random_text(rng: &mut fastrand::Rng, is_escaped: bool) -> String {
    let words = [
        "1", "true", "null", "a", "é🦙", " ", "\n", "\t", "{", "}", "[", "]", "(", ")", ",", ":",
        "=", "<b>", "</", "&", "\"", "'", "\\", "\\n",
    ];
    let words = &words[..words.len() - if is_escaped { 0 } else { 4 }];
    (0..rng.usize(..6)).map(|_| words[rng.usize(..words.len())]).collect()
}

fn random_arguments(rng: &mut fastrand::Rng, is_escaped: bool) -> Value {
    let mut text = || random_text(rng, is_escaped);
    let (list, map) =
        (json!([text(), text()]), json!({ "z": text(), "a": [1, null, { "b": false }] }));
    let mut fields = vec![
        ("text", text().into()),
        ("count", rng.i32(-99..99).into()),
        ("ratio", [0.5, 1e-5, -2.0][rng.usize(..3)].into()),
        ("flag", rng.bool().into()),
        ("list", list),
        ("map", map),
    ];
    fields.retain(|&(key, _)| key == "text" || rng.bool());
    rng.shuffle(&mut fields);
    Map::from_iter(fields.into_iter().map(|(key, value)| (key.into(), value))).into()
}

/// What the template writes for a reply with these calls, through to the end of the turn.
fn rendered_reply(template: &Template, calls: &[(String, Value)]) -> String {
    let calls: Vec<_> = calls
        .iter()
        .zip(1..)
        .map(|((name, it), id)| call(&format!("call0000{id}"), name, it))
        .collect();
    let text = |messages: Value, asks: bool| {
        let chat =
            json!({ "messages": messages, "tools": tools(false), "add_generation_prompt": asks });
        prepare(template, chat).unwrap().0.text.rsplit_once("QUESTION").unwrap().1.to_owned()
    };
    let user = say("user", "QUESTION");
    let (prompt, whole) = (text(json!([user]), true), text(json!([user, calling(&calls)]), false));
    // A prompt that opens the reasoning is not the start of the whole.
    whole.strip_prefix(&prompt).unwrap_or(&whole).into()
}

fn check_round_trips(name: &str, template: &Template, format: ChatFormat) {
    let spec =
        ReplySpec::message(format, "", tools(true).as_array().unwrap(), &ReplyOptions::default())
            .unwrap();
    let (guide, mut rng) = (COMPILER.guide(&spec).unwrap(), fastrand::Rng::with_seed(7));
    let one_call_a_turn = ["Llama 3", "Harmony"].contains(&format.call_syntax_name());
    // These write Python's quotes around a string, but escape nothing in it.
    let is_escaped = !["LFM2.5-8B-A1B", "LFM2.5-VL"].contains(&name);
    for round in 0..12 {
        let mut calls = vec![("write_file".to_owned(), random_arguments(&mut rng, is_escaped))];
        if round % 3 == 0 && !one_call_a_turn {
            calls.extend([
                ("now".into(), json!({})),
                ("write_file".into(), random_arguments(&mut rng, is_escaped)),
            ]);
        }
        let text = rendered_reply(template, &calls);
        assert_eq!(split_anywhere(&spec, &text).parsed_calls(), calls, "{name}: {text}");
        // Raw line breaks within quotes are repaired, but no grammar allows them.
        let allowed =
            accepted_start(&guide, &text).map(|start| split(&spec, [start], false).parsed_calls());
        assert!(!is_escaped || allowed == Some(calls), "{name}: the grammar refuses {text}");
    }
}

#[test]
fn a_call_rendered_by_a_published_template_parses_back_at_any_chunk_boundary() {
    for (name, template) in published() {
        let expected =
            SYNTAXES.iter().find(|(_, start)| name.starts_with(start)).map_or("Hermes", |it| it.0);
        let format = template.chat_format();
        assert!(
            format.call_syntax_name() == expected || UNPARSED.contains(&&*name),
            "{name}: {}",
            format.call_syntax_name()
        );
        check_round_trips(
            &name,
            &template,
            if UNPARSED.contains(&&*name) { ChatFormat::default() } else { format },
        );
    }
}

#[test]
fn a_call_that_we_write_for_a_template_parses_back_in_every_syntax() {
    for signs in [
        "</tool_call>",
        "<|channel|><|message|>",
        "<|tool_call>",
        "<seed:tool_call>",
        "<function=<parameter=",
        "<arg_key>",
        "｜DSML｜function_calls",
        "｜DSML｜",
        "<｜tool▁sep｜>```json",
        "<｜tool▁sep｜>",
        "<minimax:tool_call>",
        "<|tool_calls_section_begin|>",
        "[TOOL_CALLS][CALL_ID]",
        "[TOOL_CALLS][ARGS]",
        "[TOOL_CALLS]",
        "<|start_header_id|>\"parameters\": dictionary",
        "<function=",
        "<|tool_call|>",
        "<|tool_call_start|>",
        "<|START_ACTION|>",
        "<|tools_prefix|>",
        "<TOOLCALL>",
        "<tool_calls>",
    ] {
        let template = Template::new(&format!(
            "{{# {signs} #}}{{{{ messages | join(attribute='content') }}}}"
        ))
        .unwrap();
        check_round_trips(signs, &template, template.chat_format());
    }
}
