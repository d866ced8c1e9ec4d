//! A file of a model's folder: its JSON, its chat template, or the header of its safetensors.

#![no_main]

use quantmill_fuzz::{fixtures, json};

libfuzzer_sys::fuzz_target!(|input: &[u8]| fixtures::load_with_change(input));
libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    json::mutate(data, size, max_size, seed)
});
