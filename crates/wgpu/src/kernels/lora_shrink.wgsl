// The LoRA shrink: shrunk[GEMM row] = norm(input) down[lora]ᵀ, for `down` of [rank, K].
//
// A GEMM row is a token or an assignment of a token to an expert. A workgroup takes OWN_ROWS of
// them by OWN_VECTORS rows of one `down`, and its threads divide K. GEMM rows with the same adapter
// load the same words, which then hit in cache.

#include batch
#include reduce
#include input
#include norm_factor

// For each GEMM row, its LoRA index and then its shrunk input for every weight: see
// lora_expand.wgsl.
@group(0) @binding(auto) var<storage, read_write> shrunk: array<u32>;
#if ROUTED
@group(0) @binding(auto) var<storage> experts: array<u32>;
#end

fn lora_of(gemm_row: u32) -> u32 {
    let adapter = adapter_of(gemm_row / TOP_K);
#if ROUTED
    return select(adapter * STACK + experts[gemm_row], NO_ADAPTER, adapter == NO_ADAPTER);
#else
    return adapter;
#end
}

#each LORA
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

fn shrink$(first_row: u32, last_row: u32, first_vector: u32) {
    var loras: array<u32, OWN_ROWS>;
#unroll p OWN_ROWS
    loras[p] = lora_of(min(first_row + p, last_row));
#end
    var sums: array<vec4<f32>, OWN_ROWS>;
    var squares: array<f32, OWN_ROWS>;
    for (var first = 0u; 4u * first < COLUMNS; first += TURNS * THREADS) {
#unroll turn TURNS
#unroll p OWN_ROWS
        let quad = first + turn * THREADS + thread;
        let values = input_quad(min(first_row + p, last_row) / GEMM_ROWS_PER_INPUT, quad);
        squares[p] += dot(values, values);
        // A row without an adapter uses the first one's factors, and nothing reads its result.
        let vector = select(loras[p], 0u, loras[p] == NO_ADAPTER) * RANK + first_vector;
#unroll v OWN_VECTORS
        sums[p][v] += dot(with_norm_weight(values, quad), down_quad$(vector + v, quad));
#end
#end
#end
    }
#unroll p OWN_ROWS
    let record = min(first_row + p, last_row) * RECORD_WORDS;
    let factor = norm_factor(squares[p]);
#unroll v OWN_VECTORS
    let result = factor * workgroup_sum(sums[p][v]);
    if thread == 0u {
        shrunk[record + SHRUNK_AT + first_vector + v] = bitcast<u32>(result);
    }
#end
    if thread == 0u && SHRUNK_AT + first_vector == 1u {
        shrunk[record] = loras[p];
    }
#end
}
#end

fn run(group: u32) {
    const GROUPS_EACH = (RECORD_WORDS - 1u) / OWN_VECTORS;
    let first_row = group / GROUPS_EACH * OWN_ROWS;
    let word = 1u + group % GROUPS_EACH * OWN_VECTORS;
#if SPARE_ROWS
    let gemm_rows = row_count() * TOP_K;
    if first_row >= gemm_rows {
        return;
    }
#else
    let gemm_rows = first_row + OWN_ROWS;
#end
#each LORA
    if word - SHRUNK_AT < RANK {
        shrink$(first_row, gemm_rows - 1u, word - SHRUNK_AT);
    }
#end
}
