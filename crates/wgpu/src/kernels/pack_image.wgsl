// Packs one image in the weight layout as floats, so that the matmul kernels can compute attention
// over pixels. The matrix has a row per pixel or, if TRANSPOSED, per channel.
//
// A thread writes one 16-byte vector. The launch's range of rows is that image's pixels.

@group(0) @binding(auto) var<storage> input: array<f32>;
@group(0) @binding(auto) var<storage, read_write> output: array<vec4<u32>>;

fn quad_at(row: u32, first_column: u32) -> vec4<f32> {
    var quad: vec4<f32>;
#unroll n 4
    let place = select(vec2(row, first_column + n), vec2(first_column + n, row), TRANSPOSED);
    let pixel = launch.first_row + place.x;
    if pixel < launch.end_row && place.y < CHANNELS {
        quad[n] = SCALE * input[pixel * CHANNELS + place.y];
    }
#end
    return quad;
}

fn run(group: u32) {
    let at = group * THREADS + thread;
    let tile = at / (TILE_WORDS / 4u);
    if tile >= TILES {
        return;
    }
    let row = tile * 16u + at % 16u;
    let vector = at % (TILE_WORDS / 4u) / 16u;
#if FLOAT16
    output[at] = vec4(narrow(quad_at(row, 8u * vector)), narrow(quad_at(row, 8u * vector + 4u)));
#else
    output[at] = bitcast<vec4<u32>>(quad_at(row, 4u * vector));
#end
}
