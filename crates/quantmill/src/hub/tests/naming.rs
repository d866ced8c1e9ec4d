//! What ids and variables mean. Nothing here makes a request.

use std::fs;

use crate::hub::Need;
use crate::hub::id::{Id, Selector};
use crate::hub::settings::Settings;

const MIRROR: &str = "https://mirror.example/hub";

/// From `NAME=VALUE` pairs with `;` between them.
fn settings(variables: &str) -> Settings {
    let pairs = Vec::from_iter(variables.split(';').filter_map(|pair| pair.split_once('=')));
    let value = |name: &str| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into());
    Settings::from_variables(value).unwrap()
}

#[test]
fn ids_and_urls_name_a_revision_and_select_files() {
    let (kind, file) = (|it: &str| Selector::Type(it.into()), |it: &str| Selector::File(it.into()));
    for (text, revision, selector) in [
        ("o/n", "main", Selector::Whole),
        ("hf.co/o/n:Q8_0", "main", kind("Q8_0")),
        ("huggingface.co/o/n", "main", Selector::Whole),
        ("https://huggingface.co/o/n/", "main", Selector::Whole),
        ("https://huggingface.co/o/n/tree/v1", "v1", Selector::Whole),
        ("https://huggingface.co/o/n/blob/main/a/m.gguf", "main", file("a/m.gguf")),
        ("https://hf.co/o/n/resolve/v1/m%20x.gguf?download=true", "v1", file("m x.gguf")),
        ("https://hf.co/o/n/resolve/refs%2Fpr%2F3/m.gguf", "refs/pr/3", file("m.gguf")),
        ("https://mirror.example/hub/o/n/resolve/v1/m.gguf", "v1", file("m.gguf")),
        ("hf://o/n@v1/m.gguf", "v1", file("m.gguf")),
        ("o/n@v1.0", "v1.0", Selector::Whole),
        ("o/n@v1:Q8_0", "v1", kind("Q8_0")),
        ("o/n:Q8_0@v1", "v1", kind("Q8_0")),
        ("o/n@refs/pr/3/m.gguf", "refs/pr/3", file("m.gguf")),
        ("o/n/m.gguf@v1", "v1", file("m.gguf")),
        ("o/n/m@4bit.gguf", "main", file("m@4bit.gguf")),
        ("o/n/blob/m.gguf", "main", file("blob/m.gguf")),
    ] {
        let expected = Id { repository: "o/n".into(), revision: revision.into(), selector };
        assert_eq!(Id::parse(text, MIRROR), Some(expected), "{text}");
    }
    let paths = ["m.gguf", "models/m.gguf", "./a/b", "/a/b", "../a", "a/b c"];
    for text in paths.into_iter().chain(["o/n@", "o/n@..%2Fx", "https://other.example/o/n"]) {
        assert_eq!(Id::parse(text, MIRROR), None, "{text}");
    }
}

#[test]
fn the_names_of_its_files_tell_what_a_repository_is() {
    let pipeline = Need::Diffusion { text_encoder: true, vae: true };
    for (files, need, refusal) in [
        ("config.json model.safetensors tokenizer.json", Need::Model, None),
        ("m-Q4_K_M.gguf mmproj-F16.gguf", Need::Model, None),
        ("model_index.json transformer/a.safetensors", pipeline, Some("`quantmill draw`")),
        ("config.json diffusion_pytorch_model.safetensors", Need::Autoencoder, Some("vae`")),
        ("adapter_config.json adapter_model.safetensors", Need::Adapter, Some("`--lora`")),
        (
            "adapter_config.json adapter_model.safetensors model.safetensors.index.json",
            Need::Adapter,
            Some("`--lora`"),
        ),
        ("style.safetensors", Need::DiffusionLora, Some("no GGUF file")),
    ] {
        let files = Vec::from_iter(files.split(' ').map(String::from));
        let id = Id::parse("o/n", MIRROR).unwrap();
        assert_eq!(id.need_for(&files), need, "{files:?}");
        match (id.select(&files, Need::Model), refusal) {
            (Err(error), Some(words)) => assert!(error.to_string().contains(words), "{error}"),
            (selection, _) => assert!(selection.is_ok() && refusal.is_none(), "{files:?}"),
        }
    }
}

