//! The GEMMs of decoding. A token gets the same bits whatever the row count.

use quantmill_graph::Result;

use super::gemm::{Gemm, GemmGrid, GemmWeight};
use super::{FEW_ROWS, Lowering, THREADS};
use crate::launch::Launch;
use crate::layout::{CHUNK_COLUMNS, TILE_ROWS};
use crate::shader::Constants;

/// The most tokens that share one read of the weights, unless their input is staged.
const MAX_UNSTAGED_TOKENS: usize = 4;

/// For several tokens with more activations than this, rounding them once in a launch of its own is
/// quicker than rounding them in every workgroup. So it is for a tall weight, which has many of those.
const MAX_UNSTAGED_ACTIVATIONS: usize = 4096;

/// Every workgroup reads the whole input, so there should be no more than fill a large GPU.
pub const ENOUGH_GROUPS: usize = 128;

/// The fewest threads that share a row of weights.
const MIN_SLICES: usize = 4;

/// The threads that add up a row's squares in `half_squares.wgsl`.
pub const SQUARE_LANES: usize = 16;

/// The registers that a thread devotes to loads in flight.
pub const IN_FLIGHT_WORDS: usize = 12;

/// The size of a chunk of input in fixed point: its codes, and the summaries of its two halves.
const CHUNK_BYTES: usize = 2 * CHUNK_COLUMNS + 16;

/// How the input reaches the dot products: see `matvec.wgsl`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Feed {
    Floats,
    /// Gives the same bits as `Floats`.
    HeldFloats,
    FixedPoint,
}

/// One launch's weights, and the sizes that follow from them.
pub struct Product<'a> {
    pub gemm: &'a Gemm<'a>,
    pub weights: &'a [GemmWeight],
    /// The chunks along K.
    pub chunks: usize,
    /// The rounded copies of a token's input: one for each matrix if they have column factors.
    inputs: usize,
}

/// One workgroup's part of the weights.
#[derive(Clone, Copy)]
struct Band {
    /// The weight tiles that have a thread for each row.
    tiles: usize,
    /// The threads that share a row.
    slices: usize,
}

impl Band {
    fn threads(self) -> usize {
        TILE_ROWS * self.tiles * self.slices
    }
}

/// The order of a product's sums, which follows from its weights alone: see `matvec_sums.wgsl`. The
/// slices of each kind of workgroup are either the lanes, or the lanes of all parts.
pub struct Order {
    /// The band for one token, and that for several.
    single: Band,
    several: Band,
    pub staged_slices: usize,
    pub lanes: usize,
    parts: usize,
}

impl Order {
    /// The constants of `matvec_sums.wgsl`.
    pub fn constants(&self, chunks: usize, slices: usize) -> Constants {
        let Self { lanes, parts, .. } = *self;
        (Constants::default().with("ALL_CHUNKS", chunks).with("SLICES", slices))
            .with("LANES", lanes)
            .with("SERIAL", slices == lanes)
            .with("PARTS", parts)
            .with("LATER_PARTS", slices / lanes - 1)
            .with("PART_CHUNKS", chunks.div_ceil(parts * lanes) * lanes)
    }
}

