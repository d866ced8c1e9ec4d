//! An adapter's configuration: its ranks and scales. Unsupported variants of LoRA are refused here.

use fancy_regex::Regex;
use quantmill_files::{AdapterSettings, Metadata};
use serde_json::{Map, Value};

use super::tensors::FactorPair;
use crate::convention::Permutation;
use crate::families::GgufConvention;
use crate::json::Object;
use crate::names::Role;
use crate::{Declaration, Error, Result};

/// PEFT's options that are read here, that only matter in training, or whose effect shows in the
/// tensors. Any other must be off.
#[rustfmt::skip]
const UNDERSTOOD: &[&str] = &[
    "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_parameters",
    "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision",
    "inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size",
    "eva_config", "fan_in_fan_out", "target_modules", "exclude_modules", "layers_to_transform",
    "layers_pattern", "bias", "ensure_weight_tying", "modules_to_save", "modules_to_tie",
];

/// Initialisations that leave the base model unchanged. PiSSA, OLoRA and LoftQ change it.
const PLAIN_INITIALISATIONS: &[&str] = &["gaussian", "eva", "orthogonal", "nora"];

/// Before this version, PEFT took every stack of experts for a transposed one.
const CORRECT_EXPERT_LAYOUT_SINCE: [u32; 2] = [0, 19];

pub enum LoraConfig {
    Peft {
        ranks: Patterns<usize>,
        alphas: Patterns<f32>,
        use_rslora: bool,
        correct_expert_layout: bool,
    },
    /// An alpha of 0 means a scale of 1.
    Gguf { alpha: f32, interleaved_rope: bool },
}

impl LoraConfig {
    pub fn read(settings: &AdapterSettings, base: &GgufConvention) -> Result<Self> {
        match settings {
            AdapterSettings::Peft(json) => Self::of_peft(json),
            AdapterSettings::Gguf(metadata) => Self::of_gguf(metadata, base),
        }
    }

    /// The rank that a pair for this many experts must have, and what its product is scaled by.
    pub fn rank_and_scale(&self, pair: &FactorPair, experts: usize) -> Result<(usize, f32)> {
        match self {
            Self::Gguf { alpha, .. } => {
                let rank = pair.up.dims.last().copied().unwrap_or(0);
                Ok((rank, if *alpha == 0.0 { 1.0 } else { alpha / rank as f32 }))
            }
            Self::Peft { correct_expert_layout: false, .. }
                if experts > 1 && !matches!(pair.role, Role::Transposed(_)) =>
            {
                Err(refusal(&["`target_parameters` on experts, from a PEFT before 0.19".into()]))
            }
            Self::Peft { ranks, alphas, use_rslora, .. } => {
                let rank = ranks.of(&pair.module)?;
                let divisor = if *use_rslora { (rank as f32).sqrt() } else { rank as f32 };
                Ok((rank, alphas.of(&pair.module)? / divisor))
            }
        }
    }

    /// Whether factors for a stack have three dimensions, the first for the expert.
    pub fn has_expert_axis(&self) -> bool {
        matches!(self, Self::Gguf { .. })
    }

    /// The order in which the adapter's kind of file has a weight's rows or columns, if that is not
    /// the order in which ops read them.
    pub fn order_of(&self, weight: &Declaration) -> Option<Permutation> {
        match self {
            Self::Peft { .. } => weight.conversion.order.clone(),
            Self::Gguf { interleaved_rope: true, .. } => weight.deinterleaving(),
            Self::Gguf { .. } => None,
        }
    }

