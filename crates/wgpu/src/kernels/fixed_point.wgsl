// Activations in 16-bit fixed point, with a scale for each half of a chunk. Their high and low bytes
// are kept apart, so that packed int8 dot products can multiply them. That is as precise as the f16
// that the matrix units take, so a row's result does not depend on the kernel that its step selects.

// The largest code, whose high byte is 127.
const MAX_CODE = 32512.0;

// Sixteen activations, each `scale * (256 * high + low)`.
struct FixedHalf {
    high: vec4<u32>,
    low: vec4<u32>,
    // The scale, and the sum of the rounded activations.
    summary: vec2<f32>,
}

fn to_fixed_point(quads: array<vec4<f32>, 4>) -> FixedHalf {
    let largest =
        max(max(absmax(quads[0]), absmax(quads[1])), max(absmax(quads[2]), absmax(quads[3])));
    let inverse = MAX_CODE / max(largest, 1e-30);
    var fixed: FixedHalf;
    var sums = vec2(0);
    // Rounding would hide a NaN or an infinity, which must reach the result.
    var non_finite = 0u;
#unroll q 4
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits. A further 128 rounds the high
    // byte to nearest, so that the low one is signed.
    let bits = bitcast<vec4<u32>>(quads[q].xzyw * inverse + 12583040.0);
    fixed.high[q] = pack4xU8(bits >> vec4(8u));
    fixed.low[q] = pack4xU8(bits) ^ 0x80808080u;
    sums.x += dot4I8Packed(fixed.high[q], 0x01010101u);
    sums.y += dot4I8Packed(fixed.low[q], 0x01010101u);
    non_finite = max(non_finite, bitcast<u32>(dot(quads[q], vec4(0.25))) & 0x7fffffffu);
#end
    let scale = select(largest / MAX_CODE, bitcast<f32>(non_finite), non_finite >= 0x7f800000u);
    fixed.summary = vec2(scale, scale * f32(256 * sums.x + sums.y));
    return fixed;
}
