// The LoRA shrink: shrunk[GEMM row] = norm(input) down[lora]ᵀ, for `down` of [rank, K].
//
// A GEMM row is a token or an assignment of a token to an expert. A workgroup takes OWN_ROWS of
// them by OWN_VECTORS rows of one `down`, and its threads divide K. Unless it NORMALISES, the
// GEMM applies the norm's 1 / RMS.

#include batch
#include reduce
#include input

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

const ROW_SUMS = SUMS / OWN_ROWS;

// `put_sums` adds up each of the threads' sums, and any thread can then read their `total`.
#if SUBGROUPS
// [subgroup][sum]
var<workgroup> parts: array<f32, MOST_SUBGROUPS * SUMS>;

fn put_sums(own: array<f32, SUMS>) {
    var sums = own;
#unroll n SUMS
    sums[n] = subgroupAdd(sums[n]);
#end
    workgroupBarrier();
    if subgroup.lane == 0u {
#unroll n SUMS
        parts[subgroup.id * SUMS + n] = sums[n];
#end
    }
    workgroupBarrier();
}

fn total(index: u32) -> f32 {
    var sum = 0.0;
    for (var id = 0u; id < subgroup.count; id++) {
        sum += parts[id * SUMS + index];
    }
    return sum;
}
#else
var<workgroup> totals: array<f32, SUMS>;

fn put_sums(own: array<f32, SUMS>) {
    var sums = own;
#unroll n SUMS
    let sum = workgroup_sum(sums[n]);
    if thread == 0u {
        totals[n] = sum;
    }
#end
    workgroupBarrier();
}

fn total(index: u32) -> f32 {
    return totals[index];
}
#end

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

// Multiplies all of the workgroup's GEMM rows by one LoRA's vectors, and writes the results of those
// that have it.
fn shrink$(first_row: u32, last_row: u32, lora: u32, first_vector: u32) {
    // [GEMM row][vector], with the sum of squares last.
    var sums: array<f32, SUMS>;
    for (var first = 0u; 4u * first < COLUMNS; first += TURNS * THREADS) {
#unroll turn TURNS
        let quad = first + turn * THREADS + thread;
        var vectors: array<vec4<f32>, OWN_VECTORS>;
#unroll v OWN_VECTORS
        vectors[v] = with_norm_weight(down_quad$(lora * RANK + first_vector + v, quad), quad);
#end
#unroll p OWN_ROWS
        let values = input_quad(min(first_row + p, last_row) / GEMM_ROWS_PER_INPUT, quad);
#unroll c 4
#unroll v OWN_VECTORS
        sums[p * ROW_SUMS + v] = fma(values[c], vectors[v][c], sums[p * ROW_SUMS + v]);
#end
#if NORMALISES
        sums[p * ROW_SUMS + OWN_VECTORS] = fma(values[c], values[c], sums[p * ROW_SUMS + OWN_VECTORS]);
#end
#end
#end
#end
    }
    put_sums(sums);
    let row = first_row + thread / OWN_VECTORS;
    if thread < OWN_ROWS * OWN_VECTORS && row <= last_row && lora_of(row) == lora {
        var result = total(thread / OWN_VECTORS * ROW_SUMS + thread % OWN_VECTORS);
#if NORMALISES
        result *= inverse_rms(total(thread / OWN_VECTORS * ROW_SUMS + OWN_VECTORS));
#end
        shrunk[row * RECORD_WORDS + SHRUNK_AT + first_vector + thread % OWN_VECTORS] = bitcast<u32>(result);
    }
}
#end

fn run(group: u32) {
    const GROUPS_EACH = (RECORD_WORDS - HEADER_WORDS) / OWN_VECTORS;
    let first_row = group / GROUPS_EACH * OWN_ROWS;
    let word = HEADER_WORDS + group % GROUPS_EACH * OWN_VECTORS;
#if SPARE_ROWS
    let gemm_rows = row_count() * TOP_K;
    if first_row >= gemm_rows {
        return;
    }
#else
    let gemm_rows = first_row + OWN_ROWS;
#end
    if word == HEADER_WORDS && thread < OWN_ROWS && first_row + thread < gemm_rows {
        shrunk[(first_row + thread) * RECORD_WORDS] = lora_of(first_row + thread);
    }
    // Neighbours mostly have the same LoRA, so this seldom takes more than one pass.
    var loras: array<u32, OWN_ROWS>;
#unroll p OWN_ROWS
    loras[p] = lora_of(min(first_row + p, gemm_rows - 1u));
#end
    loop {
        var lora = NO_ADAPTER;
#unroll p OWN_ROWS
        lora = min(lora, loras[p]);
#end
        if lora == NO_ADAPTER {
            break;
        }
#each LORA
        if word - SHRUNK_AT < RANK {
            shrink$(first_row, gemm_rows - 1u, lora, word - SHRUNK_AT);
        }
#end
#unroll p OWN_ROWS
        loras[p] = select(loras[p], NO_ADAPTER, loras[p] == lora);
#end
    }
}
