// Makes f16 operands of the queries of attention_prefill.wgsl.

// This thread's octets of the queries, after their norm and RoPE, and scaled to fit f16. What each
// octet adds to its row's norm and scale, and then the row's factor, pass through `exchange`.
fn query_octets(rows: QueryTile, head: u32) -> array<vec4<u32>, QUERY_LOADS> {
    var held: array<mat2x4<f32>, QUERY_LOADS>;
    var squares: array<f32, QUERY_LOADS>;
#unroll n QUERY_LOADS
    let at = (n * THREADS + thread) % (BLOCK_ROWS * OCTETS);
    let own = min(at / OCTETS, rows.count - 1u);
    let row = rows.first + own;
    let quad = at % OCTETS * 2u;
    let low = rotated0(row, rows.position + own, head, quad);
    let high = rotated0(row, rows.position + own, head, quad + 1u);
    held[n] = mat2x4(SCALE * low, SCALE * high);
    squares[n] = squares0(row, head, quad) + squares0(row, head, quad + 1u);
    exchange[at % OCTETS * EXCHANGE_STRIDE + at / OCTETS] = octet_absmax(held[n]);
#end
    workgroupBarrier();
    var largest = 0.0;
#unroll octet OCTET_COUNT
    largest = max(largest, exchange[exchange_at(octet)]);
#end
    workgroupBarrier();
    var row_squares = 0.0;
#if QUERY_NORMED
#unroll n QUERY_LOADS
    let at = (n * THREADS + thread) % (BLOCK_ROWS * OCTETS);
    exchange[at % OCTETS * EXCHANGE_STRIDE + at / OCTETS] = squares[n];
#end
    workgroupBarrier();
#unroll octet OCTET_COUNT
    row_squares += exchange[exchange_at(octet)];
#end
    workgroupBarrier();
#end
    let factor = norm_factor0(row_squares);
    query_scale = f16_scale(factor * largest);
    if thread < BLOCK_ROWS {
        exchange[exchange_at(0u)] = query_scale;
        exchange[exchange_at(1u)] = factor;
    }
    workgroupBarrier();
    var octets: array<vec4<u32>, QUERY_LOADS>;
#unroll n QUERY_LOADS
    let at = (n * THREADS + thread) % (BLOCK_ROWS * OCTETS);
    let normed = held[n] * exchange[EXCHANGE_STRIDE + at / OCTETS];
    octets[n] = scaled_halves(normed, exchange[at / OCTETS]);
#end
    return octets;
}

#if LATENT
@group(0) @binding(auto) var<storage> prepared: array<mat2x4<f32>>;

var<private> rotated_query_scale: f32;

// Scales the rotated queries to fit f16, and puts them in `operands`.
fn stage_rotated_queries(row: u32, head: u32) {
    let start = (row * QUERY_HEADS + head) * KEY_OCTETS;
    var largest = 0.0;
#unroll octet KEY_OCTETS
    largest = max(largest, octet_absmax(prepared[start + octet]));
#end
    rotated_query_scale = f16_scale(largest);
    for (var octet = thread / BLOCK_ROWS; octet < KEY_OCTETS; octet += ROW_LANES) {
        let halves = scaled_halves(prepared[start + octet], rotated_query_scale);
        put_octet(thread % BLOCK_ROWS * KEY_STRIDE + octet, halves);
    }
}
#end
