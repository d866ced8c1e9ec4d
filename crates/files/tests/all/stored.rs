//! The rearrangements that a tensor can get as it is read.

use quantmill_files::{Gguf, StoredTensor};

use crate::tensors;
use crate::writer::{GgufWriter, checkpoint, floats, put, safetensors};

fn values(stored: &StoredTensor) -> Vec<u16> {
    stored.read().unwrap().decode().iter().map(|&value| value as u16).collect()
}

#[test]
fn interleaved_heads_of_a_matrix_or_a_bias_are_deinterleaved() {
    let folder = checkpoint();
    for (dims, heads, expected) in
        [(&[1, 8][..], 2, [0, 2, 1, 3, 4, 6, 5, 7]), (&[8], 1, [0, 2, 4, 6, 1, 3, 5, 7])]
    {
        let writer = GgufWriter::new("llama").tensor("a", 0, dims, &floats(0..8));
        let mut stored =
            tensors(&put(folder.path(), "model.gguf", writer.bytes())).unwrap().remove(0);
        assert_eq!(values(&stored), Vec::from_iter(0..8));
        stored.mark_interleaved(heads).unwrap();
        assert_eq!(values(&stored), expected);
    }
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
    assert_eq!(error.to_string(), "tensor `a.scale` needs `a.weight` in NVFP4");
}

#[test]
fn fused_gate_and_up_stacks_are_split() {
    let folder = checkpoint();
    put(folder.path(), "model.safetensors", safetensors(&[("a", &[2, 4, 1], floats(0..8))]));
    let both = tensors(folder.path()).unwrap().remove(0);
    assert_eq!(values(&both.half(0).unwrap()), [0, 1, 4, 5]);
    assert_eq!(values(&both.half(1).unwrap()), [2, 3, 6, 7]);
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
