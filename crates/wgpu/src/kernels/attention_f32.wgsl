// Prefill flash attention, softmax(Q Kᵀ) V, in f32. In exact precision, and on GPUs without
// cooperative matrices, it serves layers whose query heads share no keys.
//
// A workgroup takes one query head of BLOCK_ROWS rows of a query tile, and walks the KV cache
// BLOCK_KEYS positions at a time. A team of LANES threads has four of the rows, one in each element
// of its vectors. Each of its threads first scores four keys, and then accumulates its own octets
// of all the block's values. All teams read the same keys and values, which come from the L1 cache.

#include attention
#include attention_output

@group(0) @binding(auto) var<storage, read_write> output: array<vec4<f32>>;

const TEAMS = BLOCK_ROWS / 4u;
const BLOCK_KEYS = 4u * LANES;

// [quad][team], with a row in each column of the matrix.
var<workgroup> queries: array<mat4x4<f32>, QUADS * TEAMS>;
// [key][team]. The padding avoids bank conflicts.
var<workgroup> probabilities: array<vec4<f32>, BLOCK_KEYS * (TEAMS + 1u)>;
var<workgroup> exchange: array<vec4<f32>, THREADS>;

// The sum or the maximum over a team. Every thread must call this, and it is a barrier.
fn across_team(own: vec4<f32>, is_max: bool) -> vec4<f32> {
    workgroupBarrier();
    exchange[thread] = own;
    workgroupBarrier();
    var total = vec4(select(0.0, LOWEST, is_max));
#unroll lane LANES
    let other = exchange[thread / LANES * LANES + lane];
    total = select(total + other, max(total, other), is_max);
#end
    return total;
}

fn attend(rows: QueryTile, head: u32) {
    let team = thread / LANES;
    let lane = thread % LANES;
    let kv_head = head / (QUERY_HEADS / KV_HEADS);
    let token = token_of(rows.first);
    let first = first_visible(rows.position);
    let last = last_visible_to(rows);
    // Lines past the tile's end repeat its last row.
    let lines = min(4u * team + vec4(0u, 1u, 2u, 3u), vec4(rows.count - 1u));

    var firsts: vec4<u32>;
    var lasts: vec4<u32>;
    var squares: vec4<f32>;
#unroll r 4
    let row = rows.first + lines[r];
    firsts[r] = first_visible(rows.position + lines[r]);
    lasts[r] = last_visible(row, rows.position + lines[r]);
    for (var quad = lane; quad < QUADS; quad += LANES) {
        squares[r] += squares0(row, head, quad);
    }
#end
    squares = across_team(squares, false);
    for (var quad = lane; quad < QUADS; quad += LANES) {
        var block: mat4x4<f32>;
#unroll r 4
        let query = rotated0(rows.first + lines[r], rows.position + lines[r], head, quad);
        block[r] = SCALE * norm_factor0(squares[r]) * query;
#end
        queries[quad * TEAMS + team] = block;
    }
    workgroupBarrier();

    var row_maxima = vec4(-1e30);
    var denominators = vec4(0.0);
    // [turn][row]
    var accumulators: array<array<mat2x4<f32>, 4>, OCTET_TURNS>;
    for (var start = first / BLOCK_KEYS * BLOCK_KEYS; start <= last; start += BLOCK_KEYS) {
        // A masked position reads a visible one instead, since the KV cache may hold NaN there.
        let wanted = start + lane + LANES * vec4(0u, 1u, 2u, 3u);
        let positions = clamp(wanted, vec4(first), vec4(last));
        var pages: vec4<u32>;
#unroll k 4
        pages[k] = page_of(token, positions[k], kv_head);
#end
        var scores: array<vec4<f32>, 4>;
        for (var octet = 0u; octet < OCTETS; octet++) {
            let low = queries[2u * octet * TEAMS + team];
            let high = queries[(2u * octet + 1u) * TEAMS + team];
#unroll k 4
            let key = unpack_octet(cached_key(pages[k], key_at(positions[k], octet)));
            scores[k] += key[0] * low + key[1] * high;
#end
        }

        var block_maxima = row_maxima;
        var value_scales: vec4<f32>;
#unroll k 4
        let scales = scales_at(pages[k], positions[k]);
        value_scales[k] = scales.y;
#unroll r 4
        let is_visible = wanted[k] >= firsts[r] && wanted[k] <= lasts[r];
        scores[k][r] = select(LOWEST, softcapped_score(scores[k][r] * scales.x), is_visible);
#end
        block_maxima = max(block_maxima, scores[k]);
#end
        block_maxima = across_team(block_maxima, true);
        let rescales = exp(row_maxima - block_maxima);
        row_maxima = block_maxima;
        denominators *= rescales;
#unroll k 4
        let own = exp(scores[k] - row_maxima);
        denominators += own;
        probabilities[(lane + k * LANES) * (TEAMS + 1u) + team] = own * value_scales[k];
#end
        workgroupBarrier();

#unroll turn OCTET_TURNS
#unroll r 4
        accumulators[turn][r] *= rescales[r];
#end
#end
        // Eight positions of one page at a time, so that the latencies of their loads overlap.
        let end = min(start + BLOCK_KEYS, last + 1u);
        for (var position = max(start, first / 8u * 8u); position < end; position += 8u) {
            let page = page_of(token, position, kv_head);
#unroll turn OCTET_TURNS
            let octet = min(turn * LANES + lane, OCTETS - 1u);
            var values: array<Octet, 8>;
#unroll n 8
            values[n] = cached_value(page, value_at(clamp(position + n, first, last), octet));
#end
#unroll n 8
            let weights = probabilities[(position + n - start) * (TEAMS + 1u) + team];
            let value = unpack_octet(values[n]);
#unroll r 4
            accumulators[turn][r] += value * weights[r];
#end
#end
#end
        }
    }

    denominators = across_team(denominators, false);
#unroll r 4
    let own_head = (rows.first + lines[r]) * QUERY_HEADS + head;
    let factor = softmax_factor(own_head, row_maxima[r], denominators[r]);
#unroll turn OCTET_TURNS
    if 4u * team + r < rows.count && turn * LANES + lane < OCTETS {
#unroll part 2
        let quad = 2u * (turn * LANES + lane) + part;
        output[own_head * QUADS + quad] =
            accumulators[turn][r][part] * factor * output_gate(own_head, quad);
#end
    }
#end
#end
}

#include query_blocks
