//! Products with many rows, in tiles.

use quantmill_graph::Result;
use wgpu::Buffer;

use super::product::{Grid, Part, Product};
use super::{Lowering, THREADS};
use crate::adapter::Matrices;
use crate::launch::Launch;
use crate::layout::CHUNK_COLUMNS;

/// The side of a tile in `tiled.wgsl`.
const PLAIN_TILE: usize = 64;

/// The tokens in the narrowest tile on the matrix units.
const NARROW_TOKENS: usize = 16;

/// The fewest tokens in a tile of gathered pairs.
pub const MIN_GATHERED_TOKENS: usize = 32;

/// Tiles below which a large GPU is left partly idle.
const ENOUGH_TILES: usize = 100;

/// Small tiles wait on memory at every step, so they are split until there are about this many
/// workgroups. Narrow ones leave fewer sums to join, and are worth more.
const ENOUGH_SMALL_GROUPS: usize = 384;
const ENOUGH_NARROW_GROUPS: usize = 1024;

/// The fewest columns that are worth a workgroup of their own.
const MIN_SPLIT_COLUMNS: usize = 512;

/// Chunks of each row that `matmul.wgsl` decodes between barriers.
const STEP_CHUNKS: usize = 2;

/// It takes steps in pairs.
const COLUMN_MULTIPLE: usize = 2 * STEP_CHUNKS * CHUNK_COLUMNS;

/// The length of a staged row.
pub fn padded_columns(columns: usize) -> usize {
    columns.next_multiple_of(COLUMN_MULTIPLE)
}

/// The pairs of a token and an expert, gathered by `sort.wgsl`.
pub struct Gathered<'a> {
    pub jobs: &'a Buffer,
    pub sorted_pairs: &'a Buffer,
    pub job_count: usize,
    pub tile_tokens: usize,
}

/// One workgroup's share of a product on cooperative matrices.
#[derive(Clone, Copy)]
struct Tile {
    rows: usize,
    tokens: usize,
    /// Subgroups along the rows, and along the tokens.
    workers: [usize; 2],
}

impl Tile {
    fn operand_octets(self) -> usize {
        (self.rows + self.tokens) * (4 * STEP_CHUNKS + 1)
    }

    fn bytes(self, side: usize) -> usize {
        16 * self.operand_octets()
            + 4 * self.workers[0] * self.workers[1] * side * side
            + 8 * self.tokens
    }
}

