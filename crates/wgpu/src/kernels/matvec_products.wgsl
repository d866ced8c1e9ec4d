// The inner step of the matvec kernels, for one weight: in fixed point with packed dot products, or
// in f32.

// The weight row of one of a thread's streams.
fn stream_row$(first_row: u32, stream: u32) -> u32 {
    return min(first_row + stream / MATRICES * 16u, SHARD_ROWS - 1u);
}

// Adds the products of one chunk of each stream, with every token. `index` counts the chunks that
// the workgroup holds.
fn accumulate$(chunks: array<Chunk$, STREAMS>, row: u32, tile: u32, index: u32) {
    var scales: array<vec4<f32>, STREAMS>;
#unroll s STREAMS
    scales[s] = scales$(chunks[s], stream_row$(row, s));
#end
#if FIXED_POINT
    // Eight-bit codes are made signed. What is left of the zero point is a shift of every code.
    const FLIPPED = select(ZERO & 128u, 128u, BYTES);
    const SHIFT = f32(FLIPPED) - f32(ZERO);
    var codes: array<array<vec4<u32>, 2>, STREAMS>;
#unroll s STREAMS
#unroll q 8
    codes[s][q / 4u][q % 4u] = codes$(chunks[s], q) ^ (FLIPPED * 0x01010101u);
#end
#end
#unroll t TOKENS
#unroll s STREAMS
    let summaries = held_summaries(t, s, index);
    let units = summaries.xz;
    let totals = summaries.yw;
    var products: vec2<f32>;
#unroll h 2
    let high = packed_dot(codes[s][h], held_codes(t, s, index, 2u * h), 0);
    products[h] = f32(packed_dot(codes[s][h], held_codes(t, s, index, 2u * h + 1u), 256 * high));
#end
    // The halves of a chunk are added before they are scaled, unless each has a scale of its own.
    var sum = sums[t * STREAMS + s];
#unroll g SCALE_GROUPS
    let total = select(totals[g], totals.x + totals.y, SCALE_GROUPS == 1u);
    var product = fma(products[g], units[g], select(0.0, SHIFT * total, SHIFT != 0.0));
    if SCALE_GROUPS == 1u {
        product = fma(products.y, units.y, product);
    }
    sum = fma(product, scales[s][g], sum);
    if OFFSETS {
        sum = fma(total, scales[s][2u + g], sum);
    }
#end
    sums[t * STREAMS + s] = sum;
#end
#end
#else
#unroll s STREAMS
#if FP8
    // A chunk has one scale, so it can multiply the sum in place of each value.
    let value_scales = vec4(1.0);
    let sum_scale = scales[s].x;
#else
    let value_scales = scales[s];
    let sum_scale = 1.0;
#end
#unroll t TOKENS
    var sum = 0.0;
#unroll q 8
#if HOLDS_FLOATS
    let inputs = input_quads[(t * ALL_CHUNKS + index) * 8u + q];
#else
    let inputs = with_norm_weight(activations(tile, t, 8u * index + q), 8u * index + q);
#end
    let values = values$(chunks[s], value_scales, q);
#unroll c 4
    sum = fma(values[c], inputs[c], sum);
#end
#end
    sums[t * STREAMS + s] = fma(sum, sum_scale, sums[t * STREAMS + s]);
#end
#end
#end
}
