// output = SCALE * silu(group_norm(input)), with each stage optional, and nearest-neighbour
// upsampling by REPEAT. The result is an image, or the packed input of a convolution.
//
// A thread takes one quad of channels of one pixel.

#include batch
#include input

#if GROUPS
@group(0) @binding(auto) var<storage> statistics: array<vec2<f32>>;
@group(0) @binding(auto) var<storage> norm_weights: array<f32>;
@group(0) @binding(auto) var<storage> biases: array<f32>;
#end
#if HALVES
@group(0) @binding(auto) var<storage, read_write> output: array<vec2<u32>>;
#else
@group(0) @binding(auto) var<storage, read_write> output: array<f32>;
#end

const QUADS = (OUTPUT_COLUMNS + 3u) / 4u;

fn activated(image: u32, channel: u32, value: f32) -> f32 {
    var result = value;
#if GROUPS
    let moments = statistics[image * GROUPS + channel / (COLUMNS / GROUPS)];
    result = (result - moments.x) * inverseSqrt(moments.y + GROUP_EPSILON);
    result = norm_weights[channel] * result + biases[channel];
#end
#if SILU
    result *= sigmoid(result);
#end
    return result;
}

fn run(group: u32) {
    let pixel = (group * THREADS + thread) / QUADS;
    let quad = (group * THREADS + thread) % QUADS;
    if pixel >= row_count() * PIXELS {
        return;
    }
    let source = pixel / WIDTH / REPEAT * (WIDTH / REPEAT) + pixel % WIDTH / REPEAT;
    var values = input_quad(source, quad);
#unroll n 4
    let channel = 4u * quad + n;
    let result = activated(pixel / PIXELS, min(channel, COLUMNS - 1u), values[n]);
    values[n] = select(0.0, SCALE * result, channel < COLUMNS);
#end
#if HALVES
    output[pixel * QUADS + quad] = narrow(values);
#else
#unroll n 4
    if 4u * quad + n < OUTPUT_COLUMNS {
        output[pixel * OUTPUT_COLUMNS + 4u * quad + n] = values[n];
    }
#end
#end
}
