//! The tensors that PEFT saves whole beside an adapter's factors: `modules_to_save`, trained
//! biases, and copies of the embedding and the head. Each replaces the base model's.

use quantmill_files::{Entry, StoredTensor};
use serde_json::Value;

use super::tensors::name_in_checkpoint;
use crate::keys::FileKind;
use crate::names::{EMBEDDING, HEAD, Role};
use crate::tensors::Tensors;
use crate::{Blueprint, Parameter, Parameters, Result};

impl Blueprint {
    /// Whether a tensor of a PEFT adapter is, or is part of, one of this model's.
    pub(super) fn has_parameter_for(&self, saved: &Entry) -> bool {
        match self.role_of_saved(&saved.name) {
            Role::Whole(name)
            | Role::Transposed(name)
            | Role::Expert(name, _)
            | Role::GateAndUp([name, _]) => {
                let module = name.rsplit_once('.').map(|(module, _)| module);
                let is_joined =
                    self.architecture.joins.iter().any(|it| Some(&*it.module) == module);
                is_joined || self.parameters.get(&name).is_some()
            }
            Role::Scales(module) => self.parameters.get(&format!("{module}.scale")).is_some(),
            Role::Redundant => false,
        }
    }

    /// The tensors among `saved` that differ from this model's, if any does. `config` is
    /// adapter_config.json.
    pub(super) fn saved_modules(
        &self,
        saved: &[Entry],
        config: &Value,
    ) -> Result<Option<Parameters>> {
        let mut tensors = Tensors::gather(saved, |name| self.role_of_saved(name))?;
        tensors.arrange_for(&self.architecture)?;
        let tied = self.parameters.tied && retie(&mut tensors, config, &self.parameters)?;
        let mut tuned = Self { parameters: Parameters { list: vec![], tied }, ..self.clone() };
        for declaration in
            self.architecture.declarations.iter().filter(|it| !tied || it.name != HEAD)
        {
            let Some(own) = self.parameters.get(&declaration.name) else { continue };
            let saved = tensors.take(&declaration.name);
            let saved =
                saved.map(|it| Parameter::new(declaration.clone(), it, FileKind::Checkpoint));
            tuned.parameters.list.push(match saved.transpose()? {
                Some(saved) if !saved.stored.has_values_of(&own.stored)? => saved,
                _ if declaration.name != own.name() => continue,
                _ => own.clone().in_own_format(),
            });
        }
        tuned.unify_expert_formats();
        Ok(Some(self.changes_in(tuned)?).filter(|changes| !changes.list.is_empty()))
    }

    fn role_of_saved(&self, name: &str) -> Role {
        Role::translated(self.names, &name_in_checkpoint(name))
    }
}

/// Resolves the saved embedding and head for a model that ties them, and returns whether they stay
/// tied. PEFT gives a module in `modules_to_save` its own copy. Any other saved tensor is loaded
/// into the shared matrix, where the head's overwrites the embedding's.
fn retie(tensors: &mut Tensors, config: &Value, base: &Parameters) -> Result<bool> {
    let has_own_copy = |saved: &StoredTensor| {
        let name = name_in_checkpoint(&saved.name);
        let mut listed =
            config["modules_to_save"].as_array().into_iter().flatten().flat_map(Value::as_str);
        config["ensure_weight_tying"] != true
            && listed.any(|it| name.ends_with(&format!("{it}.weight")))
    };
    let [embedding, head] = [EMBEDDING, HEAD].map(|name| tensors.take(name));
    let shared = [&head, &embedding].into_iter().flatten().find(|it| !has_own_copy(it)).cloned();
    let shared = shared.or_else(|| Some(base.get(EMBEDDING)?.stored.clone()));
    let [embedding, head] = [embedding, head].map(|it| it.filter(has_own_copy).or(shared.clone()));
    let Some((embedding, head)) = embedding.zip(head) else { return Ok(true) };
    let tied = head.has_values_of(&embedding)?;
    tensors.insert(EMBEDDING.into(), embedding)?;
    tensors.insert(HEAD.into(), head)?;
    Ok(tied)
}
