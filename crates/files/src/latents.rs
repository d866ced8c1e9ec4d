//! Files with one array of floats, `[1, channels, height, width]`: NumPy's, and safetensors.

use std::io::{self, Write};
use std::path::Path;

use npyz::half::f16;
use npyz::{DType, NpyFile, Order, TypeChar};
use quantmill_quant::Shape;
use serde_json::{Value, json};

use crate::mapping::MappedBytes;
use crate::{Problem, Result, Safetensors, limits};

const NPY_MAGIC: &[u8] = b"\x93NUMPY";
const TENSOR: &str = "latents";
const COMFYUI_TENSOR: &str = "latent_tensor";
/// The name of an empty marker tensor. A ComfyUI file without it is scaled as for SD 1.5, whatever
/// its model.
const COMFYUI_MARKER: &str = "latent_format_version_0";
const OLD_COMFYUI_SPACE: Space = Space::Scaled { scale: 0.18215, shift: 0.0 };

/// The latents of one image.
#[derive(Clone, Debug, PartialEq)]
pub struct Latents {
    /// A stack of channels, each of height by width.
    pub shape: Shape,
    /// Its `shape.weights()` values. A file that is read may hold a batch, one image after another.
    pub values: Vec<f32>,
    /// The image's size before it was padded. Only safetensors files keep it.
    pub size: Option<String>,
    /// What the numbers mean. Only safetensors files keep it.
    pub space: Option<Space>,
}

/// The space that a file says its latents are in.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Space {
    /// The autoencoder's own.
    Raw,
    /// The diffusion model's, which ends with `(z - shift) * scale`.
    Scaled {
        /// The scaling factor.
        scale: f32,
        /// Subtracted before scaling.
        shift: f32,
    },
    /// What ComfyUI passes between its nodes: not scaled or shifted.
    ComfyUi,
    /// The file is from release 0.1.0, which recorded no space and derived it from the flags and
    /// the model.
    Version1,
}

impl Latents {
    /// Reads a `.npy` file of f16, f32 or f64, in either byte order, in C or Fortran order.
    pub fn read_npy(path: &Path) -> Result<Self> {
        parse_npy(MappedBytes::open(path)?.bytes()).map_err(|problem| problem.at(path))
    }

    /// Reads the tensor `latents` or `latent_tensor`, or the only one.
    pub fn read_safetensors(path: &Path) -> Result<Self> {
        let Safetensors { entries, metadata } = Safetensors::open(path)?;
        let named = |name| entries.iter().find(|entry| entry.name == name);
        let only = entries.first().filter(|_| entries.len() == 1);
        let entry = named(TENSOR).or(named(COMFYUI_TENSOR)).or(only);
        let entry = entry.ok_or_else(|| refusal("it has no tensor `latents`").at(path))?;
        let space = match entry.name.as_str() {
            COMFYUI_TENSOR if named(COMFYUI_MARKER).is_some() => Some(Space::ComfyUi),
            COMFYUI_TENSOR => Some(OLD_COMFYUI_SPACE),
            _ => recorded_space(&metadata).map_err(|problem| problem.at(path))?,
        };
        let shape = shape(&entry.dims).map_err(|problem| problem.at(path))?;
        let size = metadata["size"].as_str().map(Into::into);
        Ok(Self { shape, values: entry.decode()?, size, space })
    }

    /// Writes them as a `.npy` file of f32.
    pub fn write_npy(&self, out: &mut impl Write) -> io::Result<()> {
        let Shape { stack, rows, columns } = self.shape;
        let shape = format!("(1, {stack}, {rows}, {columns})");
        let header = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}, }}");
        // The data starts at byte 128.
        self.write(out, &[NPY_MAGIC, &[1, 0, 118, 0], format!("{header:<117}\n").as_bytes()])
    }

    /// Writes them as a safetensors file of f32. Latents in ComfyUI's space get its layout.
    pub fn write_safetensors(&self, out: &mut impl Write) -> io::Result<()> {
        let mut metadata = match self.space {
            Some(Space::Raw) => json!({ "space": "raw" }),
            // Safetensors allows only strings here.
            Some(Space::Scaled { scale, shift }) => {
                json!({ "space": "scaled", "scale": scale.to_string(), "shift": shift.to_string() })
            }
            Some(Space::ComfyUi | Space::Version1) | None => json!({}),
        };
        if let Some(size) = &self.size {
            metadata["size"] = size.as_str().into();
        }
        let Shape { stack, rows, columns } = self.shape;
        let (shape, offsets) = ([1, stack, rows, columns], [0, size_of_val(&*self.values)]);
        let tensor = json!({ "dtype": "F32", "shape": shape, "data_offsets": offsets });
        let header = if self.space == Some(Space::ComfyUi) {
            let marker = json!({ "dtype": "F32", "shape": [0], "data_offsets": [0, 0] });
            json!({ "__metadata__": metadata, COMFYUI_MARKER: marker, COMFYUI_TENSOR: tensor })
        } else {
            json!({ "__metadata__": metadata, TENSOR: tensor })
        };
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        self.write(out, &[&(header.len() as u64).to_le_bytes(), &header])
    }

    fn write(&self, out: &mut impl Write, header: &[&[u8]]) -> io::Result<()> {
        out.write_all(&header.concat())?;
        self.values.iter().try_for_each(|value| out.write_all(&value.to_le_bytes()))
    }
}

