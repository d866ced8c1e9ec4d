//! Seeded damage to sound files: whatever comes of it is a model or an error, and never a panic.
//! fuzz/ searches the same code for longer.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use quantmill::{GenerateOptions, Model, Precision, Shape};
use quantmill_files::{Latents, Space};
use quantmill_graph::Oracle;
use quantmill_models::autoencoder::{Autoencoder, AutoencoderFiles, Direction};

use crate::{blueprint, exercise, fixture, open};

const TRIALS: u64 = 400;
/// Every fixture's header lies within this.
const HEADER_BYTES: usize = 6000;
const NUMBERS: &[u64] =
    &[0, 1, 2, 31, 255, 1 << 15, 1 << 24, 1 << 31, u32::MAX as u64, 1 << 62, u64::MAX];

fn damaged(mut bytes: Vec<u8>, seed: u64) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..bytes.len().min(HEADER_BYTES) - 8);
        match rng.u8(..4) {
            0 => bytes[at] ^= 1 << rng.u8(..8),
            // In JSON and in names, the next digit becomes another.
            1 => {
                let digit = bytes[at..].iter_mut().find(|byte| byte.is_ascii_digit());
                digit.into_iter().for_each(|digit| *digit = rng.u8(b'0'..=b'9'));
            }
            wide => {
                let (number, len) =
                    (NUMBERS[rng.usize(..NUMBERS.len())], 4 * usize::from(wide - 1));
                bytes[at..at + len].copy_from_slice(&number.to_le_bytes()[..len]);
            }
        }
    }
    bytes.truncate(if rng.u8(..16) == 0 { rng.usize(..bytes.len()) } else { usize::MAX });
    bytes
}

/// Damages `file` again and again within a copy of its folder. Some results must be accepted and
/// some refused, or the trials would show little.
fn assert_survives(file: &Path, accepts: impl Fn(&Path) -> bool) {
    let (folder, sound) =
        (crate::refusals::copy_of(file.parent().unwrap()), fs::read(file).unwrap());
    let path = folder.path().join(file.file_name().unwrap());
    let trial = |&seed: &u64| {
        fs::write(&path, damaged(sound.clone(), seed)).unwrap();
        accepts(&path)
    };
    let accepted = (0..TRIALS).filter(trial).count() as u64;
    assert!((1..TRIALS).contains(&accepted), "{file:?}: {accepted} of {TRIALS} were accepted");
}

#[test]
fn no_damage_to_a_model_causes_a_panic() {
    let files = ["mellum/model.gguf", "qwen2-moe/model.gguf", "mixtral/model.safetensors"];
    for file in files.into_iter().chain(cfg!(feature = "cmf").then_some("cmf-variants/model.cmf")) {
        assert_survives(&fixture(file), |path| exercise::model(path).is_ok());
    }
    assert_survives(&fixture("mellum/config.json"), |path| {
        exercise::model(path.parent().unwrap()).is_ok()
    });
}

#[test]
fn a_damaged_model_that_loads_generates_or_fails_without_a_panic() {
    let (cpu, mut options) = (open("cpu"), GenerateOptions::default());
    (options.max_tokens, options.seed) = (Some(2), Some(1));
    assert_survives(&fixture("llama/model.gguf"), |path| {
        let completion =
            |model: Model| model.complete("Hi~~", &options)?.collect::<Result<String, _>>();
        Model::load(&cpu, path).and_then(completion).is_ok()
    });
}

#[test]
fn no_damage_to_an_adapter_causes_a_panic() {
    let (base, folder) = (blueprint(&fixture("granite-moe")), fixture("adapters/granite-stacks"));
    for file in ["adapter.gguf", "adapter_model.safetensors"] {
        assert_survives(&folder.join(file), |path| exercise::adapter(&base, path).is_ok());
    }
    let read = |path: &Path| exercise::adapter(&base, path.parent().unwrap()).is_ok();
    assert_survives(&folder.join("adapter_config.json"), read);
}

#[test]
fn no_damage_to_an_autoencoder_causes_a_panic() {
    let load = |path: &Path| -> Result<_, Box<dyn std::error::Error>> {
        let model = Autoencoder::read(AutoencoderFiles::open(path.parent().unwrap())?)?;
        model.latent_space()?;
        for direction in [Direction::Encode, Direction::Decode] {
            model.load(direction, Arc::new(Oracle::default()), Precision::Fast)?;
        }
        Ok(())
    };
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../cli/tests/fixtures/flux2");
    for file in ["config.json", "diffusion_pytorch_model.safetensors"] {
        assert_survives(&folder.join(file), |path| load(path).is_ok());
    }
}

#[test]
fn latents_are_read_as_they_were_written_and_no_damage_to_them_causes_a_panic() {
    let (shape, folder) = (Shape { stack: 4, rows: 3, columns: 2 }, tempfile::tempdir().unwrap());
    let values = (0..24_u8).map(f32::from).collect();
    let space = Some(Space::Scaled { scale: 0.3611, shift: -0.1159 });
    let latents = Latents { shape, values, size: Some("15x23".into()), space };
    let [npy, safetensors] = ["z.npy", "z.safetensors"].map(|name| folder.path().join(name));
    latents.write_npy(&mut fs::File::create(&npy).unwrap()).unwrap();
    latents.write_safetensors(&mut fs::File::create(&safetensors).unwrap()).unwrap();
    assert_eq!(Latents::read_safetensors(&safetensors).unwrap(), latents);
    assert_eq!(Latents::read_npy(&npy).unwrap(), Latents { size: None, space: None, ..latents });
    for file in [npy, safetensors] {
        assert_survives(&file, |path| exercise::latents(path).is_ok());
    }
}
