//! What `run` samples with, what constrains it, and how it shows reasoning.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{LLAMA, fixtures, objects, quantmill, temp_file};

/// A copy of the tiny Llama with one more file.
fn llama_with(name: &str, content: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        fs::copy(fixtures().join(LLAMA).join(name), folder.path().join(name)).unwrap();
    }
    fs::write(folder.path().join(name), content).unwrap();
    folder
}

fn run(model: &str, flags: &str, more: &[&str]) -> Value {
    let line = format!("run -p Hello -n 40 --seed 3 --precision exact {flags}");
    objects(&line, &[more, &[model]].concat()).remove(0)
}

#[test]
fn flags_come_before_the_models_defaults_which_outlast_conversion() {
    let stated = json!({ "temperature": 1.7, "top_k": 5, "repetition_penalty": 1.3 });
    let folder = llama_with("generation_config.json", &stated.to_string());
    let same = "--temp 1.7 --top-k 5 --repeat-penalty 1.3 --repeat-last-n -1";
    let (stated, plain) = (run(LLAMA, same, &[]), run(LLAMA, "", &[]));
    assert_ne!(stated["ids"], plain["ids"]);

    let mut models = vec![folder.path().to_str().unwrap().to_owned()];
    for name in ["1.gguf", "2.cmf"].into_iter().take(1 + usize::from(cfg!(feature = "cmf"))) {
        models.push(folder.path().join(name).to_str().unwrap().into());
        objects("convert --quant F16", &[&models[models.len() - 2], &models[models.len() - 1]]);
    }
    for model in models {
        assert_eq!(run(&model, "", &[])["ids"], stated["ids"], "{model}");
        let overridden = run(&model, "--temp 0.8 --top-k 40 --repeat-penalty 1", &[]);
        assert_eq!(overridden["ids"], plain["ids"], "{model}");
    }
}

#[test]
fn each_penalty_changes_a_greedy_completion_that_repeats_itself() {
    let plain = run(LLAMA, "--temp 0", &[]);
    for flags in [
        "--repeat-penalty 2",
        "--presence-penalty 2",
        "--frequency-penalty 1",
        "--dry-multiplier 5",
    ] {
        assert_ne!(run(LLAMA, &format!("--temp 0 {flags}"), &[])["ids"], plain["ids"], "{flags}");
    }
    let first = &plain["ids"][0];
    let stopped = run(LLAMA, &format!("--temp 0 --stop-token-id {first}"), &[]);
    assert_eq!((&stopped["ids"], &stopped["finish_reason"]), (&json!([first]), &json!("stop")));
    let held = run(LLAMA, &format!("--temp 0 --stop-token-id {first} --min-tokens 40"), &[]);
    assert_eq!(held["finish_reason"], "length");
}

