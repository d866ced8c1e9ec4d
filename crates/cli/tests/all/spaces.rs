//! The space that latents are in: noted in their file, given by the model, or asked for.

use std::fs;

use serde_json::{Value, json};

use crate::draw_inputs::{floats, write_safetensors};
use crate::vae::TestDir;

/// Writes a safetensors file of f32.
fn save(dir: &TestDir, word: &str, metadata: Value, tensors: &[(&str, Vec<usize>, Vec<f32>)]) {
    let all =
        tensors.iter().map(|(name, shape, values)| floats(name.to_string(), shape, values.clone()));
    write_safetensors(dir.path(word).as_ref(), metadata, all.collect());
}

/// The smallest autoencoder that runs with no config.json, in a file with one `other` tensor.
fn save_lone(dir: &TestDir, word: &str, channels: usize, other: &str) {
    let mut tensors = vec![(other.to_owned(), vec![1])];
    for (half, inputs, outputs) in [("encoder", 3, 2 * channels), ("decoder", channels, 3)] {
        for (layer, shape) in [
            ("conv_in", vec![32, inputs, 3, 3]),
            ("norm_out", vec![32]),
            ("conv_out", vec![outputs, 32, 3, 3]),
        ] {
            tensors.push((format!("vae.{half}.{layer}.bias"), vec![shape[0]]));
            tensors.push((format!("vae.{half}.{layer}.weight"), shape));
        }
    }
    let mut rng = fastrand::Rng::with_seed(1);
    let filled = tensors.iter().map(|(name, shape)| {
        let values = (0..shape.iter().product()).map(|_| rng.f32() - 0.5).collect();
        (name.as_str(), shape.clone(), values)
    });
    save(dir, word, json!({}), &Vec::from_iter(filled));
}

#[test]
fn decoding_obeys_the_space_that_encoding_noted() {
    let dir = TestDir::new();
    for model in ["flux1-hot", "flux2"] {
        for (flags, file) in [
            ("", "z.safetensors"),
            (" --raw", "z.safetensors"),
            (" --latent-scale 2 --latent-shift -1", "z.safetensors"),
            ("", "z.latent"),
        ] {
            dir.vae(&format!("encode @{model} @small.png -o ~{file} --precision exact{flags}"));
            let decode = format!("decode @{model} @{model}/latents.npy --size 27x45");
            dir.vae(&format!("{decode} -o ~expected.npy --precision exact"));
            // Repeating the flags, as a script may, changes nothing. Raw latents are padded less.
            for flags in ["", flags].into_iter().filter(|_| (model, flags) != ("flux2", " --raw")) {
                dir.vae(&format!("decode @{model} ~{file} -o ~x.npy --precision exact{flags}"));
                dir.assert_close("~x.npy", "~expected.npy", 1e-4, &format!("{model}{flags}"));
            }
        }
    }
}

#[test]
fn comfyui_latents_are_unscaled_with_its_marker_and_scaled_as_for_sd_without() {
    let dir = TestDir::new();
    let (sd, flux2) = (dir.array("@sd/latents.npy").1, dir.array("@flux2/latents.npy").1);
    dir.vae("encode @flux1-hot @small.png -o ~raw.npy --raw --precision exact");
    let flux1 = dir.array("~raw.npy").1;
    let times = |values: &[f32], factor: f32| Vec::from_iter(values.iter().map(|it| it * factor));
    for (model, values, is_marked) in [
        ("sd", times(&sd, 1.0 / 0.18215), true),
        ("sd", sd, false),
        ("flux1-hot", times(&flux1, 0.18215), false),
        ("flux1-hot", flux1, true),
        ("flux2", flux2, true),
    ] {
        let shape = dir.vae(&format!("encode @{model} @small.png -o ~z.npy"))["shape"].take();
        let mut tensors = vec![("latent_tensor", serde_json::from_value(shape).unwrap(), values)];
        tensors.extend(is_marked.then_some(("latent_format_version_0", vec![0], vec![])));
        for file in ["~z.latent", "~z.safetensors"] {
            save(&dir, file, json!({ "prompt": "{}" }), &tensors);
            dir.vae(&format!("decode @{model} {file} -o ~x.npy --precision exact"));
            dir.assert_close("~x.npy", &format!("@{model}/decoded.npy"), 1e-4, model);
        }
    }
}

