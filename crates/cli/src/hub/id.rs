//! Hub ids, and the files that each one stands for.

use anyhow::{Result, bail, ensure};

use super::Need;

/// What a repository of GGUF files gives when no type is asked for.
const DEFAULT_TYPE: &str = "Q4_K_M";

/// What a checkpoint needs beside its weights, where it has them.
const SMALL_FILES: &[&str] = &[
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "model.safetensors.index.json",
    "tokenizer.json",
];

const PEFT_FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];

/// `owner/name`, `owner/name:TYPE` or `owner/name/FILE`.
pub struct Id {
    pub repository: String,
    part: Part,
}

enum Part {
    Whole,
    Type(String),
    File(String),
}

/// The files to download, and the path among them to open: empty for the folder itself.
#[derive(Debug, PartialEq)]
pub struct Choice {
    pub files: Vec<String>,
    pub entry: String,
}

impl Id {
    pub fn parse(text: &str) -> Option<Self> {
        let (owner, rest) = text.split_once('/')?;
        let (name, part) = match (rest.split_once('/'), rest.split_once(':')) {
            (Some((name, file)), _) => (name, Part::File(file.into())),
            (_, Some((name, kind))) => (name, Part::Type(kind.into())),
            // Far more likely a mistyped path than a repository.
            _ if [".gguf", ".safetensors", ".cmf"].iter().any(|end| rest.ends_with(end)) => {
                return None;
            }
            _ => (rest, Part::Whole),
        };
        (is_name(owner) && is_name(name))
            .then(|| Self { repository: format!("{owner}/{name}"), part })
    }

    /// Picks from the repository's `files`.
    pub fn choose(&self, files: &[String], need: Need) -> Result<Choice> {
        let has = |name: &str| files.iter().any(|file| file == name);
        let weights = checkpoint_weights(files);
        let is_checkpoint = !weights.is_empty() || need == Need::Tokenizer;
        let first = match &self.part {
            Part::Whole if need == Need::Autoencoder => return self.autoencoder(files),
            Part::Whole if need == Need::Adapter && has(PEFT_FILES[0]) => {
                let (name, weights) = (&self.repository, PEFT_FILES[1]);
                ensure!(has(weights), "{name} has no {weights}; pickled adapters are not read");
                return Ok(Choice {
                    files: PEFT_FILES.map(String::from).into(),
                    entry: String::new(),
                });
            }
            Part::Whole if is_checkpoint && need != Need::Adapter && has("tokenizer.json") => {
                let small = SMALL_FILES.iter().filter(|name| has(name)).map(|&name| name.into());
                let weights = weights.into_iter().filter(|_| need == Need::Model);
                return Ok(Choice { files: small.chain(weights).collect(), entry: String::new() });
            }
            Part::Whole => self.of_type(files, None)?,
            Part::Type(kind) => self.of_type(files, Some(kind))?,
            Part::File(file) => file,
        };
        let files = shards(first);
        for file in &files {
            ensure!(has(file), "{} has no file {file}", self.repository);
        }
        let config = match need {
            Need::Autoencoder => Some("config.json"),
            Need::Adapter => Some(PEFT_FILES[0]).filter(|_| first.ends_with(".safetensors")),
            Need::Model | Need::Tokenizer => None,
        };
        let folder = first.trim_end_matches(|char| char != '/');
        let config = config.map(|name| format!("{folder}{name}")).filter(|config| has(config));
        Ok(Choice { files: files.into_iter().chain(config).collect(), entry: first.into() })
    }

    /// A pipeline's `vae` folder, or else the top of the repository. Variants such as `.fp16` are
    /// taken only if there is nothing else.
    fn autoencoder(&self, files: &[String]) -> Result<Choice> {
        let folder = if files.iter().any(|file| file.starts_with("vae/")) { "vae/" } else { "" };
        let names = files
            .iter()
            .filter_map(|file| file.strip_prefix(folder))
            .filter(|name| !name.contains('/'));
        let all: Vec<_> = names.clone().filter(|name| name.ends_with(".safetensors")).collect();
        let is_usual = |name: &&str| {
            name.starts_with("diffusion_pytorch_model") && name.matches('.').count() == 1
        };
        let weights = match Vec::from_iter(all.iter().copied().filter(is_usual)) {
            usual if !usual.is_empty() => usual,
            _ if all.len() == 1 => all,
            _ => {
                bail!("{0} has no diffusers autoencoder; name a file, as {0}/FILE", self.repository)
            }
        };
        let small = names.filter(|name| {
            ["config.json", "diffusion_pytorch_model.safetensors.index.json"].contains(name)
        });
        let files = small.chain(weights).map(|name| format!("{folder}{name}")).collect();
        Ok(Choice { files, entry: String::new() })
    }

