// Stages rows of scores as the weights of a softmax, one workgroup a row. Dividing by their sum is
// left to the row's factor.

#include reduce
#include input
#include staged

fn scores(row: u32, quad: u32) -> vec4<f32> {
    let inside = 4u * quad + vec4(0u, 1u, 2u, 3u) < vec4(COLUMNS);
    return select(vec4(-1e30), input_quad(row, quad), inside);
}

fn run(row: u32) {
    var tops = vec4(LOWEST);
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        tops = max(tops, scores(row, quad));
    }
    let top = workgroup_max(max(max(tops.x, tops.y), max(tops.z, tops.w)));
    var mass = 0.0;
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        // The factor keeps small weights clear of the subnormals of f16.
        let weights = 1024.0 * exp(scores(row, quad) - top);
        mass += dot(weights, vec4(1.0));
        stage_quad(row, quad, weights);
    }
    mass = workgroup_sum(mass);
    if thread == 0u {
        row_factors[row] = FACTOR / mass;
    }
}
