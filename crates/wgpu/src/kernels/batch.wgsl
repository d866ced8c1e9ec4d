// The batch, as step.rs writes it.

struct Batch {
    // How many tokens and how many outputs there are.
    rows: array<u32, 2>,
    // How many runs there are: rows of one sequence that flash.wgsl takes together.
    runs: u32,
    // Two records for each token, three for each output, one for each run, then the page tables.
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
    let record = batch.records[2u * row];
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

fn output_record(index: u32, part: u32) -> vec4<u32> {
    return batch.records[2u * batch.rows[0] + 3u * index + part];
}

fn output_of(index: u32) -> Output {
    let whole = output_record(index, 0u);
    let real = bitcast<vec4<f32>>(output_record(index, 1u));
    return Output(whole.x, whole.y, whole.z, whole.w, real.x, real.y, real.z);
}

struct Steering {
    first_bias: u32,
    bias_count: u32,
    mask: u32,
    ranked: bool,
}

fn steering_of(index: u32) -> Steering {
    let record = output_record(index, 2u);
    return Steering(record.x, record.y, record.z, record.w == 1u);
}

// The adapter of one of the op's rows.
fn adapter_of(row: u32) -> u32 {
#if ROWS
    return batch.records[2u * output_of(row).row + 1u].x;
#else
    return batch.records[2u * row + 1u].x;
#end
}

struct Run {
    first: u32,
    count: u32,
}

fn run_of(index: u32) -> Run {
    let record = output_record(batch.rows[1], index);
    return Run(record.x, record.y);
}

fn page_entry(at: u32) -> u32 {
    return batch.records[at / 4u][at % 4u];
}
