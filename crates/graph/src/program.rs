//! A program: a list of ops over values whose row counts each batch decides.

use std::ops::Index;

use crate::{Batch, Element, Error, ImageShape, Limits, Op, Result, StateGroup, Tensor};

/// The arithmetic that a program asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// Operands are f16, or integers in blocks, and the KV cache is f16. Accumulators and values stay
    /// f32.
    #[default]
    Fast,
    /// Everything is f32, on the same quantised weights.
    Exact,
}

/// A row-major matrix within one program, written once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub(crate) usize);

impl Value {
    /// Its place in [`Program::values`].
    pub fn index(self) -> usize {
        self.0
    }
}

/// A row space: what a value has one row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    /// Each token of the batch.
    Tokens,
    /// Each wanted output of the batch.
    Outputs,
    /// Each image of the batch.
    Images,
    /// Each token that is not a patch.
    Text,
    /// Each token in [`Batch::patches`]: those that stand for part of an image.
    Patches,
}

impl Rows {
    /// All row spaces, in order.
    pub const ALL: [Self; 5] =
        [Self::Tokens, Self::Outputs, Self::Images, Self::Text, Self::Patches];

    /// How many there are in this batch.
    pub fn count(self, batch: &Batch) -> usize {
        match self {
            Self::Tokens => batch.tokens.len(),
            Self::Outputs => batch.outputs.len(),
            Self::Images => batch.images,
            Self::Text => batch.tokens.len() - Self::Patches.count(batch),
            Self::Patches => batch.patches.iter().map(ExactSizeIterator::len).sum(),
        }
    }

    /// How many there can be.
    pub fn limit(self, limits: Limits) -> usize {
        match self {
            Self::Tokens | Self::Text | Self::Patches => limits.tokens,
            Self::Outputs => limits.outputs,
            Self::Images => limits.images,
        }
    }
}

/// Where a value lives.
#[derive(Clone, Debug)]
pub enum Location {
    /// In a buffer that the planner assigns.
    Scratch,
    /// At the start of a tensor that outlives the program.
    Tensor(Tensor),
}

/// The shape and location of a value.
#[derive(Clone, Debug)]
pub struct ValueInfo {
    /// What its rows stand for.
    pub rows: Rows,
    /// Elements in a row. Rows follow each other with no padding.
    pub width: usize,
    /// The shape of the image in each row, if rows are images.
    pub image_shape: Option<ImageShape>,
    /// `F32` or `U32`, but see [`Program::with_half_images`].
    pub element: Element,
    /// Where it lives.
    pub location: Location,
}

impl ValueInfo {
    /// Its size with this many rows, or `usize::MAX` if that overflows.
    pub fn bytes(&self, rows: usize) -> usize {
        rows.saturating_mul(self.width).saturating_mul(self.element.bytes())
    }
}

/// A checked list of ops. It keeps its weights and tensors alive.
#[derive(Clone, Debug)]
pub struct Program {
    pub(crate) precision: Precision,
    pub(crate) state_groups: Vec<StateGroup>,
    pub(crate) values: Vec<ValueInfo>,
    pub(crate) ops: Vec<Op>,
    pub(crate) inputs: Vec<Value>,
    pub(crate) outputs: Vec<Value>,
}

impl Program {
    /// The arithmetic it asks for.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// Its values, by [`Value::index`].
    pub fn values(&self) -> &[ValueInfo] {
        &self.values
    }

    /// Its ops, in an order in which they can run.
    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    /// The values that the host supplies before each step.
    pub fn inputs(&self) -> &[Value] {
        &self.inputs
    }

    /// The values that the host gets back after each step.
    pub fn outputs(&self) -> &[Value] {
        &self.outputs
    }

    /// This program, changed to store the tokens that it samples in `sampled`, from where the next
    /// step's [`crate::PREVIOUS_OUTPUT`] tokens read them. `sampled` needs a 32-bit word for each
    /// output row.
    pub fn with_feedback(mut self, sampled: &Tensor) -> Result<Self> {
        if sampled.spec().element != Element::U32 {
            return Err(Error::Shape {
                op: "feedback",
                problem: format!("{sampled:?} cannot hold ids"),
            });
        }
        for op in &mut self.ops {
            match op {
                Op::Embed { axis: None, previous, .. } => *previous = Some(sampled.clone()),
                Op::Sample { output, .. } => {
                    self.values[output.0].location = Location::Tensor(sampled.clone())
                }
                _ => {}
            }
        }
        Ok(self)
    }

    /// Whether any of its weights has LoRA factors.
    pub fn has_adapters(&self) -> bool {
        self.ops.iter().flat_map(Op::loras).next().is_some()
    }

    /// The row space that an op works over.
    pub fn rows_of(&self, op: &Op) -> Rows {
        op.writes().first().map_or(Rows::Tokens, |&value| self[value].rows)
    }
}

impl Index<Value> for Program {
    type Output = ValueInfo;

    fn index(&self, value: Value) -> &ValueInfo {
        &self.values[value.0]
    }
}
