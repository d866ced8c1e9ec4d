//! GEMMs of many rows, in tiles.

use quantmill_graph::Result;
use wgpu::Buffer;

use super::gemm::{Gemm, GemmGrid, GemmWeight};
use super::{Lowering, THREADS};
use crate::adapter::CoopMatrices;
use crate::launch::Launch;
use crate::layout::CHUNK_COLUMNS;

/// The sides of a small and of a large tile in `matmul_f32.wgsl`.
const PLAIN_TILE: usize = 64;
const LARGE_PLAIN_TILE: usize = 128;

/// The workgroup memory that it takes besides its two operands.
const PLAIN_PADDING_BYTES: usize = 256;

/// The tokens in the narrowest tile on the matrix units.
const NARROW_TOKENS: usize = 16;

/// The fewest rows in a tile of assignments sorted by expert.
pub const MIN_EXPERT_TILE_TOKENS: usize = 32;

/// Tiles below which a large GPU is left partly idle.
const ENOUGH_TILES: usize = 100;

/// Small tiles are latency-bound, so K is split until there are about this many workgroups. Narrow
/// tiles have fewer partial results to reduce, so they are split further.
const ENOUGH_SMALL_GROUPS: usize = 384;
const ENOUGH_NARROW_GROUPS: usize = 1024;

/// The fewest columns in a K split.
const MIN_SPLIT_COLUMNS: usize = 512;

/// Chunks of each row that `matmul_coop.wgsl` dequantises between barriers, and the same in a
/// deep tile.
const STEP_CHUNKS: usize = 2;
const DEEP_STEP_CHUNKS: usize = 8;

/// Rows are padded to whole steps.
const COLUMN_MULTIPLE: usize = STEP_CHUNKS * CHUNK_COLUMNS;

/// The length of a packed row.
pub fn padded_columns(columns: usize) -> usize {
    columns.next_multiple_of(COLUMN_MULTIPLE)
}

/// The rows of all matrices of a launch.
fn all_rows(gemm: &Gemm, weights: &[GemmWeight]) -> usize {
    gemm.matrices() * weights.iter().map(|entry| entry.shard.rows.len()).sum::<usize>()
}

/// The token-to-expert assignments, as `sort_by_expert.wgsl` sorts and tiles them.
pub struct SortedAssignments<'a> {
    /// The tiles and the assignments, unless they follow from the heads.
    pub lists: Option<[&'a Buffer; 2]>,
    pub tile_count: usize,
    pub tile_tokens: usize,
}

/// One workgroup's part of a GEMM on cooperative matrices.
#[derive(Clone, Copy)]
struct Tile {
    rows: usize,
    tokens: usize,
    /// Subgroups along the rows, and along the tokens.
    workers: [usize; 2],
    step_chunks: usize,
}

impl Tile {
    fn operand_octets(self) -> usize {
        (self.rows + self.tokens) * (4 * self.step_chunks + 1)
    }

    fn bytes(self, side: usize) -> usize {
        16 * self.operand_octets()
            + 4 * self.workers[0] * self.workers[1] * side * side
            + 8 * self.tokens
    }
}

