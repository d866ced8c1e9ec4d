//! Files that a release wrote open whole in every later one. Each folder of `fixtures/released` has
//! what one release made of the other fixtures, and is never written again.

use std::path::PathBuf;

use crate::convert::perplexity;
use crate::vae::TestDir;
use crate::{LLAMA, objects};

fn written(name: &str) -> Vec<String> {
    let releases = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/released");
    let path = |release: PathBuf| release.join(name).display().to_string();
    let paths = Vec::from_iter(releases.read_dir().unwrap().map(|it| path(it.unwrap().path())));
    assert!(!paths.is_empty());
    paths
}

#[test]
fn converted_models_still_score_like_their_source() {
    let expected = perplexity(LLAMA, "");
    let cmf = cfg!(feature = "cmf").then(|| written("model.cmf"));
    for model in written("model.gguf").into_iter().chain(cmf.into_iter().flatten()) {
        objects("inspect --verify", &[&model]);
        // Both kinds have 8 bits a weight.
        let found = perplexity(&model, "");
        assert!((found / expected - 1.0).abs() < 0.01, "{model}: {found}, not {expected}");
    }
}

#[test]
fn latents_still_decode_to_their_image_at_its_own_size() {
    let dir = TestDir::new();
    dir.vae("decode @sd @sd/latents.npy -o ~expected.npy --size 27x45 --precision exact");
    for latents in written("latents.safetensors") {
        std::fs::copy(&latents, dir.path("~latents.safetensors")).unwrap();
        dir.vae("decode @sd ~latents.safetensors -o ~found.npy --precision exact");
        dir.assert_close("~found.npy", "~expected.npy", 1e-4, &latents);
    }
}
