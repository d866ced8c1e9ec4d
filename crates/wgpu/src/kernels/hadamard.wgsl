// The Walsh-Hadamard transform of each run of HADAMARD_OCTETS octets, without its factor of
// 1 / √width. Consecutive threads have consecutive octets. Every thread calls it, once.

var<workgroup> own_transforms: array<mat2x4<f32>, THREADS>;

fn quad_transform(quad: vec4<f32>) -> vec4<f32> {
    let pairs = quad.xxzz + quad.yyww * vec4(1.0, -1.0, 1.0, -1.0);
    return pairs.xyxy + pairs.zwzw * vec4(1.0, 1.0, -1.0, -1.0);
}

fn hadamard(octet: mat2x4<f32>) -> mat2x4<f32> {
    let low = quad_transform(octet[0]);
    let high = quad_transform(octet[1]);
    own_transforms[thread] = mat2x4(low + high, low - high);
    workgroupBarrier();
    let own = thread % HADAMARD_OCTETS;
    var sum: mat2x4<f32>;
    for (var other = 0u; other < HADAMARD_OCTETS; other++) {
        let direction = select(1.0, -1.0, countOneBits(own & other) % 2u == 1u);
        sum += own_transforms[thread - own + other] * direction;
    }
    return sum;
}
