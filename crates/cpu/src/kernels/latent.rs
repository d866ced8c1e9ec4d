//! The part of latent attention's scores that comes from the latents.
//!
//! A latent is stored once, as a value, with an element in each lane. So its product with a query
//! ends in a sum over the lanes, which costs little beside a product of 512 elements.

use quantmill_graph::PAGE_TOKENS;

use super::floats::FloatElement;
use crate::isa::{Floats, Isa, LANES, Lanes};

/// The queries and the positions whose accumulators stay in registers together.
const TILE_QUERIES: usize = 3;
const TILE_POSITIONS: usize = 2;

/// For each query, its products with [`LANES`] consecutive positions of a page. `latents` starts at
/// the first of those, and a position's vectors are [`PAGE_TOKENS`] apart.
pub fn multiply<I: Isa, E: FloatElement>(
    isa: I,
    latents: &[[E; LANES]],
    queries: &[Lanes],
    products: &mut [Lanes],
) {
    let width = queries.len() / products.len();
    isa.enter(
        #[inline(always)]
        || {
            for (queries, products) in
                queries.chunks(TILE_QUERIES * width).zip(products.chunks_mut(TILE_QUERIES))
            {
                match products.len() {
                    1 => tile::<I, E, 1>(isa, latents, queries, products),
                    2 => tile::<I, E, 2>(isa, latents, queries, products),
                    _ => tile::<I, E, TILE_QUERIES>(isa, latents, queries, products),
                }
            }
        },
    );
}

#[inline(always)]
fn tile<I: Isa, E: FloatElement, const QUERIES: usize>(
    isa: I,
    latents: &[[E; LANES]],
    queries: &[Lanes],
    products: &mut [Lanes],
) {
    let width = queries.len() / QUERIES;
    for first in (0..LANES).step_by(TILE_POSITIONS) {
        let mut sums = [[isa.splat(0.0); TILE_POSITIONS]; QUERIES];
        for vector in 0..width {
            let latents = &latents[vector * PAGE_TOKENS + first..][..TILE_POSITIONS];
            for (position, latent) in latents.iter().enumerate() {
                let latent = E::widen(isa, latent);
                for (query, sums) in sums.iter_mut().enumerate() {
                    sums[position] =
                        isa.load(&queries[query * width + vector]).mul_add(latent, sums[position]);
                }
            }
        }
        for query in 0..QUERIES {
            for position in 0..TILE_POSITIONS {
                products[query][first + position] = sums[query][position].sum();
            }
        }
    }
}

/// `scores = scores * scales[0] + products * scales[1]`, for each of the products.
pub fn add_scaled<I: Isa>(isa: I, scores: &mut [Lanes], products: &[Lanes], scales: [Lanes; 2]) {
    isa.enter(
        #[inline(always)]
        || {
            for (score, product) in scores.iter_mut().zip(products) {
                let rotated = isa.load(score) * isa.load(&scales[0]);
                *score = isa.load(product).mul_add(isa.load(&scales[1]), rotated).to_array();
            }
        },
    );
}
