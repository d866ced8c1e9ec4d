//! How text is cut into words, by the name that a GGUF file gives in `tokenizer.ggml.pre`.
//!
//! The names and settings are llama.cpp's. Where it has rewritten a pattern for its regex engine,
//! the one here is the model's own.

use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{
    OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, PreTokenizerWrapper,
    SplitDelimiterBehavior,
};

use super::damaged;
use super::patterns::*;
use crate::{Error, Result};

/// A pre-tokenizer, and the tokenizer settings that llama.cpp ties to its names.
pub struct PreTokenizerSpec {
    /// Its values of `tokenizer.ggml.pre`. An export uses the first.
    pub names: &'static [&'static str],
    /// The patterns, applied in turn. Each splits the words from the one before.
    patterns: &'static [&'static str],
    /// Whether a word that is a token is taken whole, as in tiktoken.
    pub ignore_merges: bool,
    /// Whether a sequence starts with the BOS token, unless the file says otherwise.
    pub adds_bos: bool,
    /// Whether text is normalised to NFC, unless the file says otherwise. This follows the model's
    /// tokenizer class in transformers, since older files do not record it.
    pub nfc: bool,
}

const fn spec(
    names: &'static [&'static str],
    patterns: &'static [&'static str],
) -> PreTokenizerSpec {
    PreTokenizerSpec { names, patterns, ignore_merges: false, adds_bos: false, nfc: false }
}

