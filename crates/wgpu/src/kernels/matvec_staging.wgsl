// Brings what quantise_input.wgsl wrote into matvec.wgsl's workgroup memory, one round of chunks at
// a time, for every token of a tile. Loading and storing are apart, so that a round's loads are in
// flight while the round before it is multiplied.

@group(0) @binding(auto) var<storage> all_codes: array<vec4<u32>>;
@group(0) @binding(auto) var<storage> all_summaries: array<vec2<f32>>;
@group(0) @binding(auto) var<storage> row_factors: array<f32>;

const HELD_HALVES = TOKENS * 2u * ROUND;

var<private> next_codes: array<vec4<u32>, CODE_LOADS>;
var<private> next_summaries: array<vec2<f32>, SUMMARY_LOADS>;

// Where one of the halves that the workgroup holds comes from. Those past an end repeat the last.
fn source_half(tile: u32, first_chunk: u32, held: u32) -> u32 {
    let row = row_of(tile, min(held / (2u * ROUND), TOKENS - 1u));
    return row * 2u * ALL_CHUNKS + min(2u * first_chunk + held % (2u * ROUND), 2u * ALL_CHUNKS - 1u);
}

fn fetch_inputs(tile: u32, first_chunk: u32) {
#unroll n CODE_LOADS
    let at = n * THREADS + thread;
    next_codes[n] = all_codes[2u * source_half(tile, first_chunk, at / 2u) + at % 2u];
#end
#unroll n SUMMARY_LOADS
    next_summaries[n] = all_summaries[source_half(tile, first_chunk, n * THREADS + thread)];
#end
}

fn put_inputs() {
#unroll n CODE_LOADS
    if n * THREADS + thread < 2u * HELD_HALVES {
        input_codes[n * THREADS + thread] = next_codes[n];
    }
#end
#unroll n SUMMARY_LOADS
    if n * THREADS + thread < HELD_HALVES {
        summaries[n * THREADS + thread] = next_summaries[n];
    }
#end
}
