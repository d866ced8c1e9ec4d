//! LoRA adapters. Each is checked against its base model here. On the device, each weight that any
//! adapter targets has one pool with the factors of all adapters. Base weights never change.

mod config;
mod delta;
mod pool;
mod saved_modules;
mod tensors;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use quantmill_files::{AdapterFiles, AdapterSettings};

use crate::convention::Axis;
use crate::names::Role;
use crate::{Blueprint, Error, ParameterKind, Parameters, Result};
use config::LoraConfig;
use delta::{LoraDelta, LoraTarget};
pub(crate) use pool::LoraPool;
use tensors::FactorPair;

/// An adapter that fits its model, still in its files.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// What requests call it.
    pub name: String,
    /// A hash of its content and its scale, but not of its name.
    pub digest: u64,
    /// Whether it also changes the vision tower, which cannot be adapted. It then serves only text.
    pub changes_tower: bool,
    /// Its LoRA deltas, by the name of the weight that they change.
    deltas: BTreeMap<String, Vec<LoraDelta>>,
    /// The tensors that it replaces whole, if there are any.
    pub(crate) saved_modules: Option<Parameters>,
}

impl Blueprint {
    /// Adds the adapter at `path`, with its LoRA deltas multiplied by `scale`. Its saved modules
    /// apply at any scale but 0. Every one of its tensors must match a weight of the model.
    pub fn add_adapter(&mut self, name: &str, path: &Path, scale: f32) -> Result<()> {
        self.check_name_is_free(name)?;
        let adapter = self.read_adapter(name, &AdapterFiles::open(path)?, scale);
        let refusal =
            |error: Error| Error::Adapter { path: path.into(), problem: error.to_string() };
        self.adapters.push(adapter.map_err(refusal)?);
        Ok(())
    }

    fn read_adapter(&self, name: &str, files: &AdapterFiles, scale: f32) -> Result<Adapter> {
        let settings = LoraConfig::read(&files.settings, &self.architecture.family.gguf)?;
        let unused = self.architecture.family.unused;
        let (mut pairs, others) = tensors::split_pairs(files, self.names, unused);
        pairs
            .retain(|it| !matches!(&it.role, Role::Whole(name) if self.architecture.ignores(name)));
        let config = match &files.settings {
            AdapterSettings::Peft(config) => Some(config),
            AdapterSettings::Gguf(_) => None,
        };
        let (saved, unknown): (Vec<_>, Vec<_>) =
            others.into_iter().partition(|entry| config.is_some() && self.has_parameter_for(entry));
        let mut unmatched: Vec<_> = unknown.into_iter().map(|entry| entry.name).collect();
        let deltas = self.deltas(&pairs, &settings, scale, &mut unmatched)?;
        if !unmatched.is_empty() {
            let names = unmatched.join(", ");
            return Err(Error::Mismatch(format!(
                "these tensors have no place in this model: {names}"
            )));
        }
        if deltas.is_empty() && saved.is_empty() {
            return Err(Error::Mismatch("it has no tensors for the language model".into()));
        }
        let saved_modules = config.map_or(Ok(None), |config| self.saved_modules(&saved, config))?;
        let saved_modules = saved_modules.filter(|_| scale != 0.0);

        let mut hasher = DefaultHasher::new();
        for (weight, deltas) in &deltas {
            hasher.write(weight.as_bytes());
            deltas.iter().for_each(|delta| delta.hash(&mut hasher));
        }
        if let Some(Parameters { list, tied }) = &saved_modules {
            for parameter in list {
                let packed = parameter.stored.read()?;
                (parameter.name(), tied, packed.format(), packed.bytes()).hash(&mut hasher);
            }
        }
        let changes_tower = scale != 0.0 && tensors::changes_tower(files, unused);
        Ok(Adapter {
            name: name.into(),
            digest: hasher.finish(),
            changes_tower,
            deltas,
            saved_modules,
        })
    }

    /// The deltas for each weight. Factors that target no weight of this model have their names
    /// added to `unmatched`.
    fn deltas(
        &self,
        pairs: &[FactorPair],
        settings: &LoraConfig,
        scale: f32,
        unmatched: &mut Vec<String>,
    ) -> Result<BTreeMap<String, Vec<LoraDelta>>> {
        let mut deltas = BTreeMap::<_, Vec<LoraDelta>>::new();
        for pair in pairs {
            let Some(targets) = self.targets(pair, settings) else {
                unmatched.extend([&pair.down, &pair.up].map(|factor| factor.name.clone()));
                continue;
            };
            for (weight, target) in targets {
                let delta = LoraDelta::new(pair, target, settings, scale)?;
                let others = deltas.entry(weight.clone()).or_default();
                if others.iter().any(|other| other.overlaps(&delta)) {
                    return Err(Error::Mismatch(format!("it changes `{weight}` twice")));
                }
                others.push(delta);
            }
        }
        Ok(deltas)
    }

    /// The weights that a pair targets, or `None` if the model lacks one. A tied head can be a
    /// target, but the embedding cannot.
    fn targets(&self, pair: &FactorPair, config: &LoraConfig) -> Option<Vec<(String, LoraTarget)>> {
        // For a joined matrix, `part` is its count of rows and the rows that are this weight's.
        let target = |name: &str, expert: Option<usize>, part: Option<(usize, Vec<usize>)>| {
            let weight = self.architecture.declaration(name)?;
            let (shape, is_matmul) = (
                weight.shape,
                !matches!(
                    weight.kind,
                    ParameterKind::Vector | ParameterKind::Embedding | ParameterKind::Heads
                ),
            );
            let (pair_rows, mut rows) = part.unwrap_or((shape.rows, (0..shape.rows).collect()));
            let mut columns = Vec::from_iter(0..shape.columns);
            if let Some(order) = config.order_of(weight).filter(|_| is_matmul) {
                let list = if order.axis == Axis::Rows { &mut rows } else { &mut columns };
                *list = order.apply_to_list(list);
            }
            let target = LoraTarget { shape, expert, pair_rows, rows, columns };
            (is_matmul && expert < Some(shape.stack)).then(|| (name.to_owned(), target))
        };
        match &pair.role {
            Role::Whole(name) | Role::Transposed(name) => {
                let module = name.strip_suffix(".weight")?;
                let Some(join) = self.architecture.joins.iter().find(|it| it.module == module)
                else {
                    return Some(vec![target(name, None, None)?]);
                };
                let of_part = |part: &str| {
                    target(&format!("{part}.weight"), None, Some((join.rows(), join.rows_of(part))))
                };
                join.parts().into_iter().map(of_part).collect()
            }
            Role::Expert(stack, expert) => Some(vec![target(stack, Some(*expert), None)?]),
            Role::GateAndUp([gate, up]) => {
                let rows = self.architecture.declaration(gate)?.shape.rows;
                let half = |name: &str, first: usize| {
                    target(name, None, Some((2 * rows, (first..first + rows).collect())))
                };
                Some(vec![half(gate, 0)?, half(up, rows)?])
            }
            Role::Scales(_) | Role::Redundant => None,
        }
    }
}
