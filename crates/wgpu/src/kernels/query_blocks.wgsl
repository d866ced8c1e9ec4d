// Shared by the prefill attention kernels: gives each workgroup one query head of one block of a
// query tile. A tile has TILE_BLOCKS blocks of BLOCK_ROWS rows. The kernel defines `attend`.
//
// The last rows see the most positions, so they start first.

fn run(group: u32) {
    let blocks = (batch.query_tiles + batch.decodes) * TILE_BLOCKS;
    let block = blocks - 1u - group / QUERY_HEADS;
    let index = block / TILE_BLOCKS;
    let offset = block % TILE_BLOCKS * BLOCK_ROWS;
    while group / QUERY_HEADS < blocks && offset < query_tile_of(index).count {
        var rows = query_tile_of(index);
        rows.first += offset;
        rows.position += offset;
        rows.count = min(rows.count - offset, BLOCK_ROWS);
        attend(rows, group % QUERY_HEADS);
        break;
    }
}
