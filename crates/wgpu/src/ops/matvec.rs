//! The GEMMs of decoding. A token gets the same bits whatever the row count.

use quantmill_graph::Result;
use wgpu::Buffer;

use super::gemm::{Gemm, GemmGrid, GemmWeight};
use super::{FEW_ROWS, Lowering, THREADS};
use crate::launch::Launch;
use crate::layout::{CHUNK_COLUMNS, TILE_ROWS};

/// The most tokens that share one read of the weights, unless their input is staged.
const MAX_UNSTAGED_TOKENS: usize = 4;

/// For several tokens with more activations than this, rounding them once in a launch of its own is
/// quicker than rounding them in every workgroup. So it is for a tall weight, which has many of those.
const MAX_UNSTAGED_ACTIVATIONS: usize = 4096;

/// Every workgroup reads the whole input, so there should be no more than fill a large GPU.
const ENOUGH_GROUPS: usize = 128;

/// The fewest threads that share a row of weights.
const MIN_SLICES: usize = 4;

/// With a staged input, a workgroup takes the fewest tiles that have this many slices in all.
const MIN_STAGED_SLICES: usize = 8;

/// From this many tokens on, loads of the input are the limit, so a thread shares them between two
/// rows of weights.
const MIN_PAIRED_TOKENS: usize = 3;

/// The threads that add up a row's squares in `half_squares.wgsl`.
const SQUARE_LANES: usize = 16;

/// The registers that a thread devotes to loads in flight.
const IN_FLIGHT_WORDS: usize = 12;

/// The size of a chunk of input in fixed point: its codes, and the summaries of its two halves.
const CODE_BYTES: usize = 2 * CHUNK_COLUMNS;
const SUMMARY_BYTES: usize = 16;
const CHUNK_BYTES: usize = CODE_BYTES + SUMMARY_BYTES;

/// How the input reaches the dot products: see `matvec.wgsl`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Feed {
    Floats,
    /// Gives the same bits as `Floats`.
    HeldFloats,
    FixedPoint,
    Staged,
}

/// One launch's weights, and the sizes that follow from them.
struct Product<'a> {
    gemm: &'a Gemm<'a>,
    weights: &'a [GemmWeight],
    /// The chunks along K.
    chunks: usize,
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

