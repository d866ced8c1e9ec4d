// Passes over a row of logits, in which each thread has every `THREADS`-th token.

#include batch
#include reduce

@group(0) @binding(auto) var<storage> logits: array<f32>;

// Loads that a thread has under way at once.
const STRIDE = 16u * THREADS;

// Ids past the end repeat the last logit.
fn logit_of(row: u32, id: u32) -> f32 {
    return logits[row * VOCABULARY + min(id, VOCABULARY - 1u)];
}

struct Best {
    logit: f32,
    id: u32,
    finite: bool,
}

// The highest of one thread's logits.
fn own_best(row: u32) -> Best {
    var best = Best(LOWEST, 0u, true);
    var highest_size = 0u;
    for (var first = thread; first < VOCABULARY; first += STRIDE) {
#unroll n 16
        let logit = logit_of(row, first + n * THREADS);
        highest_size = max(highest_size, bitcast<u32>(logit) & 0x7fffffffu);
        let counts = logit > best.logit && first + n * THREADS < VOCABULARY;
        best.id = select(best.id, first + n * THREADS, counts);
        best.logit = select(best.logit, logit, counts);
#end
    }
    best.finite = highest_size < 0x7f800000u;
    return best;
}

// The id that comes with the highest of every thread's logit, and the lowest such id on a tie.
fn best_id(logit: f32, id: u32) -> u32 {
    let leads = logit == workgroup_max(logit);
    return u32(-workgroup_max(select(LOWEST, -f32(id), leads)));
}

// The logarithm of a row's softmax weights together, if the `top` logit's is 1.
fn log_mass(row: u32, top: f32) -> f32 {
    var mass = 0.0;
    for (var first = thread; first < VOCABULARY; first += STRIDE) {
#unroll n 16
        let id = first + n * THREADS;
        mass += select(0.0, exp(logit_of(row, id) - top), id < VOCABULARY);
#end
    }
    return log(workgroup_sum(mass));
}
