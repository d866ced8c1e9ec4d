//! A server on a port of its own, and a plain client for it.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use quantmill_cpu::Cpu;
use quantmill_engine::{EngineBuilder, EngineConfig, Head, Precision};
use quantmill_server::{Model, Settings};
use quantmill_text::{Template, Tokenizer};
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::puppet::{Hand, Puppet};

pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT: &str = "/v1/completions";
pub const END: u32 = 257;
pub const CONTEXT: usize = 1024;
const SEQUENCES: usize = 4;
const PATIENCE: Duration = Duration::from_secs(60);

pub fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../quantmill/tests/fixtures/llama")
}

pub fn ids(text: &str) -> Vec<u32> {
    Tokenizer::from_folder(&fixture()).unwrap().encode_plain(text).unwrap()
}

/// A chat of one message, with further fields.
pub fn chat(fields: Value) -> Value {
    with(json!({ "messages": [{ "role": "user", "content": "Hello" }] }), fields)
}

pub fn with(mut request: Value, fields: Value) -> Value {
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}

#[track_caller]
pub fn wait_until(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        thread::sleep(Duration::from_millis(2));
    }
}

pub struct Plan {
    /// The fixture whose weights are served.
    pub weights: &'static str,
    pub config: EngineConfig,
    pub settings: Settings,
    pub tokenizer: Tokenizer,
    pub template: Option<Template>,
    /// Each with its name, fixture and scale.
    pub adapters: Vec<(&'static str, &'static str, f32)>,
}

pub struct Rig {
    pub address: SocketAddr,
    pub hand: Hand,
    pub signal: UnboundedSender<()>,
    pub server: Option<JoinHandle<io::Result<()>>>,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(|_| {})
    }

    pub fn with(change: impl FnOnce(&mut Plan)) -> Self {
        let tokenizer = Tokenizer::from_folder(&fixture()).unwrap();
        let config = EngineConfig::new(Head::SampleProcessed, Precision::Exact, CONTEXT);
        let mut plan = Plan {
            weights: "llama",
            config: EngineConfig { sequences: SEQUENCES, step_tokens: Some(64), ..config },
            settings: Settings {
                api_keys: vec![],
                origins: vec![],
                queue: 16,
                drain_delay: Duration::ZERO,
                keep_alive: PATIENCE,
                note: |_| {},
            },
            template: tokenizer.template().ok(),
            tokenizer,
            adapters: vec![],
        };
        change(&mut plan);
        let Plan { weights, config, settings, tokenizer, template, adapters } = plan;

        let mut builder = EngineBuilder::open(&fixture().with_file_name(weights), None).unwrap();
        builder.blueprint.architecture.context = CONTEXT;
        for (name, folder, scale) in adapters {
            builder.add_adapter(name, &fixture().join("../adapters").join(folder), scale).unwrap();
        }
        let hand = Hand::default();
        let device = Arc::new(Puppet(Cpu::new(NonZeroUsize::new(1)).unwrap(), hand.clone()));
        let engine = builder.build(&config, device, |_| {}).unwrap().engine;
        let model = Model { engine, tokenizer, template, name: "tiny/llama".into() };

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, (signal, mut signals)) =
            (listener.local_addr().unwrap(), unbounded_channel());
        let wait = async move || signals.recv().await.ok_or(io::ErrorKind::BrokenPipe.into());
        let server = thread::spawn(|| quantmill_server::serve(listener, model, settings, wait));
        Self { address, hand, signal, server: Some(server) }
    }

    /// Makes the next answer this text, and then its end.
    pub fn script(&self, text: &str) {
        self.hand.pull(|it| it.script = ids(text).into_iter().chain([END]).collect());
    }

    /// Sends a request in HTTP/1.0, whose response is all that comes until the connection closes.
    pub fn send(&self, line: &str, headers: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let length = body.len();
        let text = format!("{line} HTTP/1.0\r\n{headers}Content-Length: {length}\r\n\r\n{body}");
        stream.write_all(text.as_bytes()).unwrap();
        stream
    }

    pub fn start(&self, path: &str, request: &Value) -> TcpStream {
        self.send(&format!("POST {path}"), "", &request.to_string())
    }

    pub fn post(&self, path: &str, request: &Value) -> Reply {
        Reply::read(self.start(path, request))
    }

    pub fn get(&self, path: &str) -> Reply {
        Reply::read(self.send(&format!("GET {path}"), "", ""))
    }

    #[track_caller]
    pub fn answer(&self, path: &str, request: &Value) -> Value {
        self.post(path, request).json(200)
    }

    /// Lets this many steps end, and waits until the next one has started.
    pub fn hold_after(&self, steps: usize) {
        self.hand.pull(|it| it.allowed = Some(steps));
        wait_until(|| self.hand.pull(|it| it.started > steps));
    }

    /// Lets steps run, one at a time, until a gauge has this value.
    pub fn step_until(&self, gauge: &str, value: f64) {
        wait_until(|| {
            self.hand.pull(|it| it.allowed = Some(it.started));
            thread::sleep(Duration::from_millis(20));
            self.metric(gauge) == value
        });
    }

    /// The answers to long completions, which are all in hand before any is over.
    pub fn answer_together(&self, requests: &[Value]) -> Vec<Value> {
        self.hand.pull(|it| it.allowed = Some(it.started));
        let connections: Vec<_> = requests.iter().map(|it| self.start(TEXT, it)).collect();
        self.step_until("num_requests_waiting", (requests.len() - SEQUENCES) as f64);
        self.hand.pull(|it| it.allowed = None);
        connections.into_iter().map(|connection| Reply::read(connection).json(200)).collect()
    }

    pub fn metric(&self, name: &str) -> f64 {
        let (page, name) = (self.get("/metrics").body, format!("vllm:{name}{{"));
        let line = page.lines().find(|line| line.starts_with(&name)).unwrap();
        line.rsplit_once(' ').unwrap().1.parse().unwrap()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.hand.pull(|it| it.allowed = None);
    }
}

