//! What becomes of the fields that no parser has read.
//!
//! Clients send the options of many servers at once, mostly at values that do nothing. So a request
//! is refused only for a field that we know would change the answer. All others are ignored, and
//! named in the log.

use serde_json::Value;

use super::fields::Fields;
use crate::error::{Error, Result};

/// Options of other servers that we lack, each with the values at which it changes nothing. Options
/// that only tune one of these, such as `mirostat_tau`, need no row.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    // OpenAI
    ("audio", &[]),
    ("background", &["false"]),
    ("best_of", &["1"]),
    ("conversation", &[]),
    ("echo", &["false"]),
    ("function_call", &[r#""none""#, r#""auto""#]),
    ("functions", &["[]"]),
    ("logprobs", &["false", "0"]),
    ("modalities", &[r#"["text"]"#]),
    ("n", &["1"]),
    ("prompt", &[r#""""#]),
    ("suffix", &[r#""""#]),
    ("top_logprobs", &["0"]),
    ("verbosity", &[r#""medium""#]),
    // llama.cpp
    ("adaptive_target", &["-1", "-0.01"]),
    ("dynatemp_range", &["0"]),
    ("grammar_lazy", &["false"]),
    ("lora", &["[]"]),
    ("min_keep", &["0", "1"]),
    ("mirostat", &["0"]),
    ("n_cmpl", &["1"]),
    ("n_probs", &["0"]),
    ("reasoning_budget_tokens", &["-1"]),
    ("tfs_z", &["1"]),
    ("top_n_sigma", &["0", "-1"]),
    ("typical_p", &["1"]),
    ("xtc_probability", &["0"]),
    // vLLM
    ("allowed_token_ids", &["[]"]),
    ("bad_words", &["[]"]),
    ("chat_template", &[]),
    ("documents", &["[]"]),
    ("include_stop_str_in_output", &["false"]),
    ("logits_processors", &["[]"]),
    ("prompt_embeds", &[]),
    ("prompt_logprobs", &[]),
    ("skip_special_tokens", &["true"]),
    ("structured_outputs.structural_tag", &[]),
    ("thinking_token_budget", &["-1"]),
    ("truncate_prompt_tokens", &[]),
    ("use_beam_search", &["false"]),
    // The samplers of further back ends, which SillyTavern sends to all
    ("ban_eos_token", &["false"]),
    ("banned_strings", &["[]"]),
    ("dynamic_temperature", &["false"]),
    ("epsilon_cutoff", &["0"]),
    ("eta_cutoff", &["0"]),
    ("guidance_scale", &["1"]),
    ("mirostat_mode", &["0"]),
    ("no_repeat_ngram_size", &["0"]),
    ("num_beams", &["1"]),
    ("penalty_alpha", &["0"]),
    ("smoothing_factor", &["0"]),
    ("tfs", &["1"]),
    ("top_a", &["0"]),
    ("typical", &["1"]),
];

/// Collects what a request asks for in vain.
#[derive(Default)]
pub struct Leftovers {
    /// The names of what has no effect.
    pub ignored: Vec<String>,
    /// The fields that the request cannot do without, each with its problem.
    refused: Vec<(String, String)>,
}

impl Leftovers {
    pub fn ignore(&mut self, name: String) {
        // The log shows no more than this.
        if self.ignored.len() < 64 && !self.ignored.contains(&name) {
            self.ignored.push(name);
        }
    }

    pub fn refuse(&mut self, name: String, problem: &str) {
        if self.refused.iter().all(|(earlier, _)| *earlier != name) {
            self.refused.push((name, problem.into()));
        }
    }

    /// Judges the fields of an object that have not been read.
    pub fn add(&mut self, fields: &Fields) {
        for (name, value) in fields.rest() {
            match UNSUPPORTED.iter().find(|(known, _)| *known == name) {
                None => self.ignore(name),
                Some((_, neutral)) if neutral.iter().any(|it| is_same(it, value.get())) => {}
                Some((_, [])) => self.refuse(name, "it is not supported"),
                Some((_, [neutral, ..])) => {
                    self.refuse(name, &format!("only {neutral} is supported"))
                }
            }
        }
    }

    /// Names all refused fields at once, so that a user need not find them one by one.
    pub fn check(&self) -> Result<()> {
        let Some(((name, problem), others)) = self.refused.split_first() else { return Ok(()) };
        let others = others.iter().map(|(name, problem)| format!("; `{name}`: {problem}"));
        let problems = problem.clone() + &others.collect::<String>();
        Err(Error::in_field(name, problems).with_code("unsupported_parameter"))
    }
}

fn is_same(neutral: &str, given: &str) -> bool {
    let parse = |json| serde_json::from_str::<Value>(json).ok();
    let (neutral, given) = (parse(neutral).unwrap_or_default(), parse(given).unwrap_or_default());
    neutral == given || neutral.is_number() && neutral.as_f64() == given.as_f64()
}
