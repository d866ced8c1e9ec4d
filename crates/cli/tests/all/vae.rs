//! `vae` against the references that tools/image_models/autoencoders.py takes from diffusers.

use std::fs;
use std::io::Write;
use std::path::Path;

use image::codecs::webp::WebPEncoder;
use image::metadata::Orientation;
use image::{DynamicImage, ImageEncoder, Rgb, RgbImage, Rgba, RgbaImage};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Outcome, objects, quantmill};

/// A temporary folder. In command lines, `@` stands for the fixtures and `~` for this folder.
pub struct TestDir(TempDir);

impl TestDir {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, word: &str) -> String {
        match word.split_at_checked(1) {
            Some(("@", rest)) => format!("{}/tests/fixtures/{rest}", env!("CARGO_MANIFEST_DIR")),
            Some(("~", rest)) => format!("{}/{rest}", self.0.path().display()),
            _ => word.into(),
        }
    }

    pub fn run(&self, line: &str) -> Outcome {
        let words: Vec<_> = line.split(' ').map(|word| self.path(word)).collect();
        quantmill("--json", &Vec::from_iter(words.iter().map(String::as_str)), b"")
    }

    #[track_caller]
    pub fn vae(&self, line: &str) -> Value {
        self.run(&format!("vae {line}")).objects().remove(0)
    }

    /// The header and the floats of a .npy file.
    pub fn array(&self, word: &str) -> (Vec<u8>, Vec<f32>) {
        let file = fs::read(self.path(word)).unwrap();
        let floats = file[128..].as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
        (file[..128].into(), floats.collect())
    }

    #[track_caller]
    pub fn assert_close(&self, found: &str, expected: &str, tolerance: f32, what: &str) {
        let (found, expected) = (self.array(found), self.array(expected));
        assert_eq!(
            String::from_utf8_lossy(&found.0),
            String::from_utf8_lossy(&expected.0),
            "{what}"
        );
        let off: f32 = found.1.iter().zip(&expected.1).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (off / expected.1.iter().map(|x| x * x).sum::<f32>()).sqrt();
        assert!(error <= tolerance, "{what}: error {error:.1e} > {tolerance:.0e}");
    }

    /// An image's latents, as a way to see how it was read.
    fn latents(&self, image: &str) -> (Vec<u8>, Vec<f32>) {
        self.vae(&format!("encode @sd {image} -o ~seen.npy"));
        self.array("~seen.npy")
    }
}

/// The CPU, and the first device of each GPU back end that has one.
fn devices() -> Vec<&'static str> {
    let listed = objects("devices", &[]);
    let required = std::env::var("QUANTMILL_TEST_DEVICES").unwrap_or_default();
    let present = |kind: &&str| {
        let found = listed
            .iter()
            .find(|it| it["id"].as_str().unwrap().starts_with(kind) && it["available"] == true);
        assert!(found.is_some() || !required.contains(kind), "{kind} is not available");
        // A software adapter takes minutes to compile whole models. Conformance covers its kernels.
        let real = found.is_some_and(|it| it["software"] != true);
        if !real {
            skip(&format!("autoencoders on {kind}, which has no GPU here"));
        }
        real
    };
    ["cpu"].into_iter().chain(["cuda", "wgpu"].into_iter().filter(present)).collect()
}

/// Writes to stderr directly, since the test harness would capture `eprintln!`.
fn skip(what: &str) {
    let _ = writeln!(std::io::stderr(), "SKIPPED: {what}");
}

#[test]
fn every_family_gives_the_latents_and_images_of_diffusers() {
    let dir = TestDir::new();
    for device in devices() {
        for (precision, tolerance) in [("exact", 1e-4), ("fast", 5e-3)] {
            for model in ["sd", "flux1-hot", "flux2", "minimax"] {
                let flags = format!("-o ~out.npy --precision {precision} --device {device}");
                let (what, tiled) = (format!("{model} {flags}"), model == "minimax");
                dir.vae(&format!(
                    "encode @{model} @{}.png {flags}",
                    if tiled { "large" } else { "small" }
                ));
                dir.assert_close("~out.npy", &format!("@{model}/latents.npy"), tolerance, &what);
                if !tiled {
                    dir.vae(&format!("decode @{model} @{model}/latents.npy {flags}"));
                    dir.assert_close(
                        "~out.npy",
                        &format!("@{model}/decoded.npy"),
                        tolerance,
                        &what,
                    );
                }
            }
        }
    }
}

