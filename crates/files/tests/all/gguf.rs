use quantmill_files::Gguf;
use tempfile::tempdir;

use crate::assert_refused;
use crate::writer::{GgufWriter, floats, list, put, text};

fn valid_file() -> GgufWriter {
    GgufWriter::new("test")
        .key("names", 9, &[list(8, 2), text("a"), text("é")].concat())
        .tensor("first", 0, &[3], &floats(0..3))
        .tensor("second", 8, &[32, 2], &[7; 68])
}

#[test]
fn versions_2_and_3_are_read_at_their_declared_alignment() {
    let folder = tempdir().unwrap();
    for (version, alignment) in [(2, 32), (3, 32), (3, 8), (3, 256)] {
        let mut writer = GgufWriter::new("test").count("general.alignment", alignment as u32);
        (writer.version, writer.alignment) = (version, alignment);
        let writer = writer.tensor("a", 0, &[3], &floats(0..3)).tensor("b", 8, &[32, 2], &[7; 68]);
        let gguf = Gguf::open(&put(folder.path(), "model.gguf", writer.bytes())).unwrap();
        let [a, b] = gguf.entries() else { panic!("{gguf:?}") };
        assert_eq!((a.bytes(), b.bytes()), (&floats(0..3)[..], &[7; 68][..]));
        assert_eq!((&b.dims[..], b.dtype.to_string().as_str()), (&[2, 32][..], "Q8_0"));
    }
}

#[test]
fn values_are_widened_and_a_file_without_tensors_may_end_unpadded() {
    let writer = GgufWriter::new("test")
        .key("byte", 0, &[200])
        .key("short", 3, &(-2_i16).to_le_bytes())
        .key("long", 10, &7_u64.to_le_bytes())
        .key("double", 12, &0.5_f64.to_le_bytes())
        .key("flags", 9, &[list(7, 2), vec![1, 0]].concat())
        .key("kinds", 9, &[list(1, 2), vec![255, 3]].concat());
    assert!(!writer.bytes().len().is_multiple_of(32));
    let folder = tempdir().unwrap();
    let gguf = Gguf::open(&put(folder.path(), "vocabulary.gguf", writer.bytes())).unwrap();
    let metadata = gguf.metadata();
    assert_eq!(metadata.require::<usize>("byte").unwrap(), 200);
    assert_eq!(metadata.require::<i64>("short").unwrap(), -2);
    assert_eq!(metadata.require::<u32>("long").unwrap(), 7);
    assert_eq!(metadata.require::<f32>("double").unwrap(), 0.5);
    assert_eq!(metadata.require::<&[bool]>("flags").unwrap(), [true, false]);
    assert_eq!(metadata.require::<&[i64]>("kinds").unwrap(), [-1, 3]);
    assert_eq!(metadata.get::<bool>("absent").unwrap(), None);
    let wrong = metadata.get::<usize>("short").unwrap_err().to_string();
    assert!(wrong.contains("-2 for `short`"), "{wrong}");
}

#[test]
fn each_kind_of_bad_file_has_its_own_error() {
    let with_version = |version| {
        let mut writer = valid_file();
        writer.version = version;
        writer.bytes()
    };
    let whole = valid_file().bytes();
    let and_tensor = |type_id, dims: &[u64], len| {
        valid_file()
            .tensor("odd", type_id, dims, &vec![0; len])
            .tensor("z", 0, &[1], &[0; 4])
            .bytes()
    };
    let and_key = |tag, value: &[u8]| valid_file().key("odd", tag, value).bytes();
    let cases: [(Vec<u8>, &[&str]); 22] = [
        (with_version(1), &["version 1"]),
        (with_version(4), &["version 4"]),
        (with_version(3_u32.swap_bytes()), &["big-endian"]),
        (b"version https://git-lfs.github.com/spec/v1\n".into(), &["Git LFS"]),
        (b"\n<!DOCTYPE html>".into(), &["web page", "fetch it again"]),
        (b"PK\x03\x04 a pickled checkpoint".into(), &["no model"]),
        (
            valid_file().tensor(&"n".repeat(513), 0, &[1], &[0; 4]).bytes(),
            &["513 bytes in a", "is 512"],
        ),
        ([&whole[..8], &[0xff; 16]].concat(), &["tensors, and the limit is 1048576"]),
        (vec![], &["has 0 bytes"]),
        (whole[..whole.len() - 1].into(), &["tensor `second`", "cut short"]),
        (valid_file().count("general.alignment", 0).bytes(), &["alignment is 0"]),
        (valid_file().count("names", 1).bytes(), &["`names` twice"]),
        (and_key(9, &list(0, u64::MAX)), &["items in a list, and the limit is 16777216"]),
        (and_key(9, &list(9, 1).repeat(20)), &["nest"]),
        (and_key(8, &u64::MAX.to_le_bytes()), &["its header needs"]),
        (and_key(13, &[]), &["unknown type 13"]),
        (and_tensor(2, &[128], 136), &["`odd`", "72 bytes as Q4_0", "fork"]),
        (and_tensor(8, &[128], 72), &["`odd`", "136 bytes as Q8_0"]),
        (and_tensor(12, &[100], 144), &["`odd`", "blocks of 256"]),
        (and_tensor(0, &[1 << 40, 1 << 40], 4), &["`odd`", "too large"]),
        (and_tensor(15, &[256], 292), &["`odd`", "Q8_K"]),
        (valid_file().tensor("first", 0, &[1], &[0; 4]).bytes(), &["`first` is stored twice"]),
    ];
    let folder = tempdir().unwrap();
    for (bytes, words) in cases {
        assert_refused(&put(folder.path(), "model.gguf", bytes), words);
    }
}

#[test]
fn every_cut_is_refused_and_no_changed_byte_causes_a_panic() {
    let (folder, whole) = (tempdir().unwrap(), valid_file().bytes());
    for at in 0..whole.len() {
        assert_refused(&put(folder.path(), "cut.gguf", &whole[..at]), &["cut short"]);
        for byte in [0, 1, 0x80, 0xff] {
            let mut changed = whole.clone();
            changed[at] = byte;
            let tensors = crate::tensors(&put(folder.path(), "changed.gguf", changed));
            tensors.iter().flatten().for_each(|stored| drop(stored.read().unwrap()));
        }
    }
}

#[test]
fn any_shard_finds_the_others_and_missing_ones_are_named() {
    let folder = tempdir().unwrap();
    let name = |shard: u32| format!("m-0000{}-of-00003.gguf", shard + 1);
    let paths = [0, 1, 2].map(|shard| {
        let writer = GgufWriter::new("test").count("split.no", shard).count("split.count", 3);
        let writer = writer.count("split.tensors.count", 3).count("from", shard);
        put(folder.path(), &name(shard), writer.tensor(&name(shard), 0, &[1], &[0; 4]).bytes())
    });
    for path in &paths {
        let gguf = Gguf::open(path).unwrap();
        assert_eq!((gguf.entries().len(), gguf.metadata().require("from").ok()), (3, Some(0_u32)));
    }
    std::fs::copy(&paths[0], &paths[2]).unwrap();
    assert_refused(&paths[1], &["not shard 3"]);
    let renamed = folder.path().join("renamed.gguf");
    std::fs::rename(&paths[0], &renamed).unwrap();
    std::fs::remove_file(&paths[2]).unwrap();
    assert_refused(&paths[1], &["missing", &name(0), &name(2)]);
    assert_refused(&renamed, &["NAME-00001-of-00003.gguf"]);
}
