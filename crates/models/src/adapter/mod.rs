//! LoRA adapters. Each is matched with its base model here, and all of a model's adapters then
//! share one resident pool for each weight that any of them changes. The base is never touched.

mod pool;
mod saved_modules;
mod settings;
mod tensors;
mod term;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use quantmill_files::{AdapterFiles, AdapterSettings};

use crate::names::Role;
use crate::{Blueprint, Error, ParameterKind, Parameters, Result};
pub(crate) use pool::Pool;
use settings::Settings;
use tensors::Factors;
use term::{Place, Term};

/// An adapter that fits its model, still in its files.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// What requests call it.
    pub name: String,
    /// A hash of its content and its scale, but not of its name.
    pub digest: u64,
    /// By the name of the weight that they change.
    terms: BTreeMap<String, Vec<Term>>,
    /// The tensors that it replaces whole, if there are any.
    pub(crate) saved_modules: Option<Parameters>,
}

impl Blueprint {
    /// Adds the adapter at `path`, with its low-rank terms multiplied by `scale`. Its saved modules
    /// apply at any scale but 0. All of its tensors must find their weights.
    pub fn add_adapter(&mut self, name: &str, path: &Path, scale: f32) -> Result<()> {
        self.check_name_is_free(name)?;
        let adapter = self.read_adapter(name, &AdapterFiles::open(path)?, scale);
        let refusal =
            |error: Error| Error::Adapter { path: path.into(), problem: error.to_string() };
        self.adapters.push(adapter.map_err(refusal)?);
        Ok(())
    }

    fn read_adapter(&self, name: &str, files: &AdapterFiles, scale: f32) -> Result<Adapter> {
        let settings = Settings::read(&files.settings, &self.architecture.family.gguf)?;
        let (pairs, others) = tensors::sort(files, self.names);
        let config = match &files.settings {
            AdapterSettings::Peft(config) => Some(config),
            AdapterSettings::Gguf(_) => None,
        };
        let (saved, strays): (Vec<_>, Vec<_>) =
            others.into_iter().partition(|entry| config.is_some() && self.has_place_for(entry));
        let mut unmatched: Vec<_> = strays.into_iter().map(|entry| entry.name).collect();
        let terms = self.terms(&pairs, &settings, scale, &mut unmatched)?;
        if !unmatched.is_empty() {
            let names = unmatched.join(", ");
            return Err(Error::Mismatch(format!(
                "these tensors have no place in this model: {names}"
            )));
        }
        if files.entries.is_empty() {
            return Err(Error::Mismatch("it has no tensors".into()));
        }
        let saved_modules = config.map_or(Ok(None), |config| self.saved_modules(&saved, config))?;
        let saved_modules = saved_modules.filter(|_| scale != 0.0);

        let mut hasher = DefaultHasher::new();
        for (weight, terms) in &terms {
            hasher.write(weight.as_bytes());
            terms.iter().for_each(|term| term.hash(&mut hasher));
        }
        if let Some(Parameters { list, tied }) = &saved_modules {
            for parameter in list {
                let packed = parameter.stored.read()?;
                (parameter.name(), tied, packed.format(), packed.bytes()).hash(&mut hasher);
            }
        }
        Ok(Adapter { name: name.into(), digest: hasher.finish(), terms, saved_modules })
    }

    /// Adds to `unmatched` the names of the factors that change none of this model's weights.
    fn terms(
        &self,
        pairs: &[Factors],
        settings: &Settings,
        scale: f32,
        unmatched: &mut Vec<String>,
    ) -> Result<BTreeMap<String, Vec<Term>>> {
        let mut terms = BTreeMap::<_, Vec<Term>>::new();
        for pair in pairs {
            let Some(places) = self.places(pair) else {
                unmatched.extend([&pair.down, &pair.up].map(|factor| factor.name.clone()));
                continue;
            };
            for (weight, place) in places {
                let term = Term::new(pair, place, settings, scale)?;
                let others = terms.entry(weight.into()).or_default();
                if others.iter().any(|other| other.overlaps(&term)) {
                    return Err(Error::Mismatch(format!("it changes `{weight}` twice")));
                }
                others.push(term);
            }
        }
        Ok(terms)
    }

    /// The weights that a pair changes and its place in each, if the model has them. A tied head
    /// can have a low-rank term, though the embedding cannot.
    fn places<'a>(&self, pair: &'a Factors) -> Option<Vec<(&'a str, Place)>> {
        let place = |name: &'a str, expert: Option<usize>, half| {
            let weight = self.architecture.declarations.iter().find(|it| it.name == name)?;
            let is_product =
                !matches!(weight.kind, ParameterKind::Vector | ParameterKind::Embedding);
            let place = Place { shape: weight.shape, rope_heads: weight.rope_heads, expert, half };
            (is_product && expert < Some(weight.shape.stack)).then_some((name, place))
        };
        match &pair.role {
            Role::Whole(name) => Some(vec![place(name, None, None)?]),
            Role::Expert(stack, expert) => Some(vec![place(stack, Some(*expert), None)?]),
            Role::GateAndUp([gate, up]) => {
                Some(vec![place(gate, None, Some(0))?, place(up, None, Some(1))?])
            }
            Role::Scales(_) | Role::Redundant => None,
        }
    }
}
