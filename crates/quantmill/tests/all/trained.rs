//! The tiny trained models of the corpus, against transformers and cortiq.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use quantmill::{Format, Precision};
use quantmill_engine::{Adaptation, Engine, EngineConfig};
use quantmill_files::ModelFiles;
use quantmill_models::{Blueprint, Head};
use quantmill_text::Tokenizer;
use tempfile::TempDir;

use crate::{ALL_DEVICES, DEVICES, skip};

struct Corpus(TempDir);

impl Corpus {
    fn unpack() -> Option<Self> {
        let Some(corpus) = std::env::var_os("QUANTMILL_CORPUS") else {
            skip("the trained models need QUANTMILL_CORPUS");
            return None;
        };
        let (folder, mut tar) = (tempfile::tempdir().unwrap(), Command::new("tar"));
        tar.arg("-xf").arg(Path::new(&corpus).join("tiny.tar.xz")).current_dir(&folder);
        assert!(tar.status().unwrap().success());
        Some(Self(folder))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("tiny").join(name)
    }

    fn open(&self, name: &str) -> ModelFiles {
        ModelFiles::open(&self.path(name)).unwrap()
    }

    /// Asserts the perplexity on every device, to a relative error of 3e-3.
    #[track_caller]
    fn assert_perplexity(
        &self,
        model: &str,
        skill: Option<&str>,
        quant: Option<Format>,
        reference: f64,
    ) {
        let (files, text) = (self.open(model), fs::read_to_string(self.path("text.txt")).unwrap());
        let tokens = Tokenizer::of(&files).unwrap().encode_plain(&text).unwrap();
        let mut blueprint = Blueprint::read(&files, skill).unwrap();
        assert_eq!(quant.and_then(|format| blueprint.quantise(format)), None);
        let plain = model.starts_with("checkpoints/") && quant.is_none();
        for (id, device) in if plain { &*ALL_DEVICES } else { &*DEVICES } {
            let loaded = blueprint.load(device.clone(), |_| {}).unwrap();
            let mut engine =
                Engine::new(&loaded, &EngineConfig::new(Head::LogProb, Precision::Fast, 256))
                    .unwrap();
            let scores = engine.log_probs(&tokens, 0, Adaptation::BASE).unwrap();
            let value = (-scores.iter().copied().map(f64::from).sum::<f64>() / 255.0).exp();
            let what = format!("{model}, {skill:?}, {quant:?} on {id}");
            assert!(
                scores.len() == 255 && (value / reference - 1.0).abs() < 3e-3,
                "{what}: {value}"
            );
        }
    }
}

#[test]
fn checkpoints_have_the_perplexity_that_transformers_gives() {
    let Some(corpus) = Corpus::unpack() else { return };
    corpus.assert_perplexity("checkpoints/llama", None, None, 7.966);
    corpus.assert_perplexity("checkpoints/mellum", None, None, 7.210);
    corpus.assert_perplexity("checkpoints/mellum", None, Some(Format::Q8_2F), 7.210);
}

#[test]
#[cfg(feature = "cmf")]
fn cmf_files_have_the_hashes_values_and_perplexity_that_cortiq_gives() {
    let Some(corpus) = Corpus::unpack() else { return };
    corpus.assert_perplexity("cmf/llama-q8_2f-skill.cmf", Some("upper"), None, 44.533);
    let mut samples = 0;
    for (name, reference) in [
        ("llama-f16", 7.966),
        ("llama-q8", 7.968),
        ("llama-q8_2f-skill", 7.966),
        ("llama-q4", 8.008),
        ("llama-q4t", 8.008),
        ("llama-q4tp", 7.998),
        ("llama-q2tp", 8.007),
        ("llama-vbit", 8.012),
        ("llama-q1", 11.994),
        ("mellum-q8_2f", 7.207),
        ("mellum-q4tp", 7.216),
    ] {
        let model = format!("cmf/{name}.cmf");
        corpus.assert_perplexity(&model, None, None, reference);
        quantmill_files::Cmf::open(&corpus.path(&model)).unwrap().verify().unwrap();
        if let Ok(sample) = fs::read(corpus.path(&format!("cmf/{name}.gate0.f32"))) {
            let weights = Blueprint::read(&corpus.open(&model), None).unwrap().parameters;
            let found = weights.get("blk.0.ffn_gate.weight").unwrap().read().unwrap().decode();
            crate::assert_close(&found, &bytemuck::pod_collect_to_vec(&sample), 2e-7, name);
            samples += 1;
        }
    }
    assert_eq!(samples, 7);
}

#[test]
#[cfg(feature = "cmf")]
fn skills_switch_between_completions_on_one_resident_base() {
    use quantmill::{ErrorKind, GenerateOptions, Model, ModelOptions};

    let Some(corpus) = Corpus::unpack() else { return };
    let (name, mut options) = ("cmf/llama-q8_2f-skill.cmf", ModelOptions::default());
    let [base, tuned] =
        [None, Some("upper")].map(|it| Blueprint::read(&corpus.open(name), it).unwrap());
    assert_eq!(base.changes_in(tuned).unwrap().list.len(), 3);

    options.skills = vec!["upper".into()];
    let model = Model::load_with(&crate::open("cpu"), corpus.path(name), &options).unwrap();
    let completion = |skill: Option<&str>| {
        let mut options = GenerateOptions::default();
        (options.temperature, options.max_tokens, options.skill) =
            (0.0, Some(30), skill.map(String::from));
        model.complete("The ", &options)?.collect::<quantmill::Result<String>>()
    };
    let [plain, upper, again] = [None, Some("upper"), None].map(|skill| completion(skill).unwrap());
    let capitals = |text: &str| text.chars().filter(char::is_ascii_uppercase).count();
    assert!(plain == again && capitals(&upper) > capitals(&plain) + 10, "{plain:?}, {upper:?}");
    assert_eq!(completion(Some("lower")).unwrap_err().kind(), ErrorKind::Input);
}