pub const SPECS: &[PreTokenizerSpec] = &[
    spec(&["gpt-2", "phi-2", "jais", "gigachat", "exaone4", "mellum", "a.x-4.0"], &[GPT2]),
    spec(&["trillion", "granite-docling", "modern-bert", "roberta-bpe"], &[GPT2]),
    spec(
        &["jina-es", "jina-de", "jina-v1-en", "jina-v2-es", "jina-v2-de", "jina-v2-code"],
        &[GPT2],
    ),
    spec(&["mpt", "olmo"], &[GPT2]).nfc(),
    spec(
        &["starcoder", "refact", "smollm", "codeshell", "exaone", "minerva-7b", "mellum2"],
        &[DIGIT, GPT2],
    ),
    spec(&["command-r"], &[DIGIT, GPT2]).nfc(),
    spec(
        &[
            "llama-bpe",
            "llama3",
            "llama-v3",
            "falcon3",
            "falcon-h1",
            "lfm2",
            "midm-2.0",
            "jina-v5-nano",
        ],
        &[LLAMA3],
    )
    .ignore_merges()
    .adds_bos(),
    spec(&["dbrx", "smaug-bpe", "chatglm-bpe"], &[LLAMA3]),
    spec(&["glm4", "glm5"], &[LLAMA3]).ignore_merges(),
    spec(&["qwen2", "deepseek-r1-qwen"], &[QWEN2]).nfc(),
    spec(
        &["stablelm2", "megrez", "hunyuan", "kormo", "f2llmv2", "domyn-edge", "solar-open"],
        &[QWEN2],
    ),
    spec(&["grok-2", "bailingmoe", "bailingmoe2", "llada-moe"], &[QWEN2]),
    spec(&["qwen35"], &[QWEN35]).nfc(),
    spec(&["tekken", "pixtral"], &[TEKKEN]).ignore_merges().adds_bos(),
    spec(&["tekken-num3"], &[TEKKEN_THOUSANDS]).ignore_merges().adds_bos(),
    spec(&["gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2"], &[GPT4O]),
    spec(&["granite-embed-multi-97m", "inkling2"], &[GPT4O]).ignore_merges(),
    spec(&["tiny_aya", "cohere2moe"], &[r"\d{1,3}(?=(?:\d{3})*\b)", GPT4O]),
    spec(&["falcon"], &[r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9][0-9][0-9]"]),
    spec(&["deepseek-coder"], &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_SCRIPTS, DIGIT]),
    spec(
        &["deepseek-llm"],
        &[r"[\r\n]", DEEPSEEK_LETTERS, DEEPSEEK_PUNCTUATION, r"\s+$", DEEPSEEK_SCRIPTS, r"\p{N}+"],
    ),
    spec(
        &["deepseek-v3", "hunyuan-dense", "joyai-llm", "hy_v4"],
        &[THREE_DIGITS, HAN_AND_KANA, DEEPSEEK3],
    ),
    spec(&["seed-coder"], &[SEED_CODER]),
    spec(&["bloom", "poro-chat", "gpt3-finnish"], &[BLOOM]),
    spec(&["viking"], &[BLOOM, DIGIT]),
    spec(&["minicpm5"], &[THREE_DIGITS, MINICPM5]).ignore_merges(),
    spec(&["youtu"], &[YOUTU_SCRIPTS, YOUTU]).ignore_merges(),
    spec(&["flint"], &[THREE_DIGITS, HAN_AND_KANA, FLINT]),
    spec(&["spark2_5"], &[THREE_DIGITS, HAN_AND_KANA, SPARK, DIGIT]),
    spec(&["jais-2"], &[JAIS2]),
    spec(&["k2-horizon"], &[K2_HORIZON]),
    spec(&["exaone-moe"], &[EXAONE_MOE]),
    spec(&["ufakzeka"], &[UFAKZEKA]),
    spec(&["laguna"], &[r"[^\n]+|\n+", QWEN2]),
    spec(&["superbpe"], &[r"\p{N}+", r"(?=(\d{3})+(?!\d))"]),
    spec(&["zonos3"], &[r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"]),
    spec(
        &["chameleon"],
        &[
            "<sentinel:[0-9]+>",
            "IMGIMG[A-I]{1,4}Z",
            r"[\t\n]| {4}| {2}",
            DIGIT,
            r"[\p{P}[:punct:]]",
            GPT2,
        ],
    )
    .adds_bos(),
];

impl PreTokenizerSpec {
    const fn ignore_merges(self) -> Self {
        Self { ignore_merges: true, ..self }
    }

    const fn adds_bos(self) -> Self {
        Self { adds_bos: true, ..self }
    }

    const fn nfc(self) -> Self {
        Self { nfc: true, ..self }
    }

    pub fn named(name: &str) -> Result<&'static Self> {
        SPECS.iter().find(|spec| spec.names.contains(&name)).ok_or_else(|| {
            let known = SPECS.iter().map(|spec| spec.names.join(", "));
            let known = known.collect::<Vec<_>>().join(", ");
            Error::Unknown { what: "pre-tokenizer", name: name.into(), known }
        })
    }

    pub fn pre_tokenizer(&self) -> Result<Sequence> {
        let split = |&pattern: &&str| {
            let pattern = SplitPattern::Regex(pattern.into());
            Split::new(pattern, SplitDelimiterBehavior::Isolated, false).map(Into::into)
        };
        let steps =
            self.patterns.iter().map(split).chain([Ok(ByteLevel::new(false, false, false).into())]);
        Ok(Sequence::new(
            steps.collect::<tokenizers::Result<Vec<PreTokenizerWrapper>>>().map_err(damaged)?,
        ))
    }
}

/// The byte offset at which each word of `text` ends.
pub fn word_ends(pre_tokenizer: &impl PreTokenizer, text: &str) -> Option<Vec<usize>> {
    let mut words = PreTokenizedString::from(text);
    pre_tokenizer.pre_tokenize(&mut words).ok()?;
    let words = words.get_splits(OffsetReferential::Original, OffsetType::Byte);
    Some(words.iter().map(|&(_, (_, end), _)| end).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tokenizer::export::PROBE;

    /// Names, `ignore_merges`, `adds_bos`, and where the words of a text end.
    type Golden = (Vec<String>, bool, bool, String);

    /// The names that are not supported: they need code of their own, or are not byte-level.
    const REFUSED: &str = "afmoe domyn-small gemma4 granite-embed-multi-311m kimi-k2 mmbert \
                           nemotron-3.5-embed sarvam-moe soprano whitespace";

    /// The goldens come from llama.cpp's source, through tools/fixtures/tokenizer_goldens.py.
    #[test]
    fn every_name_of_llama_cpp_has_its_words_and_settings_or_is_refused() {
        let goldens = include_str!("../../tests/data/pre_tokenizers.json");
        let (text, goldens): (String, Vec<Golden>) = serde_json::from_str(goldens).unwrap();
        let mut refused = vec![];
        for (names, ignore_merges, adds_bos, expected) in &goldens {
            for name in names {
                let Ok(spec) = PreTokenizerSpec::named(name) else {
                    refused.push(name.as_str());
                    continue;
                };
                let ends = word_ends(&spec.pre_tokenizer().unwrap(), &text).unwrap();
                let ends = Vec::from_iter(ends.iter().map(usize::to_string)).join(" ");
                assert_eq!(&ends, expected, "{name}");
                assert_eq!(
                    (&spec.ignore_merges, &spec.adds_bos),
                    (ignore_merges, adds_bos),
                    "{name}"
                );
            }
        }
        refused.sort_unstable();
        assert_eq!(refused.join(" "), REFUSED);
    }

    #[test]
    fn the_probe_tells_all_patterns_apart() {
        let mut seen = std::collections::HashMap::new();
        for spec in SPECS {
            let ends = word_ends(&spec.pre_tokenizer().unwrap(), PROBE);
            let first = *seen.entry(ends).or_insert(spec);
            assert_eq!(first.patterns, spec.patterns, "{:?}, {:?}", first.names, spec.names);
        }
    }
}