    fn of_type<'a>(&self, files: &'a [String], kind: Option<&str>) -> Result<&'a str> {
        let is_model = |file: &&str| {
            (file.ends_with(".gguf") || file.ends_with(".cmf")) && !file.contains("mmproj")
        };
        let is_first = |file: &&str| shards(file)[0] == *file;
        let models =
            files.iter().map(String::as_str).filter(is_model).filter(is_first).collect::<Vec<_>>();
        let wanted = kind.unwrap_or(DEFAULT_TYPE);
        let names_type = |file: &&str| {
            let ending = stem(file).to_uppercase();
            let before = ending.strip_suffix(&wanted.to_uppercase());
            before.is_some_and(|before| before.is_empty() || before.ends_with(['-', '.', '_', '/']))
        };
        let (name, matching) = (&self.repository, models.iter().copied().filter(names_type));
        match (&matching.collect::<Vec<_>>()[..], &models[..]) {
            ([only], _) => Ok(only),
            (_, [only]) if kind.is_none() => Ok(only),
            (_, []) => bail!("{name} has no GGUF file, nor safetensors with a tokenizer.json"),
            ([], all) => bail!("{name} has no {wanted} file; it has {}", all.join(", ")),
            (several, _) => {
                bail!("{name} has several {wanted} files; name one of {}", several.join(", "))
            }
        }
    }
}

/// Whether `name` is safe as one component of a URL or a path.
pub fn is_name(name: &str) -> bool {
    name.starts_with(|char: char| char.is_ascii_alphanumeric() || char == '_')
        && name.chars().all(|char| char.is_ascii_alphanumeric() || "-_.".contains(char))
}

/// Some repositories hold the same weights a second time, under other names.
fn checkpoint_weights(files: &[String]) -> Vec<String> {
    let is_weights = |file: &&String| file.starts_with("model") && file.ends_with(".safetensors");
    files.iter().filter(is_weights).filter(|file| !file.contains('/')).cloned().collect()
}

/// Splits `NAME-00001-of-00003.gguf` into its name and its count.
fn split_name(file: &str) -> Option<(&str, u16)> {
    let (rest, count) =
        file.strip_suffix(".gguf").or(file.strip_suffix(".cmf"))?.rsplit_once("-of-")?;
    Some((rest.rsplit_once('-')?.0, count.parse().ok().filter(|&count| count > 0)?))
}

fn stem(file: &str) -> &str {
    split_name(file)
        .map_or(file.trim_end_matches(".gguf").trim_end_matches(".cmf"), |(name, _)| name)
}

/// All the files of the model that `file` is a part of.
fn shards(file: &str) -> Vec<String> {
    let Some((name, count)) = split_name(file) else { return vec![file.into()] };
    let ending = file.rsplit('.').next().unwrap_or_default();
    (1..=count).map(|shard| format!("{name}-{shard:05}-of-{count:05}.{ending}")).collect()
}

#[cfg(test)]
mod tests {
    use super::{Id, Need};

    #[test]
    fn autoencoders_adapters_and_cmf_shards_bring_the_files_that_they_need() {
        let (usual, shards) = (
            "diffusion_pytorch_model.safetensors",
            "m-q8-00001-of-00002.cmf m-q8-00002-of-00002.cmf",
        );
        let (nested, top) =
            (format!("vae/config.json vae/{usual}"), format!("config.json {usual}"));
        for (id, need, chosen, others) in [
            (
                "a/b",
                Need::Autoencoder,
                &*nested,
                "unet/config.json vae/diffusion_pytorch_model.fp16.safetensors",
            ),
            ("a/b", Need::Autoencoder, &top, "sdxl_vae.safetensors"),
            ("a/b", Need::Autoencoder, "ae.safetensors", "README.md"),
            (
                "a/b/x/ae.safetensors",
                Need::Autoencoder,
                "x/ae.safetensors x/config.json",
                "config.json",
            ),
            (
                "a/b",
                Need::Adapter,
                "adapter_config.json adapter_model.safetensors",
                "tokenizer.json",
            ),
            ("a/b", Need::Adapter, "sql-f16.gguf", "README.md"),
            (
                "a/b/last/adapter_model.safetensors",
                Need::Adapter,
                "last/adapter_model.safetensors last/adapter_config.json",
                "adapter_config.json",
            ),
            ("a/b:q8", Need::Model, shards, "m-q4.cmf"),
        ] {
            let files: Vec<_> =
                chosen.split(' ').chain(others.split(' ')).map(String::from).collect();
            assert_eq!(
                Id::parse(id).unwrap().choose(&files, need).unwrap().files.join(" "),
                chosen
            );
        }
    }
}
