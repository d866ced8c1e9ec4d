//! The binary, as a user runs it.

mod bad_input;
mod convert;
mod draw;
mod draw_inputs;
mod embed;
#[cfg(unix)]
mod outputs;
mod pictures;
mod released;
mod sampling;
mod serve;
mod several;
#[cfg(target_os = "linux")]
mod signals;
mod spaces;
mod stores;
mod vae;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

/// A tiny Llama whose tokens are bytes, as a checkpoint and as GGUF.
const LLAMA: &str = "llama";
const GGUF: &str = "llama/model.gguf";

struct Outcome {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Outcome {
    /// Every line of stdout, which must be JSON.
    #[track_caller]
    fn objects(&self) -> Vec<Value> {
        assert_eq!(self.code, 0, "{}", self.stderr);
        self.stdout.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }
}

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../quantmill/tests/fixtures")
}

/// Runs among the fixtures. The words of `line` come first, then `more`.
fn quantmill(line: &str, more: &[&str], stdin: &[u8]) -> Outcome {
    finish(command(line, more), stdin)
}

fn command(line: &str, more: &[&str]) -> Command {
    with_arguments(Command::new(env!("CARGO_BIN_EXE_quantmill")), line, more)
}

/// The same in a shell, which runs `prelude` and then becomes the command.
#[cfg(target_os = "linux")]
fn after(prelude: &str, line: &str, more: &[&str]) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!(r#"{prelude} && exec "$0" "$@""#), env!("CARGO_BIN_EXE_quantmill")]);
    with_arguments(shell, line, more)
}

fn with_arguments(mut command: Command, line: &str, more: &[&str]) -> Command {
    command.args(line.split_whitespace()).args(more).env("HF_HUB_OFFLINE", "1");
    if !line.contains("--device") && !more.contains(&"--device") {
        command.args(["--device", "cpu", "--threads", "1"]);
    }
    command.current_dir(fixtures());
    command
}

fn finish(mut command: Command, stdin: &[u8]) -> Outcome {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap();
    child.stdin.take().unwrap().write_all(stdin).unwrap();
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    for text in [&stdout, &stderr] {
        let is_escape = |char: char| char.is_control() && !"\t\n".contains(char);
        assert!(!text.replace("\r\n", "").contains(is_escape), "escapes in {text:?}");
    }
    Outcome { code: output.status.code().unwrap(), stdout, stderr }
}

fn objects(line: &str, more: &[&str]) -> Vec<Value> {
    quantmill(&format!("--json {line}"), more, b"").objects()
}

fn temp_file(content: &str) -> tempfile::TempPath {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(content.as_bytes()).unwrap();
    file.into_temp_path()
}

#[test]
fn only_the_commands_that_must_work_below_the_public_library() {
    let (mut paths, mut found) = (vec![Path::new(env!("CARGO_MANIFEST_DIR")).join("src")], vec![]);
    while let Some(path) = paths.pop() {
        if !path.is_dir() {
            let is_below =
                std::fs::read_to_string(&path).unwrap().contains("use quantmill::internal");
            found.extend(is_below.then(|| path.file_name().unwrap().to_owned()));
        } else if !["bench", "check", "serve"].iter().any(|it| path.ends_with(it)) {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        }
    }
    found.sort();
    // They share how a text file is read and how a size is printed.
    assert_eq!(found, ["input.rs", "output.rs"]);
}

#[test]
fn run_gives_one_completion_streamed_or_as_json_from_a_flag_or_a_pipe() {
    let flags = "-n 24 --seed 3 --precision exact --system Hi";
    let completion = &objects(&format!("run {LLAMA} {flags} -p Hello"), &[])[0];
    assert_eq!(completion["ids"].as_array().unwrap().len(), 24);
    assert_eq!(
        (&completion["finish_reason"], &completion["prompt_tokens"]),
        (&json!("length"), &json!(36))
    );
    let piped = quantmill(&format!("run {GGUF} {flags}"), &[], b"Hello");
    let spelled = |char: char| match char.is_control() && !"\t\n".contains(char) {
        true => format!("\\u{:04x}", u32::from(char)),
        false => char.into(),
    };
    assert_eq!(
        piped.stdout,
        String::from_iter(completion["text"].as_str().unwrap().chars().map(spelled)) + "\n"
    );
    assert!(piped.stderr.trim_end().ends_with("tok/s"), "{}", piped.stderr);

    let stop = completion["text"].as_str().unwrap().chars().rfind(char::is_ascii_graphic).unwrap();
    let stopped =
        &objects(&format!("run {LLAMA} {flags} -p Hello --stop"), &[&stop.to_string()])[0];
    assert_eq!(stopped["text"].as_str(), completion["text"].as_str().unwrap().split(stop).next());
    assert_eq!(stopped["finish_reason"], "stop");
}

