//! Adapters. One launch before a product shrinks its input, and the product expands the amounts.

use quantmill_graph::{Lora, NO_ADAPTER, Result};
use wgpu::Buffer;

use super::product::{Part, Product};
use super::{Lowering, THREADS};
use crate::launch::Launch;
use crate::shader::Constants;

/// Pairs, and vectors of the down factor, in a workgroup's share of many rows.
const TILE: usize = 4;

/// The quads that a thread loads at once from its vector, if it has only one.
const MAX_TURNS: usize = 4;

/// One weight's low-rank factors.
#[derive(Clone)]
pub struct Term {
    down: Buffer,
    up: Buffer,
    rank: usize,
    /// Where in a pair's record its amounts start.
    amounts_at: usize,
}

impl Product<'_> {
    /// The length of a pair's record: its owner, then the amounts of every term.
    fn record_words(&self) -> usize {
        1 + self.terms.iter().map(|term| term.rank).sum::<usize>()
    }
}

impl Part {
    /// What `expand.wgsl` needs to know about it.
    pub fn term_constants(&self) -> Constants {
        let [own, up] = (self.terms.each_ref())
            .map(|term| term.as_ref().map_or((0, 0), |term| (term.rank, term.amounts_at)));
        (Constants::default().with("RANK", own.0).with("AMOUNTS_AT", own.1))
            .with("UP_RANK", up.0)
            .with("UP_AMOUNTS_AT", up.1)
    }

    pub fn bind_terms(&self, launch: Launch, index: usize) -> Launch {
        let [own, up] = self.terms.each_ref().map(|term| term.as_ref().map(|term| &term.up));
        launch.bind_some(format!("factors{index}"), own).bind_some("up_factors", up)
    }
}

impl Lowering<'_> {
    /// Gives a product one more term, unless no row of the batch has an adapter.
    pub(super) fn add_term(
        &self,
        product: &mut Product,
        low_rank: Option<&Lora>,
    ) -> Result<Option<Term>> {
        let Some(Lora { down, up, rank }) = low_rank.filter(|_| self.bucket.has_adapters) else {
            return Ok(None);
        };
        let (down, up) = (self.device.buffer_of(down)?, self.device.buffer_of(up)?);
        product.terms.push(Term { down, up, rank: *rank, amounts_at: product.record_words() });
        Ok(product.terms.last().cloned())
    }

    /// Writes the record of each pair, if the product has terms.
    pub(super) fn shrink(&mut self, product: &Product) -> Result<()> {
        if product.terms.is_empty() {
            return Ok(());
        }
        let top_k = product.top_k();
        let (pairs, quads) = (self.rows * top_k, product.columns.div_ceil(4));
        // Few rows wait on memory, so they spread as widely as they can. Many share their loads.
        let (tile, threads, turns) = match self.has_few_rows() {
            true => {
                let threads = quads.next_power_of_two().clamp(64, self.max_threads());
                (1, threads, quads.div_ceil(threads).min(MAX_TURNS))
            }
            false => (TILE, (quads / 16).next_power_of_two().clamp(64, THREADS), 1),
        };
        let mut launch = self.with_input_of(self.reducing("shrink", threads), product)?;
        let mut list = vec![];
        for (index, term) in product.terms.iter().enumerate() {
            launch = launch.bind(format!("down{index}"), &term.down);
            list.push(
                Constants::default().with("RANK", term.rank).with("AMOUNTS_AT", term.amounts_at),
            );
        }
        let vectors = product.record_words() - 1;
        let launch = (self.with_amounts(launch, product)?.with("TERM", list))
            .with("OWN_PAIRS", tile)
            .with("OWN_VECTORS", tile)
            .with("TURNS", turns)
            .with("SPARE_ROWS", !self.has_few_rows())
            .with("ROUTED", product.picks.is_some())
            .with("STACK", product.parts[0].matrices.shape.stack)
            .with("TOP_K", top_k)
            .with("PAIRS_EACH", product.pairs_each())
            .bind_some("experts", product.picks.map(|picks| picks.experts))
            .groups(pairs.div_ceil(tile) * vectors / tile);
        let weights = vectors * product.columns;
        self.push(launch.work(
            format_args!("{vectors} x {}", product.columns),
            4 * weights,
            2 * weights * pairs,
        ))
    }

    /// Fills in what `expand.wgsl` needs for all parts, if `slices` threads share each result.
    pub(super) fn with_terms(
        &mut self,
        launch: Launch,
        product: &Product,
        slices: usize,
    ) -> Result<Launch> {
        let Some(rank) = product.terms.iter().map(|term| term.rank).max() else {
            return Ok(launch);
        };
        let loads = rank.div_ceil(slices).min(2 * Lora::RANK_STEP);
        let launch = launch.with("ADAPTED", true).with("SLICES", slices).with("TERM_LOADS", loads);
        self.with_amounts(launch, product)
    }

    fn with_amounts(&mut self, launch: Launch, product: &Product) -> Result<Launch> {
        let words = self.rows * product.top_k() * product.record_words();
        Ok((launch.with("RECORD_WORDS", product.record_words()))
            .with("NO_ADAPTER", NO_ADAPTER as usize)
            .bind("amounts", &self.temporary("low-rank amounts", words)?))
    }
}
