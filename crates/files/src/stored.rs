//! A tensor in its files, with the rearrangements that are to be made as it is read.

use std::borrow::Cow;
use std::sync::Arc;

use quantmill_quant::{Encoding, Format, Packed, Shape};

use crate::entry::{Recode, shape_of};
use crate::mapping::MappedBytes;
use crate::rearrange::Rearrangement;
use crate::scaled::{Integers, Scaled, check_fp8};
use crate::{Entry, Error, Result, mxfp4};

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
    /// The shape of each part, before any rearrangement.
    part_shape: Shape,
    rearrangements: Vec<Rearrangement>,
    /// The tensor with a scale for each matrix, which GGUF may have for NVFP4 and FP8.
    scales: Option<Entry>,
}

/// Whole matrices as they lie in a file.
#[derive(Clone, Debug)]
struct StoredPart {
    mapped: MappedBytes,
    format: Format,
    recode: Option<Recode>,
    exponents: Option<MappedBytes>,
    scaled: Option<Arc<Scaled>>,
}

impl StoredPart {
    /// If it has act-order, its scales, and the columns of each group in turn.
    fn act_order(&self) -> Option<(&Integers, &[u32])> {
        let Scaled::Integers(integers) = self.scaled.as_deref()? else { return None };
        Some((integers, integers.order.as_ref()?))
    }

    /// Its content in its own format. `scales` are those that its tensor has for its matrices.
    fn read(&self, name: &str, shape: Shape, scales: Option<&[f32]>) -> Result<Packed<'_>> {
        let bytes = self.mapped.bytes();
        let bytes = match (self.recode, &self.exponents, &self.scaled) {
            (Some(recode), ..) => recode(bytes, shape).into(),
            (_, Some(exponents), _) => mxfp4::repack(bytes, exponents.bytes()).into(),
            (.., Some(scaled)) => return scaled.read(name, self.format, shape, bytes),
            _ if self.format == Format::F8_E4M3 => check_fp8(name, bytes).map(|()| bytes.into())?,
            _ => Cow::Borrowed(bytes),
        };
        let packed = Packed::new(name, self.format, shape, bytes)?;
        Ok(match scales {
            Some(scales) => packed.scaled(scales.into())?,
            None => packed,
        })
    }
}