#[test]
fn old_names_and_whole_ldm_checkpoints_are_the_same_model() {
    let dir = TestDir::new();
    for file in ["old-names", "ldm"] {
        dir.vae(&format!("encode @sd/{file}.safetensors @small.png -o ~z.npy --precision exact"));
        dir.assert_close("~z.npy", "@sd/latents.npy", 1e-4, file);
        dir.vae(&format!("decode @sd/{file}.safetensors ~z.npy -o ~x.npy --precision exact"));
        dir.assert_close("~x.npy", "@sd/decoded.npy", 1e-4, file);
    }
}

#[test]
fn strips_give_the_result_of_the_whole_image() {
    let dir = TestDir::new();
    let gradient = RgbImage::from_fn(22, 150, |x, y| Rgb([x as u8, y as u8, 200]));
    gradient.save(dir.path("~gradient.png")).unwrap();
    for device in devices() {
        for (command, least_kib) in [
            ("encode @sd ~gradient.png", 350),
            ("decode @sd ~whole-encode.npy", 350),
            ("encode @minimax @large.png", 600),
        ] {
            let line = format!("vae {command} --precision exact --device {device}");
            let whole = format!("~whole-{}.npy", &command[..6]);
            dir.run(&format!("{line} -o {whole}")).objects();
            // A GPU pads these few channels to its tiles, so its weights take more.
            let bounded = ((least_kib..4000).step_by(100))
                .map(|kib| dir.run(&format!("{line} -o ~bounded.npy --memory {kib}K")))
                .find(|run| !run.stderr.contains("is left beside the weights"))
                .unwrap();
            assert!(
                bounded.code == 0 && bounded.stderr.contains("in strips"),
                "{}",
                bounded.stderr
            );
            dir.assert_close("~bounded.npy", &whole, 1e-4, &line);
        }
    }
}

#[test]
fn any_size_is_padded_and_cropped_back() {
    let dir = TestDir::new();
    for (width, height, ending) in [(1, 1, "png"), (3, 41, "jpg"), (37, 2, "webp")] {
        let image = RgbImage::from_fn(width, height, |x, y| Rgb([6 * x as u8, 6 * y as u8, 9]));
        image.save(dir.path(&format!("~in.{ending}"))).unwrap();
        let psnr =
            dir.vae(&format!("roundtrip @flux2 ~in.{ending} -o ~direct.png"))["psnr"].as_f64();
        dir.vae(&format!("encode @flux2 ~in.{ending} -o ~z.safetensors"));
        dir.vae("decode @flux2 ~z.safetensors -o ~noted.webp");
        let open = |word: &str| image::open(dir.path(word)).unwrap().into_rgb8();
        let (given, direct) = (open(&format!("~in.{ending}")), open("~direct.png"));
        assert_eq!((direct.dimensions(), &direct), ((width, height), &open("~noted.webp")));

        let squares = given
            .iter()
            .zip(direct.iter())
            .map(|(&a, &b)| (f64::from(a.abs_diff(b)) / 255.0).powi(2));
        assert!(
            (psnr.unwrap() + 10.0 * (squares.sum::<f64>() / given.len() as f64).log10()).abs()
                < 0.1
        );
        assert_eq!(dir.vae(&format!("encode @minimax ~in.{ending} -o ~z.npy"))["shape"][1], 24);
    }
}

