// A causal convolution of each channel, with TAPS taps:
//   with GATED, for input = [B | C | u]:  output = C * convolution(B * u)
//   otherwise:                            output = silu(convolution(input))
//
// A thread takes one quad of channels, for RUN_ROWS rows of a query tile or of a decode. There are
// `launch.dynamic_count` such runs in a tile. A slot starts with the history, as [row][quad]. Only a
// sequence's first run reads that, so it also writes it, and the state can be updated in place.

#include slots

@group(0) @binding(auto) var<storage> input: array<vec4<f32>>;
@group(0) @binding(auto) var<storage> filters: array<f32>;
#if BIASED
@group(0) @binding(auto) var<storage> bias: array<vec4<f32>>;
#end
@group(0) @binding(auto) var<storage, read_write> output: array<vec4<f32>>;

const ROW_GROUPS = (QUADS + THREADS - 1u) / THREADS;

// The rows before the next, oldest first.
var<private> history: array<vec4<f32>, HISTORY>;

fn input_at(row: u32, quad: u32) -> vec4<f32> {
#if GATED
    return input[3u * row * QUADS + quad] * input[(3u * row + 2u) * QUADS + quad];
#else
    return input[row * QUADS + quad];
#end
}

// Loads the rows before one of the sequence's. `offset` is 0, or at least HISTORY.
fn load_history(tile: QueryTile, offset: u32, quad: u32) {
#unroll n HISTORY
    if offset == 0u {
        history[n] = load_state(tile, 0u, n * QUADS + quad);
    } else {
        history[n] = input_at(tile.sequence_first + offset + n - HISTORY, quad);
    }
#end
}

fn store_history(slot: u32, quad: u32) {
#unroll n HISTORY
    store_state(slot, 0u, n * QUADS + quad, history[n]);
#end
}

fn run(group: u32) {
    let index = group / ROW_GROUPS / launch.dynamic_count;
    let quad = group % ROW_GROUPS * THREADS + thread;
    if index >= batch.query_tiles + batch.decodes || quad >= QUADS {
        return;
    }
    let tile = query_tile_of(index);
    let first = tile.first + group / ROW_GROUPS % launch.dynamic_count * RUN_ROWS;
    let end = min(first + RUN_ROWS, tile.first + tile.count);
    if first >= end {
        return;
    }
    var taps: array<vec4<f32>, TAPS>;
#unroll n TAPS
    let at = 4u * quad * TAPS + n;
    taps[n] = vec4(filters[at], filters[at + TAPS], filters[at + 2u * TAPS], filters[at + 3u * TAPS]);
#end
    load_history(tile, first - tile.sequence_first, quad);

    for (var row = first; row < end; row++) {
        let newest = input_at(row, quad);
#if BIASED
        var sum = fma(newest, taps[HISTORY], bias[quad]);
#else
        var sum = newest * taps[HISTORY];
#end
#unroll n HISTORY
        sum = fma(history[n], taps[n], sum);
        history[n] = select(history[min(n + 1u, HISTORY - 1u)], newest, n + 1u == HISTORY);
#end
#if GATED
        output[row * QUADS + quad] = sum * input[(3u * row + 1u) * QUADS + quad];
#else
        output[row * QUADS + quad] = sum * sigmoids(sum);
#end
#if DRAFTS
        let slot = row_slot(tile, row - tile.sequence_first);
        if slot != NO_SLOT {
            store_history(slot, quad);
        }
#end
    }
    if first == tile.sequence_first {
        if tile.sequence_count > RUN_ROWS {
            load_history(tile, tile.sequence_count, quad);
        }
        store_history(tile.write_slot, quad);
    }
}
