//! Fill-in-the-middle prompts, laid out as llama.cpp lays them out.
//!
//! The layout is that of Qwen2.5-Coder (arXiv 2409.12186): the repository's name, other files, and
//! then `PREFIX prefix SUFFIX suffix MIDDLE`.

use super::Tokenizer;
use crate::{Error, Result};

/// A gap in a file, and the text around it. Spellings of control tokens within it stay text.
#[derive(Clone, Debug, Default)]
pub struct Infill {
    /// The text before the gap.
    pub prefix: String,
    /// The text after the gap.
    pub suffix: String,
    /// The end of the prefix, which is tokenised apart from it. Editors put the current line here.
    pub prompt: String,
    /// The names and texts of other files.
    pub extra: Vec<(String, String)>,
}

/// A token of the layout.
pub struct Role {
    /// Its names in the GGUF key `tokenizer.ggml.NAME_token_id`.
    pub keys: &'static [&'static str],
    /// How vocabularies spell it, for files that do not declare it.
    spellings: &'static str,
}

/// The prefix, the suffix, the middle, the repository and the file separator.
pub const ROLES: [Role; 5] = [
    Role {
        keys: &["fim_pre", "prefix"],
        spellings: "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> \
                    <|code_prefix|> <|prefix|> <|plamo:fim_prefix|>",
    },
    Role {
        keys: &["fim_suf", "suffix"],
        spellings: "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> \
                    <|code_suffix|> <|suffix|> <|plamo:fim_suffix|>",
    },
    Role {
        keys: &["fim_mid", "middle"],
        spellings: "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> \
                    <|code_middle|> <|middle|> <|plamo:fim_middle|>",
    },
    Role {
        keys: &["fim_rep"],
        spellings: "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    },
    Role { keys: &["fim_sep"], spellings: "<|file_sep|> <|plamo:file_separator|>" },
];

impl Tokenizer {
    /// The prompt for filling a gap. Nothing is cut to fit: a prompt that is far longer than
    /// `limit` tokens is refused before it is tokenised whole.
    pub fn encode_infill(&self, infill: &Infill, limit: usize) -> Result<Vec<u32>> {
        let token = |role: usize| {
            let mut spellings = ROLES[role].spellings.split(' ');
            self.declared.infill[role]
                .or_else(|| spellings.find_map(|it| self.pipeline.token_to_id(it)))
        };
        let [Some(prefix), Some(suffix), Some(middle), repository, separator] =
            std::array::from_fn(token)
        else {
            return Err(Error::NoInfill);
        };

        // Each part is an optional token and the text after it.
        let mut parts: Vec<(Option<u32>, String)> = vec![];
        parts.extend(repository.map(|_| (repository, "myproject\n".into())));
        for (name, text) in &infill.extra {
            let heading =
                separator.map_or("\n\n--- snippet ---\n\n".into(), |_| format!("{name}\n"));
            parts.extend([(separator, heading), (None, text.clone())]);
        }
        parts.extend(separator.map(|_| (separator, "filename\n".into())));
        parts.extend([
            (self.bos(), String::new()),
            (Some(prefix), infill.prefix.clone()),
            (None, infill.prompt.clone()),
            (Some(suffix), infill.suffix.clone()),
            (Some(middle), String::new()),
        ]);
        self.check_length(
            &parts.iter().map(|(_, text)| text.as_str()).collect::<String>(),
            None,
            limit,
        )?;
        let mut ids = vec![];
        for (token, text) in parts {
            ids.extend(token);
            ids.extend(self.encode_plain(&text)?);
        }
        Ok(ids)
    }
}
