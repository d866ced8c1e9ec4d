// output[row] = SCALE * table[token of row], dequantised to f32, for the tokens in one shard of the
// table. A thread takes one chunk of 32 columns.

#include batch
#include dequantise

#if FEEDBACK
// The tokens that the previous step sampled.
@group(0) @binding(auto) var<storage> previous: array<u32>;
#end
@group(0) @binding(auto) var<storage, read_write> output: array<f32>;

fn run(group: u32) {
    fill_table();
    let row = (group * THREADS + thread) / CHUNKS;
    let index = (group * THREADS + thread) % CHUNKS;
    if row >= batch.rows[0] {
        return;
    }
    var id = token_of(row).id;
#if BY_AXIS
    id = coordinates_of(row)[AXIS];
#elif FEEDBACK
    if id >= PREVIOUS_OUTPUT {
        id = min(previous[id - PREVIOUS_OUTPUT], LAST_TOKEN);
    }
#end
    let entry = id - FIRST_ROW;
    if entry >= SHARD_ROWS {
        return;
    }
    let chunk = fetch(0u, 0u, entry, index);
    let chunk_scales = scales(chunk, entry);
#unroll q 8
    let quad = SCALE * values(chunk, chunk_scales, q);
#unroll n 4
    let column = 32u * index + 4u * q + n;
    if column < COLUMNS {
        output[row * COLUMNS + column] = quad[n];
    }
#end
#end
}
