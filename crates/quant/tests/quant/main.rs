//! Formats against outside references. tools/fixtures/quant_goldens.py makes the goldens.

mod decoding;
mod quantising;

use quantmill_quant::Format;

fn gguf_formats() -> impl Iterator<Item = Format> {
    Format::ALL.iter().copied().filter(|format| format.layout().ggml_id.is_some())
}

fn golden(folder: &str, format: Format) -> Vec<u8> {
    std::fs::read(format!("{}/tests/goldens/{folder}/{format}.bin", env!("CARGO_MANIFEST_DIR")))
        .unwrap()
}
