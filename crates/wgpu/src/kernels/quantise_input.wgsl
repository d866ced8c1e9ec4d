// Stages an input for matvec_staged.wgsl, where the kernel that computed it has not. A thread takes
// half a chunk.

#include batch
#include input
#include staged_layout
#include staging

fn run(group: u32) {
    let row = (group * THREADS + thread) / (2u * NEXT_CHUNKS);
    let half = (group * THREADS + thread) % (2u * NEXT_CHUNKS);
    if row < row_count() {
        var values: array<vec4<f32>, 4>;
#unroll q 4
        values[q] = input_quad(row, 4u * half + q);
#end
        stage(row, half, values, next_norm_weights(half));
    }
}
