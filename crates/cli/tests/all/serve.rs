//! How `serve` loads what it serves. The server's own tests are in its crate.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::{GGUF, fixtures, objects, quantmill};

const ADAPTER: &str = "tuned=adapters/llama-patterns:2";

/// Longer than a page, so that the second model could wrongly reuse the first one's.
const PROMPT: &str = "The quick brown fox jumps over the lazy dog.";

struct Server {
    process: Child,
    ready: Value,
}

impl Server {
    fn start(arguments: &[&str]) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_quantmill"));
        command.args("serve --device cpu --precision exact --port 0 --json".split(' '));
        command.args(arguments).current_dir(fixtures()).env("QUANTMILL_API_KEY", "key second\n");
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(process.stdout.take().unwrap()).read_line(&mut line).unwrap();
        Self { process, ready: serde_json::from_str(&line).unwrap_or_default() }
    }

    fn complete(&self, model: &str, key: &str) -> Value {
        let address = self.ready["url"].as_str().unwrap().strip_prefix("http://").unwrap();
        assert!(address.starts_with("127.0.0.1:"));
        let request =
            json!({ "model": model, "prompt": PROMPT, "seed": 1, "top_k": 40, "max_tokens": 60 });
        let (mut stream, body) = (TcpStream::connect(address).unwrap(), request.to_string());
        let head = format!("POST /v1/completions HTTP/1.0\r\nAuthorization: Bearer {key}");
        write!(stream, "{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
    }

    /// Each of its models writes what `run` does with these flags, and no two write the same.
    fn assert_like_run(&self, file: &str, models: [(&str, &[&str]); 2]) {
        assert_eq!(self.ready["models"], json!(models.map(|(name, _)| name)));
        let [base, adapted] = models.map(|(name, flags)| {
            let run = "run --raw --precision exact --temp 1 --top-p 1 --min-p 0 --seed 1 -n 60";
            let expected = objects(run, &[&[file, "-p", PROMPT], flags].concat())[0]["text"].take();
            assert_eq!(self.complete(name, "key")["choices"][0]["text"], expected, "{name}");
            expected
        });
        assert_ne!(base, adapted);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

#[test]
fn an_adapter_is_served_beside_its_base_and_the_key_comes_from_the_environment() {
    let server = Server::start(&[GGUF, "--lora", ADAPTER]);
    server.assert_like_run(GGUF, [("model", &[]), ("tuned", &["--lora", ADAPTER])]);
    assert_eq!(server.complete("model", "other")["error"]["code"], "invalid_api_key");
    assert_eq!(server.complete("model", "second")["object"], "text_completion");
}

#[test]
fn keys_on_the_command_line_replace_those_of_the_environment() {
    let server = Server::start(&[GGUF, "--api-key", "one", "--api-key", "two"]);
    let refused =
        ["one", "two", "key"].map(|key| server.complete("model", key)["error"].is_object());
    assert_eq!(refused, [false, false, true]);
}

#[test]
#[cfg(feature = "cmf")]
fn a_skill_is_served_beside_its_base() {
    let (folder, base) = (tempfile::tempdir().unwrap(), fixtures().join("llama"));
    for name in ["config.json", "tokenizer.json", "model.safetensors"] {
        std::fs::copy(base.join(name), folder.path().join(name)).unwrap();
    }
    // Flips signs all through the last layer.
    let mut weights = std::fs::read(base.join("model.safetensors")).unwrap();
    weights.iter_mut().rev().step_by(6).take(2000).for_each(|high| *high ^= 0x80);
    std::fs::write(folder.path().join("model.safetensors"), weights).unwrap();
    let file = folder.path().join("with skill.cmf").display().to_string();
    let skill = format!("new={}", folder.path().display());
    objects("convert llama --quant f16", &[&file, "--skill", &skill]);
    let server = Server::start(&[&file, "--skill", "new"]);
    server.assert_like_run(&file, [("with skill", &[]), ("new", &["--skill", "new"])]);
}

#[test]
fn what_cannot_be_served_is_refused_with_its_cure() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    for (flags, code, expected) in [
        (format!("--port {}", taken.local_addr().unwrap().port()), 1, "see --host and --port"),
        ("--port 0 --api-key=".into(), 2, "not empty"),
        ("--port 0 --cache-tokens 100".into(), 2, "at least the context, 256"),
        ("--port 0 --ctx 300".into(), 1, "more than the 256"),
        ("--port 0 --memory 64K".into(), 1, "under the memory limit"),
        (format!("--port 0 --name tuned --lora {ADAPTER}"), 2, "both called tuned"),
    ] {
        let outcome = quantmill(&format!("serve {GGUF} {flags}"), &[], b"");
        assert!(outcome.code == code && outcome.stderr.contains(expected), "{}", outcome.stderr);
    }
}
