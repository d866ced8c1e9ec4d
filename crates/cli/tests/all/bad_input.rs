//! Broken downloads, oddly saved files, size limits and full disks.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde_json::json;
use tempfile::{TempDir, tempdir};

use crate::{GGUF, LLAMA, fixtures, objects, quantmill, temp_file};

const ADAPTER: &str = "adapters/llama-patterns";
const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";
const WEB_PAGE: &str = "<!doctype html>\n<html><title>401</title></html>";

/// A folder with an awkward name, in which `model` and `adapter` are copies of fixtures.
fn copies() -> (TempDir, PathBuf) {
    let root = tempdir().unwrap();
    let folder = root.path().join("my models, моде́ли 模型");
    for (fixture, name) in [(LLAMA, "model"), (ADAPTER, "adapter")] {
        fs::create_dir_all(folder.join(name)).unwrap();
        for file in fs::read_dir(fixtures().join(fixture)).unwrap().flatten() {
            fs::copy(file.path(), folder.join(name).join(file.file_name())).unwrap();
        }
    }
    (root, folder)
}

fn word(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn as_windows_saves(text: &str) -> String {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
}

#[test]
fn a_byte_order_mark_crlf_and_an_awkward_path_change_nothing() {
    let (_root, folder) = copies();
    let [model, adapter] = ["model", "adapter"].map(|name| folder.join(name));
    for file in [&model, &adapter].into_iter().flat_map(|it| fs::read_dir(it).unwrap().flatten()) {
        if file.path().extension().unwrap() == "json" {
            fs::write(file.path(), as_windows_saves(&fs::read_to_string(file.path()).unwrap()))
                .unwrap();
        }
    }
    let (line, prompt) = ("run --json -n 8 --seed 1 --lora", "Две строки,\n二行\n");
    let clean = quantmill(line, &[ADAPTER, LLAMA], prompt.as_bytes()).objects();
    let saved =
        quantmill(line, &[word(&adapter), word(&model)], as_windows_saves(prompt).as_bytes());
    for field in ["ids", "prompt_tokens"] {
        assert_eq!(saved.objects()[0][field], clean[0][field]);
    }

    let chat = format!("{:#}\n", json!({ "messages": [{ "role": "user", "content": prompt }] }));
    let texts = [&*chat, "[\n{{ messages[0].content }}\n]", &"Some text,\nand more.\n".repeat(2)];
    let results = [str::to_owned, as_windows_saves].map(|save| {
        let files = texts.map(|text| temp_file(&save(text)));
        let [chat, template, text] = files.each_ref().map(|file| word(file));
        let rendered = objects("tokenize llama --chat", &[chat, "--template", template]);
        (rendered, objects("perplexity llama --ctx 40", &[text]))
    });
    assert_eq!(results[0], results[1]);

    let outcome = quantmill("run llama", &[], b"\xff\xfeH\0i\0");
    assert!(outcome.code == 1 && outcome.stderr.contains("save it as UTF-8"), "{}", outcome.stderr);
}

#[test]
fn whichever_file_a_download_spoiled_is_named_with_the_cause_and_the_cure() {
    for (file, model, adapter) in [
        ("model/config.json", "model", "adapter"),
        ("model/tokenizer.json", "model", "adapter"),
        ("model/tokenizer_config.json", "model", "adapter"),
        ("model/model.safetensors", "model", "adapter"),
        ("model/model.gguf", "model/model.gguf", "adapter"),
        ("adapter/adapter_config.json", "model", "adapter"),
        ("adapter/adapter_model.safetensors", "model", "adapter"),
        ("adapter/adapter.gguf", "model", "adapter/adapter.gguf"),
    ] {
        let (_root, folder) = copies();
        let [file, model, adapter] = [file, model, adapter].map(|name| folder.join(name));
        let whole = fs::read(&file).unwrap();
        for (content, words) in [
            (LFS_POINTER.as_bytes(), ["Git LFS pointer", "git lfs pull"]),
            (WEB_PAGE.as_bytes(), ["web page", "fetch it again"]),
            (&whole[..whole.len() / 2], ["cut short", "fetch it again"]),
            (b"", ["cut short", "fetch it again"]),
        ] {
            fs::write(&file, content).unwrap();
            let outcome = quantmill("run -p Hi --lora", &[word(&adapter), word(&model)], b"");
            let said = |words: &str| outcome.stderr.contains(words);
            assert!(
                outcome.code == 1 && said(word(&file)) && words.into_iter().all(said),
                "{}",
                outcome.stderr
            );
        }
    }
}

#[test]
fn names_in_a_file_and_the_words_of_a_model_reach_no_terminal_as_escapes() {
    let (_root, folder) = copies();
    let model = folder.join("model");
    let config = fs::read_to_string(model.join("config.json")).unwrap();
    let template = "\x1b]0;title\x07\u{9b}2J{{ messages[0].content }}";
    fs::write(model.join("chat_template.jinja"), template).unwrap();
    let chat = temp_file(r#"{"messages": [{"role": "user", "content": "Hi"}]}"#);
    let line = [word(&model), "--chat", word(&chat)];
    assert_eq!(objects("tokenize", &line)[0]["text"], "\x1b]0;title\x07\u{9b}2JHi");
    let shown = quantmill("tokenize", &line, b"").stdout;
    assert!(shown.starts_with("\\u001b]0;title\\u0007\\u009b2JHi\n"), "{shown}");

    // At this temperature every byte is about equally likely.
    let completion =
        quantmill("run llama --raw -p a -n 200 --temp 99 --top-k 0 --top-p 1 --seed 2", &[], b"");
    assert!(completion.stdout.contains("\\u001"), "{}", completion.stdout);

    fs::write(model.join("config.json"), config.replace("\"llama\"", r#""\u001b[2J""#)).unwrap();
    assert!(quantmill("inspect", &[word(&model)], b"").stderr.contains("`\\u001b[2J`"));
}

#[test]
#[cfg(target_os = "linux")]
fn past_a_limit_the_refusal_names_the_file_and_the_limit_within_4_gib() {
    let folder = tempdir().unwrap();
    // The rest of each file is a hole, which reads as zeros.
    let gguf = |tensors: u64, keys: u64, rest: &[&[u8]]| {
        [b"GGUF\x03\0\0\0", &tensors.to_le_bytes()[..], &keys.to_le_bytes(), &rest.concat()]
            .concat()
    };
    let (key, count) = (b"\x01\0\0\0\0\0\0\0k", |count: u64| count.to_le_bytes());
    let list = |tag: u8, len: u64| [&[tag, 0, 0, 0][..], &count(len)].concat();
    let mut image =
        fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/small.png")).unwrap();
    // 20000x20000, and the checksum of that header.
    image[16..33].copy_from_slice(b"\0\0\x4e\x20\0\0\x4e\x20\x08\x02\0\0\0\x6c\x12\xd1\x6e");
    let (inspect, vae) = ("inspect", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/sd"));
    for (line, name, start, words) in [
        (inspect, "a.gguf", gguf(1 << 21, 0, &[]), "tensors, and the limit is 1048576"),
        (inspect, "b.gguf", gguf(0, 1 << 17, &[]), "keys, and the limit is 65536"),
        (
            inspect,
            "c.gguf",
            gguf(0, 1, &[key, b"\x08\0\0\0", &count(1 << 29)]),
            "limit is 134217728",
        ),
        (
            inspect,
            "d.gguf",
            gguf(0, 1, &[key, b"\x09\0\0\0", &list(0, 1 << 29)]),
            "limit is 16777216",
        ),
        (inspect, "e.gguf", gguf(0, 1, &[key, b"\x09\0\0\0", &list(9, 1).repeat(9)]), "limit is 8"),
        (inspect, "f.safetensors", [&count(1 << 29)[..], b"{"].concat(), "limit is 16777216"),
        ("perplexity llama", "g.txt", vec![], "limit of 16777216 bytes"),
        ("vae decode -o out.png", "h.npy", b"\x93NUMPY\x02\0\0\0\0\x20".into(), "limit is 65536"),
        ("vae encode -o out.npy", "i.png", image, "20000x20000, and the limit is 268435456"),
    ] {
        let path = folder.path().join(name);
        fs::write(&path, start).unwrap();
        File::options().append(true).open(&path).unwrap().set_len(1 << 30).unwrap();
        let more = if line.starts_with("vae") { vec![vae, word(&path)] } else { vec![word(&path)] };
        let outcome = crate::finish(crate::after("ulimit -v 4194304", line, &more), b"");
        let said = |words: &str| outcome.stderr.contains(words);
        assert!(outcome.code == 1 && said(name) && said(words), "{name}: {}", outcome.stderr);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_named_with_its_cure_and_leaves_what_was_there() {
    let images = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
    let (vae, image) = (format!("{images}/sd"), format!("{images}/small.png"));
    for (line, more, name) in [
        ("convert --quant F16", vec![GGUF], "out.gguf"),
        ("vae encode", vec![&vae, &image, "-o"], "out.npy"),
        ("vae roundtrip", vec![&vae, &image, "-o"], "out.png"),
    ] {
        let folder = tempdir().unwrap();
        let out = folder.path().join(name);
        fs::write(&out, "earlier").unwrap();
        let fill = format!("ln -s /dev/full '{}'.$$.partial", word(&out));
        let outcome =
            crate::finish(crate::after(&fill, line, &[&more[..], &[word(&out)]].concat()), b"");
        let said = |words: &str| outcome.stderr.contains(words);
        assert!(outcome.code == 1 && said(name) && said("free some space"), "{}", outcome.stderr);
        assert_eq!(
            (fs::read_dir(&folder).unwrap().count(), fs::read(out).unwrap()),
            (1, b"earlier".into())
        );
    }
}