impl StoredTensor {
    /// Whether both are the same bytes of the same files.
    pub fn is(&self, other: &Self) -> bool {
        let place = |part: &StoredPart| part.mapped.bytes().as_ptr_range();
        self.parts.iter().map(place).eq(other.parts.iter().map(place))
            && self.rearrangements == other.rearrangements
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
            (ours.bytes(), ours.row_scales()) == (theirs.bytes(), theirs.row_scales())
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

    /// Whether its checkpoint packs it in a way that only F32 holds exactly.
    pub fn is_unpacked(&self) -> bool {
        self.parts.iter().any(|part| part.scaled.is_some() && part.format == Format::F32)
    }

    /// A matrix with act-order, whose groups are scattered, is [unpacked](Self::is_unpacked). This is
    /// that matrix still quantised, with its columns sorted by group, and where each comes from. A
    /// stack has one such order for each matrix.
    pub fn sorted_by_group(&self) -> Option<(Self, Vec<u32>)> {
        self.parts.iter().find_map(StoredPart::act_order)?;
        let (columns, mut parts, mut orders) = (self.part_shape.columns, vec![], vec![]);
        for part in &self.parts {
            let format = match part.act_order() {
                Some((integers, order)) => {
                    orders.extend_from_slice(order);
                    integers.format(columns)?
                }
                // An expert that calibration never selected may have kept its order.
                None => {
                    orders.extend(0..columns as u32);
                    part.format
                }
            };
            parts.push(StoredPart { format, ..part.clone() });
        }
        let format = parts.iter().map(|part| part.format).reduce(Format::common)?;
        if format == Format::F32 || orders.len() != self.shape.stack * columns {
            return None;
        }
        let row_bytes = format.bytes_of(&self.name, Shape::matrix(1, columns)).ok()?;
        let resized = |it: &Rearrangement| it.for_rows_of(size_of::<f32>() * columns, row_bytes);
        let rearrangements = self.rearrangements.iter().map(resized).collect::<Option<_>>()?;
        Some((Self { format, parts, rearrangements, ..self.clone() }, orders))
    }

    /// Its content, which is copied only if it has to be rearranged.
    pub fn read(&self) -> Result<Packed<'_>> {
        let (name, format, shape) = (&self.name, self.format, self.part_shape);
        let scales = self.scales.as_ref().map(Entry::decode).transpose()?;
        let mut scales =
            scales.as_ref().map(|all| all.chunks(all.len().div_ceil(self.parts.len())));
        let (mut bytes, mut row_scales) = (Cow::Borrowed(&[][..]), vec![]);
        let mut fp8_activations = true;
        for part in &self.parts {
            let own =
                part.read(name, shape, scales.as_mut().map(|it| it.next().unwrap_or_default()))?;
            let own = if own.format() == format { own } else { own.quantise(format)? };
            row_scales.extend_from_slice(own.row_scales());
            fp8_activations &= own.allows_fp8_activations();
            match bytes.is_empty() {
                true => bytes = own.into_bytes(),
                false => bytes.to_mut().extend_from_slice(own.bytes()),
            }
        }
        if self.parts.is_empty() {
            (bytes, fp8_activations) = (vec![0; format.bytes_of(name, shape)?].into(), false);
        }
        for rearrangement in &self.rearrangements {
            if let Some(row_bytes) = bytes.len().checked_div(row_scales.len())
                && let Some(of_scales) = rearrangement.for_rows_of(row_bytes, size_of::<f32>())
            {
                row_scales = bytemuck::pod_collect_to_vec(
                    &of_scales.apply(bytemuck::cast_slice(&row_scales)),
                );
            }
            bytes = rearrangement.apply(&bytes).into();
        }
        let packed =
            Packed::new(name, format, self.shape, bytes)?.with_fp8_activations(fp8_activations);
        Ok(if row_scales.is_empty() { packed } else { packed.scaled(row_scales)? })
    }

    /// Gives its file pages back, so that a loaded weight is in memory once.
    pub fn release(&self) {
        for part in &self.parts {
            let companions = part.scaled.iter().flat_map(|it| it.companions());
            companions.chain(&part.exponents).chain([&part.mapped]).for_each(MappedBytes::release);
        }
    }

    /// All of an entry.
    pub fn whole(entry: &Entry) -> Result<Self> {
        let (name, format, shape) = (entry.name.clone(), entry.format()?, shape_of(&entry.dims));
        format.bytes_of(&name, shape)?;
        let Entry { mapped, recode, exponents, scaled, .. } = entry.clone();
        let (parts, rearrangements) =
            (vec![StoredPart { mapped, format, recode, exponents, scaled }], vec![]);
        Ok(Self { name, format, shape, parts, part_shape: shape, rearrangements, scales: None })
    }

    /// Zeros, for a tensor that one kind of file leaves out.
    pub fn zeros(name: &str, shape: Shape) -> Self {
        let (name, format, parts, rearrangements) = (name.into(), Format::F32, vec![], vec![]);
        Self { name, format, shape, parts, part_shape: shape, rearrangements, scales: None }
    }

    /// The same numbers in a format of floats, which any rearrangement can take. It must have had
    /// none so far.
    pub fn in_floats(&self) -> Self {
        let is_float = matches!(self.format.layout().encoding, Encoding::Float(_));
        Self { format: if is_float { self.format } else { Format::F32 }, ..self.clone() }
    }

    /// Divides the rows of each matrix into `runs` equal runs, and keeps those in `picked`, in that
    /// order.
    pub fn select_rows(&self, runs: usize, picked: &[usize]) -> Result<Self> {
        let Shape { rows, columns, .. } = self.shape;
        if !rows.is_multiple_of(runs) {
            return Err(self.indivisible(runs));
        }
        let shape = Shape { rows: rows / runs * picked.len(), ..self.shape };
        let run_bytes = self.format.layout().row_bytes(columns).map(|row| rows / runs * row);
        self.select(run_bytes, runs, picked, shape)
    }

