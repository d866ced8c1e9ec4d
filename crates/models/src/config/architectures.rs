//! The table of architectures: what each implies without its files saying so.

use crate::{Config, Error, Result};

pub struct Architecture {
    /// Its `model_type` in config.json.
    pub model_type: &'static str,
    /// Its `general.architecture` in GGUF. Of rows that share one, the first is taken.
    pub gguf: &'static str,
    /// Whether each query and key head is normed.
    pub head_norms: bool,
    /// Whether queries, keys and values always have biases.
    pub qkv_bias: bool,
    /// Whether the configuration scales embeddings, scores, branches and logits.
    pub multipliers: bool,
    pub windows: Windows,
    pub experts: Experts,
}

/// Which layers have a sliding window, if a checkpoint gives one.
#[derive(Clone, Copy, PartialEq)]
pub enum Windows {
    Never,
    All,
    /// All, given `use_sliding_window`.
    AllIfEnabled,
    /// Those from `max_window_layers` on or named in `layer_types`, given `use_sliding_window`.
    UpperIfEnabled,
    /// Those named in `layer_types`. They have a RoPE table of their own.
    Listed,
}

/// How a checkpoint describes its experts.
#[derive(Clone, Copy, PartialEq)]
pub enum Experts {
    None,
    /// They replace every feed-forward block, at its width, and their shares sum to 1.
    Everywhere,
    /// It gives their width, their layers and whether their shares sum to 1.
    Configured,
    /// The same, and they have a shared expert with a gate.
    WithShared,
}

const LLAMA: Architecture = Architecture {
    model_type: "llama",
    gguf: "llama",
    head_norms: false,
    qkv_bias: false,
    multipliers: false,
    windows: Windows::Never,
    experts: Experts::None,
};
const QWEN: Architecture = Architecture { windows: Windows::UpperIfEnabled, ..LLAMA };
const QWEN_MOE: Architecture =
    Architecture { head_norms: true, experts: Experts::Configured, ..LLAMA };

#[rustfmt::skip]
const ARCHITECTURES: &[Architecture] = &[
    LLAMA,
    Architecture { model_type: "mistral", windows: Windows::All, ..LLAMA },
    Architecture { model_type: "mixtral", windows: Windows::All, experts: Experts::Everywhere, ..LLAMA },
    Architecture { model_type: "qwen2", gguf: "qwen2", qkv_bias: true, ..QWEN },
    Architecture { model_type: "qwen2_moe", gguf: "qwen2moe", qkv_bias: true, experts: Experts::WithShared, ..LLAMA },
    Architecture { model_type: "qwen3", gguf: "qwen3", head_norms: true, ..QWEN },
    Architecture { model_type: "qwen3_moe", gguf: "qwen3moe", windows: Windows::AllIfEnabled, ..QWEN_MOE },
    Architecture { model_type: "mellum", gguf: "mellum", windows: Windows::Listed, ..QWEN_MOE },
    Architecture { model_type: "granitemoe", gguf: "granitemoe", multipliers: true, experts: Experts::Everywhere, ..LLAMA },
];

/// What config.json and GGUF call each architecture that is supported.
pub fn architectures() -> impl Iterator<Item = (&'static str, &'static str)> {
    ARCHITECTURES.iter().map(|row| (row.model_type, row.gguf))
}

/// The architecture that a kind of file calls `name`.
pub fn find(
    name: &str,
    name_of: fn(&Architecture) -> &'static str,
) -> Result<&'static Architecture> {
    ARCHITECTURES.iter().find(|row| name_of(row) == name).ok_or_else(|| {
        let mut known: Vec<_> = ARCHITECTURES.iter().map(name_of).collect();
        known.dedup();
        Error::UnknownArchitecture { name: name.into(), known: known.join(", ") }
    })
}

/// The row of a configuration from any kind of file. GGUF has one name for several rows, which
/// their experts and windows tell apart.
pub fn of(config: &Config) -> &'static Architecture {
    let named = ARCHITECTURES
        .iter()
        .filter(|row| [row.model_type, row.gguf].contains(&config.architecture));
    let misfit = |row: &&Architecture| {
        let experts = (row.experts != Experts::None) != config.experts().is_some();
        (experts, row.windows == Windows::Never && config.window.is_some())
    };
    named.min_by_key(misfit).unwrap_or(&LLAMA)
}
