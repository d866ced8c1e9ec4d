//! The decode GEMM for an input that is staged: rounded once, and not by every workgroup.

use quantmill_graph::Result;
use wgpu::{Buffer, Features};

use super::gemm::{Gemm, GemmGrid};
use super::matvec::{ENOUGH_GROUPS, IN_FLIGHT_WORDS, Product, SQUARE_LANES};
use super::{FEW_ROWS, Lowering, THREADS};
use crate::launch::Launch;
use crate::layout::{CHUNK_COLUMNS, TILE_ROWS};

/// The most tokens that share one read of the weights.
const STAGED_TOKENS: usize = FEW_ROWS;

/// The vectors of one token's chunk in `staged_layout.wgsl`, and the words with its squares.
const RECORD_VECTORS: usize = 5;
const CHUNK_WORDS: usize = 4 * RECORD_VECTORS + 2;

/// A workgroup needs a slice for each token's norm.
const MIN_SLICES: usize = STAGED_TOKENS;

/// From this many tokens on, loads of the input are the limit, so a thread shares them between two
/// rows of weights.
const MIN_PAIRED_TOKENS: usize = 3;

/// The most products of a chunk and a token in a thread's round. Each lengthens the code, and long
/// kernels are slower in a step than alone.
const MAX_ROUND_PRODUCTS: usize = 16;

/// The bindings of `staging.wgsl`.
const STAGING_BINDINGS: usize = 2;

/// How a workgroup of `matvec_staged.wgsl` is made up.
#[derive(Clone, Copy)]
struct Block {
    tokens: usize,
    slices: usize,
    own_rows: usize,
    matrices: usize,
    in_flight: usize,
}

impl Block {
    fn streams(self) -> usize {
        self.own_rows * self.matrices
    }

    fn round_vectors(self) -> usize {
        self.in_flight * self.tokens * RECORD_VECTORS
    }

    fn scratch_vectors(self) -> usize {
        let sums = TILE_ROWS * self.streams() * self.tokens.div_ceil(4);
        self.slices * sums.max(self.round_vectors() | 1)
    }

    /// Its workgroup memory, with the norm's squares and the results that it may stage.
    fn bytes(self) -> usize {
        16 * self.scratch_vectors() + 4 * (TILE_ROWS * self.own_rows + SQUARE_LANES) * self.tokens
    }
}

