// Shared by the prefill attention kernels: gives each workgroup one query head of one block of a
// query tile. A tile has TILE_BLOCKS blocks of BLOCK_ROWS rows. The kernel defines `attend`.

fn run(group: u32) {
    let index = group / (QUERY_HEADS * TILE_BLOCKS);
    let offset = group / QUERY_HEADS % TILE_BLOCKS * BLOCK_ROWS;
    while index < batch.query_tiles + batch.decodes && offset < query_tile_of(index).count {
        var rows = query_tile_of(index);
        rows.first += offset;
        rows.position += offset;
        rows.count = min(rows.count - offset, BLOCK_ROWS);
        attend(rows, group % QUERY_HEADS);
        break;
    }
}
