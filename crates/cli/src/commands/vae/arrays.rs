//! Files with one array of floats, `[1, channels, height, width]`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use quantmill_files::Safetensors;
use quantmill_graph::Grid;
use quantmill_models::autoencoder::Picture;
use quantmill_quant::{Format, Packed, Shape};
use serde_json::json;

use super::{Size, ending, write_file};
use crate::WrongUsage;

const NPY_MAGIC: &[u8] = b"\x93NUMPY";
/// What we call the tensor in a safetensors file, and what ComfyUI does.
const TENSOR_NAMES: [&str; 2] = ["latents", "latent_tensor"];

#[derive(Clone, Copy)]
pub enum ArrayFormat {
    Npy,
    /// Its metadata notes the picture's size before padding.
    Safetensors,
}

impl ArrayFormat {
    pub fn of(path: &Path) -> Result<Self> {
        match ending(path).as_str() {
            "npy" => Ok(Self::Npy),
            "safetensors" => Ok(Self::Safetensors),
            _ => bail!(WrongUsage(format!(
                "latents end in .npy or .safetensors, unlike {}",
                path.display()
            ))),
        }
    }

    pub fn write(self, path: &Path, array: &Picture, size: Size) -> Result<()> {
        let Grid { height, width, channels } = array.grid;
        let mut file = match self {
            Self::Npy => {
                let shape = format!("(1, {channels}, {height}, {width})");
                let header =
                    format!("{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}, }}");
                // The data starts at byte 128.
                [NPY_MAGIC, &[1, 0, 118, 0], format!("{header:<117}\n").as_bytes()].concat()
            }
            Self::Safetensors => {
                let (shape, offsets) =
                    ([1, channels, height, width], [0, size_of_val(&*array.values)]);
                let header = json!({
                    "__metadata__": { "size": size.to_string() },
                    TENSOR_NAMES[0]: { "dtype": "F32", "shape": shape, "data_offsets": offsets },
                });
                let mut header = header.to_string().into_bytes();
                header.resize(header.len().next_multiple_of(8), b' ');
                [&(header.len() as u64).to_le_bytes(), &header[..]].concat()
            }
        };
        file.extend(array.planes().flat_map(f32::to_le_bytes));
        write_file(path, &file)
    }

    /// The array, and the picture's size if the file notes it.
    pub fn read(self, path: &Path) -> Result<(Picture, Option<Size>)> {
        match self {
            Self::Npy => read_npy(path)
                .map(|array| (array, None))
                .with_context(|| format!("cannot read {}", path.display())),
            Self::Safetensors => {
                let Safetensors { entries, metadata } = Safetensors::open(path)?;
                let named =
                    entries.iter().find(|entry| TENSOR_NAMES.contains(&entry.name.as_str()));
                let entry = named.or(entries.first().filter(|_| entries.len() == 1));
                let entry =
                    entry.with_context(|| format!("{} has no tensor `latents`", path.display()))?;
                let size = metadata["size"].as_str().and_then(|size| size.parse().ok());
                Ok((Picture::from_planes(grid(&entry.dims)?, &entry.decode()?)?, size))
            }
        }
    }
}

fn grid(dims: &[usize]) -> Result<Grid> {
    match *dims {
        [1, channels, height, width] | [channels, height, width] => {
            Ok(Grid { height, width, channels })
        }
        _ => bail!("latents are [1, channels, height, width], not {dims:?}"),
    }
}

/// Magic, version, the header's length, the header as a Python dictionary, then the data.
fn read_npy(path: &Path) -> Result<Picture> {
    let file = std::fs::read(path)?;
    let (length, rest) = match file.strip_prefix(NPY_MAGIC) {
        Some([1, _, a, b, rest @ ..]) => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
        Some([2 | 3, _, a, b, c, d, rest @ ..]) => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
        _ => bail!("it is no .npy file"),
    };
    let (header, data) =
        rest.split_at_checked(length as usize).context("its header is cut short")?;
    let header = String::from_utf8_lossy(header).replace(' ', "");
    let field = |start: &str, end: char| {
        let value = header.split_once(start).and_then(|(_, rest)| rest.split(end).next());
        value.with_context(|| format!("its header lacks {start}"))
    };
    let dims = field("'shape':(", ')')?.split_terminator(',').map(str::parse);
    let grid @ Grid { height, width, channels } = grid(&dims.collect::<Result<Vec<_>, _>>()?)?;
    let shape = Shape { stack: channels, rows: height, columns: width };
    let decode =
        |format, bytes: &[u8]| Packed::new("latents", format, shape, bytes).map(|it| it.decode());
    let values = match field("'descr':'", '\'')? {
        "<f2" => decode(Format::F16, data)?,
        "<f4" => decode(Format::F32, data)?,
        "<f8" => {
            let narrowed = data.as_chunks().0.iter().map(|&wide| f64::from_le_bytes(wide) as f32);
            decode(Format::F32, &Vec::from_iter(narrowed.flat_map(f32::to_le_bytes)))?
        }
        other => bail!("its type is {other}, not a little-endian float"),
    };
    ensure!(
        !header.contains("'fortran_order':True"),
        "it is in Fortran order; save a C-ordered copy"
    );
    Ok(Picture::from_planes(grid, &values)?)
}