#[test]
fn each_id_stands_for_its_files() {
    use Need::{Adapter, Autoencoder, Model, Tokenizer};
    let default = "diffusion_pytorch_model.safetensors";
    let (nested, top) =
        (format!("vae/config.json vae/{default}"), format!("config.json {default}"));
    let shards = "x/m-Q8_0-00001-of-00002.gguf x/m-Q8_0-00002-of-00002.gguf";
    let small = "config.json additional_chat_templates/rag.jinja tokenizer.json";
    let checkpoint = format!("{small} model.safetensors");
    let peft = "last/adapter_config.json last/adapter_model.safetensors";
    let gpt_oss = [0, 1, 2].map(|index| format!("model-0000{index}-of-00002.safetensors"));
    let gpt_oss = format!("config.json tokenizer.json {}", gpt_oss.join(" "));
    let qwen = "config.json preprocessor_config.json model.safetensors.index.json tokenizer.json \
                model.safetensors-00001-of-00002.safetensors \
                model.safetensors-00002-of-00002.safetensors";
    for (id, need, chosen, others) in [
        ("a/b", Model, &*gpt_oss, "original/model.safetensors metal/model.bin"),
        ("a/b/model-00001-of-00002.safetensors", Model, &gpt_oss, "original/config.json"),
        ("a/b", Model, qwen, "merges.txt vocab.json preprocessor_config.json"),
        ("a/b", Model, "gpt-oss-20b-mxfp4.gguf", "eagle3-gpt-oss-20b-Q8_0.gguf"),
        ("a/b:Q4_K_XL", Model, "m-UD-Q4_K_XL.gguf", "m-Q4_K_M.gguf mmproj-BF16.gguf"),
        ("a/b", Model, &*checkpoint, "consolidated.safetensors model-1-of-1.safetensors m.gguf"),
        ("a/b/model.safetensors", Model, &checkpoint, "m.gguf"),
        ("a/b", Tokenizer, small, "model.safetensors"),
        ("a/b:f16", Model, "m-F16.gguf", "m-BF16.gguf mmproj-F16.gguf"),
        ("a/b:Q8_0", Model, shards, "mtp-m-Q8_0.gguf MTP/m-mtp-Q8_0.gguf"),
        ("a/b/x/m-Q8_0-00002-of-00002.gguf", Model, shards, "m-Q8_0.gguf"),
        ("a/b:Q8_0", Model, "m-Q8_0.gguf", shards),
        ("a/b", Model, "x/m-Q8_0.gguf", shards),
        ("a/b", Model, "m-Q6_K.gguf", "m-imatrix.gguf imatrix_unsloth.gguf mtp-m-Q4_K_M.gguf"),
        ("a/b", Model, "m-imatrix-Q4_K_M.gguf", "m-imatrix-Q6_K.gguf"),
        ("a/b:q8", Model, "m-q8-00001-of-00002.cmf m-q8-00002-of-00002.cmf", "m-q4.cmf"),
        ("a/b:Q8_0", Need::Drafter, "mtp-m-Q8_0.gguf", "m-Q8_0.gguf m-Q4_0.gguf mtp-m-Q4_0.gguf"),
        ("a/b", Need::Drafter, "MTP/mtp-m-Q8_0.gguf", "m-UD-Q4_K_M.gguf MTP/mtp-m-BF16.gguf"),
        ("a/b", Need::Projector, "mmproj-F16.gguf", "m-Q4_K_M.gguf mmproj-BF16.gguf"),
        ("a/b/mmproj-F32.gguf", Need::Projector, "mmproj-F32.gguf", "m.gguf mmproj-F16.gguf"),
        ("a/b", Autoencoder, &nested, "unet/config.json vae/diffusion.fp16.safetensors"),
        ("a/b", Autoencoder, &top, "sdxl_vae.safetensors"),
        ("a/b", Autoencoder, "ae.safetensors", "README.md"),
        ("a/b/x/ae.safetensors", Autoencoder, "x/config.json x/ae.safetensors", "config.json"),
        ("a/b", Adapter, "adapter_config.json adapter_model.safetensors", "tokenizer.json"),
        ("a/b", Adapter, "sql-f16.gguf", "README.md"),
        ("a/b/last/adapter_model.safetensors", Adapter, peft, "adapter_config.json"),
    ] {
        let files = Vec::from_iter(others.split(' ').chain(chosen.split(' ')).map(String::from));
        let selection = Id::parse(id, MIRROR).unwrap().select(&files, need).unwrap();
        assert_eq!(selection.files.join(" "), chosen, "{id}");
    }
}

