use std::fs;

use quantmill_files::Checkpoint;

use crate::assert_refused;
use crate::writer::{checkpoint, floats, put, safetensors, with_header};

const ONE_BYTE: &str = r#"{"dtype":"U8","shape":[1],"data_offsets":[0,1]}"#;

#[test]
fn unaligned_data_is_read() {
    let folder = checkpoint();
    put(folder.path(), "model.safetensors", safetensors(&[("a", &[2, 2], floats(1..5))]));
    let files = quantmill_files::ModelFiles::open(folder.path()).unwrap();
    assert!(!files.entries()[0].bytes().as_ptr().cast::<f32>().is_aligned());
    assert_eq!(files.entries()[0].decode().unwrap(), [1.0, 2.0, 3.0, 4.0]);
}

#[test]
fn each_kind_of_bad_file_has_its_own_error() {
    let listing = |dtype, shape, offsets| {
        let header =
            format!(r#"{{"a":{{"dtype":"{dtype}","shape":{shape},"data_offsets":{offsets}}}}}"#);
        with_header(&header, &[0; 8])
    };
    let cases: [(Vec<u8>, &[&str]); 12] = [
        (b"version https://git-lfs.github.com/spec/v1\n".into(), &["Git LFS"]),
        (b"PK\x03\x04 a pickled checkpoint".into(), &["no model"]),
        ([&[0xff; 8][..], b"{}"].concat(), &["its header needs"]),
        (vec![], &["has 0 bytes", "cut short"]),
        (
            [&(1_u64 << 25).to_le_bytes()[..], &vec![b'{'; 1 << 25]].concat(),
            &["JSON, and the limit is"],
        ),
        (with_header(&format!(r#"{{"a":{ONE_BYTE},"b":{ONE_BYTE}}}"#), &[0]), &["overlap"]),
        (with_header("{\"a\"", &[]), &["not JSON"]),
        (listing("F32", "[4]", "[0,16]"), &["tensor `a`", "cut short"]),
        (listing("F32", "[3]", "[0,8]"), &["`a`", "8 bytes do not hold [3] of F32"]),
        (listing("F32", "[2]", "[8,0]"), &["`a`", "ends before it starts"]),
        (listing("F32", "[4294967296,4294967296]", "[0,0]"), &["`a`", "too large"]),
        (listing("F8_E8M0", "[8]", "[0,8]"), &["`a`", "F8_E8M0"]),
    ];
    let folder = checkpoint();
    for (bytes, words) in cases {
        assert_refused(&put(folder.path(), "model.safetensors", bytes), words);
    }
}

#[test]
fn shards_are_found_with_or_without_an_index_and_missing_ones_are_named() {
    let folder = checkpoint();
    let names = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
    let paths =
        names.map(|name| put(folder.path(), name, safetensors(&[(name, &[1], floats([1]))])));
    let count = |path| Checkpoint::open(path).unwrap().entries().len();
    assert_eq!([folder.path(), &paths[0], &paths[1]].map(count), [2; 3]);

    put(folder.path(), "consolidated.safetensors", safetensors(&[]));
    assert_refused(folder.path(), &["an index"]);
    let index = serde_json::json!({ "weight_map": { "a": names[0], "b": names[1] } });
    put(folder.path(), "model.safetensors.index.json", index.to_string());
    assert_eq!(count(folder.path()), 2);

    fs::remove_file(&paths[1]).unwrap();
    assert_refused(folder.path(), &["missing", names[1]]);
    assert_refused(&paths[0], &["missing", names[1]]);
    put(
        folder.path(),
        "model.safetensors.index.json",
        r#"{"weight_map":{"a":"../a.safetensors"}}"#,
    );
    assert_refused(folder.path(), &["outside its folder"]);
}

#[test]
fn an_index_that_lists_none_of_the_shards_beside_it_is_stale() {
    let folder = checkpoint();
    let index = serde_json::json!({ "weight_map": { "a": "model-00001-of-00005.safetensors" } });
    put(folder.path(), "model.safetensors.index.json", index.to_string());
    assert_refused(folder.path(), &["missing", "model-00001-of-00005"]);
    let names = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
    let add = |name| put(folder.path(), name, safetensors(&[(name, &[1], floats([1]))]));
    add(names[0]);
    assert_refused(folder.path(), &["missing", names[1]]);
    add(names[1]);
    put(folder.path(), &format!("._{}", names[0]), "what macOS puts beside a file");
    assert_eq!(Checkpoint::open(folder.path()).unwrap().entries().len(), 2);
}

#[test]
fn an_index_may_add_files_to_a_whole_one() {
    let folder = checkpoint();
    let names = ["model.safetensors", "model_visual.safetensors"];
    for name in names {
        put(folder.path(), name, safetensors(&[(name, &[1], floats([1]))]));
    }
    for (first, count) in [(names[0], 2), ("model-00001-of-00002.safetensors", 1)] {
        let index = serde_json::json!({ "weight_map": { "a": first, "b": names[1] } });
        put(folder.path(), "model.safetensors.index.json", index.to_string());
        assert_eq!(Checkpoint::open(folder.path()).unwrap().entries().len(), count);
    }
}

#[test]
fn shards_may_be_numbered_from_zero_as_those_of_gpt_oss_are() {
    let folder = checkpoint();
    let paths = [0, 1, 2].map(|index| {
        let name = format!("model-0000{index}-of-00002.safetensors");
        put(folder.path(), &name, safetensors(&[(&name, &[1], floats([1]))]))
    });
    let count = |path| Checkpoint::open(path).unwrap().entries().len();
    assert_eq!([folder.path(), &paths[0], &paths[2]].map(count), [3; 3]);
}

#[test]
fn a_folder_without_weights_or_configuration_says_so() {
    let folder = tempfile::tempdir().unwrap();
    assert_refused(folder.path(), &["lacks a safetensors file"]);
    put(folder.path(), "model.safetensors", safetensors(&[]));
    assert_refused(folder.path(), &["lacks config.json"]);
    put(folder.path(), "config.json", "{");
    assert_refused(folder.path(), &["config.json", "damaged"]);
}
