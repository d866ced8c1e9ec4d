// The encoded batch, as graph/src/encoding.rs writes it.

struct Batch {
    length: u32,
    // The true count of each row space: tokens, outputs, images, text, patches.
    rows: array<u32, 5>,
    decodes: u32,
    query_tiles: u32,
    // Where each section starts, in words from the start of this struct.
    outputs_at: u32,
    decodes_at: u32,
    query_tiles_at: u32,
    output_tiles_at: u32,
    pages_at: u32,
    // For each row space, the lists of its rows' tokens and adapters.
    row_tokens_at: array<u32, 5>,
    adapters_at: array<u32, 5>,
    // The sections, tokens first.
    quads: array<vec4<u32>>,
}

@group(0) @binding(auto) var<storage> batch: Batch;

// The true count of the op's rows. ROWS is its row space. A launch on a slice of them, up to
// SLICE_END, counts its rows from SLICE_START, where its bindings start.
fn row_count() -> u32 {
#if SLICE_END
    return clamp(batch.rows[ROWS], SLICE_START, SLICE_END) - SLICE_START;
#else
    return batch.rows[ROWS];
#end
}

// The four words from word `at` on, which is a multiple of 4.
fn batch_quad(at: u32) -> vec4<u32> {
    return batch.quads[at / 4u - HEADER_QUADS];
}

fn batch_word(at: u32) -> u32 {
    return batch.quads[at / 4u - HEADER_QUADS][at % 4u];
}

struct Token {
    id: u32,
    position: u32,
    // Its sequence's page table for state group g starts at word tables_at + g * table_length.
    tables_at: u32,
    table_length: u32,
}

fn token_of(row: u32) -> Token {
    let record = batch.quads[3u * row];
    return Token(record.x, record.y, batch.pages_at + record.z, record.w);
}

fn coordinates_of(token: u32) -> vec4<u32> {
    return batch.quads[3u * token + 1u];
}

// The last position that a token sees in a layer whose mask is by row.
fn last_visible_of(token: u32) -> u32 {
    return batch.quads[3u * token + 2u].x;
}

fn is_patch(token: u32) -> bool {
    return batch.quads[3u * token + 2u].y == 1u;
}

// A token's row among the patches, or among the text.
fn own_row_of(token: u32) -> u32 {
    return batch.quads[3u * token + 2u].z;
}

struct Output {
    row: u32,
    target_id: u32,
    top_k: u32,
    seed: u32,
    temperature: f32,
    top_p: f32,
    min_p: f32,
    top_log_probs: bool,
    biases_at: u32,
    bias_count: u32,
    // 0 for none.
    mask_at: u32,
    pooled: u32,
}

fn output_of(index: u32) -> Output {
    let at = batch.outputs_at + 12u * index;
    let first = batch_quad(at);
    let second = batch_quad(at + 4u);
    let third = batch_quad(at + 8u);
    let filters = bitcast<vec3<f32>>(second.xyz);
    return Output(
        first.x, first.y, first.z, first.w,
        filters.x, filters.y, filters.z, second.w == 1u,
        third.x, third.y, third.z, third.w,
    );
}

// The adapter of one of the op's rows.
fn adapter_of(row: u32) -> u32 {
#if SLICE_END
    return batch_word(batch.adapters_at[ROWS] + SLICE_START + row);
#else
    return batch_word(batch.adapters_at[ROWS] + row);
#end
}

// Consecutive rows of one sequence: a query tile, or all the rows of a decode.
struct QueryTile {
    first: u32,
    count: u32,
    position: u32,
    // The sequence's rows in this step.
    sequence_first: u32,
    sequence_count: u32,
    // The slots of its recurrent state, before and after the step.
    read_slot: u32,
    write_slot: u32,
    // The word at which its row slots start.
    row_slots_at: u32,
    // The highest `last_visible_of` among its rows.
    last_visible: u32,
}

const TILE_RECORD_WORDS = 18u;

fn tile_record(section_at: u32, index: u32) -> QueryTile {
    let at = section_at + TILE_RECORD_WORDS * index;
    return QueryTile(
        batch_word(at), batch_word(at + 1u), batch_word(at + 2u),
        batch_word(at + 5u), batch_word(at + 6u),
        batch_word(at + 7u), batch_word(at + 8u), at + 9u, batch_word(at + 17u),
    );
}

// The query tiles come first, then the decodes.
fn query_tile_of(index: u32) -> QueryTile {
    let is_decode = index >= batch.query_tiles;
    let section_at = select(batch.query_tiles_at, batch.decodes_at, is_decode);
    return tile_record(section_at, index - select(0u, batch.query_tiles, is_decode));
}

// The position and page tables of an output row's token. The id is left 0.
fn token_of_output(index: u32) -> Token {
    let at = batch.output_tiles_at + TILE_RECORD_WORDS * index;
    let tables_at = batch.pages_at + batch_word(at + 3u);
    return Token(0u, batch_word(at + 2u), tables_at, batch_word(at + 4u));
}
