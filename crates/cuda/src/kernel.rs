//! A kernel variant: one file of `kernels/`, with its constants filled in.

use std::fmt::{Display, Write};
use std::ops::Range;

use crate::hardware::Hardware;

macro_rules! sources {
    ($($name:literal)*) => {
        /// The name and content of every file in `kernels/`.
        pub const SOURCES: &[(&str, &str)] =
            &[$(($name, include_str!(concat!("../kernels/", $name)))),*];
    };
}

sources! {
    "attention.cuh" "attention_decode.cu" "attention_exact.cu" "attention_mma.cu"
    "attention_prefill.cuh" "attention_wgmma.cu" "barrier.cuh" "batch.cuh" "chunked.cuh"
    "combine_experts.cu" "common.cuh" "convolution.cuh" "convolution_exact.cu" "convolution_mma.cu"
    "convolution_tile.cuh" "convolution_wgmma.cu" "delta_net.cuh" "delta_net_chunk.cuh"
    "delta_net_chunks.cu" "delta_net_gate.cu" "delta_net_recurrent.cu" "delta_net_scan.cu"
    "dequantise.cuh" "elementwise.cu" "embed.cu" "epilogue.cu" "epilogue.cuh" "flash_attention.cuh"
    "gemm.cuh" "grid.cuh" "group_norm_moments.cu" "group_norm_statistics.cu" "head_linear.cu"
    "image.cuh" "image_map.cu" "kv_cache.cuh" "kv_cache_write.cu" "latent.cuh" "latent_attention.cu"
    "latent_merge.cu" "log_prob.cu" "logits.cuh" "lora.cuh" "lora_expand.cu" "lora_shrink.cu"
    "lora_shrink_mma.cu" "mamba.cuh" "mamba_chunk.cuh" "mamba_chunks.cu" "mamba_recurrent.cu"
    "mamba_scan.cu" "matmul.cuh" "matmul_args.cuh" "matmul_epilogue.cuh" "matmul_exact.cu"
    "matmul_f16.cu" "matmul_fp8.cu" "matmul_mma.cu" "matmul_prepacked.cuh" "matmul_skinny.cu"
    "matmul_wgmma.cu" "matmul_wgmma.cuh" "matvec.cu" "matvec.cuh" "matvec_block.cuh"
    "matvec_experts.cu" "matvec_input.cuh" "matvec_lora.cuh" "move_rows.cu" "norm.cu" "norm.cuh"
    "pack_image.cu" "pack_input.cu" "panel.cuh" "permute.cu" "permute_for_experts.cu" "prepack.cuh"
    "process_logits.cu" "recurrent.cuh" "repack.cu" "route.cu" "route.cuh" "sample.cu"
    "sample_summary.cu" "sampling.cuh" "short_convolution.cu" "softmax.cu" "sort_by_expert.cu"
    "top_log_probs.cu" "transfer.cu" "weights.cuh" "wgmma.cuh"
}

/// The forms of the `wgmma` instruction.
#[derive(Clone, Copy)]
pub enum Wgmma {
    /// Operand A is in registers.
    Plain,
    TransposedB,
    /// Operand A is in shared memory, like B.
    SharedA,
    /// Like `Plain`, for FP8 operands.
    Fp8,
}

/// Everything that determines a kernel's machine code, apart from the card.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// The stem of its `.cu` file.
    pub name: &'static str,
    pub threads: usize,
    constants: String,
    args_bytes: usize,
}

impl Kernel {
    /// A kernel whose `Args` mirrors the `#[repr(C)]` type `A`. Its blocks have `WARPS` warps.
    pub fn new<A>(name: &'static str, warps: usize) -> Self {
        Self { name, threads: 32 * warps, constants: String::new(), args_bytes: size_of::<A>() }
            .define("WARPS", warps)
    }

    /// Adds a `#define`.
    pub fn define(mut self, name: &str, value: impl Display) -> Self {
        // Writing to a string cannot fail.
        let _ = writeln!(self.constants, "#define {name} {value}");
        self
    }

    /// Defines the text of a `wgmma` instruction for kernels/wgmma.cuh, for an operand B with this
    /// many columns. It has to be generated because it lists every accumulator register.
    pub fn wgmma(self, columns: usize, form: Wgmma) -> Self {
        let sums = columns / 2;
        let list = |range: Range<usize>, item: fn(usize) -> String| {
            range.map(item).collect::<Vec<_>>().join(", ")
        };
        let operands = |range| list(range, |i| format!("%{i}"));
        let from_registers =
            || format!("{{{}}}, {}", operands(sums..sums + 4), operands(sums + 4..sums + 6));
        let (name, inputs, transposes) = match form {
            Wgmma::Plain => ("WGMMA", from_registers(), ", 0"),
            Wgmma::TransposedB => ("WGMMA_TRANSPOSED", from_registers(), ", 1"),
            Wgmma::SharedA => ("WGMMA_SHARED", operands(sums..sums + 3), ", 0, 0"),
            Wgmma::Fp8 => ("WGMMA", from_registers(), ""),
        };
        let types =
            if matches!(form, Wgmma::Fp8) { "k32.f32.e4m3.e4m3" } else { "k16.f32.f16.f16" };
        let opcode = format!("wgmma.mma_async.sync.aligned.m64n{columns}{types}");
        let text = format!("\"{opcode} {{{}}}, {inputs}, 1, 1{transposes};\"", operands(0..sums));
        self.define(name, text)
            .define(&format!("{name}_SUMS"), list(0..sums, |i| format!("\"+f\"(d[{i}])")))
    }

    /// The size of its parameter, which compilation checks.
    pub fn args_bytes(&self) -> usize {
        self.args_bytes
    }

    /// What NVRTC compiles, given [`SOURCES`].
    pub fn source(&self, hardware: Hardware) -> String {
        let Self { name, constants, args_bytes, .. } = self;
        let [overlap, hopper] = [hardware.overlap, hardware.wgmma].map(u8::from);
        let grids = crate::grids::definitions(constants);
        format!(
            "{grids}#define OVERLAP {overlap}\n#define HOPPER {hopper}\n{constants}#include \"{name}.cu\"\n\
             static_assert(sizeof(Args) == {args_bytes}, \"the host has other arguments\");\n"
        )
    }
}
