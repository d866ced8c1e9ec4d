// Implicit im2col: presents a convolution's input to the matmul kernels as rows that are never
// stored. An output pixel's row is the input under its window, tap by tap.

// The output pixel's column and line, and the pixel at which its input image starts.
alias Source = vec3<u32>;

fn source_of(tile: TokenTile, offset: u32) -> Source {
    let row = input_row(tile, offset);
    let pixel = row % ROWS_EACH;
    return vec3(pixel % OUTPUT_SIDE, pixel / OUTPUT_SIDE, row / ROWS_EACH * WIDTH * HEIGHT);
}

fn packed_vector(source: Source, index: u32) -> vec4<u32> {
    let tap = index / PIXEL_VECTORS;
    let last = vec2<i32>(vec2(WIDTH, HEIGHT) * REPEAT) - 1;
    var at = vec2<i32>(source.xy * WINDOW_STRIDE + vec2(tap % SIZE, tap / SIZE)) - i32(PADDING);
#if REFLECTS
    at = last - abs(last - abs(at));
#end
    let pixel = vec2<u32>(at) / REPEAT;
    let start = (source.z + pixel.y * WIDTH + pixel.x) * PIXEL_VECTORS;
    var vector = vec4(0u);
    if all(vec2<u32>(at) <= vec2<u32>(last)) & (tap < SIZE * SIZE) {
        vector = packed[start + index % PIXEL_VECTORS];
    }
    return vector;
}

fn row_factor(tile: TokenTile, offset: u32) -> f32 {
    return FACTOR;
}
