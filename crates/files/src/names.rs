//! What the tensors of a decoder are called. GGUF's names are the ones that models use.

/// What a file's tensor is to the model.
#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    /// All of the named tensor.
    Whole(String),
    /// One matrix of the named stack.
    Expert(String, usize),
    /// Both named stacks: each expert's gate rows, then its up rows.
    GateAndUp([String; 2]),
    /// A scale for each matrix of the named tensor.
    Scales(String),
    /// A buffer that can be computed from the configuration, or a hint for rounding activations.
    Redundant,
}

const OUTER: &[(&str, &str)] =
    &[("model.embed_tokens", "token_embd"), ("model.norm", "output_norm"), ("lm_head", "output")];

/// Within a layer, once `block_sparse_moe` has become `mlp`.
const INNER: &[(&str, &str)] = &[
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.router", "ffn_gate_inp"),
    ("mlp.router.layer", "ffn_gate_inp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("mlp.expert_bias", "exp_probs_b"),
    ("mlp.input_linear", "ffn_gate_up_exps"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("mlp.output_linear", "ffn_down_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
];

/// Within one expert.
const EXPERT: &[(&str, &str)] = &[
    ("gate_proj", "ffn_gate"),
    ("up_proj", "ffn_up"),
    ("down_proj", "ffn_down"),
    ("w1", "ffn_gate"),
    ("w3", "ffn_up"),
    ("w2", "ffn_down"),
];

/// The role of a checkpoint's tensor. An unknown name stays as it is, for the model to refuse.
pub fn in_checkpoint(name: &str) -> Role {
    if name.ends_with("rotary_emb.inv_freq") {
        return Role::Redundant;
    }
    in_gguf(translate(name).as_deref().unwrap_or(name))
}

/// The role of a GGUF file's tensor.
pub fn in_gguf(name: &str) -> Role {
    match name.split('.').collect::<Vec<_>>()[..] {
        ["blk", layer, "ffn_gate_up_exps", "weight"] => Role::GateAndUp(
            ["gate", "up"].map(|half| format!("blk.{layer}.ffn_{half}_exps.weight")),
        ),
        ["blk", layer, part, expert, "weight"] => match expert.parse() {
            Ok(expert) => Role::Expert(format!("blk.{layer}.{part}_exps.weight"), expert),
            Err(_) => Role::Whole(name.into()),
        },
        [ref module @ .., "scale"] => Role::Scales(format!("{}.weight", module.join("."))),
        [.., "input_scale"] => Role::Redundant,
        _ => Role::Whole(name.into()),
    }
}

/// What a checkpoint calls a tensor, or one expert of a stack.
#[cfg(feature = "cmf")]
pub fn for_checkpoint(name: &str, expert: usize) -> String {
    let back = |table: &[(&'static str, &str)], part| {
        table.iter().find(|row| row.1 == part).map(|row| row.0)
    };
    let translated = match name.split('.').collect::<Vec<_>>()[..] {
        [part, field] => back(OUTER, part).map(|module| format!("{module}.{field}")),
        ["blk", layer, "exp_probs_b", _] => Some(format!("model.layers.{layer}.mlp.expert_bias")),
        ["blk", layer, part, field] => match part.strip_suffix("_exps") {
            Some(part) => back(EXPERT, part).map(|module| format!("mlp.experts.{expert}.{module}")),
            None => back(INNER, part).map(String::from),
        }
        .map(|module| format!("model.layers.{layer}.{module}.{field}")),
        _ => None,
    };
    translated.unwrap_or(name.into())
}

fn translate(name: &str) -> Option<String> {
    let (module, field) = match name.rsplit_once('.')? {
        (module, field @ ("weight" | "bias")) => (module, field),
        (_, "expert_bias") => (name, "bias"),
        _ => (name, "weight"),
    };
    let Some(layered) = module.strip_prefix("model.layers.") else {
        return Some(format!("{}.{field}", look_up(OUTER, module)?));
    };
    let (layer, inner) = layered.split_once('.')?;
    let inner = inner.replacen("block_sparse_moe.", "mlp.", 1);
    if let Some(part) = look_up(INNER, &inner) {
        return Some(format!("blk.{layer}.{part}.{field}"));
    }
    let (expert, part) = inner.strip_prefix("mlp.experts.")?.split_once('.')?;
    Some(format!("blk.{layer}.{}.{expert}.{field}", look_up(EXPERT, part)?))
}

fn look_up(table: &[(&str, &'static str)], name: &str) -> Option<&'static str> {
    table.iter().find(|row| row.0 == name).map(|row| row.1)
}
