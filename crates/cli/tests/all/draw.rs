//! `quantmill draw`, held to the pictures that tools/image_models/diffusion.py has diffusers draw.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{Outcome, command, finish};

const KLEIN: &str = "klein --size 80x48";
pub const Z_IMAGE: &str = "z-image --text-encoder klein";
const MASKED: &str = "--image pictures/even.png --mask pictures/mask.png";

pub fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

fn among_fixtures(line: &str, more: &[&str]) -> Outcome {
    let mut command = command(line, more);
    command.current_dir(fixtures());
    finish(command, b"")
}

pub fn draw(flags: &str, output: &Path) -> Outcome {
    let more = ["-p", "A fox in the snow", "-o", output.to_str().unwrap()];
    among_fixtures(&format!("--json draw {flags}"), &more)
}

/// How close a file is to one of diffusers' pictures, in dB.
pub fn psnr(file: &[u8], name: &str) -> f64 {
    let expected =
        image::open(fixtures().join(format!("pictures/{name}.png"))).unwrap().into_rgb8();
    let found = image::load_from_memory(file).unwrap().into_rgb8();
    assert_eq!(found.dimensions(), expected.dimensions());
    let squares = found.iter().zip(expected.iter()).map(|(a, b)| f64::from(a.abs_diff(*b)).powi(2));
    10.0 * (255.0 * 255.0 * found.len() as f64 / squares.sum::<f64>()).log10()
}

#[track_caller]
pub fn check(flags: &str, name: &str, least_decibels: f64) {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("out.png");
    draw(&format!("{flags} --seed 7 --precision exact"), &output).objects();
    let found = psnr(&fs::read(output).unwrap(), name);
    println!("{flags}: {found:.1} dB");
    assert!(found > least_decibels, "{flags}: {found:.1} dB");
}

/// Draws each of diffusers' pictures, with these flags too.
fn check_all(device_flags: &str) {
    let references = "--reference pictures/uneven.png --reference pictures/even.png";
    let guided = "--size 80x48 --steps 3 --guidance 3 --negative-prompt Blurred";
    for (name, model, flags) in [
        ("klein", KLEIN, ""),
        ("klein-base", KLEIN, "--variant base --steps 3"),
        ("klein-edit", "klein", references),
        ("klein-mask", "klein", MASKED),
        ("z-image", Z_IMAGE, "--size 80x48"),
        ("z-image-guided", Z_IMAGE, guided),
        ("z-image-from-image", Z_IMAGE, "--image pictures/even.png"),
        ("z-image-mask", Z_IMAGE, MASKED),
    ] {
        check(&format!("{model} {flags} {device_flags}"), name, 70.0);
    }
}

#[test]
fn pictures_are_those_of_diffusers() {
    check_all("");
}

#[test]
fn the_gpus_of_this_test_run_draw_them_too() {
    let devices = std::env::var("QUANTMILL_TEST_DEVICES").unwrap_or_default();
    if devices.is_empty() {
        use std::io::Write;
        _ = writeln!(std::io::stderr(), "SKIPPED: drawing on a GPU needs QUANTMILL_TEST_DEVICES");
    }
    for device in devices.split(',').filter(|device| !device.is_empty()) {
        check_all(&format!("--device {device}"));
    }
}

#[test]
fn single_files_and_loras_give_the_picture_of_their_folder() {
    let parts = "--text-encoder klein --size 80x48 --vae";
    check(&format!("single-files/klein-fp8.safetensors {parts} klein"), "klein", 35.0);
    check(&format!("single-files/z-image-turbo.gguf {parts} z-image"), "z-image", 40.0);
    check(&format!("{KLEIN} --quant Q8_0"), "klein", 40.0);
    for style in ["diffusers", "ai-toolkit", "kohya"] {
        check(&format!("{KLEIN} --lora single-files/lora-{style}.safetensors"), "klein-lora", 70.0);
    }
    let half = "--lora single-files/lora-kohya.safetensors:0.5";
    check(&format!("{KLEIN} {half} {half}"), "klein-lora", 70.0);
}

