//! One GGUF file: magic, version, two counts, the metadata, the tensor list, then aligned data.

use quantmill_quant::Format;

use super::Metadata;
use super::cursor::Cursor;
use crate::entry::{Recode, shape_of};
use crate::mapping::MappedBytes;
use crate::{Dtype, Entry, Problem, limits, scaled};

type Result<T> = std::result::Result<T, Problem>;

pub const DEFAULT_ALIGNMENT: usize = 32;
const MAX_DIMS: u32 = 4;

/// The names of ggml's types that have no [`Format`].
#[rustfmt::skip]
const OTHER_TYPES: &[(u32, &str)] = &[
    (9, "Q8_1"), (15, "Q8_K"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"),
];

/// What the id of Q2_0 means in the files that pictor writes: 34 bytes for every 128 weights.
const PICTOR_TERNARY: Dtype = Dtype::Recoded("TQ2_0_g128", Format::Q2_0);

struct TensorInfo {
    name: String,
    dims: Vec<usize>,
    dtype: Dtype,
    offset: usize,
}

pub fn parse(file: &MappedBytes) -> Result<(Metadata, Vec<Entry>)> {
    let mut cursor = Cursor::new(file.bytes());
    if &cursor.array()? != b"GGUF" {
        return Err(Problem::NotAModel);
    }
    match cursor.u32()? {
        2 | 3 => {}
        version if (1..=3).contains(&version.swap_bytes()) => return Err(Problem::BigEndian),
        version => return Err(Problem::Version(version)),
    }
    let (tensor_count, key_count) =
        (cursor.count(limits::TENSORS)?, cursor.count(limits::GGUF_KEYS)?);
    let mut metadata = Metadata::default();
    for _ in 0..key_count {
        let key = cursor.text()?;
        if metadata.insert(&key, cursor.value()?).is_some() {
            return Err(Problem::Damaged(format!("it has the key `{key:.200}` twice")));
        }
    }
    let mut infos =
        (0..tensor_count).map(|_| read_info(&mut cursor)).collect::<Result<Vec<_>>>()?;
    if matches!(metadata.get("general.architecture"), Ok(Some("bonsai-image"))) {
        let ternary = infos.iter_mut().filter(|info| info.dtype == Dtype::Known(Format::Q2_0));
        ternary.for_each(|info| info.dtype = PICTOR_TERNARY);
    }
    let entries = locate_tensors(file, infos, cursor.at, alignment(&metadata)?)?;
    Ok((metadata, entries))
}

fn alignment(metadata: &Metadata) -> Result<usize> {
    match metadata.get::<u32>("general.alignment") {
        Ok(None) => Ok(DEFAULT_ALIGNMENT),
        Ok(Some(0)) => Err(Problem::Damaged("its alignment is 0".into())),
        Ok(Some(alignment)) => Ok(alignment as usize),
        Err(error) => Err(Problem::Damaged(error.to_string())),
    }
}

fn read_info(cursor: &mut Cursor) -> Result<TensorInfo> {
    let (name, rank) = (cursor.text()?, cursor.u32()?);
    limits::NAME.check(name.len())?;
    if rank > MAX_DIMS {
        return Err(Problem::Damaged(format!("tensor `{name}` has {rank} dimensions")));
    }
    let mut dims = (0..rank).map(|_| cursor.size()).collect::<Result<Vec<_>>>()?;
    dims.reverse();
    Ok(TensorInfo { name, dims, dtype: dtype(cursor.u32()?), offset: cursor.size()? })
}

fn dtype(id: u32) -> Dtype {
    match (Format::from_ggml_id(id), OTHER_TYPES.iter().find(|other| other.0 == id)) {
        (Some(format), _) => Dtype::Known(format),
        (None, Some(&(_, name))) => Dtype::Other(name.into()),
        (None, None) => Dtype::Other(format!("id {id}")),
    }
}

/// Finds each tensor's bytes. Forks of ggml give type ids other meanings, which shows as a size
/// that disagrees with the distance to the next tensor.
fn locate_tensors(
    file: &MappedBytes,
    mut infos: Vec<TensorInfo>,
    header_end: usize,
    alignment: usize,
) -> Result<Vec<Entry>> {
    let data_start = header_end.next_multiple_of(alignment);
    infos.sort_by_key(|info| info.offset);
    let mut infos = infos.into_iter().peekable();
    let mut entries = vec![];
    while let Some(TensorInfo { name, dims, dtype, offset }) = infos.next() {
        let start = data_start.saturating_add(offset);
        let room = infos.peek().map(|next| next.offset - offset);
        let len = match dtype {
            Dtype::Known(format) => (format.bytes_of(&name, shape_of(&dims)))
                .map_err(|error| Problem::Damaged(error.to_string()))?,
            Dtype::Recoded(..) => (Format::Q1_0.bytes_of(&name, shape_of(&dims)))
                .map(|_| shape_of(&dims).weights() / 128 * 34)
                .map_err(|_| Problem::Damaged(format!("tensor `{name}` has partial blocks")))?,
            _ => room.unwrap_or(file.bytes().len().saturating_sub(start)),
        };
        if !offset.is_multiple_of(alignment) {
            let problem = format!("tensor `{name}` is not aligned to {alignment} bytes");
            return Err(Problem::Damaged(problem));
        }
        if let Some(room) = room.filter(|&room| room < len || room - len >= alignment) {
            return Err(Problem::Damaged(format!(
                "tensor `{name}` needs {len} bytes as {dtype}, but has {room}; it may come from a \
                 fork of ggml that gives this type id another meaning"
            )));
        }
        let mapped = file.part(start, len, || format!("tensor `{name}`"))?;
        let recode = (dtype == PICTOR_TERNARY).then_some(scaled::pictor_ternary as Recode);
        entries.push(Entry { name, dtype, dims, mapped, recode, exponents: None, scaled: None });
    }
    Ok(entries)
}
