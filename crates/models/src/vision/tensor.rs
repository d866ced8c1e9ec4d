//! A tensor as a tower's ops read it, and how it is made from those in the files.
//!
//! Most are used as they are. The rest are padded, reordered or summed on loading, so that a tower
//! needs no op that a decoder lacks.

use quantmill_files::{Entry, StoredTensor};
use quantmill_graph::Device;
use quantmill_quant::{Encoding, Format, Packed, Shape};

use super::source::Entries;
use crate::{Error, Result};

const COLOURS: usize = 3;

/// For each row or column, the stored one that it is. `None` stands for zeros.
pub type Picks = Vec<Option<usize>>;

/// Some of the rows and columns of a stored tensor.
#[derive(Clone, Debug)]
pub struct View {
    /// The tensor's name in GGUF.
    pub name: String,
    /// Its rows and columns. Its file may divide either into more dimensions.
    pub size: [usize; 2],
    /// Whether the file holds its transpose.
    pub is_transposed: bool,
    pub rows: Option<Picks>,
    pub columns: Option<Picks>,
}

/// `scale * sum(views) + offset`
#[derive(Clone, Debug)]
pub struct TowerTensor {
    /// The name of its placeholder.
    pub name: String,
    pub is_vector: bool,
    pub views: Vec<View>,
    pub scale: f32,
    pub offset: f32,
}

impl View {
    pub fn whole(name: impl Into<String>, size: [usize; 2]) -> Self {
        Self { name: name.into(), size, is_transposed: false, rows: None, columns: None }
    }

    pub fn shape(&self) -> Shape {
        let count = |picks: &Option<Picks>, all| picks.as_ref().map_or(all, Vec::len);
        Shape::matrix(count(&self.rows, self.size[0]), count(&self.columns, self.size[1]))
    }

    /// The stored tensor, once its dimensions have been checked.
    pub fn find(&self, entries: &Entries) -> Result<StoredTensor> {
        let entry @ Entry { name, dims, .. } =
            entries.get(&self.name).ok_or_else(|| Error::MissingTensor(self.name.clone()))?;
        let [rows, columns] = self.size;
        let wanted = if self.is_transposed { [columns, rows] } else { self.size };
        let product = |dims: &[usize]| dims.iter().copied().fold(1, usize::saturating_mul);
        if !(0..=dims.len()).any(|cut| [product(&dims[..cut]), product(&dims[cut..])] == wanted) {
            let (name, expected) = (name.clone(), format!("{wanted:?}"));
            return Err(Error::WrongDims { name, found: dims.clone(), expected });
        }
        let stored = StoredTensor::whole(entry)?;
        // MLX stores a kernel over patches with the colours last, and PyTorch with them first.
        if let [stack, height @ (4..), width, COLOURS] = dims[..] {
            let kernels = stored.reshaped(Shape { stack, rows: height * width, columns: COLOURS });
            return Ok(kernels.transposed()?);
        }
        Ok(if self.is_transposed { stored.transposed()? } else { stored })
    }

    fn add_to(&self, sums: &mut [f32], stored: &[f32]) {
        let pick = |picks: &Option<Picks>, at: usize| picks.as_ref().map_or(Some(at), |it| it[at]);
        for (row, sums) in sums.chunks_mut(self.shape().columns).enumerate() {
            let Some(row) = pick(&self.rows, row) else { continue };
            for (column, sum) in sums.iter_mut().enumerate() {
                *sum +=
                    pick(&self.columns, column).map_or(0.0, |at| stored[row * self.size[1] + at]);
            }
        }
    }
}

impl TowerTensor {
    pub fn shape(&self) -> Shape {
        self.views[0].shape()
    }

    /// Whether it is a stored tensor, with its bytes unchanged.
    fn is_plain(&self) -> bool {
        matches!(self.views[..], [View { rows: None, columns: None, .. }])
    }

    /// The format that it is loaded in. Picking keeps floats as they are, and widens other formats.
    fn format(&self, stored: Format) -> Format {
        match stored.layout().encoding {
            _ if self.is_vector || self.views.len() > 1 => Format::F32,
            Encoding::Float(_) => stored,
            _ if self.is_plain() => stored,
            _ => Format::F16,
        }
    }

    pub fn bytes(&self, entries: &Entries) -> Result<usize> {
        let format = self.format(self.views[0].find(entries)?.format);
        Ok(format.bytes_of(&self.name, self.shape())?)
    }

    pub fn values(&self, entries: &Entries) -> Result<Vec<f32>> {
        let mut sums = vec![0.0; self.shape().weights()];
        for view in &self.views {
            let stored = view.find(entries)?;
            view.add_to(&mut sums, &stored.read()?.decode());
            stored.release();
        }
        sums.iter_mut().for_each(|sum| *sum = self.scale * *sum + self.offset);
        Ok(sums)
    }

    /// Loads a matrix.
    pub fn load(&self, entries: &Entries, device: &dyn Device) -> Result<quantmill_graph::Weight> {
        let stored = self.views[0].find(entries)?;
        let weight = if self.is_plain() && stored.shape == self.shape() {
            device.load(&stored.read()?.renamed(&self.name))?
        } else {
            let values = self.values(entries)?;
            let bytes: &[u8] = bytemuck::cast_slice(&values);
            let floats = Packed::new(&self.name, Format::F32, self.shape(), bytes)?;
            device.load(&floats.quantise(self.format(stored.format))?)?
        };
        stored.release();
        Ok(weight)
    }
}