pub struct Reply {
    pub status: u16,
    /// In lower case.
    pub head: String,
    pub body: String,
}

impl Reply {
    pub fn read(mut stream: TcpStream) -> Self {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), body: body.into() }
    }

    #[track_caller]
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub fn assert_error(&self, status: u16, expected: &str) {
        let error = &self.json(status)["error"];
        assert!(error["message"].as_str().unwrap().contains(expected), "{error}");
        assert!(["type", "param", "code"].iter().all(|key| error.get(key).is_some()));
    }

    #[track_caller]
    pub fn chunks(&self) -> Vec<Value> {
        assert!(self.head.contains("text/event-stream"), "{}", self.body);
        let events = self.body.strip_suffix("data: [DONE]\n\n").unwrap().split("\n\n");
        let data = events.filter_map(|event| event.strip_prefix("data: "));
        data.map(|data| serde_json::from_str(data).unwrap()).collect()
    }

    /// The choices of a stream, joined as clients join them.
    pub fn joined(&self) -> Value {
        let mut choices = vec![];
        for chunk in self.chunks() {
            for choice in chunk["choices"].as_array().unwrap() {
                let index = choice["index"].as_u64().unwrap() as usize;
                choices.resize(choices.len().max(index + 1), Value::Null);
                join(&mut choices[index], choice);
            }
        }
        choices.into()
    }
}

fn join(whole: &mut Value, more: &Value) {
    match (whole, more) {
        (Value::String(whole), Value::String(more)) => *whole += more,
        (Value::Array(whole), Value::Array(more)) => whole.extend(more.clone()),
        (whole, Value::Object(fields)) => {
            for (name, more) in fields {
                join(&mut whole[if name == "delta" { "message" } else { name }], more);
            }
        }
        (whole, more) => *whole = more.clone(),
    }
}
