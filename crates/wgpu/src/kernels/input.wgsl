// Reads rows of floats in quads, with zeros past the end of a row.

#if WHOLE_QUADS
@group(0) @binding(auto) var<storage> input: array<vec4<f32>>;

fn input_quad(row: u32, quad: u32) -> vec4<f32> {
    let last = COLUMNS / 4u - 1u;
#if NEVER_PAST_END
    return input[row * (last + 1u) + quad];
#else
    return select(vec4(0.0), input[row * (last + 1u) + min(quad, last)], quad <= last);
#end
}
#else
@group(0) @binding(auto) var<storage> input: array<f32>;

fn input_quad(row: u32, quad: u32) -> vec4<f32> {
    let columns = 4u * quad + vec4(0u, 1u, 2u, 3u);
    let at = row * COLUMNS + min(columns, vec4(COLUMNS - 1u));
    let values = vec4(input[at.x], input[at.y], input[at.z], input[at.w]);
    return select(vec4(0.0), values, columns < vec4(COLUMNS));
}
#end

// A fused RMS norm has two halves: its weight multiplies the input before the GEMM, and the row's 1
// / RMS multiplies the result.
#if NORMED
// Tensors are padded with zeros to whole quads.
@group(0) @binding(auto) var<storage> norm_weight: array<vec4<f32>>;

fn with_norm_weight(values: vec4<f32>, quad: u32) -> vec4<f32> {
    return values * norm_weight[min(quad, (COLUMNS - 1u) / 4u)];
}

fn inverse_rms(squares: f32) -> f32 {
    return inverseSqrt(squares / f32(COLUMNS) + EPSILON);
}
#else
fn with_norm_weight(values: vec4<f32>, quad: u32) -> vec4<f32> {
    return values;
}
#end
