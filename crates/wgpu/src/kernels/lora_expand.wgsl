// The LoRA expand, delta = shrunk · up, which a GEMM kernel adds to its sums for one weight.
//
// lora_shrink.wgsl has written a record for each GEMM row. Its first word is the LoRA index, which
// selects the factor matrices of an adapter and expert, or is NO_ADAPTER. The shrunk input follows
// from the next quad on.

#if RANK
@group(0) @binding(auto) var<storage> factors$: array<Results>;
#end
#if UP_RANK
@group(0) @binding(auto) var<storage> up_factors: array<Results>;
#end

fn factor$(matrix: u32, at: u32) -> Results {
#if UP_RANK
    if matrix == 1u {
        return up_factors[at];
    }
#end
#if RANK
    return factors$[at];
#else
    return Results();
#end
}

// One thread's slice of the deltas of one GEMM row. It has no branches, so the loads of several calls
// can overlap.
fn deltas$(gemm_row: u32, row: u32, slice: u32) -> Pair {
    var deltas = Pair();
#if ADAPTED
    let record = gemm_row * (RECORD_WORDS / 4u);
    let adapted = shrunk[record].x != NO_ADAPTER;
    let lora = select(0u, shrunk[record].x, adapted);
    const STEP = DELTA_LOADS * DELTA_SLICES;
#unroll m MATRICES
    let rank = select(RANK, UP_RANK, m == 1u);
    let shrunk_start = record + select(SHRUNK_AT, UP_SHRUNK_AT, m == 1u) / 4u;
    var sum = Results();
    for (var first = 0u; first < rank; first += STEP) {
#unroll n DELTA_LOADS
        let is_known = rank % STEP == 0u || first + n * DELTA_SLICES + slice < rank;
        let offset = select(0u, n * DELTA_SLICES + slice, is_known);
        let factor = factor$(m, results_at$(lora * rank + first + offset, row));
#if IN_QUADS
        let quad = shrunk[shrunk_start + first / 4u + offset / 4u];
        let value = bitcast<f32>(quad[offset % 4u]);
#else
        let value = bitcast<f32>(shrunk[shrunk_start + first / 4u + offset / 4u][offset % 4u]);
#end
        sum = select(sum, fma(Results(value), factor, sum), is_known);
#end
    }
    deltas[m] = select(Results(), sum, adapted);
#end
#end
    return deltas;
}
