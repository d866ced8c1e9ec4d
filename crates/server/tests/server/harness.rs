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

use crate::mock_device::{MockControl, MockDevice};

pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT: &str = "/v1/completions";
pub const END: u32 = 257;
pub const CONTEXT: usize = 1024;
const SEQUENCES: usize = 4;
const TIMEOUT: Duration = Duration::from_secs(60);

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
        assert!(start.elapsed() < TIMEOUT, "it never happened");
        thread::sleep(Duration::from_millis(2));
    }
}

pub struct Setup {
    /// The fixture whose weights are served.
    pub weights: &'static str,
    pub config: EngineConfig,
    pub settings: Settings,
    pub tokenizer: Tokenizer,
    pub template: Option<Template>,
    /// The name, fixture and scale of each adapter.
    pub adapters: Vec<(&'static str, &'static str, f32)>,
}

pub struct TestServer {
    pub address: SocketAddr,
    pub control: MockControl,
    pub signal: UnboundedSender<()>,
    pub thread: Option<JoinHandle<io::Result<()>>>,
}

impl TestServer {
    pub fn new() -> Self {
        Self::with(|_| {})
    }

    pub fn with(change: impl FnOnce(&mut Setup)) -> Self {
        let tokenizer = Tokenizer::from_folder(&fixture()).unwrap();
        let config = EngineConfig::new(Head::SampleProcessed, Precision::Exact, CONTEXT);
        let mut setup = Setup {
            weights: "llama",
            config: EngineConfig { sequences: SEQUENCES, step_tokens: Some(64), ..config },
            settings: Settings {
                api_keys: vec![],
                origins: vec![],
                queue: 16,
                drain_delay: Duration::ZERO,
                keep_alive: TIMEOUT,
                note: |_| {},
            },
            template: tokenizer.template().ok(),
            tokenizer,
            adapters: vec![],
        };
        change(&mut setup);
        let Setup { weights, config, settings, tokenizer, template, adapters } = setup;

        let mut builder = EngineBuilder::open(&fixture().with_file_name(weights), None).unwrap();
        builder.blueprint.architecture.context = CONTEXT;
        for (name, folder, scale) in adapters {
            builder.add_adapter(name, &fixture().join("../adapters").join(folder), scale).unwrap();
        }
        let control = MockControl::default();
        let device = Arc::new(MockDevice(Cpu::new(NonZeroUsize::new(1)).unwrap(), control.clone()));
        let engine = builder.build(&config, device, |_| {}).unwrap().engine;
        let model = Model { engine, tokenizer, template, name: "tiny/llama".into() };

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, (signal, mut signals)) =
            (listener.local_addr().unwrap(), unbounded_channel());
        let wait = async move || signals.recv().await.ok_or(io::ErrorKind::BrokenPipe.into());
        let thread = thread::spawn(|| quantmill_server::serve(listener, model, settings, wait));
        Self { address, control, signal, thread: Some(thread) }
    }

    /// Makes the model generate this text next, and then an end token.
    pub fn script(&self, text: &str) {
        self.control.with_state(|it| it.script = ids(text).into_iter().chain([END]).collect());
    }

    /// Sends a request in HTTP/1.0, whose response is all that comes until the connection closes.
    pub fn send(&self, line: &str, headers: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        let length = body.len();
        let text = format!("{line} HTTP/1.0\r\n{headers}Content-Length: {length}\r\n\r\n{body}");
        stream.write_all(text.as_bytes()).unwrap();
        stream
    }

    pub fn start(&self, path: &str, request: &Value) -> TcpStream {
        self.send(&format!("POST {path}"), "", &request.to_string())
    }

    pub fn post(&self, path: &str, request: &Value) -> Response {
        Response::read(self.start(path, request))
    }

    pub fn get(&self, path: &str) -> Response {
        Response::read(self.send(&format!("GET {path}"), "", ""))
    }

    #[track_caller]
    pub fn post_ok(&self, path: &str, request: &Value) -> Value {
        self.post(path, request).json(200)
    }

    /// Lets this many steps end, and waits until the next one has started.
    pub fn hold_after(&self, steps: usize) {
        self.control.with_state(|it| it.allowed = Some(steps));
        wait_until(|| self.control.with_state(|it| it.started > steps));
    }

    /// Lets steps run, one at a time, until a gauge has this value.
    pub fn step_until(&self, gauge: &str, value: f64) {
        wait_until(|| {
            self.control.with_state(|it| it.allowed = Some(it.started));
            thread::sleep(Duration::from_millis(20));
            self.metric(gauge) == value
        });
    }

    /// The responses to long completions, all of which are submitted before any has ended.
    pub fn post_together(&self, requests: &[Value]) -> Vec<Value> {
        self.control.with_state(|it| it.allowed = Some(it.started));
        let connections: Vec<_> = requests.iter().map(|it| self.start(TEXT, it)).collect();
        self.step_until("num_requests_waiting", (requests.len() - SEQUENCES) as f64);
        self.control.with_state(|it| it.allowed = None);
        connections.into_iter().map(|connection| Response::read(connection).json(200)).collect()
    }

    pub fn metric(&self, name: &str) -> f64 {
        let (page, name) = (self.get("/metrics").body, format!("vllm:{name}{{"));
        let line = page.lines().find(|line| line.starts_with(&name)).unwrap();
        line.rsplit_once(' ').unwrap().1.parse().unwrap()
    }
}

impl Drop for TestServer {
    fn drop(&mut self) {
        self.control.with_state(|it| it.allowed = None);
    }
}

pub struct Response {
    pub status: u16,
    /// In lower case.
    pub head: String,
    pub body: String,
}

impl Response {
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
