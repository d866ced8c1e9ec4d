//! What the targets share.

#[path = "../crates/quantmill/tests/all/exercise.rs"]
pub mod exercise;

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

/// More than the tensors of any seed take.
const PADDED_BYTES: u64 = 256 << 10;

/// Gives `read` a file that holds `input`. An input of even length is padded with zeros, so that
/// a header alone can stand for a whole model and mutations are not wasted on weights.
pub fn with_file<T>(ending: &str, input: &[u8], read: impl FnOnce(&Path) -> T) {
    let path = std::env::temp_dir().join(format!("quantmill-{}.{ending}", std::process::id()));
    let mut file = File::create(&path).unwrap();
    file.write_all(input).unwrap();
    if ending != "npy" && input.len().is_multiple_of(2) {
        file.set_len(PADDED_BYTES.max(input.len() as u64)).unwrap();
    }
    read(&path);
    fs::remove_file(path).unwrap();
}
