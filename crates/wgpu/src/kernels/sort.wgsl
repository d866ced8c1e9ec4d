// Gathers the pairs of a token and an expert by expert, and cuts each expert's into jobs of one
// tile. One workgroup does it all; the fan is the number of jobs to fill.
//
// The order within an expert varies from run to run, but no pair's result depends on its place.

#include batch

struct Job {
    expert: u32,
    first: u32,
    count: u32,
}

@group(0) @binding(auto) var<storage> experts: array<u32>;
@group(0) @binding(auto) var<storage, read_write> jobs: array<Job>;
@group(0) @binding(auto) var<storage, read_write> sorted_pairs: array<u32>;

var<workgroup> cursors: array<atomic<u32>, EXPERTS>;
var<workgroup> counts: array<u32, EXPERTS>;

fn run(group: u32) {
    let pairs = batch.rows[ROWS] * TOP_K;
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        atomicStore(&cursors[expert], 0u);
    }
    workgroupBarrier();
    for (var pair = thread; pair < pairs; pair += THREADS) {
        atomicAdd(&cursors[experts[pair]], 1u);
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        counts[expert] = atomicLoad(&cursors[expert]);
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        var first = 0u;
        var job = 0u;
        for (var other = 0u; other < expert; other++) {
            first += counts[other];
            job += div_ceil(counts[other], TILE_TOKENS);
        }
        atomicStore(&cursors[expert], first);
        for (var done = 0u; done < counts[expert]; done += TILE_TOKENS) {
            jobs[job] = Job(expert, first + done, min(TILE_TOKENS, counts[expert] - done));
            job++;
        }
        for (; expert == EXPERTS - 1u && job < launch.fan; job++) {
            jobs[job] = Job(0u, 0u, 0u);
        }
    }
    workgroupBarrier();
    for (var pair = thread; pair < pairs; pair += THREADS) {
        sorted_pairs[atomicAdd(&cursors[experts[pair]], 1u)] = pair;
    }
}
