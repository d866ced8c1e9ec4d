// Selects each token's TOP_K experts and their routing weights from the router's logits, as
// `Routing` defines it.
//
// A workgroup takes one token, and a thread one expert at a time. An expert's rank is the number of
// experts that beat it.

#include batch
#include reduce

@group(0) @binding(auto) var<storage> logits: array<f32>;
@group(0) @binding(auto) var<storage, read_write> experts: array<u32>;
@group(0) @binding(auto) var<storage, read_write> routing_weights: array<f32>;
#if BIASED
@group(0) @binding(auto) var<storage> bias: array<f32>;
#end
#if EXPERT_SCALES
@group(0) @binding(auto) var<storage> expert_scales: array<f32>;
#end

// The keys are integers, so that even NaN has a rank and the selected experts are always distinct.
var<workgroup> keys: array<i32, TURNS * THREADS>;

// An integer that sorts as the float does.
fn ordered(value: f32) -> i32 {
    let bits = bitcast<i32>(value);
    return select(bits, -(bits & 0x7fffffff), bits < 0);
}

#if GROUPS
// Each expert's score with its bias, and each group's key.
var<workgroup> merits: array<f32, TURNS * THREADS>;
var<workgroup> group_keys: array<i32, GROUPS>;

// Gives the lowest key to every expert outside the KEPT_GROUPS best groups.
fn drop_groups() {
    const SIZE = EXPERTS / GROUPS;
    if thread < GROUPS {
        var best = vec2(LOWEST);
        for (var expert = thread * SIZE; expert < (thread + 1u) * SIZE; expert++) {
            best = vec2(max(best.x, merits[expert]), max(best.y, min(best.x, merits[expert])));
        }
        group_keys[thread] = ordered(select(best.x, best.x + best.y, RANKED_BY == 2u));
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let own = expert / SIZE;
        var rank = 0u;
#unroll other GROUPS
        rank += u32(group_keys[other] > group_keys[own] - i32(other < own));
#end
        keys[expert] = select(-0x7fffffff, keys[expert], rank < KEPT_GROUPS);
    }
    workgroupBarrier();
}
#end

fn run(row: u32) {
    if row >= row_count() {
        return;
    }
    var scores: array<f32, TURNS>;
    var scales: array<f32, TURNS>;
    var max_logit = LOWEST;
#unroll turn TURNS
    let expert = min(turn * THREADS + thread, EXPERTS - 1u);
    scores[turn] = logits[row * EXPERTS + expert];
#if EXPERT_SCALES
    scales[turn] = expert_scales[expert];
#else
    scales[turn] = 1.0;
#end
    max_logit = max(max_logit, scores[turn]);
#end
    let own_logits = scores;
#if SOFTMAX
    max_logit = workgroup_max(max_logit);
    var total = 0.0;
#unroll turn TURNS
    scores[turn] = exp(scores[turn] - max_logit);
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
    let merit = scores[turn] + bias[min(expert, EXPERTS - 1u)];
    keys[expert] = ordered(merit);
#else
    let merit = scores[turn];
    // Logits rank as scores do, and still differ where those have rounded to 0 or 1.
    keys[expert] = ordered(own_logits[turn]);
#end
#if GROUPS
    merits[expert] = merit;
#end
#end
    workgroupBarrier();
#if GROUPS
    drop_groups();
#end

    var ranks: array<u32, TURNS>;
    var selected_sum = 0.0;
#unroll turn TURNS
    let expert = turn * THREADS + thread;
    let key = keys[expert];
    var rank = select(TOP_K, 0u, expert < EXPERTS);
    for (var first = 0u; first < EXPERTS; first += 16u) {
#unroll n 16
        let other = first + n;
        rank += u32(other < EXPERTS) & u32(keys[other] > key - i32(other < expert));
#end
    }
    ranks[turn] = rank;
    selected_sum += select(0.0, scores[turn], rank < TOP_K);
#end
#if RENORMALISE
    let factor = SCALE / workgroup_sum(selected_sum);
#else
    let factor = SCALE;
#end
#unroll turn TURNS
    if ranks[turn] < TOP_K {
        experts[row * TOP_K + ranks[turn]] = turn * THREADS + thread;
        routing_weights[row * TOP_K + ranks[turn]] = scores[turn] * factor * scales[turn];
    }
#end
}
