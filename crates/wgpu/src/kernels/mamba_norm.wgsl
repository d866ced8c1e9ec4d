// The last kernel of Mamba-2: an RMS norm of each group of heads, in place. A workgroup takes one
// group of one row, which is QUADS wide.

#include batch
#include reduce

@group(0) @binding(auto) var<storage> norm_weight: array<vec4<f32>>;
@group(0) @binding(auto) var<storage, read_write> output: array<vec4<f32>>;

fn run(group: u32) {
    if group >= row_count() * GROUPS {
        return;
    }
    var squares = 0.0;
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        let values = output[group * QUADS + quad];
        squares += dot(values, values);
    }
    let factor = inverseSqrt(workgroup_sum(squares) / f32(4u * QUADS) + EPSILON);
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        output[group * QUADS + quad] *= factor * norm_weight[group % GROUPS * QUADS + quad];
    }
}
