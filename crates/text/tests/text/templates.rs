//! The goldens come from transformers, through tools/fixtures/template_goldens.py.

use std::time::{Duration, SystemTime};

use quantmill_text::{Chat, Error, Result, Template};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

fn chats() -> Map<String, Value> {
    serde_json::from_str(include_str!("../data/chats.json")).unwrap()
}

fn render(source: &str, chat: &Value) -> Result<String> {
    let mut chat = serde_json::from_value::<Chat>(chat.clone()).unwrap();
    chat.variables
        .extend([("bos_token".into(), "<s>".into()), ("eos_token".into(), "</s>".into())]);
    let march_7_2025 = SystemTime::UNIX_EPOCH + Duration::from_secs(1_741_338_301);
    Template::new(source)?.at(march_7_2025)?.render(&chat)
}

fn digest(text: &str) -> String {
    format!("{:x}", Sha256::digest(text))[..8].into()
}

#[test]
fn published_templates_give_the_bytes_or_the_refusal_of_transformers() {
    let Some(folder) = crate::corpus("templates") else { return };
    let mut wrong = vec![];
    for line in include_str!("../data/digests.txt").lines() {
        let (name, expected) = line.split_once(' ').unwrap();
        let source = std::fs::read_to_string(folder.join(format!("{name}.jinja"))).unwrap();
        assert_eq!(expected.split(' ').count(), chats().len());
        for ((case, chat), expected) in chats().iter().zip(expected.split(' ')) {
            let result = render(&source, chat);
            let found = match &result {
                Ok(text) => digest(text),
                Err(Error::Refused(message)) => format!("refused:{}", digest(message)),
                Err(_) => "failed".into(),
            };
            if found != expected {
                wrong.push(format!("{name}, {case}: expected {expected}, found {result:?}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{} differ:\n{}", wrong.len(), wrong.join("\n"));
}

#[test]
fn jinja_behaves_as_in_python() {
    let snippets: Map<_, _> = serde_json::from_str(include_str!("../data/snippets.json")).unwrap();
    for (source, expected) in snippets {
        assert_eq!(render(&source, &chats()["tool call"]).unwrap(), expected, "{source}");
    }
}

#[test]
fn arguments_sent_as_text_reach_the_template_as_an_object() {
    let source = "{{ messages[0].tool_calls[0].function.arguments | tojson }}";
    for (arguments, expected) in [(r#"{"b":1,"a":2}"#, r#"{"b": 1, "a": 2}"#), ("{", r#""{""#)] {
        let calls = json!([{ "function": { "arguments": arguments } }]);
        let chat = json!({ "messages": [{ "role": "assistant", "tool_calls": calls }] });
        assert_eq!(render(source, &chat).unwrap(), expected);
    }
}

#[test]
fn a_template_that_would_exhaust_the_machine_meets_a_limit() {
    let repeated = |step: &str, end: &str| {
        let body = format!("{{% for _ in range(300) %}}{{% set n.x = {step} %}}{{% endfor %}}");
        format!("{{% set n = namespace(x='aa') %}}{body}{{{{ {end} }}}}")
    };
    let nesting = |rounds: usize, end: &str| {
        let step = format!("{{% set n.x = {}n.x{} %}}", "[".repeat(60), "]".repeat(60));
        let body = format!("{{% for _ in range({rounds}) %}}{step}{{% endfor %}}");
        format!("{{% set n = namespace(x=1) %}}{body}{{{{ {end} }}}}")
    };
    for (source, expected) in [
        (repeated("[n.x, n.x] if loop.index < 60 else n.x", "n.x"), "steps of work"),
        (repeated("[n.x, n.x] if loop.index < 60 else n.x", "n.x | tojson"), "steps of work"),
        (repeated("n.x | replace('a', n.x)", "1"), "steps of work"),
        (repeated("[n.x]", "n.x ~ ''"), "more than 200 deep"),
        (repeated("n", "n.x"), "more than 200 deep"),
        (nesting(99_999, "1"), "more than 200 deep"),
        (repeated(&format!("[n.x]{}", "|zip".repeat(100)), "1"), "more than 200 deep"),
        ("{% set x = [[x]] %}".repeat(2000), "assignments"),
        (format!("{{% if a %}}{}{{% endif %}}", "{% elif a %}".repeat(20_000)), "256 `elif`"),
        ("{{ range(99999) | join('a' * 999999) }}".into(), "steps of work"),
        ("{{ '{:99999999999}'.format(1) }}".into(), "steps of work"),
        ("{{ [1] | tojson(indent=99999) }}".into(), "over 16 bytes"),
        (format!("{{{{ 1{} }}}}", "+1".repeat(60_000)), "over 1000 words"),
        ("a".repeat(300_000), "limit of 262144"),
    ] {
        let error = render(&source, &json!({})).unwrap_err().to_string();
        assert!(error.contains(expected), "{source:.80}: {error}");
    }
    assert_eq!(render(&format!("{{{{ 1{} }}}}", "~1".repeat(499)), &json!({})).unwrap().len(), 500);
}

#[test]
fn the_deepest_value_that_a_template_can_make_fits_its_stack() {
    // A recursion that wraps its argument in 315,000 lists, and then hashes it.
    let steps = format!("{{% set x = {}x{} %}}", "[".repeat(50), "]".repeat(50)).repeat(90);
    let body = "{{ f(x, n - 1) if n else {x: 1} | length ~ raise_exception('hashed') }}";
    let source = format!("{{% macro f(x, n) %}}{steps}{body}{{% endmacro %}}{{{{ f(1, 69) }}}}");
    let error = render(&source, &long_chat(501)).unwrap_err().to_string();
    assert!(error.contains("hashed"), "{error}");
}

fn long_chat(count: usize) -> Value {
    let role = |index: usize| ["user", "assistant"][index % 2];
    let message = |index| json!({ "role": role(index), "content": "Some text.".repeat(20) });
    json!({ "messages": Value::from_iter((0..count).map(message)) })
}

#[test]
fn published_templates_give_the_bytes_of_transformers_for_a_long_chat() {
    let Some(folder) = crate::corpus("templates") else { return };
    for line in include_str!("../data/long_digests.txt").lines() {
        let (name, expected) = line.split_once(' ').unwrap();
        let source = std::fs::read_to_string(folder.join(format!("{name}.jinja"))).unwrap();
        let found = match render(&source, &long_chat(2001)) {
            Ok(text) => digest(&text),
            Err(error) if expected == "failed" && !error.to_string().contains("limit") => continue,
            Err(error) => error.to_string(),
        };
        assert_eq!(found, expected, "{name}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn long_chats_render_within_4_gib_of_address_space() {
    if crate::corpus("templates").is_none() {
        return;
    }
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", "ulimit -v 4194304 && exec \"$0\" for_a_long_chat"]);
    let output = shell.arg(std::env::current_exe().unwrap()).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 2 passed"), "{report}");
}

#[test]
fn the_fuel_of_a_long_chat_cannot_be_spent_on_nesting() {
    for step in ["[n.x]", "{'a': n.x}"] {
        let body = format!("{{% for _ in range(99999) %}}{{% set n.x = {step} %}}{{% endfor %}}");
        let source = format!("{{% set n = namespace(x=[1]) %}}{}", body.repeat(20));
        let error = render(&source, &long_chat(501)).unwrap_err().to_string();
        assert!(error.contains("more than 200 deep"), "{step}: {error}");
    }
}

#[test]
fn a_faulty_template_is_an_error() {
    for (source, expected) in [
        ("{{ raise_exception('No system role') }}", "refuses this conversation: No system role"),
        ("{% if %}", "syntax error"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "limit of 2000000",
        ),
        ("{{ missing | tojson }}", "no JSON form"),
    ] {
        let error = render(source, &json!({})).unwrap_err().to_string();
        assert!(error.contains(expected), "{source}: {error}");
    }
}