impl Lowering<'_> {
    pub(super) fn matrices(&self) -> Option<Matrices> {
        self.device.path.matrices.filter(|_| self.is_fast())
    }

    /// The tokens in a tile, if about this many share each matrix.
    pub(super) fn tile_tokens(&self, tokens: usize) -> usize {
        match self.matrices() {
            Some(Matrices { side, .. }) => {
                tokens.next_power_of_two().clamp(NARROW_TOKENS, 8 * side)
            }
            None => PLAIN_TILE,
        }
    }

    pub(super) fn matmul(&mut self, product: &Product, gathered: Option<&Gathered>) -> Result<()> {
        self.shrink(product)?;
        let [staged, row_factors] = self.stage(product)?;
        let feed = |launch: Launch| {
            (launch.with("ROWS_EACH", 1).with("PAIRS_EACH", product.pairs_each()))
                .bind("staged", &staged)
                .bind("row_factors", &row_factors)
        };
        for parts in product.launches() {
            let (launch, grid) = self.tiling(product, parts, self.rows * product.top_k(), gathered);
            match self.splits(product, parts, grid) {
                1 => self.push_parts(feed(launch), product, parts, grid)?,
                splits => self.split(feed(launch), product, parts, grid, splits)?,
            }
        }
        Ok(())
    }

    /// The product alone, for `count` rows of output. `feed` says where their inputs are.
    pub(super) fn tiles(
        &mut self,
        product: &Product,
        count: usize,
        feed: impl Fn(Launch) -> Launch,
    ) -> Result<()> {
        product.launches().try_for_each(|parts| {
            let (launch, grid) = self.tiling(product, parts, count, None);
            self.push_parts(feed(launch), product, parts, grid)
        })
    }

    /// Chooses the kernel and its tile.
    fn tiling(
        &self,
        product: &Product,
        parts: &[Part],
        count: usize,
        gathered: Option<&Gathered>,
    ) -> (Launch, Grid) {
        let tokens = gathered.map_or(self.tile_tokens(count), |it| it.tile_tokens);
        let jobs = |tokens: usize| gathered.map_or(count.div_ceil(tokens), |it| it.job_count);
        let (launch, rows, tokens) = match self.matrices() {
            Some(matrices) => {
                let tile = self.tile(matrices.side, product, parts, [jobs(tokens), tokens]);
                (self.on_matrices(matrices, tile, product.matrices()), tile.rows, tile.tokens)
            }
            None => (self.launch("tiled", THREADS), PLAIN_TILE, PLAIN_TILE),
        };
        let launch = (launch.with("TILE_ROWS", rows).with("TILE_TOKENS", tokens))
            .with("PADDED_COLUMNS", padded_columns(product.columns))
            .with("SPLITS", 1)
            .with("ROUTED", gathered.is_some())
            .bind_some("jobs", gathered.map(|it| it.jobs))
            .bind_some("sorted_pairs", gathered.map(|it| it.sorted_pairs));
        (
            launch,
            Grid {
                band_rows: rows / product.matrices(),
                jobs: jobs(tokens),
                slices: 1,
                pairs: count,
            },
        )
    }

    /// The workgroups that are to share each tile.
    fn splits(&self, product: &Product, parts: &[Part], grid: Grid) -> usize {
        let is_small = |matrices: Matrices| grid.band_rows * product.matrices() < 8 * matrices.side;
        if product.picks.is_some() || !self.matrices().is_some_and(is_small) {
            return 1;
        }
        let enough =
            if self.rows <= NARROW_TOKENS { ENOUGH_NARROW_GROUPS } else { ENOUGH_SMALL_GROUPS };
        let most = enough / (grid.bands(parts) * grid.jobs);
        let is_even = |splits: &usize| {
            padded_columns(product.columns).is_multiple_of(splits * COLUMN_MULTIPLE)
        };
        (2..=most.min(product.columns / MIN_SPLIT_COLUMNS)).rfind(is_even).unwrap_or(1)
    }

    /// Pushes a launch with its columns split, and one that joins the sums.
    fn split(
        &mut self,
        launch: Launch,
        product: &Product,
        parts: &[Part],
        grid: Grid,
        splits: usize,
    ) -> Result<()> {
        let all_rows = grid.bands(parts) * grid.band_rows;
        let words = self.rows * splits * product.matrices() * all_rows;
        let sums = self.temporary("split sums", words)?;
        let with_sums = |launch: Launch| {
            launch.with("SPLITS", splits).with("ALL_ROWS", all_rows).bind("split_sums", &sums)
        };
        let launch = with_sums(launch.with("SPLIT", true));
        self.push_parts(launch, product, parts, Grid { jobs: grid.jobs * splits, ..grid })?;

        let join = with_sums(self.launch("join", THREADS).with("BAND_ROWS", grid.band_rows));
        let jobs = self.rows.div_ceil(THREADS / grid.band_rows);
        let join = self.with_parts(join, product, parts, Grid { jobs, ..grid })?;
        self.push(join.work(all_rows, 4 * words, 0))
    }

    fn stage(&mut self, product: &Product) -> Result<[Buffer; 2]> {
        let (padded, rows_each) = (padded_columns(product.columns), product.rows_each());
        let (rows, halves) = (self.rows * rows_each, self.matrices().is_some());
        let words = rows * if halves { padded / 2 } else { padded };
        let staged = self.temporary("staged activations", words)?;
        let row_factors = self.temporary("row factors", rows)?;
        let threads = (padded / 16).next_power_of_two().clamp(128, self.max_threads().min(512));
        let launch =
            (self.with_input_of(self.reducing("stage", threads), product)?.with("HALVES", halves))
                .with("PADDED_COLUMNS", padded)
                .with("ROWS_EACH", rows_each)
                .with("TURNS", padded.div_ceil(4 * threads))
                .bind("staged", &staged)
                .bind("row_factors", &row_factors)
                .groups(rows)
                .work(product.columns, 4 * (rows * product.columns + words), 0);
        self.push(launch).map(|()| [staged, row_factors])
    }

    /// A large tile reads less, if there are enough of them.
    fn tile(
        &self,
        side: usize,
        product: &Product,
        parts: &[Part],
        [jobs, tokens]: [usize; 2],
    ) -> Tile {
        let rows =
            product.matrices() * parts.iter().map(|part| part.piece.rows.len()).sum::<usize>();
        let large = Tile { rows: 8 * side, tokens, workers: [4, 2] };
        let fills =
            tokens == large.rows && rows >= large.rows && rows * jobs / large.rows >= ENOUGH_TILES;
        // Jobs that have been gathered cannot be cut again.
        let tokens = if product.picks.is_some() { tokens } else { tokens.min(4 * side) };
        let workers = if tokens == NARROW_TOKENS { [4, 1] } else { [2, 2] };
        let small = Tile { rows: 4 * side, tokens, workers };
        if fills && large.bytes(side) <= self.room_beside(parts) { large } else { small }
    }

    /// Starts a launch that includes `matrices.wgsl`. If its subgroups turn out narrower than the
    /// widest, there are more of them than workers, and the rest only help to load.
    pub(super) fn cooperating(
        &self,
        file: &'static str,
        Matrices { side, widths }: Matrices,
        workers: usize,
    ) -> Launch {
        (self.reducing(file, workers * widths[1]).with("SIDE", side))
            .with("SIDE_16", side == 16)
            .with("WORKERS", workers)
            .with("ALL_WORK", widths[0] == widths[1])
    }

    fn on_matrices(
        &self,
        matrices @ Matrices { side, widths }: Matrices,
        tile: Tile,
        paired: usize,
    ) -> Launch {
        let workers = tile.workers[0] * tile.workers[1];
        let threads = workers * widths[1];
        let (row_fragments, token_fragments) =
            (tile.rows / side / tile.workers[0], tile.tokens / side / tile.workers[1]);
        self.cooperating("matmul", matrices, workers)
            .with("ROW_FRAGMENTS", row_fragments)
            .with("TOKEN_FRAGMENTS", token_fragments)
            .with("FRAGMENTS", row_fragments * token_fragments)
            .with("STEP_CHUNKS", STEP_CHUNKS)
            .with("STEP_FRAGMENTS", STEP_CHUNKS * CHUNK_COLUMNS / side)
            .with("OPERAND_OCTETS", tile.operand_octets())
            .with("CHUNK_LOADS", (tile.rows * STEP_CHUNKS).div_ceil(threads))
            .with("OCTET_LOADS", (4 * tile.tokens * STEP_CHUNKS).div_ceil(threads))
            .with("RESULT_TURNS", (workers * side * side / paired).div_ceil(threads))
    }
}
