//! The ops with a row for each requested output: logit processing, sampling and
//! log-probabilities.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{LogitEdits, NO_TOKEN, Result, Sampling, TOP_LOG_PROBS_WIDTH, Value};

use super::{Extent, LaunchHeader, Lowering};
use crate::driver::Address;
use crate::kernel::Kernel;

/// The tokens that one block processes.
const LOGIT_SLICE: usize = 4096;
/// The most groups that a row of logits is cut into for sampling.
const GROUPS: usize = 1024;
/// The size of `Summary` in kernels/sampling.cuh.
const SUMMARY_BYTES: usize = 24;
const SUMMARY_WARPS: usize = 8;

/// Mirrors a `LaunchHeader` followed by `Logits` in kernels/logits.cuh.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Source {
    header: LaunchHeader,
    outputs: Address,
    rows: Address,
    width: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    source: Source,
    results: Address,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ProcessLogitsArgs {
    args: Args,
    batch: Address,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SampleArgs {
    source: Source,
    summaries: Address,
    results: Address,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct TopLogProbsArgs {
    source: Source,
    sampled: Address,
    ids: Address,
    log_probs: Address,
}

pub fn process_logits() -> Kernel {
    let kernel = Kernel::new::<ProcessLogitsArgs>("process_logits", 8).define("SLICE", LOGIT_SLICE);
    kernel.define("FORBIDDEN", format!("{:?}f", LogitEdits::FORBIDDEN))
}

/// The two kernels of sampling, in their order.
pub fn sample(vocabulary: usize) -> [Kernel; 2] {
    [("sample_summary", SUMMARY_WARPS), ("sample", GROUPS / 32)].map(|(name, warps)| {
        Kernel::new::<SampleArgs>(name, warps)
            .define("NO_TOKEN", format!("{NO_TOKEN}u"))
            .define("NOISE_RANGE", format!("{:?}f", Sampling::NOISE_RANGE))
            .define("GROUPS", GROUPS)
            .define("LANE_LOGITS", vocabulary.div_ceil(32 * GROUPS))
    })
}

pub fn log_prob() -> Kernel {
    Kernel::new::<Args>("log_prob", 32)
}

pub fn top_log_probs() -> Kernel {
    let kernel = Kernel::new::<TopLogProbsArgs>("top_log_probs", 32)
        .define("NO_TOKEN", format!("{NO_TOKEN}u"));
    kernel.define("TOP_LOG_PROBS_WIDTH", TOP_LOG_PROBS_WIDTH)
}

impl Lowering<'_> {
    pub(super) fn process_logits(
        &mut self,
        logits: Value,
        output: Value,
        extent: Extent,
    ) -> Result<()> {
        let (args, width) = (self.output_args(logits, output, extent)?, self.width(logits));
        let args = ProcessLogitsArgs { args, batch: self.in_batch(0) };
        self.launch(process_logits(), [extent.rows, width.div_ceil(LOGIT_SLICE), 1], args);
        Ok(())
    }

    pub(super) fn sample(&mut self, logits: Value, output: Value, extent: Extent) -> Result<()> {
        let args = SampleArgs {
            source: self.source(logits, extent)?,
            summaries: self.temporary(SUMMARY_BYTES * GROUPS * extent.rows),
            results: self.value(output)?,
        };
        let [summarise, draw] = sample(self.width(logits));
        self.launch(summarise, [extent.rows, GROUPS / SUMMARY_WARPS, 1], args);
        self.launch(draw, [extent.rows, 1, 1], args);
        Ok(())
    }

    pub(super) fn log_prob(&mut self, logits: Value, output: Value, extent: Extent) -> Result<()> {
        let args = self.output_args(logits, output, extent)?;
        self.launch(log_prob(), [extent.rows, 1, 1], args);
        Ok(())
    }

    pub(super) fn top_log_probs(
        &mut self,
        [logits, sampled, ids, log_probs]: [Value; 4],
        extent: Extent,
    ) -> Result<()> {
        let args = TopLogProbsArgs {
            source: self.source(logits, extent)?,
            sampled: self.value(sampled)?,
            ids: self.value(ids)?,
            log_probs: self.value(log_probs)?,
        };
        self.launch(top_log_probs(), [extent.rows, 1, 1], args);
        Ok(())
    }

    fn output_args(&self, input: Value, output: Value, extent: Extent) -> Result<Args> {
        Ok(Args { source: self.source(input, extent)?, results: self.value(output)? })
    }

    fn source(&self, input: Value, extent: Extent) -> Result<Source> {
        Ok(Source {
            header: extent.header,
            outputs: self.in_batch(self.sections().outputs),
            rows: self.value(input)?,
            width: self.width(input) as u64,
        })
    }
}
