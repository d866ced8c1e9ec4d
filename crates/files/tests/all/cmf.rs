//! CMF's container and its rarer encodings. The tests of the `quantmill` crate check the common
//! encodings against files that cortiq wrote.

use quantmill_files::{Cmf, ModelFiles};
use serde_json::json;
use tempfile::tempdir;

use crate::assert_refused;
use crate::cmf_writer::cmf;
use crate::writer::{floats, put};

#[test]
fn rarer_encodings_are_rewritten_without_loss() {
    let (half, two) = ([0x00, 0x38], [0x00, 0x40]);
    let signs = |at: usize| if at % 8 == 1 { 1.0 } else { -1.0 };
    // The first row of vbit_ro has 8 bits and its highest field; the second has 3 bits: 111, 000...
    let starts = [0_u32, 32, 44].map(u32::to_le_bytes).concat();
    let vbit = [
        &[8, 3][..],
        &half,
        &two,
        &starts,
        &[255; 32],
        &[0b1110_0011, 0b1000_1110, 0b0011_1000].repeat(4),
    ]
    .concat();
    let cases: [(u8, &[u32], _, Vec<f32>); 3] = [
        (
            20,
            &[2, 128],
            [&[0b10; 32][..], &half, &two].concat(),
            (0..256).map(|at| signs(at) * [0.5, 2.0][at / 128]).collect(),
        ),
        (21, &[1, 32], [&[0xa7; 16][..], &[128]].concat(), [12.0, -2.0].repeat(16)),
        (10, &[2, 32], vbit, [[64.0; 32].to_vec(), [8.0, -6.0].repeat(16)].concat()),
    ];
    let folder = tempdir().unwrap();
    for (id, dims, payload, expected) in cases {
        let path = put(folder.path(), "model.cmf", cmf(1, &json!({}), &[("a", id, dims, payload)]));
        assert_eq!(Cmf::open(&path).unwrap().entries()[0].decode().unwrap(), expected, "id {id}");
    }
}

#[test]
fn what_is_exotic_or_damaged_is_refused_by_name() {
    let one = |id, dims: &[u32], len| cmf(1, &json!({}), &[("a", id, dims, vec![0; len])]);
    let cases: [(Vec<u8>, &[&str]); 8] = [
        (cmf(1 << 7, &json!({}), &[]), &["rotated weight basis", "bit 7"]),
        (cmf(1 << 6, &json!({}), &[]), &["a skill without its base"]),
        (cmf(1 << 20, &json!({}), &[]), &["bit 20"]),
        (one(19, &[8, 8], 64), &["`a`", "blr"]),
        (one(77, &[8, 8], 64), &["`a`", "id 77"]),
        (one(11, &[2, 32], 35), &["`a` needs 36 bytes as q4t"]),
        (one(12, &[2, 40], 15), &["`a` cannot be [2, 40]"]),
        (one(10, &[1, 32], 40), &["`a` has bad widths"]),
    ];
    let folder = tempdir().unwrap();
    for (bytes, words) in cases {
        assert_refused(&put(folder.path(), "model.cmf", bytes), words);
    }
    let unhashed = Cmf::open(&put(folder.path(), "model.cmf", one(0, &[3], 12))).unwrap();
    assert!(
        unhashed.verify().unwrap_err().to_string().contains("tensor `a` does not match its hash")
    );
}

#[test]
fn every_cut_is_refused_and_no_changed_byte_causes_a_panic() {
    let tensors = [("a", 12, &[1, 32][..], vec![0; 6]), ("b", 3, &[2, 3], vec![0; 10])];
    let (folder, whole) = (tempdir().unwrap(), cmf(1, &json!({}), &tensors));
    for at in 4..whole.len() {
        assert_refused(&put(folder.path(), "cut.cmf", &whole[..at]), &["cut short"]);
        for byte in [0, 10, 0xff] {
            let mut changed = whole.clone();
            changed[at] = byte;
            let tensors = crate::tensors(&put(folder.path(), "changed.cmf", changed));
            tensors.iter().flatten().for_each(|stored| drop(stored.read().unwrap()));
        }
    }
}

#[test]
fn shards_are_merged_and_a_skill_replaces_tensors_in_any_of_them() {
    let folder = tempdir().unwrap();
    let shard = |no: u16, name| {
        let header = json!({ "shard": { "no": no, "count": 2 }, "skills": [{ "id": "s" }] });
        let file = cmf(1, &header, &[(name, 0, &[1], floats([no]))]);
        put(folder.path(), &format!("m-0000{no}-of-00002.cmf"), file)
    };
    let [first, second] = [shard(1, "skill.s.a"), shard(2, "a")];
    let files = ModelFiles::open(&second).unwrap();
    let value = |skill| files.entries_with(skill).map(|entries| entries[0].decode().unwrap());
    assert_eq!((value(None).unwrap(), value(Some("s")).unwrap()), (vec![2.0], vec![1.0]));
    assert_eq!(value(Some("t")).unwrap_err().to_string(), "the model has no skill `t`; it has s");
    std::fs::remove_file(first).unwrap();
    assert_refused(&second, &["missing", "m-00001-of-00002.cmf"]);
}

#[test]
fn a_skill_that_needs_a_mask_is_refused_and_its_base_is_not() {
    let header = json!({ "skills": [{ "id": "s", "input_mask_task": "legal" }] });
    let tensors = [("a", 0, &[1][..], floats([1])), ("skill.s.a", 0, &[1], floats([2]))];
    let folder = tempdir().unwrap();
    let files = ModelFiles::open(&put(folder.path(), "m.cmf", cmf(1, &header, &tensors))).unwrap();
    assert_eq!(files.entries_with(None).unwrap().len(), 1);
    let error = files.entries_with(Some("s")).unwrap_err().to_string();
    assert!(error.contains("the mask `legal` for its skill `s`"), "{error}");
}
