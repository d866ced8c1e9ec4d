// Packs a matmul's input: packed row = x * norm weight * 2^e, padded with zeros, where 2^e brings
// the row within f16's range. The row factor, 2^-e times the RMS norm's factor, is left for the
// matmul's epilogue.
//
// A workgroup takes one row.

#include batch
#include reduce
#include input
#include norm_factor
#include packed_input

fn run(row: u32) {
    if row >= row_count() * ROWS_EACH {
        return;
    }
    var held: array<vec4<f32>, TURNS>;
    var squares = 0.0;
    var largest = 1e-30;
#unroll turn TURNS
    let quad = turn * THREADS + thread;
    let values = input_quad(row, quad);
    squares += dot(values, values);
    held[turn] = with_norm_weight(values, quad);
    largest = max(largest, absmax(held[turn]));
#end
    let unit = bitcast<f32>(bitcast<u32>(workgroup_max(largest)) & 0x7f800000u) / 1024.0;
    let factor = unit * norm_factor(squares);
    if thread == 0u {
        row_factors[row] = factor;
    }
#unroll turn TURNS
    let quad = turn * THREADS + thread;
    if quad < QUADS {
        pack_quad(row, quad, held[turn] / unit);
    }
#end
}
