//! Finds a model's skills and adapters by name.

use quantmill_models::{LoadedModel, Variant};

use crate::{Adaptation, Error, Result};

/// The skills and adapters of an engine. Any thread may keep a clone.
#[derive(Clone, Debug)]
pub struct Adaptations {
    /// The names of the skills, and the names and digests of the adapters.
    skills: Vec<String>,
    adapters: Vec<(String, u64)>,
    /// For each adapter, whether it changes the vision tower.
    change_tower: Vec<bool>,
    variants: Vec<Variant>,
}

impl Adaptations {
    pub(crate) fn of(model: &LoadedModel) -> Self {
        Self {
            skills: model.skills().map(String::from).collect(),
            adapters: model.adapters().iter().map(|it| (it.name.clone(), it.digest)).collect(),
            change_tower: model.adapters().iter().map(|it| it.changes_tower).collect(),
            variants: model.variants(),
        }
    }

    /// Refuses an adapter whose answers about pictures would be wrong.
    pub(crate) fn check_for_pictures(&self, adaptation: Adaptation) -> Result<()> {
        match adaptation.adapter.map(|(id, _)| id as usize) {
            Some(id) if self.change_tower.get(id) == Some(&true) => Err(Error::Request(format!(
                "the adapter `{}` also changes the vision tower, which cannot be adapted; for \
                 pictures, merge it into its model",
                self.adapters[id].0
            ))),
            _ => Ok(()),
        }
    }

    /// The adaptation with the skill and the adapter of these names.
    pub fn find(&self, skill: Option<&str>, adapter: Option<&str>) -> Result<Adaptation> {
        let find = |kind: &str, name: &str, known: Vec<&str>| {
            known.iter().position(|&it| it == name).ok_or_else(|| {
                let known = if known.is_empty() { "none".into() } else { known.join(", ") };
                Error::Request(format!("no {kind} `{name}` is loaded; these are: {known}"))
            })
        };
        let skills = self.skills.iter().map(String::as_str).collect();
        let adapters = self.adapters.iter().map(|it| it.0.as_str()).collect();
        let skill = skill.map(|name| find("skill", name, skills)).transpose()?;
        let adapter = adapter.map(|name| find("adapter", name, adapters)).transpose()?;
        Ok(self.adaptation_of(skill, adapter))
    }

    /// Each skill and each adapter on its own, with its name.
    pub fn each(&self) -> impl Iterator<Item = (String, Adaptation)> {
        let skills =
            self.skills.iter().zip(0..).map(|(id, at)| (id, self.adaptation_of(Some(at), None)));
        let adapters = self
            .adapters
            .iter()
            .zip(0..)
            .map(|(it, at)| (&it.0, self.adaptation_of(None, Some(at))));
        skills.chain(adapters).map(|(name, adaptation)| (name.clone(), adaptation))
    }

    fn adaptation_of(&self, skill: Option<usize>, adapter: Option<usize>) -> Adaptation {
        let index_of =
            |adapter| self.variants.iter().position(|&it| it == Variant { skill, adapter });
        // An adapter without saved modules runs in the variant that has none.
        let adaptation =
            Adaptation::variant(index_of(adapter).or(index_of(None)).unwrap_or_default());
        adapter.map_or(adaptation, |id| adaptation.with_adapter(id as u32, self.adapters[id].1))
    }
}
