//! LoRA adapters. Each is matched with its base model here, and all of a model's adapters then
//! share one resident pool for each weight that any of them changes. The base is never touched.

mod pool;
mod settings;
mod term;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::path::Path;

use quantmill_files::{AdapterFiles, Factors, Role};
use quantmill_quant::Shape;

use crate::{Blueprint, Error, Result, Usage};
pub(crate) use pool::Pool;
use settings::Settings;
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
}

impl Blueprint {
    /// Adds the adapter at `path`, with its effect multiplied by `scale`. All of its tensors must
    /// find their weights.
    pub fn add_adapter(&mut self, name: &str, path: &Path, scale: f32) -> Result<()> {
        self.check_name_is_free(name)?;
        let files = AdapterFiles::open(path)?;
        let terms = self
            .terms(&files, scale)
            .map_err(|error| Error::Adapter { path: path.into(), problem: error.to_string() })?;
        let mut hasher = DefaultHasher::new();
        for (weight, terms) in &terms {
            hasher.write(weight.as_bytes());
            terms.iter().for_each(|term| term.hash(&mut hasher));
        }
        self.adapters.push(Adapter { name: name.into(), digest: hasher.finish(), terms });
        Ok(())
    }

    fn terms(&self, files: &AdapterFiles, scale: f32) -> Result<BTreeMap<String, Vec<Term>>> {
        let settings = Settings::read(&files.settings, &self.config)?;
        let shapes = self.adaptable();
        let (mut terms, mut unmatched) = (BTreeMap::<_, Vec<Term>>::new(), files.strays.clone());
        for pair in &files.pairs {
            let Some(places) = places(pair, &shapes) else {
                unmatched.extend([&pair.down, &pair.up].map(|factor| factor.name.clone()));
                continue;
            };
            for (weight, place) in places {
                let term = Term::new(pair, place, &settings, scale, self.config.heads.dim)?;
                let others = terms.entry(weight.into()).or_default();
                if others.iter().any(|other| other.overlaps(&term)) {
                    return Err(Error::Mismatch(format!("it changes `{weight}` twice")));
                }
                others.push(term);
            }
        }
        if !unmatched.is_empty() {
            let names = unmatched.join(", ");
            return Err(Error::Mismatch(format!(
                "these tensors are no low-rank factors of this model's projections: {names}"
            )));
        }
        if terms.is_empty() {
            return Err(Error::Mismatch("it has no tensors".into()));
        }
        Ok(terms)
    }

    /// The weights that can have a low-rank term. A tied head can, though the embedding cannot.
    fn adaptable(&self) -> BTreeMap<&str, Shape> {
        let matrices = self.parts.iter().filter_map(|part| match part.usage {
            Usage::Vector => None,
            Usage::Embedding => Some(("output.weight", part.stored.shape)),
            _ => Some((&*part.name, part.stored.shape)),
        });
        matrices.collect()
    }
}

/// The weights that a pair changes and its place in each, if the model has them.
fn places<'a>(pair: &'a Factors, shapes: &BTreeMap<&str, Shape>) -> Option<Vec<(&'a str, Place)>> {
    let place = |name: &'a str, expert: Option<usize>, half| {
        let shape = *shapes.get(name).filter(|shape| expert < Some(shape.stack))?;
        Some((name, Place { shape, expert, half }))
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
