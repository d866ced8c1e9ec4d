//! MXFP4 as checkpoints store it: `NAME_blocks` has 16 bytes for every 32 weights, and
//! `NAME_scales` has their exponents. The pair is listed as one tensor, under the first name.

use quantmill_quant::Format;

use crate::{Dtype, Entry, Error, Result};

const BLOCK_BYTES: usize = 16;

/// Replaces each pair of tensors with one of the type MXFP4.
pub fn pair_up(entries: Vec<Entry>) -> Result<Vec<Entry>> {
    let is_bytes = |entry: &Entry| matches!(&entry.dtype, Dtype::Other(name) if name == "U8");
    let (mut all_scales, mut entries): (Vec<_>, Vec<_>) =
        entries.into_iter().partition(|it| is_bytes(it) && it.name.ends_with("_scales"));
    for entry in entries.iter_mut().filter(|it| is_bytes(it)) {
        let Some(stem) = entry.name.strip_suffix("_blocks") else { continue };
        let name = format!("{stem}_scales");
        let at = all_scales.iter().position(|scales| scales.name == name);
        let at = at.ok_or_else(|| Error::tensor(&entry.name, format!("needs `{name}`")))?;
        let scales = all_scales.swap_remove(at);
        let blocks = scales.dims.iter().copied().fold(1, usize::saturating_mul);
        if entry.dims != [&scales.dims[..], &[BLOCK_BYTES]].concat()
            || scales.dims.is_empty()
            || scales.bytes().len() != blocks
            || entry.bytes().len() != blocks * BLOCK_BYTES
        {
            return Err(Error::tensor(&entry.name, format!("does not fit `{name}` as MXFP4")));
        }
        entry.dims = scales.dims;
        if let Some(columns) = entry.dims.last_mut() {
            *columns = columns.saturating_mul(2 * BLOCK_BYTES);
        }
        (entry.dtype, entry.exponents) = (Dtype::Known(Format::MXFP4), Some(scales.mapped));
    }
    entries.extend(all_scales);
    Ok(entries)
}

/// The same blocks in GGUF's layout. There the exponent comes first and byte `j` holds weights `j`
/// and `j + 16`, whereas a checkpoint's byte holds weights `2j` and `2j + 1`.
pub fn repack(blocks: &[u8], exponents: &[u8]) -> Vec<u8> {
    let mut packed = Vec::with_capacity(blocks.len() + exponents.len());
    for (block, &exponent) in blocks.as_chunks::<BLOCK_BYTES>().0.iter().zip(exponents) {
        let mut bytes = [exponent; 1 + BLOCK_BYTES];
        for index in 0..BLOCK_BYTES / 2 {
            let (low, high) = (block[index], block[index + BLOCK_BYTES / 2]);
            bytes[1 + 2 * index] = low & 0xf | high << 4;
            bytes[2 + 2 * index] = low >> 4 | high & 0xf0;
        }
        packed.extend(bytes);
    }
    packed
}