impl Lowering<'_> {
    pub(super) fn matvec(&mut self, gemm: &Gemm) -> Result<()> {
        self.shrink(gemm)?;
        let mut staged = None;
        for weights in self.launches_of(gemm) {
            let chunks = gemm.rows_each() * weights[0].weight.layout.chunks;
            let has_factors = weights.iter().any(|entry| entry.weight.layout.has_column_factors());
            let inputs = if has_factors { gemm.matrices() } else { 1 };
            let product = Product { gemm, weights, chunks, inputs };
            let feed = self.feed(&product);
            if feed == Feed::Staged && staged.is_none() {
                staged = Some(self.quantise_input(gemm, chunks)?);
            }
            let (launch, grid) = self.matvec_launch(&product, feed)?;
            let buffers = staged.iter().flatten();
            let launch = buffers.fold(launch, |launch, (name, buffer)| launch.bind(*name, buffer));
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

    fn feed(&self, product: &Product) -> Feed {
        let Product { gemm, weights, .. } = product;
        let fits = |tokens| self.fits(product, Feed::FixedPoint, tokens);
        let is_small = self.rows == 1
            || self.rows <= MAX_UNSTAGED_TOKENS
                && self.rows * gemm.columns <= MAX_UNSTAGED_ACTIVATIONS
                && !gemm.is_tall();
        if self.can_stage_all(product) && (!is_small || !fits(self.rows)) {
            Feed::Staged
        } else if weights.iter().all(|entry| self.takes_fixed_point(entry)) && fits(1) {
            Feed::FixedPoint
        } else if self.fits(product, Feed::HeldFloats, self.tile_tokens_of(product, Feed::Floats)) {
            Feed::HeldFloats
        } else {
            Feed::Floats
        }
    }

    /// Whether workgroup memory holds a norm's squares, and for each token its sums and its
    /// input. Of a staged input it must hold one chunk for each slice.
    fn fits(&self, product: &Product, feed: Feed, tokens: usize) -> bool {
        let Product { gemm, weights, chunks, inputs } = *product;
        let band = self.band(product, feed, tokens);
        // The feed decides how experts are rounded, so it must not depend on their band.
        let threads = if gemm.routed.is_some() { self.max_threads() } else { band.threads() };
        let input_bytes = match feed {
            Feed::Floats => 0,
            Feed::HeldFloats => 4 * CHUNK_COLUMNS * chunks,
            Feed::FixedPoint => CHUNK_BYTES * inputs * chunks,
            Feed::Staged => CHUNK_BYTES * band.slices,
        };
        let token_bytes = 4 * gemm.matrices() * threads + input_bytes;
        let is_normed = gemm.norm.is_some() && feed != Feed::Staged;
        let square_bytes = if is_normed { 4 * (2 * chunks + SQUARE_LANES) } else { 0 };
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

    /// The band for one token, which takes the parts of K side by side, and that for many, which takes
    /// them in series. Their slices decide the order of a sum, so they follow from the weights alone.
    fn bands(&self, product: &Product) -> [Band; 2] {
        let (threads, each) = (self.max_threads(), product.gemm.gemm_rows_per_input());
        let parallel = Self::filling_band(product, threads, each);
        let serial = match product.gemm.routed {
            Some(_) => Self::filling_band(product, threads, FEW_ROWS * each),
            // More tokens need more registers, and so allow fewer threads. A staged input costs a
            // workgroup little, so its band gives up rows rather than slices.
            None if self.can_stage_all(product) => {
                let most = (threads / 2 / product.gemm.matrices()).max(THREADS) / TILE_ROWS;
                let mut slices = parallel.slices.min(most);
                while slices > MIN_SLICES
                    && !self.stages_all_tokens(product, Band { tiles: 1, slices })
                {
                    slices /= 2;
                }
                Band { tiles: parallel.tiles.min(most / slices), slices }
            }
            None => Self::filling_band(product, threads / 2, 1),
        };
        [parallel, serial]
    }

    /// Which of those a launch takes.
    fn band(&self, product: &Product, feed: Feed, tokens: usize) -> Band {
        let [parallel, serial] = self.bands(product);
        if product.gemm.routed.is_some() {
            let token_tiles = self.rows * product.gemm.gemm_rows_per_input();
            let filling = Self::filling_band(product, self.max_threads(), token_tiles);
            return match filling.slices {
                slices if slices == parallel.slices || slices == serial.slices => filling,
                slices if slices < serial.slices => serial,
                _ => parallel,
            };
        }
        match feed {
            Feed::Staged => self.staged_band(product, parallel, serial),
            _ if tokens > 1 => serial,
            _ => parallel,
        }
    }

    /// Small workgroups cover each other's waits at barriers. Their tiles go in pairs, though, which
    /// would spread a small odd number of them unevenly, so for one token tile those stay together.
    fn staged_band(&self, product: &Product, parallel: Band, serial: Band) -> Band {
        let whole = Band { tiles: parallel.tiles, ..serial };
        let stays_whole = self.has_few_rows()
            && product.gemm.matrices() == 1
            && whole.tiles % 2 == 1
            && whole.threads() <= self.max_threads() * 3 / 4
            && self.stages_all_tokens(product, whole);
        let small = Band { tiles: MIN_STAGED_SLICES.div_ceil(serial.slices), ..serial };
        if stays_whole { whole } else { small }
    }

    /// Whether workgroup memory has room for a full token tile of a staged input, in this band.
    fn stages_all_tokens(&self, Product { gemm, weights, .. }: &Product, band: Band) -> bool {
        let token_bytes = 4 * gemm.matrices() * band.threads() + CHUNK_BYTES * band.slices;
        FEW_ROWS * token_bytes <= self.room_beside(weights)
    }

    /// The tokens in a token tile: as many as fit, in tiles of equal size.
    fn tile_tokens_of(&self, product: &Product, feed: Feed) -> usize {
        let most = match feed {
            _ if product.gemm.routed.is_some() => 1,
            Feed::Staged => FEW_ROWS,
            _ => MAX_UNSTAGED_TOKENS,
        };
        let even = |tokens: usize| self.rows.div_ceil(self.rows.div_ceil(tokens));
        (2..=most).rev().map(even).find(|&tokens| self.fits(product, feed, tokens)).unwrap_or(1)
    }

    fn matvec_launch(&self, product: &Product, feed: Feed) -> Result<(Launch, GemmGrid)> {
        let Product { gemm, weights, chunks, inputs } = *product;
        let (routed, top_k, matrices) = (gemm.routed, gemm.top_k(), gemm.matrices());
        let routing_weights = routed.and_then(|routed| routed.routing_weights);
        let tokens = self.tile_tokens_of(product, feed);
        let token_tiles = self.rows.div_ceil(tokens) * gemm.gemm_rows_per_input();
        let (band, [parallel, serial]) = (self.band(product, feed, tokens), self.bands(product));
        let (threads, slices, lanes) = (band.threads(), band.slices, serial.slices);
        let grid = |own_rows: usize| GemmGrid {
            band_rows: own_rows * TILE_ROWS * band.tiles,
            token_tiles,
            slices: lanes,
            gemm_rows: self.rows * top_k,
        };
        let pairs_rows = tokens >= MIN_PAIRED_TOKENS
            && feed == Feed::Staged
            && matrices == 1
            && threads <= self.max_threads() / 2
            && grid(2).bands(weights) * token_tiles >= ENOUGH_GROUPS;
        let own_rows = 1 + usize::from(pairs_rows);
        let (grid, streams, own_chunks) =
            (grid(own_rows), own_rows * matrices, chunks.div_ceil(slices));

        let words = weights.iter().map(|entry| streams * entry.weight.layout.chunk_words());
        let words = words.max().unwrap_or(1);
        let most_in_flight = match feed {
            Feed::Staged => {
                let room = self.room_beside(weights) / tokens - 4 * matrices * threads;
                (IN_FLIGHT_WORDS / words).min(room / (CHUNK_BYTES * slices))
            }
            _ => IN_FLIGHT_WORDS / words / tokens,
        };
        let in_flight = own_chunks.div_ceil(own_chunks.div_ceil(most_in_flight.max(1)));

        let norm = gemm.norm.filter(|_| feed != Feed::Staged);
        let prepares = matches!(feed, Feed::HeldFloats | Feed::FixedPoint) || norm.is_some();
        let is_rounded = matches!(feed, Feed::FixedPoint | Feed::Staged);
        let round_halves = if feed == Feed::Staged { 2 * tokens * in_flight * slices } else { 0 };
        let launch = self.launch("matvec", threads);
        let launch = (self.with_input(launch, &gemm.input, gemm.columns, norm)?)
            .with("NEVER_PAST_END", gemm.columns.is_multiple_of(CHUNK_COLUMNS))
            .with("FIXED_POINT", is_rounded)
            .with("HOLDS_FLOATS", feed == Feed::HeldFloats)
            .with("STAGED", feed == Feed::Staged)
            .with("CODE_LOADS", (2 * round_halves).div_ceil(threads))
            .with("SUMMARY_LOADS", round_halves.div_ceil(threads))
            .with("TOKENS", tokens)
            .with("INPUTS", if is_rounded { inputs } else { 0 })
            .with("INPUT_TURNS", if prepares { (2 * chunks).div_ceil(threads) } else { 0 })
            .with("BAND_ROWS", grid.band_rows)
            .with("OWN_ROWS", own_rows)
            .with("STREAMS", streams)
            .with("IN_FLIGHT", in_flight)
            .with("PREFETCHES", feed == Feed::Staged || words <= IN_FLIGHT_WORDS)
            .with("ALL_CHUNKS", chunks)
            .with("SQUARE_TURNS", (2 * chunks).div_ceil(SQUARE_LANES))
            .with("SLICES", slices)
            .with("LANES", lanes)
            .with("SERIAL", slices == lanes)
            .with("PARTS", parallel.slices / lanes)
            .with("LATER_PARTS", slices / lanes - 1)
            .with("PART_CHUNKS", chunks.div_ceil(parallel.slices) * lanes)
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

    /// Launches `quantise_input.wgsl`, and returns its results by name.
    fn quantise_input(
        &mut self,
        gemm: &Gemm,
        chunks: usize,
    ) -> Result<[(&'static str, Buffer); 3]> {
        let (halves, all_chunks) = (2 * chunks, self.rows * chunks);
        let results = [
            ("all_codes", self.temporary("packed activations", all_chunks * CODE_BYTES / 4)?),
            ("all_summaries", self.temporary("input summaries", all_chunks * SUMMARY_BYTES / 4)?),
            ("row_factors", self.temporary("row factors", self.rows)?),
        ];
        let (launch, parts, turns) = if gemm.norm.is_some() {
            let threads = halves.next_power_of_two().clamp(64, self.max_threads());
            (self.launch("quantise_input", threads), 1, halves.div_ceil(threads))
        } else {
            (self.launch("quantise_input", 64), halves.div_ceil(64), 1)
        };
        let launch = results.iter().fold(launch, |launch, (name, it)| launch.bind(*name, it));
        let launch = (self.with_input_of(launch, gemm)?.with("ALL_CHUNKS", chunks))
            .with("SQUARE_TURNS", halves.div_ceil(SQUARE_LANES))
            .with("PARTS", parts)
            .with("TURNS", turns)
            .groups(self.rows * parts)
            .work(gemm.columns, all_chunks * (4 * CHUNK_COLUMNS + CHUNK_BYTES), 0);
        self.push(launch).map(|()| results)
    }
}