#[test]
fn a_completion_matches_its_constraint() {
    let (schema, grammar) = (temp_file(r#"{"enum": [[1]]}"#), temp_file("root ::= \"x\"{3}\r\n"));
    for (flags, expected) in [
        (&["--json-schema", r#"{"const": "a"}"#][..], &["\"a\""][..]),
        (&["--json-schema-file", schema.to_str().unwrap()], &["[1]"]),
        (&["--regex", "-[ab]!"], &["-a!", "-b!"]),
        (&["--choice", "yes", "--choice", "no"], &["yes", "no"]),
        (&["--grammar", r#"start: "ab" | "c""#], &["ab", "c"]),
        (&["--raw", "--grammar-file", grammar.to_str().unwrap()], &["xxx"]),
    ] {
        let completion = run(LLAMA, "", flags);
        assert!(
            expected.contains(&completion["text"].as_str().unwrap().trim_start()),
            "{completion}"
        );
        assert_eq!(completion["finish_reason"], "stop");
    }
}

#[test]
fn reasoning_goes_to_stderr_and_to_a_member_of_its_own() {
    let template = "{{ messages[0].content }}{# </think> #}\
                    {% if enable_thinking is not false %}<think>\n{% endif %}";
    let folder = llama_with("chat_template.jinja", template);
    let model = folder.path().to_str().unwrap();
    let reasoned = run(model, "", &[]);
    let reasoning = reasoned["reasoning"].as_str().unwrap();
    assert!(reasoned["text"] == "" && !reasoning.is_empty(), "{reasoned}");
    let shown = quantmill("run -p Hello -n 40 --seed 3 --precision exact", &[model], b"");
    let mut words = reasoning.split(char::is_control);
    assert!(shown.stdout == "\n" && words.all(|word| shown.stderr.contains(word)));

    let direct = run(model, "--reasoning off", &[]);
    assert!(direct["reasoning"] == "" && direct["text"] != "", "{direct}");
}

#[test]
fn drafts_are_counted_and_change_no_answer_wherever_it_stops() {
    // Negative penalties drive the model into a loop.
    let run = |flags: &str, more: &[&str]| {
        run(LLAMA, &format!("--temp 0 --frequency-penalty=-2 --min-tokens 40 {flags}"), more)
    };
    let off = run("--draft off", &[]);
    assert_eq!([&off["drafted"], &run("--draft-tokens 0", &[])["drafted"]], [0, 0]);
    let text = off["text"].as_str().unwrap();
    for flags in ["", "--draft ngram", "--draft ngram --draft-tokens 64"] {
        let found = run(flags, &[]);
        assert!(found["ids"] == off["ids"] && found["accepted"].as_u64() > Some(10), "{found}");
    }
    for length in 14..18 {
        let stop = ["--stop", &String::from_iter(text.chars().take(length))];
        let [off, ngram] = ["--draft off", "--draft ngram"].map(|flags| run(flags, &stop));
        assert!(off["ids"] == ngram["ids"] && ngram["finish_reason"] == "stop", "{ngram}");
    }
}

#[test]
fn a_model_drafts_with_its_own_block_or_with_the_drafter_that_is_named() {
    let trained = "drafters/qwen3.5";
    let ask = |flags: &str| {
        let command = format!("run {trained} --raw -p my -n 40 --seed 1 {flags}");
        crate::objects(&command, &[]).remove(0)
    };
    for constraint in ["", "--regex [a-r\\s]+"] {
        let off = ask(&format!("--draft off {constraint}"));
        for flags in ["--draft mtp --draft-tokens 3", "--draft drafters/qwen3.5 --draft-tokens 2"] {
            let found = ask(&format!("{flags} {constraint}"));
            assert!(found["ids"] == off["ids"] && found["accepted"].as_u64() > Some(5), "{found}");
        }
    }
    let refusal = quantmill(&format!("run {LLAMA} -p Hi --draft mtp"), &[], b"");
    assert!(refusal.code == 1 && refusal.stderr.contains("no MTP block"), "{}", refusal.stderr);
    let costs = crate::objects(&format!("bench {trained} tg4+3 tg4x2+1@40 -r 1 --draft mtp"), &[]);
    assert!(costs.iter().all(|it| it["plain_steps"].is_f64() && it["drafted"].as_u64() > Some(15)));
}

#[test]
fn settings_out_of_range_are_wrong_usage() {
    for (flags, words) in [
        ("--repeat-penalty 0", "0.01 to 100"),
        ("--dry-multiplier 1 --dry-base 0.5", "base"),
        ("--seed -2", "-1 for a new one"),
        ("--ctx 32q", "8192 or 32k"),
        ("--draft eagle", "auto, off, ngram, mtp"),
        ("--draft-tokens 65", "0 to 64"),
        ("--json-schema {", "not JSON"),
        ("--regex a --choice b", "cannot be used with"),
    ] {
        let outcome = quantmill(&format!("run {LLAMA} -p Hi {flags}"), &[], b"");
        assert!(outcome.code == 2 && outcome.stderr.contains(words), "{}", outcome.stderr);
    }
}

#[test]
fn a_context_is_a_count_or_the_models_own() {
    assert_eq!(objects(&format!("inspect {LLAMA} --ctx 0"), &[])[0]["memory"]["context"], 256);
    let outcome = quantmill(&format!("run {LLAMA} -p Hi --ctx 32K"), &[], b"");
    assert!(outcome.stderr.contains("32768 tokens is more than the 256"), "{}", outcome.stderr);
}
