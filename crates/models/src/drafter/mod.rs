//! Drafters: small models that guess the next tokens of a target model, for speculative decoding.
//!
//! A drafter is traced and matched with its tensors as any model is. This file reads the three
//! kinds, and [`load`] binds them to a device and to their target.

mod load;

use quantmill_files::{Entry, ModelFiles};

pub use self::load::{DraftSizes, LoadedDrafter};
use crate::blueprint::ModelSource;
use crate::families::{self, Family};
use crate::keys::{self, FileKind, Keys};
use crate::names::{HEAD, Role};
use crate::tensors::Tensors;
use crate::{Architecture, Blueprint, Error, Parameter, Result};

/// The tensor with the hidden state that a drafter reads.
pub(crate) const HIDDEN_INPUT: &str = "hidden_input";
/// The tensor that receives the hidden state for its next draft.
pub(crate) const HIDDEN_OUTPUT: &str = "hidden_output";
/// The target's embedding, as a drafter names it.
pub(crate) const TARGET_EMBEDDING: &str = "target.token_embd.weight";
/// The target's head, likewise.
pub(crate) const TARGET_HEAD: &str = "target.output.weight";

/// What checkpoints call the modules of an MTP block that a decoder's layer lacks, and GGUF's names:
/// Qwen's, then Nemotron's.
const MTP_NAMES: [(&str, &str); 9] = [
    ("mtp.fc.", "nextn.eh_proj."),
    ("mtp.pre_fc_norm_embedding.", "nextn.enorm."),
    ("mtp.pre_fc_norm_hidden.", "nextn.hnorm."),
    ("mtp.norm.", "nextn.shared_head_norm."),
    ("mtp.layers.0.eh_proj.", "nextn.eh_proj."),
    ("mtp.layers.0.enorm.", "nextn.enorm."),
    ("mtp.layers.0.hnorm.", "nextn.hnorm."),
    ("mtp.layers.1.norm.", "post_attention_norm."),
    ("mtp.layers.1.final_layernorm.", "nextn.shared_head_norm."),
];

/// How a drafter relates to its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DraftKind {
    /// An MTP block. It reads the target's hidden state, and has a KV cache of its own.
    Mtp,
    /// Gemma 4's drafter. It reads the target's hidden state and the target's KV caches.
    Assistant,
    /// A whole language model with the target's vocabulary.
    Model,
}

/// The commonest tokens, to which drafts are confined so that only their rows of the head are read.
/// BPE numbers tokens in the order of their frequency, so these are the first ids.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shortlist {
    /// How many they are. A vocabulary of less than 3/2 as many gets no shortlist.
    pub tokens: usize,
    /// A request drafts with the whole head while fewer of its recent tokens are on the list than
    /// this share, as in most languages but English.
    pub least_coverage: f32,
}

impl Default for Shortlist {
    fn default() -> Self {
        Self { tokens: 1 << 16, least_coverage: 0.875 }
    }
}

/// A drafter that fits its target, and is still in its files.
#[derive(Clone, Debug)]
pub struct DraftBlueprint {
    /// How it relates to its target.
    pub kind: DraftKind,
    /// Its own architecture and tensors.
    pub model: Blueprint,
    /// The tokens of its smaller head.
    pub shortlist: Shortlist,
    /// The matrix that makes its logits, which may be the target's.
    head: Option<Parameter>,
}

impl Blueprint {
    /// The kind of drafter that is published for models of its family, if any is.
    pub fn published_drafter(&self) -> Option<DraftKind> {
        families::published_drafter(self.architecture.family)
    }

    /// Makes the MTP block in the model's own files its drafter. Returns whether they have one.
    pub fn add_own_drafter(&mut self, files: &ModelFiles) -> Result<bool> {
        if self.published_drafter() != Some(DraftKind::Mtp) || !has_mtp_block(files) {
            return Ok(false);
        }
        self.set_drafter(DraftKind::Mtp, self.read_mtp_block(files)?);
        let layers = self.architecture.layers();
        self.skipped.retain(|name| !is_of_mtp_block(name, layers));
        Ok(true)
    }

