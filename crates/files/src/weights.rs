//! A decoder's tensors in one convention, whatever their file: GGUF's names, experts in stacks,
//! and query and key heads in the order in which RoPE pairs a head's two halves.

use std::borrow::Cow;
use std::collections::BTreeMap;

use quantmill_quant::{Format, Packed, Shape};

use crate::entry::{Recode, shape_of};
use crate::mapping::Span;
use crate::names::{self, Role};
use crate::{Entry, Error, Gguf, Metadata, Result};

/// GGUF files of these architectures order each head so that RoPE pairs neighbours.
pub(crate) const INTERLEAVED: &[&str] = &["llama", "granitemoe"];

/// One tensor, still in its files.
#[derive(Clone, Debug)]
pub struct Stored {
    /// What its file calls it, or its first part.
    pub name: String,
    /// How its numbers are stored.
    pub format: Format,
    /// Its size. A vector is one row.
    pub shape: Shape,
    /// Its matrices in order, all together or one by one.
    pieces: Vec<Piece>,
    /// How many heads it has, if they are interleaved.
    interleaved_heads: Option<usize>,
    /// The tensor with a scale for each matrix, which NVFP4 may have.
    scales: Option<Entry>,
}

/// Whole matrices as they lie in a file.
#[derive(Clone, Debug)]
struct Piece {
    span: Span,
    format: Format,
    recode: Option<Recode>,
}

impl Piece {
    /// Its bytes in `format`, which holds its own without loss.
    fn read(&self, name: &str, shape: Shape, format: Format) -> Result<Cow<'_, [u8]>> {
        let bytes = self.span.bytes();
        let bytes = self.recode.map_or(Cow::Borrowed(bytes), |recode| recode(bytes, shape).into());
        if format == self.format {
            return Ok(bytes);
        }
        Ok(Packed::new(name, self.format, shape, bytes)?.quantise(format)?.bytes().to_vec().into())
    }
}

impl Stored {
    /// Whether both are the same bytes of the same files.
    pub fn is(&self, other: &Self) -> bool {
        let place = |piece: &Piece| piece.span.bytes().as_ptr_range();
        self.pieces.iter().map(place).eq(other.pieces.iter().map(place))
    }

    /// Whether it is a stack whose experts differ in format, so that all are widened.
    pub fn is_widened(&self) -> bool {
        self.pieces.iter().any(|piece| piece.format != self.format)
    }

    /// Its content, which is copied only if it has to be rearranged.
    pub fn read(&self) -> Result<Packed<'_>> {
        let shape = Shape { stack: self.shape.stack / self.pieces.len(), ..self.shape };
        let mut bytes = self.pieces[0].read(&self.name, shape, self.format)?;
        for piece in &self.pieces[1..] {
            bytes.to_mut().extend_from_slice(&piece.read(&self.name, shape, self.format)?);
        }
        if let Some(heads) = self.interleaved_heads {
            bytes = Cow::Owned(split_halves(&bytes, heads, self.outputs()));
        }
        let packed = Packed::new(&self.name, self.format, self.shape, bytes)?;
        match &self.scales {
            Some(scales) => Ok(packed.scaled(scales.decode()?)?),
            None => Ok(packed),
        }
    }

    /// Gives its file pages back, so that a loaded weight is in memory once.
    pub fn release(&self) {
        self.pieces.iter().for_each(|piece| piece.span.release());
    }

    pub(crate) fn whole(entry: &Entry) -> Result<Self> {
        let (name, format, shape) = (entry.name.clone(), entry.format()?, shape_of(&entry.dims));
        format.bytes_of(&name, shape)?;
        let pieces = vec![Piece { span: entry.span.clone(), format, recode: entry.recode }];
        Ok(Self { name, format, shape, pieces, interleaved_heads: None, scales: None })
    }

    /// The rows of a matrix, or the elements of a bias.
    fn outputs(&self) -> usize {
        if self.shape.rows > 1 { self.shape.rows } else { self.shape.columns }
    }

    fn mark_interleaved(&mut self, heads: usize) -> Result<()> {
        let (outputs, bytes) = (self.outputs(), self.format.bytes_of(&self.name, self.shape)?);
        if !outputs.is_multiple_of(heads.saturating_mul(2)) || !bytes.is_multiple_of(outputs) {
            let problem = format!("({}) does not divide into {heads} heads", self.shape);
            return Err(Error::tensor(&self.name, problem));
        }
        self.interleaved_heads = Some(heads);
        Ok(())
    }

    /// The upper or lower half of each matrix.
    fn half(&self, which: usize) -> Result<Self> {
        let Shape { stack, rows, columns } = self.shape;
        let (format, whole) = (self.format, &self.pieces[0]);
        if !rows.is_multiple_of(2) || whole.recode.is_some() || format.layout().ggml_id.is_none() {
            return Err(Error::tensor(&self.name, "cannot be parted into gate and up rows"));
        }
        let spans = whole.span.divide(2 * stack).skip(which).step_by(2);
        let pieces = spans.map(|span| Piece { span, format, recode: None }).collect();
        Ok(Self { shape: Shape { stack, rows: rows / 2, columns }, pieces, ..self.clone() })
    }

    /// Puts one more expert on a stack.
    fn push(&mut self, index: usize, expert: Self) -> Result<()> {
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
        self.pieces.extend(expert.pieces);
        Ok(())
    }
}

