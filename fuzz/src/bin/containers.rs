//! The start of a GGUF or CMF file: a model, an adapter, a tower, a drafter or a transformer.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| quantmill_fuzz::fixtures::load_with_change(input));
