// Shared by the kernels of recurrent ops: the slots of their state, each of which is SLOT_RECORDS
// records of RECORD_QUADS, and the time step by which a state decays.

#include batch

// A state that is larger than a binding lies in several, with SHARD_RECORDS records in each.
#each SHARD
@group(0) @binding(auto) var<storage, read_write> state$: array<vec4<f32>>;
#end

// One quad of a record before the step. At position 0 it is zero, whatever the slot holds.
fn load_state(tile: QueryTile, record: u32, at: u32) -> vec4<f32> {
    let is_fresh = tile.position == tile.first - tile.sequence_first;
    let index = select(tile.read_slot, tile.write_slot, is_fresh) * SLOT_RECORDS + record;
    var quad: vec4<f32>;
#each SHARD
    if SHARD == 1u || index / SHARD_RECORDS == $u {
        quad = state$[(index - $u * SHARD_RECORDS) * RECORD_QUADS + at];
    }
#end
    return select(quad, vec4(0.0), is_fresh);
}

// The slot that receives the state after a row that is not its sequence's last, or NO_SLOT.
fn row_slot(tile: QueryTile, offset: u32) -> u32 {
    let slot = batch_word(tile.row_slots_at + min(offset, ROW_SLOTS - 1u));
    return select(NO_SLOT, slot, offset < ROW_SLOTS);
}

fn store_state(slot: u32, record: u32, at: u32, quad: vec4<f32>) {
    let index = slot * SLOT_RECORDS + record;
#each SHARD
    if SHARD == 1u || index / SHARD_RECORDS == $u {
        state$[(index - $u * SHARD_RECORDS) * RECORD_QUADS + at] = quad;
    }
#end
}

// Where the query tiles of a sequence end, or 0 if there is no such sequence.
//
// A sequence's tiles are stored last first. So the last tile is the first of its sequence, and tells
// how many tiles to go back for the sequence before. The workgroups that have a sequence then all
// come first in the grid, and spread evenly over the GPU.
fn end_of_tiles(sequence: u32) -> u32 {
    var end = batch.query_tiles;
    for (var skipped = sequence; skipped > 0u && end > 0u; skipped--) {
        let tile = tile_record(batch.query_tiles_at, end - 1u);
        end -= div_ceil(tile.sequence_count, tile.count);
    }
    return end;
}

// `log` has an absolute error near 1, which a large decay rate would magnify, so small terms take
// the series of log(1 + x).
fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    let series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0 - small * (0.25 - small * 0.2))));
    return max(x, 0.0) + select(log(1.0 + small), series, small < 0.05);
}
