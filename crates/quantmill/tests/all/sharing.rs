//! One library model with several answers under way, and all that an answer can hold.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, thread};

use quantmill::{
    Answer, Constraint, ErrorKind, Finish, Format, GenerateOptions, Message, Model, ModelOptions,
    Observer, Picture, Precision, Progress, Reasoning, Recipe, Result, Tool, ToolCall, ToolChoice,
};

use crate::{fixture, open};

fn load(name: &str, change: impl FnOnce(&mut ModelOptions)) -> Result<Model> {
    let mut options = ModelOptions::default();
    options.precision = Precision::Exact;
    change(&mut options);
    Model::load_with(&open("cpu"), fixture(name), &options)
}

fn greedy(tokens: usize) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    (options.temperature, options.max_tokens) = (0.0, Some(tokens));
    options
}

#[test]
fn threads_get_the_answers_that_each_would_get_alone() -> Result<()> {
    let prompts = Vec::from_iter((0..12).map(|index| format!("{index} and {}", index * 37)));
    let ids = |model: &Model, prompt| -> Result<Vec<u32>> {
        Ok(model.complete(prompt, &greedy(24))?.wait()?.ids().into())
    };
    let alone = load("llama", |it| it.parallel = Some(1))?;
    let expected = prompts.iter().map(|it| ids(&alone, it)).collect::<Result<Vec<_>>>()?;
    assert_ne!(expected[0], expected[1]);
    let shared = load("llama", |it| it.cache_tokens = Some(alone.context()))?;
    thread::scope(|scope| {
        for (prompt, expected) in prompts.iter().zip(&expected) {
            scope.spawn(|| assert_eq!(ids(&shared, prompt).unwrap(), *expected));
        }
    });
    Ok(())
}

#[test]
fn answers_that_are_unread_stopped_or_without_their_model_hold_up_no_other() -> Result<()> {
    let model = load("llama", |it| it.parallel = Some(2))?;
    let mut how = greedy(20);
    how.constraint = Some(Constraint::Regex("[ab]{9}".into()));
    let mut answers = (0..6).map(|_| model.complete("A", &how)).collect::<Result<Vec<_>>>()?;
    drop(model);
    answers[0].stop();
    assert!(answers[0].next_within(Duration::MAX).is_none() && answers[0].finish().is_none());
    for answer in answers.into_iter().skip(1).rev() {
        assert_eq!(answer.wait()?.text().trim().len(), 9);
    }
    Ok(())
}

#[test]
fn tokens_come_with_their_log_probabilities() -> Result<()> {
    let (model, mut how) = (load("llama", |_| {})?, greedy(4));
    let ids = model.tokenize(&"A long prompt. ".repeat(5))?;
    assert_eq!(model.detokenize(&ids)?, "A long prompt. ".repeat(5));
    how.logprobs = Some(3);
    let first: Answer = model.complete_tokens(&ids, &how)?.wait()?;
    assert_eq!((first.prompt_tokens(), first.cached_tokens()), (ids.len(), 0));
    assert_eq!(first.logprobs().len(), 4);
    for (&id, row) in first.ids().iter().zip(first.logprobs()) {
        assert_eq!((row.top.len(), row.top[0]), (3, (id, row.sampled)));
        assert!(row.sampled < 0.0 && row.top.is_sorted_by(|a, b| a.1 >= b.1));
    }
    assert!(model.complete_tokens(&ids, &how)?.wait()?.cached_tokens() > 0);

    assert_eq!(model.detokenize(&[1 << 20]).unwrap_err().kind(), ErrorKind::Input);
    assert_eq!(model.complete_tokens(&[1 << 20], &how).unwrap_err().kind(), ErrorKind::Input);
    how.logprobs = Some(21);
    assert!(model.complete("A", &how).unwrap_err().to_string().contains("at most 20"));
    Ok(())
}

#[test]
fn tools_calls_and_reasoning_go_through_the_template() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        fs::copy(fixture("llama").join(file), folder.path().join(file)).unwrap();
    }
    let template = "{# </tool_call> #}{{ tools[0].function.name }} {{ enable_thinking }} \
        {{ reasoning_effort }}{% for m in messages %}|{{ m.reasoning_content }}{{ m.content }}\
        {% for call in m.tool_calls %}{{ call.function.name }}{% endfor %}\
        {{ m.tool_call_id }}{% endfor %}";
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let model = Model::load(&open("cpu"), folder.path())?;

    let mut how = greedy(100);
    let schema = r#"{"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"],
        "additionalProperties": false}"#;
    (how.tools, how.tool_choice) =
        (vec![Tool::new("f", "", schema)], ToolChoice::Function("f".into()));
    let answer = model.chat(&[Message::user("Q")], &how)?.wait()?;
    let [ToolCall { id, name, arguments, .. }] = answer.tool_calls() else { panic!("{answer:?}") };
    assert_eq!((&**name, &*arguments.replace(' ', "")), ("f", r#"{"n":7}"#));
    assert_eq!((answer.text(), answer.finish()), ("", Some(Finish::EndToken)));

    how.reasoning = Some(Reasoning::Effort("low".into()));
    let chat = [Message::user("Q"), answer.message().with_reasoning("R"), Message::tool(id, "T")];
    let prompt = model.detokenize(&model.tokenize_chat(&chat, &how)?)?;
    assert_eq!(prompt.to_lowercase(), format!("f true low|q|rf|t{}", id.to_lowercase()));
    assert!(model.complete("A", &how).unwrap_err().to_string().contains("need a chat"));
    Ok(())
}

#[test]
fn pictures_reach_a_model_that_was_loaded_for_them() -> Result<()> {
    let picture = Picture::open(fixture("vision/wide.png"))?;
    let (plain, how) = ([Message::user("Why")], greedy(12));
    let chat = [Message::user("Why").with_picture(picture)];
    let own = load("vision/smolvlm", |it| it.pictures = true)?;
    let named =
        load("vision/smolvlm", |it| it.projector = Some(fixture("vision/smolvlm/mmproj.gguf")))?;
    let (with, without) = (own.chat(&chat, &how)?.wait()?, own.chat(&plain, &how)?.wait()?);
    assert_eq!(with.prompt_tokens() - without.prompt_tokens(), 46);
    assert_ne!(with.ids(), without.ids());
    assert_eq!(named.chat(&chat, &how)?.wait()?.ids(), with.ids());
    let refusal = load("vision/smolvlm", |_| {})?.chat(&chat, &how).unwrap_err();
    assert!(refusal.to_string().contains("vision tower"), "{refusal}");
    Ok(())
}

#[test]
fn loading_tells_its_progress_and_takes_a_mix() -> Result<()> {
    let seen = Arc::new(Mutex::new(vec![]));
    let record = Arc::clone(&seen);
    let observer = Observer::new(move |progress| {
        if let Progress::Loading("model", done) = progress {
            record.lock().unwrap().push(done);
        }
        ControlFlow::Continue(())
    });
    load("llama", |it| (it.recipe, it.observer) = (Some(Recipe::Q4_K_M), observer))?;
    let seen = seen.lock().unwrap();
    assert!(seen.is_sorted() && seen[0] < 1.0 && seen.last() == Some(&1.0), "{seen:?}");

    assert_eq!("q5_k_m".parse::<Recipe>()?, Recipe::Q5_K_M);
    let both = |it: &mut ModelOptions| {
        (it.recipe, it.quantise) = (Some(Recipe::Q4_K_M), Some(Format::Q8_0))
    };
    assert_eq!(load("llama", both).unwrap_err().kind(), ErrorKind::Input);
    Ok(())
}
