//! A route and its body, sent to a server in this process that has a model of each kind.

#![no_main]

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::LazyLock;
use std::time::Duration;

use quantmill_engine::drawing::Pipeline;
use quantmill_engine::encoder::EncoderBuilder;
use quantmill_engine::{EngineBuilder, EngineConfig, Head, Precision};
use quantmill_files::ModelFiles;
use quantmill_fuzz::fixtures::{Outcome, fixture, planner};
use quantmill_fuzz::idle;
use quantmill_server::{Kind, Loaded, Model, Offer, Resident, Settings};
use quantmill_text::Template;

/// It reasons, calls tools and takes pictures.
const TEMPLATE: &str = "{# <think> </tool_call> #}{{ enable_thinking }}{{ tools | tojson }}\
    {% for m in messages %}{{ m.role }}{{ m.reasoning_content }}{{ m.tool_call_id }}\
    {% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}\
    {% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}\
    {% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>\
    {% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>{% endfor %}";

static SERVER: LazyLock<SocketAddr> = LazyLock::new(|| start().unwrap());

fn start() -> Outcome<SocketAddr> {
    let mut builder = EngineBuilder::open(&fixture("vision/qwen3-vl"), None)?;
    builder.find_tower(None, Vec::new)?;
    builder.blueprint.architecture.context = 1024;
    let tokenizer = builder.tokenizer()?;
    let (device, template) =
        (idle::device(tokenizer.end_tokens()[0]), Template::new(TEMPLATE).ok());
    let config = EngineConfig::new(Head::SampleProcessed, Precision::Fast, 1024);
    let engine = builder.build(&EngineConfig { sequences: 8, ..config }, device.clone(), |_| {})?;
    let (engine, tokenizer, name) = (engine.engine, tokenizer.into(), "m".into());
    let model = Model { engine, tokenizer, template, name, sampling: Default::default() };

    let encoder = |name: &str| -> Outcome<_> {
        let files = ModelFiles::open(&fixture(name))?;
        Ok(Loaded::Encoder(
            EncoderBuilder::new(&files, None, Precision::Fast, None)?.build(&device)?,
        ))
    };
    // With no memory, it refuses each drawing once that has been parsed and planned.
    let pipeline = Pipeline::new(planner(&fixture("klein"), None)?, device.clone(), Some(0));
    let mut offers = vec![model.into()];
    for (kind, model) in [
        (Kind::Embedder, encoder("encoders/bert")?),
        (Kind::Reranker, encoder("encoders/bert-reranker")?),
        (Kind::Diffusion, Loaded::Diffusion(pipeline.into())),
    ] {
        let (names, context) = (vec![format!("{kind:?}")], model.context());
        let resident = Some(Resident { model, bytes: 0 });
        offers.push(Offer { names, kind, context, resident, loader: Box::new(|_| Ok(None)) });
    }
    let minute = Duration::from_secs(60);
    let settings = Settings {
        api_keys: vec![],
        origins: vec![],
        queue: 8,
        connections: 64,
        client_timeout: minute,
        drain_delay: minute,
        drain_timeout: minute,
        keep_alive: minute,
        store_bytes: 1 << 16,
    };
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    let signal = async || std::future::pending().await;
    std::thread::spawn(move || quantmill_server::serve(listener, offers, settings, signal));
    Ok(address)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let is_path = |route: &str| route.bytes().all(|byte| byte.is_ascii_graphic());
    let Some((route, body)) = quantmill_fuzz::split(input).filter(|it| is_path(it.0)) else {
        return;
    };
    let is_form = route.ends_with("edits");
    let kind = if is_form { "multipart/form-data; boundary=B" } else { "application/json" };
    let length = body.len();
    let head = format!(
        "POST {route} HTTP/1.0\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\n\r\n"
    );
    let (mut stream, mut response) = (TcpStream::connect(*SERVER).unwrap(), vec![]);
    let _ = stream.write_all(&[head.as_bytes(), body].concat());
    let _ = stream.read_to_end(&mut response);
    assert!(response.get(9) != Some(&b'5'), "{}", String::from_utf8_lossy(&response));
});
libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    quantmill_fuzz::json::mutate(data, size, max_size, seed)
});
