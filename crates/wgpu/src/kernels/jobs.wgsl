// What the tiled products share. A job is one tile of tokens, or of the pairs of a token and an
// expert that sort.wgsl has gathered for that expert.

#include batch
#include product

@group(0) @binding(auto) var<storage> staged: array<vec4<u32>>;
@group(0) @binding(auto) var<storage> row_factors: array<f32>;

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
    let first = min(index * TILE_TOKENS, batch.rows[ROWS]);
    return Job(0u, first, min(TILE_TOKENS, batch.rows[ROWS] - first));
#end
}

fn has_work(job: u32) -> bool {
    return job_at(job).count > 0u;
}

// Places past a job's end repeat its last row.
fn output_row(job: Job, place: u32) -> u32 {
    let at = job.first + min(place, job.count - 1u);
#if ROUTED
    return sorted_pairs[at];
#else
    return at;
#end
}

fn input_row(job: Job, place: u32) -> u32 {
    return output_row(job, place) / OUTPUTS_EACH;
}

// A gated tile is half gate and half up.
const BAND_ROWS = TILE_ROWS / MATRICES;
