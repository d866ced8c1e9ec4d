//! Configurations, weights and tokenizers that are written to another kind of file and read back.

use std::error::Error;
use std::fs::{self, File};
use std::path::Path;

use quantmill::Precision;
use quantmill_files::{Metadata, ModelFiles, write_cmf};
use quantmill_models::Blueprint;
use quantmill_quant::Format;
use quantmill_text::Tokenizer;
use serde_json::json;

use crate::architectures::{MODELS, PRECISIONS, assert_matches, config, gguf, load, prompt};
use crate::{DEVICES, blueprint, fixture, scores, skip};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn write(mut model: Blueprint, path: &Path) -> Result<()> {
    model.parameters.list.iter_mut().for_each(|parameter| parameter.format = Format::F32);
    model.drop_unread_tensors();
    let mut file = File::create(path)?;
    if path.extension() == Some("cmf".as_ref()) {
        return model.write_cmf(&mut file, json!({}), b"", |_| {});
    }
    model.write_gguf(&mut file, &Metadata::default(), |_| {})
}

#[test]
fn every_architecture_keeps_its_logits_or_is_refused_by_what_cannot_be_said() {
    let folder = tempfile::tempdir().unwrap();
    let mut refusals = vec![];
    for model in MODELS {
        for (source, name) in [
            (fixture(model), "model.gguf"),
            (gguf(model), "model.gguf"),
            (gguf(model), "model.cmf"),
        ] {
            let path = folder.path().join(name);
            if let Err(error) = write(blueprint(&source), &path) {
                refusals.push(format!("{model}: {error}"));
                continue;
            }
            let logits =
                &scores(&load(&path, &DEVICES[0].1), &config(Precision::Exact), &[&prompt()])[0];
            assert_matches(model, logits, 1e-4, &format!("{} as {name}", source.display()));
        }
    }
    let expected = [
        "llama-biased: CMF cannot describe a model with the tensor `blk.0.attn_output.bias`",
        "granite: CMF cannot describe a model with the architecture `granite`",
        "granite-moe: CMF cannot describe a model with `residual_multiplier` = 0.5",
        "smollm3: CMF cannot describe a model with the architecture `smollm3`",
    ];
    assert_eq!(refusals[..expected.len()], expected);
    let newer = &MODELS[MODELS.iter().position(|&model| model == "mistral-small").unwrap()..];
    assert_eq!(refusals.len(), expected.len() + newer.len(), "{refusals:#?}");
    for (refusal, model) in refusals[expected.len()..].iter().zip(newer) {
        assert!(refusal.starts_with(&format!("{model}: CMF cannot describe")), "{refusal}");
    }
}

#[test]
fn the_variants_that_only_cmf_has_give_the_logits_of_transformers_and_are_written_back() {
    let folder = tempfile::tempdir().unwrap();
    for (name, only_in_cmf) in [
        ("cmf-variants", "`moe.router_sigmoid` = true"),
        ("cmf-capped", "`final_logit_softcapping` = 3.0"),
        ("cmf-norms-last", "`qk_norm_after_rope` = true"),
    ] {
        let (source, copy) =
            (fixture(name).join("model.cmf"), folder.path().join(format!("{name}.cmf")));
        write(blueprint(&source), &copy).unwrap();
        for (id, device) in DEVICES.iter() {
            for path in [&source, &copy] {
                for (precision, tolerance) in PRECISIONS {
                    let logits = &scores(&load(path, device), &config(precision), &[&prompt()])[0];
                    assert_matches(name, logits, tolerance, &format!("{id}, {precision:?}"));
                }
            }
        }
        let error = write(blueprint(&source), &folder.path().join("model.gguf")).unwrap_err();
        assert!(error.to_string().contains(only_in_cmf), "{error}");
    }
    let warning = blueprint(&fixture("cmf-variants").join("model.cmf")).set_formats(None).unwrap();
    assert!(warning.starts_with("3 stacks of experts mix formats"), "{warning}");
}

#[test]
fn real_vocabularies_give_the_same_ids_after_going_to_cmf_and_back() -> Result<()> {
    let Some(corpus) = std::env::var_os("QUANTMILL_CORPUS") else {
        skip("the vocabularies need QUANTMILL_CORPUS");
        return Ok(());
    };
    let folder = tempfile::tempdir()?;
    for name in ["llama-spm", "gpt-2", "refact", "deepseek-coder"] {
        let path = Path::new(&corpus).join(format!("vocab/ggml-vocab-{name}.gguf"));
        let original = Tokenizer::of(&ModelFiles::open(&path)?)?;
        let ((json, config), cmf) = (original.to_cmf()?, folder.path().join("vocabulary.cmf"));
        let header = json!({ "tokenizer_config": config });
        write_cmf(&mut File::create(&cmf)?, header, &json, &[], |_| Result::Ok(vec![]))?;
        let embedded = Tokenizer::of(&ModelFiles::open(&cmf)?)?;
        let back = Tokenizer::from_gguf(&embedded.to_gguf(original.vocab_size())?)?;

        let cases = fs::read_to_string(path.with_added_extension("inp"))?;
        for (copy, text) in [&embedded, &back]
            .into_iter()
            .flat_map(|copy| cases.split("\n__ggml_vocab_test__\n").map(move |text| (copy, text)))
        {
            assert_eq!(copy.encode(text)?, original.encode(text)?, "{name}: {text:?}");
            assert_eq!(copy.end_tokens(), original.end_tokens(), "{name}");
        }
    }
    Ok(())
}
