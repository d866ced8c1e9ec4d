//! LoRA adapters. One launch before a GEMM shrinks its input to the rank, and the GEMM kernel
//! itself expands the result and adds the delta.

use quantmill_graph::{Lora, NO_ADAPTER, Result};

use super::gemm::{Gemm, GemmWeight, LoraFactors};
use super::{Lowering, THREADS};
use crate::launch::Launch;
use crate::shader::Constants;

/// With many rows, a workgroup takes this many GEMM rows by this many rows of `down`.
const TILE: [usize; 2] = [4, Lora::RANK_STEP];

/// The most quads that a thread loads at once, when a workgroup has one row of `down`, and the
/// same with a tile.
const MAX_TURNS: usize = 4;
const TILE_TURNS: usize = 2;

/// A record starts with a quad for its LoRA index.
const HEADER_WORDS: usize = 4;

impl Gemm<'_> {
    /// The length of a GEMM row's record: its LoRA index, then its shrunk input for every weight.
    fn record_words(&self) -> usize {
        HEADER_WORDS + self.loras.iter().map(|lora| lora.rank).sum::<usize>()
    }
}

impl GemmWeight {
    /// The constants of `lora_expand.wgsl` for this weight.
    pub fn lora_constants(&self) -> Constants {
        let [own, up] = (self.loras.each_ref())
            .map(|lora| lora.as_ref().map_or((0, 0), |lora| (lora.rank, lora.shrunk_at)));
        (Constants::default().with("RANK", own.0).with("SHRUNK_AT", own.1))
            .with("UP_RANK", up.0)
            .with("UP_SHRUNK_AT", up.1)
    }

    pub fn bind_loras(&self, launch: Launch, index: usize) -> Launch {
        let [own, up] = self.loras.each_ref().map(|lora| lora.as_ref().map(|lora| &lora.up));
        launch.bind_some(format!("factors{index}"), own).bind_some("up_factors", up)
    }
}

impl Lowering<'_> {
    /// Adds one weight's LoRA factors to a GEMM, unless no row of the batch has an adapter.
    pub(super) fn add_lora(
        &self,
        gemm: &mut Gemm,
        lora: Option<&Lora>,
    ) -> Result<Option<LoraFactors>> {
        let Some(Lora { down, up, rank }) = lora.filter(|_| self.bucket.has_adapters) else {
            return Ok(None);
        };
        let (down, up) = (self.device.buffer_of(down)?, self.device.buffer_of(up)?);
        gemm.loras.push(LoraFactors { down, up, rank: *rank, shrunk_at: gemm.record_words() });
        Ok(gemm.loras.last().cloned())
    }

    /// Launches the shrink, which writes each GEMM row's record, if the GEMM has LoRA factors.
    /// Unless it `normalises`, it leaves the norm's 1 / RMS to the GEMM.
    pub(super) fn shrink(&mut self, gemm: &Gemm, normalises: bool) -> Result<()> {
        if gemm.loras.is_empty() {
            return Ok(());
        }
        let top_k = gemm.top_k();
        let (gemm_rows, quads) = (self.rows * top_k, gemm.columns.div_ceil(4));
        // With few rows the kernel is latency-bound, so it uses many workgroups. With many, larger
        // tiles reuse their loads.
        let ([own_rows, own_vectors], threads, turns) = match self.decodes() {
            true => {
                let threads = quads.next_power_of_two().clamp(64, self.max_threads());
                ([1; 2], threads, quads.div_ceil(threads).min(MAX_TURNS))
            }
            false => (TILE, (quads / 8).next_power_of_two().clamp(64, THREADS), TILE_TURNS),
        };
        let mut launch = self.with_input_of(self.reducing("lora_shrink", threads), gemm)?;
        let mut list = vec![];
        for (index, lora) in gemm.loras.iter().enumerate() {
            launch = launch.bind(format!("down{index}"), &lora.down);
            list.push(
                Constants::default().with("RANK", lora.rank).with("SHRUNK_AT", lora.shrunk_at),
            );
        }
        let normalises = normalises && gemm.norm.is_some();
        let vectors = gemm.record_words() - HEADER_WORDS;
        let launch = (self.with_shrunk(launch, gemm)?.with("LORA", list))
            .with("NORMALISES", normalises)
            .with("MOST_SUBGROUPS", threads.div_ceil(self.device.narrowest_subgroup))
            .with("SUMS", own_rows * (own_vectors + usize::from(normalises)))
            .with("HEADER_WORDS", HEADER_WORDS)
            .with("OWN_ROWS", own_rows)
            .with("OWN_VECTORS", own_vectors)
            .with("TURNS", turns)
            .with("SPARE_ROWS", !self.has_few_rows() || own_rows > 1)
            .with("ROUTED", gemm.routed.is_some())
            .with("STACK", gemm.weights[0].weight.shape.stack)
            .with("TOP_K", top_k)
            .with("GEMM_ROWS_PER_INPUT", gemm.readers_per_input())
            .bind_some("experts", gemm.routed.and_then(|routed| routed.experts))
            .groups(gemm_rows.div_ceil(own_rows) * vectors / own_vectors);
        let floats = vectors * gemm.columns;
        self.push(launch.work(
            format_args!("{vectors} x {}", gemm.columns),
            4 * floats,
            2 * floats * gemm_rows,
        ))
    }

    /// Fills in `lora_expand.wgsl` for all weights, where `slices` threads share each result.
    pub(super) fn with_expand(
        &mut self,
        launch: Launch,
        gemm: &Gemm,
        slices: usize,
    ) -> Result<Launch> {
        let Some(rank) = gemm.loras.iter().map(|lora| lora.rank).max() else {
            return Ok(launch);
        };
        let loads = rank.div_ceil(slices).min(2 * Lora::RANK_STEP);
        let launch =
            launch.with("ADAPTED", true).with("DELTA_SLICES", slices).with("DELTA_LOADS", loads);
        self.with_shrunk(launch, gemm)
    }

    fn with_shrunk(&mut self, launch: Launch, gemm: &Gemm) -> Result<Launch> {
        let words = self.rows * gemm.top_k() * gemm.record_words();
        Ok((launch.with("RECORD_WORDS", gemm.record_words()))
            .with("NO_ADAPTER", NO_ADAPTER as usize)
            .bind("shrunk", &self.temporary("shrunk inputs", words)?))
    }
}
