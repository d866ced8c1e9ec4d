//! Skills: whole tensors that take the place of a base model's.

use quantmill_files::ModelFiles;

use crate::{Blueprint, Parameters, Result};

/// A fine-tune that shares all its other tensors with its base model.
#[derive(Clone, Debug)]
pub struct Skill {
    /// What requests call it.
    pub id: String,
    /// The tensors that it replaces.
    pub changes: Parameters,
}

impl Blueprint {
    /// Adds a skill of the model's own files, quantised as the model is.
    pub fn add_skill(&mut self, files: &ModelFiles, id: &str) -> Result<()> {
        self.check_name_is_free(id)?;
        let changes = self.changes_in(Self::read(files, Some(id))?)?;
        self.skills.push(Skill { id: id.into(), changes });
        Ok(())
    }

    /// The tensors in which `tuned` differs from this model, once it is quantised as this one is.
    pub fn changes_in(&self, mut tuned: Self) -> Result<Parameters> {
        tuned.set_formats(self.recipe);
        tuned.parameters.changes_from(&self.parameters)
    }
}
