//! The library's encoders, painters, autoencoders and conversions, beside the references' results.

use std::fs::{self, File};
use std::ops::ControlFlow;
use std::path::PathBuf;

use quantmill::{
    Autoencoder, AutoencoderOptions, Conversion, ConvertOptions, DrawOptions, EncodeOptions,
    Encoder, EncoderOptions, ErrorKind, Format, GenerateOptions, Latents, Model, ModelOptions,
    Observer, Painter, PainterOptions, Picture, Precision, Progress, Recipe, Result,
};
use serde_json::{Value, from_value};

use crate::{assert_close, fixture, open};

fn image_fixture(name: &str) -> PathBuf {
    fixture("../../../cli/tests/fixtures").join(name)
}

/// The last `count` floats of an .npy file.
fn floats(name: &str, count: usize) -> Vec<f32> {
    let file = fs::read(image_fixture(name)).unwrap();
    bytemuck::pod_collect_to_vec(&file[file.len() - 4 * count..])
}

fn encoder(name: &str) -> Result<(Encoder, Vec<String>, Value)> {
    let (folder, mut options) = (fixture("encoders").join(name), EncoderOptions::default());
    options.precision = Precision::Exact;
    let expected: Value = quantmill_files::read_json(&folder.join("expected.json"))?;
    let texts = from_value(expected["texts"].clone()).unwrap();
    Ok((Encoder::load_with(&open("cpu"), folder, &options)?, texts, expected))
}

#[test]
fn embeddings_and_scores_are_those_of_sentence_transformers() -> Result<()> {
    let ((embedder, texts, mut expected), mut how) = (encoder("bert")?, EncodeOptions::default());
    let too_long = embedder.embed(&["A".into(), texts.concat()], &how).unwrap_err();
    assert_eq!((too_long.kind(), too_long.input()), (ErrorKind::TooLarge, Some(1)));
    (how.truncate, how.prompt_name) = (true, Some("query".into()));
    // So many texts take several parts.
    let many = Vec::from_iter(texts.iter().cycle().take(texts.len() * 200));
    let rows: Vec<Vec<f32>> = from_value(expected["as_queries"].take()).unwrap();
    assert_close(&embedder.embed(&many, &how)?.concat(), &rows.concat().repeat(200), 1e-4, "bert");
    how.dimensions = Some(5);
    assert_eq!((embedder.dimensions(), embedder.embed(&["A"], &how)?[0].len()), (Some(32), 5));
    assert!(embedder.rerank("A", &["B"], &how).is_err());

    let (reranker, texts, mut expected) = encoder("bert-reranker")?;
    (how.dimensions, how.prompt_name) = (None, None);
    let scores: Vec<f32> = from_value(expected["scores"].take()).unwrap();
    let found = reranker.rerank(expected["query"].as_str().unwrap(), &texts, &how)?;
    assert_close(&found, &scores, 1e-4, "the reranker");
    assert!(reranker.embed(&["A"], &how).is_err());
    Ok(())
}

#[test]
fn a_picture_is_that_of_diffusers_even_after_one_was_cancelled() -> Result<()> {
    let (mut options, mut how) = (PainterOptions::default(), DrawOptions::default());
    options.precision = Precision::Exact;
    let painter = Painter::load_with(&open("cpu"), image_fixture("klein"), &options)?;
    (how.size, how.seed) = (Some([80, 48]), Some(7));
    how.observer = Observer::new(|progress| match progress {
        Progress::Denoising(1, _) => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    assert_eq!(painter.draw("A", &how).unwrap_err().kind(), ErrorKind::Cancelled);
    how.observer = Observer::default();
    let found = painter.draw("A fox in the snow", &how)?;
    let expected = Picture::open(image_fixture("pictures/klein.png"))?;
    assert_eq!(found.size(), expected.size());
    assert!(found.to_rgb().iter().zip(expected.to_rgb()).all(|(a, b)| a.abs_diff(b) <= 1));
    assert_eq!(Picture::decode(&found.to_png()?)?, Picture::from_rgb(80, 48, found.to_rgb())?);
    assert_eq!(Picture::from_rgb(2, 2, vec![0; 13]).unwrap_err().kind(), ErrorKind::Shape);
    Ok(())
}

#[test]
fn latents_and_their_picture_are_those_of_diffusers() -> Result<()> {
    let mut options = AutoencoderOptions::default();
    options.precision = Precision::Exact;
    let autoencoder = Autoencoder::load_with(&open("cpu"), image_fixture("sd"), &options)?;
    let latents = autoencoder.encode(&Picture::open(image_fixture("small.png"))?)?;
    assert_close(&latents.values, &floats("sd/latents.npy", latents.values.len()), 1e-4, "latents");

    assert_eq!(autoencoder.decode(&latents)?.size(), [27, 45]);
    let found = autoencoder.decode(&Latents { size: None, ..latents.clone() })?.to_rgb();
    let planes = floats("sd/decoded.npy", found.len());
    let expected = |at: usize| (127.5 * planes[at % 3 * (found.len() / 3) + at / 3] + 128.0) as u8;
    assert!(found.iter().enumerate().all(|(at, byte)| byte.abs_diff(expected(at)) <= 1));
    let ragged = Latents { shape: [4, 1, 1], ..latents };
    assert_eq!(autoencoder.decode(&ragged).unwrap_err().kind(), ErrorKind::Shape);
    Ok(())
}

#[test]
fn a_converted_model_answers_as_one_that_is_quantised_while_loading() -> Result<()> {
    let (folder, options) = (tempfile::tempdir().unwrap(), ConvertOptions::default());
    let path = folder.path().join("model.gguf");
    let conversion = Conversion::new(fixture("llama"), &path, Format::Q8_0.into(), &options)?;
    conversion.write(&mut File::create(&path).unwrap()).unwrap();

    let (mut quantising, mut how) = (ModelOptions::default(), GenerateOptions::default());
    (quantising.quantise, how.temperature, how.max_tokens) = (Some(Format::Q8_0), 0.0, Some(16));
    let ids =
        |model: Model| Ok::<_, quantmill::Error>(model.complete("A", &how)?.wait()?.ids().to_vec());
    let expected = ids(Model::load_with(&open("cpu"), fixture("llama"), &quantising)?)?;
    assert_eq!(ids(Model::load(&open("cpu"), path)?)?, expected);
    let refusal = Conversion::new(fixture("llama"), "a.cmf", Recipe::Q4_K_M, &options).unwrap_err();
    assert!(refusal.to_string().contains("Q8_2F"), "{refusal}");
    Ok(())
}