#[test]
fn run_joins_piped_text_and_the_prompt() {
    for (flags, piped, whole) in [
        ("", "Some text\n", "Some text\n\nReview this"),
        ("", "", "Review this"),
        ("--raw", "Some text. ", "Some text. Review this"),
    ] {
        let completion = |prompt: &str, stdin: &str| {
            let line = format!("run {LLAMA} --json -n 8 --seed 1 {flags} -p");
            let completion = quantmill(&line, &[prompt], stdin.as_bytes()).objects().remove(0);
            json!([completion["prompt_tokens"], completion["ids"]])
        };
        assert_eq!(completion("Review this", piped), completion(whole, ""), "{whole}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn run_explains_its_wait_for_an_idle_stdin_and_takes_an_unreadable_one_as_empty() {
    use std::io::{BufRead, BufReader};

    let line = format!("run {LLAMA} -n 1 -p Hi");
    let mut idle = command(&line, &[]);
    idle.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = idle.spawn().unwrap();
    let mut notes = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(notes.next().unwrap().unwrap().contains("</dev/null"));
    assert!(child.wait().unwrap().success());
    // `nohup` opens stdin for writing only.
    for prelude in ["exec 0>/dev/null", "exec <&-"] {
        assert_eq!(finish(after(prelude, &line, &[]), b"").code, 0);
    }
}

#[test]
fn run_says_when_the_context_is_full_and_which_device_it_took() {
    let line = format!("run {LLAMA} --raw -p Hello --ctx 9 --temp 0 --json --device auto");
    let outcome = quantmill(&line, &[], b"");
    let completion = &outcome.objects()[0];
    assert_eq!(
        (completion["ids"].as_array().unwrap().len(), &completion["finish_reason"]),
        (4, &json!("length"))
    );
    assert!(["context is full", "using "].iter().all(|words| outcome.stderr.contains(words)));
}

#[test]
fn bench_reports_each_test_and_the_experts_that_a_step_touches() {
    let tests = ["pp40", "tg4", "tg4@50", "tg3x5@33"];
    let results = objects("bench mellum --runs 1", &tests);
    assert_eq!(Vec::from_iter(results.iter().map(|result| &result["test"])), tests);
    assert!(
        results.iter().all(|it| it["device"] == "cpu" && it["tokens_per_s"].as_f64() > Some(0.0))
    );
    assert_eq!([0, 1].map(|at| results[at]["distinct_experts"].as_f64()), [Some(3.0), Some(2.0)]);

    let profile = objects("bench qwen3 tg4 --runs 1 --profile", &[]);
    let (whole, kernels) = profile[1..].split_last().unwrap();
    let sum: f64 = kernels.iter().map(|kernel| kernel["count"].as_f64().unwrap()).sum();
    assert_eq!((sum, whole["count"].as_f64()), (14.0, Some(14.0)));
}

#[test]
fn perplexity_scores_whole_chunks_after_their_warm_up() {
    let file = temp_file(&"The quick brown fox jumps over the lazy dog. ".repeat(3));
    let score = |model, flags| {
        let line = format!("perplexity {model} --ctx 45 --precision exact {flags}");
        let result = &objects(&line, &[file.to_str().unwrap()])[0];
        (result["tokens"].as_u64().unwrap(), result["perplexity"].as_f64().unwrap())
    };
    let (all, first) = (score(LLAMA, ""), score(GGUF, "--chunks 1"));
    assert_eq!((all.0, first.0, score(LLAMA, "--warmup 0").0), (3 * 22, 22, 3 * 44));
    assert!(
        (all.1 / first.1 - 1.0).abs() < 1e-4,
        "equal chunks must score alike: {all:?}, {first:?}"
    );
}

#[test]
fn tokenize_reads_stdin_byte_for_byte_and_renders_chats() {
    let ids = |flags| {
        quantmill(&format!("tokenize {GGUF} --json {flags}"), &[], b"!<|im_end|>\n").objects()
    };
    assert_eq!(ids("")[0], json!({ "text": "!<|im_end|>\n", "ids": [0, 257, 198] }));
    assert_eq!(ids("--plain")[0]["ids"].as_array().unwrap().len(), 12);

    let chat = temp_file(r#"{"messages": [{"role": "user", "content": "Hi"}]}"#);
    let template = temp_file("[{{ messages[0].content }}]");
    let [chat, template] = [&chat, &template].map(|path| path.to_str().unwrap());
    let text =
        |more: &[&str]| objects(&format!("tokenize {LLAMA} --chat"), more)[0]["text"].clone();
    assert_eq!(text(&[chat]), "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
    assert_eq!(text(&[chat, "--template", template]), "[Hi]");
}

#[test]
fn tokenize_keeps_every_digit_of_the_integers_in_a_chat() {
    let chat = temp_file(
        r#"{"tools": [{"maximum": 18446744073709551616}], "messages": [{"tool_calls": [
            {"function": {"arguments": {"id": -9223372036854775809}}},
            {"function": {"arguments": "{\"id\": 18446744073709551617}"}}]}]}"#,
    );
    let template = temp_file(
        "{{ tools | tojson }}\
         {% for call in messages[0].tool_calls %} {{ call.function.arguments.id }}{% endfor %}",
    );
    let [chat, template] = [&chat, &template].map(|path| path.to_str().unwrap());
    assert_eq!(
        objects(&format!("tokenize {LLAMA} --chat"), &[chat, "--template", template])[0]["text"],
        r#"[{"maximum": 18446744073709551616}] -9223372036854775809 18446744073709551617"#
    );
}

