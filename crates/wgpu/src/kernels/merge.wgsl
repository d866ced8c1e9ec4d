// Joins the spans of a split attention, one thread a quad. The fan is their number. Each span has
// its sums, then its highest score and its mass.

#include batch

@group(0) @binding(auto) var<storage> spans: array<vec4<f32>>;
@group(0) @binding(auto) var<storage, read_write> output: array<vec4<f32>>;

fn run(group: u32) {
    let at = group * THREADS + thread;
    let head = at / QUADS;
    if head >= batch.rows[0] * QUERY_HEADS {
        return;
    }
    var top = -1e30;
    var mass = 0.0;
    var sum = vec4(0.0);
    for (var first = 0u; first < launch.fan; first += SPAN_MULTIPLE) {
#unroll n SPAN_MULTIPLE
        let start = (head * launch.fan + first + n) * (QUADS + 1u);
        let summary = spans[start + QUADS];
        let factors = exp(vec2(top, summary.x) - max(top, summary.x));
        top = max(top, summary.x);
        mass = dot(factors, vec2(mass, summary.y));
        sum = factors.x * sum + factors.y * spans[start + at % QUADS];
#end
    }
    output[at] = sum / mass;
}
