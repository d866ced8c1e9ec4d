//! Vision towers, which turn a picture into rows that take the place of tokens in a prompt.
//!
//! Each kind of tower is one file. Its function reads its settings, adds its ops to a `Network`, and
//! returns the [`Processor`] that prepares its pictures.

pub(crate) mod conformance;
mod gemma3;
mod gemma4;
mod gemma4_unified;
mod network;
mod processor;
mod qwen3;
mod smolvlm;
mod source;
mod step;
mod tensor;
mod vit;

use std::collections::HashSet;
use std::sync::Arc;

use quantmill_files::ModelFiles;
use quantmill_graph::{Bindings, Device, Program};

use self::network::Network;
pub use self::processor::{Layout, PictureTokens, Processor};
use self::source::Entries;
pub use self::step::LoadedTower;
use self::tensor::TowerTensor;
use crate::blueprint::ModelSource;
use crate::keys::{Key, Keys};
use crate::names::NameTable;
use crate::{Blueprint, Error, Result};

const TOWERS: &[TowerKind] =
    &[smolvlm::TOWER, gemma3::TOWER, gemma4::TOWER, gemma4_unified::TOWER, qwen3::TOWER];

/// The name of Gemma 4 12B's tower, whose decoder has a mask of its own.
pub(crate) const GEMMA4_UNIFIED: &str = gemma4_unified::TOWER.projector;

const OUTPUT_WIDTH: Key = Key::new("", "projection_dim", "");

/// One architecture of tower, and how each kind of file stores it.
#[derive(Debug)]
struct TowerKind {
    /// Its `clip.projector_type` in GGUF.
    projector: &'static str,
    /// The `model_type` of the checkpoints that have it.
    model_types: &'static [&'static str],
    /// The families that read its rows.
    decoders: &'static [&'static str],
    /// A JSON object: what transformers assumes where `vision_config` is silent.
    defaults: &'static str,
    /// The starts of its tensors' names in a checkpoint. `names` translates what follows them.
    modules: &'static [&'static str],
    names: &'static [NameTable],
    build: fn(&mut Keys, &mut Network) -> Result<Processor>,
}

/// A tower that is still in its files.
#[derive(Debug)]
pub struct Tower {
    /// What GGUF calls it.
    pub name: &'static str,
    /// How it takes pictures.
    pub processor: Processor,
    /// The size of its weights.
    pub weight_bytes: usize,
    program: Program,
    tensors: Vec<TowerTensor>,
    constants: Vec<(String, Vec<f32>)>,
    position_table: Option<TowerTensor>,
    entries: Entries,
}

/// Whether a model's own files hold a tower.
pub fn has_tower(files: &ModelFiles) -> bool {
    matches!(files, ModelFiles::Checkpoint(checkpoint) if source::kind_in(checkpoint).is_some())
}

impl Blueprint {
    /// Whether there are towers for its family.
    pub fn may_have_tower(&self) -> bool {
        TOWERS.iter().any(|kind| kind.decoders.contains(&self.architecture.family.name()))
    }

    /// Lets it read pictures, with the tower in `tower_files`. `files` are its own. `most_tokens`
    /// bounds the rows of a picture, as far as the tower has a choice of sizes.
    pub fn add_tower(
        &mut self,
        files: &ModelFiles,
        tower_files: &ModelFiles,
        most_tokens: Option<usize>,
    ) -> Result<()> {
        let (kind, mut keys, entries) = source::open(tower_files)?;
        let (family, hidden) = (self.architecture.family.name(), self.architecture.hidden());
        let width = keys.or(OUTPUT_WIDTH, hidden)?;
        if !kind.decoders.contains(&family) || width != hidden {
            return Err(Error::Mismatch(format!(
                "it is a {} tower for a width of {width}, and the model is {family}, {hidden} wide",
                kind.projector
            )));
        }
        let mut tower = Tower::trace(kind, &mut keys, entries, hidden)?;
        tower.processor.limit(most_tokens);
        tower.match_tensors()?;

        // The decoder is traced again, now with inputs for the tower's outputs. Its tensors stay.
        let mut source = ModelSource::open(files, None)?;
        source.keys.tower = Some(kind.projector);
        let mut architecture = Self::match_tensors(source, None)?.architecture;
        if architecture.body().inputs().len() != tower.program.outputs().len() {
            return Err(Error::Mismatch(
                "it and the model differ in their DeepStack layers".into(),
            ));
        }
        if architecture.sees_pictures_both_ways() {
            architecture.indivisible_rows = tower.processor.most_cells();
        }
        (self.architecture, self.tower) = (architecture, Some(Arc::new(tower)));
        Ok(())
    }
}

impl Tower {
    fn trace(kind: &TowerKind, keys: &mut Keys, entries: Entries, width: usize) -> Result<Self> {
        let mut net = Network::new(&entries, width);
        let processor = (kind.build)(keys, &mut net)?;
        let Network { ops, tensors, constants, position_table, .. } = net;
        let (name, program, weight_bytes) = (kind.projector, ops.finish(), 0);
        Ok(Self {
            name,
            processor,
            weight_bytes,
            program,
            tensors,
            constants,
            position_table,
            entries,
        })
    }

    /// Checks that its files hold exactly the tensors that it reads, and counts their bytes.
    fn match_tensors(&mut self) -> Result<()> {
        let mut read = HashSet::new();
        for view in self.tensors.iter().chain(&self.position_table).flat_map(|it| &it.views) {
            view.find(&self.entries)?;
            read.insert(&view.name);
        }
        if let Some((_, entry)) = self.entries.iter().find(|(name, _)| !read.contains(name)) {
            return Err(Error::UnknownTensor { name: entry.name.clone(), architecture: self.name });
        }
        let sizes = self.tensors.iter().map(|tensor| tensor.bytes(&self.entries));
        self.weight_bytes = sizes.sum::<Result<_>>()?;
        Ok(())
    }

    /// Loads its weights, and calls `progress` with the size of each.
    pub(crate) fn load(
        self: &Arc<Self>,
        device: &dyn Device,
        mut progress: impl FnMut(usize),
    ) -> Result<LoadedTower> {
        let (mut bindings, entries) = (Bindings::default(), &self.entries);
        for tensor in &self.tensors {
            let name = tensor.name.clone();
            if tensor.is_vector {
                bindings.tensors.insert(name, device.upload(&tensor.values(entries)?)?);
            } else {
                bindings.weights.insert(name, tensor.load(entries, device)?);
            }
            progress(tensor.bytes(entries)?);
        }
        let table = self.position_table.as_ref().map(|it| it.values(entries)).transpose()?;
        Ok(LoadedTower::new(self.clone(), device, bindings, table.unwrap_or_default())?)
    }
}
