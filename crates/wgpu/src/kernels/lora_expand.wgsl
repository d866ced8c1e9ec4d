// The LoRA expand, delta = shrunk · up, which a GEMM kernel adds to its sums for one weight.
//
// lora_shrink.wgsl has written a record for each GEMM row. Its first word is the LoRA index, which
// selects the factor matrices of an adapter and expert, or is NO_ADAPTER. The shrunk input follows.

#if RANK
@group(0) @binding(auto) var<storage> factors$: array<f32>;
#end
#if UP_RANK
@group(0) @binding(auto) var<storage> up_factors: array<f32>;
#end

fn factor$(matrix: u32, at: u32) -> f32 {
#if UP_RANK
    if matrix == 1u {
        return up_factors[at];
    }
#end
#if RANK
    return factors$[at];
#else
    return 0.0;
#end
}

// One thread's slice of the delta of one result: in x for the weight, and in y for a gate's up
// weight. It has no branches, so the loads of several calls can overlap.
fn deltas$(gemm_row: u32, row: u32, slice: u32) -> vec2<f32> {
    var deltas = vec2(0.0);
#if ADAPTED
    let record = gemm_row * RECORD_WORDS;
    let adapted = shrunk[record] != NO_ADAPTER;
    let lora = select(0u, shrunk[record], adapted);
    let column = FIRST_ROW + min(row, SHARD_ROWS - 1u);
#unroll m MATRICES
    let rank = select(RANK, UP_RANK, m == 1u);
    let shrunk_start = record + select(SHRUNK_AT, UP_SHRUNK_AT, m == 1u);
    for (var first = 0u; first < rank; first += DELTA_LOADS * DELTA_SLICES) {
#unroll n DELTA_LOADS
        let vector = first + n * DELTA_SLICES + slice;
        let known = min(vector, rank - 1u);
        let factor = factor$(m, (lora * rank + known) * OUTPUT_WIDTH + column);
        let delta = bitcast<f32>(shrunk[shrunk_start + known]) * factor;
        deltas[m] += select(0.0, delta, adapted & (vector < rank));
#end
    }
#end
#end
    return deltas;
}