    fn of_peft(json: &Value) -> Result<Self> {
        if json.get("lora_parameters").is_some() {
            let problem = "it is one of mlx-lm's, which are not read; merge it with `mlx_lm.fuse`";
            return Err(Error::Mismatch(problem.into()));
        }
        let keys = Object(json);
        let is_plain = |(key, value): &(&String, &Value)| match (key.as_str(), value) {
            ("peft_type", kind) => *kind == "LORA",
            ("init_lora_weights", Value::String(start)) => {
                PLAIN_INITIALISATIONS.contains(&start.as_str())
            }
            ("init_lora_weights", _) | (_, Value::Null | Value::Bool(false)) => true,
            (_, Value::Array(list)) if list.is_empty() => true,
            (_, Value::Object(members)) if members.is_empty() => true,
            (key, _) => UNDERSTOOD.contains(&key),
        };
        let variants = json.as_object().into_iter().flatten().filter(|option| !is_plain(option));
        let variants: Vec<_> = variants.map(|(key, value)| format!("`{key}` = {value}")).collect();
        if !variants.is_empty() {
            return Err(refusal(&variants));
        }
        let version = keys.get::<String>("peft_version")?.unwrap_or_default();
        let version = version.split('.').map_while(|number| number.parse::<u32>().ok());
        Ok(Self::Peft {
            ranks: Patterns::read(keys, "r", "rank_pattern")?,
            alphas: Patterns::read(keys, "lora_alpha", "alpha_pattern")?,
            use_rslora: keys.flag("use_rslora")?,
            correct_expert_layout: version.ge(CORRECT_EXPERT_LAYOUT_SINCE),
        })
    }

    fn of_gguf(metadata: &Metadata, base: &GgufConvention) -> Result<Self> {
        let (own, wanted): (&str, _) =
            (metadata.require("general.architecture")?, base.architecture);
        if !base.is_called(own) {
            return Err(Error::Mismatch(format!("it is for {own}, but the model is {wanted}")));
        }
        let kind: &str = metadata.require("adapter.type")?;
        let mut variants =
            Vec::from_iter((kind != "lora").then(|| format!("`adapter.type` = {kind}")));
        let activated = metadata.iter().filter(|(key, _)| key.starts_with("adapter.alora."));
        variants.extend(activated.map(|(key, _)| format!("`{key}`")));
        if !variants.is_empty() {
            return Err(refusal(&variants));
        }
        let alpha = metadata.get("adapter.lora.alpha")?.unwrap_or(0.0);
        Ok(Self::Gguf { alpha, interleaved_rope: base.interleaved_rope })
    }
}

fn refusal(variants: &[String]) -> Error {
    let variants = variants.join(", ");
    Error::Mismatch(format!(
        "only plain LoRA is supported, not {variants}; merge it into its model"
    ))
}

/// A default value, with overrides for the modules whose names end in a match of a regular
/// expression.
pub struct Patterns<T> {
    default: T,
    overrides: Vec<(Regex, T)>,
}

impl<T: Copy + serde::de::DeserializeOwned> Patterns<T> {
    fn read(keys: Object, default: &str, overrides: &str) -> Result<Self> {
        let patterns: Map<_, _> = keys.get(overrides)?.unwrap_or_default();
        let parse_override = |pattern: &String| {
            let regex = Regex::new(&format!(r"^(?:.*\.)?(?:{pattern})$"))
                .map_err(|error| Error::Mismatch(format!("`{overrides}`: {error}")))?;
            Ok((regex, Object(&keys.0[overrides]).require(pattern)?))
        };
        let overrides = patterns.keys().map(parse_override).collect::<Result<_>>()?;
        Ok(Self { default: keys.require(default)?, overrides })
    }

    /// The value for a module. The first match wins. PEFT may target a router as a parameter, so a
    /// router also matches under its name with `.weight` appended.
    fn of(&self, module: &str) -> Result<T> {
        let is_router = module.ends_with(".gate") || module.ends_with(".router");
        let names = [Some(module.into()), is_router.then(|| format!("{module}.weight"))];
        for (regex, value) in &self.overrides {
            for name in names.iter().flatten() {
                if regex.is_match(name).map_err(|error| Error::Mismatch(error.to_string()))? {
                    return Ok(*value);
                }
            }
        }
        Ok(self.default)
    }
}
