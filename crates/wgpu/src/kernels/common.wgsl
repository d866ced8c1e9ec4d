// Included before every kernel. A kernel defines `run`, which gets the index of its workgroup.
//
// Upper-case names that no file here defines, such as THREADS, are substituted by src/preprocess.rs
// from constants set in src/ops/. A quad is four consecutive elements, and an octet eight.

struct Launch {
    // A launch may be cut into several dispatches. This dispatch starts at this workgroup.
    first_group: u32,
    // A count that depends on the bucket, passed here so that it needs no variant of the kernel.
    // Each kernel that reads it says what it counts.
    dynamic_count: u32,
    // The range of rows to work on, for kernels that can take part of their input.
    first_row: u32,
    end_row: u32,
}

var<immediate> launch: Launch;
var<private> thread: u32;

// Stands in for minus infinity, which shaders cannot rely on.
const LOWEST = -3.4028234e38f;

#if SUBGROUPS
var<private> subgroup: Subgroup;

struct Subgroup {
    @builtin(subgroup_id) id: u32,
    @builtin(num_subgroups) count: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_size) width: u32,
}
#end

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) index: u32,
#if SUBGROUPS
    own: Subgroup,
#end
) {
    thread = index;
#if SUBGROUPS
    subgroup = own;
#end
    run(launch.first_group + group.x);
}

fn div_ceil(a: u32, b: u32) -> u32 {
    return (a + b - 1u) / b;
}

fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

fn sigmoids(x: vec4<f32>) -> vec4<f32> {
    return 1.0 / (1.0 + exp(min(-x, vec4(80.0))));
}

// `activation(gate) * up`, as `Activation` defines it.
fn gated(gate: f32, up: f32) -> f32 {
#if GELU
    return gate * sigmoid(gate * (GELU_LINEAR + GELU_CUBIC * gate * gate)) * up;
#elif ERF_GELU
    let square = min(gate * gate, ERF_GELU_RANGE);
    var polynomial = 0.0;
#each ERF_GELU_TERM
    polynomial = fma(polynomial, square, COEFFICIENT);
#end
    return gate * sigmoid(gate * polynomial) * up;
#elif RELU_SQUARED
    let positive = select(gate, 0.0, gate < 0.0);
    return positive * positive * up;
#elif SIGMOID
    return sigmoid(gate) * up;
#elif CLAMPED_SWIGLU
    // `min` and `clamp` would hide a NaN, which must reach the result.
    let capped = select(gate, SWIGLU_LIMIT, gate > SWIGLU_LIMIT);
    let clamped = select(up, sign(up) * SWIGLU_LIMIT, abs(up) > SWIGLU_LIMIT);
    return capped * sigmoid(SWIGLU_ALPHA * capped) * (clamped + 1.0);
#else
    return gate * sigmoid(gate) * up;
#end
}

// `softcap * tanh(x / softcap)`. A driver's own tanh may be inaccurate, or overflow.
fn softcapped(x: f32, softcap: f32) -> f32 {
    return softcap * (2.0 * sigmoid(2.0 * x / softcap) - 1.0);
}

fn absmax(values: vec4<f32>) -> f32 {
    let magnitudes = abs(values);
    return max(max(magnitudes.x, magnitudes.y), max(magnitudes.z, magnitudes.w));
}

// The order is spelled out, so that all kernels get the same bits.
fn sum_of_squares(v: vec4<f32>) -> f32 {
    return fma(v.w, v.w, fma(v.z, v.z, fma(v.y, v.y, v.x * v.x)));
}

fn widen(halves: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(halves.x), unpack2x16float(halves.y));
}

fn narrow(values: vec4<f32>) -> vec2<u32> {
    return vec2(pack2x16float(values.xy), pack2x16float(values.zw));
}
