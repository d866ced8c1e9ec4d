//! Resident weights, and their products.

use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use quantmill_graph::Weight;
use quantmill_quant::Packed;

use crate::{Builder, Device, Error, Format, Program, Result, Shape, Tensor};

const NAME: &str = "matrix";

/// A weight matrix `W` that stays on a device, still quantised; or a stack of them, for
/// [`crate::Experts`].
///
/// A row holds the weights of one output, so a product is `y = x Wᵀ`: `x` has any number of rows of
/// `columns` floats, and `y` as many rows of `rows` floats. The same call gives the same bits.
///
/// ```
/// use quantmill::{Device, Format, Matrix, Shape};
///
/// let device = Device::open("cpu")?;
/// let matrix = Matrix::quantise(&device, Format::Q8_0, Shape::matrix(3, 64), &[0.5; 3 * 64])?;
/// let y = matrix.multiply(&[1.0; 2 * 64])?;
/// assert_eq!(y.len(), 2 * 3);
/// assert!(y.iter().all(|sum| (sum - 32.0).abs() < 0.1));
/// # Ok::<(), quantmill::Error>(())
/// ```
pub struct Matrix {
    pub(crate) device: Device,
    pub(crate) weight: Weight,
    programs: Mutex<Programs>,
}

/// The last program of each kind, so that a repeated call compiles nothing.
#[derive(Default)]
struct Programs {
    /// The program of `multiply`, and the most rows that it takes.
    host: Option<(usize, Program)>,
    /// The program of `multiply_into`, and its input and output.
    resident: Option<([Tensor; 2], Program)>,
}

impl Matrix {
    /// Uploads blocks as a GGUF file holds them, row after row.
    pub fn from_blocks(
        device: &Device,
        format: Format,
        shape: Shape,
        blocks: &[u8],
    ) -> Result<Self> {
        Self::load(device, &Packed::new(NAME, format, shape, blocks)?)
    }

    /// Uploads int8 quants with one scale for every 32 along a row. The scales stay f32.
    pub fn from_int8(device: &Device, shape: Shape, quants: &[i8], scales: &[f32]) -> Result<Self> {
        let format = Format::Q8_F32;
        let (bytes, block) = (format.bytes_of(NAME, shape)?, format.layout().block_weights);
        let (needed, given) =
            ([shape.weights(), shape.weights() / block], [quants.len(), scales.len()]);
        Error::check_shape(needed == given, || {
            let ([quants, scales], [given_quants, given_scales]) = (needed, given);
            format!(
                "{shape} needs {quants} quants and {scales} scales, not {given_quants} and {given_scales}"
            )
        })?;
        let mut blocks = Vec::with_capacity(bytes);
        for (scale, quants) in scales.iter().zip(quants.chunks(block)) {
            blocks.extend(scale.to_le_bytes());
            blocks.extend_from_slice(bytemuck::cast_slice(quants));
        }
        Self::from_blocks(device, format, shape, &blocks)
    }

    /// Quantises `values`, row after row, and uploads them.
    pub fn quantise(device: &Device, format: Format, shape: Shape, values: &[f32]) -> Result<Self> {
        let floats = Packed::new(NAME, Format::F32, shape, bytemuck::cast_slice(values))?;
        Self::load(device, &floats.quantise(format)?)
    }

    /// Its size.
    pub fn shape(&self) -> Shape {
        self.weight.shape()
    }

    /// Its format.
    pub fn format(&self) -> Format {
        self.weight.format()
    }

    /// `x Wᵀ`, from the host and back. The matrix keeps the scratch memory for the next call.
    pub fn multiply(&self, x: &[f32]) -> Result<Vec<f32>> {
        let (count, Shape { rows, columns, .. }) = (self.rows_in(x.len())?, self.shape());
        let caps = self.device.0.caps();
        let fitting = caps.max_tensor_bytes / (size_of::<f32>() * rows.max(columns));
        let at_once = count.next_power_of_two().min(caps.step_tokens).min(fitting).max(1);
        let mut programs = self.programs();
        let (_, program) = match &mut programs.host {
            Some(compiled) if compiled.0 >= at_once => compiled,
            stale => {
                let mut builder = Builder::new(&self.device);
                let input = builder.input(columns)?;
                let product = builder.linear(input, self, None)?;
                builder.output(product)?;
                stale.insert((at_once, builder.compile(at_once)?))
            }
        };
        let mut y = Vec::with_capacity(count * rows);
        for x in x.chunks(at_once * columns) {
            y.extend_from_slice(program.run(x.len() / columns, &[x])?[0]);
        }
        Ok(y)
    }

    /// `y = x Wᵀ` between two resident tensors, with no trip to the host. The matrix keeps the last
    /// pair and its program; for several pairs or several ops, use a [`Builder`].
    pub fn multiply_into(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        let (count, Shape { rows, columns, .. }) = (self.rows_in(x.len())?, self.shape());
        Error::check_shape(y.len() == count * rows, || {
            format!("{count} rows of {rows} do not match an output of {} floats", y.len())
        })?;
        let same =
            |[input, output]: &[Tensor; 2]| input.inner.is(&x.inner) && output.inner.is(&y.inner);
        let mut programs = self.programs();
        let (_, program) = match &mut programs.resident {
            Some(compiled) if same(&compiled.0) => compiled,
            stale => {
                let mut builder = Builder::new(&self.device);
                let input = builder.load(x, columns)?;
                let product = builder.linear(input, self, None)?;
                builder.store(product, y)?;
                stale.insert(([x.clone(), y.clone()], builder.compile(count)?))
            }
        };
        program.run(count, &[]).map(drop)
    }

    fn load(device: &Device, packed: &Packed) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            weight: device.0.load(packed)?,
            programs: Mutex::default(),
        })
    }

    fn rows_in(&self, floats: usize) -> Result<usize> {
        let columns = self.shape().columns;
        Error::check_shape(floats.is_multiple_of(columns), || {
            format!("{floats} floats are no whole number of rows of {columns}")
        })?;
        Ok(floats / columns)
    }

    fn programs(&self) -> MutexGuard<'_, Programs> {
        self.programs.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} on {}", self.weight, self.device.id())
    }
}
