// The first half of a product's low-rank terms: amounts[pair] = norm(input) down[owner]ᵀ.
//
// A pair is a token, or a token and one of its experts. A workgroup takes a few pairs by a few
// vectors of one term. Pairs with one owner load the same words, which the cache then serves.

#include batch
#include reduce
#include input

// For each pair, its owner and then the amounts of every term: see expand.wgsl.
@group(0) @binding(auto) var<storage, read_write> amounts: array<u32>;
#if ROUTED
@group(0) @binding(auto) var<storage> experts: array<u32>;
#end

fn owner_of(pair: u32) -> u32 {
    let adapter = adapter_of(pair / TOP_K);
#if ROUTED
    return select(adapter * STACK + experts[pair], NO_ADAPTER, adapter == NO_ADAPTER);
#else
    return adapter;
#end
}

#each TERM
#if WHOLE_QUADS
@group(0) @binding(auto) var<storage> down$: array<vec4<f32>>;

// Past a vector's end, this repeats its last column. The input is 0 there.
fn down_quad$(vector: u32, quad: u32) -> vec4<f32> {
    return down$[vector * (COLUMNS / 4u) + min(quad, COLUMNS / 4u - 1u)];
}
#else
@group(0) @binding(auto) var<storage> down$: array<f32>;

fn down_quad$(vector: u32, quad: u32) -> vec4<f32> {
    let at = vector * COLUMNS + min(4u * quad + vec4(0u, 1u, 2u, 3u), vec4(COLUMNS - 1u));
    return vec4(down$[at.x], down$[at.y], down$[at.z], down$[at.w]);
}
#end

fn shrink$(first_pair: u32, last_pair: u32, first_vector: u32) {
    var owners: array<u32, OWN_PAIRS>;
#unroll p OWN_PAIRS
    owners[p] = owner_of(min(first_pair + p, last_pair));
#end
    var sums: array<vec4<f32>, OWN_PAIRS>;
    var squares: array<f32, OWN_PAIRS>;
    for (var first = 0u; 4u * first < COLUMNS; first += TURNS * THREADS) {
#unroll turn TURNS
#unroll p OWN_PAIRS
        let quad = first + turn * THREADS + thread;
        let values = input_quad(min(first_pair + p, last_pair) / PAIRS_EACH, quad);
        squares[p] += dot(values, values);
        // A pair without an adapter borrows the first, and nothing reads its amounts.
        let vector = select(owners[p], 0u, owners[p] == NO_ADAPTER) * RANK + first_vector;
#unroll v OWN_VECTORS
        sums[p][v] += dot(with_gain(values, quad), down_quad$(vector + v, quad));
#end
#end
#end
    }
#unroll p OWN_PAIRS
    let record = min(first_pair + p, last_pair) * RECORD_WORDS;
    let factor = norm_factor(squares[p]);
#unroll v OWN_VECTORS
    let amount = factor * workgroup_sum(sums[p][v]);
    if thread == 0u {
        amounts[record + AMOUNTS_AT + first_vector + v] = bitcast<u32>(amount);
    }
#end
    if thread == 0u && AMOUNTS_AT + first_vector == 1u {
        amounts[record] = owners[p];
    }
#end
}
#end

fn run(group: u32) {
    const GROUPS_EACH = (RECORD_WORDS - 1u) / OWN_VECTORS;
    let first_pair = group / GROUPS_EACH * OWN_PAIRS;
    let word = 1u + group % GROUPS_EACH * OWN_VECTORS;
#if SPARE_ROWS
    let pairs = batch.rows[ROWS] * TOP_K;
    if first_pair >= pairs {
        return;
    }
#else
    let pairs = first_pair + OWN_PAIRS;
#end
#each TERM
    if word - AMOUNTS_AT < RANK {
        shrink$(first_pair, pairs - 1u, word - AMOUNTS_AT);
    }
#end
}