#[test]
fn inspect_describes_a_model_and_verify_finds_a_damaged_number() {
    let facts = &objects("inspect mellum/model.gguf --verify", &[])[0];
    let found = ["architecture", "layers", "window", "experts", "tensors"].map(|key| &facts[key]);
    assert_eq!(json!(found), json!(["mellum", 2, 32, 3, 27]));
    assert_eq!(facts["formats"]["F16"]["bits_per_weight"], 16.0);

    let mut bytes = include_bytes!("../../../quantmill/tests/fixtures/qwen3/model.gguf").to_vec();
    bytes.last_chunk_mut::<2>().unwrap().fill(0xff);
    let file = temp_file("");
    std::fs::write(&file, bytes).unwrap();
    let outcome = quantmill("inspect --verify", &[file.to_str().unwrap()], b"");
    assert!(outcome.code == 1 && outcome.stderr.contains("row 47 of tensor `output.weight`"));
}

#[test]
fn devices_lists_the_cpu_and_check_runs_the_cases_that_are_named() {
    let devices = objects("devices", &[]);
    assert!(devices.iter().any(|device| device["id"] == "cpu" && device["available"] == true));
    assert!(
        devices.iter().all(|device| device["available"] == true || device["reason"].is_string())
    );

    let cases = objects("check route/ties", &[]);
    let sound = |case: &Value| {
        case["passed"] == true
            && case["error"].is_f64()
            && case["case"].as_str().unwrap().starts_with("route/ties/")
    };
    assert!(cases.len() >= 2 && cases.iter().all(sound), "{cases:?}");
}

