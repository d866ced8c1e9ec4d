//! `convert`, and the skills that it stores.

use std::fs;

use tempfile::{TempDir, tempdir};

use crate::{GGUF, LLAMA, objects, quantmill, temp_file};

fn within(folder: &TempDir, name: &str) -> String {
    folder.path().join(name).display().to_string()
}

pub fn perplexity(model: &str, flags: &str) -> f64 {
    let text = temp_file("The quick brown fox jumps over the lazy dog.");
    let line = format!("perplexity --ctx 44 --warmup 0 --precision exact {flags}");
    objects(&line, &[model, text.to_str().unwrap()])[0]["perplexity"].as_f64().unwrap()
}

#[test]
fn a_converted_model_is_the_one_that_quantising_while_loading_gives() {
    let (folder, chat) = (tempdir().unwrap(), "run -p Hi -n 12 --seed 1 --precision exact");
    let cmf = [("f16", "m.cmf"), ("q8_2f", "m.cmf"), ("q4tp", "m.cmf")];
    let targets = [("BF16", "m.gguf"), ("Q4_K_M", "m.gguf")]
        .into_iter()
        .chain(cmf.into_iter().filter(|_| cfg!(feature = "cmf")));
    for (source, (quant, name)) in targets.flat_map(|target| [(LLAMA, target), (GGUF, target)]) {
        let (out, flag) = (within(&folder, name), format!("--quant {quant}"));
        objects(&format!("convert {source} {flag}"), &[&out]);
        objects("inspect --verify", &[&out]);
        let (found, expected) = (perplexity(&out, ""), perplexity(source, &flag));
        assert!((found / expected - 1.0).abs() < 1e-5, "{source} in {quant}: {found}, {expected}");
        assert_eq!(
            objects(chat, &[&out])[0]["text"],
            objects(&format!("{chat} {flag}"), &[source])[0]["text"]
        );
    }
}

#[test]
fn an_mtp_block_is_converted_with_its_model() {
    let folder = tempdir().unwrap();
    let out = within(&folder, "out.gguf");
    objects("convert drafters/qwen3.5 --quant BF16", &[&out]);
    assert_eq!(objects("inspect --verify", &[&out])[0]["drafter"], "mtp");
    let [source, converted] = ["drafters/qwen3.5", &out].map(|model| {
        let answer =
            &objects("run --raw -p my -n 40 --temp 0 --draft mtp --draft-tokens 3", &[model]);
        ["ids", "drafted", "accepted"].map(|field| answer[0][field].clone())
    });
    assert_eq!(converted, source);
}

#[test]
fn a_tower_is_left_out_only_on_request() {
    let (folder, fixtures) = (tempdir().unwrap(), crate::fixtures());
    for name in ["config.json", "model.safetensors"] {
        fs::copy(fixtures.join("qwen3.5").join(name), folder.path().join(name)).unwrap();
    }
    let tokenizer = serde_json::json!({
        "model": { "type": "BPE", "vocab": { "a": 0, "b": 1, "ab": 2 }, "merges": [["a", "b"]] },
        "decoder": { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false },
    });
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let (source, out) = (within(&folder, ""), within(&folder, "out.gguf"));
    let refusal = quantmill("convert --quant Q8_0", &[&source, &out], b"");
    assert!(refusal.code == 1 && refusal.stderr.contains("--decoder-only"), "{}", refusal.stderr);
    let outcome = quantmill("convert --quant Q8_0 --decoder-only", &[&source, &out], b"");
    assert!(outcome.code == 0 && outcome.stderr.contains("leaving out"), "{}", outcome.stderr);
    let report = &objects("inspect --verify", &[&out])[0];
    assert!(
        report["architecture"] == "qwen35" && report["memory"]["state_bytes"].as_u64() > Some(0)
    );
}

#[test]
#[cfg(feature = "cmf")]
fn a_skill_holds_what_differs_and_survives_another_conversion() {
    let (folder, base) = (
        tempdir().unwrap(),
        std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../quantmill/tests/fixtures/llama"),
    );
    for name in ["config.json", "tokenizer.json", "model.safetensors"] {
        fs::copy(base.join(name), folder.path().join(name)).unwrap();
    }
    // Flips signs in the last matrix, which the final norm's 64 bytes follow.
    let mut weights = fs::read(base.join("model.safetensors")).unwrap();
    weights.iter_mut().rev().skip(64).step_by(2).take(500).for_each(|high| *high ^= 0x80);
    fs::write(folder.path().join("model.safetensors"), weights).unwrap();

    let [tuned, first, second] = ["", "first.cmf", "second.cmf"].map(|name| within(&folder, name));
    let outcome = quantmill(
        &format!("convert {LLAMA} --quant f16"),
        &[&first, "--skill", &format!("new={tuned}")],
        b"",
    );
    assert!(outcome.stderr.contains("`new` replaces 1 tensors"), "{}", outcome.stderr);
    objects("convert --quant f16", &[&first, &second]);
    assert_eq!(objects("inspect --verify", &[&second])[0]["skills"], serde_json::json!(["new"]));
    let gguf = within(&folder, "base.gguf");
    let refusal = quantmill("convert --quant F16", &[&first, &gguf], b"");
    assert!(refusal.code == 1 && refusal.stderr.contains("skills new"), "{}", refusal.stderr);
    objects("convert --quant F16 --base-only", &[&first, &gguf]);
    let found = [perplexity(&second, ""), perplexity(&second, "--skill new")];
    let expected = [perplexity(LLAMA, ""), perplexity(&tuned, "")];
    assert!((expected[0] / expected[1] - 1.0).abs() > 1e-3);
    assert!(
        found.iter().zip(expected).all(|(found, expected)| (found / expected - 1.0).abs() < 1e-5)
    );
}