fn refusal(reason: impl ToString) -> Problem {
    Problem::NotLatents(reason.to_string())
}

fn shape(dims: &[usize]) -> std::result::Result<Shape, Problem> {
    match *dims {
        [(1..), stack, rows, columns] | [stack, rows, columns] => {
            Ok(Shape { stack, rows, columns })
        }
        _ => Err(refusal(format!("they are [images, channels, height, width], not {dims:?}"))),
    }
}

fn recorded_space(metadata: &Value) -> std::result::Result<Option<Space>, Problem> {
    let number = |key: &str, is_valid: fn(f32) -> bool| {
        let number = metadata[key].as_str().and_then(|text| text.parse().ok());
        number.filter(|&it| is_valid(it)).ok_or_else(|| refusal(format!("it has no usable {key}")))
    };
    Ok(match metadata["space"].as_str() {
        Some("raw") => Some(Space::Raw),
        Some("scaled") => Some(Space::Scaled {
            scale: number("scale", f32::is_normal)?,
            shift: number("shift", f32::is_finite)?,
        }),
        Some(other) => return Err(refusal(format!("their space `{other}` is not known"))),
        None => metadata["size"].is_string().then_some(Space::Version1),
    })
}

fn parse_npy(file: &[u8]) -> std::result::Result<Latents, Problem> {
    let data_bytes = check_npy_header(file)?;
    let npy = NpyFile::new(file).map_err(refusal)?;
    let dims = npy.shape().iter().map(|&dim| usize::try_from(dim).map_err(refusal));
    let shape = shape(&dims.collect::<std::result::Result<Vec<_>, _>>()?)?;
    let width = match npy.dtype() {
        DType::Plain(kind) if kind.type_char() == TypeChar::Float => kind.size_field(),
        other => return Err(refusal(format!("its type is {}, not a float", other.descr()))),
    };
    let needed = npy.shape().iter().fold(width, |bytes, &dim| bytes.saturating_mul(dim));
    if needed != data_bytes as u64 {
        return Err(refusal(format!("its array needs {needed} bytes, but has {data_bytes}")));
    }
    let order = npy.order();
    let stored = match width {
        2 => npy.into_vec().map(|all| all.into_iter().map(f16::to_f32).collect()),
        8 => npy.into_vec().map(|all| all.into_iter().map(|wide: f64| wide as f32).collect()),
        _ => npy.into_vec(),
    };
    let mut values: Vec<f32> = stored.map_err(refusal)?;
    if order == Order::Fortran {
        let Shape { stack, rows, columns } = shape;
        let stored_at = |index: usize| {
            let (plane, y, x) = (index / columns / rows, index / columns % rows, index % columns);
            let images = values.len() / shape.weights();
            plane / stack + images * (plane % stack + stack * (y + rows * x))
        };
        values = (0..values.len()).map(|index| values[stored_at(index)]).collect();
    }
    Ok(Latents { shape, values, size: None, space: None })
}

/// Returns how many bytes follow the header. `npyz` trusts a header: it allocates the length that
/// one claims, takes exponential time over nested brackets, and multiplies dimensions unchecked.
fn check_npy_header(file: &[u8]) -> std::result::Result<usize, Problem> {
    let (length, rest) = match file.strip_prefix(NPY_MAGIC) {
        Some([1, _, a, b, rest @ ..]) => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
        Some([2 | 3, _, a, b, c, d, rest @ ..]) => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
        _ => return Err(refusal("it is no .npy file")),
    };
    let length = limits::NPY_HEADER.check(length as usize)?;
    let (header, data) = rest.split_at_checked(length).ok_or(refusal("its header is cut short"))?;
    let count = |set: &[u8]| header.iter().filter(|byte| set.contains(byte)).count();
    // A plain header has two opening brackets, for the dictionary and the shape. With at most 19
    // digits in all, the product of the dimensions fits in 64 bits.
    if count(b"{([") > 2 || count(b"0123456789") > 19 {
        return Err(refusal("its header describes no plain array of floats"));
    }
    Ok(data.len())
}
