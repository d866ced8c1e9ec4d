// Merges the KV splits of attention_decode.wgsl by online softmax. A thread takes one quad of a
// head.
//
// `launch.dynamic_count` is the number of splits. Each has its accumulator, then its maximum score
// and its denominator. `partials` holds only the launch's range of rows.

#include batch
#include attention_output

@group(0) @binding(auto) var<storage> partials: array<vec4<f32>>;
@group(0) @binding(auto) var<storage, read_write> output: array<vec4<f32>>;

fn run(group: u32) {
    let at = group * THREADS + thread;
    let head = launch.first_row * QUERY_HEADS + at / QUADS;
    if head >= min(row_count(), launch.end_row) * QUERY_HEADS {
        return;
    }
    let gate = output_gate(head, at % QUADS);
    var row_max = -1e30;
    var denominator = 0.0;
    var accumulator = vec4(0.0);
    for (var first = 0u; first < launch.dynamic_count; first += SPLIT_MULTIPLE) {
#unroll n SPLIT_MULTIPLE
        let start = (at / QUADS * launch.dynamic_count + first + n) * (QUADS + 1u);
        let summary = partials[start + QUADS];
        let factors = exp(vec2(row_max, summary.x) - max(row_max, summary.x));
        row_max = max(row_max, summary.x);
        denominator = dot(factors, vec2(denominator, summary.y));
        accumulator = factors.x * accumulator + factors.y * partials[start + at % QUADS];
#end
    }
    let factor = softmax_factor(head, row_max, denominator);
    output[head * QUADS + at % QUADS] = accumulator * factor * gate;
}
