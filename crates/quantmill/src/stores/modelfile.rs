//! What an ollama model's Modelfile has set. Its template is in Go's syntax, so the GGUF file's own
//! serves instead.

use std::path::PathBuf;

use quantmill_engine::{EngineBuilder, SamplingOptions};
use quantmill_files::{read_json, read_text};
use serde_json::{Map, Value, from_value, json};

use crate::Result;

/// The parameters that size and place a model, which the options of loading do here.
const OF_LOADING: [&str; 9] = [
    "num_ctx",
    "num_batch",
    "num_gpu",
    "num_thread",
    "num_keep",
    "main_gpu",
    "low_vram",
    "use_mmap",
    "use_mlock",
];

/// The layers of a model that hold it.
#[derive(Clone, Debug, Default)]
pub struct Modelfile {
    pub system: Option<PathBuf>,
    pub parameters: Option<PathBuf>,
    pub has_messages: bool,
}

impl Modelfile {
    /// Its settings take the place of those in the model's own file. What is not used gets a warning.
    pub fn apply_to(&self, builder: &mut EngineBuilder) -> Result<()> {
        let system = self.system.as_deref().map(read_text).transpose()?;
        builder.system = system.filter(|text| !text.is_empty());
        if let Some(path) = &self.parameters {
            let sampling = sampling(read_json(path)?, &mut builder.warnings);
            builder.sampling = sampling.or(&builder.sampling);
        }
        if self.has_messages {
            builder.warnings.push("the Modelfile's messages are not used".into());
        }
        Ok(())
    }
}

fn sampling(parameters: Map<String, Value>, warnings: &mut Vec<String>) -> SamplingOptions {
    let mut options = SamplingOptions::default();
    for (name, value) in parameters {
        let (mut one, number) = (SamplingOptions::default(), value.as_f64().map(|it| it as f32));
        let stated = |name: &str| SamplingOptions::stated_in(&json!({ name: value }), &mut vec![]);
        match &*name {
            "temperature" | "top_k" | "top_p" | "min_p" => one = stated(&name),
            "repeat_penalty" => one = stated("repetition_penalty"),
            "repeat_last_n" => one = stated("penalty_last_n"),
            "presence_penalty" => one.presence_penalty = number,
            "frequency_penalty" => one.frequency_penalty = number,
            "stop" => one.stop = from_value(value.clone()).unwrap_or_default(),
            name if OF_LOADING.contains(&name) => continue,
            _ => {}
        }
        one.stop.retain(|text| !text.is_empty());
        if one == SamplingOptions::default() || one.problem().is_some() {
            warnings.push(format!("the Modelfile's `{name}`, {value}, is not used"));
        } else {
            options = options.or(&one);
        }
    }
    let usual_window = options.repetition_penalty.map(|_| SamplingOptions::REPEAT_PENALTY_WINDOW);
    SamplingOptions { repetition_window: options.repetition_window.or(usual_window), ..options }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_parameter_is_used_or_warned_of() {
        let given = json!({
            "temperature": 0.5, "top_k": 20, "repeat_penalty": 1.25, "presence_penalty": 1.5,
            "stop": ["<|eot_id|>"], "num_ctx": 8192, "mirostat": 2, "top_p": 7, "min_p": "low",
        });
        let mut warnings = vec![];
        let expected = SamplingOptions {
            temperature: Some(0.5),
            top_k: Some(20),
            repetition_penalty: Some(1.25),
            repetition_window: Some(64),
            presence_penalty: Some(1.5),
            stop: vec!["<|eot_id|>".into()],
            ..SamplingOptions::default()
        };
        assert_eq!(sampling(from_value(given).unwrap(), &mut warnings), expected);
        let named = Vec::from_iter(warnings.iter().filter_map(|it| it.split('`').nth(1)));
        assert_eq!(named, ["mirostat", "top_p", "min_p"]);
    }
}
