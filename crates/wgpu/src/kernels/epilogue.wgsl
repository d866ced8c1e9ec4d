// output = epilogue(Σ partials + bias + LoRA delta): the split-K reduction and epilogue of
// matmul_coop.wgsl.
//
// A thread takes one result, and a workgroup one band of a few tokens.

#include batch
#include gemm
#include run_bands
#include split_k

const TOKENS = THREADS / BAND_ROWS;

fn has_work(token_tile: u32) -> bool {
    return token_tile * TOKENS < row_count();
}

#each WEIGHT
fn run_band$(band: u32, token_tile: u32) {
    let token = token_tile * TOKENS + thread / BAND_ROWS;
    let row = band * BAND_ROWS + thread % BAND_ROWS;
    if token < row_count() {
        var sums = deltas$(token, row, 0u);
#unroll s SPLITS
#unroll m MATRICES
        sums[m] += split_sums[split_sum_at(token, s, m, FIRST_BAND * BAND_ROWS + row)];
#end
#end
        write$(token, row, epilogue$(row, sums + biases$(0u, row), base$(token, row)));
    }
}
#end
