//! The fixtures of tools/fixtures/vision_fixtures.py against transformers' processors and logits,
//! and prompts with pictures under everything that the scheduler does to a prompt.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use quantmill::{Draft, Precision};
use quantmill_engine::vision::projectors_beside;
use quantmill_engine::{
    Adaptation, CacheScope, Engine, EngineBuilder, EngineConfig, GenerationConfig, Head,
    LogitProcessing, Prompter, Request, RequestKind, Sampling,
};
use quantmill_graph::Device;
use quantmill_pictures::image::DynamicImage;
use quantmill_text::{Chat, PictureRun, Tokenizer};
use serde_json::json;

use crate::architectures::PRECISIONS;
use crate::refusals::{copy_of, rewrite_tensors};
use crate::{ALL_DEVICES, DEVICES, assert_close, fixture};

pub const MODELS: [&str; 8] = [
    "vision/smolvlm",
    "vision/gemma3",
    "vision/gemma4",
    "vision/gemma4-small",
    "vision/gemma4-unified",
    "vision/qwen3.5",
    "vision/qwen3-vl",
    "vision/qwen3-vl-moe",
];
/// These three are the script's.
const MOST_TOKENS: usize = 70;
const SCORED: usize = 12;
const COLUMNS: usize = 32;

const ANSWER_TOKENS: usize = 48;

fn gguf(model: &str) -> PathBuf {
    fixture(model).join("model.gguf")
}

fn builder(path: &Path) -> EngineBuilder {
    let mut builder = EngineBuilder::open(path, None).unwrap();
    builder.find_tower(Some(MOST_TOKENS), || projectors_beside(path)).unwrap();
    builder
}

fn engine(builder: &EngineBuilder, config: EngineConfig, device: &Arc<dyn Device>) -> Engine {
    builder.build(&config, device.clone(), |_| {}).unwrap().engine
}

fn pictures() -> [DynamicImage; 2] {
    let read = |name| fs::read(fixture("vision").join(name)).unwrap();
    ["wide.png", "tall.png"].map(|name| quantmill_pictures::decode(&read(name), u64::MAX).unwrap())
}

/// The script's chat with these pictures. `kind` is given the length of the prompt.
fn request(
    model: &str,
    engine: &Engine,
    images: [DynamicImage; 2],
    kind: impl Fn(usize) -> RequestKind,
) -> Request {
    let reader = engine.picture_reader().unwrap();
    let pictures = images.map(|image| reader.read(image).unwrap());
    let (text, image) =
        (|it| json!({ "type": "text", "text": it }), json!({ "type": "image_url" }));
    let content = [text("Is "), image.clone(), text(" like "), image, text("? Say why.")];
    let messages = vec![json!({ "role": "user", "content": content })];
    let tokenizer = Tokenizer::from_folder(&fixture(model)).unwrap();
    let prompt = Prompter::new(tokenizer, engine.vocabulary())
        .chat(&Chat { messages, ..Chat::default() }, Some((reader, &pictures)), &Default::default())
        .unwrap();
    let kind = kind(prompt.ids.len());
    Request { pictures: prompt.pictures, ..Request::new(prompt.ids, kind, Adaptation::BASE) }
}

fn scoring(tokens: usize) -> RequestKind {
    RequestKind::Score { from: tokens - 1 - SCORED }
}

fn generating(_: usize) -> RequestKind {
    RequestKind::Generate(GenerationConfig {
        max_tokens: ANSWER_TOKENS,
        sampling: Sampling { temperature: 0.0, ..GenerationConfig::DEFAULT_SAMPLING },
        seed: 0,
        end_tokens: vec![],
        processing: LogitProcessing::default(),
    })
}

/// The first logits of each scored position, and the tokens that were found in the prefix cache.
fn logits(engine: &mut Engine, request: Request) -> (Vec<f32>, usize) {
    engine.submit(request).unwrap();
    let (mut logits, mut cached) = (vec![], 0);
    while !engine.scheduler().is_idle() {
        cached = engine.step().unwrap().last().map_or(cached, |event| event.cached_tokens);
        logits.extend(engine.scores().chunks(engine.vocabulary()).flat_map(|it| &it[..COLUMNS]));
    }
    (logits, cached)
}

fn answers(engine: &mut Engine, requests: &[Request]) -> Vec<Vec<u32>> {
    let ids = Vec::from_iter(requests.iter().map(|it| engine.submit(it.clone()).unwrap()));
    let mut answers = vec![vec![]; ids.len()];
    while !engine.scheduler().is_idle() {
        for event in engine.step().unwrap() {
            answers[ids.iter().position(|&id| id == event.request).unwrap()].push(event.token);
        }
    }
    answers
}

#[track_caller]
fn assert_matches(model: &str, engine: &mut Engine, tolerance: f64, what: &str) {
    let read = |name| fs::read(fixture(model).join(name)).unwrap();
    let request = request(model, engine, pictures(), scoring);
    let ids: Vec<u32> = serde_json::from_slice(&read("ids.json")).unwrap();
    assert_eq!(request.prompt, ids, "{what}");
    let expected = read("logits.f32");
    let expected = Vec::from_iter(expected.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)));
    assert_close(&logits(engine, request).0, &expected, tolerance, what);
}

