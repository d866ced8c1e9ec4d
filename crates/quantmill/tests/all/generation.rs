//! Text from the tiny Llama, whose tokens are bytes.

use quantmill::{Draft, Finish, GenerateOptions, Message, Model, ModelOptions, Precision};
use quantmill_engine::EngineConfig;
use quantmill_models::Head;
use quantmill_text::Tokenizer;

use crate::{DEVICES, blueprint, fixture, open, scores};

fn model(device: &str) -> Model {
    let mut options = ModelOptions::default();
    options.precision = Precision::Exact;
    Model::load_with(&open(device), fixture("llama/model.gguf"), &options).unwrap()
}

fn options(temperature: f32, seed: u64, max_tokens: usize) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    (options.temperature, options.seed) = (temperature, Some(seed));
    options.max_tokens = Some(max_tokens);
    options
}

fn complete(
    model: &mut Model,
    text: &str,
    options: &GenerateOptions,
) -> (String, Vec<u32>, Finish) {
    let mut completion = model.complete(text, options).unwrap();
    let text = completion.by_ref().map(Result::unwrap).collect();
    (text, completion.ids().into(), completion.finish().unwrap())
}

#[test]
fn greedy_tokens_have_the_highest_logits_and_stream_as_their_decoded_text() {
    let tokenizer = Tokenizer::from_folder(&fixture("llama")).unwrap();
    let prompt = tokenizer.encode("Once upon a time").unwrap();
    for (id, device) in DEVICES.iter() {
        let (text, ids, finish) =
            complete(&mut model(id), "Once upon a time", &options(0.0, 0, 40));
        assert_eq!((text, finish), (tokenizer.decode(&ids), Finish::MaxTokens));

        let loaded = blueprint(&fixture("llama")).load(device.clone(), |_| {}).unwrap();
        let config = EngineConfig::new(Head::Logits, Precision::Exact, 64);
        let logits = &scores(&loaded, &config, &[&[&prompt[..], &ids].concat()])[0];
        let best = |row: &[f32]| (0..).zip(row).max_by(|a, b| a.1.total_cmp(b.1)).unwrap().0;
        assert_eq!(Vec::from_iter(logits.chunks(259).skip(prompt.len() - 1).map(best)), ids);
    }
}

#[test]
fn a_seed_fixes_the_completion_whatever_the_prefix_cache_holds() {
    for (id, _) in DEVICES.iter() {
        let mut model = model(id);
        let cold = complete(&mut model, "A shared start, then", &options(1.5, 1, 30));
        assert_ne!(complete(&mut model, "A shared start, then", &options(1.5, 2, 30)), cold);
        let abandoned = model.chat(&[Message::user("Other")], &options(1.5, 3, 30));
        abandoned.unwrap().next().unwrap().unwrap();
        complete(&mut model, "A shared start; and more", &options(1.5, 4, 9));
        assert_eq!(complete(&mut model, "A shared start, then", &options(1.5, 1, 30)), cold);
    }
}

#[test]
fn a_stop_string_ends_the_completion_before_itself() {
    let (mut model, mut options) = (model("cpu"), options(1.5, 1, 60));
    let (whole, all_ids, _) = complete(&mut model, "Text", &options);
    let stop: String = whole.chars().skip(8).take(3).collect();
    options.stop = vec![stop.clone()];
    let (text, ids, finish) = complete(&mut model, "Text", &options);
    assert_eq!((&*text, finish), (whole.split(&stop).next().unwrap(), Finish::StopString));
    assert!(ids.len() < all_ids.len() && all_ids.starts_with(&ids));
}

#[test]
fn a_stop_string_may_spell_a_control_token() {
    let (mut model, mut options) = (model("cpu"), options(100.0, 0, 200));
    (options.top_k, options.stop) = (0, vec!["<|im_start|>".into()]);
    let stopped = (0..16).filter(|&seed| {
        options.seed = Some(seed);
        let (text, ids, finish) = complete(&mut model, "Text", &options);
        let at = ids.iter().position(|&id| id == 256);
        assert_eq!(at, (finish == Finish::StopString).then_some(ids.len() - 1));
        assert!(!text.contains("im_start"));
        at.is_some()
    });
    assert!(stopped.count() > 0);
}

