//! A small hub and its storage server, which each test serves on the loopback interface.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256, digest};
use serde_json::{Value, json};

use crate::hub::id::Id;
use crate::hub::partial::hex;
use crate::hub::settings::Settings;
use crate::hub::{Need, fetch};

pub const FILES: &[&str] = &[
    "config.json",
    "tokenizer.json",
    "model-00001-of-00002.safetensors",
    "model-00002-of-00002.safetensors",
    "m-F16.gguf",
    "m-BF16.gguf",
    "big/m-Q8_0-00001-of-00002.gguf",
    "big/m-Q8_0-00002-of-00002.gguf",
    "../outside.gguf",
];

thread_local! {
    static WAITS: RefCell<Vec<u64>> = const { RefCell::new(vec![]) };
}

#[derive(Default)]
pub struct Behaviour {
    /// What `main` names, if not `c0`. Any other revision names a commit like itself.
    pub commit: Option<&'static str>,
    /// The repository's files, if not [`FILES`].
    pub files: Option<&'static [&'static str]>,
    /// The files that its shard index lists.
    pub indexed: &'static [&'static str],
    /// The model's architecture, if it is not `llama`.
    pub architecture: Option<&'static str>,
    /// The most bytes of a file that one response brings before its connection breaks.
    pub cut: Option<usize>,
    pub ignores_ranges: bool,
    /// The file of which one bit is flipped.
    pub damages: Option<&'static str>,
    /// The status for every request that has this text.
    pub refuses: Option<(u16, &'static str)>,
    /// The status and headers for each of the first requests.
    pub first_responses: VecDeque<(u16, String)>,
}

impl Behaviour {
    /// 1000 bytes, which differ between files and between commits.
    pub fn content(&self, commit: &str, file: &str) -> Vec<u8> {
        let name = self.architecture.unwrap_or("llama");
        let mut bytes = if file.ends_with(".gguf") {
            let key = b"GGUF\x03\0\0\0\0\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x14\0\0\0\0\0\0\0";
            let length = (name.len() as u64).to_le_bytes();
            let rest = format!("{name}{commit}{file}");
            [&key[..], b"general.architecture\x08\0\0\0", &length, rest.as_bytes()].concat()
        } else if file.ends_with(".index.json") {
            let shards = Value::from_iter(self.indexed.iter().map(|&shard| (shard, shard)));
            json!({ "weight_map": shards }).to_string().into_bytes()
        } else {
            json!({ "model_type": name, "from": [commit, file] }).to_string().into_bytes()
        };
        bytes.resize(1000, b' ');
        bytes
    }

    /// Like the real hub, it redirects to itself for a small file, and to storage for a large one.
    fn respond(&mut self, request: &str, storage: &str) -> (u16, String, Vec<u8>) {
        let path = request.split(' ').nth(1).unwrap();
        if let Some((status, headers)) = self.first_responses.pop_front() {
            return (status, headers, vec![]);
        }
        if let Some((status, _)) = self.refuses.filter(|(_, text)| request.contains(text)) {
            return (status, String::new(), b"<html>Log in</html>".into());
        }
        if let Some(rest) = path.strip_prefix("/api/models/old/name/") {
            return (307, format!("location: /api/models/o/n/{rest}\r\n"), vec![]);
        }
        if let Some(revision) = path.strip_prefix("/api/models/o/n/revision/") {
            let commit = match revision {
                "main" => self.commit.unwrap_or("c0").into(),
                other if other.starts_with('c') => other.into(),
                other => format!("c-{}", other.replace("%2F", "-")),
            };
            let files = Vec::from_iter(
                self.files.unwrap_or(FILES).iter().map(|file| json!({ "rfilename": file })),
            );
            let listing = json!({ "sha": commit, "siblings": files });
            return (200, String::new(), listing.to_string().into());
        }
        if let Some(rest) = path.strip_prefix("/old/name/") {
            let host = request.split("host: ").nth(1).unwrap().lines().next().unwrap();
            return (307, format!("location: http://{host}/o/n/{rest}\r\n"), vec![]);
        }
        let place = path.strip_prefix("/o/n/resolve/").or(path.strip_prefix("/bytes/")).unwrap();
        let (commit, file) = place.split_once('/').unwrap();
        let mut body = self.content(commit, file);
        if path.starts_with("/o/n") {
            let hash = hash(file, &body);
            let headers = match file.ends_with(".json") {
                true => format!("location: /bytes/{place}\r\n"),
                false => format!("location: {storage}/bytes/{place}\r\nx-linked-size: 1000\r\n"),
            };
            return (302, format!("{headers}x-linked-etag: \"{hash}\"\r\n"), b"Found".into());
        }
        body[500] ^= u8::from(self.damages == Some(file));
        let range = request.split_once("range: bytes=").filter(|_| !self.ignores_ranges);
        match range.map(|(_, rest)| rest.split_once('-').unwrap().0.parse().unwrap()) {
            Some(start) => (206, String::new(), body.split_off(start)),
            None => (200, format!("etag: \"{}\"\r\n", "0".repeat(64)), body),
        }
    }
}