#[test]
fn two_pictures_give_transformers_prompt_and_logits_from_checkpoints_and_mmproj_files() {
    for (id, device) in DEVICES.iter() {
        for (model, (precision, tolerance)) in
            MODELS.iter().flat_map(|it| PRECISIONS.map(|p| (it, p)))
        {
            for path in [fixture(model), gguf(model)] {
                let config = EngineConfig::new(Head::Logits, precision, 256);
                let (what, builder) = (format!("{path:?} on {id}, {precision:?}"), builder(&path));
                assert_matches(model, &mut engine(&builder, config, device), tolerance, &what);
            }
        }
    }
}

/// A software adapter compiles too slowly for the whole table, so it takes each tower once.
#[test]
fn each_tower_matches_transformers_on_a_software_adapter() {
    for (id, device) in ALL_DEVICES.iter().filter(|(id, _)| DEVICES.iter().all(|it| it.0 != *id)) {
        for (index, model) in MODELS[..7].iter().enumerate() {
            let path = if index % 2 == 0 { fixture(model) } else { gguf(model) };
            let (precision, tolerance) = PRECISIONS[0];
            let config = EngineConfig::new(Head::Logits, precision, 256);
            let what = format!("{path:?} on {id}");
            assert_matches(model, &mut engine(&builder(&path), config, device), tolerance, &what);
        }
    }
}

#[test]
fn a_picture_is_encoded_once_and_cached_by_its_content_in_steps_of_any_size() {
    for (model, step_tokens) in MODELS.iter().flat_map(|it| [(it, 1), (it, 23)]) {
        let (precision, tolerance) = PRECISIONS[0];
        let config = EngineConfig::new(Head::Logits, precision, 256);
        let config = EngineConfig { step_tokens: Some(step_tokens), sequences: 2, ..config };
        let (builder, cpu) = (builder(&fixture(model)), &DEVICES[0].1);
        let shared = &mut engine(&builder, config, cpu);
        assert_matches(model, shared, tolerance, model);
        let tiles = shared.encoded_tiles();

        // Again, it is in the prefix cache. In the other order, it is in the tower's.
        let [wide, tall] = pictures();
        let again = request(model, shared, pictures(), scoring);
        assert!(logits(shared, again.clone()).1 >= 64, "{model}");
        let swapped = request(model, shared, [tall.clone(), wide.clone()], scoring);
        let alone =
            |request: &Request| logits(&mut engine(&builder, config, cpu), request.clone()).0;
        assert_eq!(logits(shared, swapped.clone()).0, alone(&swapped), "{model}");
        assert_eq!(shared.encoded_tiles(), tiles, "{model}");

        // Another picture of the same size has the same tokens, and other logits.
        let mirrored = request(model, shared, [wide, tall.fliph()], scoring);
        assert_eq!(mirrored.prompt, again.prompt);
        assert_ne!(alone(&mirrored), alone(&again), "{model}");
        assert_eq!(logits(shared, mirrored.clone()).0, alone(&mirrored), "{model}");

        // Another client shares neither cache.
        let (before, scope) = (shared.encoded_tiles(), CacheScope::default().child("other"));
        assert_eq!(logits(shared, Request { scope, ..again }).1, 0, "{model}");
        assert_eq!(shared.encoded_tiles(), before + tiles, "{model}");
    }
}

#[test]
fn answers_about_pictures_are_the_same_in_a_batch_after_preemption_and_with_drafts() {
    let mut drafted = 0;
    for (model, (id, device)) in MODELS.iter().flat_map(|it| DEVICES.iter().map(move |d| (it, d))) {
        let (builder, [wide, tall]) = (builder(&fixture(model)), pictures());
        let config = EngineConfig::new(Head::Sample, Precision::Exact, 256);
        let alone = &mut engine(&builder, config, device);
        let pairs = [[wide.clone(), tall.clone()], [wide.fliph(), wide], [tall.fliph(), tall]];
        let requests = pairs.map(|pair| request(model, alone, pair, generating));
        let expected = requests.clone().map(|request| answers(alone, &[request]).remove(0));

        // There are pages for all three prompts, but not for their answers.
        let pages: usize = requests.iter().map(|it| it.prompt.len().next_multiple_of(32)).sum();
        let crowded =
            EngineConfig { sequences: 3, step_tokens: Some(40), draft: Draft::Ngram, ..config };
        let together = &mut engine(&builder, crowded.with_cache_tokens(pages), device);
        assert_eq!(answers(together, &requests), expected, "{model} on {id}");
        let stats = together.scheduler().stats();
        assert!(stats.preemptions > 0, "{model} on {id}");
        drafted += stats.drafts.drafted;
    }
    assert!(drafted > 0);
}

