//! `quantmill draw` with models, LoRAs and masks as other programs name and save them.

use std::fs;
use std::path::Path;

use image::Rgba;
use quantmill::internal::files::Safetensors;
use serde_json::{Value, json};

use crate::draw::{Z_IMAGE, check, draw, fixtures};

/// A tensor's name, type, dimensions and bytes.
type Tensor = (String, String, Vec<usize>, Vec<u8>);

pub fn floats(name: String, dims: &[usize], values: impl IntoIterator<Item = f32>) -> Tensor {
    (name, "F32".into(), dims.into(), values.into_iter().flat_map(f32::to_le_bytes).collect())
}

pub fn write_safetensors(path: &Path, metadata: Value, tensors: Vec<Tensor>) {
    let (mut header, mut data) = (json!({ "__metadata__": metadata }), vec![]);
    for (name, dtype, dims, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header[name] = json!({ "dtype": dtype, "shape": dims, "data_offsets": offsets });
        data.extend(bytes);
    }
    let header = header.to_string();
    let length = (header.len() as u64).to_le_bytes();
    fs::write(path, [&length, header.as_bytes(), &data].concat()).unwrap();
}

/// Copies a fixture's file or folder.
pub fn copy(fixture: &Path, to: &Path) {
    let from = fixtures().join(fixture);
    fs::create_dir_all(to.parent().unwrap()).unwrap();
    match from.read_dir() {
        Ok(files) => files.flatten().for_each(|it| copy(&it.path(), &to.join(it.file_name()))),
        Err(_) => drop(fs::copy(from, to).unwrap()),
    }
}

pub fn edit_json(path: &Path, edit: impl FnOnce(&mut Value)) {
    let mut value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    edit(&mut value);
    fs::write(path, value.to_string()).unwrap();
}

/// The pixels of a small picture, and what is said on stderr.
fn drawn(flags: &str) -> (Vec<u8>, String) {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("out.png");
    let outcome = draw(&format!("{flags} --size 16x16 --steps 2 --seed 7"), &output);
    outcome.objects();
    (image::open(output).unwrap().into_bytes(), outcome.stderr)
}

#[test]
fn base_and_distilled_models_are_told_apart_by_any_path_to_them() {
    let temporary = tempfile::tempdir().unwrap();
    let root = temporary.path();
    let snapshot = format!("models--o--klein-base/snapshots/{}", "0f".repeat(20));
    let weights = "transformer/diffusion_pytorch_model.safetensors";
    for (fixture, place) in [
        ("klein", "renamed"),
        (&format!("klein/{weights}"), &*format!("{snapshot}/{weights}")),
        ("single-files/z-image-turbo.gguf", "z-image-gguf/z-image-turbo.gguf"),
        ("single-files/z-image-turbo.gguf", "models--turbo--Z-Image/Q4_K_M.gguf"),
    ] {
        copy(fixture.as_ref(), &root.join(place));
    }
    // macOS puts such a file beside each, on some disks.
    fs::write(root.join("z-image-gguf/._z-image-turbo.gguf"), [0; 4096]).unwrap();
    // The index of a base model has no such key.
    edit_json(&root.join("renamed/model_index.json"), |index| {
        index.as_object_mut().unwrap().remove("is_distilled");
    });
    for (place, vae, variant) in [
        ("renamed", "klein", "base"),
        ("renamed/transformer", "klein", "base"),
        (&format!("{snapshot}/{weights}"), "klein", "base"),
        ("z-image-gguf", "z-image", "distilled"),
        ("models--turbo--Z-Image", "z-image", "base"),
    ] {
        let model = root.join(place);
        let (_, said) = drawn(&format!("{} --text-encoder klein --vae {vae}", model.display()));
        assert!(said.contains(&format!("taken as {variant}")), "{place}: {said}");
    }
}

#[test]
fn a_scheduler_may_have_a_shift_of_its_own() {
    let temporary = tempfile::tempdir().unwrap();
    let model = temporary.path().join("Z-Image-Turbo");
    copy("z-image".as_ref(), &model);
    edit_json(&model.join("scheduler/scheduler_config.json"), |it| it["shift"] = json!(5.0));
    let expected = drawn(&format!("{Z_IMAGE} --shift 5")).0;
    assert_ne!(expected, drawn(Z_IMAGE).0);
    assert_eq!(drawn(&format!("{} --text-encoder klein", model.display())).0, expected);
}