impl Lowering<'_> {
    pub(super) fn coop_matrices(&self) -> Option<CoopMatrices> {
        self.device.path.matrices.filter(|_| self.is_fast())
    }

    /// The tokens in a tile, given about how many are multiplied by each weight matrix.
    pub(super) fn tile_tokens(&self, tokens: usize) -> usize {
        match self.coop_matrices() {
            Some(CoopMatrices { side, .. }) => {
                tokens.next_power_of_two().clamp(NARROW_TOKENS, 8 * side)
            }
            None => PLAIN_TILE,
        }
    }

    pub(super) fn matmul(&mut self, gemm: &Gemm, sorted: Option<&SortedAssignments>) -> Result<()> {
        self.shrink(gemm, true)?;
        let [packed, row_factors] = self.pack_input(gemm)?;
        let feed = |launch: Launch| {
            (launch.with("ROWS_EACH", 1).with("GEMM_ROWS_PER_INPUT", gemm.readers_per_input()))
                .bind("packed", &packed)
                .bind("row_factors", &row_factors)
        };
        for weights in self.launches_of(gemm) {
            let (launch, grid) = self.tiling(gemm, weights, self.rows * gemm.top_k(), sorted);
            match self.splits(gemm, weights, grid) {
                1 => self.push_gemm(feed(launch), gemm, weights, grid)?,
                splits => self.split_k(feed(launch), gemm, weights, grid, splits)?,
            }
        }
        Ok(())
    }

    /// Launches a GEMM whose input is already packed, for `count` rows of output. `feed` binds that
    /// input.
    pub(super) fn tiles(
        &mut self,
        gemm: &Gemm,
        count: usize,
        feed: impl Fn(Launch) -> Launch,
    ) -> Result<()> {
        self.launches_of(gemm).into_iter().try_for_each(|weights| {
            let (launch, grid) = self.tiling(gemm, weights, count, None);
            self.push_gemm(feed(launch), gemm, weights, grid)
        })
    }

    /// Chooses the kernel and its tile.
    fn tiling(
        &self,
        gemm: &Gemm,
        weights: &[GemmWeight],
        count: usize,
        sorted: Option<&SortedAssignments>,
    ) -> (Launch, GemmGrid) {
        let tokens = sorted.map_or(self.tile_tokens(count), |it| it.tile_tokens);
        let token_tiles = |tokens: usize| sorted.map_or(count.div_ceil(tokens), |it| it.tile_count);
        let (launch, rows, tokens) = match self.coop_matrices() {
            Some(matrices) => {
                let tile = self.tile(matrices.side, gemm, weights, [token_tiles(tokens), tokens]);
                let in_quads = !self.may_split(gemm, tile.rows)
                    && weights.iter().all(|entry| entry.weight.shape.rows.is_multiple_of(4));
                (
                    self.on_matrices(matrices, tile, gemm.matrices(), in_quads),
                    tile.rows,
                    tile.tokens,
                )
            }
            None => {
                let side = self.plain_tile(gemm, weights, count);
                let launch = (self.launch("matmul_f32", THREADS).with("OWN_SIDE", side / 16))
                    .with("OWN_VECTORS", side / 64)
                    .with("OWN_RESULTS", side / 16 / gemm.matrices());
                (launch, side, side)
            }
        };
        let lists = sorted.and_then(|it| it.lists);
        let launch = (launch.with("TILE_ROWS", rows).with("TILE_TOKENS", tokens))
            .with("PADDED_COLUMNS", padded_columns(gemm.columns))
            .with("SPLITS", 1)
            .with("ROUTED", lists.is_some())
            .with("TOP_K", gemm.top_k())
            .bind_some("token_tiles", lists.map(|it| it[0]))
            .bind_some("sorted_assignments", lists.map(|it| it[1]));
        (
            launch,
            GemmGrid {
                band_rows: rows / gemm.matrices(),
                token_tiles: token_tiles(tokens),
                slices: 1,
                gemm_rows: count,
            },
        )
    }

    /// Whether tiles of this many rows may split K. That changes the order of a sum, so those of a step
    /// with a phase may not.
    fn may_split(&self, gemm: &Gemm, tile_rows: usize) -> bool {
        self.phase.is_none()
            && gemm.routed.is_none()
            && self.coop_matrices().is_some_and(|matrices| tile_rows <= 4 * matrices.side)
    }

    /// The number of K splits.
    fn splits(&self, gemm: &Gemm, weights: &[GemmWeight], grid: GemmGrid) -> usize {
        if !self.may_split(gemm, grid.band_rows * gemm.matrices()) {
            return 1;
        }
        let enough =
            if self.rows <= NARROW_TOKENS { ENOUGH_NARROW_GROUPS } else { ENOUGH_SMALL_GROUPS };
        let most = enough / (grid.bands(weights) * grid.token_tiles);
        let is_even =
            |splits: &usize| padded_columns(gemm.columns).is_multiple_of(splits * COLUMN_MULTIPLE);
        (2..=most.min(gemm.columns / MIN_SPLIT_COLUMNS)).rfind(is_even).unwrap_or(1)
    }

    /// Pushes a split-K launch, and the launch that reduces its partial results and applies the
    /// epilogue.
    fn split_k(
        &mut self,
        launch: Launch,
        gemm: &Gemm,
        weights: &[GemmWeight],
        grid: GemmGrid,
        splits: usize,
    ) -> Result<()> {
        let all_rows = grid.bands(weights) * grid.band_rows;
        let words = self.rows * splits * gemm.matrices() * all_rows;
        let sums = self.temporary("split sums", words)?;
        let with_sums = |launch: Launch| {
            launch.with("SPLITS", splits).with("ALL_ROWS", all_rows).bind("split_sums", &sums)
        };
        let launch = with_sums(launch.with("SPLIT", true));
        self.push_gemm(
            launch,
            gemm,
            weights,
            GemmGrid { token_tiles: grid.token_tiles * splits, ..grid },
        )?;

        let reduction =
            with_sums(self.launch("epilogue", THREADS).with("BAND_ROWS", grid.band_rows));
        let token_tiles = self.rows.div_ceil(THREADS / grid.band_rows);
        let reduction =
            self.with_weights(reduction, gemm, weights, GemmGrid { token_tiles, ..grid })?;
        self.push(reduction.work(all_rows, 4 * words, 0))
    }

    fn pack_input(&mut self, gemm: &Gemm) -> Result<[Buffer; 2]> {
        let padded = padded_columns(gemm.columns);
        let rows_each =
            if gemm.is_by_head() || gemm.own_inputs { gemm.top_k() } else { gemm.rows_each() };
        let (rows, halves) = (self.rows * rows_each, self.coop_matrices().is_some());
        let words = rows * if halves { padded / 2 } else { padded };
        let packed = self.temporary("packed activations", words)?;
        let row_factors = self.temporary("row factors", rows)?;
        let threads = (padded / 16).next_power_of_two().clamp(128, self.max_threads().min(512));
        let launch = (self
            .with_input_of(self.reducing("pack_input", threads), gemm)?
            .with("HALVES", halves))
        .with("PADDED_COLUMNS", padded)
        .with("ROWS_EACH", rows_each)
        .with("TURNS", padded.div_ceil(4 * threads))
        .bind("packed", &packed)
        .bind("row_factors", &row_factors)
        .groups(rows)
        .work(gemm.columns, 4 * (rows * gemm.columns + words), 0);
        self.push(launch).map(|()| [packed, row_factors])
    }

    /// Chooses the tile. Large tiles reuse more of what they load, but there must be enough of them
    /// to fill the GPU.
    fn tile(
        &self,
        side: usize,
        gemm: &Gemm,
        weights: &[GemmWeight],
        [token_tiles, tokens]: [usize; 2],
    ) -> Tile {
        let rows = all_rows(gemm, weights);
        let large = Tile { rows: 8 * side, tokens, workers: [4, 2], step_chunks: STEP_CHUNKS };
        let fills = tokens == large.rows
            && rows >= large.rows
            && rows * token_tiles / large.rows >= ENOUGH_TILES;
        // Tiles of sorted assignments already have their size.
        let tokens = if gemm.routed.is_some() { tokens } else { tokens.min(4 * side) };
        let workers = if tokens == NARROW_TOKENS { [4, 1] } else { [2, 2] };
        let small = Tile { rows: 4 * side, tokens, workers, ..large };
        // A short prompt may not split K, so its few tiles would each take many steps.
        let deep = Tile {
            rows: 2 * side,
            tokens,
            workers: [2, tokens / side.max(tokens / 2)],
            step_chunks: DEEP_STEP_CHUNKS,
        };
        let is_short = self.phase.is_some()
            && gemm.routed.is_none()
            && rows * token_tiles / small.rows < 2 * ENOUGH_TILES
            && padded_columns(gemm.columns).is_multiple_of(DEEP_STEP_CHUNKS * CHUNK_COLUMNS);
        // A multiprocessor holds one large tile at a time. Where the last wave of those leaves many
        // idle, thinner ones may take no more waves.
        let thin = Tile { rows: 6 * side, workers: [2, 4], ..large };
        let waves = |tile: Tile, multiprocessors: usize| {
            let band_rows = tile.rows / gemm.matrices();
            let bands = weights.iter().map(|entry| entry.shard.rows.len().div_ceil(band_rows));
            (bands.sum::<usize>() * token_tiles).div_ceil(multiprocessors)
        };
        let is_thin = gemm.routed.is_none()
            && self.device.multiprocessors.is_some_and(|it| waves(thin, it) <= waves(large, it));
        let wanted = [
            (thin, fills && is_thin),
            (large, fills),
            (deep, is_short),
            (Tile { step_chunks: DEEP_STEP_CHUNKS / 2, ..deep }, is_short),
        ];
        let fits =
            |&(tile, suits): &(Tile, bool)| suits && tile.bytes(side) <= self.room_beside(weights);
        wanted.into_iter().find(fits).map_or(small, |(tile, _)| tile)
    }

    /// The side of a tile without cooperative matrices, likewise.
    fn plain_tile(&self, gemm: &Gemm, weights: &[GemmWeight], tokens: usize) -> usize {
        let (rows, side) = (all_rows(gemm, weights), LARGE_PLAIN_TILE);
        let fills = rows.min(tokens) >= side && rows / side * tokens.div_ceil(side) >= ENOUGH_TILES;
        let fits = 2 * 4 * CHUNK_COLUMNS * side + PLAIN_PADDING_BYTES <= self.room_beside(weights);
        if fills && fits && gemm.routed.is_none() { side } else { PLAIN_TILE }
    }

    /// Starts a launch that includes `coop_matrix.wgsl`. If its subgroups turn out narrower than the
    /// widest, there are more of them than workers, and the rest only help to load.
    pub(super) fn cooperating(
        &self,
        file: &'static str,
        CoopMatrices { side, widths }: CoopMatrices,
        workers: usize,
    ) -> Launch {
        (self.reducing(file, workers * widths[1]).with("SIDE", side))
            .with("SIDE_16", side == 16)
            .with("WORKERS", workers)
            .with("ALL_WORK", widths[0] == widths[1])
    }

    fn on_matrices(
        &self,
        matrices @ CoopMatrices { side, widths }: CoopMatrices,
        tile: Tile,
        paired: usize,
        in_quads: bool,
    ) -> Launch {
        let workers = tile.workers[0] * tile.workers[1];
        let (threads, run) = (workers * widths[1], if in_quads { 4 } else { 1 });
        let (row_fragments, token_fragments) =
            (tile.rows / side / tile.workers[0], tile.tokens / side / tile.workers[1]);
        self.cooperating("matmul_coop", matrices, workers)
            .with("ROW_FRAGMENTS", row_fragments)
            .with("TOKEN_FRAGMENTS", token_fragments)
            .with("FRAGMENTS", row_fragments * token_fragments)
            .with("STEP_CHUNKS", tile.step_chunks)
            .with("STEP_FRAGMENTS", tile.step_chunks * CHUNK_COLUMNS / side)
            .with("OPERAND_OCTETS", tile.operand_octets())
            .with("CHUNK_LOADS", (tile.rows * tile.step_chunks).div_ceil(threads))
            .with("OCTET_LOADS", (4 * tile.tokens * tile.step_chunks).div_ceil(threads))
            .with("IN_QUADS", in_quads)
            .with("RESULT_TURNS", (workers * side * side / paired).div_ceil(run * threads))
    }
}