#[test]
fn an_mtp_block_drafts_after_a_picture_and_changes_no_token() {
    for (id, device) in DEVICES.iter() {
        let mut builder = EngineBuilder::open(&fixture("drafters/qwen3.5-moe"), None).unwrap();
        builder.find_drafter(Draft::Model, Vec::new).unwrap();
        builder.add_tower(&fixture("vision/qwen3.5/mmproj.gguf"), Some(MOST_TOKENS)).unwrap();
        let (reader, [wide, _]) = (builder.picture_reader().unwrap(), pictures());
        let picture = reader.read(wide).unwrap();
        let ids = Vec::from_iter((0..picture.text.rows() as u32 + 8).map(|at| at % 47));
        let request = Request {
            pictures: reader.place(&[picture], &[PictureRun { picture: 0, run: 0, start: 3 }]),
            ..Request::new(ids, generating(0), Adaptation::BASE)
        };
        let [plain, drafted] = [Draft::Off, Draft::Model].map(|draft| {
            let config = EngineConfig::new(Head::Sample, Precision::Exact, 128);
            let config = EngineConfig { draft, draft_tokens: Some(2), ..config };
            let mut engine = engine(&builder, config, device);
            let answers = answers(&mut engine, std::slice::from_ref(&request));
            (answers, engine.scheduler().stats().drafts.drafted)
        });
        assert!(drafted.0 == plain.0 && drafted.1 > 0, "on {id}");
    }
}

#[test]
fn a_tower_of_another_model_is_refused_and_leaves_the_model_as_it_was() {
    for (model, tower, problem) in [
        ("vision/gemma3", "vision/qwen3.5/mmproj.gguf", "is a qwen3vl_merger tower"),
        ("vision/qwen3.5", "vision/qwen3-vl/mmproj.gguf", "differ in their DeepStack layers"),
        ("vision/gemma3", "vision/gemma3/model.gguf", "holds no vision tower"),
    ] {
        let mut builder = EngineBuilder::open(&gguf(model), None).unwrap();
        let error = builder.add_tower(&fixture(tower), None).unwrap_err().to_string();
        assert!(error.contains(problem), "{error}");
        assert!(builder.picture_reader().is_none());
    }
}

fn exact_engine(builder: &EngineBuilder) -> Engine {
    engine(builder, EngineConfig::new(Head::Logits, Precision::Exact, 256), &DEVICES[0].1)
}

#[test]
fn towers_may_be_laid_out_as_mlx_or_transformers_5_5_saves_them() {
    for model in ["vision/gemma3", "vision/qwen3.5"] {
        let folder = copy_of(&fixture(model));
        rewrite_tensors(&folder.path().join("model.safetensors"), |name, dims, values| {
            let name = name.replace("model.visual.", "model.language_model.visual.");
            let [count, 3, side, _] = dims[..] else { return vec![(name, dims, values)] };
            let pixels = side * side;
            let colours_last = (0..values.len()).map(|at| {
                values[at / (3 * pixels) * 3 * pixels + at % 3 * pixels + at / 3 % pixels]
            });
            vec![(name, vec![count, side, side, 3], colours_last.collect())]
        });
        assert_matches(model, &mut exact_engine(&builder(folder.path())), 1e-4, model);
    }
}

#[test]
fn an_adapter_that_changes_the_tower_is_refused_for_pictures() {
    let model = "vision/qwen3.5";
    for (of_tower, is_refused) in [(0.0, false), (0.1, true)] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("adapter_model.safetensors");
        let config = json!({ "peft_type": "LORA", "r": 1, "lora_alpha": 1 });
        fs::write(folder.path().join("adapter_config.json"), config.to_string()).unwrap();
        fs::copy(fixture(model).join("model.safetensors"), &path).unwrap();
        rewrite_tensors(&path, |name, dims, _| {
            let up = match name.rsplit('.').nth(1) {
                Some("up_proj") if !name.starts_with("mtp.") => 0.1,
                Some("linear_fc1") => of_tower,
                _ => return vec![],
            };
            let Some((module, &[rows, columns])) =
                name.strip_suffix(".weight").zip(Some(&dims[..]))
            else {
                return vec![];
            };
            let factor = |letter| format!("base_model.model.{module}.lora_{letter}.weight");
            vec![
                (factor('A'), vec![1, columns], vec![0.1; columns]),
                (factor('B'), vec![rows, 1], vec![up; rows]),
            ]
        });
        let mut builder = builder(&fixture(model));
        builder.blueprint.add_adapter("a", folder.path(), 1.0).unwrap();
        let mut engine = exact_engine(&builder);
        let adaptation = engine.adaptation(None, Some("a")).unwrap();
        engine.submit(Request::new(vec![1; 20], scoring(20), adaptation)).unwrap();
        let request = Request { adaptation, ..request(model, &engine, pictures(), scoring) };
        let error = engine.submit(request).err().map(|error| error.to_string());
        assert_eq!(
            error.map(|it| it.contains("changes the vision tower")),
            is_refused.then_some(true)
        );
    }
}