#[test]
fn an_adapter_changes_every_command_alike_from_either_kind_of_file_and_not_at_scale_zero() {
    let (text, adapter) = (temp_file("The quick brown fox jumps."), "adapters/llama-patterns");
    let results = |flags: &str| {
        let scored = objects(
            &format!("perplexity {GGUF} --ctx 26 --precision exact {flags}"),
            &[text.to_str().unwrap()],
        );
        let completion =
            objects(&format!("run {GGUF} -p Hi -n 9 --temp 0 --precision exact {flags}"), &[]);
        (format!("{:.1}", scored[0]["perplexity"].as_f64().unwrap()), completion[0]["ids"].clone())
    };
    let [base, tuned] = [results(""), results(&format!("--lora {adapter}"))];
    assert!(base.0 != tuned.0 && base.1 != tuned.1);
    assert_eq!(results(&format!("--lora mine={adapter}/adapter.gguf:1")), tuned);
    assert_eq!(results(&format!("--lora {adapter}:0")), base);
    let mixed =
        format!("bench {GGUF} tg2x3 --runs 1 --lora {adapter} --lora adapters/llama-stabilised");
    assert!(objects(&mixed, &[])[0]["tokens_per_s"].as_f64() > Some(0.0));
}

#[test]
fn run_takes_a_template_from_a_file() {
    let template = temp_file("<{{ messages[0].content }}>");
    let completion = &objects("run llama Hello -n 1 --template", &[template.to_str().unwrap()])[0];
    assert_eq!(completion["prompt_tokens"], 7);
}

#[test]
fn perplexity_of_the_first_chunks_does_not_depend_on_the_rest() {
    let [short, long] = [8, 2000].map(|count| temp_file(&"Où est le café? ".repeat(count)));
    let score =
        |file: &Path| objects("perplexity llama -c 64 --chunks 2", &[file.to_str().unwrap()]);
    assert_eq!(score(&short), score(&long));
}

#[test]
fn help_has_examples_whose_flags_exist_and_completions_know_every_command() {
    let script = quantmill("completions bash", &[], b"").stdout;
    for name in
        "run serve pull bench perplexity tokenize inspect convert vae check completions".split(' ')
    {
        let help = quantmill(&format!("{name} --help"), &[], b"").stdout;
        let (flags, examples) = help.split_once("Examples:\n").expect(name);
        for flag in examples.split_whitespace().filter(|word| word.starts_with("--")) {
            assert!(flags.contains(flag) && script.contains(flag), "{name} {flag}");
        }
        assert!(script.contains(&format!("quantmill,{name})")), "{name}");
    }
}

#[test]
fn failures_exit_1_and_wrong_usage_exits_2_with_the_cause() {
    for (line, code, words) in [
        ("run absent.gguf -p Hi", 1, "absent.gguf"),
        ("run llama/config.json -p Hi", 1, "no model"),
        ("run qwen3 -p Hi", 1, "tokenizer.json"),
        ("run llama --raw -p Hello --ctx 4", 1, "5 tokens, but the context holds 4; raise --ctx"),
        ("run llama -p Hi --ctx 999", 1, "more than the 256"),
        ("run llama -p Hi --memory 64K", 1, "weights 53 KiB"),
        ("run llama -p Hi --device cuda:99", 1, "not available"),
        ("bench llama pp512", 1, "more than the 256"),
        ("perplexity llama absent.txt", 1, "cannot read absent.txt"),
        ("perplexity llama llama/tokenizer_config.json", 1, "fewer than one chunk of 512"),
        ("run llama Hi -p Hi", 2, "cannot be used with"),
        ("run llama -p Hi --skill law", 1, "no skill `law`; it has none"),
        ("run llama -p Hi --lora absent", 1, "absent does not exist"),
        ("run llama -p Hi --lora a --lora b", 2, "takes one --lora"),
        ("run llama", 2, "the prompt is empty"),
        ("run llama -p Hi --top-p 2", 2, "top-p"),
        ("run llama -p Hi --device tpu", 2, "cuda[:N]"),
        ("run llama -p Hi --quant Q9", 2, "Q4_K"),
        ("run llama -p Hi --memory lots", 2, "such as 6G"),
        ("bench llama tg0", 2, "ppN or tgN"),
        ("perplexity llama text --ctx 8 --warmup 7", 2, "nothing to score"),
        ("check nonsense", 2, "no case"),
    ] {
        let outcome = quantmill(line, &[], b"");
        assert_eq!((outcome.code, &*outcome.stdout), (code, ""), "{line}: {}", outcome.stderr);
        assert!(outcome.stderr.contains(words), "{line}: {}", outcome.stderr);
    }
}
