//! Translates between the names of tensors in checkpoints and GGUF's, which are the ones that
//! layers use. Each family has its own table.

/// The table of token rows.
pub const EMBEDDING: &str = "token_embd.weight";
/// The matrix that makes logits.
pub const HEAD: &str = "output.weight";

/// Rows of a module's name in a checkpoint and its name in GGUF. `#` stands for a number: the
/// layer's, then the expert's. A name in GGUF that ends in `.T` is stored transposed.
pub type NameTable = &'static [(&'static str, &'static str)];

/// The endings of names in GGUF that take no `.weight` after them.
const COMPLETE_NAMES: [&str; 4] = [".bias", ".scale", ".ssm_a", ".ssm_d"];

/// Where multimodal checkpoints and Nemotron's keep their decoder, and what a plain one calls that place.
const WRAPPERS: [(&str, &str); 4] = [
    ("backbone.", "model."),
    ("model.language_model.", "model."),
    ("model.text_model.", "model."),
    ("language_model.", ""),
];

/// What a file's tensor is to the model.
#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    /// All of the named tensor.
    Whole(String),
    /// The named stack, with each matrix transposed.
    Transposed(String),
    /// One matrix of the named stack.
    Expert(String, usize),
    /// Both named stacks: each expert's gate rows, then its up rows.
    GateAndUp([String; 2]),
    /// The `.scale` of the named module. Unless the model declares that tensor, it has a scale for
    /// each matrix of an NVFP4 or FP8 weight.
    Scales(String),
    /// A buffer that can be computed from the settings, or a hint for rounding activations.
    Redundant,
}

impl Role {
    /// The role of a tensor whose name `tables` translate. An unknown name stays as it is, and is
    /// refused later.
    pub fn translated(tables: &[NameTable], name: &str) -> Self {
        if name.ends_with("rotary_emb.inv_freq") {
            return Self::Redundant;
        }
        let unwrapped = WRAPPERS
            .iter()
            .find_map(|(wrapper, plain)| Some(format!("{plain}{}", name.strip_prefix(wrapper)?)));
        let mut rows = tables.iter().copied().flatten().copied();
        let (module, field) = split_field(unwrapped.as_deref().unwrap_or(name));
        match rows.find_map(|(theirs, ours)| rename(module, theirs, ours)) {
            Some(whole) if COMPLETE_NAMES.iter().any(|it| whole.ends_with(it)) => {
                Self::in_gguf(&whole)
            }
            Some(module) => match module.strip_suffix(".T") {
                Some(module) => Self::Transposed(format!("{module}.{field}")),
                None => Self::in_gguf(&format!("{module}.{field}")),
            },
            None => Self::in_gguf(name),
        }
    }

    /// The role of a GGUF file's tensor.
    pub fn in_gguf(name: &str) -> Self {
        match name.split('.').collect::<Vec<_>>()[..] {
            ["blk", layer, "ffn_gate_up_exps", "weight"] => Self::GateAndUp(
                ["gate", "up"].map(|half| format!("blk.{layer}.ffn_{half}_exps.weight")),
            ),
            ["blk", layer, module, expert, "weight"] => match expert.parse() {
                Ok(expert) => Self::Expert(format!("blk.{layer}.{module}_exps.weight"), expert),
                Err(_) => Self::Whole(name.into()),
            },
            [ref module @ .., "scale"] => Self::Scales(module.join(".")),
            [.., "input_scale"] => Self::Redundant,
            _ => Self::Whole(name.into()),
        }
    }
}

/// What a checkpoint calls a tensor, or one expert of a stack. The first row that fits wins.
pub fn for_checkpoint(tables: &[NameTable], name: &str, expert: usize) -> Option<String> {
    let name = name.replace("_exps.", &format!(".{expert}."));
    let (module, field) = split_field(&name);
    tables.iter().copied().flatten().find_map(|&(theirs, ours)| {
        rename(&name, ours, theirs)
            .or_else(|| Some(format!("{}.{field}", rename(module, ours, theirs)?)))
    })
}

/// A stack of experts is a bare parameter, with no `.weight` after its name.
fn split_field(name: &str) -> (&str, &str) {
    let split = name.rsplit_once('.').filter(|(_, field)| ["weight", "bias"].contains(field));
    split.unwrap_or((name, "weight"))
}

/// If `name` fits the pattern `from`, the pattern `to` with the same numbers.
pub fn rename(name: &str, from: &str, to: &str) -> Option<String> {
    let (mut parts, mut renamed) = (name.split('.'), to.to_owned());
    for expected in from.split('.') {
        match parts.next()? {
            number if expected == "#" && number.parse::<usize>().is_ok() => {
                renamed = renamed.replacen('#', number, 1);
            }
            part if part == expected => {}
            _ => return None,
        }
    }
    parts.next().is_none().then_some(renamed)
}
