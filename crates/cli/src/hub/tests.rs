//! Downloads from a small hub that each test serves on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use ring::digest::{SHA256, digest};
use serde_json::json;

use super::cache::hex;
use super::*;

const FILES: &[&str] = &[
    "config.json",
    "tokenizer.json",
    "model.safetensors",
    "consolidated.safetensors",
    "m-F16.gguf",
    "m-BF16.gguf",
    "mmproj-F16.gguf",
    "big/m-Q8_0-00001-of-00002.gguf",
    "big/m-Q8_0-00002-of-00002.gguf",
    "../outside.gguf",
];

fn content(file: &str) -> Vec<u8> {
    file.bytes().cycle().take(1000).collect()
}

#[derive(Default)]
struct Behaviour {
    /// The most bytes that one answer brings before its connection breaks.
    cut: Option<usize>,
    ignores_ranges: bool,
    damages: bool,
    status: Option<u16>,
    requests: Vec<String>,
}

impl Behaviour {
    fn answer(&mut self, stream: &mut TcpStream) {
        let lines = BufReader::new(&*stream).lines().map_while(Result::ok);
        let request = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
        let path = request.split(' ').nth(1).unwrap();
        let (status, headers, mut body) = if let Some(status) = self.status {
            (status, String::new(), b"<html>Log in</html>".into())
        } else if path == "/api/models/o/n/revision/main" {
            let files = FILES.iter().map(|file| json!({ "rfilename": file })).collect::<Vec<_>>();
            (200, String::new(), json!({ "sha": "c0", "siblings": files }).to_string().into())
        } else if let Some(file) = path.strip_prefix("/o/n/resolve/c0/") {
            (307, format!("location: /moved/{file}\r\n"), vec![])
        } else {
            let mut body = content(path.strip_prefix("/moved/").unwrap());
            let etag = format!("etag: \"{}\"\r\n", hex(digest(&SHA256, &body).as_ref()));
            body[500] ^= u8::from(self.damages);
            let range = request.split_once("range: bytes=").filter(|_| !self.ignores_ranges);
            match range.map(|(_, rest)| rest.split_once('-').unwrap().0.parse().unwrap()) {
                Some(start) => (206, etag, body.split_off(start)),
                None => (200, etag, body),
            }
        };
        let head = format!(
            "HTTP/1.1 {status} X\r\n{headers}connection: close\r\ncontent-length: {}\r\n\r\n",
            body.len()
        );
        let cut = self.cut.filter(|_| path.starts_with("/moved")).unwrap_or(usize::MAX);
        body.truncate(if request.starts_with("HEAD") { 0 } else { cut });
        self.requests.push(request);
        stream.write_all(&[head.into_bytes(), body].concat()).unwrap();
    }
}

struct Mock {
    hub: Hub,
    behaviour: Arc<Mutex<Behaviour>>,
    home: tempfile::TempDir,
}

impl Mock {
    fn start() -> Self {
        let (listener, home) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
        let hub = Hub::from_variables(|name| match name {
            "HF_ENDPOINT" => Some(format!("http://{}/", listener.local_addr().unwrap())),
            "HF_HOME" => Some(home.path().display().to_string()),
            "HF_TOKEN" => Some("made-up".into()),
            _ => None,
        });
        let behaviour = Arc::new(Mutex::new(Behaviour::default()));
        let shared = Arc::clone(&behaviour);
        std::thread::spawn(move || {
            listener
                .incoming()
                .for_each(|stream| shared.lock().unwrap().answer(&mut stream.unwrap()));
        });
        Self { hub: hub.unwrap(), behaviour, home }
    }

    /// Fetches while the hub behaves in this way, and gives the requests that it saw.
    fn fetch(&self, id: &str, behaviour: Behaviour) -> (Result<PathBuf, String>, Vec<String>) {
        *self.behaviour.lock().unwrap() = behaviour;
        let path = self.hub.fetch(&Id::parse(id).unwrap(), Need::Model);
        (
            path.map_err(|error| format!("{error:#}")),
            self.behaviour.lock().unwrap().requests.clone(),
        )
    }

    fn blobs(&self) -> PathBuf {
        self.home.path().join("hub/models--o--n/blobs")
    }
}

