//! Replaces one file in a copy of the tests' fixtures, and loads the model that it belongs to.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs};

use quantmill::{Message, UnloadedModel};
use quantmill_engine::drawing::{DiffusionModel, DiffusionSource, DrawRequest, Pipeline, Planner};
use quantmill_engine::encoder::EncoderBuilder;
use quantmill_engine::{Draft, EngineBuilder, EngineConfig, Head, Precision, Prompter};
use quantmill_files::ModelFiles;
use quantmill_models::autoencoder::{Autoencoder, AutoencoderFiles, Direction};
use quantmill_pictures::image::DynamicImage;
use quantmill_text::{Chat, ReplyOptions};
use serde_json::json;

use crate::{exercise, idle};

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

static ROOT: LazyLock<PathBuf> =
    LazyLock::new(|| env::var_os("FIXTURES").expect("fuzz/run makes the copy").into());

/// The starts of the adapters' names, with their base models.
const BASES: [(&str, &str); 10] = [
    ("adapters/gemma4", "gemma4-small"),
    ("adapters/gpt-oss", "gpt-oss"),
    ("adapters/granite", "granite-moe"),
    ("adapters/llama-biases", "llama-biased"),
    ("adapters/llama", "llama"),
    ("adapters/mixtral", "mixtral"),
    ("adapters/qwen2-moe", "qwen2-moe"),
    ("adapters/qwen3-next", "qwen3-next"),
    ("adapters/qwen3.5", "qwen3.5"),
    ("quantised/gptq/adapter", "quantised/gptq"),
];

pub fn fixture(name: &str) -> PathBuf {
    ROOT.join(name)
}

/// The input's first line names the file. Its body is the header of a safetensors file, the start of
/// a GGUF or CMF file, or all of any other, so that no mutation is spent on weights.
pub fn load_with_change(input: &[u8]) {
    let is_within = |name: &str| !name.starts_with('/') && !name.contains("..");
    let Some((name, body)) = crate::split(input).filter(|it| is_within(it.0)) else { return };
    let path = fixture(name);
    let Ok(sound) = fs::read(&path) else { return };
    let changed = match path.extension().and_then(|it| it.to_str()) {
        Some("safetensors") => {
            let header = u64::from_le_bytes(sound[..8].try_into().unwrap()) as usize;
            [&(body.len() as u64).to_le_bytes(), body, &sound[8 + header..]].concat()
        }
        Some("gguf" | "cmf") => [body, sound.get(body.len()..).unwrap_or_default()].concat(),
        _ => body.into(),
    };
    fs::write(&path, changed).unwrap();
    let _ = load(name);
    fs::write(&path, sound).unwrap();
}

fn load(name: &str) -> Outcome {
    let (path, parts) = (fixture(name), Vec::from_iter(name.split('/')));
    let is_single_file = name.ends_with(".gguf") || name.ends_with(".cmf");
    let own = if is_single_file { &path } else { path.parent().unwrap() };
    if let Some((_, base)) = BASES.iter().find(|it| name.starts_with(it.0)) {
        return exercise::adapter(&EngineBuilder::open(&fixture(base), None)?.blueprint, own);
    }
    match parts[..] {
        ["ollama", ..] => {
            let model = UnloadedModel::open("tiny", &Default::default())?;
            model.tokenize_chat(&[Message::user("Hello")], &model.default_options())?;
            Ok(model.check_options(&model.default_options())?)
        }
        [pipeline @ ("klein" | "z-image"), ..] => drawing(&fixture(pipeline), None),
        ["single-files", file] if file.starts_with("lora") => {
            drawing(&fixture("klein"), Some(&path))
        }
        ["single-files", _] => drawing(&path, None),
        ["sd" | "flux2" | "flux1-hot" | "minimax", ..] => autoencoder(own),
        ["encoders", ..] if is_single_file => encoder(own),
        ["encoders", folder, ..] => encoder(&fixture("encoders").join(folder)),
        ["vision", _, "mmproj.gguf"] => {
            let mut builder = EngineBuilder::open(&path.with_file_name("model.gguf"), None)?;
            builder.add_tower(&path, None)?;
            language(builder)
        }
        ["drafters", target, _] if target.starts_with("gemma4") => {
            let mut builder = EngineBuilder::open(&fixture(target), None)?;
            builder.add_drafter(own)?;
            language(builder)
        }
        ["vision" | "drafters", ..] => {
            let mut builder = EngineBuilder::open(own, None)?;
            builder.find_drafter(Draft::Auto, Vec::new)?;
            builder.find_tower(None, Vec::new)?;
            language(builder)
        }
        _ => exercise::model(own).and_then(|()| language(EngineBuilder::open(own, None)?)),
    }
}

fn language(builder: EngineBuilder) -> Outcome {
    let config = EngineConfig::new(Head::SampleProcessed, Precision::Fast, 32);
    let fits =
        builder.check_fits(&EngineConfig { draft: Draft::Auto, ..config }, &*idle::device(0));
    let prompter = Prompter::new(builder.tokenizer()?, builder.blueprint.architecture.vocabulary());
    let reader = builder.picture_reader().filter(|_| fits.is_ok());
    let picture = reader.as_ref().map(|it| it.read(DynamicImage::new_rgb8(37, 21))).transpose()?;
    let parts = picture.iter().map(|_| json!({ "type": "image_url" }));
    let content = Vec::from_iter(parts.chain([json!({ "type": "text", "text": "Hello" })]));
    let chat =
        Chat { messages: vec![json!({ "role": "user", "content": content })], ..Chat::default() };
    let pictures = reader.as_ref().map(|reader| (reader, picture.as_slice()));
    prompter.chat(&chat, pictures, &ReplyOptions::default())?;
    Ok(())
}

fn encoder(path: &Path) -> Outcome {
    let builder = EncoderBuilder::new(&ModelFiles::open(path)?, None, Precision::Fast, None)?;
    let (spec, texts, device) = (&builder.spec, ["Hello, wörld".into()], idle::device(0));
    let inputs = match spec.is_reranker() {
        true => spec.pairs("Who?", &texts, &Default::default())?,
        false => spec.texts(&texts, &Default::default())?,
    };
    builder.check_fits(&*device, None)?;
    builder.build(&device)?.run(&[&inputs[0]])?;
    Ok(())
}

fn autoencoder(path: &Path) -> Outcome {
    let model = Autoencoder::read(AutoencoderFiles::open(path)?)?;
    let _ = (model.latent_space(), model.comfyui_space(), model.weight_bytes(Direction::Decode));
    Ok(())
}

/// The transformer at `path`, with its family's other parts.
pub fn planner(path: &Path, lora: Option<&Path>) -> Outcome<Planner> {
    let name = path.file_name().unwrap().to_string_lossy();
    let mut model = DiffusionModel::open(&DiffusionSource {
        model: path.into(),
        text_encoder: Some(fixture("klein")),
        autoencoder: Some(fixture(if name.starts_with("klein") { "klein" } else { "z-image" })),
        is_distilled: None,
        recipe: None,
        precision: Precision::Fast,
    })?;
    lora.into_iter().try_for_each(|lora| model.transformer.add_lora(lora, 1.0))?;
    Ok(Planner::open(model, None)?)
}

fn drawing(path: &Path, lora: Option<&Path>) -> Outcome {
    let planner = planner(path, lora)?;
    let job = planner.plan(&DrawRequest { size: Some([64; 2]), ..DrawRequest::default() })?;
    let mut pipeline = Pipeline::new(planner, idle::device(0), None);
    Ok(pipeline.load(&job)?)
}
