//! Divides an adapter's tensors into pairs of LoRA factors and whole saved modules.

use std::collections::BTreeMap;

use quantmill_files::{AdapterFiles, AdapterSettings, Entry};
use serde_json::Value;

use crate::names::{NameTable, Role};

/// What PEFT puts before the name of each module.
const PEFT_PREFIX: &str = "base_model.model.";

/// The stacked parameters of a module of experts, in the order in which PEFT wraps them.
const STACKS: [&str; 2] = ["gate_up_proj", "down_proj"];

/// The change to one weight: `up` times `down`. For a stack, `down` is `[expert][rank][column]`;
/// `up` is `[row][rank][expert]` in PEFT, and `[expert][row][rank]` in GGUF.
#[derive(Clone, Debug)]
pub struct FactorPair {
    /// The module or parameter, as the adapter calls it.
    pub module: String,
    /// The tensor of the model that it targets.
    pub role: Role,
    /// The factor that reads the input.
    pub down: Entry,
    /// The factor that writes the output.
    pub up: Entry,
}

/// The pairs of factors, and the other tensors. `names` are those of the base model's checkpoints.
/// Tensors for the modules that `unused` starts are left out, as they are from the base model.
pub fn split_pairs(
    files: &AdapterFiles,
    names: &[NameTable],
    unused: &[&str],
) -> (Vec<FactorPair>, Vec<Entry>) {
    let AdapterSettings::Peft(config) = &files.settings else {
        return pair_up(&files.entries, [".lora_a", ".lora_b"]);
    };
    let mut entries = files.entries.clone();
    entries.retain(|entry| !is_within(entry, unused));
    let (mut pairs, others) = pair_up(&entries, [".lora_A.weight", ".lora_B.weight"]);
    for pair in &mut pairs {
        let module = pair.module.trim_start_matches(PEFT_PREFIX);
        pair.module = stack_of(module, config).unwrap_or(module.into());
        pair.role = Role::translated(names, &pair.module);
    }
    (pairs, others)
}

fn is_within(entry: &Entry, modules: &[&str]) -> bool {
    modules.iter().any(|start| name_in_checkpoint(&entry.name).starts_with(start))
}

/// Whether any of the tensors that [`split_pairs`] leaves out changes a vision tower. Training on
/// text alone leaves a tower's `lora_B` at zero.
pub fn changes_tower(files: &AdapterFiles, unused: &[&str]) -> bool {
    let has_effect = |entry: &Entry| {
        !["mtp.", "audio", ".lora_A."].iter().any(|part| entry.name.contains(part))
            && !entry.decode().is_ok_and(|values| values.iter().all(|&value| value == 0.0))
    };
    files.entries.iter().any(|entry| is_within(entry, unused) && has_effect(entry))
}

/// The base model's name for a tensor that PEFT saved whole. Within a module that has factors, the
/// original is called `base_layer`.
pub fn name_in_checkpoint(saved: &str) -> String {
    saved.trim_start_matches(PEFT_PREFIX).replace(".base_layer.", ".")
}

/// Pairs up tensors whose names differ only in these suffixes. Also returns the unpaired tensors.
fn pair_up(entries: &[Entry], [down, up]: [&str; 2]) -> (Vec<FactorPair>, Vec<Entry>) {
    let mut rest: BTreeMap<_, _> = entries.iter().map(|it| (it.name.clone(), it.clone())).collect();
    let modules: Vec<_> = (rest.keys().filter_map(|name| name.strip_suffix(down)))
        .filter(|module| rest.contains_key(&format!("{module}{up}")))
        .map(String::from)
        .collect();
    let pair = |module: String| {
        let [down, up] = [down, up].map(|ending| rest.remove(&format!("{module}{ending}")));
        Some(FactorPair { role: Role::in_gguf(&module), module, down: down?, up: up? })
    };
    (modules.into_iter().filter_map(pair).collect(), rest.into_values().collect())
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
