//! Files with one array of floats, `[1, channels, height, width]`: NumPy's, and safetensors.

use std::io::{self, Write};
use std::path::Path;

use quantmill_quant::{Format, Packed, Shape};
use serde_json::json;

use crate::mapping::Span;
use crate::{Problem, Result, Safetensors, limits};

const NPY_MAGIC: &[u8] = b"\x93NUMPY";
/// What we call the tensor in a safetensors file, and what ComfyUI does.
const TENSOR_NAMES: [&str; 2] = ["latents", "latent_tensor"];

/// The latents of one picture.
#[derive(Clone, Debug, PartialEq)]
pub struct Latents {
    /// A stack of channels, each of height by width.
    pub shape: Shape,
    /// As many as the shape has weights.
    pub values: Vec<f32>,
    /// The picture's size before it was padded. Only safetensors files keep it.
    pub size: Option<String>,
}

impl Latents {
    /// Reads a `.npy` file of f16, f32 or f64.
    pub fn read_npy(path: &Path) -> Result<Self> {
        parse_npy(Span::open(path)?.bytes()).map_err(|problem| problem.at(path))
    }

    /// Reads the tensor `latents` or `latent_tensor`, or the only one.
    pub fn read_safetensors(path: &Path) -> Result<Self> {
        let Safetensors { entries, metadata } = Safetensors::open(path)?;
        let named = entries.iter().find(|entry| TENSOR_NAMES.contains(&entry.name.as_str()));
        let entry = named.or(entries.first().filter(|_| entries.len() == 1));
        let entry = entry.ok_or_else(|| refusal("it has no tensor `latents`").at(path))?;
        let shape = shape(&entry.dims).map_err(|problem| problem.at(path))?;
        Ok(Self { shape, values: entry.decode()?, size: metadata["size"].as_str().map(Into::into) })
    }

    /// Writes them as a `.npy` file of f32.
    pub fn write_npy(&self, out: &mut impl Write) -> io::Result<()> {
        let Shape { stack, rows, columns } = self.shape;
        let shape = format!("(1, {stack}, {rows}, {columns})");
        let header = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}, }}");
        // The data starts at byte 128.
        self.write(out, &[NPY_MAGIC, &[1, 0, 118, 0], format!("{header:<117}\n").as_bytes()])
    }

    /// Writes them as a safetensors file of f32.
    pub fn write_safetensors(&self, out: &mut impl Write) -> io::Result<()> {
        let Shape { stack, rows, columns } = self.shape;
        let (shape, offsets) = ([1, stack, rows, columns], [0, size_of_val(&*self.values)]);
        let header = json!({
            "__metadata__": self.size.as_ref().map_or(json!({}), |size| json!({ "size": size })),
            TENSOR_NAMES[0]: { "dtype": "F32", "shape": shape, "data_offsets": offsets },
        });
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
        [1, stack, rows, columns] | [stack, rows, columns] => Ok(Shape { stack, rows, columns }),
        _ => Err(refusal(format!("they are [1, channels, height, width], not {dims:?}"))),
    }
}

/// Magic, version, the header's length, the header as a Python dictionary, then the data.
fn parse_npy(file: &[u8]) -> std::result::Result<Latents, Problem> {
    let (length, rest) = match file.strip_prefix(NPY_MAGIC) {
        Some([1, _, a, b, rest @ ..]) => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
        Some([2 | 3, _, a, b, c, d, rest @ ..]) => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
        _ => return Err(refusal("it is no .npy file")),
    };
    let length = limits::NPY_HEADER.check(length as usize)?;
    let (header, data) = rest.split_at_checked(length).ok_or(refusal("its header is cut short"))?;
    let header = String::from_utf8_lossy(header).replace(' ', "");
    let field = |start: &str, end: char| {
        let value = header.split_once(start).and_then(|(_, rest)| rest.split(end).next());
        value.ok_or_else(|| refusal(format!("its header lacks {start}")))
    };
    let dims = field("'shape':(", ')')?.split_terminator(',').map(str::parse);
    let shape = shape(&dims.collect::<std::result::Result<Vec<_>, _>>().map_err(refusal)?)?;
    if header.contains("'fortran_order':True") {
        return Err(refusal("it is in Fortran order; save a C-ordered copy"));
    }
    let decode = |format, bytes: &[u8]| {
        Packed::new("latents", format, shape, bytes).map(|it| it.decode()).map_err(refusal)
    };
    let values = match field("'descr':'", '\'')? {
        "<f2" => decode(Format::F16, data)?,
        "<f4" => decode(Format::F32, data)?,
        "<f8" => {
            let narrowed = data.as_chunks().0.iter().map(|&wide| f64::from_le_bytes(wide) as f32);
            decode(Format::F32, &Vec::from_iter(narrowed.flat_map(f32::to_le_bytes)))?
        }
        other => return Err(refusal(format!("its type is {other}, not a little-endian float"))),
    };
    Ok(Latents { shape, values, size: None })
}
