//! Writes a CMF file, a tensor at a time.

use std::io::{self, Seek, SeekFrom, Write};

use quantmill_quant::Format;
use serde_json::{Value, json};

use super::container::{ENVELOPE_BYTES, MAGIC, MAX_RANK, PAYLOAD_ALIGNMENT, RECORD_BYTES, hash};
use super::encodings::NATIVE;
use crate::TensorToWrite;

const DATA_ALIGNMENT: usize = 4096;

/// Writes the tensors of `plan`, whose bytes `content` gives by their index. Each matrix of a stack
/// becomes a tensor of its own, and needs a name. `header` needs `arch`, and may have
/// `tokenizer_config` and `skills`.
pub fn write_cmf<E: From<io::Error>>(
    out: &mut (impl Write + Seek),
    mut header: Value,
    tokenizer: &[u8],
    plan: &[TensorToWrite],
    mut content: impl FnMut(usize) -> Result<Vec<u8>, E>,
) -> Result<(), E> {
    let ids = plan.iter().map(|it| {
        it.type_id("CMF", |format| NATIVE.iter().find(|it| it.1 == format).map(|it| it.0))
    });
    let ids = ids.collect::<io::Result<Vec<_>>>()?;
    let has = |format| plan.iter().any(|tensor| tensor.format == format);
    let floats_only = plan.iter().all(|tensor| tensor.format.layout().block_weights == 1);
    let label = if !floats_only {
        "Q4_BLOCK"
    } else if has(Format::Q8_2F) {
        "Q8_2F"
    } else {
        "F16"
    };
    header["format"] = "cmf".into();
    header["version"] = 2.into();
    header["quant_type"] = label.into();
    header["section_hashes"] = json!({ "vocab": format!("{:016x}", hash(tokenizer)) });
    let header = header.to_string().into_bytes();

    // The directory has the payloads' hashes, so room is left for it and it is written last.
    let names = plan.iter().flat_map(|tensor| &tensor.names);
    let (count, all_names) = (names.clone().count(), names.map(String::as_str).collect::<String>());
    let names_start = 16 + RECORD_BYTES * count;
    let directory_start = ENVELOPE_BYTES + header.len();
    let data_start =
        (directory_start + names_start + all_names.len()).next_multiple_of(DATA_ALIGNMENT);
    out.seek(SeekFrom::Start(data_start as u64))?;

    let (mut directory, mut name_start, mut data_len) = (words([count, names_start]), 0, 0_usize);
    for (index, tensor @ TensorToWrite { names, .. }) in plan.iter().enumerate() {
        let bytes = content(index)?;
        let mut dims = tensor.dims[tensor.dims.len().saturating_sub(2)..].to_vec();
        let rank = dims.len() as u8;
        dims.resize(MAX_RANK, 0);
        for (name, payload) in names.iter().zip(bytes.chunks(bytes.len() / names.len())) {
            let start = data_len.next_multiple_of(PAYLOAD_ALIGNMENT);
            out.write_all(&[0; PAYLOAD_ALIGNMENT][..start - data_len])?;
            out.write_all(payload)?;
            directory.extend((name_start as u32).to_le_bytes());
            directory.extend((name.len() as u16).to_le_bytes());
            directory.extend([ids[index], rank]);
            directory.extend(dims.iter().flat_map(|&dim| (dim as u32).to_le_bytes()));
            directory.extend(words([start, payload.len()]));
            directory.extend(hash(payload).to_le_bytes());
            (name_start, data_len) = (name_start + name.len(), start + payload.len());
        }
    }
    directory.extend(all_names.bytes());
    out.write_all(tokenizer)?;

    let features = if has(Format::Q8_2F) { 0b101 } else { 0b001 };
    let mut envelope = [MAGIC, &[2, 0, 0, 0], &[0; 4], &[features, 0, 0, 0]].concat();
    envelope.extend(words([ENVELOPE_BYTES, header.len(), directory_start, directory.len()]));
    envelope.extend(words([
        data_start,
        data_len,
        0,
        0,
        data_start + data_len,
        tokenizer.len(),
        0,
        0,
    ]));
    envelope.extend([hash(&header), hash(&directory)].map(u64::to_le_bytes).concat());
    out.rewind()?;
    Ok(out.write_all(&[envelope, header, directory].concat())?)
}

fn words<const N: usize>(values: [usize; N]) -> Vec<u8> {
    values.map(|value| (value as u64).to_le_bytes()).concat()
}
