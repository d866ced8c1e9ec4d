// The softmax of each row of scores, written as a matmul's packed input. The division by the
// denominator is left to the row factor. A workgroup takes one row.

#include reduce
#include input
#include packed_input

fn scores(row: u32, quad: u32) -> vec4<f32> {
    let inside = 4u * quad + vec4(0u, 1u, 2u, 3u) < vec4(COLUMNS);
    return select(vec4(-1e30), input_quad(row, quad), inside);
}

fn run(row: u32) {
    var maxima = vec4(LOWEST);
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        maxima = max(maxima, scores(row, quad));
    }
    let row_max = workgroup_max(max(max(maxima.x, maxima.y), max(maxima.z, maxima.w)));
    var denominator = 0.0;
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        // The factor 1024 keeps small probabilities out of f16's subnormal range.
        let probabilities = 1024.0 * exp(scores(row, quad) - row_max);
        denominator += dot(probabilities, vec4(1.0));
        pack_quad(row, quad, probabilities);
    }
    denominator = workgroup_sum(denominator);
    if thread == 0u {
        row_factors[row] = FACTOR / denominator;
    }
}
