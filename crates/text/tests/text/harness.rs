//! A vocabulary of bytes, and ways to look at replies and grammars.

use std::sync::LazyLock;

use quantmill_text::reply::{ChatFormat, GrammarCompiler, Guide, ReplyEvent, Splitter};
use quantmill_text::{Chat, Prompt, ReplyOptions, ReplySpec, Template, Tokenizer};
use serde_json::{Map, Value, json};

/// A tokenizer whose ids are the bytes, and then `<|im_end|>`, `<s>` and these control tokens.
pub fn tokenizer(controls: &[&str]) -> Tokenizer {
    let is_printable = |byte: &u8| matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..);
    let printable = (0..=255).filter(is_printable).map(|byte| (char::from(byte), byte));
    let others = ('\u{100}'..).zip((0..=255).filter(|byte| !is_printable(byte)));
    let vocab: Map<_, _> =
        printable.chain(others).map(|(char, byte)| (char.into(), byte.into())).collect();
    let added = ["<|im_end|>", "<s>"].iter().chain(controls).zip(256..).map(|(content, id)| {
        json!({ "id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false })
    });
    let level = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    let pipeline = json!({
        "version": "1.0", "pre_tokenizer": level, "decoder": level, "added_tokens": Value::from_iter(added),
        "model": { "type": "BPE", "vocab": vocab, "merges": [] },
    });
    let folder = tempfile::tempdir().unwrap();
    let config = json!({ "bos_token": "<s>", "eos_token": "<|im_end|>" });
    std::fs::write(folder.path().join("tokenizer.json"), pipeline.to_string()).unwrap();
    std::fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    Tokenizer::from_folder(folder.path()).unwrap()
}

pub static BYTES: LazyLock<Tokenizer> = LazyLock::new(|| tokenizer(&[]));

/// The template that a GGUF file of this architecture gets if it has none.
pub fn own_template(architecture: &str) -> Template {
    of_bare_gguf(architecture).template().unwrap()
}

/// The tokenizer of a GGUF file that has only three pieces: `▁`, `a` and `▁a`.
pub fn of_bare_gguf(architecture: &str) -> Tokenizer {
    use quantmill_files::{Metadata, Value};
    let mut gguf = Metadata::default();
    gguf.insert("general.architecture", Value::Text(architecture.into()));
    gguf.insert("tokenizer.ggml.model", Value::Text("llama".into()));
    gguf.insert("tokenizer.ggml.tokens", Value::Texts(["▁", "a", "▁a"].map(String::from).into()));
    gguf.insert("tokenizer.ggml.scores", Value::Floats(vec![0.0; 3]));
    gguf.insert("tokenizer.ggml.add_bos_token", Value::Bool(false));
    Tokenizer::from_gguf(&gguf).unwrap()
}

/// The published templates and our own, with their names. MiroThinker's is left out: it assigns to its
/// messages, so it fails on any reply, in transformers too.
pub fn published() -> Vec<(String, Template)> {
    let folders =
        [crate::corpus("templates"), crate::outside("QUANTMILL_TEMPLATES", "more templates")];
    let files = folders.iter().flatten().flat_map(|folder| folder.read_dir().unwrap());
    let mut paths: Vec<_> = files.map(|file| file.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|it| it == "jinja"));
    paths.retain(|path| !path.ends_with("MiroThinker.jinja"));
    paths.sort();
    let named = |path: &std::path::PathBuf| {
        let template = Template::new(&std::fs::read_to_string(path).unwrap());
        (path.file_stem().unwrap().to_str().unwrap().into(), template.unwrap())
    };
    let own = ["gemma3", "gptoss"].map(|name| (format!("our {name}"), own_template(name)));
    paths.iter().map(named).chain(own).collect()
}

pub fn published_as(name: &str) -> Option<Template> {
    let path = crate::corpus("templates")?.join(format!("{name}.jinja"));
    Some(Template::new(&std::fs::read_to_string(path).unwrap()).unwrap())
}

pub fn chat(chat: Value) -> Chat {
    serde_json::from_value(chat).unwrap()
}

pub fn prepare(template: &Template, given: Value) -> quantmill_text::Result<(Prompt, ReplySpec)> {
    BYTES.prepare_chat(template, &chat(given), &ReplyOptions::default())
}

pub fn say(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

pub fn call(id: &str, name: &str, arguments: impl ToString) -> Value {
    json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments.to_string() } })
}

pub fn calling(calls: &[Value]) -> Value {
    json!({ "role": "assistant", "content": null, "tool_calls": calls })
}

pub fn result(id: &str, content: &str) -> Value {
    json!({ "role": "tool", "tool_call_id": id, "content": content })
}

pub fn tool(name: &str, parameters: Value, strict: bool) -> Value {
    let mut function =
        json!({ "name": name, "description": format!("Does {name}"), "parameters": parameters });
    if strict {
        function["strict"] = true.into();
    }
    json!({ "type": "function", "function": function })
}