pub fn hash(file: &str, content: &[u8]) -> String {
    match file.ends_with(".json") {
        true => hex(digest(&SHA1, &[b"blob 1000\0", content].concat()).as_ref()),
        false => hex(digest(&SHA256, content).as_ref()),
    }
}

#[derive(Default)]
struct Shared {
    behaviour: Behaviour,
    requests: Vec<String>,
}

fn serve(mut stream: TcpStream, shared: &Mutex<Shared>, storage: &str) {
    let read = |stream: &TcpStream| {
        let lines = BufReader::new(stream).lines().map_while(Result::ok);
        lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n")
    };
    let mut request = read(&stream);
    // As a proxy, it tunnels to itself.
    if request.starts_with("CONNECT") {
        shared.lock().unwrap().requests.push(request);
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
        request = read(&stream);
    }
    let Shared { behaviour, requests } = &mut *shared.lock().unwrap();
    let (status, headers, mut body) = behaviour.respond(&request, storage);
    let length = body.len();
    let head =
        format!("HTTP/1.1 {status} X\r\n{headers}connection: close\r\ncontent-length: {length}");
    let cut = behaviour.cut.filter(|_| request.contains(" /bytes/")).unwrap_or(usize::MAX);
    body.truncate(if request.starts_with("HEAD") { 0 } else { cut });
    requests.push(request);
    _ = stream.write_all(&[head.as_bytes(), b"\r\n\r\n", &body].concat());
}

pub struct Mock {
    pub settings: Settings,
    pub storage: String,
    shared: Arc<Mutex<Shared>>,
    _home: tempfile::TempDir,
}

/// How one fetch went.
pub struct Fetched {
    pub path: Result<PathBuf, String>,
    pub requests: Vec<String>,
    /// The waits between tries, in seconds.
    pub waits: Vec<u64>,
}

impl Mock {
    pub fn start() -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [hub, storage] =
            listeners.each_ref().map(|it| format!("http://{}", it.local_addr().unwrap()));
        let (shared, home) = (Arc::new(Mutex::default()), tempfile::tempdir().unwrap());
        for listener in listeners {
            let (shared, storage) = (Arc::clone(&shared), storage.clone());
            std::thread::spawn(move || {
                listener.incoming().for_each(|stream| serve(stream.unwrap(), &shared, &storage));
            });
        }
        let settings = Settings::from_variables(|name| match name {
            "HF_ENDPOINT" => Some(format!("{hub}/")),
            "HF_HOME" => Some(home.path().display().to_string()),
            "HF_TOKEN" => Some("made-up".into()),
            _ => None,
        });
        let sleep = |time: std::time::Duration| WAITS.with_borrow_mut(|it| it.push(time.as_secs()));
        Self { settings: Settings { sleep, ..settings.unwrap() }, storage, shared, _home: home }
    }

    pub fn fetch(&self, id: &str, behaviour: Behaviour) -> Fetched {
        self.fetch_for(Need::Model, id, behaviour)
    }

    pub fn fetch_for(&self, need: Need, id: &str, behaviour: Behaviour) -> Fetched {
        *self.shared.lock().unwrap() = Shared { behaviour, requests: vec![] };
        let path = fetch(&self.settings, &Id::parse(id, &self.settings.endpoint).unwrap(), need);
        Fetched {
            path: path.map_err(|error| format!("{error:#}")),
            requests: self.shared.lock().unwrap().requests.clone(),
            waits: WAITS.take(),
        }
    }

    /// A path within the repository's folder of the cache.
    pub fn cached(&self, path: &str) -> PathBuf {
        self.settings.cache.join("models--o--n").join(path)
    }

    pub fn blobs(&self) -> Vec<PathBuf> {
        self.cached("blobs").read_dir().into_iter().flatten().map(|it| it.unwrap().path()).collect()
    }
}
