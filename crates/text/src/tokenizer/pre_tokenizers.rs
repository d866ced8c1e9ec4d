//! How text is cut into words, by the name that a GGUF file gives in `tokenizer.ggml.pre`.
//!
//! The names and settings are llama.cpp's. Where it has rewritten a pattern for its regex engine, the
//! one here is the model's own.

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

/// One family of vocabularies.
pub struct Family {
    /// A file that we write gets the first.
    pub names: &'static [&'static str],
    /// Each pattern cuts the words that those before it left.
    patterns: &'static [&'static str],
    /// Whether a word that is a token is taken whole, as in tiktoken.
    pub ignore_merges: bool,
    /// Whether a sequence starts with the beginning token, unless the file says otherwise.
    pub adds_bos: bool,
    /// Whether text is normalised to NFC, unless the file says otherwise. This follows the family's
    /// class in transformers, since older files do not record it.
    pub nfc: bool,
}

const fn family(names: &'static [&'static str], patterns: &'static [&'static str]) -> Family {
    Family { names, patterns, ignore_merges: false, adds_bos: false, nfc: false }
}

pub const FAMILIES: &[Family] = &[
    family(&["gpt-2", "phi-2", "jais", "gigachat", "exaone4", "mellum", "a.x-4.0"], &[GPT2]),
    family(&["trillion", "granite-docling", "modern-bert", "roberta-bpe"], &[GPT2]),
    family(
        &["jina-es", "jina-de", "jina-v1-en", "jina-v2-es", "jina-v2-de", "jina-v2-code"],
        &[GPT2],
    ),
    family(&["mpt", "olmo"], &[GPT2]).nfc(),
    family(
        &["starcoder", "refact", "smollm", "codeshell", "exaone", "minerva-7b", "mellum2"],
        &[DIGIT, GPT2],
    ),
    family(&["command-r"], &[DIGIT, GPT2]).nfc(),
    family(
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
    family(&["dbrx", "smaug-bpe", "chatglm-bpe"], &[LLAMA3]),
    family(&["glm4", "glm5"], &[LLAMA3]).ignore_merges(),
    family(&["qwen2", "deepseek-r1-qwen"], &[QWEN2]).nfc(),
    family(
        &["stablelm2", "megrez", "hunyuan", "kormo", "f2llmv2", "domyn-edge", "solar-open"],
        &[QWEN2],
    ),
    family(&["grok-2", "bailingmoe", "bailingmoe2", "llada-moe"], &[QWEN2]),
    family(&["qwen35"], &[QWEN35]).nfc(),
    family(&["tekken", "pixtral"], &[TEKKEN]).ignore_merges().adds_bos(),
    family(&["tekken-num3"], &[TEKKEN_THOUSANDS]).ignore_merges().adds_bos(),
    family(&["gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2"], &[GPT4O]),
    family(&["granite-embed-multi-97m", "inkling2"], &[GPT4O]).ignore_merges(),
    family(&["tiny_aya", "cohere2moe"], &[r"\d{1,3}(?=(?:\d{3})*\b)", GPT4O]),
    family(&["falcon"], &[r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9][0-9][0-9]"]),
    family(&["deepseek-coder"], &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_SCRIPTS, DIGIT]),
    family(
        &["deepseek-llm"],
        &[r"[\r\n]", DEEPSEEK_LETTERS, DEEPSEEK_PUNCTUATION, r"\s+$", DEEPSEEK_SCRIPTS, r"\p{N}+"],
    ),
    family(
        &["deepseek-v3", "hunyuan-dense", "joyai-llm", "hy_v4"],
        &[THREE_DIGITS, HAN_AND_KANA, DEEPSEEK3],
    ),
    family(&["seed-coder"], &[SEED_CODER]),
    family(&["bloom", "poro-chat", "gpt3-finnish"], &[BLOOM]),
    family(&["viking"], &[BLOOM, DIGIT]),
    family(&["minicpm5"], &[THREE_DIGITS, MINICPM5]).ignore_merges(),
    family(&["youtu"], &[YOUTU_SCRIPTS, YOUTU]).ignore_merges(),
    family(&["flint"], &[THREE_DIGITS, HAN_AND_KANA, FLINT]),
    family(&["spark2_5"], &[THREE_DIGITS, HAN_AND_KANA, SPARK, DIGIT]),
    family(&["jais-2"], &[JAIS2]),
    family(&["k2-horizon"], &[K2_HORIZON]),
    family(&["exaone-moe"], &[EXAONE_MOE]),
    family(&["ufakzeka"], &[UFAKZEKA]),
    family(&["laguna"], &[r"[^\n]+|\n+", QWEN2]),
    family(&["superbpe"], &[r"\p{N}+", r"(?=(\d{3})+(?!\d))"]),
    family(&["zonos3"], &[r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"]),
    family(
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

impl Family {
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
        FAMILIES.iter().find(|family| family.names.contains(&name)).ok_or_else(|| {
            let known = FAMILIES.iter().map(|family| family.names.join(", "));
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
    use crate::tokenizer::portable::PROBE;

    /// Names, `ignore_merges`, `adds_bos`, and where the words of a text end.
    type Golden = (Vec<String>, bool, bool, String);

    /// Those that need code of their own, or that are not byte-level.
    const REFUSED: &str = "afmoe domyn-small gemma4 granite-embed-multi-311m kimi-k2 mmbert \
                           nemotron-3.5-embed sarvam-moe soprano whitespace";

    /// The goldens come from llama.cpp's source, through tools/tokenizer_goldens.py.
    #[test]
    fn every_name_of_llama_cpp_has_its_words_and_settings_or_is_refused() {
        let goldens = include_str!("../../tests/data/pre_tokenizers.json");
        let (text, goldens): (String, Vec<Golden>) = serde_json::from_str(goldens).unwrap();
        let mut refused = vec![];
        for (names, ignore_merges, adds_bos, expected) in &goldens {
            for name in names {
                let Ok(family) = Family::named(name) else {
                    refused.push(name.as_str());
                    continue;
                };
                let ends = word_ends(&family.pre_tokenizer().unwrap(), &text).unwrap();
                let ends = Vec::from_iter(ends.iter().map(usize::to_string)).join(" ");
                assert_eq!(&ends, expected, "{name}");
                assert_eq!(
                    (&family.ignore_merges, &family.adds_bos),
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
        for family in FAMILIES {
            let ends = word_ends(&family.pre_tokenizer().unwrap(), PROBE);
            let first = *seen.entry(ends).or_insert(family);
            assert_eq!(first.patterns, family.patterns, "{:?}, {:?}", first.names, family.names);
        }
    }
}
