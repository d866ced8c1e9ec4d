//! A model's tensors in one convention, whatever their file: GGUF's names, and experts in stacks.

use std::collections::BTreeMap;

use quantmill_files::{Entry, Error, Result, StoredTensor};
use quantmill_quant::Shape;

use crate::Architecture;
use crate::join::Join;
use crate::names::Role;
use crate::trace::Shapes;

/// Tensors by name. A model takes those that it declares, and any that is left is unknown to it.
#[derive(Clone, Debug, Default)]
pub struct Tensors {
    by_name: BTreeMap<String, StoredTensor>,
    /// Each `.scale` tensor with its module, until [`Tensors::arrange_for`] finds out what it is.
    scales: Vec<(String, Entry)>,
    /// The file's names for those that are known, but that the model has no use for.
    pub skipped: Vec<String>,
    /// Whether zero-centred norm weights have their 1 already, although they are from a checkpoint.
    pub gains_are_whole: bool,
}

impl Tensors {
    pub fn gather(entries: &[Entry], role_of: impl Fn(&str) -> Role) -> Result<Self> {
        let (mut tensors, mut experts) = (Self::default(), vec![]);
        for entry in entries {
            match role_of(&entry.name) {
                Role::Whole(name) => tensors.insert(name, StoredTensor::whole(entry)?)?,
                Role::Transposed(name) => {
                    let stored = StoredTensor::whole(entry)?.transposed()?;
                    match Role::in_gguf(&name) {
                        Role::GateAndUp(names) => tensors.insert_halves(names, &stored)?,
                        _ => tensors.insert(name, stored)?,
                    }
                }
                Role::Expert(stack, index) => {
                    experts.push((stack, index, StoredTensor::whole(entry)?))
                }
                Role::GateAndUp(names) => {
                    tensors.insert_halves(names, &StoredTensor::whole(entry)?)?
                }
                Role::Scales(module) => tensors.scales.push((module, entry.clone())),
                Role::Redundant => {}
            }
        }
        experts.sort_by_key(|(_, index, _)| *index);
        let mut stacks = BTreeMap::new();
        for (name, index, expert) in experts {
            stacks.entry(name).or_insert_with(|| expert.empty_stack()).push(index, expert)?;
        }
        stacks.into_iter().try_for_each(|(name, stack)| tensors.insert(name, stack))?;
        Ok(tensors)
    }

    fn insert_halves(&mut self, [first, second]: [String; 2], both: &StoredTensor) -> Result<()> {
        self.insert(first, both.select_rows(2, &[0])?)?;
        self.insert(second, both.select_rows(2, &[1])?)
    }

    /// Brings them into the form that `architecture` declares: attaches scales, splits joined
    /// matrices, and drops the tensors that it ignores.
    pub fn arrange_for(&mut self, architecture: &Architecture) -> Result<()> {
        for (module, entry) in std::mem::take(&mut self.scales) {
            let (own_name, weight) = (format!("{module}.scale"), format!("{module}.weight"));
            if architecture.declaration(&own_name).is_some() {
                self.insert(own_name, StoredTensor::whole(&entry)?)?;
            } else {
                let missing =
                    || Error::tensor(&entry.name, format!("needs `{weight}` in NVFP4 or F8_E4M3"));
                self.by_name.get_mut(&weight).ok_or_else(missing)?.set_scales(&entry)?;
            }
        }
        architecture.joins.iter().try_for_each(|join| self.split(join))?;
        self.by_name.retain(|name, _| !architecture.ignores(name));
        Ok(())
    }

    fn split(&mut self, join: &Join) -> Result<()> {
        for field in ["weight", "bias"] {
            let Some(joined) = self.take(&format!("{}.{field}", join.module)) else { continue };
            let (is_bias, rows) = (field == "bias", join.rows());
            let found = if is_bias { joined.shape.columns } else { joined.shape.rows };
            if found != rows {
                let problem = format!("has {found} outputs, but the configuration makes it {rows}");
                return Err(Error::tensor(&joined.name, problem));
            }
            let select =
                if is_bias { StoredTensor::select_columns } else { StoredTensor::select_rows };
            for part in join.parts() {
                let is_transposed = join.transposed_part.as_deref() == Some(part);
                let whole = if is_transposed { joined.in_floats() } else { joined.clone() };
                let mut own = select(&whole, rows, &join.rows_of(part))?;
                if join.transposed_part.is_some() {
                    let shape = Shape {
                        stack: join.groups,
                        rows: own.shape.rows / join.groups,
                        ..own.shape
                    };
                    own = own.reshaped(shape);
                }
                let own = if is_transposed { own.transposed()? } else { own };
                self.insert(format!("{part}.{field}"), own)?;
            }
        }
        Ok(())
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

    /// Removes the biases that are all zeros. AutoGPTQ writes one for every projection.
    pub fn drop_zero_biases(&mut self) -> Result<()> {
        let mut zeros = vec![];
        for (name, stored) in self.iter().filter(|(name, _)| name.ends_with(".bias")) {
            zeros.extend(stored.read()?.decode().iter().all(|&it| it == 0.0).then(|| name.clone()));
        }
        self.by_name.retain(|name, _| !zeros.contains(name));
        Ok(())
    }

    /// Skips the layers after a decoder's last, which are for multi-token prediction.
    pub fn skip_layers_from(&mut self, first: usize) {
        let layer_of = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse().ok();
        self.skip(|name| layer_of(name) >= Some(first));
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
