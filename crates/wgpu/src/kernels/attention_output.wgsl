// What turns a head's softmax accumulator into its output: the denominator, the attention sink and
// the output gate. `head` counts through the query heads of all rows.

#if SINKS
@group(0) @binding(auto) var<storage> sinks: array<f32>;
#end
#if OUTPUT_GATE
// The queries, in which each head is followed by its gate.
@group(0) @binding(auto) var<storage> gates: array<vec4<f32>>;
#end

// The reciprocal of the softmax denominator, for sums that are relative to the score `row_max`.
fn softmax_factor(head: u32, row_max: f32, denominator: f32) -> f32 {
#if SINKS
    let sink = sinks[head % QUERY_HEADS];
    let factors = exp(vec2(row_max, sink) - max(row_max, sink));
    return factors.x / (factors.x * denominator + factors.y);
#else
    return 1.0 / denominator;
#end
}

fn output_gate(head: u32, quad: u32) -> vec4<f32> {
#if OUTPUT_GATE
    return sigmoids(gates[(2u * head + 1u) * QUADS + quad]);
#else
    return vec4(1.0);
#end
}
