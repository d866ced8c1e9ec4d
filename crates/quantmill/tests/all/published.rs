//! What the files of tools/fixtures/published_fixtures.py have beside a plain decoder, and ollama's
//! dialect.

use std::error::Error;
use std::fs::File;
use std::path::Path;

use quantmill::{Format, GenerateOptions, Message, Model, Precision};
use quantmill_files::{Dtype, Entry, Gguf, Metadata, ModelFiles, TensorToWrite, Value, write_gguf};
use quantmill_graph::{Op, Rows};
use quantmill_models::{Head, ParameterKind};
use quantmill_text::Tokenizer;

use crate::architectures::{PRECISIONS, assert_matches, config, gguf, load, prompt};
use crate::refusals::{copy_of, rewrite_tensors};
use crate::{DEVICES, assert_close, blueprint, fixture, open, scores};

/// A copy of a fixture's GGUF file with a tower. In `names`, parts of keys and of tensors' names are
/// replaced. In `keys`, `None` removes one.
fn rewrite(
    model: &str,
    names: &[(&str, &str)],
    keys: &[(&str, Option<Value>)],
    path: &Path,
) -> Result<(), Box<dyn Error>> {
    let source = Gguf::open(&gguf(model))?;
    let renamed =
        |name: &str| names.iter().fold(name.to_owned(), |it, (from, to)| it.replace(from, to));
    let architecture = renamed(source.metadata().require("general.architecture")?);
    let mut metadata = Metadata::default();
    for (key, value) in
        source.metadata().iter().filter(|it| !keys.iter().any(|key| it.0.ends_with(key.0)))
    {
        metadata.insert(renamed(key), value.clone());
    }
    for (key, value) in keys.iter().filter_map(|(key, value)| Some((key, value.clone()?))) {
        metadata.insert(format!("{architecture}.{key}"), value);
    }
    metadata.insert("general.architecture", Value::Text(architecture));

    let mut entries = source.entries().to_vec();
    entries.extend(["v.blk.0.attn_q.weight", "mm.0.weight", "model.vision_tower.std_bias"].map(
        |name| {
            let mut copy = source.entries()[0].clone();
            copy.name = name.into();
            copy
        },
    ));
    entries.iter_mut().for_each(|entry| entry.name = renamed(&entry.name));
    write(path, &metadata, &entries, |entry| entry.bytes().into())
}

fn write(
    path: &Path,
    metadata: &Metadata,
    entries: &[Entry],
    content: impl Fn(&Entry) -> Vec<u8>,
) -> Result<(), Box<dyn Error>> {
    let plan = Vec::from_iter(entries.iter().map(|entry| {
        let Dtype::Known(format) = entry.dtype else { panic!("{entry:?}") };
        TensorToWrite { names: vec![entry.name.clone()], format, dims: entry.dims.clone() }
    }));
    write_gguf(&mut File::create(path)?, metadata, &plan, |index| Ok(content(&entries[index])))
}

