// Cooperative matrices of f16 with f32 accumulators, and the workgroup memory that they are loaded
// from. The first WORKERS subgroups multiply; any others only help to load.
//
// Matrix loads need 16-byte alignment, which a driver provides only if the size of every workgroup
// variable in the kernel is a multiple of 16 bytes.

#if SIDE_16
alias MatrixA = coop_mat16x16<f16, A>;
alias MatrixB = coop_mat16x16<f16, B>;
alias Accumulator = coop_mat16x16<f32, C>;
#else
alias MatrixA = coop_mat8x8<f16, A>;
alias MatrixB = coop_mat8x8<f16, B>;
alias Accumulator = coop_mat8x8<f32, C>;
#end

fn is_worker() -> bool {
    return ALL_WORK || subgroup.id < WORKERS;
}

fn as_halves(word: u32) -> vec2<f16> {
    return bitcast<vec2<f16>>(word);
}

fn as_word(halves: vec2<f16>) -> u32 {
    return bitcast<u32>(halves);
}

// Operands are addressed in octets. Vulkan loads a matrix from vectors, which allows
// wide stores; Metal, whose matrices have a side of 8, needs scalars.
#if SIDE_16
const OCTET = 2u;
var<workgroup> operands: array<vec4<f16>, 2u * OPERAND_OCTETS>;

fn put_octet(at: u32, octet: vec4<u32>) {
    operands[2u * at] = vec4(as_halves(octet.x), as_halves(octet.y));
    operands[2u * at + 1u] = vec4(as_halves(octet.z), as_halves(octet.w));
}
#else
const OCTET = 8u;
var<workgroup> operands: array<f16, 8u * OPERAND_OCTETS>;

fn put_octet(at: u32, octet: vec4<u32>) {
#unroll w 4
    let halves = as_halves(octet[w]);
    operands[8u * at + 2u * w] = halves.x;
    operands[8u * at + 2u * w + 1u] = halves.y;
#end
}
#end

// These load the matrix whose first line starts at octet `at`. A line is a row, or a column for
// `load_transposed`.
fn load_a(at: u32, stride: u32) -> MatrixA {
    return coopLoadT<MatrixA>(&operands[at * OCTET], stride * OCTET);
}

fn load_b(at: u32, stride: u32) -> MatrixB {
    return coopLoadT<MatrixB>(&operands[at * OCTET], stride * OCTET);
}

fn load_transposed(at: u32, stride: u32) -> MatrixB {
    return coopLoad<MatrixB>(&operands[at * OCTET], stride * OCTET);
}
