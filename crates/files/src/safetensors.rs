//! Safetensors: the length of a JSON header, the header, then the data, with no alignment.

use std::path::Path;

use quantmill_quant::Format;
use serde::Deserialize;

use crate::entry::{check_no_overlap, shape_of};
use crate::mapping::MappedBytes;
use crate::text::parse_json;
use crate::{Dtype, Entry, Problem, Result, limits};

#[derive(Deserialize)]
struct HeaderEntry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [usize; 2],
}

/// One open file.
#[derive(Debug)]
pub struct Safetensors {
    /// Its tensors.
    pub entries: Vec<Entry>,
    /// Its `__metadata__`, or null.
    pub metadata: serde_json::Value,
}

impl Safetensors {
    /// Maps a file and checks its header.
    pub fn open(path: &Path) -> Result<Self> {
        parse(&MappedBytes::open(path)?).map_err(|problem| problem.at(path))
    }
}

fn parse(file: &MappedBytes) -> std::result::Result<Safetensors, Problem> {
    let start = file.part(0, 9, || "its header".into())?;
    let Some((length, [b'{'])) = start.bytes().split_first_chunk() else {
        return Err(Problem::NotAModel);
    };
    let length = usize::try_from(u64::from_le_bytes(*length)).unwrap_or(usize::MAX);
    let header = file.part(8, length, || "its header".into())?;
    let mut header: serde_json::Map<_, _> = parse_json(header.bytes(), "its header")?;
    let metadata = header.shift_remove("__metadata__").unwrap_or_default();
    let entries =
        header.into_iter().map(|(name, header_entry)| entry(file, 8 + length, name, header_entry));
    let entries: Vec<_> = entries.collect::<std::result::Result<_, _>>()?;
    check_no_overlap(&entries).map(|()| Safetensors { entries, metadata })
}

fn entry(
    file: &MappedBytes,
    data_start: usize,
    name: String,
    header_entry: serde_json::Value,
) -> std::result::Result<Entry, Problem> {
    limits::NAME.check(name.len())?;
    let damaged = |problem: String| Problem::Damaged(format!("tensor `{name}`: {problem}"));
    let HeaderEntry { dtype, shape: dims, data_offsets: [start, end] } =
        serde_json::from_value(header_entry).map_err(|error| damaged(error.to_string()))?;
    let len = end.checked_sub(start).ok_or_else(|| damaged("it ends before it starts".into()))?;
    let dtype = match dtype.as_str() {
        "F32" => Dtype::Known(Format::F32),
        "F16" => Dtype::Known(Format::F16),
        "BF16" => Dtype::Known(Format::BF16),
        _ => Dtype::Other(dtype),
    };
    if let Dtype::Known(format) = dtype
        && format.bytes_of(&name, shape_of(&dims)).unwrap_or(0) != len
    {
        return Err(damaged(format!("{len} bytes do not hold {dims:?} of {format}")));
    }
    let mapped = file.part(data_start.saturating_add(start), len, || format!("tensor `{name}`"))?;
    Ok(Entry { name, dtype, dims, mapped, recode: None, exponents: None, scaled: None })
}
