// Prepares the input of a tiled product, one workgroup a row: applies the gain, pads with zeros,
// and scales by a power of two so that f16 can hold it. The factor that undoes this, times the
// norm's, is left for the product to apply.

#include batch
#include reduce
#include input
#include staged

fn run(row: u32) {
    if row >= batch.rows[ROWS] * ROWS_EACH {
        return;
    }
    var held: array<vec4<f32>, TURNS>;
    var squares = 0.0;
    var top = 1e-30;
#unroll turn TURNS
    let quad = turn * THREADS + thread;
    let values = input_quad(row, quad);
    squares += dot(values, values);
    held[turn] = with_gain(values, quad);
    top = max(top, peak(held[turn]));
#end
    let unit = bitcast<f32>(bitcast<u32>(workgroup_max(top)) & 0x7f800000u) / 1024.0;
    let factor = unit * norm_factor(squares);
    if thread == 0u {
        row_factors[row] = factor;
    }
#unroll turn TURNS
    let quad = turn * THREADS + thread;
    if quad < QUADS {
        stage_quad(row, quad, held[turn] / unit);
    }
#end
}
