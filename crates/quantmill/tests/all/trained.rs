//! The two tiny trained models of the corpus, against the perplexity that transformers gives.

use std::path::Path;
use std::process::Command;

use quantmill::{Format, Precision};
use quantmill_engine::{Engine, Job, Perplexity};
use quantmill_models::Head;
use quantmill_text::Tokenizer;

use crate::{DEVICES, blueprint, skip};

#[test]
fn perplexity_is_within_three_thousandths_of_the_reference() {
    let Some(corpus) = std::env::var_os("QUANTMILL_CORPUS") else {
        return skip("the trained models need QUANTMILL_CORPUS");
    };
    let folder = tempfile::tempdir().unwrap();
    let mut tar = Command::new("tar");
    tar.arg("-xf").arg(Path::new(&corpus).join("tiny.tar.xz")).current_dir(&folder);
    assert!(tar.status().unwrap().success());
    let tiny = folder.path().join("tiny");
    let text = std::fs::read_to_string(tiny.join("text.txt")).unwrap();

    for (model, quant, reference) in
        [("llama", None, 7.966), ("mellum", None, 7.210), ("mellum", Some(Format::Q8_2F), 7.210)]
    {
        let path = tiny.join("checkpoints").join(model);
        let tokens = Tokenizer::from_folder(&path).unwrap().encode_plain(&text).unwrap();
        let mut blueprint = blueprint(&path);
        assert_eq!(quant.and_then(|format| blueprint.quantise(format)), None);
        for (id, device) in DEVICES.iter() {
            let decoder = blueprint.load(device.clone(), |_| {}).unwrap();
            let job = Job::new(Head::LogProb, Precision::Fast, 256);
            let (mut engine, mut found) =
                (Engine::new(&decoder, &job).unwrap(), Perplexity::default());
            found.add_chunk(&mut engine, tokens.clone(), 0).unwrap();
            let (value, what) = (found.value(), format!("{model} in {quant:?} on {id}"));
            assert!(
                found.tokens == 255 && (value / reference - 1.0).abs() < 3e-3,
                "{what}: {value}"
            );
        }
    }
}
