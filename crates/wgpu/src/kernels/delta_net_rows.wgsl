// Shared by the two kernels of DeltaNet prefill that are parallel over rows. Each defines
// `run_rows`, for RUN_ROWS rows from `offset` on in a query tile.
//
// A workgroup takes GROUP_HEADS of a row's HEADS heads, and a thread one quad of each row.
// `launch.dynamic_count` is the number of workgroups that share a tile's rows.

const GROUP_HEADS = THREADS / (DIM / 4u);
const HEAD_GROUPS = (HEADS + GROUP_HEADS - 1u) / GROUP_HEADS;

// A line for each row and head. One float of padding avoids bank conflicts.
const LINE = DIM / 4u + 1u;
var<workgroup> quad_squares: array<f32, RUN_ROWS * GROUP_HEADS * LINE>;

alias Run = array<vec4<f32>, RUN_ROWS>;

fn line_of(row: u32) -> u32 {
    return (row * GROUP_HEADS + thread / (DIM / 4u)) * LINE;
}

// Sums the squares of each row's head, for `head_squares`. Every thread calls it.
fn sum_squares(quads: ptr<function, Run>) {
    workgroupBarrier();
#unroll row RUN_ROWS
    quad_squares[line_of(row) + thread % (DIM / 4u)] = dot((*quads)[row], (*quads)[row]);
#end
    workgroupBarrier();
    if thread < RUN_ROWS * GROUP_HEADS {
        var sum = 0.0;
        for (var quad = 0u; quad < DIM / 4u; quad++) {
            sum += quad_squares[thread * LINE + quad];
        }
        quad_squares[thread * LINE] = sum;
    }
    workgroupBarrier();
}

fn head_squares(row: u32) -> f32 {
    return quad_squares[line_of(row)];
}

fn run(group: u32) {
    let index = group / HEAD_GROUPS / launch.dynamic_count;
    if index >= batch.query_tiles {
        return;
    }
    let tile = tile_record(batch.query_tiles_at, index);
    let head = group % HEAD_GROUPS * GROUP_HEADS + thread / (DIM / 4u);
    let first = group / HEAD_GROUPS % launch.dynamic_count * RUN_ROWS;
    for (var offset = first; offset < tile.count; offset += launch.dynamic_count * RUN_ROWS) {
        // Threads past the last head repeat it, and write no rows.
        let count = select(0u, tile.count - offset, head < HEADS);
        run_rows(tile, offset, count, min(head, HEADS - 1u), thread % (DIM / 4u));
    }
}
