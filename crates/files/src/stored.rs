//! A tensor in its files, with the rearrangements that are to be made as it is read.

use std::borrow::Cow;

use quantmill_quant::{Format, Packed, Shape};

use crate::entry::{Recode, shape_of};
use crate::mapping::MappedBytes;
use crate::{Entry, Error, Result};

/// One tensor, still in its files.
#[derive(Clone, Debug)]
pub struct StoredTensor {
    /// What its file calls it, or its first part.
    pub name: String,
    /// How its numbers are stored.
    pub format: Format,
    /// Its size. A vector is one row.
    pub shape: Shape,
    /// Its matrices in order, all together or one by one.
    parts: Vec<StoredPart>,
    /// How many heads it has, if they are interleaved.
    interleaved_heads: Option<usize>,
    /// The tensor with a scale for each matrix, which NVFP4 may have.
    scales: Option<Entry>,
}

/// Whole matrices as they lie in a file.
#[derive(Clone, Debug)]
struct StoredPart {
    mapped: MappedBytes,
    format: Format,
    recode: Option<Recode>,
}

impl StoredPart {
    /// Its bytes converted to `format`, which must be able to hold them without loss.
    fn read(&self, name: &str, shape: Shape, format: Format) -> Result<Cow<'_, [u8]>> {
        let bytes = self.mapped.bytes();
        let bytes = self.recode.map_or(Cow::Borrowed(bytes), |recode| recode(bytes, shape).into());
        if format == self.format {
            return Ok(bytes);
        }
        Ok(Packed::new(name, self.format, shape, bytes)?.quantise(format)?.bytes().to_vec().into())
    }
}

impl StoredTensor {
    /// Whether both are the same bytes of the same files.
    pub fn is(&self, other: &Self) -> bool {
        let place = |part: &StoredPart| part.mapped.bytes().as_ptr_range();
        self.parts.iter().map(place).eq(other.parts.iter().map(place))
    }

    /// Whether both hold the same numbers, in whatever formats.
    pub fn has_values_of(&self, other: &Self) -> Result<bool> {
        if self.shape != other.shape || self.is(other) {
            return Ok(self.shape == other.shape);
        }
        let (ours, theirs) = (self.read()?, other.read()?);
        let (mut our_row, mut their_row) =
            (vec![0.0; self.shape.columns], vec![0.0; self.shape.columns]);
        let same = if ours.format() == theirs.format() {
            (ours.bytes(), ours.matrix_scales()) == (theirs.bytes(), theirs.matrix_scales())
        } else {
            (0..self.shape.stack * self.shape.rows).all(|row| {
                ours.decode_row(row, &mut our_row);
                theirs.decode_row(row, &mut their_row);
                our_row == their_row
            })
        };
        [self, other].into_iter().for_each(Self::release);
        Ok(same)
    }

    /// Whether it is a stack whose experts differ in format, so that all are widened.
    pub fn is_widened(&self) -> bool {
        self.parts.iter().any(|part| part.format != self.format)
    }

    /// Its content, which is copied only if it has to be rearranged.
    pub fn read(&self) -> Result<Packed<'_>> {
        let shape = Shape { stack: self.shape.stack / self.parts.len(), ..self.shape };
        let mut bytes = self.parts[0].read(&self.name, shape, self.format)?;
        for part in &self.parts[1..] {
            bytes.to_mut().extend_from_slice(&part.read(&self.name, shape, self.format)?);
        }
        if let Some(heads) = self.interleaved_heads {
            bytes = Cow::Owned(deinterleave_heads(&bytes, heads, self.outputs()));
        }
        let packed = Packed::new(&self.name, self.format, self.shape, bytes)?;
        match &self.scales {
            Some(scales) => Ok(packed.scaled(scales.decode()?)?),
            None => Ok(packed),
        }
    }

    /// Gives its file pages back, so that a loaded weight is in memory once.
    pub fn release(&self) {
        self.parts.iter().for_each(|part| part.mapped.release());
    }

    /// All of an entry.
    pub fn whole(entry: &Entry) -> Result<Self> {
        let (name, format, shape) = (entry.name.clone(), entry.format()?, shape_of(&entry.dims));
        format.bytes_of(&name, shape)?;
        let parts = vec![StoredPart { mapped: entry.mapped.clone(), format, recode: entry.recode }];
        Ok(Self { name, format, shape, parts, interleaved_heads: None, scales: None })
    }

    /// The rows of a matrix, or the elements of a bias.
    fn outputs(&self) -> usize {
        if self.shape.rows > 1 { self.shape.rows } else { self.shape.columns }
    }

    /// Marks it as having `heads` heads whose two RoPE halves are interleaved. Reading then
    /// separates the halves.
    pub fn mark_interleaved(&mut self, heads: usize) -> Result<()> {
        let (outputs, bytes) = (self.outputs(), self.format.bytes_of(&self.name, self.shape)?);
        if !outputs.is_multiple_of(heads.saturating_mul(2)) || !bytes.is_multiple_of(outputs) {
            let problem = format!("({}) does not divide into {heads} heads", self.shape);
            return Err(Error::tensor(&self.name, problem));
        }
        self.interleaved_heads = Some(heads);
        Ok(())
    }

    /// The upper or lower half of each matrix.
    pub fn half(&self, which: usize) -> Result<Self> {
        let Shape { stack, rows, columns } = self.shape;
        let (format, whole) = (self.format, &self.parts[0]);
        if !rows.is_multiple_of(2) || whole.recode.is_some() || format.layout().ggml_id.is_none() {
            return Err(Error::tensor(&self.name, "cannot be parted into gate and up rows"));
        }
        let halves = whole.mapped.divide(2 * stack).skip(which).step_by(2);
        let parts = halves.map(|mapped| StoredPart { mapped, format, recode: None }).collect();
        Ok(Self { shape: Shape { stack, rows: rows / 2, columns }, parts, ..self.clone() })
    }

    /// Gives each of its matrices a scale, which only NVFP4 can have.
    pub fn set_scales(&mut self, scales: &Entry) -> Result<()> {
        if self.format != Format::NVFP4 {
            return Err(Error::tensor(&scales.name, format!("needs `{}` in NVFP4", self.name)));
        }
        self.scales = Some(scales.clone());
        Ok(())
    }

    /// An empty stack, for matrices like this one.
    pub fn empty_stack(&self) -> Self {
        Self { shape: Shape { stack: 0, ..self.shape }, parts: vec![], ..self.clone() }
    }

    /// Appends an expert to a stack. `index` must be the next one.
    pub fn push(&mut self, index: usize, expert: Self) -> Result<()> {
        if index != self.shape.stack {
            let problem = format!("is there, but expert {} is missing", self.shape.stack);
            return Err(Error::tensor(&expert.name, problem));
        }
        if expert.shape != (Shape { stack: 1, ..self.shape }) {
            let problem = format!("differs in shape from `{}`", self.name);
            return Err(Error::tensor(&expert.name, problem));
        }
        self.shape.stack += 1;
        self.format = self.format.common(expert.format);
        self.parts.extend(expert.parts);
        Ok(())
    }
}

/// Moves each head's even outputs before its odd ones.
fn deinterleave_heads(bytes: &[u8], heads: usize, outputs: usize) -> Vec<u8> {
    let mut split = Vec::with_capacity(bytes.len());
    for head in bytes.chunks(bytes.len() / heads) {
        let rows = head.chunks(bytes.len() / outputs);
        for row in rows.clone().step_by(2).chain(rows.skip(1).step_by(2)) {
            split.extend_from_slice(row);
        }
    }
    split
}
