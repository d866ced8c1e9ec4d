//! A kernel's file and the constants that make one variant of it.

use std::fmt;

/// A value that replaces a name in WGSL.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Constant {
    Flag(bool),
    Count(usize),
    /// The bits of an f32.
    Real(u32),
    /// What `#each` repeats over.
    List(Vec<Constants>),
}

impl From<bool> for Constant {
    fn from(flag: bool) -> Self {
        Self::Flag(flag)
    }
}

impl From<usize> for Constant {
    fn from(count: usize) -> Self {
        Self::Count(count)
    }
}

impl From<f32> for Constant {
    fn from(real: f32) -> Self {
        Self::Real(real.to_bits())
    }
}

impl From<Vec<Constants>> for Constant {
    fn from(list: Vec<Constants>) -> Self {
        Self::List(list)
    }
}

impl fmt::Display for Constant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(flag) => write!(f, "{flag}"),
            Self::Count(count) => write!(f, "{count}u"),
            Self::Real(bits) => write!(f, "({:e}f)", f32::from_bits(*bits)),
            Self::List(list) => write!(f, "{}u", list.len()),
        }
    }
}

/// Constants by name. Of two with one name, the later counts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Constants(Vec<(&'static str, Constant)>);

impl Constants {
    pub fn with(mut self, name: &'static str, value: impl Into<Constant>) -> Self {
        self.0.push((name, value.into()));
        self
    }

    pub fn and(mut self, more: &Self) -> Self {
        self.0.extend_from_slice(&more.0);
        self
    }

    pub fn get(&self, name: &str) -> Option<&Constant> {
        self.0.iter().rev().find(|(known, _)| *known == name).map(|(_, value)| value)
    }
}

/// One variant of a kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shader {
    pub file: &'static str,
    pub constants: Constants,
}

macro_rules! files {
    ($($name:literal)*) => {
        /// The text of a file in `kernels/`.
        pub fn file(name: &str) -> Option<&'static str> {
            match name {
                $($name => Some(include_str!(concat!("kernels/", $name, ".wgsl"))),)*
                _ => None,
            }
        }
    };
}

files! {
    "attention" "attention_decode" "attention_merge" "attention_output" "attention_prefill" "batch"
    "common" "coop_matrix" "delta_net" "delta_net_convolve" "delta_net_decode" "delta_net_norm"
    "delta_net_rows" "delta_net_scan" "dequantise" "elementwise" "embed" "epilogue" "fixed_point"
    "gemm" "group_norm_moments" "group_norm_statistics" "hadamard" "im2col" "image_map" "input"
    "kv_cache" "kv_cache_write" "log_prob" "logits" "lora_expand" "lora_shrink" "matmul"
    "matmul_coop" "matmul_f32" "matvec" "matvec_staged" "pack_image" "pack_input" "packed_input"
    "norm" "process_logits" "quantise_input" "query_blocks" "reduce" "route" "sample" "softmax"
    "attention_f32" "grid" "half_squares" "norm_factor" "panels" "sort_by_expert" "split_k"
    "top_log_probs" "causal_convolution" "mamba_norm" "mamba_scan" "slots" "matvec_products"
    "prefill_queries" "prefill_softmax" "permute_for_experts" "matvec_sums" "staged_layout" "staging"
    "stage_results" "run_bands" "sample_shortlist"
}
