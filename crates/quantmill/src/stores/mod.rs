//! The models that are already on this computer, in the stores of other programs or in the hub's
//! cache. They are read in place.

mod lm_studio;
mod modelfile;
mod ollama;

use std::path::PathBuf;

use self::modelfile::Modelfile;

/// A model in the hub's cache, or in the store of ollama or LM Studio.
#[derive(Clone, Debug)]
pub struct StoredModel {
    /// The name that loads it.
    pub name: String,
    /// `huggingface`, `ollama` or `lmstudio`.
    pub store: &'static str,
    /// The file or folder to open.
    pub path: PathBuf,
    /// The size of its files.
    pub bytes: u64,
    /// Its vision tower, if the store names one.
    pub(crate) projector: Option<PathBuf>,
    /// A LoRA adapter that the store counts as part of it.
    pub(crate) adapter: Option<PathBuf>,
    pub(crate) modelfile: Modelfile,
}

impl StoredModel {
    pub(crate) fn new(
        store: &'static str,
        name: String,
        path: PathBuf,
        files: impl IntoIterator<Item = PathBuf>,
    ) -> Self {
        let bytes = files.into_iter().filter_map(|it| Some(it.metadata().ok()?.len())).sum();
        Self {
            name,
            store,
            path,
            bytes,
            projector: None,
            adapter: None,
            modelfile: Modelfile::default(),
        }
    }
}

/// Every whole model in every store, by store and then by name.
pub fn stored_models() -> Vec<StoredModel> {
    let mut all = [ollama::list(), lm_studio::list()].concat();
    #[cfg(feature = "hub")]
    all.extend(crate::hub::list());
    all.sort_by_key(|it| (it.store, it.name.to_lowercase()));
    all
}

/// The model of this name in ollama's store, or else in LM Studio's.
pub(crate) fn find(name: &str) -> Option<StoredModel> {
    ollama::find(name).or_else(|| lm_studio::find(name))
}
