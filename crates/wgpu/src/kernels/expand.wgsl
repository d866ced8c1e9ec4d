// The second half of one part's low-rank terms, which a product adds to its sums.
//
// shrink.wgsl has left a record for each pair: its owner, which counts the matrices of a pool of
// factors or is NO_ADAPTER, and then its amounts.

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

// One slice of a result's term for each matrix. No branch stands between the loads of several.
fn terms$(pair: u32, row: u32, slice: u32) -> vec2<f32> {
    var terms = vec2(0.0);
#if ADAPTED
    let record = pair * RECORD_WORDS;
    let adapted = amounts[record] != NO_ADAPTER;
    let owner = select(0u, amounts[record], adapted);
    let column = FIRST_ROW + min(row, PIECE_ROWS - 1u);
#unroll m MATRICES
    let rank = select(RANK, UP_RANK, m == 1u);
    let first_amount = record + select(AMOUNTS_AT, UP_AMOUNTS_AT, m == 1u);
    for (var first = 0u; first < rank; first += TERM_LOADS * SLICES) {
#unroll n TERM_LOADS
        let vector = first + n * SLICES + slice;
        let known = min(vector, rank - 1u);
        let factor = factor$(m, (owner * rank + known) * OUTPUT_WIDTH + column);
        let term = bitcast<f32>(amounts[first_amount + known]) * factor;
        terms[m] += select(0.0, term, adapted & (vector < rank));
#end
    }
#end
#end
    return terms;
}
