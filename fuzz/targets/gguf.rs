//! A GGUF file, as a model and as an adapter.

#![no_main]

use std::sync::LazyLock;

use quantmill_files::ModelFiles;
use quantmill_fuzz::{exercise, with_file};
use quantmill_models::Blueprint;

static BASE: LazyLock<Blueprint> = LazyLock::new(|| {
    let path =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../crates/quantmill/tests/fixtures/granite-moe");
    Blueprint::read(&ModelFiles::open(path.as_ref()).unwrap(), None).unwrap()
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    with_file("gguf", input, |path| (exercise::model(path), exercise::adapter(&BASE, path)));
});