impl Lowering<'_> {
    pub(super) fn matvec(&mut self, gemm: &Gemm) -> Result<()> {
        self.shrink(gemm, false)?;
        let mut staged = None;
        for weights in self.launches_of(gemm) {
            let chunks = gemm.rows_each() * weights[0].weight.layout.chunks;
            let has_factors = weights.iter().any(|entry| entry.weight.layout.has_column_factors());
            let inputs = if has_factors { gemm.matrices() } else { 1 };
            let product = Product { gemm, weights, chunks, inputs };
            let is_staged = self.is_staged(&product);
            if is_staged && staged.is_none() {
                staged = Some(self.stage_input(gemm)?);
            }
            let (launch, grid) = match staged.as_ref().filter(|_| is_staged) {
                Some(staged) => self.staged_launch(&product, staged)?,
                None => self.matvec_launch(&product)?,
            };
            self.push_gemm(launch, gemm, weights, grid)?;
        }
        Ok(())
    }

    /// Whether a weight of a dense GEMM can take an input that was rounded beforehand.
    pub(super) fn can_stage(&self, entry: &GemmWeight) -> bool {
        self.takes_fixed_point(entry) && !entry.weight.layout.has_column_factors()
    }

    fn can_stage_all(&self, Product { gemm, weights, .. }: &Product) -> bool {
        gemm.routed.is_none() && weights.iter().all(|entry| self.can_stage(entry))
    }

    fn takes_fixed_point(&self, entry: &GemmWeight) -> bool {
        self.is_fast() && self.device.has_packed_dots && entry.weight.layout.is_quantised()
    }

    fn is_staged(&self, product: &Product) -> bool {
        let is_small = self.rows == 1
            || self.rows <= MAX_UNSTAGED_TOKENS
                && self.rows * product.gemm.columns <= MAX_UNSTAGED_ACTIVATIONS
                && !product.gemm.is_tall();
        self.can_stage_all(product)
            && !(is_small && self.fits(product, Feed::FixedPoint, self.rows))
    }

    fn feed(&self, product: &Product) -> Feed {
        let is_quantised = product.weights.iter().all(|entry| self.takes_fixed_point(entry));
        if is_quantised && self.fits(product, Feed::FixedPoint, 1) {
            Feed::FixedPoint
        } else if self.fits(product, Feed::HeldFloats, self.tile_tokens_of(product, Feed::Floats)) {
            Feed::HeldFloats
        } else {
            Feed::Floats
        }
    }

    /// Whether workgroup memory holds a norm's squares, and for each token its sums and its
    /// input.
    fn fits(&self, product: &Product, feed: Feed, tokens: usize) -> bool {
        let Product { gemm, weights, chunks, inputs } = *product;
        let band = self.band(product, tokens);
        // The feed decides how experts are rounded, so it must not depend on their band.
        let threads = if gemm.routed.is_some() { self.max_threads() } else { band.threads() };
        let input_bytes = match feed {
            Feed::Floats => 0,
            Feed::HeldFloats => 4 * CHUNK_COLUMNS * chunks,
            Feed::FixedPoint => CHUNK_BYTES * inputs * chunks,
        };
        let token_bytes = 4 * gemm.matrices() * threads + input_bytes;
        let square_bytes = if gemm.norm.is_some() { 4 * (2 * chunks + SQUARE_LANES) } else { 0 };
        square_bytes + tokens * token_bytes <= self.room_beside(weights)
    }

    /// The band that fills the GPU with workgroups of up to `threads`, for this many token tiles.
    fn filling_band(product: &Product, threads: usize, token_tiles: usize) -> Band {
        let all_tiles: usize = product.weights.iter().map(|entry| entry.shard.tiles()).sum();
        let most = threads.max(THREADS) / TILE_ROWS;
        let tiles =
            (all_tiles * token_tiles).div_ceil(ENOUGH_GROUPS).min(most / MIN_SLICES).min(all_tiles);
        Band { tiles, slices: 1 << (most / tiles).min(product.chunks).max(MIN_SLICES).ilog2() }
    }

    pub(super) fn order(&self, product: &Product) -> Order {
        let (threads, each) = (self.max_threads(), product.gemm.gemm_rows_per_input());
        let single = Self::filling_band(product, threads, each);
        let staged =
            self.can_stage_all(product).then(|| self.staged_slices(product, single.slices));
        // More tokens need more registers, and so allow fewer threads.
        let several = match (product.gemm.routed, staged) {
            (Some(_), _) => Self::filling_band(product, threads, FEW_ROWS * each),
            (None, None) => Self::filling_band(product, threads / 2, 1),
            (None, Some(staged)) => {
                let most = (threads / 2 / product.gemm.matrices()).max(THREADS) / TILE_ROWS;
                let slices = staged.min(single.slices);
                Band { tiles: single.tiles.min(most / slices).max(1), slices }
            }
        };
        let (lanes, staged_slices) = (several.slices, staged.unwrap_or(several.slices));
        let parts = single.slices.max(staged_slices) / lanes;
        Order { single, several, staged_slices, lanes, parts }
    }

    /// The band that a launch takes.
    fn band(&self, product: &Product, tokens: usize) -> Band {
        let Order { single, several, .. } = self.order(product);
        if product.gemm.routed.is_none() {
            return if tokens > 1 { several } else { single };
        }
        let token_tiles = self.rows * product.gemm.gemm_rows_per_input();
        let filling = Self::filling_band(product, self.max_threads(), token_tiles);
        match filling.slices {
            slices if slices == single.slices || slices == several.slices => filling,
            slices if slices < several.slices => several,
            _ => single,
        }
    }

    /// The tokens in a token tile: as many as fit, in tiles of equal size.
    fn tile_tokens_of(&self, product: &Product, feed: Feed) -> usize {
        let most = if product.gemm.routed.is_some() { 1 } else { MAX_UNSTAGED_TOKENS };
        let even = |tokens: usize| self.rows.div_ceil(self.rows.div_ceil(tokens));
        (2..=most).rev().map(even).find(|&tokens| self.fits(product, feed, tokens)).unwrap_or(1)
    }

    fn matvec_launch(&self, product: &Product) -> Result<(Launch, GemmGrid)> {
        let Product { gemm, weights, chunks, inputs } = *product;
        let (routed, top_k, matrices) = (gemm.routed, gemm.top_k(), gemm.matrices());
        let routing_weights = routed.and_then(|routed| routed.routing_weights);
        let (feed, order) = (self.feed(product), self.order(product));
        let tokens = self.tile_tokens_of(product, feed);
        let band = self.band(product, tokens);
        let grid = GemmGrid {
            band_rows: TILE_ROWS * band.tiles,
            token_tiles: self.rows.div_ceil(tokens) * gemm.gemm_rows_per_input(),
            slices: order.lanes,
            gemm_rows: self.rows * top_k,
        };

        let words = weights.iter().map(|entry| matrices * entry.weight.layout.chunk_words());
        let (words, own_chunks) = (words.max().unwrap_or(1), chunks.div_ceil(band.slices));
        let most_in_flight = (IN_FLIGHT_WORDS / words / tokens).max(1);
        let in_flight = own_chunks.div_ceil(own_chunks.div_ceil(most_in_flight));

        let (threads, prepares) = (band.threads(), feed != Feed::Floats || gemm.norm.is_some());
        let launch = self.launch("matvec", threads).and(&order.constants(chunks, band.slices));
        let launch = (self.with_input_of(launch, gemm)?)
            .with("NEVER_PAST_END", gemm.columns.is_multiple_of(CHUNK_COLUMNS))
            .with("FIXED_POINT", feed == Feed::FixedPoint)
            .with("HOLDS_FLOATS", feed == Feed::HeldFloats)
            .with("TOKENS", tokens)
            .with("INPUTS", if feed == Feed::FixedPoint { inputs } else { 0 })
            .with("INPUT_TURNS", if prepares { (2 * chunks).div_ceil(threads) } else { 0 })
            .with("BAND_ROWS", grid.band_rows)
            .with("STREAMS", matrices)
            .with("IN_FLIGHT", in_flight)
            .with("PREFETCHES", words <= IN_FLIGHT_WORDS)
            .with("SQUARE_TURNS", (2 * chunks).div_ceil(SQUARE_LANES))
            .with("SLOTS", gemm.rows_each())
            .with("TOP_K", top_k)
            .with("SPARE_ROWS", !self.has_few_rows())
            .with("ROUTED", routed.is_some())
            .with("OWN_INPUTS", gemm.own_inputs)
            .with("COMBINES", routing_weights.is_some())
            .bind_some("experts", routed.and_then(|routed| routed.experts))
            .bind_some("routing_weights", routing_weights);
        Ok((launch, grid))
    }
}
