//! A tower's settings and tensors in one form, from a checkpoint or from llama.cpp's `mmproj` file.

use std::collections::BTreeMap;

use quantmill_files::{Checkpoint, Entry, Gguf, ModelFiles, read_json};
use serde_json::{Value, json};

use super::{TOWERS, TowerKind};
use crate::keys::{Keys, Values};
use crate::names::rename;
use crate::tensors::Tensors;
use crate::{Error, Result};

/// Tensors by their names in GGUF.
pub type Entries = BTreeMap<String, Entry>;

/// The starts of names that play no part: the audio tower, and the head that SigLIP was trained with.
const UNUSED: [&str; 3] = ["a.", "mm.a.", "head."];

/// The kind of tower that a checkpoint has beside its decoder, if it has one.
pub fn kind_in(checkpoint: &Checkpoint) -> Option<&'static TowerKind> {
    let model_type = checkpoint.config()["model_type"].as_str()?;
    let kind = TOWERS.iter().find(|kind| kind.model_types.contains(&model_type))?;
    checkpoint.entries().iter().any(|it| within_tower(kind, &it.name).is_some()).then_some(kind)
}

pub fn open(files: &ModelFiles) -> Result<(&'static TowerKind, Keys, Entries)> {
    let (kind, keys, mut entries) = match files {
        ModelFiles::Checkpoint(checkpoint) => of_checkpoint(checkpoint)?,
        ModelFiles::Gguf(gguf) => of_gguf(gguf)?,
        ModelFiles::Cmf(_) => return Err(Error::NoTower),
    };
    entries.retain(|name, _| !UNUSED.iter().any(|start| name.starts_with(start)));
    Ok((kind, keys, entries))
}

fn of_gguf(gguf: &Gguf) -> Result<(&'static TowerKind, Keys, Entries)> {
    let metadata = gguf.metadata();
    let projector: Option<&str> = metadata.get("clip.vision.projector_type")?;
    let projector = projector.or(metadata.get("clip.projector_type")?).ok_or(Error::NoTower)?;
    let kind = TOWERS.iter().find(|kind| kind.projector == projector).ok_or_else(|| {
        let known = Vec::from_iter(TOWERS.iter().map(|kind| kind.projector)).join(", ");
        Error::UnknownArchitecture { name: projector.into(), known }
    })?;
    let mut keys = Keys::of_gguf(metadata, "clip.vision", &mut Tensors::default())?;
    for name in ["image_mean", "image_std"] {
        keys.replace(name, json!(metadata.get::<&[f32]>(&format!("clip.vision.{name}"))?));
    }
    Ok((kind, keys, gguf.entries().iter().map(|it| (it.name.clone(), it.clone())).collect()))
}

fn of_checkpoint(checkpoint: &Checkpoint) -> Result<(&'static TowerKind, Keys, Entries)> {
    let (kind, config) = (kind_in(checkpoint).ok_or(Error::NoTower)?, checkpoint.config());
    let read = |name: &str| -> Result<Value> {
        let path = checkpoint.folder().join(name);
        Ok(path.exists().then(|| read_json(&path)).transpose()?.unwrap_or_default())
    };
    // transformers 5 nests the image processor's settings in the processor's. Later sources win.
    let (older, newer) = (read("preprocessor_config.json")?, read("processor_config.json")?);
    let of_model = ["scale_factor", "mm_tokens_per_image"].map(|name| (name, config[name].clone()));
    let sources =
        [&older, &newer["image_processor"], &Value::from_iter(of_model), &config["vision_config"]];
    let mut values = Values::new();
    for (name, value) in sources.into_iter().filter_map(Value::as_object).flatten() {
        let members = value.as_object().into_iter().flatten();
        let nested = members.map(|(member, value)| (format!("{name}.{member}"), value.clone()));
        values.extend(nested.chain([(name.clone(), value.clone())]).filter(|it| !it.1.is_null()));
    }
    let named =
        |entry: &Entry| Some((name_in_gguf(kind, within_tower(kind, &entry.name)?), entry.clone()));
    let entries = checkpoint.entries().iter().filter_map(named).collect();
    Ok((kind, Keys::of_checkpoint(&values.into(), kind.defaults), entries))
}

fn within_tower<'a>(kind: &TowerKind, name: &'a str) -> Option<&'a str> {
    kind.modules.iter().find_map(|module| name.strip_prefix(module))
}

/// A table's row names a bare parameter, or a module. An unknown name stays, and is refused later.
fn name_in_gguf(kind: &TowerKind, name: &str) -> String {
    // Gemma 4 wraps each projection in a module that may clamp it.
    let name = name.replace(".linear.", ".");
    let (module, field) = name.rsplit_once('.').unwrap_or_default();
    let renamed = kind.names.iter().copied().flatten().find_map(|(theirs, ours)| {
        let in_module = || Some(format!("{}.{field}", rename(module, theirs, ours)?));
        rename(&name, theirs, ours).or_else(in_module)
    });
    renamed.unwrap_or(name)
}
