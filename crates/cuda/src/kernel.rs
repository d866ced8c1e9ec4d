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
    "common.cuh" "barrier.cuh" "wgmma.cuh" "decode.cuh" "weights.cuh" "batch.cuh" "transfer.cu"
    "embed.cu" "norm.cu" "finish.cuh" "finish.cu" "select_outputs.cu"
    "linear.cuh" "matvec.cuh" "matvec.cu" "prepare.cu"
    "matmul.cuh" "matmul_wgmma.cu" "matmul_mma.cu" "matmul_exact.cu"
    "low_rank.cuh" "shrink.cu" "expand.cu"
    "attention.cuh" "flash.cuh" "cache_write.cu"
    "attention_decode.cu" "prefill.cuh" "attention_wgmma.cu" "attention_mma.cu" "attention_exact.cu"
    "route.cu" "sort_picks.cu" "matvec_experts.cu" "mix.cu"
    "image.cuh" "image_map.cu" "moments.cu" "statistics.cu" "pack_image.cu" "softmax.cu"
    "convolution.cuh" "convolution_job.cuh"
    "convolution_wgmma.cu" "convolution_mma.cu" "convolution_exact.cu"
    "logits.cuh" "process_logits.cu" "rank.cu" "log_prob.cu"
    "sampling.cuh" "summarise.cu" "sample.cu"
}

/// Everything that decides a kernel's machine code, but for the card.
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

    /// Spells out the product of kernels/wgmma.cuh for an operand B with this many columns. The
    /// instruction names each of its sums as an operand.
    pub fn wgmma(self, columns: usize, transposed: bool) -> Self {
        let (name, sums) = (if transposed { "WGMMA_TRANSPOSED" } else { "WGMMA" }, columns / 2);
        let list = |range: Range<usize>, item: fn(usize) -> String| {
            range.map(item).collect::<Vec<_>>().join(", ")
        };
        let [d, a, b] = [0..sums, sums..sums + 4, sums + 4..sums + 6]
            .map(|range| list(range, |i| format!("%{i}")));
        let opcode = format!("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16");
        self.define(
            name,
            format!("\"{opcode} {{{d}}}, {{{a}}}, {b}, 1, 1, {};\"", u8::from(transposed)),
        )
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
        format!(
            "#define OVERLAP {overlap}\n#define HOPPER {hopper}\n{constants}#include \"{name}.cu\"\n\
             static_assert(sizeof(Args) == {args_bytes}, \"the host has other arguments\");\n"
        )
    }
}
