// output = scale * (base + weight * x / sqrt(mean(x²) + EPSILON) + bias), for each of a row's RUNS
// runs of elements. With CENTRED, x has its mean taken out first, which makes this LayerNorm. All
// operands but x are optional, and no op has both a base and a bias.
//
// A workgroup takes one run, which is VECTORS quads or, without WHOLE_QUADS, floats.

#include batch
#include reduce

#if WHOLE_QUADS
alias Vector = vec4<f32>;
#else
alias Vector = f32;
#end

@group(0) @binding(auto) var<storage> input: array<Vector>;
#if WEIGHTED
@group(0) @binding(auto) var<storage> weight: array<Vector>;
#end
#if BIASED
@group(0) @binding(auto) var<storage> bias: array<Vector>;
#end
#if RESIDUAL
@group(0) @binding(auto) var<storage> base: array<Vector>;
#end
#if SCALED
@group(0) @binding(auto) var<storage> scale: array<f32>;
#end
@group(0) @binding(auto) var<storage, read_write> output: array<Vector>;

// The mean over a run, given each thread's sums.
fn mean_of(sums: Vector) -> f32 {
    return workgroup_sum(dot(vec4<f32>(sums), vec4(0.25))) / f32(VECTORS);
}

fn run(group: u32) {
    if group >= row_count() * RUNS {
        return;
    }
    // All loads come before the reductions, so that their latencies overlap.
    var output_scale = 1.0;
#if SCALED
    output_scale = scale[0];
#end
    var values: array<Vector, TURNS>;
    var weights: array<Vector, TURNS>;
    var terms: array<Vector, TURNS>;
    var sums = Vector();
#unroll turn TURNS
    let at = min(turn * THREADS + thread, VECTORS - 1u);
    values[turn] = input[group * VECTORS + at];
    weights[turn] = Vector(1.0);
#if WEIGHTED
    weights[turn] = weight[at];
#end
#if BIASED
    terms[turn] = bias[at];
#elif RESIDUAL
    terms[turn] = base[group * VECTORS + at];
#end
    sums += select(Vector(), values[turn], turn * THREADS + thread < VECTORS);
#end
    var mean = 0.0;
#if CENTRED
    mean = mean_of(sums);
#end
    var squares = Vector();
#unroll turn TURNS
    values[turn] -= mean;
    squares += select(Vector(), values[turn] * values[turn], turn * THREADS + thread < VECTORS);
    values[turn] *= weights[turn];
#end
    let factor = inverseSqrt(mean_of(squares) + EPSILON);
#unroll turn TURNS
    let at = turn * THREADS + thread;
    if at < VECTORS {
        output[group * VECTORS + at] = output_scale * (terms[turn] + factor * values[turn]);
    }
#end
}
