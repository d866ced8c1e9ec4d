// The last kernel of DeltaNet prefill: output = norm(output) * silu(gate) for each head, in place.

#include batch
#include delta_net_rows

@group(0) @binding(auto) var<storage> gate: array<vec4<f32>>;
@group(0) @binding(auto) var<storage> norm_weight: array<vec4<f32>>;
@group(0) @binding(auto) var<storage, read_write> output: array<vec4<f32>>;

fn run_rows(tile: QueryTile, offset: u32, count: u32, head: u32, quad: u32) {
    var results: Run;
    var gates: Run;
#unroll row RUN_ROWS
    let at = ((tile.first + min(offset + row, tile.count - 1u)) * HEADS + head) * (DIM / 4u) + quad;
    results[row] = output[at];
    gates[row] = gate[at];
#end
    let weight = norm_weight[quad];
    sum_squares(&results);
#unroll row RUN_ROWS
    let normed = results[row] * inverseSqrt(head_squares(row) / f32(DIM) + EPSILON) * weight;
    if row < count {
        let at = ((tile.first + offset + row) * HEADS + head) * (DIM / 4u) + quad;
        output[at] = normed * gates[row] * sigmoids(gates[row]);
    }
#end
}