#[test]
#[cfg(feature = "cmf")]
fn ids_end_tokens_and_templates_survive_every_conversion() {
    use quantmill::internal::files::ModelFiles;
    use quantmill::internal::text::Tokenizer;
    use serde_json::{Value, json};

    let (folder, base) = (tempdir().unwrap(), crate::fixtures().join("llama"));
    for name in ["config.json", "model.safetensors"] {
        fs::copy(base.join(name), folder.path().join(name)).unwrap();
    }
    let mut pipeline: Value =
        quantmill::internal::files::read_json(&base.join("tokenizer.json")).unwrap();
    pipeline["normalizer"] = json!({ "type": "NFC" });
    let templates = json!([
        { "name": "default", "template": "plain{{ unk_token }}{{ image_token }}" },
        { "name": "tool_use", "template": "tools{{ eos_token }}" },
        { "name": "rag", "template": "documents" },
    ]);
    let config = json!({
        "chat_template": templates,
        "eos_token": "<|im_end|>",
        "unk_token": "<|im_start|>",
        "image_token": "<x>",
        "added_tokens_decoder": { "256": { "content": "<|im_start|>", "lstrip": true } },
    });
    for (name, content) in [
        ("tokenizer.json", pipeline),
        ("tokenizer_config.json", config),
        ("generation_config.json", json!({ "eos_token_id": [7, 8, 9, 10] })),
    ] {
        fs::write(folder.path().join(name), content.to_string()).unwrap();
    }

    let mut source = within(&folder, "");
    let original = Tokenizer::from_folder(folder.path()).unwrap();
    let ids = original.encode("é<|im_start|>").unwrap();
    for name in ["1.gguf", "2.gguf", "3.cmf", "4.cmf", "5.gguf"] {
        let out = within(&folder, name);
        objects("convert --quant F16", &[&source, &out]);
        let copy = Tokenizer::of(&ModelFiles::open(out.as_ref()).unwrap()).unwrap();
        assert_eq!(copy.encode("e\u{301}  <|im_start|>").unwrap(), ids, "{name}");
        assert_eq!(copy.end_tokens(), original.end_tokens(), "{name}");
        assert!([7, 8, 9, 10, 257].iter().all(|id| copy.end_tokens().contains(id)), "{name}");
        for (tools, text) in
            [(vec![], "plain<|im_start|><x>"), (vec![json!({})], "tools<|im_end|>")]
        {
            let chat = json!({ "tools": tools }).to_string();
            assert_eq!(copy.encode_chat(&copy.template().unwrap(), &chat).unwrap().text, text);
        }
        let keys = copy.to_gguf(259).unwrap();
        assert_eq!(keys.require::<&str>("tokenizer.chat_template.rag").unwrap(), "documents");
        source = out;
    }
}

#[test]
fn a_failure_leaves_nothing_half_made_and_keeps_what_was_there() {
    let folder = tempdir().unwrap();
    let mut damaged = include_bytes!("../../../quantmill/tests/fixtures/llama/model.gguf").to_vec();
    damaged.last_chunk_mut::<64>().unwrap().fill(0xff);
    let [model, out] = ["damaged.gguf", "out.gguf"].map(|name| within(&folder, name));
    fs::write(&model, damaged).and_then(|()| fs::write(&out, "earlier")).unwrap();
    for (line, more, code, words) in [
        ("--quant Q8_0", [&*model, &out], 1, "NaN"),
        ("--quant Q8_0", [&model, &model], 2, "would replace"),
        ("--quant q8_2f", [LLAMA, &out], 2, "one of F16, BF16"),
        ("--quant F16", [LLAMA, "out.bin"], 2, ".gguf or .cmf"),
        ("--quant F16 --skill a=b", [LLAMA, &out], 2, "only a .cmf"),
        ("--quant F16", [LLAMA, "absent/out.gguf"], 1, "cannot write absent/out.gguf"),
    ] {
        let outcome = quantmill(&format!("convert {line}"), &more, b"");
        assert!(
            outcome.code == code && outcome.stderr.contains(words),
            "{line}: {}",
            outcome.stderr
        );
    }
    assert_eq!(
        (fs::read_dir(&folder).unwrap().count(), fs::read(out).unwrap()),
        (2, b"earlier".into())
    );
}
