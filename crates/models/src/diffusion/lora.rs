//! LoRAs for a transformer, with the keys of diffusers and PEFT, of ai-toolkit or of kohya. Several
//! add up, so they are stacked along the rank as one adapter.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use quantmill_files::{Checkpoint, Entry, Safetensors};
use quantmill_graph::{Device, Lora};
use serde_json::Value;

use super::files::optional_json;
use super::names::{Contents, Part, check_dims};
use super::transformer::Transformer;
use crate::{Error, Result};

/// What may come before a module's name, in this order.
const PREFIXES: [&str; 8] = [
    "base_model.model.",
    "model.",
    "diffusion_model.",
    "transformer.",
    "lora_unet__",
    "lora_unet_",
    "lora_transformer_",
    "lycoris_",
];

/// The endings of the down factor, of the up factor, and of alpha.
const ENDINGS: [&[&str]; 3] = [
    &[".lora_A.weight", ".lora_down.weight", ".lora.down.weight"],
    &[".lora_B.weight", ".lora_up.weight", ".lora.up.weight"],
    &[".alpha"],
];

/// Parts of the names in other kinds of adapter.
const OTHER_KINDS: [(&str, &str); 5] = [
    (".lokr_", "LoKr"),
    (".hada_", "LoHa"),
    (".dora_scale", "DoRA"),
    (".lora_magnitude_vector", "DoRA"),
    (".oft_", "OFT"),
];

/// The deltas of each weight that has any.
#[derive(Clone, Debug, Default)]
pub struct Loras(BTreeMap<String, Vec<Delta>>);

/// A part of `scale * up * down`.
#[derive(Clone, Debug)]
struct Delta {
    part: Part,
    down: Entry,
    up: Entry,
    rank: usize,
    scale: f32,
}

impl Transformer {
    /// Adds the LoRA in a safetensors file, or in a folder that diffusers or PEFT has saved.
    pub fn add_lora(&mut self, path: &Path, strength: f32) -> Result<()> {
        let refusal =
            |error: Error| Error::Adapter { path: path.into(), problem: error.to_string() };
        self.read_lora(path, strength).map_err(refusal)
    }

    fn read_lora(&mut self, path: &Path, strength: f32) -> Result<()> {
        let usual = ["pytorch_lora_weights.safetensors", "adapter_model.safetensors"];
        let within = usual.map(|name| path.join(name)).into_iter().find(|file| file.exists());
        let file = within.unwrap_or(path.into());
        let Safetensors { entries, metadata } = Safetensors::open(&file)?;
        let settings = match metadata["lora_adapter_metadata"].as_str() {
            Some(json) => serde_json::from_str(json).map_err(|it| Error::Config(it.to_string()))?,
            None if file.ends_with(usual[1]) => {
                optional_json(&Checkpoint::folder_of(&file).join("adapter_config.json"))?
            }
            None => Value::Null,
        };
        // Some trainers save attention twice: under diffusers' names, and under the original ones.
        // diffusers keeps only the first.
        let has_name_of_diffusers = |module: &str| {
            ["_to_", "_add_"].iter().any(|word| module.replace('.', "_").contains(word))
        };
        let mut modules = Vec::from_iter(by_module(entries)?);
        modules.sort_by_key(|(module, _)| !has_name_of_diffusers(module));
        let mut module_of_weight = HashMap::<String, String>::new();
        for (module, tensors) in modules {
            let [Some(down), Some(up), alpha] = tensors else {
                return Err(Error::Mismatch(format!("`{module}` lacks one of its two factors")));
            };
            let contents = Contents::of(self.facts().modules, &module);
            let parts = contents.and_then(|contents| contents.parts(&self.traced, "weight"));
            let (parts, [rows, columns]) = parts.filter(|it| it.1[1] > 1).ok_or_else(|| {
                Error::Mismatch(format!("`{}` has no place in {}", down.name, self.facts().name))
            })?;
            let rank = down.dims.first().copied().unwrap_or(0).max(1);
            check_dims(&down.name, &down.dims, [rank, columns])?;
            check_dims(&up.name, &up.dims, [rows, rank])?;
            let scale = strength * scale_of(&module, rank, alpha.as_ref(), &settings)?;
            for part in parts {
                if let Some(first) = module_of_weight.get(&part.declaration.name) {
                    if has_name_of_diffusers(first) && !has_name_of_diffusers(&module) {
                        continue;
                    }
                    return Err(Error::Mismatch(format!("it changes `{first}` twice")));
                }
                module_of_weight.insert(part.declaration.name.clone(), module.clone());
                let deltas = self.loras.0.entry(part.declaration.name.clone()).or_default();
                deltas.push(Delta { part, down: down.clone(), up: up.clone(), rank, scale });
                if rank_of(deltas) > Lora::MAX_RANK {
                    let max = Lora::MAX_RANK;
                    return Err(Error::Mismatch(format!("the ranks at `{module}` pass {max}")));
                }
            }
        }
        Ok(())
    }
}

