//! Models that must not run, and what is said about them.

use std::fs;
use std::path::Path;

use quantmill::{ErrorKind, GenerateOptions, Model, ModelOptions};
use serde_json::{Map, Value, json};
use tempfile::{TempDir, tempdir};

use crate::{fixture, open};

/// A copy of a fixture with some keys of config.json replaced.
pub fn edited(model: &str, changes: &Value) -> TempDir {
    copy_with(model, "config.json", changes)
}

/// A copy of a fixture with some keys of one of its files replaced.
pub fn copy_with(name: &str, file: &str, changes: &Value) -> TempDir {
    let folder = copy_of(&fixture(name));
    let path = folder.path().join(file);
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    decoder_settings(&mut config).extend(changes.as_object().unwrap().clone());
    fs::write(path, config.to_string()).unwrap();
    folder
}

/// The members of a configuration, or of its `text_config` if it has one.
pub fn decoder_settings(config: &mut Value) -> &mut Map<String, Value> {
    let pointer = if config["text_config"].is_object() { "/text_config" } else { "" };
    config.pointer_mut(pointer).and_then(Value::as_object_mut).unwrap()
}

pub fn copy_of(original: &Path) -> TempDir {
    let folder = tempdir().unwrap();
    for file in fs::read_dir(original).unwrap().flatten().filter(|it| it.path().is_file()) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    folder
}

/// Replaces each tensor of a safetensors file by those that `edit` makes of its name, dimensions and
/// values.
pub fn rewrite_tensors(
    path: &Path,
    mut edit: impl FnMut(String, Vec<usize>, Vec<f32>) -> Vec<(String, Vec<usize>, Vec<f32>)>,
) {
    let (mut header, mut data) = (json!({}), vec![]);
    for entry in quantmill_files::Safetensors::open(path).unwrap().entries {
        let values = entry.decode().unwrap();
        for (name, dims, values) in edit(entry.name, entry.dims, values) {
            let offsets = [data.len(), data.len() + 4 * values.len()];
            header[name] = json!({ "dtype": "F32", "shape": dims, "data_offsets": offsets });
            data.extend(values.into_iter().flat_map(f32::to_le_bytes));
        }
    }
    let header = header.to_string();
    let length = (header.len() as u64).to_le_bytes();
    fs::write(path, [&length, header.as_bytes(), &data].concat()).unwrap();
}

/// A file's bytes, with `to` written over the start of the first few occurrences of `from`.
pub fn replace_bytes(path: &Path, from: &str, to: &str, most: usize) -> Vec<u8> {
    let mut bytes = fs::read(path).unwrap();
    let starts = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(from.as_bytes()));
    for at in Vec::from_iter(starts.take(most)) {
        bytes[at..][..to.len()].copy_from_slice(to.as_bytes());
    }
    bytes
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(
    result: quantmill::Result<T>,
    kind: ErrorKind,
    words: &str,
) {
    let error = result.expect_err(words);
    assert!(error.to_string().contains(words), "`{words}` is not in: {error}");
    assert_eq!(error.kind(), kind, "{error}");
}

