//! One tensor of a model: where it is, what it is for, and the format that it is wanted in.

use quantmill_files::{Planned, Stored};
use quantmill_quant::{Encoding, Format, Packed, Scales, Shape};

use crate::Result;

/// What a tensor is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// The table of token rows, which may be the head as well.
    Embedding,
    /// The matrix that makes logits.
    Head,
    /// A matrix within a layer.
    Projection,
    /// A stack of experts' matrices.
    Experts,
    /// The matrix that picks experts. Rounding it would change the picks.
    Router,
    /// A gain or a bias, kept as f32.
    Vector,
}

/// One tensor of a model.
#[derive(Clone, Debug)]
pub struct Part {
    /// The name that the decoder knows it by, which is GGUF's.
    pub name: String,
    /// What it is for.
    pub usage: Usage,
    /// Where it is.
    pub stored: Stored,
    /// The format that it is loaded in.
    pub format: Format,
    /// Whether it is a gain that is stored less 1, as Gemma's are.
    pub(crate) lacks_one: bool,
}

impl Part {
    /// Its content in its format.
    pub fn read(&self) -> Result<Packed<'_>> {
        let mut packed = self.stored.read()?;
        if self.lacks_one {
            let gains = packed.decode().into_iter().flat_map(|less| (1.0 + less).to_le_bytes());
            packed = Packed::new(&self.name, Format::F32, packed.shape(), Vec::from_iter(gains))?;
        }
        Ok(if packed.format() == self.format { packed } else { packed.quantise(self.format)? })
    }

    /// Its entry in a file that is to be written.
    pub fn planned(&self, skill: Option<&str>) -> Planned {
        let Shape { stack, rows, columns } = self.stored.shape;
        let dims = match self.usage {
            Usage::Vector => vec![columns],
            Usage::Experts => vec![stack, rows, columns],
            _ => vec![rows, columns],
        };
        Planned {
            name: self.name.clone(),
            skill: skill.map(String::from),
            format: self.format,
            dims,
        }
    }

    /// About its size on a device. That is its size in its format, unless the format packs
    /// much tighter than the codes and scales that back ends keep.
    pub fn bytes(&self) -> usize {
        let (shape, encoding) = (self.stored.shape, self.format.layout().encoding);
        let packed = self.format.bytes_of(&self.name, shape).unwrap_or(usize::MAX);
        let Encoding::Quantised(codes, scales) = encoding else { return packed };
        let scale_bytes = match scales {
            Scales::Half { .. } => shape.weights() / 16,
            Scales::Single => shape.weights() / 8,
            Scales::Nested { group, offset } => {
                shape.weights() / group * (1 + usize::from(offset)) + shape.weights() / 64
            }
            Scales::PowerOfTwo | Scales::RowAndColumn | Scales::Minifloat => 0,
        };
        let planes = shape.weights() / 8 * usize::from(codes.bits()) + scale_bytes;
        if planes > packed + packed / 20 { planes } else { packed }
    }
}