#[test]
fn flags_that_contradict_the_file_and_unknown_spaces_are_refused() {
    let dir = TestDir::new();
    dir.vae("encode @sd @small.png -o ~scaled.safetensors");
    dir.vae("encode @sd @small.png -o ~raw.safetensors --raw");
    let tensors = [("latents", vec![4, 1, 1], vec![0.0; 4])];
    save(&dir, "~later.safetensors", json!({ "space": "polar" }), &tensors);
    save(&dir, "~zero.safetensors", json!({ "space": "scaled", "scale": "0" }), &tensors);
    for (line, code, words) in [
        ("decode @sd ~scaled.safetensors -o ~x.png --raw", 2, "scale 0.18215"),
        ("decode @sd ~scaled.safetensors -o ~x.png --latent-scale 0.13025", 2, "leave out"),
        ("decode @sd ~raw.safetensors -o ~x.png --latent-shift 1", 2, "leave out"),
        ("encode @sd @small.png -o ~z.latent --latent-scale 2", 2, "leave out"),
        ("decode @sd ~later.safetensors -o ~x.png", 1, "`polar` is not known"),
        ("decode @sd ~zero.safetensors -o ~x.png", 1, "no usable scale"),
    ] {
        let outcome = dir.run(&format!("vae {line}"));
        assert!(outcome.code == code && outcome.stderr.contains(words), "{}", outcome.stderr);
    }
}

#[test]
fn a_config_without_a_scale_means_the_default_of_diffusers() {
    let (dir, weights) = (TestDir::new(), "diffusion_pytorch_model.safetensors");
    fs::copy(dir.path(&format!("@flux1-hot/{weights}")), dir.path(&format!("~{weights}"))).unwrap();
    let config = fs::read_to_string(dir.path("@flux1-hot/config.json")).unwrap();
    fs::write(dir.path("~config.json"), config.replace("scaling_factor", "unread")).unwrap();
    let outcome = dir.run("vae encode ~ @small.png -o ~z.npy");
    let result = &outcome.objects()[0];
    assert_eq!(json!([result["scale"], result["shift"]]), json!([0.18215, 0.1159]));
    assert!(!outcome.stderr.contains("warning"), "{}", outcome.stderr);
}

#[test]
fn a_lone_file_has_a_scale_only_if_its_other_tensors_or_the_flags_give_one() {
    let dir = TestDir::new();
    for (channels, other, flags, expected) in [
        (4, "loss", "", Err("SDXL: scale 0.13025")),
        (4, "loss", " --latent-scale 0.13025", Ok([0.13025, 0.0])),
        (4, "loss", " --raw", Ok([1.0, 0.0])),
        (4, "cond_stage_model.x", "", Ok([0.18215, 0.0])),
        (4, "conditioner.embedders.1.x", "", Ok([0.13025, 0.0])),
        (16, "loss", "", Err("SD 3: scale 1.5305")),
        (16, "loss", " --latent-scale 1.5305", Ok([1.5305, 0.0609])),
        (16, "loss", " --latent-scale 2", Err("give --latent-shift")),
        (16, "model.diffusion_model.joint_blocks.0.x", "", Ok([1.5305, 0.0609])),
        (16, "model.diffusion_model.double_blocks.0.x", "", Ok([0.3611, 0.1159])),
        (8, "loss", "", Err("give --latent-scale")),
    ] {
        save_lone(&dir, "~vae.safetensors", channels, other);
        let outcome = dir.run(&format!("vae encode ~vae.safetensors @small.png -o ~z.npy{flags}"));
        match expected {
            Ok(scaling) => {
                let result = &outcome.objects()[0];
                assert_eq!(json!([result["scale"], result["shift"]]), json!(scaling), "{other}");
            }
            Err(words) => {
                assert!(outcome.code == 2 && outcome.stderr.contains(words), "{}", outcome.stderr);
            }
        }
    }
}

#[test]
fn a_lone_file_needs_no_scale_where_that_is_noted_or_cancels() {
    let dir = TestDir::new();
    save_lone(&dir, "~vae.safetensors", 4, "loss");
    let vae = |command: &str, rest: &str| {
        dir.run(&format!("vae {command} ~vae.safetensors {rest} --precision exact"))
    };
    vae("roundtrip", "@small.png -o ~expected.npy").objects();
    vae("encode", "@small.png -o ~z.latent").objects();
    vae("encode", "@small.png -o ~z.safetensors --latent-scale 0.13025").objects();
    // Release 0.1.0 wrote these with SD 1.5's scale, and noted only the size.
    vae("encode", "@small.png -o ~z.npy --latent-scale 0.18215").objects();
    let tensors = [("latents", vec![1, 4, 45, 27], dir.array("~z.npy").1)];
    save(&dir, "~released.safetensors", json!({ "size": "27x45" }), &tensors);
    for file in ["z.latent", "z.safetensors", "released.safetensors"] {
        vae("decode", &format!("~{file} -o ~x.npy")).objects();
        dir.assert_close("~x.npy", "~expected.npy", 1e-4, file);
    }
    assert_eq!(vae("decode", "~z.npy -o ~x.npy").code, 2);
}
