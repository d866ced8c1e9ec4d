//! LoRA adapters, as PEFT saves them or as llama.cpp converts them: pairs of factors, each matched
//! by its name with the weight that it changes.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use crate::checkpoint::{self, Checkpoint};
use crate::names::{self, Role};
use crate::weights::INTERLEAVED;
use crate::{Entry, Gguf, Metadata, ModelFiles, Problem, Result, read_json};

pub const PEFT_CONFIG: &str = "adapter_config.json";

/// The stacked parameters of a module of experts, in the order in which PEFT wraps them.
const STACKS: [&str; 2] = ["gate_up_proj", "down_proj"];

/// An open adapter.
#[derive(Debug)]
pub struct AdapterFiles {
    /// What it says of itself.
    pub settings: AdapterSettings,
    /// Its factors.
    pub pairs: Vec<Factors>,
    /// The names of its other tensors.
    pub strays: Vec<String>,
}

/// The settings of either kind of adapter.
#[derive(Debug)]
pub enum AdapterSettings {
    /// adapter_config.json. For a stack, `down` is `[expert][rank][column]` and `up` is
    /// `[row][rank][expert]`.
    Peft(Value),
    /// For a stack, `down` is the same and `up` is `[expert][row][rank]`.
    Gguf(Metadata),
}

/// The change to one weight: `up` times `down`.
#[derive(Clone, Debug)]
pub struct Factors {
    /// The module or parameter, as the adapter calls it.
    pub module: String,
    /// What that is to the model.
    pub role: Role,
    /// The factor that reads the input.
    pub down: Entry,
    /// The factor that writes the output.
    pub up: Entry,
    /// Whether the rows of `up` are in GGUF's order for heads.
    pub interleaved: bool,
}

impl AdapterFiles {
    /// Opens a PEFT folder, the safetensors file within one, or a GGUF file.
    pub fn open(path: &Path) -> Result<Self> {
        if ModelFiles::is_checkpoint(path) { Self::open_peft(path) } else { Self::open_gguf(path) }
    }

    fn open_peft(path: &Path) -> Result<Self> {
        let folder = Checkpoint::folder_of(path);
        let config = folder.join(PEFT_CONFIG);
        if !config.exists() {
            return Err(Problem::NotAnAdapter.at(path));
        }
        let config: Value = read_json(&config)?;
        let entries = checkpoint::entries(path, "adapter_model")?;
        let (mut pairs, mut strays) = pair_up(entries, [".lora_A.weight", ".lora_B.weight"]);
        // PEFT saves the frozen matrix of an adapted head beside its factors.
        strays.retain(|name| !name.ends_with("lm_head.base_layer.weight"));
        for pair in &mut pairs {
            let module = pair.module.trim_start_matches("base_model.model.");
            pair.module = stack_of(module, &config).unwrap_or(module.into());
            pair.role = names::in_checkpoint(&format!("{}.weight", pair.module));
        }
        Ok(Self { settings: AdapterSettings::Peft(config), pairs, strays })
    }

    fn open_gguf(path: &Path) -> Result<Self> {
        let gguf = Gguf::open(path)?;
        if !gguf.is_adapter() {
            return Err(Problem::NotAnAdapter.at(path));
        }
        let metadata = gguf.metadata().clone();
        let interleaves = INTERLEAVED.contains(&metadata.require("general.architecture")?);
        let (mut pairs, strays) = pair_up(gguf.entries().into(), [".lora_a", ".lora_b"]);
        for pair in &mut pairs {
            let is_rotated = matches!(pair.module.rsplit('.').nth(1), Some("attn_q" | "attn_k"));
            pair.interleaved = interleaves && is_rotated;
        }
        Ok(Self { settings: AdapterSettings::Gguf(metadata), pairs, strays })
    }
}

/// Joins tensors whose names differ in these endings alone, and names the rest.
fn pair_up(entries: Vec<Entry>, [down, up]: [&str; 2]) -> (Vec<Factors>, Vec<String>) {
    let mut rest: BTreeMap<_, _> = entries.into_iter().map(|it| (it.name.clone(), it)).collect();
    let modules: Vec<_> = (rest.keys().filter_map(|name| name.strip_suffix(down)))
        .filter(|module| rest.contains_key(&format!("{module}{up}")))
        .map(String::from)
        .collect();
    let pair = |module: String| {
        let [down, up] = [down, up].map(|ending| rest.remove(&format!("{module}{ending}")));
        let role = names::in_gguf(&module);
        Some(Factors { module, role, down: down?, up: up?, interleaved: false })
    };
    (modules.into_iter().filter_map(pair).collect(), rest.into_keys().collect())
}

/// The parameter that a wrapper around a module of experts stands for. PEFT wraps the module once
/// for each of `target_parameters`, and each wrapper calls the one within it `base_layer`.
fn stack_of(wrapper: &str, config: &Value) -> Option<String> {
    let module = wrapper.trim_end_matches(".base_layer");
    let depth = wrapper[module.len()..].matches('.').count();
    let targets = config["target_parameters"].as_array()?;
    let is_target = |stack: &String| {
        let mut targets = targets.iter().filter_map(Value::as_str);
        targets.any(|target| format!(".{stack}").ends_with(&format!(".{target}")))
    };
    let stacks = STACKS.iter().map(|stack| format!("{module}.{stack}")).filter(is_target);
    stacks.rev().nth(depth).filter(|_| module.ends_with(".experts"))
}
