// RMS norm: output = weight * x / sqrt(mean(x²) + EPSILON). A workgroup takes one row.

#include batch
#include reduce
#include input

@group(0) @binding(auto) var<storage, read_write> output: array<f32>;

fn run(row: u32) {
    if row >= batch.rows[ROWS] {
        return;
    }
    var squares = 0.0;
    for (var quad = thread; 4u * quad < COLUMNS; quad += THREADS) {
        let values = input_quad(row, quad);
        squares += dot(values, values);
    }
    let factor = norm_factor(squares);
    for (var column = thread; column < COLUMNS; column += THREADS) {
        let quad = with_norm_weight(factor * input_quad(row, column / 4u), column / 4u);
        output[row * COLUMNS + column] = quad[column % 4u];
    }
}