#[test]
fn a_lora_means_the_same_in_every_spelling() {
    let temporary = tempfile::tempdir().unwrap();
    let path = temporary.path().join("lora.safetensors");
    let with = |prefix: &str, modules: &[(&str, usize)], (dtype, alpha): (&str, &[u8])| {
        // Every run of 32 rows or columns is the same, so a fused factor equals its parts.
        let wave = |count: usize| (0..count).map(|at| ((at % 64) as f32).sin() / 4.0);
        let tensors = modules.iter().flat_map(|&(module, rows)| {
            let name = |field| format!("{prefix}layers_0_attention_{module}.{field}");
            [
                floats(name("lora_down.weight"), &[2, 32], wave(64)),
                floats(name("lora_up.weight"), &[rows, 2], wave(2 * rows)),
                (name("alpha"), dtype.into(), vec![], alpha.into()),
            ]
        });
        write_safetensors(&path, json!({}), tensors.collect());
        drawn(&format!("{Z_IMAGE} --lora {}", path.display())).0
    };
    let split = [("to_q", 32), ("to_k", 32), ("to_v", 32), ("to_out_0", 32)];
    let twice = [&split[..], &[("qkv", 96), ("out", 32)]].concat();
    let alpha = ("F32", &3_f32.to_le_bytes()[..]);
    let expected = with("lora_unet_", &split, alpha);
    assert_ne!(expected, drawn(Z_IMAGE).0);
    for (prefix, modules, alpha) in [
        ("lora_unet_", &twice[..], alpha),
        ("lora_unet_", &[("to_q", 32), ("qkv", 96), ("out", 32)], alpha),
        ("lora_unet__", &split, ("I64", &3_i64.to_le_bytes())),
        ("lycoris_", &split, ("F64", &3_f64.to_le_bytes())),
    ] {
        assert_eq!(with(prefix, modules, alpha), expected, "{prefix}");
    }
}

#[test]
fn a_text_encoder_is_unpacked_as_its_config_json_says() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path().join("encoder");
    copy("klein/text_encoder".as_ref(), &folder);
    let settings = json!({ "quant_method": "awq" });
    edit_json(&folder.join("config.json"), |config| config["quantization_config"] = settings);
    // Every weight of one projection becomes (11 - 8) / 16.
    let with = |is_packed: bool| {
        let original = Safetensors::open(&fixtures().join("klein/text_encoder/model.safetensors"));
        let mut tensors = vec![];
        for entry in original.unwrap().entries {
            let (name, dims) = (entry.name.clone(), &entry.dims);
            if !name.ends_with("layers.0.mlp.up_proj.weight") {
                tensors.push(floats(name, dims, entry.decode().unwrap()));
                continue;
            }
            let (module, rows, columns) = (name.trim_end_matches("weight"), dims[0], dims[1]);
            let words = |field: &str, height: usize, byte: u8| {
                let bytes = vec![byte; height * rows / 2];
                (format!("{module}{field}"), "I32".into(), vec![height, rows / 8], bytes)
            };
            tensors.extend(match is_packed {
                true => vec![
                    words("qweight", columns, 0xbb),
                    words("qzeros", 1, 0x88),
                    floats(format!("{module}scales"), &[1, rows], vec![0.0625; rows]),
                ],
                false => vec![floats(name, dims, vec![0.1875; rows * columns])],
            });
        }
        write_safetensors(&folder.join("model.safetensors"), json!({}), tensors);
        drawn(&format!("klein --text-encoder {} --tokenizer klein", folder.display())).0
    };
    let expected = with(false);
    assert_ne!(expected, drawn("klein").0);
    assert_eq!(with(true), expected);
}

#[test]
fn a_stray_alpha_does_not_change_a_mask_and_an_empty_mask_is_refused() {
    let temporary = tempfile::tempdir().unwrap();
    let path = temporary.path().join("mask.png");
    let flags = format!("klein --image pictures/even.png --mask {}", path.display());
    let mut mask = image::open(fixtures().join("pictures/mask.png")).unwrap().into_rgba8();
    mask.get_pixel_mut(0, 0)[3] = 254;
    mask.save(&path).unwrap();
    check(&flags, "klein-mask", 70.0);

    mask.pixels_mut().for_each(|pixel| *pixel = Rgba([1, 1, 1, 255]));
    mask.save(&path).unwrap();
    let outcome = draw(&flags, &temporary.path().join("out.png"));
    assert!(outcome.stderr.contains("the mask selects nothing"), "{}", outcome.stderr);
}
