//! A model's tensors: what its family declares of each, where it is, and the format it is wanted
//! in.

use quantmill_files::StoredTensor;
use quantmill_quant::panels::{LANES, PanelLayout};
use quantmill_quant::{Format, Packed, Shape};

use crate::convention::{Axis, Conversion, Permutation, ValueMap};
use crate::keys::FileKind;
use crate::names::{EMBEDDING, HEAD};
use crate::{Error, Result};

/// What a tensor is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParameterKind {
    /// The table of token rows, which may be the head as well.
    Embedding,
    /// The matrix that makes logits.
    Head,
    /// A matrix within a layer.
    Projection,
    /// A stack of experts' matrices.
    Experts,
    /// A stack with a matrix for each attention head.
    Heads,
    /// The matrix that selects experts. It is not quantised, since that could change the selection.
    Router,
    /// A norm's weight, a bias, or another small tensor that is kept as f32.
    Vector,
}

/// A tensor that a family's function has asked for.
#[derive(Clone, Debug, PartialEq)]
pub struct Declaration {
    /// Its name in GGUF, which is also that of its placeholder.
    pub name: String,
    /// What it is for.
    pub kind: ParameterKind,
    /// Its size. A vector is one row, unless GGUF gives it two dimensions.
    pub shape: Shape,
    /// How many heads its outputs are, if RoPE rotates them. GGUF may store those in another order.
    pub rope_heads: Option<usize>,
    /// What makes a checkpoint's tensor into this one.
    pub(crate) conversion: Conversion,
    /// A constant that loading folds into a vector.
    pub scale: f32,
    /// Whether ops take its left and its right half as two matrices.
    pub(crate) is_halved: bool,
}

impl Declaration {
    pub(crate) fn names_of_halves(&self) -> [String; 2] {
        ["left", "right"].map(|side| format!("{}.{side}", self.name))
    }

    /// What undoes the order that GGUF gives the heads of some families, if it has such heads.
    pub(crate) fn deinterleaving(&self) -> Option<Permutation> {
        let (axis, outputs) = match self.kind {
            ParameterKind::Vector => (Axis::Columns, self.shape.columns),
            _ => (Axis::Rows, self.shape.rows),
        };
        self.rope_heads.map(|heads| Permutation::deinterleaving(axis, heads, outputs / heads))
    }
}

/// A declared tensor, found in its files.
#[derive(Clone, Debug)]
pub struct Parameter {
    /// What the model needs.
    pub declaration: Declaration,
    /// Where it is.
    pub stored: StoredTensor,
    /// The format that it is loaded in.
    pub format: Format,
    /// What reading does to each element.
    values: ValueMap,
}

/// All of a model's tensors, or those in which a fine-tune differs from it.
#[derive(Clone, Debug)]
pub struct Parameters {
    /// In the order in which the model uses them.
    pub list: Vec<Parameter>,
    /// Whether the head is the embedding. It is then not in the list.
    pub tied: bool,
}

impl Parameters {
    /// The tensor that the placeholder `name` stands for.
    pub fn get(&self, name: &str) -> Option<&Parameter> {
        let name = if self.tied && name == HEAD { EMBEDDING } else { name };
        self.list.iter().find(|parameter| parameter.name() == name)
    }

    /// Those that differ from the tensors of `base`, a model of the same architecture.
    pub fn changes_from(self, base: &Self) -> Result<Self> {
        let mut list = vec![];
        for ours in self.list {
            let theirs = base.get(ours.name()).filter(|it| it.stored.shape == ours.stored.shape);
            let theirs = theirs.ok_or_else(|| {
                Error::Mismatch("the skill has other tensors than its base model".into())
            })?;
            // Replacing the gate rows of experts can widen the up rows beside them.
            let reformatted = ours.kind() != ParameterKind::Router && ours.format != theirs.format;
            if reformatted || !ours.stored.has_values_of(&theirs.stored)? {
                list.push(ours);
            }
        }
        Ok(Self { list, tied: self.tied })
    }
}

