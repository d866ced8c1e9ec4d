// The batch, as step.rs writes it.

struct Batch {
    // How many tokens and how many outputs there are.
    rows: array<u32, 2>,
    // How many runs there are: rows of one sequence that flash.wgsl takes together.
    runs: u32,
    // One record for each token, two for each output, one for each run, then the page tables.
    records: array<vec4<u32>>,
}

@group(0) @binding(auto) var<storage> batch: Batch;

struct Token {
    id: u32,
    position: u32,
    // Where its page tables start: for full layers, then for sliding ones.
    tables: vec2<u32>,
}

fn token_of(row: u32) -> Token {
    let record = batch.records[row];
    return Token(record.x, record.y, record.zw);
}

struct Output {
    row: u32,
    wanted: u32,
    top_k: u32,
    seed: u32,
    temperature: f32,
    top_p: f32,
    min_p: f32,
}

fn output_of(index: u32) -> Output {
    let whole = batch.records[batch.rows[0] + 2u * index];
    let real = bitcast<vec4<f32>>(batch.records[batch.rows[0] + 2u * index + 1u]);
    return Output(whole.x, whole.y, whole.z, whole.w, real.x, real.y, real.z);
}

struct Run {
    first: u32,
    count: u32,
}

fn run_of(index: u32) -> Run {
    let record = batch.records[batch.rows[0] + 2u * batch.rows[1] + index];
    return Run(record.x, record.y);
}

fn page_entry(at: u32) -> u32 {
    return batch.records[at / 4u][at % 4u];
}