#[test]
fn a_checkpoint_is_refused_by_the_name_of_what_is_unknown_or_wrong() {
    let rope = |parameters: Value| json!({ "rope_parameters": parameters });
    let cpu = open("cpu");
    for (model, changes, words) in [
        ("llama", json!({ "model_type": "gemma2" }), "architecture `gemma2`"),
        ("llama", json!({ "hidden_act": "gelu" }), "`hidden_act` to \"gelu\""),
        ("llama", json!({ "partial_rotary_factor": 0.5 }), "`partial_rotary_factor`"),
        ("llama", rope(json!({ "rope_type": "dynamic", "factor": 2 })), "`rope_type` to dynamic"),
        ("llama", rope(json!({ "rope_type": "longrope", "long_factor": [1] })), "longrope"),
        ("llama", rope(json!({ "rope_type": "linear", "factor": 0 })), "RoPE parameters"),
        ("llama", json!({ "is_causal": false }), "`is_causal` to false"),
        ("llama", json!({ "per_layer_config": { "0": { "head_dim": 32 } } }), "`per_layer_config`"),
        (
            "llama",
            json!({ "rope_scaling": { "type": "linear", "factor": 2 } }),
            "hides the `rope_theta`",
        ),
        ("granite", json!({ "logits_scaling": 0 }), "multipliers is out of range"),
        ("llama", json!({ "head_dim": 24 }), "`head_dim` to 24"),
        ("llama", json!({ "num_key_value_heads": 0 }), "4 heads cannot share 0"),
        ("llama", json!({ "num_hidden_layers": 1_u64 << 40 }), "layer count"),
        ("llama", json!({ "hidden_size": -1 }), "`hidden_size`: invalid value"),
        ("llama", json!({ "rms_norm_eps": null }), "lacks `rms_norm_eps`"),
        ("llama", json!({ "tie_word_embeddings": false }), "lacks tensor `output.weight`"),
        ("llama", json!({ "num_hidden_layers": 3 }), "lacks tensor `blk.2.attn_norm.weight`"),
        ("llama", json!({ "num_hidden_layers": 1 }), "has the tensor `model.layers.1."),
        ("llama", json!({ "intermediate_size": 64 }), "gate_proj.weight` is 32x32"),
        ("llama-biased", json!({ "mlp_bias": false }), "down_proj.bias`, which is no part"),
        ("mellum", json!({ "layer_types": ["linear_attention"] }), "linear_attention"),
        ("mellum", json!({ "num_experts_per_tok": 4 }), "is 4, not from 1 to 3"),
        ("mixtral", json!({ "num_local_experts": 4 }), "makes it 4x32"),
        ("gemma3", json!({ "hidden_activation": "gelu" }), "`hidden_activation`"),
        ("gemma3", json!({ "use_bidirectional_attention": true }), "`use_bidirectional_attention`"),
        ("gemma4-moe", json!({ "use_bidirectional_attention": "all" }), "to \"all\""),
        ("gemma4-moe", json!({ "per_layer_config": { "1": { "skip": ["mlp"] } } }), "`skip`"),
        ("gemma4-small", json!({ "num_kv_shared_layers": 3 }), "no earlier KV cache to share"),
        ("gemma4-small", json!({ "vocab_size_per_layer_input": 40 }), "_per_layer_input` to 40"),
        ("gpt-oss", json!({ "swiglu_limit": 10 }), "`swiglu_limit` to 10"),
        ("gpt-oss", json!({ "intermediate_size": 64 }), "has 64 outputs"),
        ("qwen3.5", json!({ "linear_conv_kernel_dim": 3 }), "`linear_conv_kernel_dim` to 3"),
        ("qwen3.5", json!({ "linear_value_head_dim": 64 }), "`linear_value_head_dim` to 64"),
        ("mistral-small", json!({ "model_type": "mistral4" }), "architecture `mistral4`"),
        ("phi3", json!({ "rope_scaling": { "type": "longrope" } }), "lacks `short_factor`"),
        ("deepseek-v3", json!({ "qk_rope_head_dim": 32 }), "`qk_rope_head_dim` to 32"),
        ("deepseek-v3", json!({ "n_group": 4 }), "2 of 6 experts cannot be selected"),
        ("lfm2", json!({ "layer_types": ["conv", "mamba", "conv"] }), "`layer_types` to mamba"),
        ("lfm2", json!({ "layer_types": ["conv"] }), "the types of 1 layers, not of 3"),
        ("nemotron-moe", json!({ "ssm_state_size": 256 }), "`ssm_state_size` to 256"),
        ("nemotron-moe", json!({ "n_groups": 0 }), "4 Mamba heads in 0 groups"),
        ("nemotron-moe", json!({ "time_step_limit": [0.1, 2] }), "`time_step_limit`"),
        ("qwen3.5", json!({ "linear_num_key_heads": 4 }), "6 value heads cannot share 4"),
    ] {
        assert_refused(Model::load(&cpu, edited(model, &changes).path()), ErrorKind::Model, words);
    }
}

#[test]
fn a_gguf_file_is_refused_by_the_name_of_what_is_unknown_or_wrong() {
    let (cpu, folder) = (open("cpu"), tempdir().unwrap());
    for (model, from, to, words) in [
        ("qwen3", "qwen3", "gemma", "architecture `gemma`"),
        ("qwen3", "yarn", "yawn", "`rope.scaling.type` to yawn"),
        ("qwen3", "vocab_size", "swiglu_cap", "`qwen3.swiglu_cap` to 48"),
        ("qwen3", "block_count", "block_xxxxx", "lacks `qwen3.block_count`"),
        ("qwen3", "blk.1.ffn_up", "blk.1.ffn_xx", "lacks tensor `blk.1.ffn_up.weight`"),
        ("llama", "rope_freqs", "rope_sinks", "has the tensor `rope_sinks.weight`"),
    ] {
        let bytes = replace_bytes(&fixture(model).join("model.gguf"), from, to, 1);
        let path = folder.path().join("model.gguf");
        fs::write(&path, bytes).unwrap();
        assert_refused(Model::load(&cpu, path), ErrorKind::Model, words);
    }
}

#[test]
fn what_does_not_fit_is_refused_with_the_figures() {
    let load = |context, memory| {
        let mut options = ModelOptions::default();
        (options.context, options.memory) = (Some(context), memory);
        Model::load_with(&open("cpu"), fixture("llama"), &options)
    };
    assert_refused(load(257, None), ErrorKind::TooLarge, "257 tokens is more than the 256");
    let figures = "(weights 53 KiB, cache 72 KiB, scratch 352 KiB), but cpu has 100 KiB";
    assert_refused(load(256, Some(100 << 10)), ErrorKind::OutOfMemory, figures);
    let model = load(10, None).unwrap();
    let completion = model.complete("eleven long", &GenerateOptions::default());
    assert_refused(completion, ErrorKind::TooLarge, "11 tokens, but the context holds 10");
}

#[test]
fn logits_that_are_not_finite_are_an_error_and_never_a_token() {
    let folder = edited("llama", &json!({}));
    let path = folder.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    // The last weight of the last matrix, which the final norm's 64 bytes follow.
    bytes.last_chunk_mut::<66>().unwrap()[..2].fill(0xff);
    fs::write(path, bytes).unwrap();
    for (id, _) in crate::DEVICES.iter() {
        let model = Model::load(&open(id), folder.path()).unwrap();
        let mut completion = model.complete("text", &GenerateOptions::default()).unwrap();
        assert_refused(completion.next().unwrap(), ErrorKind::Model, "not finite");
        assert!(completion.next().is_none() && completion.ids().is_empty());
    }
}
