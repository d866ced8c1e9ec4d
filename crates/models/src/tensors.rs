//! A model's tensors in one convention, whatever their file: GGUF's names, and experts in stacks.

use std::collections::BTreeMap;

use quantmill_files::{Entry, Error, Result, StoredTensor};

use crate::names::Role;
use crate::trace::Shapes;

/// Tensors by name. A model takes those that it declares, and any that is left is unknown to it.
#[derive(Clone, Debug, Default)]
pub struct Tensors {
    by_name: BTreeMap<String, StoredTensor>,
    /// The file's names for those that are known, but that the model has no use for.
    pub skipped: Vec<String>,
}

impl Tensors {
    pub fn gather(entries: &[Entry], role_of: impl Fn(&str) -> Role) -> Result<Self> {
        let (mut tensors, mut experts, mut scales) = (Self::default(), vec![], vec![]);
        for entry in entries {
            match role_of(&entry.name) {
                Role::Whole(name) => tensors.insert(name, StoredTensor::whole(entry)?)?,
                Role::Expert(stack, index) => {
                    experts.push((stack, index, StoredTensor::whole(entry)?))
                }
                Role::GateAndUp([gate, up]) => {
                    let both = StoredTensor::whole(entry)?;
                    tensors.insert(gate, both.half(0)?)?;
                    tensors.insert(up, both.half(1)?)?;
                }
                Role::Scales(weight) => scales.push((weight, entry)),
                Role::Redundant => {}
            }
        }
        experts.sort_by_key(|(_, index, _)| *index);
        let mut stacks = BTreeMap::new();
        for (name, index, expert) in experts {
            stacks.entry(name).or_insert_with(|| expert.empty_stack()).push(index, expert)?;
        }
        stacks.into_iter().try_for_each(|(name, stack)| tensors.insert(name, stack))?;
        for (name, entry) in scales {
            let missing = || Error::tensor(&entry.name, format!("needs `{name}` in NVFP4"));
            tensors.by_name.get_mut(&name).ok_or_else(missing)?.set_scales(entry)?;
        }
        Ok(tensors)
    }

    /// Removes a tensor, if there is one of that name.
    pub fn take(&mut self, name: &str) -> Option<StoredTensor> {
        self.by_name.remove(name)
    }

    /// Removes the tensors whose names `is_unused` picks, and remembers them.
    pub fn skip(&mut self, is_unused: impl Fn(&str) -> bool) {
        let unused = self.by_name.extract_if(.., |name, _| is_unused(name));
        self.skipped.extend(unused.map(|(_, stored)| stored.name));
    }

    /// Those that have not been taken.
    pub fn iter(&self) -> impl Iterator<Item = (&String, &StoredTensor)> {
        self.by_name.iter()
    }

    pub fn shapes(&self) -> Shapes {
        self.iter().map(|(name, stored)| (name.clone(), stored.shape)).collect()
    }

    pub fn insert(&mut self, name: String, stored: StoredTensor) -> Result<()> {
        match self.by_name.insert(name, stored) {
            Some(earlier) => Err(Error::tensor(&earlier.name, "is stored under two names")),
            None => Ok(()),
        }
    }
}
