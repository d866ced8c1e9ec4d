// output = scale * (base + norm(branch)), where the RMS norm takes each of a row's RUNS runs of
// elements. A workgroup takes one run, which is VECTORS quads or, without WHOLE_QUADS, floats.

#include batch
#include reduce

#if WHOLE_QUADS
alias Vector = vec4<f32>;
#else
alias Vector = f32;
#end

@group(0) @binding(auto) var<storage> branch: array<Vector>;
@group(0) @binding(auto) var<storage> base: array<Vector>;
@group(0) @binding(auto) var<storage> norm_weight: array<Vector>;
#if SCALED
@group(0) @binding(auto) var<storage> scale: array<f32>;
#end
@group(0) @binding(auto) var<storage, read_write> output: array<Vector>;

fn run(group: u32) {
    if group >= batch.rows[ROWS] * RUNS {
        return;
    }
    // All loads come before the reduction, so that their latencies overlap.
#if SCALED
    let output_scale = scale[0];
#else
    let output_scale = 1.0;
#end
    var weighted: array<Vector, TURNS>;
    var bases: array<Vector, TURNS>;
    var squares = Vector();
#unroll turn TURNS
    let at = min(turn * THREADS + thread, VECTORS - 1u);
    let values = branch[group * VECTORS + at];
    weighted[turn] = values * norm_weight[at];
    bases[turn] = base[group * VECTORS + at];
    squares += select(Vector(), values * values, turn * THREADS + thread < VECTORS);
#end
    let mean_square = workgroup_sum(dot(vec4<f32>(squares), vec4(0.25))) / f32(VECTORS);
    let factor = inverseSqrt(mean_square + EPSILON);
#unroll turn TURNS
    let at = turn * THREADS + thread;
    if at < VECTORS {
        output[group * VECTORS + at] = output_scale * (bases[turn] + factor * weighted[turn]);
    }
#end
}
