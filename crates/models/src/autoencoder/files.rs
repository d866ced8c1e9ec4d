//! Finds an image autoencoder's tensors in its files, and renames them to diffusers' current names.
//! Files may use those, diffusers' older names, or the names of LDM.

use std::collections::BTreeMap;
use std::path::Path;

use quantmill_files::{Checkpoint, Cmf, Entry, read_json, safetensors_entries};
use serde_json::{Value, json};

use crate::{Error, Result};

/// Old parts of names, and their replacements. The dots make each match whole components only.
const RENAMED: &[(&str, &str)] = &[
    (".enc.", ".encoder."),
    (".mid.block_1.", ".mid_block.resnets.0."),
    (".mid.block_2.", ".mid_block.resnets.1."),
    (".mid.attn_1.", ".mid_block.attentions.0."),
    (".attentions.0.norm.", ".attentions.0.group_norm."),
    (".q.", ".to_q."),
    (".k.", ".to_k."),
    (".v.", ".to_v."),
    (".proj_out.", ".to_out.0."),
    (".query.", ".to_q."),
    (".key.", ".to_k."),
    (".value.", ".to_v."),
    (".proj_attn.", ".to_out.0."),
    (".down.", ".down_blocks."),
    (".block.", ".resnets."),
    (".downsample.", ".downsamplers.0."),
    (".upsample.", ".upsamplers.0."),
    (".nin_shortcut.", ".conv_shortcut."),
    (".norm_out.", ".conv_norm_out."),
    (".encoder.quant_conv.", ".quant_conv."),
    (".decoder.post_quant_conv.", ".post_quant_conv."),
];

/// An open autoencoder.
#[derive(Clone, Debug)]
pub struct AutoencoderFiles {
    /// Its config.json, or null for a file that comes alone.
    pub config: Value,
    /// Its tensors by name.
    pub tensors: BTreeMap<String, Entry>,
    /// The names of the other tensors, if its file is a whole diffusion model.
    pub others: Vec<String>,
}

impl AutoencoderFiles {
    /// Opens a diffusers folder, a pipeline's folder with that as `vae`, a safetensors file, or a
    /// CMF file with an autoencoder among its components.
    pub fn open(path: &Path) -> Result<Self> {
        let nested = path.join("vae");
        let path = if nested.is_dir() { &nested } else { path };
        let entries = match Cmf::is_named(path) {
            true => Cmf::open(path)?.entries().to_vec(),
            false => safetensors_entries(path, "diffusion_pytorch_model")?,
        };
        let prefix = entries.iter().find_map(|entry| {
            let halves = ["encoder", "decoder", "enc"];
            halves
                .iter()
                .find_map(|half| entry.name.strip_suffix(".conv_in.weight")?.strip_suffix(half))
        });
        let prefix = prefix.ok_or_else(|| Error::NoAutoencoder(path.into()))?;
        let (own, others): (Vec<_>, Vec<_>) =
            entries.iter().partition(|it| it.name.starts_with(prefix));
        let names = || own.iter().map(|entry| &entry.name[prefix.len()..]);
        let top_level = names().filter_map(|name| ldm_level(name).map(|(level, _)| level)).max();
        let renamed = names().map(|name| diffusers_name(name, top_level.unwrap_or(0)));
        let tensors: BTreeMap<_, _> = renamed.zip(own.iter().copied().cloned()).collect();

        let config = match tensors.get("config_json") {
            Some(embedded) => embedded.parse_json(path)?,
            None => config_beside(path)?,
        };
        // CMF stores only one frame of MiniMax-H3's kernels, so their shapes do not identify the
        // model, and its configuration has keys of its own.
        let minimax = json!({
            "_class_name": "AutoencoderKLMiniMaxH3",
            "spatial_downsample_factors": config["space_down"],
        });
        let config = if prefix == "vvae." { minimax } else { config };
        Ok(Self {
            config,
            tensors,
            others: others.iter().map(|entry| entry.name.clone()).collect(),
        })
    }
}

/// The config.json in the same folder, or null. Next to a single file it may belong to another
/// model, so there it counts only if it names an autoencoder class.
fn config_beside(path: &Path) -> Result<Value> {
    let config = Checkpoint::folder_of(path).join("config.json");
    let config = config.exists().then(|| read_json(&config)).transpose()?;
    let is_ours = |config: &Value| {
        config["_class_name"].as_str().is_some_and(|it| it.starts_with("Autoencoder"))
    };
    Ok(config.filter(|config| path.is_dir() || is_ours(config)).unwrap_or_default())
}

/// LDM numbers a decoder's levels from the image, and diffusers from the latent.
fn ldm_level(name: &str) -> Option<(usize, &str)> {
    let (level, rest) = name.strip_prefix("decoder.up.")?.split_once('.')?;
    Some((level.parse().ok()?, rest))
}

fn diffusers_name(name: &str, top_level: usize) -> String {
    let dotted = match ldm_level(name) {
        Some((level, rest)) => format!(".decoder.up_blocks.{}.{rest}", top_level - level),
        None => format!(".{name}"),
    };
    RENAMED.iter().fold(dotted, |name, (old, new)| name.replacen(old, new, 1)).split_off(1)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_whole_components_are_renamed() {
        for (old, new) in [
            ("encoder.mid.attn_1.q.weight", "encoder.mid_block.attentions.0.to_q.weight"),
            ("decoder.up.0.block.2.norm1.bias", "decoder.up_blocks.3.resnets.2.norm1.bias"),
            (
                "encoder.down.1.downsample.conv.bias",
                "encoder.down_blocks.1.downsamplers.0.conv.bias",
            ),
            ("decoder.norm_out.weight", "decoder.conv_norm_out.weight"),
        ] {
            assert_eq!([old, new].map(|name| super::diffusers_name(name, 3)), [new; 2]);
        }
    }
}
