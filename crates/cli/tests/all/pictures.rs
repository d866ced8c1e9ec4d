//! `run --image`

use crate::{fixtures, objects, quantmill};

#[test]
fn run_puts_pictures_before_the_prompt_and_takes_a_tower_from_an_mmproj_file() {
    let path = |name: &str| fixtures().join("vision").join(name).display().to_string();
    let run = |flags: &str, more: &[&str]| {
        let line = format!("run vision/smolvlm -p Why -n 12 --temp 0 --precision exact {flags}");
        objects(line.trim(), more).pop().unwrap()
    };
    let (wide, tall, mmproj) = (path("wide.png"), path("tall.png"), path("smolvlm/mmproj.gguf"));
    let [none, one, two, named, small] = [
        run("", &[]),
        run("--image", &[&wide]),
        run("--image", &[&wide, "--image", &tall]),
        run("--image", &[&wide, "--mmproj", &mmproj]),
        run("--image-tokens 4 --image", &[&wide]),
    ];
    // Seven tiles of six tokens, three line breaks and the closing token; or one tile and that token.
    let added = [&one, &small].map(|it| it["prompt_tokens"].as_u64().unwrap());
    assert_eq!(added.map(|it| it - none["prompt_tokens"].as_u64().unwrap()), [46, 7]);
    assert_eq!(one["ids"], named["ids"]);
    assert_ne!(one["ids"], two["ids"]);

    for (line, problem) in [
        ("run llama -p Why --image", "needs a model with a vision tower"),
        ("run vision/smolvlm -p Why --mmproj off --image", "needs a model with a vision tower"),
    ] {
        assert!(quantmill(line, &[&wide], b"").stderr.contains(problem), "{line}");
    }
}
