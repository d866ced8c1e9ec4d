//! How `serve` loads what it serves. The server's own tests are in its crate.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::{GGUF, fixtures, objects, quantmill};

const ADAPTER: &str = "tuned=adapters/llama-patterns:2";

/// Longer than a page, so that the second model could wrongly reuse the first one's.
const PROMPT: &str = "The quick brown fox jumps over the lazy dog.";

pub struct Server {
    process: Child,
    pub ready: Value,
}

impl Server {
    pub fn start(arguments: &[&str]) -> Self {
        Self::start_with(arguments, &[])
    }

    pub fn start_with(arguments: &[&str], variables: &[(&str, &str)]) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_quantmill"));
        command.envs(variables.iter().copied());
        command.args("serve --device cpu --precision exact --port 0 --json".split(' '));
        command.args(arguments).current_dir(fixtures()).env("QUANTMILL_API_KEY", "key second\n");
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(process.stdout.take().unwrap()).read_line(&mut line).unwrap();
        Self { process, ready: serde_json::from_str(&line).unwrap_or_default() }
    }

    pub fn post(&self, path: &str, key: &str, request: &Value) -> Value {
        let address = self.ready["url"].as_str().unwrap().strip_prefix("http://").unwrap();
        assert!(address.starts_with("127.0.0.1:"));
        let (mut stream, body) = (TcpStream::connect(address).unwrap(), request.to_string());
        let head = format!("POST {path} HTTP/1.0\r\nAuthorization: Bearer {key}");
        write!(stream, "{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
    }

    pub fn complete(&self, model: &str, key: &str) -> Value {
        let request =
            json!({ "model": model, "prompt": PROMPT, "seed": 1, "top_k": 40, "max_tokens": 60 });
        self.post("/v1/completions", key, &request)
    }

    /// The lines of stderr, as they come.
    pub fn log(&mut self) -> impl Iterator<Item = String> + use<> {
        BufReader::new(self.process.stderr.take().unwrap()).lines().map(Result::unwrap)
    }

    /// Ends it, and returns all of stderr.
    pub fn stop(&mut self) -> String {
        self.process.kill().unwrap();
        self.log().collect()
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
        ("--port 0 --max-connections 288".into(), 2, "above --parallel and --queue"),
        ("--port 0 --top-p 2".into(), 2, "top-p must be"),
        ("--port 0 --ctx 1k".into(), 1, "1024 tokens is more than the 256"),
        ("--port 0 --ctx 300".into(), 1, "more than the 256"),
        ("--port 0 --memory 64K".into(), 1, "under the memory limit"),
        (format!("--port 0 --name tuned --lora {ADAPTER}"), 2, "both called tuned"),
    ] {
        let outcome = quantmill(&format!("serve {GGUF} {flags}"), &[], b"");
        assert!(outcome.code == code && outcome.stderr.contains(expected), "{}", outcome.stderr);
    }
}

#[test]
fn start_up_says_where_the_context_comes_from() {
    for (flags, expected) in [
        (&[][..], "256 tokens (the model's own)"),
        (&["--ctx", "0"], "256 tokens (the model's own)"),
        (&["--ctx", "64"], "64 tokens (from --ctx; the model's own is 256)"),
    ] {
        let mut log = Server::start(&[&[GGUF], flags].concat()).log();
        assert!(log.any(|line| line == format!("the context is {expected}")));
    }
}

#[test]
fn defaults_come_from_the_request_then_the_flags_then_the_model() {
    let (folder, base) = (tempfile::tempdir().unwrap(), fixtures().join("llama"));
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"] {
        std::fs::copy(base.join(name), folder.path().join(name)).unwrap();
    }
    let own = json!({ "temperature": 0.25, "top_p": 0.5 }).to_string();
    std::fs::write(folder.path().join("generation_config.json"), own).unwrap();
    let server = Server::start(&[folder.path().to_str().unwrap(), "--top-p", "0.75"]);
    for (top_p, expected) in [(None, [0.25, 0.75]), (Some(0.125), [0.25, 0.125])] {
        let request = json!({ "input": "a", "max_output_tokens": 1, "top_p": top_p });
        let response = server.post("/v1/responses", "key", &request);
        assert_eq!([&response["temperature"], &response["top_p"]], expected);
    }
}

#[test]
fn each_request_gets_a_line_of_log_without_its_prompt() {
    let template = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&template, "{{ raise_exception(messages[0].content) }}").unwrap();
    let mut server = Server::start(&[GGUF, "--template", template.path().to_str().unwrap()]);
    let mut log = server.log().filter(|line| line.contains(" id="));
    let said = json!([{ "role": "user", "content": PROMPT }]);
    let plain = json!({ "prompt": PROMPT, "max_tokens": 3, "ignore_eos": true, "a\nb": PROMPT });
    let text = "/v1/completions";
    for (path, key, request, expected) in [
        (
            text,
            "key",
            &plain,
            "prompt_tokens=44 cached_tokens=0 completion_tokens=3 first_token_ms=",
        ),
        (text, "key", &plain, "cached_tokens=32"),
        (text, "key", &plain, r#"finish=MaxTokens ignored="a\nb""#),
        (text, "wrong", &plain, "status=401"),
        (text, "key", &json!({ "prompt": "a", "top_p": PROMPT }), "`top_p`: it cannot be read"),
        (text, "key", &json!(PROMPT), "not a JSON object"),
        ("/v1/chat/completions", "key", &json!({ "messages": said }), "the chat template refuses"),
    ] {
        let (response, line) = (server.post(path, key, request), log.next().unwrap());
        assert!(
            line.contains(&format!(r#"route="POST {path}""#)) && line.contains(expected),
            "{line}"
        );
        assert!(!line.contains("quick brown"), "{line}");
        if let Some(id) = response["id"].as_str() {
            assert!(line.contains(&id.replace("cmpl-", "id=")), "{line}");
        }
    }
}