    /// The same for the columns of each row, or for the elements of a vector.
    pub fn select_columns(&self, runs: usize, picked: &[usize]) -> Result<Self> {
        let columns = self.shape.columns;
        if !columns.is_multiple_of(runs) {
            return Err(self.indivisible(runs));
        }
        let shape = Shape { columns: columns / runs * picked.len(), ..self.shape };
        let (layout, run) = (self.format.layout(), columns / runs);
        let run_bytes = layout.row_bytes(run).filter(|_| run.is_multiple_of(layout.block_weights));
        self.select(run_bytes, runs, picked, shape)
    }

    /// `run_bytes` is `None` if the runs are not whole blocks.
    fn select(
        &self,
        run_bytes: Option<usize>,
        period: usize,
        picked: &[usize],
        shape: Shape,
    ) -> Result<Self> {
        let fits = self.format.is_only_blocks() && picked.iter().all(|&index| index < period);
        let run_bytes = run_bytes.filter(|_| fits).ok_or_else(|| self.indivisible(period))?;
        Ok(self.with(Rearrangement::Select { run_bytes, period, picked: picked.into() }, shape))
    }

    /// Each of its matrices transposed, which only floats and a checkpoint's FP8 can be.
    pub fn transposed(&self) -> Result<Self> {
        let (Shape { stack, rows, columns }, layout) = (self.shape, self.format.layout());
        let shape = Shape { stack, rows: columns, columns: rows };
        // Blocks run along rows, so FP8 is transposed before it is repacked. E5M2 is F16 by now.
        if let [part] = &self.parts[..]
            && let Some(Scaled::Fp8(fp8)) = part.scaled.as_deref()
            && (self.format, self.shape) == (part.format, self.part_shape)
            && self.rearrangements.is_empty()
            && self.format != Format::F16
        {
            let (fp8, format) = fp8.transposed(shape.columns);
            let part = StoredPart { format, scaled: Some(Scaled::Fp8(fp8).into()), ..part.clone() };
            return Ok(Self {
                format,
                shape,
                parts: vec![part],
                part_shape: shape,
                ..self.clone()
            });
        }
        if !matches!(layout.encoding, Encoding::Float(_)) {
            return Err(Error::tensor(
                &self.name,
                format!("cannot be transposed in {}", self.format),
            ));
        }
        let transpose =
            Rearrangement::Transpose { element_bytes: layout.block_bytes, rows, columns };
        Ok(self.with(transpose, shape))
    }

    /// Its rows as one matrix.
    pub fn unstacked(self) -> Self {
        let Shape { stack, rows, columns } = self.shape;
        Self { shape: Shape::matrix(stack * rows, columns), ..self }
    }

    /// Its elements in another shape, if that has as many.
    pub fn reshaped(self, shape: Shape) -> Self {
        if shape.weights() == self.shape.weights() { Self { shape, ..self } } else { self }
    }

    fn with(&self, rearrangement: Rearrangement, shape: Shape) -> Self {
        let rearrangements = [self.rearrangements.clone(), vec![rearrangement]].concat();
        Self { shape, rearrangements, ..self.clone() }
    }

    fn indivisible(&self, runs: usize) -> Error {
        let (shape, format) = (self.shape, self.format);
        Error::tensor(
            &self.name,
            format!("({shape} in {format}) does not divide into {runs} parts"),
        )
    }

    /// Gives each of its matrices a scale, which only NVFP4 and FP8 can have.
    pub fn set_scales(&mut self, scales: &Entry) -> Result<()> {
        if !matches!(self.format, Format::NVFP4 | Format::F8_E4M3) {
            return Err(Error::tensor(
                &scales.name,
                format!("needs `{}` in NVFP4 or F8_E4M3", self.name),
            ));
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
