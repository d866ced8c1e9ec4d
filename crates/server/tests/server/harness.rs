//! A server on a port of its own, and a plain client for it.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use quantmill_cpu::Cpu;
use quantmill_engine::{EngineBuilder, EngineConfig, Head, Precision, SamplingOptions};
use quantmill_graph::Device;
use quantmill_server::{Model, Offer, Settings};
use quantmill_text::{Template, Tokenizer};
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::mock_device::{MockControl, MockDevice};

pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT: &str = "/v1/completions";
pub const MESSAGES: &str = "/v1/messages";
pub const RESPONSES: &str = "/v1/responses";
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

/// A call as the model of [`TestServer::agentic`] writes it.
pub fn call(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}

/// The `type` of each event, without repeats.
pub fn types(events: &[Value]) -> Vec<&str> {
    let mut types = Vec::from_iter(events.iter().map(|event| event["type"].as_str().unwrap()));
    types.dedup();
    types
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
    pub sampling: SamplingOptions,
    /// The name, fixture and scale of each adapter.
    pub adapters: Vec<(&'static str, &'static str, f32)>,
    /// Makes a second model on the same device.
    pub other: Option<fn(Arc<dyn Device>) -> Offer>,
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

    /// A server whose model reasons and calls as Qwen3 does, and whose prompts show all of a chat.
    pub fn agentic() -> Self {
        let source = "{# <think> </tool_call> #}{{ enable_thinking }} {{ reasoning_effort }}\
            {% for tool in tools or [] %}{{ tool.function.name }} {{ tool.function.description }} \
            {{ tool.function.parameters | tojson }}{% endfor %}\
            {% for m in messages %}|{{ m.role }} {{ m.tool_call_id }} {{ m.reasoning_content }}\
            {% for call in m.tool_calls %}{{ call.id }}{{ call.function | tojson }}{% endfor %}\
            :{{ m.content }};{% endfor %}{% if add_generation_prompt %}|assistant:{% endif %}";
        Self::with(|setup| setup.template = Some(Template::new(source).unwrap()))
    }

    /// A server whose steps wait for the test.
    pub fn paused(change: impl FnOnce(&mut Setup)) -> Self {
        let server = Self::with(change);
        server.control.with_state(|it| it.allowed = Some(0));
        server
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
                connections: 64,
                client_timeout: TIMEOUT,
                drain_delay: Duration::ZERO,
                drain_timeout: 10 * TIMEOUT,
                keep_alive: TIMEOUT,
                store_bytes: 1 << 20,
            },
            template: tokenizer.template().ok(),
            tokenizer,
            sampling: SamplingOptions::default(),
            adapters: vec![],
            other: None,
        };
        change(&mut setup);
        let Setup { weights, config, settings, tokenizer, template, sampling, adapters, other } =
            setup;

        let mut builder = EngineBuilder::open(&fixture().with_file_name(weights), None).unwrap();
        builder.find_tower(None, Vec::new).unwrap();
        builder.blueprint.architecture.context = CONTEXT;
        for (name, folder, scale) in adapters {
            builder.add_adapter(name, &fixture().join("../adapters").join(folder), scale).unwrap();
        }
        let control = MockControl::default();
        let device = Arc::new(MockDevice(Cpu::new(NonZeroUsize::new(1)).unwrap(), control.clone()));
        let engine = builder.build(&config, device.clone(), |_| {}).unwrap().engine;
        let (tokenizer, name) = (Arc::new(tokenizer), "tiny/llama".into());
        let model = Model { engine, tokenizer, template, name, sampling };

        let offers = [model.into()].into_iter().chain(other.map(|make| make(device))).collect();

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, (signal, mut signals)) =
            (listener.local_addr().unwrap(), unbounded_channel());
        let wait = async move || signals.recv().await.ok_or(io::ErrorKind::BrokenPipe.into());
        let thread = thread::spawn(|| quantmill_server::serve(listener, offers, settings, wait));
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

    /// Lets steps run, one at a time, until this many completions are running and waiting.
    pub fn step_until(&self, running: usize, waiting: usize) {
        wait_until(|| {
            self.control.with_state(|it| it.allowed = Some(it.started));
            thread::sleep(Duration::from_millis(20));
            self.load() == [running, waiting]
        });
    }

    /// The responses to long completions, all of which are submitted before any has ended.
    pub fn post_together(&self, requests: &[Value]) -> Vec<Value> {
        self.control.with_state(|it| it.allowed = Some(it.started));
        let connections: Vec<_> = requests.iter().map(|it| self.start(TEXT, it)).collect();
        self.step_until(SEQUENCES, requests.len() - SEQUENCES);
        self.control.with_state(|it| it.allowed = None);
        connections.into_iter().map(|connection| Response::read(connection).json(200)).collect()
    }

    pub fn metric(&self, name: &str) -> f64 {
        metric_in(&self.get("/metrics").body, name)
    }

    /// How many completions are running, and how many are waiting.
    pub fn load(&self) -> [usize; 2] {
        let page = self.get("/metrics").body;
        ["num_requests_running", "num_requests_waiting"].map(|name| metric_in(&page, name) as usize)
    }

    /// The tokens that the model reads for a request, which it answers with an end token.
    #[track_caller]
    pub fn prompt_of(&self, path: &str, request: &Value) -> Vec<u32> {
        wait_until(|| self.load() == [0, 0]);
        self.script("");
        self.control.with_state(|it| it.input.clear());
        self.post_ok(path, &with(request.clone(), json!({ "cache_salt": fastrand::u64(..) })));
        self.control.with_state(|it| std::mem::take(&mut it.input))
    }

    /// The same as text, for a request whose prompt should be that of this chat.
    #[track_caller]
    pub fn assert_prompt(&self, path: &str, request: &Value, chat: &Value) {
        let text = |tokens: Value| self.post_ok("/detokenize", &json!({ "tokens": tokens }));
        let expected = text(self.post_ok("/tokenize", chat)["tokens"].take());
        assert_eq!(text(self.prompt_of(path, request).into()), expected);
    }
}

fn metric_in(page: &str, name: &str) -> f64 {
    let line = page.lines().find(|line| line.starts_with(&format!("vllm:{name}{{"))).unwrap();
    line.rsplit_once(' ').unwrap().1.parse().unwrap()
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

    /// The events of a stream in which each is named after its `type`.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        assert!(self.head.contains("text/event-stream"), "{}", self.body);
        let event = |text: &str| {
            let (name, data) =
                text.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
            let data: Value = serde_json::from_str(data).unwrap();
            assert_eq!(data["type"], name);
            data
        };
        self.body.split_terminator("\n\n").map(event).collect()
    }

    pub fn header(&self, name: &str) -> &str {
        let value = self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        value.unwrap_or("")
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
        (Value::Array(whole), Value::Array(more)) => {
            for item in more {
                match item["index"].as_u64().and_then(|index| whole.get_mut(index as usize)) {
                    Some(call) => join(call, item),
                    None => whole.push(item.clone()),
                }
            }
        }
        (whole, Value::Object(fields)) => {
            for (name, more) in fields {
                join(&mut whole[if name == "delta" { "message" } else { name }], more);
            }
        }
        (whole, more) => *whole = more.clone(),
    }
}
