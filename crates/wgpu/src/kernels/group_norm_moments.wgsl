// The first pass of group norm: the mean and variance of each channel over each run of RUN_PIXELS
// pixels. A thread takes one channel of one run.
//
// It sums deviations from the first value, to avoid cancellation when the mean is large.

#include batch

@group(0) @binding(auto) var<storage> input: array<f32>;
@group(0) @binding(auto) var<storage, read_write> moments: array<vec2<f32>>;

fn run(group: u32) {
    let at = group * THREADS + thread;
    let image = at / CHANNELS / RUNS;
    if image >= row_count() {
        return;
    }
    let first = at / CHANNELS % RUNS * RUN_PIXELS;
    let count = min(RUN_PIXELS, PIXELS - first);
    let start = (image * PIXELS + first) * CHANNELS + at % CHANNELS;
    let origin = input[start];
    var sums = vec2(0.0);
    for (var done = 0u; done < count; done += 16u) {
#unroll n 16
        // Pixels past the end read the first, which adds nothing.
        let distance = input[start + select(0u, done + n, done + n < count) * CHANNELS] - origin;
        sums += vec2(distance, distance * distance);
#end
    }
    sums /= f32(count);
    moments[at] = vec2(origin + sums.x, max(sums.y - sums.x * sums.x, 0.0));
}
