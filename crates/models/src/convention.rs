//! How a tensor in one kind of file differs from the one that ops read.
//!
//! Ops read tensors as GGUF stores them, with one exception: RoPE pairs the two halves of a head,
//! as it does in checkpoints. Adapters follow the convention of their own kind of file, whichever
//! kind their base model comes from.

use quantmill_files::{Result, StoredTensor};

/// What llama.cpp's converter does to a checkpoint's tensor, and so what reading one must do.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversion {
    pub values: ValueMap,
    pub order: Option<Permutation>,
}

/// A function of each element.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ValueMap {
    #[default]
    Identity,
    /// For a zero-centred norm weight.
    AddOne,
    /// For `A_log`.
    NegatedExp,
    /// For a tensor that checkpoints lack, and that the converter fills with one number.
    Constant(f32),
}

impl ValueMap {
    pub fn apply(self, value: f32) -> f32 {
        match self {
            Self::Identity => value,
            Self::AddOne => 1.0 + value,
            Self::NegatedExp => -value.exp(),
            Self::Constant(constant) => constant,
        }
    }
}

/// A direction within a matrix. A vector is one row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Axis {
    Rows,
    Columns,
}

/// A new order for equal runs of rows or of columns.
#[derive(Clone, Debug, PartialEq)]
pub struct Permutation {
    pub axis: Axis,
    /// For each run, its place in the file.
    pub runs: Vec<usize>,
}

impl Permutation {
    /// Separates the halves of `heads` heads of `dim`, whose elements GGUF interleaves so that RoPE
    /// pairs neighbours.
    pub fn deinterleaving(axis: Axis, heads: usize, dim: usize) -> Self {
        let head = (0..dim).step_by(2).chain((1..dim).step_by(2));
        let runs = (0..heads).flat_map(|index| head.clone().map(move |at| index * dim + at));
        Self { axis, runs: runs.collect() }
    }

    pub fn apply(&self, stored: &StoredTensor) -> Result<StoredTensor> {
        match self.axis {
            Axis::Rows => stored.select_rows(self.runs.len(), &self.runs),
            Axis::Columns => stored.select_columns(self.runs.len(), &self.runs),
        }
    }

    /// Reorders a list that has an item for each row, or for each column.
    pub fn apply_to_list(&self, items: &[usize]) -> Vec<usize> {
        let length = items.len() / self.runs.len();
        self.runs.iter().flat_map(|run| &items[run * length..][..length]).copied().collect()
    }
}