impl Lowering<'_> {
    /// The slices of a workgroup, given those for one token. They decide the order of a sum, so they
    /// follow from the weights alone. More tokens need more registers, and so allow fewer threads.
    pub(super) fn staged_slices(&self, product: &Product, single: usize) -> usize {
        let matrices = product.gemm.matrices();
        let most = (self.max_threads() / 2 / matrices).max(THREADS) / TILE_ROWS;
        let slices = single.min(most);
        let mut block =
            Block { tokens: STAGED_TOKENS, slices, own_rows: 1, matrices, in_flight: 1 };
        while block.bytes() > self.room_beside(product.weights) {
            block.slices /= 2;
        }
        block.slices.max(MIN_SLICES)
    }

    fn staged_block(&self, product: &Product, slices: usize) -> Block {
        let Product { gemm, weights, chunks, .. } = *product;
        let (tokens, matrices) = (self.rows.min(STAGED_TOKENS), gemm.matrices());
        let fits = |block: &Block| block.bytes() <= self.room_beside(weights);
        let single = Block { tokens, slices, own_rows: 1, matrices, in_flight: 1 };
        let paired = Block { own_rows: 2, ..single };
        let tiles: usize = weights.iter().map(|entry| entry.shard.tiles()).sum();
        let pairs = tokens >= MIN_PAIRED_TOKENS
            && matrices == 1
            && tiles * self.rows.div_ceil(tokens) >= 2 * ENOUGH_GROUPS;
        let block = if pairs && fits(&paired) { paired } else { single };

        let words = weights.iter().map(|entry| block.own_rows * entry.weight.layout.chunk_words());
        let most_in_flight = (IN_FLIGHT_WORDS / words.max().unwrap_or(1))
            .min(MAX_ROUND_PRODUCTS / (tokens * block.streams()));
        let own_chunks = chunks.div_ceil(slices);
        let even = |most: usize| Block {
            in_flight: own_chunks.div_ceil(own_chunks.div_ceil(most)),
            ..block
        };
        (2..=most_in_flight).rev().map(even).find(fits).unwrap_or(block)
    }

    pub(super) fn staged_launch(
        &self,
        product: &Product,
        staged: &Buffer,
    ) -> Result<(Launch, GemmGrid)> {
        let (&Product { gemm, chunks, .. }, order) = (product, self.order(product));
        let block @ Block { tokens, slices, own_rows, in_flight, .. } =
            self.staged_block(product, order.staged_slices);
        let (threads, token_quads) = (TILE_ROWS * slices, tokens.div_ceil(4));
        let grid = GemmGrid {
            band_rows: TILE_ROWS * own_rows,
            token_tiles: self.rows.div_ceil(tokens),
            slices: order.lanes,
            gemm_rows: self.rows,
        };
        let launch = (self.launch("matvec_staged", threads).and(&order.constants(chunks, slices)))
            .with("IN_ONE_SUBGROUP", self.has_slices_in_subgroups())
            .with("COLUMNS", gemm.columns)
            .with("NORMED", gemm.norm.is_some())
            .with("EPSILON", gemm.norm.map_or(0.0, |norm| norm.epsilon))
            .with("SQUARE_TURNS", (2 * chunks).div_ceil(SQUARE_LANES))
            .with("FIXED_POINT", true)
            .with("STAGED_TOKENS", STAGED_TOKENS)
            .with("TOKENS", tokens)
            .with("TOKEN_QUADS", token_quads)
            .with("SPARE_ROWS", !self.has_few_rows())
            .with("BAND_ROWS", grid.band_rows)
            .with("OWN_ROWS", own_rows)
            .with("STREAMS", block.streams())
            .with("IN_FLIGHT", in_flight)
            .with("INPUT_LOADS", block.round_vectors().div_ceil(TILE_ROWS))
            .with("SCRATCH_VECTORS", block.scratch_vectors())
            .with("RESULT_TURNS", (4 * grid.band_rows * token_quads).div_ceil(threads))
            .with("RESULT_HALVES", own_rows * tokens)
            .bind("staged", staged);
        let launch = match &gemm.weights[..] {
            [sole] => launch.offer_staging(&sole.output, sole.weight.shape.rows),
            _ => launch,
        };
        Ok((launch, grid))
    }

    /// Whether a slice always lies in one subgroup, which has a barrier of its own.
    fn has_slices_in_subgroups(&self) -> bool {
        self.device.path.subgroups
            && self.device.narrowest_subgroup >= TILE_ROWS
            && self.device.gpu.device.features().contains(Features::SUBGROUP_BARRIER)
    }

    /// Stages a GEMM's input. If it can, the kernel that computes the input does so.
    pub(super) fn stage_input(&mut self, gemm: &Gemm) -> Result<Buffer> {
        let chunks = gemm.columns.div_ceil(CHUNK_COLUMNS);
        let words = self.rows.next_multiple_of(STAGED_TOKENS) * chunks * CHUNK_WORDS;
        let most_bindings = self.device.gpu.max_bindings();
        // Such a kernel would not write the zeros that pad the last chunk.
        let producer = self.previous.take_if(|it| {
            gemm.columns.is_multiple_of(CHUNK_COLUMNS)
                && it.can_stage(&gemm.input, gemm.columns)
                && it.bound().count() + STAGING_BINDINGS <= most_bindings
        });
        // That kernel may be reading a staged input of its own.
        let mut staged = self.temporary("staged activations", words)?;
        if producer.as_ref().is_some_and(|it| it.bound().any(|bound| *bound == staged)) {
            staged = self.temporary("other staged activations", words)?;
        }
        let norm_weight = self.tensor(gemm.norm.map(|norm| &norm.weight))?;
        let staging = |launch: Launch| {
            (launch.with("STAGED_TOKENS", STAGED_TOKENS).with("NEXT_CHUNKS", chunks))
                .with("NEXT_NORM_QUADS", gemm.norm.map_or(0, |_| gemm.columns.div_ceil(4)))
                .bind("next_staged", &staged)
                .bind_some("next_norm_weight", norm_weight.as_ref())
        };
        match producer {
            Some(producer) => *producer = staging(producer.clone().with("STAGES", true)),
            None => {
                let (threads, halves) = (THREADS / 4, 2 * chunks * self.rows);
                let launch = staging(self.launch("quantise_input", threads));
                let launch = (self.with_input(launch, &gemm.input, gemm.columns, None)?)
                    .groups(halves.div_ceil(threads))
                    .work(gemm.columns, 4 * self.rows * chunks * (CHUNK_COLUMNS + CHUNK_WORDS), 0);
                self.push(launch)?;
            }
        }
        Ok(staged)
    }
}
