//! A tiny seeded model of each family, for `quantmill check` to hold to the oracle.
//!
//! The cases in `graph` test each op alone. These test the programs that families really build,
//! with their fusion and their KV caches, on a machine that has no model files.

use quantmill_graph::conformance::{Case, Rounding, check_invariance};
use quantmill_graph::{
    self as graph, AttentionLayer, Batch, Bindings, CacheType, Device, KvCache, Limits, OutputRow,
    Phase, Precision, Program, StateSlots,
};
use quantmill_quant::{Format, Packed};
use serde_json::json;

use crate::convention::ValueMap;
use crate::families::{FAMILIES, Family};
use crate::keys::Keys;
use crate::trace::Shapes;
use crate::{Architecture, Declaration, Head, ParameterKind};

const VOCABULARY: usize = 96;
const EXPERTS: usize = 4;
/// A prefill that passes the window and a page, two steps of decoding, one with drafts, and a
/// prefill that is too long for the kernels of small batches.
const STEPS: [usize; 5] = [33, 1, 1, 4, 66];
/// The third step updates its slot in place. The others leave a snapshot, so they can run again.
const SLOTS: [[u32; 2]; 5] = [[0, 1], [1, 0], [0, 0], [0, 1], [1, 0]];
const PAGES: [u32; 4] = [1, 0, 3, 2];

/// The cases `model/FAMILY/fast` and `model/FAMILY/exact`.
pub fn cases() -> Vec<Case> {
    let both = [(Precision::Fast, "fast"), (Precision::Exact, "exact")];
    let of_family = |family: &'static Family| {
        both.map(|(precision, suffix)| {
            let name = format!("model/{}/{suffix}", family.name());
            let run = move |device: &dyn Device, cut| logits(family, precision, device, cut);
            Case::of_rows(name, precision, Rounding::Half, VOCABULARY, run)
        })
    };
    let others = crate::encoder::conformance::cases().into_iter();
    FAMILIES
        .iter()
        .flat_map(of_family)
        .chain(others)
        .chain(crate::vision::conformance::cases())
        .collect()
}

/// What a family needs in place of the common configuration, or beside it.
fn own_settings(family: &Family, top_k: usize) -> serde_json::Value {
    let (linear, sliding, full) = ("linear_attention", "sliding_attention", "full_attention");
    match family.name() {
        "qwen3_next" | "qwen3_5" | "qwen3_5_moe" => json!({
            "layer_types": [linear, linear, full, linear], "head_dim": 256,
            "linear_num_key_heads": 2, "linear_num_value_heads": 4,
        }),
        "gemma3" => json!({ "head_dim": 256 }),
        // This has the options of all sizes at once.
        "gemma4" => json!({
            "layer_types": [sliding, full, sliding, full], "head_dim": 256, "num_kv_shared_layers": 2,
            "attention_k_eq_v": true, "num_global_key_value_heads": 1, "use_double_wide_mlp": true,
            "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY,
            "enable_moe_block": true, "top_k_experts": top_k, "final_logit_softcapping": 30,
        }),
        "ministral3" => json!({ "rope_parameters": {
            "rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32,
            "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.3,
        }}),
        "phi3" => json!({ "head_dim": 96 }),
        "glm4_moe" => json!({ "attention_bias": true, "use_qk_norm": true }),
        "deepseek_v2" | "deepseek_v3" | "glm4_moe_lite" => json!({
            "q_lora_rank": (family.name() != "deepseek_v2").then_some(64),
            "qk_nope_head_dim": 32, "v_head_dim": 48, "first_k_dense_replace": 1,
            "n_group": 2, "topk_group": top_k / 2, "routed_scaling_factor": 1.5,
        }),
        "lfm2" | "lfm2_moe" => json!({ "layer_types": ["conv", "conv", full, "conv"] }),
        "lfm3" => json!({ "layer_types": ["conv", full, "conv", sliding] }),
        "nemotron_h" => json!({
            "layer_types": ["mamba", "moe", full, "mlp"], "mamba_num_heads": 4, "n_groups": 2,
            "moe_shared_expert_intermediate_size": 96, "moe_latent_size": 32,
        }),
        "granitemoehybrid" => json!({
            "layer_types": [linear, linear, full, linear], "shared_intermediate_size": 32,
            "mamba_n_heads": 4, "mamba_d_state": 128,
        }),
        _ => json!({}),
    }
}

