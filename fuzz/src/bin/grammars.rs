//! A constraint, and then a reply that takes any token that its masks allow.

#![no_main]

use std::sync::LazyLock;

use quantmill_fuzz::fixtures::Outcome;
use quantmill_text::reply::{ChatFormat, GrammarCompiler};
use quantmill_text::{Constraint, ReplyOptions, ReplySpec, ToolChoice};
use serde_json::{Value, json};

/// Each token before it is one byte.
const END: u32 = 256;
const MAX_TOKENS: usize = 48;

static COMPILER: LazyLock<GrammarCompiler> = LazyLock::new(|| {
    let bytes = Vec::from_iter(0..=u8::MAX);
    GrammarCompiler::new(bytes.chunks(1).chain([&[][..]]), &[END]).unwrap()
});

fn spec(kind: &str, body: &str, rng: &mut fastrand::Rng) -> Outcome<ReplySpec> {
    let constraint = match kind {
        "tool" => {
            let function = json!({ "name": "f", "parameters": body.parse::<Value>()? });
            let tools = [json!({ "type": "function", "function": function })];
            let options = ReplyOptions { tool_choice: ToolChoice::Required, ..Default::default() };
            let format = rng.choice(Vec::from_iter(ChatFormat::all())).unwrap();
            return Ok(ReplySpec::message(format, "</think>", &tools, &options)?);
        }
        "schema" | "loose" => Constraint::Json { schema: body.parse()?, strict: kind == "schema" },
        "regex" => Constraint::Regex(body.into()),
        "choice" => Constraint::Choice(serde_json::from_str(body)?),
        "grammar" => Constraint::Grammar(body.into()),
        _ => return Err("no such kind".into()),
    };
    Ok(ReplySpec::completion(Some(constraint), Default::default()))
}

fn reply(kind: &str, body: &[u8]) -> Outcome {
    let mut rng = fastrand::Rng::with_seed(body.iter().copied().map(u64::from).sum());
    let mut guide = COMPILER.guide(&spec(kind, str::from_utf8(body)?, &mut rng)?)?;
    for _ in 0..MAX_TOKENS {
        let mask = guide.mask()?;
        let allowed = (0..END).filter(|token| mask[*token as usize / 32] >> (token % 32) & 1 == 1);
        let Some(token) = rng.choice(Vec::from_iter(allowed)) else { break };
        guide.advance(token)?;
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = quantmill_fuzz::split(input).map(|(kind, body)| reply(kind, body));
});
libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    quantmill_fuzz::json::mutate(data, size, max_size, seed)
});