#[test]
fn ollamas_names_and_keys_mean_what_llama_cpps_do() {
    let tower = ("vision.block_count", Some(Value::Integer(1)));
    let gemma_bases =
        [("freq_base_swa", "local.freq_base"), ("rope.freq_base", "rope.global.freq_base")];
    let gemma_keys = vec![
        tower.clone(),
        ("rope.scaling.type", None),
        ("rope.scaling.factor", None),
        ("final_logit_softcapping", Some(Value::Float(1.0))),
    ];
    let gpt_oss_names = [
        ("gpt-oss", "gptoss"),
        ("attn_sinks.weight", "attn_sinks"),
        ("attn_output", "attn_out"),
        ("post_attention_norm", "ffn_norm"),
    ];
    let gpt_oss_keys = ["rope.scaling.type", "yarn_truncate", "expert_feed_forward_length"];
    let qwen_keys = vec![
        tower,
        ("attention.recurrent_layers", None),
        ("attention.head_count_kv", Some(Value::Integers(vec![0, 1]))),
        ("rope.dimension_sections", Some(Value::Integers(vec![11, 11, 10]))),
        ("rope.mrope_interleaved", Some(Value::Bool(true))),
        ("ssm.v_head_reordered", Some(Value::Bool(true))),
        ("image_token_id", Some(Value::Integer(7))),
    ];
    let integer = |key, value| (key, Some(Value::Integer(value)));
    let pixtral = [integer("image_token_index", 10), integer("spatial_merge_size", 2)];
    let yarn_names = [
        ("yarn_beta_", "beta_"),
        ("yarn_log_multiplier", "mscale_all_dim"),
        ("attention.temperature_scale", "rope.scaling_beta"),
    ];
    let yarn_keys = [&pixtral[..], &[("rope.scaling.mscale", Some(Value::Float(1.0)))]].concat();
    let plain_keys =
        [&pixtral[..], &[("rope.scaling.type", Some(Value::Text("".into())))]].concat();
    // The keys for a head and for the cache change places.
    let glm_names = [
        ("deepseek2", "glm4moelite"),
        ("key_length", "key_length_mla"),
        ("value_length", "value_length_mla"),
        ("_mla_mla", ""),
    ];
    let latent_names = [("ffn_latent_down", "ffn_latent_in"), ("ffn_latent_up", "ffn_latent_out")];
    for (model, names, keys) in [
        ("gemma3", &gemma_bases[..], gemma_keys),
        ("gpt-oss", &gpt_oss_names, gpt_oss_keys.map(|key| (key, None)).into()),
        ("qwen3.5-moe", &[("ssm_dt.bias", "ssm_dt")], qwen_keys),
        ("qwen3-moe", &[], vec![("norm_top_k_prob", Some(Value::Bool(true)))]),
        ("gemma4-moe", &[("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")], vec![]),
        ("ministral3", &yarn_names, yarn_keys),
        ("mistral-small", &[], plain_keys),
        ("glm4-moe-lite", &glm_names, vec![]),
        ("lfm2", &[("token_embd_norm", "output_norm")], vec![integer("feed_forward_length", 999)]),
        ("nemotron-latent", &latent_names, vec![("moe_latent_size", None)]),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.gguf");
        rewrite(model, names, &keys, &path).unwrap();
        let logits = scores(&load(&path, &DEVICES[0].1), &config(Precision::Exact), &[&prompt()]);
        assert_matches(model, &logits[0], 1e-4, "in ollama's dialect");
    }
}

#[test]
fn gemma_4s_experts_may_be_stored_one_by_one_as_quantisers_do() {
    let folder = copy_of(&fixture("gemma4-moe"));
    rewrite_tensors(&folder.path().join("model.safetensors"), |name, dims, values| {
        let Some((layer, stack)) = name.split_once(".experts.") else {
            return vec![(name, dims, values)];
        };
        let parts = if stack == "down_proj" { &["down"][..] } else { &["gate", "up"] };
        let (rows, columns) = (dims[1] / parts.len(), dims[2]);
        let apart = values.chunks(rows * columns).enumerate().map(|(index, values)| {
            let (expert, part) = (index / parts.len(), parts[index % parts.len()]);
            let name = format!("{layer}.experts.{expert}.{part}_proj.weight");
            (name, vec![rows, columns], values.into())
        });
        apart.collect()
    });
    let loaded = load(folder.path(), &DEVICES[0].1);
    let logits = scores(&loaded, &config(Precision::Exact), &[&prompt()]);
    assert_matches("gemma4-moe", &logits[0], 1e-4, "with separate experts");
}

/// Gemma 3's fixture has such a stream as it is. Here the first layer scales the stream up, and the
/// later ones their branches, which no norm can tell.
#[test]
fn gemma_4s_residual_stream_may_pass_the_range_of_f16() {
    const HOT: f32 = (1 << 20) as f32;
    let factor = |name: &str| match name.split('.').collect::<Vec<_>>()[..] {
        ["blk", "0", "layer_output_scale", _] => HOT,
        ["blk", "0", ..] => 1.0,
        ["blk", _, "post_attention_norm" | "post_ffw_norm" | "post_norm", _] => HOT,
        // This one reads the stream without a norm.
        ["blk", _, "inp_gate", _] => HOT.recip(),
        _ => 1.0,
    };
    let content = |entry: &Entry| {
        let values = entry.decode().unwrap().into_iter().map(|it| it * factor(&entry.name));
        // A BF16 is the upper half of an F32.
        let skipped = if entry.dtype == Dtype::Known(Format::BF16) { 2 } else { 0 };
        values.flat_map(|value| value.to_le_bytes().into_iter().skip(skipped)).collect()
    };
    for model in ["gemma4-small", "gemma4-moe"] {
        let source = Gguf::open(&gguf(model)).unwrap();
        let file = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap();
        write(file.path(), source.metadata(), source.entries(), content).unwrap();
        for (id, device) in DEVICES.iter() {
            let loaded = load(file.path(), device);
            for (precision, tolerance) in PRECISIONS {
                let logits = scores(&loaded, &config(precision), &[&prompt()]);
                assert_matches(model, &logits[0], tolerance, &format!("on {id}, {precision:?}"));
            }
        }
    }
}

