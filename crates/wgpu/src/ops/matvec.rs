//! Products with a few rows.

use quantmill_graph::Result;

use super::product::{Grid, Part, Product};
use super::{Lowering, THREADS};
use crate::layout::TILE_ROWS;

/// Tokens that share one reading of the weights.
const MAX_TOKENS: usize = 4;

/// Every workgroup prepares the input for itself, so there are no more than a large GPU needs.
const ENOUGH_GROUPS: usize = 128;

/// Threads that share a row.
const MIN_SLICES: usize = 4;

/// The registers that a thread gives to loads under way.
const IN_FLIGHT_WORDS: usize = 12;

impl Lowering<'_> {
    pub(super) fn matvec(&mut self, product: &Product) -> Result<()> {
        self.shrink(product)?;
        product.launches().try_for_each(|parts| self.matvec_launch(product, parts))
    }

    fn matvec_launch(&mut self, product: &Product, parts: &[Part]) -> Result<()> {
        let (picks, top_k) = (product.picks, product.top_k());
        let shares = picks.and_then(|picks| picks.shares);
        let layouts = || parts.iter().map(|part| part.matrices.layout);
        let (matrices, slots) = (product.matrices(), product.rows_each());
        let chunks = slots * parts[0].matrices.layout.chunks;
        let inputs = if layouts().any(|layout| layout.has_column_factors()) { matrices } else { 1 };
        let tiles: usize = parts.iter().map(|part| part.piece.tiles()).sum();

        let most_threads = self.max_threads();

        // Workgroup memory holds a reduction, and for each token its sums and its rounded input.
        let token_bytes =
            |int8| 4 * matrices * most_threads + usize::from(int8) * 48 * inputs * chunks;
        let room = |int8| (self.room_beside(parts) - 4 * most_threads) / token_bytes(int8);
        let int8 =
            self.is_fast() && layouts().all(|layout| layout.is_quantised()) && room(true) > 0;
        let most = if picks.is_some() { 1 } else { room(int8).min(MAX_TOKENS) };
        let tokens = self.rows.div_ceil(self.rows.div_ceil(most));
        let jobs = self.rows.div_ceil(tokens) * top_k / slots;

        // More tokens need more registers, and so allow fewer threads.
        let most_tiles = (most_threads / tokens.min(2)).max(THREADS) / TILE_ROWS;
        let band_tiles =
            (tiles * jobs).div_ceil(ENOUGH_GROUPS).min(most_tiles / MIN_SLICES).min(tiles);
        let slices = 1 << (most_tiles / band_tiles).min(chunks).max(MIN_SLICES).ilog2();
        let (threads, own_chunks) = (TILE_ROWS * band_tiles * slices, chunks.div_ceil(slices));
        let words = matrices * layouts().map(|layout| layout.chunk_words()).max().unwrap_or(1);
        let rounds = own_chunks.div_ceil((IN_FLIGHT_WORDS / words / tokens).max(1));

        let start = if product.norm.is_some() { Self::reducing } else { Self::launch };
        let prepares = int8 || product.norm.is_some();
        let launch =
            (self.with_input_of(start(self, "matvec", threads), product)?.with("INT8", int8))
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
                .with("ROUTED", picks.is_some())
                .with("MIXES", shares.is_some())
                .bind_some("experts", picks.map(|picks| picks.experts))
                .bind_some("shares", shares);
        let grid =
            Grid { band_rows: band_tiles * TILE_ROWS, jobs, slices, pairs: self.rows * top_k };
        self.push_parts(launch, product, parts, grid)
    }
}
