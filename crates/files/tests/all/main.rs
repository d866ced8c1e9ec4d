//! The readers, on files that are written here byte by byte.

#[cfg(feature = "cmf")]
mod cmf;
#[cfg(feature = "cmf")]
mod cmf_writer;
mod gguf;
mod safetensors;
mod stored;
mod writer;

use std::path::Path;

use quantmill_files::{ModelFiles, Result, StoredTensor};

/// Every tensor of the model at `path`.
fn tensors(path: &Path) -> Result<Vec<StoredTensor>> {
    ModelFiles::open(path)?.entries().iter().map(StoredTensor::whole).collect()
}

/// Asserts that the model at `path` is refused with all of these words.
#[track_caller]
fn assert_refused(path: &Path, words: &[&str]) {
    let error = tensors(path).expect_err(words[0]);
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not in: {message}");
}
