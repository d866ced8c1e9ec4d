//! A program that uses every public item, as a dependent crate would. If a change makes it fail to
//! compile, that change breaks a promise: add to this file, but never edit what is here.
//! `api.txt` lists the same items, and `tools/project/public_api.py` notices new ones.

// Programs for release 0.1.0 had to make a model mutable.
#![allow(unused_mut)]

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use quantmill::{
    Adapter, Answer, Builder, Chain, Constraint, Convolution, Device, DeviceOptions, Draft, Error,
    ErrorKind, Experts, Finish, Format, GenerateOptions, Matrix, Message, Model, ModelOptions,
    Precision, Program, Result, Shape, Tensor, Value,
};

use crate::fixture;

fn cpu() -> Result<Device> {
    let mut options = DeviceOptions::default();
    options.threads = NonZeroUsize::new(1);
    (options.cache_dir, options.nvrtc_roots) = (None::<PathBuf>, Vec::<PathBuf>::new());
    let device = Device::open_with("cpu", &options.clone())?;
    assert!(device.id() == "cpu" && !device.name().is_empty());
    Ok(device.clone())
}

#[test]
fn text_is_generated() -> Result<()> {
    let mut adapter = Adapter::new("tuned", fixture("adapters/llama-patterns"));
    adapter.scale = 0.5_f32;
    assert!(adapter.name == "tuned" && adapter.path.is_dir());
    let mut options = ModelOptions::default();
    (options.context, options.memory) = (Some(128_usize), Some(1_usize << 30));
    (options.quantise, options.precision) = (Some(Format::Q8_0), Precision::Exact);
    (options.skills, options.adapters) = (Vec::<String>::new(), vec![adapter]);
    assert!(options.draft == Draft::Auto && options.draft != Draft::Off);
    (options.draft, options.draft_tokens) = (Draft::Ngram, Some(4_usize));
    let mut model = Model::load_with(&cpu()?, fixture("llama"), &options)?;
    assert_eq!((model.context(), model.warnings()), (128, &[] as &[String]));
    assert_eq!(model.placement(), "cpu holds everything");

    let mut how = GenerateOptions::default();
    (how.max_tokens, how.seed, how.stop) = (Some(3_usize), Some(1_u64), vec!["never".to_owned()]);
    (how.temperature, how.top_k, how.top_p, how.min_p) = (0.0_f32, 0_u32, 1.0_f32, 0.0_f32);
    (how.skill, how.adapter) = (None::<String>, Some("tuned".to_owned()));
    (how.min_tokens, how.stop_token_ids) = (3_usize, vec![5_u32]);
    (how.presence_penalty, how.frequency_penalty) = (0.1_f32, 0.1_f32);
    (how.repetition_penalty, how.repetition_window) = (1.1_f32, Some(64_usize));
    (how.dry_multiplier, how.dry_base, how.dry_allowed_length) = (0.8_f32, 2.0_f32, 3_usize);
    (how.dry_window, how.dry_breakers) = (Some(64_usize), vec![".".to_owned()]);
    let chat =
        [Message::system("A"), Message::user("B"), Message::assistant("C"), Message::user("D")];
    let mut answer: Answer = model.chat(&chat, &how)?;
    answer.by_ref().collect::<Result<String>>()?;
    let ids: &[u32] = answer.ids();
    assert_eq!((ids.len(), answer.finish()), (3, Some(Finish::MaxTokens)));
    assert_eq!(answer.reasoning(), "");
    drop(answer);
    assert_eq!(model.complete("A", &how)?.finish(), None);
    for (constraint, expected) in [
        (Constraint::JsonSchema(r#"{"const": 12}"#.into()), "12"),
        (Constraint::Regex("ab{2}".into()), "abb"),
        (Constraint::Choice(vec!["yes".into()]), "yes"),
        (Constraint::Grammar(r#"root ::= "a" "c""#.into()), "ac"),
    ] {
        how = model.default_options();
        how.constraint = Some(constraint);
        assert_eq!(model.complete("A", &how)?.collect::<Result<String>>()?.trim(), expected);
        assert_eq!(model.chat(&chat, &how)?.collect::<Result<String>>()?.trim(), expected);
    }

    let error: Error = Model::load(&Device::open("cpu")?, "absent").unwrap_err();
    assert!(error.kind() == ErrorKind::Model && error.to_string().contains("absent"));
    Ok(())
}

#[test]
fn a_model_is_measured_before_it_is_loaded() -> Result<()> {
    use quantmill::{
        AnswerStats, Description, Inspection, ModelKind, Observer, Scorer, Tokenizer, UnloadedModel,
    };

    let (path, silent, mut options) =
        (fixture("llama"), Observer::default(), ModelOptions::default());
    assert_eq!(quantmill::pull(&path, &silent)?, path);
    let inspection = Inspection::open(&path, &silent)?;
    assert_eq!([inspection.kind(), ModelKind::of(&path)], [Some(ModelKind::Language); 2]);
    let Description { facts, json, warnings, .. } =
        inspection.describe(Some(&cpu()?), &options, true)?;
    assert!(facts.contains(&("placement", "cpu holds everything".into())) && warnings.is_empty());
    assert!(json.contains(r#""verified":true"#) && inspection.tensors().contains("bits"));

    (options.least_context, options.base_skill) = (None::<usize>, None::<String>);
    options.template = Some("{{ messages[-1].content }}!".to_owned());
    let (mut model, chat) = (UnloadedModel::open(&path, &options)?, [Message::user("Hi")]);
    assert!(
        !model.reads_pictures() && model.system_message().is_none() && model.warnings().is_empty()
    );
    let (tokenizer, mut how) = (Tokenizer::open(&path, &silent)?, model.default_options());
    let ids = model.tokenize_chat(&chat, &how)?;
    assert_eq!(ids, model.tokenizer().encode_plain("Hi!")?);
    let rendered =
        tokenizer.render(r#"{"messages": [{"content": "Hi"}]}"#, options.template.as_deref())?;
    assert_eq!(rendered, ("Hi!".into(), ids.clone()));
    assert_eq!(tokenizer.encode("")?, Vec::from_iter(tokenizer.bos()));
    how.top_p = 2.0;
    assert_eq!(model.check_options(&how).unwrap_err().kind(), ErrorKind::Input);
    model.set_context(model.max_context() / 2, Some(ids.len()));
    let model = model.load(&cpu()?)?;
    assert_eq!(model.context(), 128);

    (how.top_p, how.logprobs, how.max_tokens) = (1.0, Some(0), Some(1));
    let answer = model.chat(&chat, &how)?.wait()?;
    let AnswerStats { drafted, accepted, prefill_time, decode_time, .. } = answer.stats();
    assert!(drafted + accepted == 0 && decode_time < prefill_time);
    let mut scorer: Scorer = UnloadedModel::open(&path, &options)?.load_scorer(&cpu()?)?;
    let scores = scorer.score(&[&ids, answer.ids()].concat(), ids.len() - 1, None)?;
    assert!(scorer.device() == "cpu" && scores.len() == 1);
    assert!((scores[0] - answer.logprobs()[0].sampled).abs() < 1e-4);
    Ok(())
}

#[test]
fn kernels_are_run() -> Result<()> {
    let (device, shape) = (cpu()?, Shape::matrix(32, 32));
    let identity: Vec<i8> = (0..shape.weights()).map(|at| (at % 33 == 0).into()).collect();
    let matrix = Matrix::from_int8(&device, shape, &identity, &[1.0; 32])?;
    assert_eq!(
        (matrix.shape(), matrix.format()),
        (Shape { stack: 1, rows: 32, columns: 32 }, Format::Q8_F32)
    );
    let zero = Matrix::from_blocks(&device, Format::F16, shape, &[0; 2048])?;
    let router = Matrix::quantise(&device, Format::F32, Shape::matrix(1, 32), &[0.0; 32])?;
    let (ones, result) = (Tensor::from_slice(&device, &[1.0; 32])?, Tensor::zeros(&device, 32)?);
    result.clone().write(&vec![9.0; result.len()])?;
    zero.multiply_into(&ones, &result)?;
    assert_eq!([result.to_vec()?, zero.multiply(&[1.0; 32])?], [[0.0; 32]; 2]);

    let mut experts = Experts::new(&router, [&zero; 3], 1);
    (experts.router, experts.stacks, experts.top_k) = (&router, [&zero; 3], 1_usize);
    (experts.sigmoid, experts.renormalise) = (true, false);
    (experts.scale, experts.selection_bias) = (2.0_f32, None::<&Tensor>);
    let mut builder = Builder::with_precision(&device, Precision::Exact);
    let (x, resident): (Value, Value) = (builder.input(32)?, builder.load(&ones, 32)?);
    let normed = builder.rms_norm(x, &ones, 0.0)?;
    let two = builder.linear(normed, &matrix, Some(&ones))?;
    let nothing = builder.experts(two, &experts)?;
    let gated = builder.swiglu(nothing, resident)?;
    let sum = builder.add(two, gated)?;
    builder.store(gated, &result)?;
    builder.output(sum)?;
    let mut program: Program = builder.compile(1)?;
    assert_eq!(program.run(1, &[&[4.0; 32]])?, [[2.0; 32]]);
    assert_eq!(Builder::new(&device).compile(0).unwrap_err().kind(), ErrorKind::Shape);
    Ok(())
}

#[test]
fn images_are_convolved() -> Result<()> {
    let mut triple = Convolution::new(&[1.0], 1, 1);
    (triple.weights, triple.outputs, triple.size, triple.bias) = (&[3.0], 1, 1, Some(&[0.0][..]));
    (triple.stride, triple.padding, triple.reflect) = (1_usize, [0_usize; 2], false);
    let device = cpu()?;
    let chain = Chain::new(&device, [1, 1, 1], Precision::Exact)?.save()?;
    let chain = chain.group_norm(1, &[1.0], &[0.0], 1e-6)?.silu()?.add_saved(Some(&triple))?;
    assert_eq!(chain.compile(1)?.run(1, &[&[2.0]])?, [[6.0]]);

    let (from, into) = (Tensor::from_slice(&device, &[2.0])?, Tensor::zeros(&device, 4)?);
    let chain = Chain::from_tensor(&from, [1, 1, 1], Precision::Exact)?;
    let chain = chain.convolution(&triple)?.upsample()?;
    assert_eq!(chain.size()?, [2, 2, 1]);
    chain.compile_into(&into, 1)?.run(1, &[])?;
    assert_eq!(into.to_vec()?, [6.0; 4]);
    Ok(())
}

#[test]
fn variants_and_traits_stay() {
    use {ErrorKind as Kind, Format::*};
    fn shared<T: Send + Sync + std::fmt::Debug>() {}
    fn sent<T: Send + std::fmt::Debug>() {}
    fn error<T: std::error::Error + Clone + 'static>() {}
    let _ = [shared::<Device>, shared::<Matrix>, shared::<Tensor>, shared::<Error>, error::<Error>];
    let _ = [sent::<Model>, sent::<Program>, sent::<Builder>, sent::<Chain>];
    let _ = [Finish::EndToken, Finish::StopString, Finish::MaxTokens, Finish::ContextFull];
    assert!(Finish::UnfinishedCall.is_cut_short() && !Finish::StopString.is_cut_short());
    #[rustfmt::skip]
    let _ = HashSet::from([
        Kind::Shape, Kind::RaggedBlock, Kind::TooLarge, Kind::Input, Kind::WrongDevice,
        Kind::OutOfMemory, Kind::Unavailable, Kind::Device, Kind::Model,
    ]);
    assert_eq!(Precision::default(), Precision::Fast);
    for format in [
        F32, F16, BF16, Q8_0, Q8_F32, Q8_2F, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K,
        IQ4_NL, IQ4_XS, MXFP4, NVFP4, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, Q1_0,
        Q2_0, TQ1_0, TQ2_0, Q4TP, Q2TP, F8_E4M3, F8_B128, S4_G32, S4_G64, Z4_G32, Z4_G64, A2_G32,
        A2_G64, A3_G32, A3_G64, A4_G32, A4_G64, A5_G32, A5_G64, A6_G32, A6_G64, A8_G32, A8_G64,
        A2_G128, Z2_G32, Z2_G64, Z2_G128, Z3_G32, Z3_G64, Z3_G128, Z4_G128, Z8_G32, Z8_G64, S2_G32,
        S2_G128, S3_G32, S4F_G32, S4F_G64, A2F_G64, A3F_G64, A4F_G32, A4F_G64, A4F_G128, A5F_G64,
        A6F_G64, A8F_G32, A8F_G64, F8_B32, F8_B64, A2F_G32, A2F_G128, A3F_G32, A3F_G128, A5F_G32,
        A6F_G32, S2_G16, S2_G64, S4_G16, S4_G128, Z2_G16, Z3_G16, Z4_G16, Z8_G16, S4F_G16, S8F_G32,
        Z4F_G16, Z4F_G32, Z8F_G16,
    ] {
        assert!(Format::ALL.contains(&format) && format.to_string().parse().ok() == Some(format));
    }
}

#[test]
fn a_model_drafts_deterministically_over_a_small_cache() -> Result<()> {
    let mut device = DeviceOptions::default();
    device.deterministic = true;
    let device = Device::open_with("cpu", &device)?;
    let mut options = ModelOptions::default();
    assert_eq!(options.cache_type, quantmill::CacheType::F16);
    assert_eq!("q8_0".parse().ok(), Some(quantmill::CacheType::Q8_0));
    (options.cache_type, options.draft) = (quantmill::CacheType::Q8_0, Draft::Off);
    let mut how = GenerateOptions::default();
    (how.max_tokens, how.seed) = (Some(8), Some(1));
    let text = |options: &ModelOptions| -> Result<String> {
        Model::load_with(&device, fixture("llama"), options)?.complete("A", &how)?.collect()
    };
    let plain = text(&options)?;
    (options.draft, options.draft_model) = (Draft::Model, Some(fixture("llama")));
    assert_eq!(text(&options)?, plain);
    Ok(())
}

/// `sharing.rs` and `others.rs` run the calls that came after release 0.1.0. This holds their types.
#[test]
fn models_are_shared_and_answers_outlive_them() {
    use quantmill::{Autoencoder, Encoder, Observer, Painter, Picture};
    fn shared<T: Send + Sync + std::fmt::Debug>() {}
    let _ = [shared::<Model>, shared::<Encoder>, shared::<Painter>, shared::<Autoencoder>];
    let _ = [shared::<Picture>, shared::<Observer>, shared::<Message>, shared::<ModelOptions>];
    let _: fn(&Model, &str, &GenerateOptions) -> Result<Answer<'static>> = Model::complete;
    let _: for<'a> fn(&'a mut Model, &GenerateOptions) -> Result<Answer<'a>> =
        |model, how| model.chat(&[], how);
}
