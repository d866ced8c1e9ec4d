//! A kernel variant: one file of `kernels/`, with its constants filled in.

use std::fmt::{Display, Write};

use crate::hardware::Hardware;

macro_rules! sources {
    ($($name:literal)*) => {
        /// The name and content of every file in `kernels/`.
        pub const SOURCES: &[(&str, &str)] =
            &[$(($name, include_str!(concat!("../kernels/", $name)))),*];
    };
}

sources! {
    "common.cuh" "barrier.cuh" "wgmma.cuh" "decode.cuh" "weights.cuh" "step.cuh" "transfer.cu"
    "embed.cu" "norm.cu" "finish.cuh" "finish.cu" "select_outputs.cu"
    "linear.cuh" "matvec.cuh" "matvec.cu" "prepare.cu"
    "matmul.cuh" "matmul_wgmma.cu" "matmul_mma.cu" "matmul_exact.cu"
    "low_rank.cuh" "shrink.cu" "expand.cu"
    "attention.cuh" "flash.cuh" "cache_write.cu"
    "attention_decode.cu" "attention_prefill.cu" "attention_exact.cu"
    "route.cu" "sort_picks.cu" "matvec_experts.cu" "mix.cu"
    "picture.cuh" "picture_map.cu" "moments.cu" "statistics.cu" "pack_picture.cu" "softmax.cu"
    "convolution.cuh" "convolution_job.cuh"
    "convolution_wgmma.cu" "convolution_mma.cu" "convolution_exact.cu"
    "logits.cuh" "steer.cu" "sample.cu" "rank.cu" "log_prob.cu"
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