impl Parameter {
    /// `stored` is in the convention of a file of this kind.
    pub(crate) fn new(
        declaration: Declaration,
        mut stored: StoredTensor,
        file: FileKind,
    ) -> Result<Self> {
        if declaration.kind == ParameterKind::Vector {
            // A checkpoint's convolution has one matrix of one row for each channel.
            stored = stored.unstacked();
            // GGUF gives two dimensions to some of Mamba-2's vectors.
            if stored.shape.rows == 1 {
                stored = stored.reshaped(declaration.shape);
            }
        }
        if stored.shape != declaration.shape {
            let (name, found) = (stored.name, stored.shape);
            return Err(Error::WrongShape { name, found, expected: declaration.shape });
        }
        let Conversion { values, order } = match file {
            FileKind::Gguf => Conversion::default(),
            FileKind::Checkpoint | FileKind::Cmf => declaration.conversion.clone(),
        };
        if let Some(order) = order {
            stored = order.apply(&stored)?;
        }
        Ok(Self { format: stored.format, declaration, stored, values }.in_own_format())
    }

    /// The same tensor, to be loaded without quantising.
    pub(crate) fn in_own_format(self) -> Self {
        let own = self.sorted().map_or(self.stored.format, |(sorted, _)| sorted.format);
        let format = match self.kind() {
            ParameterKind::Vector => Format::F32,
            // MLX quantises routers. Rounding their input as well could change the selection.
            ParameterKind::Router if own.is_from_checkpoints() => Format::F32,
            _ => own,
        };
        Self { format, ..self }
    }

    /// [`StoredTensor::sorted_by_group`], if its op's input can be put in the same order.
    fn sorted(&self) -> Option<(StoredTensor, Vec<u32>)> {
        let may_sort = matches!(self.kind(), ParameterKind::Projection | ParameterKind::Experts);
        self.stored.sorted_by_group().filter(|_| may_sort && !self.declaration.is_halved)
    }

    /// If it is read with its columns in another order, where each comes from, matrix by matrix.
    pub(crate) fn column_order(&self) -> Option<Vec<u32>> {
        self.sorted().filter(|(sorted, _)| sorted.format == self.format).map(|(_, order)| order)
    }

    /// Its left and its right half.
    pub(crate) fn halves(&self) -> Result<[Self; 2]> {
        let [left, right] = self.declaration.names_of_halves();
        let half = |side| self.stored.select_columns(2, &[side]);
        Ok([self.part(left, half(0)?), self.part(right, half(1)?)])
    }

    /// Its first `count` rows, under another name.
    pub(crate) fn first_rows(&self, name: &str, count: usize) -> Result<Self> {
        let rows = self.stored.select_rows(self.stored.shape.rows, &Vec::from_iter(0..count))?;
        Ok(self.part(name.into(), rows))
    }

    /// A part that is too narrow for the format of the whole stays in that of its file.
    fn part(&self, name: String, stored: StoredTensor) -> Self {
        let fits = self.format.bytes_of(&name, stored.shape).is_ok();
        let format = if fits { self.format } else { stored.format };
        let declaration = Declaration { name, shape: stored.shape, ..self.declaration.clone() };
        Self { declaration, stored, format, values: self.values }
    }

    /// Its name in GGUF.
    pub fn name(&self) -> &str {
        &self.declaration.name
    }

    /// What it is for.
    pub fn kind(&self) -> ParameterKind {
        self.declaration.kind
    }

    /// Its content in its format.
    pub fn read(&self) -> Result<Packed<'_>> {
        if let Some((sorted, _)) = self.sorted().filter(|it| it.0.format == self.format) {
            return Ok(sorted.read()?.into_owned());
        }
        let mut packed = self.stored.read()?;
        if self.values != ValueMap::Identity {
            let whole =
                packed.decode().into_iter().flat_map(|it| self.values.apply(it).to_le_bytes());
            packed = Packed::new(self.name(), Format::F32, packed.shape(), Vec::from_iter(whole))?;
        }
        Ok(if packed.format() == self.format { packed } else { packed.quantise(self.format)? })
    }

    /// An estimate of its size on a device. That is its size in its format, unless back ends must
    /// widen the format's codes and scales considerably.
    pub fn bytes(&self) -> usize {
        let shape = self.stored.shape;
        let Ok(packed) = self.format.bytes_of(self.name(), shape) else { return usize::MAX };
        let row = PanelLayout::of(self.format, shape.columns).panel_bytes(shape.columns) / LANES;
        let planes = row.saturating_mul(shape.stack * shape.rows);
        if planes > packed + packed / 20 { planes } else { packed }
    }
}
