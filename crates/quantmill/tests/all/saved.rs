//! Reads the files that tools/fixtures/images.py has Pillow and NumPy save.

use std::fs;
use std::path::PathBuf;

use quantmill::Latents;
use quantmill_pictures::image::codecs::png::PngEncoder;
use quantmill_pictures::image::{
    self, DynamicImage, ImageDecoder, ImageEncoder, ImageReader, RgbImage,
};
use quantmill_pictures::{MAX_PIXELS, Result};

fn saved(name: &str) -> PathBuf {
    crate::fixture("../../../cli/tests/fixtures/saved").join(name)
}

fn decode(bytes: &[u8]) -> Result<RgbImage> {
    Ok(quantmill_pictures::decode(bytes, MAX_PIXELS)?.into_rgb8())
}

/// The largest difference, in 8-bit levels, from what Little CMS made of the file `name`.
fn distance(found: &RgbImage, name: &str) -> u8 {
    let expected = image::open(saved(&format!("{name}.srgb.png"))).unwrap().into_rgb8();
    assert_eq!(found.dimensions(), expected.dimensions());
    found.iter().zip(expected.iter()).map(|(a, b)| a.abs_diff(*b)).max().unwrap()
}

fn png_with_profile(image: &DynamicImage, icc: Vec<u8>) -> Vec<u8> {
    let mut bytes = vec![];
    let mut encoder = PngEncoder::new(&mut bytes);
    encoder.set_icc_profile(icc).unwrap();
    image.write_with_encoder(encoder).unwrap();
    bytes
}

fn profile_of(name: &str) -> Vec<u8> {
    let mut decoder = ImageReader::open(saved(name)).unwrap().into_decoder().unwrap();
    decoder.icc_profile().unwrap().unwrap()
}

#[test]
fn colour_profiles_are_applied_as_little_cms_applies_them() {
    // Two decoders of a lossy format differ in their rounding too.
    for (name, levels) in [
        ("srgb.png", 0),
        ("wide.png", 1),
        ("wide.jpg", 2),
        ("wide.webp", 2),
        ("grey.png", 1),
        ("grey.jpg", 2),
        ("grey.webp", 2),
        ("cmyk.jpg", 2),
        ("plain-cmyk.jpg", 2),
        ("progressive.jpg", 2),
    ] {
        let found = distance(&decode(&fs::read(saved(name)).unwrap()).unwrap(), name);
        assert!(found <= levels, "{name} is off by {found}");
    }
}

#[test]
fn a_profile_applies_to_16_bits_and_leaves_transparency_alone() {
    for name in ["wide.png", "grey.png"] {
        let mut deep = image::open(saved(name)).unwrap().into_rgba16();
        deep.pixels_mut().for_each(|pixel| pixel[3] = 12345);
        let file = png_with_profile(&deep.into(), profile_of(name));
        let found = quantmill_pictures::decode(&file, MAX_PIXELS).unwrap();
        assert!(found.to_rgba16().pixels().all(|pixel| pixel[3] == 12345));
        assert!(distance(&found.into_rgb8(), name) <= 1, "{name}");
    }
}

#[test]
fn a_profile_that_is_damaged_or_for_other_pixels_is_ignored() {
    let plain = image::open(saved("wide.png")).unwrap();
    for icc in [b"no profile".into(), profile_of("grey.png"), profile_of("cmyk.jpg")] {
        assert_eq!(decode(&png_with_profile(&plain, icc)).unwrap(), plain.to_rgb8());
    }
}

#[test]
fn an_image_that_is_cut_short_anywhere_is_an_error_unless_no_pixel_is_lost() {
    for name in
        ["wide.jpg", "grey.jpg", "plain-cmyk.jpg", "progressive.jpg", "grey.png", "grey.webp"]
    {
        let bytes = fs::read(saved(name)).unwrap();
        let whole = decode(&bytes).unwrap();
        for length in 0..bytes.len() {
            let found = decode(&bytes[..length]);
            assert!(found.is_err() || found.unwrap() == whole, "{name} at {length} bytes");
        }
        let error = format!("{:#}", decode(&bytes[..bytes.len() - 40]).unwrap_err());
        assert!(error.contains("cut short"), "{name}: {error}");
    }
}

#[test]
fn a_jpeg_with_an_oddity_that_pillow_accepts_is_the_same_image() {
    for name in ["wide.jpg", "progressive.jpg"] {
        let bytes = fs::read(saved(name)).unwrap();
        // The JFIF segment ends at byte 20, and the last two bytes mark the end of the image.
        let end = bytes.len() - 2;
        for (oddity, at, inserted) in [
            ("zeros between segments", 20, &[0; 9][..]),
            ("fill bytes between segments", 20, &[0xff; 3]),
            ("a thumbnail's end marker in a segment", 20, b"\xff\xe9\0\x06\xff\xd8\xff\xd9"),
            ("zeros before the end marker", end, &[0; 9]),
            ("a video after the image", bytes.len(), b"\0\0\0\x18ftypmp42\xff\xda\0"),
        ] {
            let odd = [&bytes[..at], inserted, &bytes[at..]].concat();
            assert!(decode(&odd).ok() == decode(&bytes).ok(), "{name} with {oddity}");
        }
    }
}

#[test]
fn every_layout_that_numpy_writes_is_the_same_array() {
    let expected = Vec::from_iter((0..24_u8).map(|count| f32::from(count) / 8.0));
    for name in
        "f32 f16-version-2 f64-version-3 f16-big-endian f32-fortran f64-big-endian-fortran-3d"
            .split(' ')
    {
        let array = &Latents::open(saved(&format!("{name}.npy"))).unwrap()[0];
        assert_eq!(array.shape, [4, 3, 2], "{name}");
        assert_eq!(array.values, expected, "{name}");
    }
}

#[test]
fn an_npy_file_of_anything_else_is_refused_with_the_cause() {
    let nested = "[".repeat(99);
    for (kind, shape, words) in [
        ("<i4", "(4, 3, 2)", "its type is '<i4'"),
        ("|O", "(4, 3, 2)", "not a float"),
        ("<f4", "(0, 2, 3, 2)", "not [0, 2, 3, 2]"),
        ("<f4", "(4, 3, 99999999)", "but has 96"),
        ("<f4", "(4294967296, 4294967296, 2)", "no plain array"),
        ("<f4", &nested, "no plain array"),
    ] {
        let header = format!("{{'descr': '{kind}', 'fortran_order': False, 'shape': {shape}}}\n");
        let start = [&b"\x93NUMPY\x01\0"[..], &[header.len() as u8, 0], header.as_bytes()].concat();
        let file = tempfile::NamedTempFile::with_suffix(".npy").unwrap();
        fs::write(&file, [start, vec![0; 96]].concat()).unwrap();
        let error = Latents::open(&file).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
