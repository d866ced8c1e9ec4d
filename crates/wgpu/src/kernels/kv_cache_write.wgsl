// K[position] = RoPE(norm(key)) and V[position] = norm(value), for each row of the step.
//
// A thread takes one octet. A workgroup takes whole heads, since a head's scale depends on all of
// its octets.
//
// With CACHE_INT8, keys get a Hadamard transform too, and so must the queries. The workgroups after
// the first `launch.dynamic_count` write those, for attention kernels whose queries are PREPARED.
// With LATENT, those workgroups write the rotated part of the queries, times SCALE.

#include attention

const HEADS_EACH = THREADS / OCTETS;
const NEW_OCTETS = THREADS;

// This thread's head, among the heads of all rows. A spare thread repeats the last, and has 0 in y.
fn own_head(group: u32, heads: u32) -> vec2<u32> {
    let at = group * HEADS_EACH + thread / OCTETS;
    let count = row_count() * heads;
    return vec2(min(at, count - 1u), u32(thread < HEADS_EACH * OCTETS && at < count));
}

#if WRITES_CACHE
fn write_keys_and_values(group: u32) {
    let head = own_head(group, KV_HEADS);
    let row = head.x / KV_HEADS;
    let octet = thread % OCTETS;
    let unrounded = new_octet(row, head.x % KV_HEADS, octet, thread - octet);
    workgroupBarrier();
    if head.y == 1u {
        write_to_cache(token_of(row), head.x % KV_HEADS, octet, rounded(unrounded, thread - octet));
    }
}
#end

#if CACHE_INT8
#include hadamard

@group(0) @binding(auto) var<storage, read_write> prepared: array<mat2x4<f32>>;

var<workgroup> octet_squares: array<f32, THREADS>;

fn prepare_queries(group: u32) {
    let own = own_head(group, QUERY_HEADS);
    let row = own.x / QUERY_HEADS;
    let head = own.x % QUERY_HEADS;
    let position = token_of_query(row).position;
    let octet = thread % OCTETS;
    octet_squares[thread] = squares0(row, head, 2u * octet) + squares0(row, head, 2u * octet + 1u);
    let low = rotated0(row, position, head, 2u * octet);
    let query = hadamard(mat2x4(low, rotated0(row, position, head, 2u * octet + 1u)));
    if own.y == 1u {
        var squares = 0.0;
        for (var other = 0u; other < OCTETS; other++) {
            squares += octet_squares[thread - octet + other];
        }
        // The queries take the factors of both transforms.
        let factor = norm_factor0(squares) / f32(8u * HADAMARD_OCTETS);
        prepared[own.x * OCTETS + octet] = query * factor;
    }
}
#elif LATENT
@group(0) @binding(auto) var<storage, read_write> prepared: array<vec4<f32>>;

fn prepare_queries(group: u32) {
    const KEY_QUADS = 2u * KEY_OCTETS;
    let at = group * THREADS + thread;
    let head = at / KEY_QUADS;
    let row = head / QUERY_HEADS;
    if row < row_count() {
        let position = token_of(row).position;
        prepared[at] = SCALE * rotated0(row, position, head % QUERY_HEADS, at % KEY_QUADS);
    }
}
#end

fn run(group: u32) {
    if group < launch.dynamic_count {
#if WRITES_CACHE
        write_keys_and_values(group);
#end
    } else {
#if PREPARES
        prepare_queries(group - launch.dynamic_count);
#end
    }
}
