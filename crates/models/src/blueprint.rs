//! A model whose tensors have been matched with its configuration, before any is read.

use quantmill_files::ModelFiles;

use crate::{Adapter, Config, Error, Part, Result, checklist};

/// A complete model that is still in its files.
#[derive(Clone, Debug)]
pub struct Blueprint {
    /// Its variant of the decoder.
    pub config: Config,
    /// Its tensors.
    pub parts: Vec<Part>,
    /// The skills that are loaded beside it: each one's id, and the tensors that it replaces.
    pub skills: Vec<(String, Vec<Part>)>,
    /// The adapters that are loaded beside it.
    pub adapters: Vec<Adapter>,
}

impl Blueprint {
    /// Checks that the files hold exactly the tensors that their configuration calls for. Those of
    /// `skill` take the place of the base model's.
    pub fn read(files: &ModelFiles, skill: Option<&str>) -> Result<Self> {
        if files.entries().is_empty() {
            return Err(Error::NoWeights);
        }
        let mut weights = files.weights_with(skill)?;
        let config = Config::read(files, &mut weights)?;
        let parts = checklist::parts(&config, weights)?;
        Ok(Self { config, parts, skills: vec![], adapters: vec![] })
    }

    pub(crate) fn check_name_is_free(&self, name: &str) -> Result<()> {
        let skills = self.skills.iter().map(|(id, _)| id);
        let mut names = skills.chain(self.adapters.iter().map(|adapter| &adapter.name));
        if names.any(|taken| taken == name) { Err(Error::NameTaken(name.into())) } else { Ok(()) }
    }
}
