//! Naming a model: stores, folders, `list`, `pull`, and models of the wrong kind.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::serve::Server;
use crate::vae::TestDir;
use crate::{GGUF, Outcome, command, finish, fixtures, objects};

/// It is converted from a checkpoint, since the fixture's own GGUF file has no tokenizer.
const SEEING: &str = "~seeing.gguf";
const TOWER: &str = "vision/smolvlm/mmproj.gguf";

/// A home folder that has models in all three stores.
struct Home(TestDir);

impl Home {
    fn new() -> Self {
        let home = Self(TestDir::new());
        home.run(&format!("convert vision/smolvlm {SEEING} --quant F16 --decoder-only")).objects();
        let (hub, ollama) = ("hub/models--o--n", ".ollama/models");
        home.write(&format!("{hub}/refs/main"), b"c0");
        for (fixture, path) in [
            (GGUF, format!("{hub}/snapshots/c0/m-Q8_0.gguf")),
            // The other shard is missing.
            (GGUF, format!("{hub}/snapshots/c0/m-F16-00001-of-00002.gguf")),
            (GGUF, format!("{ollama}/blobs/sha256-0a")),
            (SEEING, format!("{ollama}/blobs/sha256-0b")),
            (TOWER, format!("{ollama}/blobs/sha256-0c")),
            (SEEING, ".lmstudio/models/a/b/m-F16.gguf".into()),
            (TOWER, ".lmstudio/models/a/b/mmproj-F16.gguf".into()),
            (GGUF, "two/a.gguf".into()),
            (GGUF, "two/b.gguf".into()),
        ] {
            home.write(&path, &fs::read(fixtures().join(home.0.path(fixture))).unwrap());
        }
        for (name, layers) in [
            ("library/tiny/latest", &[("model", "0a")][..]),
            ("me/eyes/1b", &[("projector", "0c"), ("model", "0b")]),
            ("library/tiny/tuned", &[("model", "0a"), ("adapter", "0c")]),
            ("library/tiny/cloud", &[]),
            ("library/tiny/deleted", &[("model", "0d")]),
        ] {
            home.write_manifest(name, layers);
        }
        home
    }

    /// Each layer is a kind and a digest.
    fn write_manifest(&self, name: &str, layers: &[(&str, &str)]) {
        let layers = Value::from_iter(layers.iter().map(|(kind, hash)| {
            let media_type = format!("application/vnd.ollama.image.{kind}");
            json!({ "mediaType": media_type, "digest": format!("sha256:{hash}") })
        }));
        let path = format!(".ollama/models/manifests/registry.ollama.ai/{name}");
        self.write(&path, json!({ "layers": layers }).to_string().as_bytes());
    }

