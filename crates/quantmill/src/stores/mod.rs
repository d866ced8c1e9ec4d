//! The models that are already on this computer, in the stores of other programs or in the hub's
//! cache. They are read in place. Internal: the command line shares it.

mod lm_studio;
mod ollama;

use std::path::PathBuf;

/// A model in a store.
#[derive(Clone, Debug)]
pub struct Stored {
    /// What commands call it.
    pub name: String,
    /// `huggingface`, `ollama` or `lmstudio`.
    pub store: &'static str,
    /// The file or folder to open.
    pub path: PathBuf,
    /// The size of its files.
    pub bytes: u64,
    /// Its vision tower, if the store names one.
    pub projector: Option<PathBuf>,
    /// A LoRA adapter that the store counts as part of it.
    pub adapter: Option<PathBuf>,
}

impl Stored {
    pub(crate) fn new(
        store: &'static str,
        name: String,
        path: PathBuf,
        files: impl IntoIterator<Item = PathBuf>,
    ) -> Self {
        let bytes = files.into_iter().filter_map(|it| Some(it.metadata().ok()?.len())).sum();
        Self { name, store, path, bytes, projector: None, adapter: None }
    }
}

/// Every model in every store, by store and then by name.
pub fn list() -> Vec<Stored> {
    let mut all = [ollama::list(), lm_studio::list()].concat();
    #[cfg(feature = "hub")]
    all.extend(crate::hub::list());
    all.sort_by_key(|it| (it.store, it.name.to_lowercase()));
    all
}

/// The model of this name in ollama's store, or else in LM Studio's.
pub(crate) fn find(name: &str) -> Option<Stored> {
    ollama::find(name).or_else(|| lm_studio::find(name))
}
