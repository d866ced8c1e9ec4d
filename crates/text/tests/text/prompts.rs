//! Continued messages, fill-in-the-middle prompts, and prompts that are too long.

use quantmill_text::{Error, Infill, ReplyOptions, Template};
use serde_json::json;

use crate::harness::{
    BYTES, call, calling, chat, published, published_as, say, split_anywhere, tokenizer,
};

fn continuing() -> ReplyOptions {
    ReplyOptions { continue_final_message: true, ..ReplyOptions::default() }
}

#[test]
fn every_published_template_ends_within_a_continued_message() {
    let messages = [say("user", "Hi"), say("assistant", "It is")];
    let chat = chat(json!({ "messages": messages }));
    for (name, template) in published() {
        let (prompt, spec) = BYTES.prepare_chat(&template, &chat, &continuing()).unwrap();
        assert!(prompt.text.ends_with("It is"), "{name}: {}", prompt.text);
        assert_eq!(split_anywhere(&spec, " so.").texts(), ["", " so.", ""], "{name}");
    }
}

#[test]
fn a_continued_message_keeps_its_last_space_unless_the_template_trims() {
    let chat = chat(json!({ "messages": [say("assistant", "It is ")] }));
    for (filter, expected) in [("", "[It is "), ("| trim", "[It is")] {
        let template = Template::new(&format!("[{{{{ messages[0].content {filter} }}}}]")).unwrap();
        assert_eq!(BYTES.prepare_chat(&template, &chat, &continuing()).unwrap().0.text, expected);
    }
    for (source, last) in
        [("Nothing", say("assistant", "It")), ("{{ messages }}", calling(&[call("a", "f", "")]))]
    {
        let chat = crate::harness::chat(json!({ "messages": [last] }));
        let error =
            BYTES.prepare_chat(&Template::new(source).unwrap(), &chat, &continuing()).unwrap_err();
        assert!(error.to_string().starts_with("`continue_final_message`"), "{error}");
    }
}

#[test]
fn reasoning_can_be_continued() {
    let Some(template) = published_as("Qwen3.5-4B") else { return };
    for last in [
        json!({ "role": "assistant", "reasoning_content": "Let me" }),
        say("assistant", "<think>\nLet me"),
    ] {
        let chat = chat(json!({ "messages": [say("user", "Hi"), last] }));
        let (prompt, spec) = BYTES.prepare_chat(&template, &chat, &continuing()).unwrap();
        assert!(prompt.text.ends_with("<think>\nLet me"), "{}", prompt.text);
        assert_eq!(split_anywhere(&spec, " see.</think>\n\nYes").texts(), [" see.", "Yes", ""]);
    }
}

#[test]
fn an_infill_prompt_is_laid_out_as_in_llama_cpp() {
    let extra = vec![("a.py".into(), "A".into())];
    let infill = Infill { prefix: "x = ".into(), suffix: "\ny".into(), prompt: "1".into(), extra };
    for (controls, expected) in [
        (
            &[
                "<|fim_prefix|>",
                "<|fim_suffix|>",
                "<|fim_middle|>",
                "<|repo_name|>",
                "<|file_sep|>",
            ][..],
            "<|repo_name|>myproject\n<|file_sep|>a.py\nA<|file_sep|>filename\n<|fim_prefix|>x = 1<|fim_suffix|>\ny<|fim_middle|>",
        ),
        (
            &["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
            "\n\n--- snippet ---\n\nA<｜fim▁begin｜>x = 1<｜fim▁hole｜>\ny<｜fim▁end｜>",
        ),
    ] {
        let tokenizer = tokenizer(controls);
        assert_eq!(
            tokenizer.encode_infill(&infill, 99).unwrap(),
            tokenizer.encode(expected).unwrap()
        );
        let spelled = Infill { prefix: controls[1].into(), ..Infill::default() };
        let ids = tokenizer.encode_infill(&spelled, 99).unwrap();
        assert_eq!(
            ids.iter().filter(|&&id| Some(id) == tokenizer.control_token(controls[1])).count(),
            1
        );
    }
    assert!(matches!(BYTES.encode_infill(&infill, 99), Err(Error::NoInfill)));
}

#[test]
fn a_hopeless_prompt_is_refused_after_its_start() {
    let (text, limit) = ("Größe ".repeat(500_000), 8192);
    let options = ReplyOptions { max_prompt_tokens: limit, ..ReplyOptions::default() };
    let (template, chat) = (
        Template::new("{{ messages[0].content }}").unwrap(),
        chat(json!({ "messages": [say("user", &text)] })),
    );
    let infill = Infill { suffix: text.clone(), ..Infill::default() };
    let many = crate::harness::chat(json!({ "messages": vec![say("user", "a"); 9000] }));
    for error in [
        BYTES.prepare_chat(&template, &many, &options).unwrap_err(),
        BYTES.encode_within(&text, limit).unwrap_err(),
        BYTES.prepare_chat(&template, &chat, &options).unwrap_err(),
        tokenizer(&["<PRE>", "<SUF>", "<MID>"]).encode_infill(&infill, limit).unwrap_err(),
    ] {
        assert!(matches!(error, Error::TooLong { at_least: 8193..40_000, limit: 8192 }), "{error}");
    }
}

#[test]
fn a_prompt_of_long_tokens_that_just_fits_is_not_refused() {
    let tokenizer = tokenizer(&["<|a token of thirty-one bytes|>"]);
    assert_eq!(
        tokenizer
            .encode_within(&"<|a token of thirty-one bytes|>".repeat(9000), 9000)
            .unwrap()
            .len(),
        9000
    );
}
