//! A CMF file.

#![no_main]

use quantmill_fuzz::{exercise, with_file};

libfuzzer_sys::fuzz_target!(|input: &[u8]| with_file("cmf", input, exercise::model));