    fn write(&self, path: &str, content: &[u8]) {
        let path = self.0.path(&format!("~{path}"));
        fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    fn run(&self, line: &str) -> Outcome {
        let mut command = command("--json", &[]);
        command.args(line.split(' ').map(|word| self.0.path(word)));
        let places = [("HOME", "~"), ("USERPROFILE", "~"), ("HF_HUB_CACHE", "~hub")];
        for (variable, path) in places.into_iter().chain([("OLLAMA_MODELS", "~.ollama/models")]) {
            command.env(variable, self.0.path(path));
        }
        finish(command, b"")
    }
}

#[test]
fn whole_models_in_each_store_are_listed_and_run_by_name() {
    let home = Home::new();
    let listed = home.run("list").objects();
    assert_eq!(
        Value::from_iter(listed.iter().map(|it| json!([it["store"], it["name"]]))),
        json!([
            ["huggingface", "o/n/m-Q8_0.gguf"],
            ["lmstudio", "a/b/m-F16.gguf"],
            ["ollama", "me/eyes:1b"],
            ["ollama", "tiny:latest"],
            ["ollama", "tiny:tuned"],
        ])
    );
    assert_eq!(listed[0]["bytes"], fixtures().join(GGUF).metadata().unwrap().len());
    assert_eq!(home.run("pull o/n:Q8_0").objects()[0]["path"], listed[0]["path"]);

    let seeing = ["me/eyes:1b", "a/b/m-F16.gguf", "a/b:F16", "a/b", "~.lmstudio/models/a/b"];
    for (file, flags, names) in [
        (GGUF, "-n 4", &["o/n/m-Q8_0.gguf", "tiny", "Tiny:latest"][..]),
        ("~.lmstudio/models/a/b/m-F16.gguf", "-n 4 --image vision/wide.png", &seeing),
    ] {
        let ids = |name| home.run(&format!("run {name} Why --temp 0 {flags}")).objects().remove(0);
        let expected = ids(file)["ids"].take();
        for &name in names {
            assert_eq!(ids(name)["ids"], expected, "{name}");
        }
    }
    for (name, problem) in [
        ("tiny:tuned", "sha256-0a --lora"),
        ("tiny:cloud", "`quantmill list`"),
        ("a/b:Q2_K", "HF_HUB_OFFLINE"),
        ("a/b@main", "HF_HUB_OFFLINE"),
        ("~two", "name one of a.gguf, b.gguf"),
    ] {
        let stderr = home.run(&format!("run {name} Why")).stderr;
        assert!(stderr.contains(problem), "{name}: {stderr}");
    }
}

#[test]
fn an_ollama_model_has_its_modelfiles_settings_unless_a_flag_or_a_request_sets_them() {
    let (home, blobs) = (Home(TestDir::new()), ".ollama/models/blobs/sha256");
    let run = |line: &str| home.run(&format!("run {line} -p Why -n 24 --precision exact"));
    let text = |line: &str| run(line).objects()[0]["text"].as_str().unwrap().to_owned();
    let plain =
        |system: &str| text(&format!("{GGUF} --temp 0 --repeat-penalty 3 --system {system}"));
    let (own, other) = (plain("Pirate"), plain("Poet"));
    let stop =
        own.chars().skip(4).find(|&it| it.is_ascii_graphic() && !own.starts_with(it)).unwrap();
    let until_stop = |text: &str| text.split(stop).next().unwrap().to_owned();
    assert_ne!(until_stop(&own), until_stop(&other));

    let parameters =
        json!({ "temperature": 0, "repeat_penalty": 3, "stop": [stop], "mirostat": 1 });
    home.write(&format!("{blobs}-0a"), &fs::read(fixtures().join(GGUF)).unwrap());
    home.write(&format!("{blobs}-0b"), b"Pirate");
    home.write(&format!("{blobs}-0c"), parameters.to_string().as_bytes());
    home.write_manifest(
        "library/set/latest",
        &[("model", "0a"), ("system", "0b"), ("params", "0c")],
    );
    assert_eq!([text("set"), text("set --system Poet")], [until_stop(&own), until_stop(&other)]);
    assert!(run("set").stderr.contains("the Modelfile's `mirostat`, 1, is not used"));

    let server =
        Server::start_with(&["set"], &[("OLLAMA_MODELS", &home.0.path("~.ollama/models"))]);
    let [user, poet] =
        [("user", "Why"), ("system", "Poet")].map(|it| json!({ "role": it.0, "content": it.1 }));
    for (messages, stop, expected) in [
        (json!([user]), json!(null), until_stop(&own)),
        (json!([user]), json!("never"), own.clone()),
        (json!([poet, user]), json!("never"), other.clone()),
    ] {
        let request = json!({ "messages": messages, "stop": stop, "max_tokens": 24 });
        let response = server.post("/v1/chat/completions", "key", &request);
        assert_eq!(response["choices"][0]["message"]["content"], expected, "{request}");
    }
}

#[test]
fn each_kind_of_model_is_inspected_and_the_wrong_command_names_the_right_one() {
    let dir = TestDir::new();
    for (model, wrong, right) in [
        ("llama", "embed {}", "quantmill run llama"),
        (GGUF, "draw {} -p Hi -o ~a.png", "quantmill run"),
        ("llama", "vae encode {} @small.png -o ~a.npy", "quantmill run"),
        ("encoders/bert", "run {} Hi", "quantmill embed encoders/bert"),
        ("@klein", "run {} Hi", "quantmill draw"),
        ("@single-files/z-image-turbo.gguf", "embed {}", "quantmill draw"),
        ("@single-files/klein-fp8.safetensors", "run {} Hi", "quantmill draw"),
        ("@single-files/lora-kohya.safetensors", "draw {} -p Hi -o ~a.png", "draw MODEL --lora"),
        ("@sd", "serve llama {}", "quantmill vae"),
        ("adapters/llama-patterns", "bench {}", "run MODEL --lora"),
        ("adapters/llama-patterns/adapter.gguf", "run llama Hi --draft {}", "run MODEL --lora"),
        (TOWER, "run {} Hi", "--mmproj"),
        ("drafters/gemma4-small", "run {} Hi", "--draft"),
    ] {
        let Outcome { code, stderr, .. } = dir.run(&wrong.replace("{}", model));
        assert!(code != 0 && stderr.contains(right), "{wrong} {model}: {stderr}");
        let facts = &objects("inspect --verify", &[&dir.path(model)])[0];
        assert!(facts["tensors"].as_u64() > Some(0) && facts["verified"] == true, "{model}");
    }
}

#[test]
fn a_pipeline_that_is_not_supported_is_not_called_an_autoencoder() {
    let (home, weights) = (Home(TestDir::new()), "diffusion_pytorch_model.safetensors");
    let file = fs::read(home.0.path(&format!("@sd/{weights}"))).unwrap();
    home.write(&format!("sdxl/vae/{weights}"), &file);
    let Outcome { code, stderr, .. } = home.run("draw ~sdxl -p Hi -o ~a.png");
    assert!(code == 1 && !stderr.contains("is an autoencoder"), "{stderr}");
}