#[test]
fn all_eight_exif_orientations_are_applied() {
    let dir = TestDir::new();
    let upright = image::open(dir.path("@small.png")).unwrap();
    let expected = dir.latents("@small.png");
    // The two quarter turns undo each other, and every other orientation undoes itself.
    for (tag, inverse) in [(1, 1), (2, 2), (3, 3), (4, 4), (5, 5), (6, 8), (7, 7), (8, 6)] {
        let mut stored = upright.clone();
        stored.apply_orientation(Orientation::from_exif(inverse).unwrap());
        let exif =
            [b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0", &[tag, 0, 0, 0, 0, 0, 0, 0][..]]
                .concat();
        // libvips puts this signature before it.
        let mut encoder =
            WebPEncoder::new_lossless(fs::File::create(dir.path("~turned.webp")).unwrap());
        encoder.set_exif_metadata([b"Exif\0\0", &exif[..]].concat()).unwrap();
        stored.write_with_encoder(encoder).unwrap();
        assert!(dir.latents("~turned.webp") == expected, "orientation {tag} in WebP");
        let mut encoder =
            image::codecs::png::PngEncoder::new(fs::File::create(dir.path("~turned.png")).unwrap());
        let chunk_bytes = exif.len() + 12;
        encoder.set_exif_metadata(exif).unwrap();
        stored.write_with_encoder(encoder).unwrap();
        assert!(dir.latents("~turned.png") == expected, "orientation {tag}");
        // ImageMagick puts the chunk between the pixels and the last chunk, which has 12 bytes.
        let mut png = fs::read(dir.path("~turned.png")).unwrap();
        let (start, end) =
            (png.windows(4).position(|it| it == b"eXIf").unwrap() - 4, png.len() - 12);
        png[start..end].rotate_left(chunk_bytes);
        fs::write(dir.path("~turned.png"), png).unwrap();
        assert!(dir.latents("~turned.png") == expected, "orientation {tag} after the pixels");
    }
}

#[test]
fn grey_and_16_bits_are_rescaled_and_transparency_is_white() {
    let dir = TestDir::new();
    let level = |x: u32, y: u32| if x < 3 { 255 } else { (20 * x + y) as u8 };
    let plain = DynamicImage::from(RgbImage::from_fn(9, 8, |x, y| Rgb([level(x, y); 3])));
    plain.save(dir.path("~plain.png")).unwrap();
    dir.vae("encode @sd ~plain.png -o ~plain.npy");
    let cut_out = |x, y| {
        if x < 3 { Rgba([9, 0, 9, 0]) } else { Rgba([level(x, y), level(x, y), level(x, y), 255]) }
    };
    let variants: [DynamicImage; 4] = [
        image::GrayImage::from_fn(9, 8, |x, y| [level(x, y)].into()).into(),
        image::ImageBuffer::from_fn(9, 8, |x, y| image::Luma([257 * u16::from(level(x, y))]))
            .into(),
        plain.to_rgb16().into(),
        RgbaImage::from_fn(9, 8, cut_out).into(),
    ];
    for variant in variants {
        variant.save(dir.path("~variant.png")).unwrap();
        dir.vae("encode @sd ~variant.png -o ~variant.npy");
        dir.assert_close("~variant.npy", "~plain.npy", 1e-4, &format!("{:?}", variant.color()));
    }
}

#[test]
fn the_images_of_the_corpus_are_read() {
    let Some(corpus) = std::env::var_os("QUANTMILL_CORPUS") else {
        return skip("PngSuite needs QUANTMILL_CORPUS");
    };
    let (dir, files) =
        (TestDir::new(), fs::read_dir(Path::new(&corpus).join("pictures/png")).unwrap());
    let images =
        files.flatten().map(|file| file.path()).filter(|it| it.extension().unwrap() == "png");
    let shapes = images
        .map(|path| dir.vae(&format!("encode @sd {} -o ~z.npy", path.display()))["shape"].take());
    assert_eq!(Vec::from_iter(shapes), vec![json!([1, 4, 16, 16]); 19]);
}

#[test]
fn the_latent_scaling_is_printed_and_can_be_overridden() {
    let dir = TestDir::new();
    let own = dir.run("vae encode @flux1-hot @small.png -o ~z.npy");
    assert!(
        own.stderr.contains("scale 0.3611, shift 0.1159") && own.objects()[0]["scale"] == 0.3611
    );
    dir.vae("encode @flux1-hot @small.png -o ~raw.npy --raw");
    dir.vae("encode @flux1-hot @small.png -o ~z.npy --latent-scale 2 --latent-shift -1");
    assert_eq!(
        dir.array("~z.npy").1,
        Vec::from_iter(dir.array("~raw.npy").1.iter().map(|z| (z + 1.0) * 2.0))
    );
    assert_eq!(dir.vae("encode @flux2 @small.png -o ~z.npy --raw")["shape"], json!([1, 3, 23, 14]));
}

#[test]
fn encoding_says_that_it_gives_the_mean() {
    let dir = TestDir::new();
    let [vae, image, out] = ["@sd", "@small.png", "~z.npy"].map(|word| dir.path(word));
    let outcome = quantmill("vae encode", &[&vae, &image, "-o", &out], b"");
    assert!(outcome.stdout.contains("the posterior's mean"), "{}", outcome.stdout);
}

#[test]
fn latents_with_other_channels_are_refused_before_a_device_is_opened() {
    let outcome = TestDir::new().run("vae decode @flux2 @sd/latents.npy -o ~out.png");
    assert!(outcome.stderr.contains("4 channels") && !outcome.stderr.contains("using cpu"));
}

#[test]
fn a_palette_image_is_read_as_its_colours() {
    let dir = TestDir::new();
    let colours = RgbImage::from_raw(2, 1, vec![200, 30, 90, 10, 160, 250]).unwrap();
    colours.save(dir.path("~plain.png")).unwrap();
    assert!(dir.latents("@palette.png") == dir.latents("~plain.png"));
}

#[test]
fn inspect_describes_the_latents() {
    assert_eq!(TestDir::new().run("inspect @flux2 --verify").objects()[0]["latent_channels"], 12);
}

#[test]
fn bench_times_both_directions() {
    let results = TestDir::new().run("bench @flux2 decode32 encode32 --runs 1").objects();
    assert_eq!(json!([results[0]["test"], results[1]["test"]]), json!(["decode32", "encode32"]));
    assert!(results.iter().all(|result| result["ms"].as_f64() > Some(0.0)));
}

#[test]
fn what_cannot_be_done_is_refused_and_nothing_is_written() {
    let dir = TestDir::new();
    let mut weights = fs::read(dir.path("@sd/diffusion_pytorch_model.safetensors")).unwrap();
    weights.last_chunk_mut::<4>().unwrap().fill(0xff);
    fs::write(dir.path("~damaged.safetensors"), weights).unwrap();
    fs::copy(dir.path("@sd/config.json"), dir.path("~config.json")).unwrap();
    fs::write(dir.path("~cut.npy"), &fs::read(dir.path("@sd/latents.npy")).unwrap()[..200])
        .unwrap();
    for (line, code, words) in [
        ("encode ~damaged.safetensors @small.png -o ~out.npy", 1, "NaN"),
        ("decode @sd @sd/latents.npy -o ~out.png --latent-shift 3e38", 1, "not finite"),
        ("decode @flux2 @sd/latents.npy -o ~out.png", 1, "4 channels instead of 12"),
        ("decode @minimax @minimax/latents.npy -o ~out.png", 1, "can only encode"),
        ("decode @sd ~cut.npy -o ~out.png", 1, "but has 72"),
        ("decode @sd @sd/latents.npy -o ~out.png --size 99x9", 1, "cannot be cropped"),
        ("encode @sd @sd/latents.npy -o ~out.npy", 1, "as an image"),
        ("encode llama @small.png -o ~out.npy", 1, "is a language model"),
        ("encode @sd @small.png -o ~out.npy --memory 1K", 1, "the weights need"),
        ("encode @sd @large.png -o ~out.npy --memory 2M", 1, "attention over 225x130"),
        ("decode @sd @small.png -o ~out.png", 2, ".npy or .safetensors"),
        ("roundtrip @sd @small.png -o ~out.gif", 2, ".png, .jpg"),
        ("encode @sd @small.png -o ~out.npy --latent-scale 0", 2, "not 0"),
    ] {
        let outcome = dir.run(&format!("vae {line}"));
        assert!(
            outcome.code == code && outcome.stderr.contains(words),
            "{line}: {}",
            outcome.stderr
        );
    }
    assert_eq!(fs::read_dir(dir.0.path()).unwrap().count(), 3);
}

#[test]
fn a_data_set_gives_the_files_that_its_images_give_alone_and_a_batch_decodes_to_each() {
    let dir = TestDir::new();
    let all =
        "vae encode @sd @pictures/even.png @pictures/mask.png @small.png -o ~set/ --format npy";
    assert_eq!(dir.run(&format!("{all} --variance")).objects().len(), 3);
    assert_eq!(dir.array("~set/mask.npy"), dir.latents("@pictures/mask.png"));
    assert_eq!(dir.array("~set/small.npy"), dir.latents("@small.png"));
    dir.assert_close("~set/small.variance.npy", "@sd/variance.npy", 3e-2, "the variance");
    for flags in ["", " --format .safetensors"] {
        let written = dir.vae(&format!("encode @sd @small.png -o ~set{flags}"));
        assert_eq!(written["output"], dir.path("~set/small.safetensors"));
    }

    let [first, second] =
        ["~set/even.npy", "~set/mask.npy"].map(|it| fs::read(dir.path(it)).unwrap());
    let mut batch = [&first[..], &second[128..]].concat();
    let count = batch.iter().position(|&byte| byte == b'(').unwrap() + 1;
    batch[count] = b'2';
    fs::write(dir.path("~batch.npy"), batch).unwrap();
    let decode = "vae decode @sd ~batch.npy ~set/mask.npy -o ~out/ --format npy";
    assert_eq!(dir.run(decode).objects().len(), 3);
    assert_eq!(dir.array("~out/batch-2.npy"), dir.array("~out/mask.npy"));
    assert_ne!(dir.array("~out/batch-1.npy"), dir.array("~out/mask.npy"));

    for (line, cause) in [
        ("vae encode @sd @small.png @small.png -o ~set/", "both be written"),
        ("vae encode @sd @small.png @large.png -o ~one.npy", "-o is a folder"),
        ("vae encode @sd @small.png -o ~set/ --format a/b", "--format must be one of"),
        ("vae decode @sd ~set/even.npy ~set/mask.npy -o ~set/ --format npy", "would replace"),
    ] {
        assert!(dir.run(line).stderr.contains(cause), "{line}");
    }
}
