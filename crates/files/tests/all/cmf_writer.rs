//! Writes CMF files with any encoding ids. The tests of `quantmill-models` include this file too.

use serde_json::Value;

type RawTensor<'a> = (&'a str, u8, &'a [u32], Vec<u8>);

/// A file with its data first and its header last, as one that has been appended to. Its tensors'
/// hashes are 0, which is right only for an empty one.
pub fn cmf(features: u32, header: &Value, tensors: &[RawTensor]) -> Vec<u8> {
    let words =
        |values: &[usize]| Vec::from_iter(values.iter().flat_map(|&it| (it as u64).to_le_bytes()));
    let (mut directory, mut names, mut data) =
        (words(&[tensors.len(), 16 + 56 * tensors.len()]), String::new(), vec![]);
    for (name, id, dims, bytes) in tensors {
        data.resize(data.len().next_multiple_of(64), 0);
        directory.extend((names.len() as u32).to_le_bytes());
        directory.extend([name.len() as u8, 0, *id, dims.len() as u8]);
        directory.extend((0..6).flat_map(|axis| dims.get(axis).unwrap_or(&0).to_le_bytes()));
        directory.extend(words(&[data.len(), bytes.len(), 0]));
        names += name;
        data.extend(bytes);
    }
    directory.extend(names.bytes());
    let (header, after_data) = (header.to_string().into_bytes(), 128 + data.len());
    let ranges =
        [after_data + directory.len(), header.len(), after_data, directory.len(), 128, data.len()];
    let start = [*b"CMF\x01", 2_u32.to_le_bytes(), [0; 4], features.to_le_bytes()].concat();
    [start, words(&ranges), vec![0; 64], data, directory, header].concat()
}
