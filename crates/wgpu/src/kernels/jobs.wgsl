// What the tiled products share. A job is one tile of tokens, or of the pairs of a token and an
// expert that sort.wgsl has gathered for that expert.

#include batch
#include product

@group(0) @binding(auto) var<storage> staged: array<vec4<u32>>;

struct Job {
    expert: u32,
    first: u32,
    count: u32,
}

#if ROUTED
@group(0) @binding(auto) var<storage> jobs: array<Job>;
@group(0) @binding(auto) var<storage> sorted_pairs: array<u32>;
#end

fn job_at(index: u32) -> Job {
#if ROUTED
    return jobs[index];
#else
    let end = min(launch.end_row, batch.rows[ROWS] * ROWS_EACH);
    let first = min(launch.first_row + index * TILE_TOKENS, end);
    return Job(0u, first, min(TILE_TOKENS, end - first));
#end
}

fn has_work(job: u32) -> bool {
    return job_at(job / SPLITS).count > 0u;
}

// Places past a job's end repeat its last row.
fn row_of(job: Job, place: u32) -> u32 {
    let at = job.first + min(place, job.count - 1u);
#if ROUTED
    return sorted_pairs[at];
#else
    return at;
#end
}

// The output, or the input, may hold the launch's own rows alone.
fn output_row(job: Job, place: u32) -> u32 {
#if OWN_OUTPUT
    return row_of(job, place) - launch.first_row;
#else
    return row_of(job, place);
#end
}

fn input_row(job: Job, place: u32) -> u32 {
#if OWN_INPUT
    return row_of(job, place) - launch.first_row;
#elif ROUTED
    return row_of(job, place) / PAIRS_EACH;
#else
    return row_of(job, place);
#end
}

#if PATCHES
#include patches
#else
@group(0) @binding(auto) var<storage> row_factors: array<f32>;

// Where a row of input starts.
alias Source = u32;

fn source_of(job: Job, place: u32) -> Source {
    return input_row(job, place) * (PADDED_COLUMNS / VECTOR_COLUMNS);
}

fn staged_vector(source: Source, index: u32) -> vec4<u32> {
    return staged[source + index];
}

fn row_factor(job: Job, place: u32) -> f32 {
    return row_factors[input_row(job, place)];
}
#end

// A gated tile is half gate and half up.
const BAND_ROWS = TILE_ROWS / MATRICES;