/// The format with this syntax of calls, and reasoning in `<think>` tags.
pub fn format(syntax: &str) -> ChatFormat {
    ChatFormat::all().find(|format| format.call_syntax_name() == syntax).unwrap()
}

/// A whole reply.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reply {
    pub reasoning: String,
    pub content: String,
    /// Each call's name and arguments.
    pub calls: Vec<(String, String)>,
}

impl Reply {
    pub fn of(events: Vec<ReplyEvent>) -> Self {
        let mut reply = Self::default();
        for event in events {
            match event {
                ReplyEvent::Reasoning(text) => reply.reasoning += &text,
                ReplyEvent::Content(text) => reply.content += &text,
                ReplyEvent::CallStart(name) => reply.calls.push((name, String::new())),
                ReplyEvent::CallArguments(text) => reply.calls.last_mut().unwrap().1 += &text,
                ReplyEvent::End(_) => {}
            }
        }
        reply
    }

    /// The reasoning, the content, and each call as its name and then its arguments.
    pub fn texts(self) -> [String; 3] {
        let calls = self.calls.into_iter().map(|(name, arguments)| name + &arguments);
        [self.reasoning, self.content, calls.collect()]
    }

    pub fn parsed_calls(&self) -> Vec<(String, Value)> {
        let parse = |text: &str| serde_json::from_str(text).unwrap_or_else(|_| text.into());
        self.calls.iter().map(|(name, text)| (name.clone(), parse(text))).collect()
    }
}

pub fn split<'a>(
    spec: &ReplySpec,
    pieces: impl IntoIterator<Item = &'a str>,
    is_cut: bool,
) -> Reply {
    let (mut splitter, mut events) = (Splitter::new(spec), vec![]);
    pieces.into_iter().for_each(|piece| events.extend(splitter.push(piece)));
    events.extend(splitter.finish(is_cut));
    Reply::of(events)
}

/// Splits a text, and checks that no chunk boundary changes the result.
#[track_caller]
pub fn split_anywhere(spec: &ReplySpec, text: &str) -> Reply {
    let whole = split(spec, [text], false);
    for (cut, _) in text.char_indices() {
        assert_eq!(split(spec, [&text[..cut], &text[cut..]], false), whole, "{text} at {cut}");
    }
    assert_eq!(split(spec, text.split(""), false), whole, "{text}");
    whole
}

pub const END: u32 = 256;

/// The bytes, an end token, another control token, and some longer tokens.
pub static TOKENS: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let words = [
        "",
        "",
        "<think>",
        "</think>",
        ">\n\n{",
        "<tool_call>",
        "[TOOL_CALLS]",
        "\"}}",
        "<|end|>",
        "<|\"|>",
        "\n</parameter>",
        "</arg_value>",
        "</｜DSML｜parameter>",
        "<|eom|>",
        "</atem:parameter>",
    ];
    (0..=255).map(|byte| vec![byte]).chain(words.map(Vec::from)).collect()
});

pub static COMPILER: LazyLock<GrammarCompiler> =
    LazyLock::new(|| GrammarCompiler::new(TOKENS.iter().map(Vec::as_slice), &[END]).unwrap());

pub fn allows(mask: &[u32], token: u32) -> bool {
    mask[token as usize / 32] >> (token % 32) & 1 == 1
}

/// The longest start of `text` that is a whole reply to the guide.
pub fn accepted_start<'a>(guide: &Guide, text: &'a str) -> Option<&'a str> {
    let (mut guide, mut accepted) = (guide.clone(), None);
    for end in 0..=text.len() {
        let mask = guide.mask().unwrap();
        accepted = if allows(&mask, END) { Some(&text[..end]) } else { accepted };
        match text.as_bytes().get(end) {
            Some(&byte) if allows(&mask, byte.into()) => guide.advance(byte.into()).unwrap(),
            _ => break,
        }
    }
    accepted
}

pub fn accepts(spec: &ReplySpec, text: &str) -> bool {
    accepted_start(&COMPILER.guide(spec).unwrap(), text) == Some(text)
}

/// A reply of random tokens that the guide allows, which prefers to end whatever it has begun.
pub fn random_reply(mut guide: Guide, rng: &mut fastrand::Rng) -> String {
    let mut bytes = vec![];
    loop {
        let mask = guide.mask().unwrap();
        assert!(!allows(&mask, END + 1));
        let allowed: Vec<_> =
            (0..TOKENS.len() as u32).filter(|&token| allows(&mask, token)).collect();
        let ending: Vec<_> = allowed
            .iter()
            .filter(|&&token| token >= END || b"\"'".contains(&(token as u8)))
            .collect();
        let token = rng.choice(ending).filter(|_| rng.bool()).or_else(|| rng.choice(&allowed));
        match *token.unwrap_or_else(|| panic!("a dead end: {}", String::from_utf8_lossy(&bytes))) {
            END => return String::from_utf8(bytes).unwrap(),
            token => {
                guide.advance(token).unwrap();
                bytes.extend(&TOKENS[token as usize]);
            }
        }
    }
}
