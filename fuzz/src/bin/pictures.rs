//! A PNG, JPEG or WebP file, or latents as .npy or safetensors.

#![no_main]

use quantmill_fuzz::{exercise, fixtures::fixture};
use quantmill_pictures::{Filter, decode, opaque, resize};

/// Larger pictures would only be slower.
const MAX_PIXELS: u64 = 1 << 16;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if input.starts_with(b"\x93NUMPY") || input.get(8) == Some(&b'{') {
        std::fs::write(fixture("latents"), input).unwrap();
        let _ = exercise::latents(&fixture("latents"));
    } else if let Ok(image) = decode(input, MAX_PIXELS) {
        assert!(image.width() > 0 && image.height() > 0);
        resize(&opaque(image), [5, 3], Filter::Bicubic);
    }
});