#[test]
fn a_qwen3_model_in_gguf_or_a_bare_file_encodes_the_text() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    let bare = folder.join("bare.safetensors");
    fs::copy(fixtures().join("klein/text_encoder/model.safetensors"), &bare).unwrap();
    let flags = format!("{KLEIN} --text-encoder {}", bare.display());
    assert!(draw(&flags, &folder.join("out.png")).stderr.contains("name one with --tokenizer"));
    check(&format!("{flags} --tokenizer klein/tokenizer"), "klein", 70.0);
    check(&format!("{flags} --tokenizer klein"), "klein", 70.0);
    check(&format!("{KLEIN} --text-encoder klein/text_encoder"), "klein", 70.0);

    for part in ["klein/text_encoder", "klein/tokenizer"] {
        for file in fs::read_dir(fixtures().join(part)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), folder.join(file.file_name())).unwrap();
        }
    }
    let gguf = folder.join("qwen3.gguf");
    let convert = format!("--json convert --quant BF16 {} {}", folder.display(), gguf.display());
    among_fixtures(&convert, &[]).objects();
    check(&format!("{KLEIN} --text-encoder {}", gguf.display()), "klein", 70.0);
}

#[test]
fn several_pictures_have_successive_seeds_and_their_settings_even_when_the_parts_take_turns() {
    let temporary = tempfile::tempdir().unwrap();
    let output = temporary.path().join("fox.png");
    // The least memory that is accepted has room for one part at a time.
    let attempt =
        |kib| draw(&format!("{KLEIN} -s 6 -n 2 --precision exact --memory {kib}K"), &output);
    assert!(attempt(500).stderr.contains("the transformer needs"));
    let results = (1000..9000).step_by(250).map(attempt).find(|it| it.code == 0).unwrap().objects();
    assert_eq!(Vec::from_iter(results.iter().map(|it| it["seed"].as_u64().unwrap())), [6, 7]);
    let [first, second] =
        ["fox-1.png", "fox-2.png"].map(|it| fs::read(output.with_file_name(it)).unwrap());
    assert!(psnr(&first, "klein") < 25.0 && psnr(&second, "klein") > 70.0);
    let settings = "parameters\0A fox in the snow\nSteps: 4, CFG scale: 1, Seed: 7, Size: 80x48, Model: klein,";
    assert!(String::from_utf8_lossy(&second).contains(settings));
}

#[test]
fn what_cannot_be_drawn_is_refused_with_the_cause() {
    let temporary = tempfile::tempdir().unwrap();
    let edited = |name: &str, from: &[u8], to: &[u8]| {
        let mut file = fs::read(fixtures().join("single-files").join(name)).unwrap();
        let at = file.windows(from.len()).position(|window| window == from).unwrap();
        file[at..at + to.len()].copy_from_slice(to);
        fs::write(temporary.path().join(name), file).unwrap();
        temporary.path().join(name).display().to_string()
    };
    let lokr = edited("lora-kohya.safetensors", b".lora_up", b".lokr_w1");
    for (flags, cause) in [
        ("klein --size 80x50".into(), "multiples of 16"),
        (format!("{KLEIN} --steps 0"), "from 1 to 1000"),
        (format!("{KLEIN} --negative-prompt Blurred"), "needs guidance above 1"),
        ("klein --image pictures/uneven.png --mask pictures/mask.png".into(), "the mask is 80x64"),
        (format!("{Z_IMAGE} --reference pictures/even.png"), "takes no references"),
        (format!("{KLEIN} --vae z-image"), "the autoencoder gives rows of 16"),
        ("z-image".into(), "--text-encoder"),
        ("flux2".into(), "is an autoencoder"),
        (format!("{KLEIN} --lora {lokr}"), "it is LoKr"),
        (format!("{Z_IMAGE} --lora single-files/lora-kohya.safetensors"), "no place in Z-Image"),
        (format!("{KLEIN} --lora single-files/lora-kohya.safetensors:1e30"), "not finite"),
        (format!("{KLEIN} --guidance 2 --negative-prompt {}", "7".repeat(512)), "limit is 512"),
    ] {
        let output = temporary.path().join("out.png");
        let Outcome { code, stderr, .. } = draw(&flags, &output);
        assert!(code != 0 && stderr.contains(cause) && !output.exists(), "{flags}: {stderr}");
    }
}