/// One configuration serves most families, since each reads only its own keys.
fn tiny(family: &'static Family, precision: Precision) -> graph::Result<(Architecture, Program)> {
    // Rounding could swap two experts whose scores are close, so fast precision selects them all.
    let top_k = if precision == Precision::Fast { EXPERTS } else { 2 };
    let mut config = json!({
        "vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 96,
        "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
        "use_sliding_window": true, "sliding_window": 20,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "full_attention"],
        "num_local_experts": EXPERTS, "num_experts_per_tok": top_k,
        "moe_intermediate_size": 64, "shared_expert_intermediate_size": 32,
        "embedding_multiplier": 3, "attention_multiplier": 0.1, "residual_multiplier": 0.5,
        "logits_scaling": 2,
    });
    for (name, value) in own_settings(family, top_k).as_object().into_iter().flatten() {
        config[name] = value.clone();
    }
    let keys = Keys::of_checkpoint(&config, family.defaults);
    let traced = Architecture::trace(family, family.build, keys, &Shapes::new())
        .and_then(|architecture| Ok((architecture.program(Head::Logits)?, architecture)));
    let (program, architecture) = traced.map_err(|error| graph::Error::Input(error.to_string()))?;
    Ok((architecture, program))
}

pub(crate) fn seeded_weights(
    architecture: &Architecture,
    device: &dyn Device,
) -> graph::Result<Bindings> {
    let mut bindings = Bindings::default();
    for (declared, seed) in architecture.declarations.iter().zip(0..) {
        let (name, packed) =
            (declared.name.clone(), Packed::random(Format::F16, declared.shape, seed)?);
        if declared.kind == ParameterKind::Vector {
            let values = packed.decode().into_iter().map(|it| element(architecture, declared, it));
            bindings.tensors.insert(name, device.upload(&Vec::from_iter(values))?);
        } else {
            bindings.weights.insert(name, device.load(&packed.renamed(&declared.name))?);
        }
    }
    architecture.upload_constants(device, &mut bindings)?;
    Ok(bindings)
}

fn seeded_bindings(
    architecture: &Architecture,
    precision: Precision,
    device: &dyn Device,
) -> graph::Result<Bindings> {
    let mut bindings = seeded_weights(architecture, device)?;
    architecture.allocate_kv_cache(
        device,
        KvCache::element_for(CacheType::F16, precision),
        &vec![PAGES.len(); architecture.body().state_groups().len()],
        2,
        &mut bindings,
    )?;
    Ok(bindings)
}

/// An element of a vector, made from a small random number.
fn element(architecture: &Architecture, declared: &Declaration, random: f32) -> f32 {
    let name = declared.name.as_str();
    let is_key_norm =
        |layer: &&AttentionLayer| layer.key_norm.iter().any(|it| it.weight.name() == Some(name));
    // Gemma 4 leaves the scale of its scores to the key norm's weight.
    let score_scale = (architecture.attention_layers().find(is_key_norm))
        .map_or(1.0, |layer| layer.scale * (layer.heads.dim as f32).sqrt());
    match declared.conversion.values {
        ValueMap::NegatedExp => -(random - 2.0).exp(),
        _ if name.ends_with(".bias") || declared.shape.rows > 1 => random,
        _ if declared.shape.columns == 1 => 1.0 + random / 8.0,
        _ => declared.scale / score_scale * (1.0 + random),
    }
}

/// The logits at every position of one sequence.
fn logits(
    family: &'static Family,
    precision: Precision,
    device: &dyn Device,
    checks_invariance: bool,
) -> graph::Result<Vec<f32>> {
    let (architecture, program) = tiny(family, precision)?;
    let program = program.bind(&seeded_bindings(&architecture, precision, device)?, precision)?;
    let limits = Limits {
        tokens: STEPS[4],
        sequences: 1,
        outputs: STEPS[4],
        images: 0,
        context: STEPS.iter().sum(),
    };
    let mut executable = device.compile(&program, limits)?;
    let (mut logits, mut position) = (vec![], 0);
    for (count, [read, write]) in STEPS.into_iter().zip(SLOTS) {
        let tokens = (position..position + count).map(|at| (7 * at % VOCABULARY) as u32);
        let phase = if count <= graph::MAX_DECODE_ROWS { Phase::Decode } else { Phase::Prefill };
        let mut batch = Batch { phase: Some(phase), ..Batch::default() };
        let rows = batch.push(tokens, position, program.state_groups().iter().map(|_| &PAGES[..]));
        batch.set_slots(StateSlots { read, write });
        batch.outputs.extend(rows.map(|row| OutputRow { row, ..OutputRow::default() }));
        executable.run(&batch, &[])?;
        logits.extend(executable.floats(0));
        if checks_invariance {
            check_invariance(&program, executable.as_mut(), &batch, &[])?;
        }
        position += count;
    }
    Ok(logits)
}
