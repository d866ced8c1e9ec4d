// The partial results of split-K, which matmul_coop.wgsl writes and epilogue.wgsl adds.

@group(0) @binding(auto) var<storage, read_write> split_sums: array<f32>;

// `row` counts through the bands of all the launch's weights.
fn split_sum_at(token: u32, split: u32, matrix: u32, row: u32) -> u32 {
    return ((token * SPLITS + split) * MATRICES + matrix) * ALL_ROWS + row;
}
