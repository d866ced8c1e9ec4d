// Writes a row for each assignment of a token to an expert: its row of `rows`, in that expert's
// order of columns. READERS assignments share a row. A thread takes one element.

#include batch

@group(0) @binding(auto) var<storage> rows: array<f32>;
@group(0) @binding(auto) var<storage> experts: array<u32>;
@group(0) @binding(auto) var<storage> orders: array<f32>;
@group(0) @binding(auto) var<storage, read_write> output: array<f32>;

fn run(group: u32) {
    let at = group * THREADS + thread;
    let assignment = at / COLUMNS;
    if assignment >= row_count() * TOP_K {
        return;
    }
    let column = orders[experts[assignment] * COLUMNS + at % COLUMNS];
    output[at] = rows[assignment / READERS * COLUMNS + min(u32(max(column, 0.0)), COLUMNS - 1u)];
}
