// The mapping from workgroups to work, for a GEMM kernel that defines `run_band`, which computes one
// band for one token tile.
//
// `launch.dynamic_count` is the number of token tiles. They vary fastest, so that workgroups which
// read the same weights run together.
//
// In all kernels with cooperative matrices, a `while` that breaks stands for an `if`: naga refuses
// matrix operations under any `if` that it cannot prove uniform.
fn run(group: u32) {
    let band = group / launch.dynamic_count;
    let token_tile = group % launch.dynamic_count;
#each WEIGHT
    while band - FIRST_BAND < BANDS && has_work(token_tile) {
        fill_table$();
        run_band$(band - FIRST_BAND, token_tile);
        break;
    }
#end
}