    /// Makes other files its drafter: an MTP block alone, Gemma 4's drafter, or a whole model.
    pub fn add_drafter(&mut self, files: &ModelFiles) -> Result<()> {
        let (source, target) = (ModelSource::open(files, None)?, &self.architecture);
        let (kind, model) = if source.family.is_drafter() {
            require(self.published_drafter() == Some(DraftKind::Assistant), "architecture")?;
            let projection = source.tensors.shapes().remove("nextn.post_projection.weight");
            require(projection.is_none_or(|it| it.rows == target.hidden()), "width")?;
            (DraftKind::Assistant, Self::match_tensors(source, Some(target))?)
        } else if source.is_mtp_block_alone(files) {
            (DraftKind::Mtp, self.read_mtp_block(files)?)
        } else {
            (DraftKind::Model, Self::read(files, None)?)
        };
        check_drafts_for(&model.architecture, target)?;
        self.set_drafter(kind, model);
        Ok(())
    }

    fn set_drafter(&mut self, kind: DraftKind, mut model: Self) {
        model.set_formats(self.recipe);
        let owner = if kind == DraftKind::Mtp { &*self } else { &model };
        let (head, shortlist) = (owner.parameters.get(HEAD).cloned(), Shortlist::default());
        self.drafter = Some(Box::new(DraftBlueprint { kind, model, shortlist, head }));
    }

    fn read_mtp_block(&self, files: &ModelFiles) -> Result<Self> {
        let (mut source, target) = (ModelSource::open(files, None)?, &self.architecture);
        require(
            source.family.gguf.architecture == target.family.gguf.architecture,
            "architecture",
        )?;
        check_size(&mut source.keys, target)?;
        let (layers, family) = (target.layers(), source.family);
        let is_checkpoint = source.keys.kind() == FileKind::Checkpoint;
        let of_block = |entry: &&Entry| is_of_mtp_block(&entry.name, layers);
        let entries = Vec::from_iter(files.entries().iter().filter(of_block).cloned());
        source.tensors = Tensors::gather(&entries, |name| match is_checkpoint {
            true => role_in_mtp_block(name, family, layers),
            false => Role::in_gguf(name),
        })?;
        Self::match_tensors(source, Some(target))
    }
}

impl ModelSource {
    /// Whether its files have an MTP block, and none of the decoder's layers.
    pub fn is_mtp_block_alone(&self, files: &ModelFiles) -> bool {
        has_mtp_block(files) && !self.tensors.iter().any(|(name, _)| name.starts_with("blk."))
    }
}

fn has_mtp_block(files: &ModelFiles) -> bool {
    let is_marker =
        |name: &str| name.ends_with("mtp.fc.weight") || name.ends_with(".eh_proj.weight");
    files.entries().iter().any(|entry| is_marker(&entry.name))
}

/// GGUF, DeepSeek and GLM number the block as the layer after the decoder's last.
fn is_of_mtp_block(name: &str, layers: usize) -> bool {
    let starts = ["mtp.".into(), format!("blk.{layers}."), format!("model.layers.{layers}.")];
    starts.iter().any(|start| name.starts_with(start))
}

fn role_in_mtp_block(name: &str, family: &Family, layers: usize) -> Role {
    let own = MTP_NAMES.iter().find_map(|(theirs, ours)| {
        Some(Role::Whole(format!("blk.{layers}.{ours}{}", name.strip_prefix(theirs)?)))
    });
    // Nemotron's block has its attention and its experts in two layers.
    let name = name.replacen("mtp.layers.1.mixer.", "mtp.layers.0.mixer.", 1);
    let in_decoder = name.replacen("mtp.layers.0.", &format!("model.layers.{layers}."), 1);
    own.unwrap_or_else(|| Role::translated(family.names, &in_decoder))
}

fn check_size(keys: &mut Keys, target: &Architecture) -> Result<()> {
    require(keys.peek(keys::LAYERS)? == Some(target.layers()), "layer count")?;
    require(keys.peek(keys::HIDDEN)? == Some(target.hidden()), "width")
}

fn check_drafts_for(drafter: &Architecture, target: &Architecture) -> Result<()> {
    /// Sizes of one family pad their embeddings differently.
    const MAX_PADDING: usize = 512;

    require(drafter.vocabulary().abs_diff(target.vocabulary()) <= MAX_PADDING, "vocabulary")?;
    if drafter.body().slot_bytes() > 0 && target.body().slot_bytes() == 0 {
        return Err(Error::Mismatch("a recurrent model can draft only for another".into()));
    }
    Ok(())
}

fn require(is_same: bool, what: &str) -> Result<()> {
    let mismatch = || Error::Mismatch(format!("the drafter is for a model of another {what}"));
    is_same.then_some(()).ok_or_else(mismatch)
}
