// A row's 1 / RMS from the sum of squares of each half of its ALL_CHUNKS chunks, or 1 without a norm.
// The order of the additions does not depend on the size of the workgroup, so that every kernel which
// prepares an input for matvec.wgsl gets the same bits.

#if NORMED
const SQUARE_LANES = 16u;
var<workgroup> half_squares: array<f32, 2u * ALL_CHUNKS>;
var<workgroup> lane_squares: array<f32, SQUARE_LANES>;
#end

fn put_squares(half: u32, squares: f32) {
#if NORMED
    half_squares[half] = squares;
#end
}

// Every thread calls it.
fn norm_factor() -> f32 {
#if NORMED
    workgroupBarrier();
    if thread < SQUARE_LANES {
        var sum = 0.0;
#unroll turn SQUARE_TURNS
        let half = turn * SQUARE_LANES + thread;
        sum += select(0.0, half_squares[min(half, 2u * ALL_CHUNKS - 1u)], half < 2u * ALL_CHUNKS);
#end
        lane_squares[thread] = sum;
    }
    workgroupBarrier();
    var total = 0.0;
#unroll lane 16
    total += lane_squares[lane];
#end
    return inverse_rms(total);
#else
    return 1.0;
#end
}
