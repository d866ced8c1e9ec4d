//! Refuses a model that cannot run before its weights are fetched. A model that does not name its
//! architecture here is left for the loader to judge.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use quantmill_models::{architectures, decoder_type, is_supported};

/// Writers put the architecture first, ahead of a vocabulary of many megabytes.
pub const GGUF_START_BYTES: u64 = 64 << 10;

/// The key's length, the key, and the tag of a string.
const GGUF_KEY: &[u8] = b"\x14\0\0\0\0\0\0\0general.architecture\x08\0\0\0";

pub fn check_config(path: &Path, model: &str) -> Result<()> {
    let config: serde_json::Value = quantmill_files::read_json(path)?;
    if let Err(error) = quantmill_files::check_quantisation(&config) {
        bail!("{model} was not downloaded: {error}");
    }
    let known = architectures().map(|(model_type, _)| model_type).collect();
    config["model_type"]
        .as_str()
        .map_or(Ok(()), |name| check(decoder_type(&config, name), known, model))
}

pub fn check_gguf(start: &[u8], model: &str) -> Result<()> {
    let known = architectures().map(|(_, gguf)| gguf).collect();
    gguf_architecture(start).map_or(Ok(()), |name| check(name, known, model))
}

fn gguf_architecture(start: &[u8]) -> Option<&str> {
    let key_at = start.windows(GGUF_KEY.len()).position(|window| window == GGUF_KEY)?;
    let (length, rest) = start[key_at + GGUF_KEY.len()..].split_first_chunk()?;
    str::from_utf8(rest.get(..u64::from_le_bytes(*length).try_into().ok()?)?).ok()
}

fn check(name: &str, known: BTreeSet<&str>, model: &str) -> Result<()> {
    ensure!(
        is_supported(name),
        "{model} has the architecture `{name}`, so its weights were not downloaded; these are \
         supported: {}",
        Vec::from_iter(known).join(", ")
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn an_unknown_quantisation_is_refused_by_name() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let config = r#"{"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}"#;
        fs::write(&file, config).unwrap();
        let error = check_config(file.path(), "a/b").unwrap_err().to_string();
        assert!(error.contains("a/b was not downloaded") && error.contains("hqq"), "{error}");
    }

    #[test]
    fn every_fixture_of_a_family_passes_with_its_wrapper_or_as_gguf() {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
        let mut names = BTreeSet::new();
        let folders = [fixtures.join("vision"), fixtures].map(|it| fs::read_dir(it).unwrap());
        for folder in folders.into_iter().flatten().map(|entry| entry.unwrap().path()) {
            let Ok(gguf) = fs::read(folder.join("model.gguf")) else { continue };
            check_config(&folder.join("config.json"), "a/b").unwrap();
            check_gguf(&gguf, "a/b").unwrap();
            names.insert(gguf_architecture(&gguf).unwrap().to_owned());
        }
        assert!(names.remove("nemotron_h_moe"));
        assert_eq!(names, architectures().map(|(_, gguf)| gguf.to_owned()).collect());
    }
}
