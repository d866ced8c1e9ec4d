// The first kernel of DeltaNet prefill: [q | k | v] = silu(convolution(qkv)), with q and k
// L2-normalised and q scaled.

#include delta_net
#include delta_net_rows

@group(0) @binding(auto) var<storage, read_write> convolved: array<vec4<f32>>;

fn run_rows(tile: QueryTile, offset: u32, count: u32, head: u32, quad: u32) {
    // The history of a query or key head is read from the first value head that uses it.
    let part = min(head / KEY_HEADS, 2u);
    let index = head - part * KEY_HEADS;
    let value_head = index * select(VALUE_HEADS / KEY_HEADS, 1u, TILED || part == 2u);
    let own = part * QUADS + quad;
    let first = tile.first - tile.sequence_first + offset;

    let filters = convolution[head * QUADS + quad];
    var inputs: array<vec4<f32>, 3u + RUN_ROWS>;
#unroll row RUN_ROWS
    let own_row = tile.first + min(offset + row, tile.count - 1u);
    inputs[3u + row] = qkv[(own_row * QKV_HEADS + head) * QUADS + quad];
#end
#unroll row 3
    inputs[row] = convolution_input(tile, value_head, own, first + row);
#end
    var results: Run;
#unroll row RUN_ROWS
    let window = mat4x4(inputs[row], inputs[row + 1u], inputs[row + 2u], inputs[row + 3u]);
    results[row] = convolve(filters, window);
#end

    sum_squares(&results);
#unroll row RUN_ROWS
    let factor = l2_factor(head_squares(row)) * select(1.0, QUERY_SCALE, part == 0u);
    if row < count {
        let at = ((tile.first + offset + row) * QKV_HEADS + head) * QUADS + quad;
        convolved[at] = results[row] * select(factor, 1.0, part == 2u);
    }
#end
}