#[test]
fn the_token_and_the_cache_are_found_where_huggingface_hub_finds_them() {
    let folder = tempfile::tempdir().unwrap();
    let home = folder.path().display();
    for (name, text) in [("token", "\u{feff}saved\r\n"), ("other", "named\n"), ("empty", "\n")] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    for (variables, token) in [
        ("HF_TOKEN=new;HUGGING_FACE_HUB_TOKEN=old", Some("new")),
        ("HF_TOKEN=;HUGGING_FACE_HUB_TOKEN=old", Some("old")),
        ("HF_TOKEN= ", Some("saved")),
        (&format!("HF_TOKEN_PATH={home}/other"), Some("named")),
        (&format!("HF_TOKEN_PATH={home}/empty"), None),
        ("HF_TOKEN=new;HF_HUB_DISABLE_IMPLICIT_TOKEN=1", None),
    ] {
        let found = settings(&format!("HF_HOME={home};{variables}")).token;
        assert_eq!(found.as_deref(), token, "{variables}");
    }
    for (variables, cache) in [
        ("HF_HOME=a;HF_HUB_CACHE=b;HUGGINGFACE_HUB_CACHE=c", "b".into()),
        ("HF_HOME=a;HUGGINGFACE_HUB_CACHE=c", "c".into()),
        ("XDG_CACHE_HOME=x", "x/huggingface/hub".into()),
        ("HF_HOME=~/a", std::env::home_dir().unwrap().join("a/hub")),
    ] {
        assert_eq!(settings(&format!("HF_TOKEN=t;{variables}")).cache, cache);
    }
    assert!(settings("HF_TOKEN=t;TRANSFORMERS_OFFLINE=True").offline);
}

#[test]
fn proxies_are_chosen_as_httpx_chooses_them() {
    let proxy = |variables: &str| {
        let proxies = settings(&format!("HF_TOKEN=t;{variables}")).proxies;
        let proxy = proxies.for_url(&"https://hub.example.com/a".parse().unwrap());
        proxy.map(|proxy| proxy.map(|proxy| proxy.host().to_owned()))
    };
    for (variables, host) in [
        ("HTTP_PROXY=http://a:1", None),
        ("ALL_PROXY=socks5://a:1;HTTPS_PROXY=b:1", Some("b")),
        ("https_proxy=http://a:1;HTTPS_PROXY=http://b:1", Some("a")),
        ("all_proxy=http://a:1", Some("a")),
        ("all_proxy=a:1;no_proxy=localhost, Example.com", None),
        ("all_proxy=a:1;NO_PROXY=.example.com", None),
        ("all_proxy=a:1;NO_PROXY=hub.example.com:443", None),
        ("all_proxy=a:1;NO_PROXY=*", None),
        ("all_proxy=a:1;NO_PROXY=ample.com,.hub.example.com,example.com:80", Some("a")),
    ] {
        assert_eq!(proxy(variables).unwrap().as_deref(), host, "{variables}");
    }
    assert!(proxy("ALL_PROXY=socks5://a:1").unwrap_err().to_string().contains("SOCKS"));
}
