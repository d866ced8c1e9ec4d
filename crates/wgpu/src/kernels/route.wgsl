// Picks experts from a router's logits, one workgroup a row and one thread an expert. An expert's
// place among the picks is the number of those that beat it.

#include batch
#include reduce

@group(0) @binding(auto) var<storage> logits: array<f32>;
@group(0) @binding(auto) var<storage, read_write> experts: array<u32>;
@group(0) @binding(auto) var<storage, read_write> shares: array<f32>;
#if BIASED
@group(0) @binding(auto) var<storage> bias: array<f32>;
#end

// Integers, so that even NaN has a place and the picks are always valid.
var<workgroup> keys: array<i32, TURNS * THREADS>;

// An integer that sorts as the float does.
fn ordered(value: f32) -> i32 {
    let bits = bitcast<i32>(value);
    return select(bits, -(bits & 0x7fffffff), bits < 0);
}

fn run(row: u32) {
    if row >= batch.rows[ROWS] {
        return;
    }
    var scores: array<f32, TURNS>;
    var top = LOWEST;
#unroll turn TURNS
    scores[turn] = logits[row * EXPERTS + min(turn * THREADS + thread, EXPERTS - 1u)];
    top = max(top, scores[turn]);
#end
    let own_logits = scores;
#if SOFTMAX
    top = workgroup_max(top);
    var total = 0.0;
#unroll turn TURNS
    scores[turn] = exp(scores[turn] - top);
    total += select(0.0, scores[turn], turn * THREADS + thread < EXPERTS);
#end
    total = workgroup_sum(total);
#end
#unroll turn TURNS
    let expert = turn * THREADS + thread;
#if SOFTMAX
    scores[turn] /= total;
#else
    scores[turn] = sigmoid(scores[turn]);
#end
#if BIASED
    keys[expert] = ordered(scores[turn] + bias[min(expert, EXPERTS - 1u)]);
#else
    // Logits rank as scores do, and still differ where those have rounded to 0 or 1.
    keys[expert] = ordered(own_logits[turn]);
#end
#end
    workgroupBarrier();

    var places: array<u32, TURNS>;
    var picked = 0.0;
#unroll turn TURNS
    let expert = turn * THREADS + thread;
    let key = keys[expert];
    var place = select(TOP_K, 0u, expert < EXPERTS);
    for (var first = 0u; first < EXPERTS; first += 16u) {
#unroll n 16
        let other = first + n;
        place += u32(other < EXPERTS) & u32(keys[other] > key - i32(other < expert));
#end
    }
    places[turn] = place;
    picked += select(0.0, scores[turn], place < TOP_K);
#end
#if RENORMALISE
    let factor = SCALE / workgroup_sum(picked);
#else
    let factor = SCALE;
#end
#unroll turn TURNS
    if places[turn] < TOP_K {
        experts[row * TOP_K + places[turn]] = turn * THREADS + thread;
        shares[row * TOP_K + places[turn]] = scores[turn] * factor;
    }
#end
}