#[test]
fn every_addition_is_an_epilogue_and_the_projections_of_one_input_are_one_op() {
    // The embedding, the selection of outputs and the head are three more. Softcap is a fourth.
    for (model, expected) in [
        ("gemma3", 3 + 6 * 7),
        ("gemma4-moe", 4 + 2 * 11),
        ("gpt-oss", 3 + 2 * 5),
        ("qwen3.5", 3 + 3 * 5),
        ("qwen3.5-moe", 3 + 2 * 7),
    ] {
        let program = blueprint(&gguf(model)).architecture.program(Head::Logits).unwrap().fused();
        assert!(!program.ops().iter().any(|op| matches!(op, Op::Add { .. })), "{model}");
        assert_eq!(program.ops().len(), expected, "{model}");
    }
}

#[test]
fn layers_that_share_a_kv_cache_run_only_for_the_rows_that_want_a_result() {
    let architecture = blueprint(&fixture("gemma4-small")).architecture;
    let body = architecture.body();
    let for_outputs = body.attention_ops().map(|op| body[op.queries].rows == Rows::Outputs);
    assert_eq!(Vec::from_iter(for_outputs), [false, false, false, true, true]);
    assert_eq!(body.kv_cache_owners().count(), 3);
}

#[test]
fn quantising_rounds_the_rearranged_matrices_and_leaves_mxfp4_experts_alone() {
    for model in ["gemma3", "gemma4-small", "gpt-oss", "qwen3.5"] {
        let (mut quantised, of_llama_cpp) = (blueprint(&fixture(model)), blueprint(&gguf(model)));
        quantised.quantise(Format::Q8_0);
        for parameter in &quantised.parameters.list {
            let (format, tolerance) = match parameter.kind() {
                ParameterKind::Vector => (Format::F32, 1e-6),
                ParameterKind::Experts => (Format::MXFP4, 0.0),
                ParameterKind::Router => (Format::BF16, 0.0),
                _ if parameter.stored.shape.columns % 32 != 0 => (Format::BF16, 0.0),
                _ => (Format::Q8_0, 1e-2),
            };
            let (what, theirs) = (
                format!("{model}: {}", parameter.name()),
                of_llama_cpp.parameters.get(parameter.name()),
            );
            let (found, expected) = (parameter.read().unwrap(), theirs.unwrap().read().unwrap());
            assert_eq!(found.format(), format, "{what}");
            assert_close(&found.decode(), &expected.decode(), tolerance, &what);
        }
    }
}

#[test]
fn gemma_4s_tokenizer_merges_by_rank_in_every_kind_of_file() {
    let of = |path: &Path| Tokenizer::of(&ModelFiles::open(path).unwrap()).unwrap();
    let original = of(&fixture("gemma4-unified"));
    let written = original.to_gguf(original.vocab_size()).unwrap();
    assert_eq!(written.require::<&str>("tokenizer.ggml.model").unwrap(), "gemma4");
    let mut of_ollama = written.clone();
    of_ollama.insert("tokenizer.ggml.model", Value::Text("llama".into()));
    of_ollama.insert("tokenizer.ggml.pre", Value::Text("gemma4".into()));
    of_ollama.insert("tokenizer.ggml.add_bos_token", Value::Bool(false));
    let copies = [&written, &of_ollama].map(|it| Tokenizer::from_gguf(it).unwrap());

    let text = "abc ab a\n\n\né";
    for tokenizer in [original, of(&gguf("gemma4-unified"))].into_iter().chain(copies) {
        let ids = tokenizer.encode(text).unwrap();
        // These are the ids of transformers.
        assert_eq!(ids, [2, 268, 276, 266, 271, 273, 267, 204, 178]);
        assert_eq!(tokenizer.decode(&ids), text);
        assert_eq!(tokenizer.end_tokens(), [1, 6, 7]);
        assert_eq!(tokenizer.suppressed_tokens(), [8, 280]);
    }
}

#[test]
fn suppressed_tokens_are_never_sampled() {
    let model = Model::load(&open("cpu"), gguf("gemma4-unified")).unwrap();
    let mut options = GenerateOptions::default();
    (options.temperature, options.top_k, options.top_p, options.min_p) = (1e3, 0, 1.0, 0.0);
    let mut counts = [0; 288];
    for seed in 0..50 {
        options.seed = Some(seed);
        let mut answer = model.chat(&[Message::user("abc")], &options).unwrap();
        answer.by_ref().for_each(|text| drop(text.unwrap()));
        answer.ids().iter().for_each(|&id| counts[id as usize] += 1);
    }
    assert_eq!(Vec::from_iter((0..counts.len()).filter(|&id| counts[id] == 0)), [8, 280]);
}