#[test]
fn each_id_stands_for_its_files() {
    let files = FILES.iter().map(|&file| file.into()).collect::<Vec<_>>();
    for (id, need, expected) in [
        ("o/n", Need::Model, &FILES[..3]),
        ("o/n", Need::Tokenizer, &FILES[..2]),
        ("o/n:f16", Need::Model, &FILES[4..5]),
        ("o/n:Q8_0", Need::Model, &FILES[7..9]),
        ("o/n/big/m-Q8_0-00002-of-00002.gguf", Need::Model, &FILES[7..9]),
    ] {
        assert_eq!(Id::parse(id).unwrap().choose(&files, need).unwrap().files, expected, "{id}");
    }
    for path in ["m.gguf", "models/m.gguf", "./a/b", "/a/b", "../a", "a/b c"] {
        assert!(Id::parse(path).is_none(), "{path}");
    }
}

#[test]
fn a_download_fills_the_standard_cache_once() {
    let mock = Mock::start();
    let (path, requests) = mock.fetch("o/n:Q8_0", Behaviour::default());
    let repository = mock.home.path().join("hub/models--o--n");
    assert_eq!(path, Ok(repository.join("snapshots/c0").join(FILES[7])));
    assert_eq!(fs::read(path.unwrap()).unwrap(), content(FILES[7]));
    assert_eq!(fs::read_to_string(repository.join("refs/main")).unwrap(), "c0");
    assert!(requests.iter().all(|request| request.contains("authorization: Bearer made-up")));
    assert_eq!(mock.fetch("o/n:Q8_0", Behaviour::default()).1.len(), 1);
}

#[test]
fn a_broken_download_resumes() {
    let (mock, whole) = (Mock::start(), content(FILES[4]));
    let stuck = Behaviour { cut: Some(300), ignores_ranges: true, ..Behaviour::default() };
    assert!(mock.fetch("o/n:F16", stuck).0.unwrap_err().contains("stopped at 300 of 1000 bytes"));
    // That is also all that Ctrl-C would leave.
    let left: Vec<_> = fs::read_dir(mock.blobs()).unwrap().flatten().map(|it| it.path()).collect();
    assert!(left.len() == 1 && left[0].extension().unwrap() == "incomplete", "{left:?}");
    assert!(!mock.blobs().with_file_name("snapshots").exists());
    let (path, requests) =
        mock.fetch("o/n:F16", Behaviour { cut: Some(300), ..Behaviour::default() });
    assert_eq!(fs::read(path.unwrap()).unwrap(), whole);
    assert!(!requests.concat().contains("bytes=0-") && requests.concat().contains("bytes=900-"));
}

#[test]
fn a_failed_download_names_its_cause_and_keeps_nothing() {
    let mock = Mock::start();
    for (id, behaviour, expected) in [
        ("o/n:F16", Behaviour { damages: true, ..Behaviour::default() }, "arrived damaged"),
        ("o/n", Behaviour { status: Some(401), ..Behaviour::default() }, "set HF_TOKEN"),
        ("o/n", Behaviour { status: Some(503), ..Behaviour::default() }, "cannot reach"),
        ("o/n", Behaviour { status: Some(200), ..Behaviour::default() }, "proxy or login page"),
        ("o/n:Q2_K", Behaviour::default(), "no Q2_K file; it has m-F16.gguf, m-BF16.gguf, big/"),
        ("o/n/../outside.gguf", Behaviour::default(), "has no file"),
    ] {
        let error = mock.fetch(id, behaviour).0.unwrap_err();
        assert!(error.contains(expected), "{error}");
        assert_eq!(fs::read_dir(mock.blobs()).unwrap().count(), 0);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_the_cause_that_a_download_gives() {
    let (mock, hash) = (Mock::start(), hex(digest(&SHA256, &content(FILES[4])).as_ref()));
    fs::create_dir_all(mock.blobs()).unwrap();
    std::os::unix::fs::symlink("/dev/full", mock.blobs().join(hash + ".incomplete")).unwrap();
    let error = mock.hub.fetch(&Id::parse("o/n:F16").unwrap(), Need::Model).unwrap_err();
    assert_eq!(
        error.downcast_ref().map(std::io::Error::kind),
        Some(std::io::ErrorKind::StorageFull)
    );
}

#[test]
fn the_cache_serves_when_the_hub_is_down_or_switched_off() {
    let mut mock = Mock::start();
    let path = Ok(mock.fetch("o/n", Behaviour::default()).0.unwrap());
    assert_eq!(mock.fetch("o/n", Behaviour { status: Some(503), ..Behaviour::default() }).0, path);
    mock.hub.offline = true;
    assert_eq!(mock.fetch("o/n", Behaviour::default()), (path, vec![]));
    assert!(mock.fetch("o/n:F16", Behaviour::default()).0.unwrap_err().contains("HF_HUB_OFFLINE"));
}
