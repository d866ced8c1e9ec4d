// The second pass of group norm: merges the results of group_norm_moments.wgsl into each group's
// mean and variance. A workgroup takes one group of one image.

#include batch
#include reduce

@group(0) @binding(auto) var<storage> moments: array<vec2<f32>>;
@group(0) @binding(auto) var<storage, read_write> output: array<vec2<f32>>;

const MEMBERS = CHANNELS / GROUPS;

// The mean of the distances from `origin`, and the mean of their squares.
fn distances(start: u32, origin: f32) -> vec2<f32> {
    var sums = vec2(0.0);
    for (var at = thread; at < RUNS * MEMBERS; at += THREADS) {
        let own = moments[start + at / MEMBERS * CHANNELS + at % MEMBERS];
        let count = min(RUN_PIXELS, PIXELS - at / MEMBERS * RUN_PIXELS);
        let distance = own.x - origin;
        sums += f32(count) * vec2(distance, own.y + distance * distance);
    }
    return vec2(workgroup_sum(sums.x), workgroup_sum(sums.y)) / f32(PIXELS * MEMBERS);
}

fn run(group: u32) {
    if group >= row_count() * GROUPS {
        return;
    }
    let start = group / GROUPS * RUNS * CHANNELS + group % GROUPS * MEMBERS;
    let mean = moments[start].x + distances(start, moments[start].x).x;
    let variance = distances(start, mean).y;
    if thread == 0u {
        output[group] = vec2(mean, variance);
    }
}
