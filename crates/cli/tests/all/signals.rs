//! Signals, sent to real processes, and Ctrl-C typed at a pseudo-terminal.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use crate::vae::TestDir;
use crate::{GGUF, LLAMA, after, fixtures};

/// A child that does not outlive a failed test.
struct Running(Child);

impl Running {
    fn send(&self, signal: &str) {
        let kill = format!("kill -{signal} {}", self.0.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    fn ignores(&self, signal: u32) -> bool {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:")).unwrap();
        u64::from_str_radix(mask.trim(), 16).unwrap() >> (signal - 1) & 1 == 1
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The test runner may itself have been started with signals ignored, which a shell cannot undo.
fn with_default_signals(command: &Command) -> Command {
    let mut reset = Command::new("env");
    reset.arg("--default-signal").arg(command.get_program()).args(command.get_args());
    reset.env("HF_HUB_OFFLINE", "1").current_dir(fixtures());
    reset
}

/// A command that has stopped while it writes `out`, since its temporary file is a pipe that nobody
/// empties. A shell runs `prelude` first.
fn in_mid_write(prelude: &str, words: &[&str], out: &str) -> (Running, File) {
    let prelude = format!("{prelude} && mkfifo '{out}'.$$.partial && echo");
    let mut command = with_default_signals(&after(&prelude, "", words));
    let mut child = Running(command.stdout(Stdio::piped()).spawn().unwrap());
    child.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    // Opening a pipe waits for its writer, which may have failed.
    let (path, (sender, opened)) = (format!("{out}.{}.partial", child.0.id()), channel());
    std::thread::spawn(move || sender.send(File::open(path).unwrap()));
    (child, opened.recv_timeout(Duration::from_secs(60)).expect("the command wrote nothing"))
}

#[test]
fn a_signal_removes_the_unfinished_output_unless_it_was_ignored_from_the_start() {
    let inputs = long_context_model();
    image::RgbImage::new(90, 90).save(inputs.path("~p.png")).unwrap();
    for (ignored, signals, code) in [
        ("USR1", "INT", 130),
        ("USR1", "HUP", 129),
        ("USR1", "TERM", 143),
        ("HUP INT", "HUP INT TERM", 143),
    ] {
        for (line, name) in
            [("vae roundtrip @sd ~p.png -o", "z.npy"), ("convert ~ --quant F16", "m.gguf")]
        {
            let dir = TestDir::new();
            let out = dir.path(&format!("~{name}"));
            let words = Vec::from_iter(line.split(' ').map(|word| inputs.path(word)));
            let words = Vec::from_iter(words.iter().chain([&out]).map(String::as_str));
            let (mut child, _pipe) = in_mid_write(&format!("trap '' {ignored}"), &words, &out);

            assert_eq!([1, 2].map(|signal| child.ignores(signal)), [ignored != "USR1"; 2]);
            signals.split(' ').for_each(|signal| child.send(signal));
            assert_eq!(child.0.wait().unwrap().code(), Some(code), "{line}: {signals}");
            assert_eq!(fs::read_dir(dir.path("~")).unwrap().count(), 0);
        }
    }
}

#[test]
fn the_threads_that_quantise_are_as_many_as_asked_for() {
    let model = long_context_model();
    let [with_one, with_five] = ["1", "5"].map(|threads| {
        let dir = TestDir::new();
        let (input, out) = (model.path("~"), dir.path("~m.gguf"));
        let flags = ["--quant", "F16", "--device", "cpu", "--threads", threads];
        let words = [&["convert", &input, &out][..], &flags].concat();
        let (child, _pipe) = in_mid_write("true", &words, &out);
        fs::read_dir(format!("/proc/{}/task", child.0.id())).unwrap().count()
    });
    assert_eq!(with_five, with_one + 4);
}

#[test]
fn a_server_keeps_ignoring_what_was_ignored_from_the_start() {
    let serve = after("trap '' HUP INT", &format!("serve {GGUF} --port 0 --json"), &[]);
    let mut server = Running(with_default_signals(&serve).stdout(Stdio::piped()).spawn().unwrap());
    let mut line = String::new();
    BufReader::new(server.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    let ready: serde_json::Value = serde_json::from_str(&line).unwrap();
    let health = || {
        let address = ready["url"].as_str().unwrap().strip_prefix("http://").unwrap();
        let mut stream = std::net::TcpStream::connect(address).unwrap();
        stream.write_all(b"GET /health HTTP/1.0\r\n\r\n").unwrap();
        std::io::read_to_string(stream).unwrap()
    };
    for signal in ["HUP", "INT"] {
        assert!(health().contains(" 200 "));
        server.send(signal);
    }
    assert!(health().contains(" 200 ") && server.ignores(1) && server.ignores(2));
    server.send("TERM");
    assert_eq!(server.0.wait().unwrap().code(), Some(0));
}

/// The tiny Llama with a vast context, and a template too long for a pipe to hold.
fn long_context_model() -> TestDir {
    let (dir, llama) = (TestDir::new(), fixtures().join(LLAMA));
    for name in ["tokenizer.json", "tokenizer_config.json", "model.safetensors"] {
        fs::copy(llama.join(name), dir.path(&format!("~{name}"))).unwrap();
    }
    let mut config: serde_json::Value =
        serde_json::from_slice(&fs::read(llama.join("config.json")).unwrap()).unwrap();
    config["max_position_embeddings"] = 200_000.into();
    fs::write(dir.path("~config.json"), config.to_string()).unwrap();
    // The message `long` becomes a prompt that takes many steps.
    let template = "{% for m in messages %}{{ m.content * (30000 if m.content == 'long' else 1) }}\
                    {% endfor %}";
    let padded = format!("{{#{}#}}{template}", " ".repeat(100_000));
    fs::write(dir.path("~chat_template.jinja"), padded).unwrap();
    dir
}

// The line editor turns bracketed paste on while it reads, and off when it has a line.
const READING: &str = "\x1b[?2004h";
const READ: &str = "\x1b[?2004l";

/// A command on a pseudo-terminal of its own, which util-linux's `script` provides.
struct Terminal {
    script: Running,
    screen: Receiver<u8>,
}

impl Terminal {
    fn start(line: &str) -> Self {
        Self::start_with("", line)
    }

    /// `prefix` goes between `env` and the program, as in `A=b`.
    fn start_with(prefix: &str, line: &str) -> Self {
        let line = format!("exec env {prefix} '{}' {line}", env!("CARGO_BIN_EXE_quantmill"));
        let mut script = with_default_signals(Command::new("script").args(["-qec", &line]));
        script.arg("/dev/null").envs([("TERM", "xterm"), ("SHELL", "/bin/sh")]);
        let mut script = script.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let ((show, screen), stdout) = (channel(), BufReader::new(script.stdout.take().unwrap()));
        std::thread::spawn(move || {
            stdout.bytes().map_while(Result::ok).try_for_each(|it| show.send(it))
        });
        Self { script: Running(script), screen }
    }

    fn press(&mut self, keys: impl AsRef<[u8]>) {
        self.script.0.stdin.as_mut().unwrap().write_all(keys.as_ref()).unwrap();
    }

    /// What appears up to and with `text`.
    #[track_caller]
    fn until(&self, text: &str) -> String {
        let mut shown = vec![];
        while !shown.ends_with(text.as_bytes()) {
            let Ok(byte) = self.screen.recv_timeout(Duration::from_secs(60)) else {
                panic!("no {text:?} in {:?}", String::from_utf8_lossy(&shown))
            };
            shown.push(byte);
        }
        String::from_utf8_lossy(&shown).into()
    }
}

#[test]
fn ctrl_c_stops_a_reply_or_its_prefill_and_the_chat_continues() {
    let model = long_context_model();
    let flags = "--device cpu --threads 1 --temp 0 --ctx 200000 --no-history";
    let mut terminal = Terminal::start(&format!("run {} {flags}", model.path("~")));
    let mut interrupt = |message: &str| {
        terminal.until(READING);
        terminal.press(format!("{message}\r"));
        terminal.until(READ);
        std::thread::sleep(Duration::from_millis(500));
        terminal.press("\x03");
        terminal.until("prompt: ");
        let summary = terminal.until("\n");
        let count = |text: &str| text.split(' ').next().unwrap().parse::<usize>().unwrap();
        (count(&summary), count(summary.split_once("answer: ").unwrap().1))
    };
    // A message that got no reply is dropped, and a partial reply stays in the chat.
    assert_eq!(interrupt("long"), (120_000, 0));
    let (first, second) = (interrupt("Hi"), interrupt("Hi"));
    assert!(
        first.0 == 2 && (1..100_000).contains(&first.1) && second.0 > 4,
        "{first:?} {second:?}"
    );

    terminal.until(READING);
    terminal.press("abc\x03");
    terminal.until("Ctrl-D leaves");
    terminal.until(READING);
    terminal.press("\x04");
    assert_eq!(terminal.script.0.wait().unwrap().code(), Some(0));
}

#[test]
fn a_chat_has_commands_and_a_history_and_outlives_its_context() {
    let dir = TestDir::new();
    fs::write(dir.path("~t.jinja"), "{% for m in messages %}{{ m.content }}{% endfor %}").unwrap();
    let start = || {
        let flags = format!("-n 1 --choice a --device cpu --template {}", dir.path("~t.jinja"));
        let line = format!("run {} {flags}", fixtures().join(LLAMA).display());
        let mut terminal =
            Terminal::start_with(&format!("XDG_STATE_HOME={}", dir.path("~")), &line);
        terminal.until("the context is 256 tokens");
        terminal.until(READING);
        move |keys: &str, expected: &str| {
            terminal.press(format!("{keys}\r"));
            terminal.until(READ);
            let shown = terminal.until(READING);
            assert!(shown.contains(expected), "{keys}: {shown}");
        }
    };
    let (save, mut enter) = (format!("/save {}", dir.path("~chat.json")), start());
    // A token is a byte, and each reply is one.
    for (keys, expected) in [
        ("/help", "/system TEXT"),
        ("/sistem", "is unknown"),
        ("/system Brief", ""),
        ("one\\", ""),
        ("two", "prompt: 12 tokens"),
        (r#""""3"#, ""),
        (r#"4""""#, "prompt: 16 tokens"),
        (&"x".repeat(300), "shorten the message"),
        (&"y".repeat(200), "prompt: 217 tokens"),
        (&"z".repeat(100), "no longer sees the first 3 turns"),
        (&save, "saved"),
        ("/clear", ""),
        (&save, "exists"),
        ("Recall me", "prompt: 14 tokens"),
    ] {
        enter(keys, expected);
    }
    let saved: serde_json::Value =
        serde_json::from_slice(&fs::read(dir.path("~chat.json")).unwrap()).unwrap();
    let texts = saved["messages"].as_array().unwrap().iter().map(|it| &it["content"]);
    assert_eq!(texts.len(), 9);
    assert_eq!(Vec::from_iter(texts.take(4)), ["Brief", "one\ntwo", "a", "3\n4"]);
    start()("\x1b[A", "prompt: 9 tokens");
}

#[test]
fn a_chat_loses_no_text_and_outlives_bad_input_and_a_failed_reply() {
    let dir = TestDir::new();
    fs::write(dir.path("~t.jinja"), "{% for m in messages %}{{ m.content }}{% endfor %}").unwrap();
    let start = |flags: &str| {
        let common = format!("--no-history --device cpu --template {}", dir.path("~t.jinja"));
        let model = fixtures().join(LLAMA);
        let terminal = Terminal::start(&format!("run {} {common} {flags}", model.display()));
        terminal.until(READING);
        terminal
    };
    let mut terminal = start(&format!("-n 1 --choice a --json >{}", dir.path("~out")));
    terminal.press(b"caf\xe9 \r");
    terminal.until("not UTF-8");
    terminal.until(READING);
    let [system, code, line] = ["Be\nbrief", "\"\"\"A.\"\"\"\ndef f(): pass", r#""""B.""""#];
    // All of it comes at once, and the first two texts have the marks of a paste around them.
    terminal.press(format!(
        "/system \"\"\"\x1b[200~{system}\x1b[201~\r\"\"\"\r\x1b[200~{code}\x1b[201~\r{line}\rlast\r/save '{}'\r/exit\r",
        dir.path("~my chat.json")
    ));
    terminal.until("saved");
    assert_eq!(terminal.script.0.wait().unwrap().code(), Some(0));
    let saved: serde_json::Value =
        serde_json::from_slice(&fs::read(dir.path("~my chat.json")).unwrap()).unwrap();
    let texts = saved["messages"].as_array().unwrap().iter().map(|it| &it["content"]);
    assert_eq!(Vec::from_iter(texts), [system, code, "a", line, "a", "last", "a"]);
    let printed = fs::read_to_string(dir.path("~out")).unwrap();
    assert!(printed.lines().map(|it| it.starts_with('{')).eq([true; 3]), "{printed}");

    let mut terminal = start("-n 1 --lora adapters/llama-stabilised:1e38");
    terminal.press("Hi\r");
    terminal.until("not finite");
    terminal.until(READING);
    terminal.press("\x04");
    assert_eq!(terminal.script.0.wait().unwrap().code(), Some(0));
}

#[test]
fn a_save_that_fails_keeps_the_earlier_file_and_the_chat() {
    let dir = TestDir::new();
    let line = format!("run {LLAMA} --raw --no-history --device cpu");
    let mut terminal = Terminal::start_with("--ignore-signal=XFSZ prlimit --fsize=200", &line);
    let mut save_with_system = |system: &str, expected: &str| {
        terminal.until(READING);
        terminal.press(format!("/system {system}\r/save {}\r", dir.path("~chat.json")));
        terminal.until(expected);
        fs::read_to_string(dir.path("~chat.json")).unwrap()
    };
    let first = save_with_system("One", "saved");
    assert_eq!(save_with_system(&"x".repeat(300), "cannot write"), first);
    assert_eq!(fs::read_dir(dir.path("~")).unwrap().count(), 1);
    assert_eq!(save_with_system("Two", "saved"), first.replace("One", "Two"));
}

#[test]
fn ctrl_c_ends_a_drawing_and_leaves_only_whole_pictures() {
    let (dir, model) = (TestDir::new(), crate::draw::fixtures().join("klein"));
    let flags =
        format!("-p Fox --size 16x16 --steps 2 -n 9999 --device cpu -o {}", dir.path("~p.png"));
    let mut terminal = Terminal::start(&format!("draw {} {flags}", model.display()));
    terminal.until("p-2.png: 16x16");
    terminal.press("\x03");
    assert_eq!(terminal.script.0.wait().unwrap().code(), Some(130));
    let files = Vec::from_iter(fs::read_dir(dir.path("~")).unwrap().map(|it| it.unwrap().path()));
    assert!((2..9999).contains(&files.len()), "{} files", files.len());
    for file in files {
        assert_eq!(image::open(&file).map(|it| it.width()).ok(), Some(16), "{}", file.display());
    }
}

#[test]
fn a_prompt_on_a_terminal_waits_for_no_input() {
    let mut terminal = Terminal::start(&format!("run {LLAMA} -p Hi -n 1 --device cpu"));
    terminal.until("answer: 1 tokens");
    assert_eq!(terminal.script.0.wait().unwrap().code(), Some(0));
}
