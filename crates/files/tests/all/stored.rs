//! The rearrangements that a tensor can get as it is read.

use quantmill_files::{Gguf, StoredTensor};

use crate::tensors;
use crate::writer::{GgufWriter, checkpoint, floats, put, safetensors};

fn values(stored: &StoredTensor) -> Vec<u16> {
    stored.read().unwrap().decode().iter().map(|&value| value as u16).collect()
}

#[test]
fn rows_and_columns_are_selected_and_transposed_in_each_matrix() {
    let folder = checkpoint();
    put(folder.path(), "model.safetensors", safetensors(&[("a", &[2, 4, 2], floats(0..16))]));
    let stored = tensors(folder.path()).unwrap().remove(0);
    let twice = stored.transposed().and_then(|it| it.select_columns(4, &[3, 0]));
    for (rearranged, shape, expected) in [
        (stored.select_rows(2, &[1]), "2x2x2", [4, 5, 6, 7, 12, 13, 14, 15]),
        (stored.select_rows(4, &[2, 0]), "2x2x2", [4, 5, 0, 1, 12, 13, 8, 9]),
        (stored.select_columns(2, &[1]), "2x4x1", [1, 3, 5, 7, 9, 11, 13, 15]),
        (twice, "2x2x2", [6, 0, 7, 1, 14, 8, 15, 9]),
    ] {
        let rearranged = rearranged.unwrap();
        assert_eq!((&*rearranged.shape.to_string(), values(&rearranged)), (shape, expected.into()));
        assert!(!rearranged.is(&stored));
    }
    let error = stored.select_rows(3, &[0]).unwrap_err();
    assert_eq!(error.to_string(), "tensor `a` (2x4x2 in F32) does not divide into 3 parts");
}

#[test]
fn a_scale_tensor_multiplies_its_nvfp4_weight_and_is_refused_beside_any_other() {
    let folder = checkpoint();
    // Factors and codes of 1.0, for two experts of one block.
    let ones = [[0x38; 4].as_slice(), &[0x22; 32]].concat().repeat(2);
    let scaled =
        |id, bytes: &[u8]| {
            let writer = GgufWriter::new("qwen3moe")
                .tensor("a.weight", id, &[64, 1, 2], bytes)
                .tensor("a.scale", 0, &[2], &floats([3, 5]));
            let file = Gguf::open(&put(folder.path(), &format!("{id}.gguf"), writer.bytes()))?;
            let mut stored = StoredTensor::whole(&file.entries()[0])?;
            stored.set_scales(&file.entries()[1]).map(|()| stored)
        };
    assert_eq!(values(&scaled(40, &ones).unwrap()), [[3; 64], [5; 64]].concat());
    let error = scaled(0, &floats(0..128)).unwrap_err();
    assert_eq!(error.to_string(), "tensor `a.scale` needs `a.weight` in NVFP4 or F8_E4M3");
}

#[test]
#[cfg(target_os = "linux")]
fn released_pages_leave_resident_memory_and_read_the_same_afterwards() {
    let folder = checkpoint();
    let file = safetensors(&[("a", &[4096, 1024], floats(0..1024).repeat(4096))]);
    let path = put(folder.path(), "released.safetensors", file);
    let resident_kib = || -> usize {
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let after = |text: &str, word| text.split_once(word).unwrap().1.to_owned();
        after(&after(&maps, "released.safetensors"), "Rss:")
            .split_whitespace()
            .next()
            .unwrap()
            .parse()
            .unwrap()
    };
    let stored = tensors(&path).unwrap().remove(0);
    let before = values(&stored);
    assert!(resident_kib() >= 16 << 10);
    stored.release();
    assert!(resident_kib() < 1 << 10);
    assert!(values(&stored) == before);
}
