//! Writers that can also make broken files.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

pub fn put(folder: &Path, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.join(name);
    fs::write(&path, bytes).unwrap();
    path
}

pub fn floats(values: impl IntoIterator<Item = u16>) -> Vec<u8> {
    values.into_iter().flat_map(|value| f32::from(value).to_le_bytes()).collect()
}

pub fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// The start of a list.
pub fn list(tag: u32, count: u64) -> Vec<u8> {
    [&tag.to_le_bytes()[..], &count.to_le_bytes()].concat()
}

#[derive(Clone)]
pub struct GgufWriter {
    pub version: u32,
    pub alignment: usize,
    keys: Vec<Vec<u8>>,
    listings: Vec<Vec<u8>>,
    data: Vec<u8>,
}

impl GgufWriter {
    pub fn new(architecture: &str) -> Self {
        let empty =
            Self { version: 3, alignment: 32, keys: vec![], listings: vec![], data: vec![] };
        empty.key("general.architecture", 8, &text(architecture))
    }

    pub fn key(mut self, name: &str, tag: u32, value: &[u8]) -> Self {
        self.keys.push([&text(name), &tag.to_le_bytes()[..], value].concat());
        self
    }

    pub fn count(self, name: &str, value: u32) -> Self {
        self.key(name, 4, &value.to_le_bytes())
    }

    /// `dims` have the fastest first, as in the file.
    pub fn tensor(mut self, name: &str, type_id: u32, dims: &[u64], bytes: &[u8]) -> Self {
        self.data.resize(self.data.len().next_multiple_of(self.alignment), 0);
        let mut listing = text(name);
        listing.extend((dims.len() as u32).to_le_bytes());
        listing.extend(dims.iter().flat_map(|dim| dim.to_le_bytes()));
        listing.extend(type_id.to_le_bytes());
        listing.extend((self.data.len() as u64).to_le_bytes());
        self.listings.push(listing);
        self.data.extend(bytes);
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut file = [*b"GGUF", self.version.to_le_bytes()].concat();
        file.extend((self.listings.len() as u64).to_le_bytes());
        file.extend((self.keys.len() as u64).to_le_bytes());
        file.extend(self.keys.concat());
        file.extend(self.listings.concat());
        if !self.listings.is_empty() {
            file.resize(file.len().next_multiple_of(self.alignment), 0);
        }
        [file, self.data.clone()].concat()
    }
}

/// Tensors of f32, after a header whose length leaves them unaligned.
pub fn safetensors(tensors: &[(&str, &[usize], Vec<u8>)]) -> Vec<u8> {
    let (mut header, mut data) = (json!({ "__metadata__": { "format": "pt" } }), vec![]);
    for (name, shape, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header[*name] = json!({ "dtype": "F32", "shape": shape, "data_offsets": offsets });
        data.extend(bytes);
    }
    with_header(&header.to_string(), &data)
}

pub fn with_header(header: &str, data: &[u8]) -> Vec<u8> {
    let padded = format!("{header:<0$}", header.len() | 1);
    [text(&padded), data.into()].concat()
}

/// A folder that has a config.json.
pub fn checkpoint() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    put(folder.path(), "config.json", "{}");
    folder
}
