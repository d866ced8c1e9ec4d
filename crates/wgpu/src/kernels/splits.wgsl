// Where the workgroups of matmul.wgsl that share a tile leave their sums, for join.wgsl.

@group(0) @binding(auto) var<storage, read_write> split_sums: array<f32>;

// `row` counts through the bands of all parts.
fn split_sum_at(token: u32, split: u32, matrix: u32, row: u32) -> u32 {
    return ((token * SPLITS + split) * MATRICES + matrix) * ALL_ROWS + row;
}
