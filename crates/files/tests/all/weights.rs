use quantmill_files::{ModelFiles, Weights};

use crate::assert_refused;
use crate::writer::{GgufWriter, checkpoint, floats, put, safetensors};

fn values(weights: &Weights, name: &str) -> Vec<u16> {
    let stored = weights.get(name).expect(name);
    stored.read().unwrap().decode().iter().map(|&value| value as u16).collect()
}

#[test]
fn only_interleaving_architectures_have_their_query_and_key_heads_reordered() {
    let folder = checkpoint();
    let kept = [0, 1, 2, 3, 4, 5, 6, 7];
    for (architecture, queries, keys) in
        [("llama", [0, 2, 1, 3, 4, 6, 5, 7], [0, 2, 4, 6, 1, 3, 5, 7]), ("qwen2", kept, kept)]
    {
        let writer = GgufWriter::new(architecture)
            .count("llama.attention.head_count", 2)
            .count("llama.attention.head_count_kv", 1)
            .tensor("blk.0.attn_q.weight", 0, &[1, 8], &floats(kept))
            .tensor("blk.0.attn_k.bias", 0, &[8], &floats(kept))
            .tensor("blk.0.attn_v.weight", 0, &[1, 8], &floats(kept));
        let path = put(folder.path(), "model.gguf", writer.bytes());
        let weights = ModelFiles::open(&path).unwrap().weights().unwrap();
        assert_eq!(values(&weights, "blk.0.attn_q.weight"), queries);
        assert_eq!(values(&weights, "blk.0.attn_k.bias"), keys);
        assert_eq!(values(&weights, "blk.0.attn_v.weight"), kept);
    }
}

#[test]
fn a_scale_tensor_multiplies_its_nvfp4_weight_and_is_refused_beside_any_other() {
    let folder = checkpoint();
    // Factors and codes of 1.0, for two experts of one block.
    let ones = [[0x38; 4].as_slice(), &[0x22; 32]].concat().repeat(2);
    let write = |id, bytes: &[u8]| {
        let writer = GgufWriter::new("qwen3moe")
            .tensor("blk.0.ffn_up_exps.weight", id, &[64, 1, 2], bytes)
            .tensor("blk.0.ffn_up_exps.scale", 0, &[2], &floats([3, 5]))
            .tensor("blk.0.ffn_up_exps.input_scale", 0, &[2], &floats([7, 7]));
        put(folder.path(), &format!("{id}.gguf"), writer.bytes())
    };
    let weights = ModelFiles::open(&write(40, &ones)).unwrap().weights().unwrap();
    assert_eq!(values(&weights, "blk.0.ffn_up_exps.weight"), [[3; 64], [5; 64]].concat());
    assert_eq!(weights.remaining().count(), 1);
    assert_refused(&write(0, &floats(0..128)), &["`blk.0.ffn_up_exps.scale`", "in NVFP4"]);
}

#[test]
fn separate_experts_are_stacked_by_number_and_a_gap_is_refused() {
    let folder = checkpoint();
    let write = |experts: &[u16]| {
        let name = |expert| format!("model.layers.3.block_sparse_moe.experts.{expert}.w3.weight");
        let names: Vec<_> = experts.iter().map(name).collect();
        let tensors =
            names.iter().zip(experts).map(|(name, &id)| (&**name, &[1, 1][..], floats([id])));
        put(folder.path(), "model.safetensors", safetensors(&tensors.collect::<Vec<_>>()))
    };
    let weights = ModelFiles::open(&write(&[0, 1, 10, 2, 3, 4, 5, 6, 7, 8, 9])).unwrap().weights();
    assert_eq!(values(&weights.unwrap(), "blk.3.ffn_up_exps.weight"), Vec::from_iter(0..11));
    assert_refused(&write(&[0, 2]), &["experts.2.w3", "expert 1 is missing"]);
}

#[test]
fn joined_gate_and_up_stacks_are_parted() {
    let folder = checkpoint();
    let name = "model.layers.0.block_sparse_moe.input_linear.weight";
    put(folder.path(), "model.safetensors", safetensors(&[(name, &[2, 4, 1], floats(0..8))]));
    let weights = ModelFiles::open(folder.path()).unwrap().weights().unwrap();
    assert_eq!(values(&weights, "blk.0.ffn_gate_exps.weight"), [0, 1, 4, 5]);
    assert_eq!(values(&weights, "blk.0.ffn_up_exps.weight"), [2, 3, 6, 7]);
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
    let weights = ModelFiles::open(&path).unwrap().weights().unwrap();
    let before = values(&weights, "a");
    assert!(resident_kib() >= 16 << 10);
    weights.get("a").unwrap().release();
    assert!(resident_kib() < 1 << 10);
    assert!(values(&weights, "a") == before);
}
