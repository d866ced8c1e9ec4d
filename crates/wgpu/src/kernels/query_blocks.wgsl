// Shared by the prefill attention kernels: gives each workgroup one query head of one block of a
// query tile. A tile has TILE_BLOCKS blocks of BLOCK_ROWS rows. The kernel defines `attend`.

fn run(group: u32) {
    let blocks = (batch.query_tiles + batch.decodes) * TILE_BLOCKS;
    // Where all rows see all keys, the workgroups that run together share a few heads' keys in the
    // cache. Otherwise the longest blocks of all heads go first.
    let head = select(group % QUERY_HEADS, group / max(blocks, 1u), BY_ROW);
    let block = select(group / QUERY_HEADS, group % max(blocks, 1u), BY_ROW);
    let index = block / TILE_BLOCKS;
    let offset = block % TILE_BLOCKS * BLOCK_ROWS;
    while head < QUERY_HEADS && block < blocks && offset < query_tile_of(index).count {
        var rows = query_tile_of(index);
        rows.first += offset;
        rows.position += offset;
        rows.count = min(rows.count - offset, BLOCK_ROWS);
        attend(rows, head);
        break;
    }
}