impl Loras {
    pub fn bytes(&self) -> usize {
        let sides = |delta: &Delta| delta.part.rows.len() + delta.part.columns.len();
        self.0.values().map(|deltas| size_of::<f32>() * rank_of(deltas) * sides(&deltas[0])).sum()
    }

    pub fn load(&self, device: &dyn Device) -> Result<HashMap<String, Lora>> {
        let mut loras = HashMap::new();
        for (weight, deltas) in &self.0 {
            let (mut downs, mut ups, rank) = (vec![], vec![], rank_of(deltas));
            for Delta { part, down, up, rank, scale } in deltas {
                let (down, up) = (down.decode()?, up.decode()?);
                for (index, vector) in down.chunks(down.len() / rank).enumerate() {
                    downs.extend_from_slice(&vector[part.columns.clone()]);
                    ups.extend(part.rows.iter().map(|row| scale * up[row * rank + index]));
                }
            }
            if !downs.iter().chain(&ups).all(|value| value.is_finite()) {
                let problem = format!("a LoRA of `{weight}` has numbers that are not finite");
                return Err(Error::Mismatch(problem));
            }
            downs.resize(rank * deltas[0].part.columns.len(), 0.0);
            ups.resize(rank * deltas[0].part.rows.len(), 0.0);
            let lora = Lora { down: device.upload(&downs)?, up: device.upload(&ups)?, rank };
            loras.insert(weight.clone(), lora);
        }
        Ok(loras)
    }
}

fn rank_of(deltas: &[Delta]) -> usize {
    deltas.iter().map(|delta| delta.rank).sum::<usize>().next_multiple_of(Lora::RANK_STEP)
}

/// Each module's tensors, in the order of [`ENDINGS`].
fn by_module(entries: Vec<Entry>) -> Result<BTreeMap<String, [Option<Entry>; 3]>> {
    let has = |part: &str| entries.iter().any(|entry| entry.name.contains(part));
    if let Some((_, kind)) = OTHER_KINDS.iter().find(|(part, _)| has(part)) {
        return Err(Error::Mismatch(format!("it is {kind}, and only plain LoRA is supported")));
    }
    let mut modules = BTreeMap::<_, [Option<Entry>; 3]>::new();
    for entry in entries {
        let name = entry.name.replace(".default.", ".");
        let name = PREFIXES.iter().fold(&*name, |name, it| name.strip_prefix(it).unwrap_or(name));
        let found = ENDINGS.iter().enumerate().find_map(|(role, endings)| {
            Some((role, endings.iter().find_map(|ending| name.strip_suffix(ending))?))
        });
        let stray = || Error::Mismatch(format!("`{}` is no part of a plain LoRA", entry.name));
        let (role, module) = found.ok_or_else(stray)?;
        if modules.entry(module.to_owned()).or_default()[role].replace(entry).is_some() {
            return Err(Error::Mismatch(format!("it changes `{module}` twice")));
        }
    }
    match modules.is_empty() {
        true => Err(Error::Mismatch("it has no tensors".into())),
        false => Ok(modules),
    }
}

/// `alpha / rank`. Alpha is a tensor, or one of PEFT's settings, or else the rank.
fn scale_of(module: &str, rank: usize, alpha: Option<&Entry>, settings: &Value) -> Result<f32> {
    let setting = |key: &str| settings.get(format!("transformer.{key}")).or(settings.get(key));
    let matches = |pattern: &String| {
        let regex = fancy_regex::Regex::new(&format!(r"^(.*\.)?({pattern})$"));
        regex.and_then(|regex| regex.is_match(module)).unwrap_or(false)
    };
    let patterns = setting("alpha_pattern").and_then(Value::as_object).into_iter().flatten();
    let stated = patterns.filter(|it| matches(it.0)).map(|it| it.1).chain(setting("lora_alpha"));
    let stated = stated.filter_map(Value::as_f64).next().map(|alpha| alpha as f32);
    let own = alpha.map(Entry::scalar).transpose()?;
    let is_stabilised = setting("use_rslora") == Some(&Value::Bool(true));
    let divisor = if is_stabilised { (rank as f32).sqrt() } else { rank as f32 };
    Ok(own.or(stated).unwrap_or(rank as f32) / divisor)
}
