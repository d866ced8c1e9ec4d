//! GEMMs of a few rows, which are memory-bound.

use quantmill_graph::Result;

use super::gemm::{Gemm, GemmGrid, GemmWeight};
use super::{Lowering, THREADS};
use crate::layout::TILE_ROWS;

/// The most tokens that share one read of the weights.
const MAX_TOKENS: usize = 4;

/// Every workgroup converts the input for itself, so there should be no more than fill a large GPU.
const ENOUGH_GROUPS: usize = 128;

/// The fewest threads that share a row of weights.
const MIN_SLICES: usize = 4;

/// The registers that a thread devotes to loads in flight.
const IN_FLIGHT_WORDS: usize = 12;

impl Lowering<'_> {
    pub(super) fn matvec(&mut self, gemm: &Gemm) -> Result<()> {
        self.shrink(gemm)?;
        self.launches_of(gemm).into_iter().try_for_each(|weights| self.matvec_launch(gemm, weights))
    }

    fn matvec_launch(&mut self, gemm: &Gemm, weights: &[GemmWeight]) -> Result<()> {
        let (routed, top_k) = (gemm.routed, gemm.top_k());
        let routing_weights = routed.and_then(|routed| routed.routing_weights);
        let layouts = || weights.iter().map(|entry| entry.weight.layout);
        let (matrices, slots) = (gemm.matrices(), gemm.rows_each());
        let chunks = slots * weights[0].weight.layout.chunks;
        let inputs = if layouts().any(|layout| layout.has_column_factors()) { matrices } else { 1 };
        let tiles: usize = weights.iter().map(|entry| entry.shard.tiles()).sum();

        let most_threads = self.max_threads();

        // Workgroup memory holds a reduction, and for each token its sums and its rounded input.
        let token_bytes =
            |int8| 4 * matrices * most_threads + usize::from(int8) * 48 * inputs * chunks;
        let room = |int8| (self.room_beside(weights) - 4 * most_threads) / token_bytes(int8);
        let int8 =
            self.is_fast() && layouts().all(|layout| layout.is_quantised()) && room(true) > 0;
        let most = if routed.is_some() { 1 } else { room(int8).min(MAX_TOKENS) };
        let tokens = self.rows.div_ceil(self.rows.div_ceil(most));
        let token_tiles = self.rows.div_ceil(tokens) * top_k / slots;

        // More tokens need more registers, and so allow fewer threads.
        let most_tiles = (most_threads / tokens.min(2)).max(THREADS) / TILE_ROWS;
        let band_tiles =
            (tiles * token_tiles).div_ceil(ENOUGH_GROUPS).min(most_tiles / MIN_SLICES).min(tiles);
        let slices = 1 << (most_tiles / band_tiles).min(chunks).max(MIN_SLICES).ilog2();
        let (threads, own_chunks) = (TILE_ROWS * band_tiles * slices, chunks.div_ceil(slices));
        let words = matrices * layouts().map(|layout| layout.chunk_words()).max().unwrap_or(1);
        let rounds = own_chunks.div_ceil((IN_FLIGHT_WORDS / words / tokens).max(1));

        let start = if gemm.norm.is_some() { Self::reducing } else { Self::launch };
        let prepares = int8 || gemm.norm.is_some();
        let launch = (self.with_input_of(start(self, "matvec", threads), gemm)?.with("INT8", int8))
            .with("TOKENS", tokens)
            .with("INPUTS", if int8 { inputs } else { 0 })
            .with("INPUT_TURNS", if prepares { (2 * chunks).div_ceil(threads) } else { 0 })
            .with("BAND_ROWS", band_tiles * TILE_ROWS)
            .with("IN_FLIGHT", own_chunks.div_ceil(rounds))
            .with("ALL_CHUNKS", chunks)
            .with("SLICES", slices)
            .with("SLOTS", slots)
            .with("TOP_K", top_k)
            .with("SPARE_ROWS", !self.has_few_rows())
            .with("ROUTED", routed.is_some())
            .with("COMBINES", routing_weights.is_some())
            .bind_some("experts", routed.map(|routed| routed.experts))
            .bind_some("routing_weights", routing_weights);
        let grid = GemmGrid {
            band_rows: band_tiles * TILE_ROWS,
            token_tiles,
            slices,
            gemm_rows: self.rows * top_k,
        };
        self.push_gemm(launch, gemm, weights, grid)
    }
}