/// Moves each head's even outputs before its odd ones.
fn split_halves(bytes: &[u8], heads: usize, outputs: usize) -> Vec<u8> {
    let mut split = Vec::with_capacity(bytes.len());
    for head in bytes.chunks(bytes.len() / heads) {
        let rows = head.chunks(bytes.len() / outputs);
        for row in rows.clone().step_by(2).chain(rows.skip(1).step_by(2)) {
            split.extend_from_slice(row);
        }
    }
    split
}

/// The inverse of [`split_halves`].
pub(crate) fn interleave(bytes: &[u8], heads: usize, outputs: usize) -> Vec<u8> {
    let (row, mut joined) = (bytes.len() / outputs, Vec::with_capacity(bytes.len()));
    for head in bytes.chunks(bytes.len() / heads) {
        let (first, second) = head.split_at(head.len() / 2);
        joined
            .extend(first.chunks(row).zip(second.chunks(row)).flat_map(|(a, b)| a.iter().chain(b)));
    }
    joined
}

/// How many heads a GGUF file's tensor has, if they are interleaved.
pub(crate) fn interleaved_heads(metadata: &Metadata, name: &str) -> Result<Option<usize>> {
    let architecture: &str = metadata.require("general.architecture")?;
    let key = format!("{architecture}.attention.head_count");
    match name.rsplit('.').nth(1).filter(|_| INTERLEAVED.contains(&architecture)) {
        Some("attn_q") => metadata.require(&key).map(Some),
        Some("attn_k") => Ok(metadata.get(&format!("{key}_kv"))?.or(metadata.get(&key)?)),
        _ => Ok(None),
    }
}

/// Tensors by name. A model takes those it knows, and whatever is left is unknown to it.
#[derive(Clone, Debug)]
pub struct Weights(BTreeMap<String, Stored>);

impl Weights {
    /// Removes a tensor, if there is one of that name.
    pub fn take(&mut self, name: &str) -> Option<Stored> {
        self.0.remove(name)
    }

    /// A tensor that has not been taken.
    pub fn get(&self, name: &str) -> Option<&Stored> {
        self.0.get(name)
    }

    /// All tensors that have not been taken.
    pub fn remaining(&self) -> impl Iterator<Item = &Stored> {
        self.0.values()
    }

    pub(crate) fn from_checkpoint(entries: &[Entry]) -> Result<Self> {
        Self::gather(entries, names::in_checkpoint)
    }

    pub(crate) fn from_gguf(gguf: &Gguf) -> Result<Self> {
        let mut weights = Self::gather(gguf.entries(), names::in_gguf)?;
        for (name, stored) in &mut weights.0 {
            if let Some(heads) = interleaved_heads(gguf.metadata(), name)? {
                stored.mark_interleaved(heads)?;
            }
        }
        Ok(weights)
    }

    fn gather(entries: &[Entry], role_of: fn(&str) -> Role) -> Result<Self> {
        let mut weights = Self(BTreeMap::new());
        let (mut experts, mut scales) = (vec![], vec![]);
        for entry in entries {
            match role_of(&entry.name) {
                Role::Whole(name) => weights.insert(name, Stored::whole(entry)?)?,
                Role::Expert(stack, index) => experts.push((stack, index, Stored::whole(entry)?)),
                Role::GateAndUp([gate, up]) => {
                    let both = Stored::whole(entry)?;
                    weights.insert(gate, both.half(0)?)?;
                    weights.insert(up, both.half(1)?)?;
                }
                Role::Scales(weight) => scales.push((weight, entry)),
                Role::Redundant => {}
            }
        }
        experts.sort_by_key(|expert| expert.1);
        for (name, index, expert) in experts {
            let shape = Shape { stack: 0, ..expert.shape };
            let empty = || Stored { shape, pieces: vec![], ..expert.clone() };
            let stack = weights.0.entry(name).or_insert_with(empty);
            if stack.pieces.len() != stack.shape.stack {
                return Err(Error::tensor(&expert.name, "is stored beside a whole stack"));
            }
            stack.push(index, expert)?;
        }
        for (name, entry) in scales {
            let weight = weights.0.get_mut(&name).filter(|it| it.format == Format::NVFP4);
            let unplaced = || Error::tensor(&entry.name, format!("needs `{name}` in NVFP4"));
            weight.ok_or_else(unplaced)?.scales = Some(entry.clone());
        }
        Ok(weights)
    }

    fn insert(&mut self, name: String, stored: Stored) -> Result<()> {
        match self.0.insert(name, stored) {
            Some(earlier) => Err(Error::tensor(&earlier.name, "is stored under two names")),
            None => Ok(()),
        }
    }
}