#[test]
fn a_completion_without_a_limit_ends_at_the_end_token_or_with_the_context() {
    let mut model = model("cpu");
    let mut finishes = vec![];
    for seed in 0..8 {
        let mut options = options(100.0, seed, 1);
        (options.max_tokens, options.top_k) = (None, 0);
        let (_, ids, finish) = complete(&mut model, "Text", &options);
        match finish {
            Finish::EndToken => {
                assert_eq!(ids.iter().position(|&id| id == 257), Some(ids.len() - 1))
            }
            _ => assert_eq!((ids.len(), ids.contains(&257)), (model.context() - 4, false)),
        }
        finishes.push(finish);
    }
    assert!(finishes.contains(&Finish::EndToken) && finishes.contains(&Finish::ContextFull));
}

#[test]
fn penalties_pick_the_tokens_that_their_formulas_give() {
    let prompt = Tokenizer::from_folder(&fixture("llama")).unwrap().encode("a banana").unwrap();
    let mut how = options(0.0, 0, 40);
    (how.repetition_penalty, how.repetition_window, how.min_tokens) = (1.5, Some(16), 40);
    for (id, device) in DEVICES.iter() {
        let mut model = model(id);
        let ids = complete(&mut model, "a banana", &how).1;
        assert_ne!(ids, complete(&mut model, "a banana", &options(0.0, 0, 40)).1);

        let loaded = blueprint(&fixture("llama")).load(device.clone(), |_| {}).unwrap();
        let (config, all) =
            (EngineConfig::new(Head::Logits, Precision::Exact, 64), [&prompt[..], &ids].concat());
        let logits = scores(&loaded, &config, &[&all]).remove(0);
        for (end, row) in (1_usize..).zip(logits.chunks(259)).skip(prompt.len() - 1) {
            let score = |token: u32| match row[token as usize] {
                _ if token == 257 => f32::MIN,
                logit if !all[end.saturating_sub(16)..end].contains(&token) => logit,
                logit => (logit / 1.5).min(logit * 1.5),
            };
            assert_eq!((0..259).max_by(|&a, &b| score(a).total_cmp(&score(b))), Some(all[end]));
        }
    }
}

#[test]
fn a_stop_token_ends_the_completion_unless_it_is_too_early() {
    let (mut model, mut how) = (model("cpu"), options(1.5, 1, 30));
    let whole = complete(&mut model, "Text", &how).1;
    how.stop_token_ids = vec![whole[0]];
    let stopped = complete(&mut model, "Text", &how);
    assert_eq!(stopped, (String::new(), whole[..1].into(), Finish::EndToken));
    how.min_tokens = 30;
    let ids = complete(&mut model, "Text", &how).1;
    assert!(ids.len() == 30 && !ids.contains(&whole[0]));
}

#[test]
fn a_drafting_model_changes_no_text_and_one_that_cannot_draft_is_refused() {
    let load = |target: &str, draft, drafter: Option<&str>| {
        let mut options = ModelOptions::default();
        (options.draft, options.draft_tokens) = (draft, Some(3));
        options.draft_model = drafter.map(fixture);
        Model::load_with(&open("cpu"), fixture(target), &options)
    };
    for (target, drafter) in
        [("drafters/qwen3.5", None), ("gemma4-unified", Some("drafters/gemma4-unified"))]
    {
        let [plain, drafted] =
            [(Draft::Off, None), (Draft::Model, drafter)].map(|(draft, path)| {
                complete(&mut load(target, draft, path).unwrap(), "a", &options(1.0, 3, 20))
            });
        assert_eq!(drafted, plain, "{target}");
    }
    for (draft, drafter, words) in [
        (Draft::Model, None, "no MTP block"),
        (Draft::Auto, Some("drafters/gemma4-small"), "another architecture"),
        (Draft::Off, Some("llama"), "needs `Draft::Auto`"),
    ] {
        let error = load("llama", draft, drafter).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
