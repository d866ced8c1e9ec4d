//! A long chat on a tiny hybrid model, under the template that Qwen3.5 is published with.

use std::fs;
use std::io::Write;
use std::path::Path;

use quantmill_engine::{EngineConfig, Head, Precision};
use quantmill_text::{Chat, ReplyOptions, Template, Tokenizer};
use serde_json::{Value, json};

use crate::built::{build, complete, fixture};
use crate::mock::generate;

#[test]
fn each_of_ten_turns_computes_only_the_last_reply_and_the_new_message() {
    let Some(corpus) = std::env::var_os("QUANTMILL_CORPUS") else {
        _ = writeln!(std::io::stderr(), "SKIPPED: Qwen3.5's template needs QUANTMILL_CORPUS");
        return;
    };
    let source = fs::read_to_string(Path::new(&corpus).join("templates/Qwen3.5-4B.jinja")).unwrap();
    let template = Template::new(&source).unwrap();
    let tokenizer = Tokenizer::from_folder(&fixture("llama")).unwrap();

    let (model, context) = (tempfile::tempdir().unwrap(), 4096);
    let mut settings: Value = quantmill_files::read_json(&fixture("qwen3.5/config.json")).unwrap();
    settings["text_config"]["max_position_embeddings"] = context.into();
    fs::write(model.path().join("config.json"), settings.to_string()).unwrap();
    fs::copy(fixture("qwen3.5/model.safetensors"), model.path().join("model.safetensors")).unwrap();
    let config = EngineConfig::new(Head::Sample, Precision::Fast, context);
    let mut engine = build(model.path().to_str().unwrap(), config, None).engine;

    let (mut chat, mut earlier) = (Chat::default(), 0);
    chat.push("system", "You answer in few words.");
    for turn in 0..10 {
        chat.push("user", &format!("Question {turn}. ").repeat(1 + 5 * turn % 13));
        let (prompt, _) =
            tokenizer.prepare_chat(&template, &chat, &ReplyOptions::default()).unwrap();
        assert!(prompt.text.ends_with("<think>\n") && !prompt.text.contains("Let me see"));
        // The model has fewer tokens than the tokenizer.
        let ids = Vec::from_iter(prompt.ids.iter().map(|id| id % 47));
        let (_, cached) = complete(&mut engine, generate(&ids, 50), false);
        assert!(cached + 64 >= earlier, "turn {turn}: {cached} of {earlier} tokens were cached");
        earlier = ids.len();
        let content = "An answer. ".repeat(1 + 7 * turn % 11);
        let reply =
            json!({ "role": "assistant", "reasoning_content": "Let me see.", "content": content });
        chat.messages.push(reply);
    }
    assert!(earlier > 1000);
}
