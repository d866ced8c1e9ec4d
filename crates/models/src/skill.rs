//! Skills: whole tensors that take the place of a base model's.

use quantmill_files::{ModelFiles, Stored};

use crate::{Blueprint, Error, Part, Recipe, Result, Usage};

impl Blueprint {
    /// Adds a skill of the model's own files. `recipe` is the one that the model was given.
    pub fn add_skill(
        &mut self,
        files: &ModelFiles,
        id: &str,
        recipe: Option<Recipe>,
    ) -> Result<()> {
        self.check_name_is_free(id)?;
        let mut tuned = Self::read(files, Some(id))?;
        tuned.set_formats(recipe);
        self.skills.push((id.into(), tuned.changes_from(self)?));
        Ok(())
    }

    /// Its tensors that differ from those of `base`.
    pub fn changes_from(self, base: &Self) -> Result<Vec<Part>> {
        let outline = |part: &Part| (part.name.clone(), part.stored.shape);
        if !self.parts.iter().map(outline).eq(base.parts.iter().map(outline)) {
            return Err(Error::Mismatch("the skill has other tensors than its base model".into()));
        }
        let mut changes = vec![];
        for (ours, theirs) in self.parts.into_iter().zip(&base.parts) {
            // Replacing a gate of experts can widen the up beside it.
            let reformatted = ours.usage != Usage::Router && ours.format != theirs.format;
            if reformatted || !have_same_values(&ours.stored, &theirs.stored)? {
                changes.push(ours);
            }
        }
        Ok(changes)
    }
}

fn have_same_values(ours: &Stored, theirs: &Stored) -> Result<bool> {
    if ours.is(theirs) {
        return Ok(true);
    }
    let (left, right) = (ours.read()?, theirs.read()?);
    let same = if left.format() == right.format() {
        (left.bytes(), left.matrix_scales()) == (right.bytes(), right.matrix_scales())
    } else {
        left.decode() == right.decode()
    };
    [ours, theirs].into_iter().for_each(Stored::release);
    Ok(same)
}
