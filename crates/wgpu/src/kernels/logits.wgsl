// Passes over a row of logits, in which each thread has every `THREADS`-th token.

#include batch
#include reduce

@group(0) @binding(auto) var<storage> logits: array<f32>;

// A thread keeps 16 loads in flight.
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
    var absmax_bits = 0u;
    for (var first = thread; first < VOCABULARY; first += STRIDE) {
#unroll n 16
        let logit = logit_of(row, first + n * THREADS);
        absmax_bits = max(absmax_bits, bitcast<u32>(logit) & 0x7fffffffu);
        let counts = logit > best.logit && first + n * THREADS < VOCABULARY;
        best.id = select(best.id, first + n * THREADS, counts);
        best.logit = select(best.logit, logit, counts);
#end
    }
    best.finite = absmax_bits < 0x7f800000u;
    return best;
}

// The argmax over the workgroup: the id with the highest logit, and the lowest such id on a tie.
fn best_id(logit: f32, id: u32) -> u32 {
    let leads = logit == workgroup_max(logit);
    return u32(-workgroup_max(select(LOWEST, -f32(id), leads)));
}

// log(Σ exp(logit - max_logit)) over a row.
fn log_sum_exp(row: u32, max_logit: f32) -> f32 {
    var sum = 0.0;
    for (var first = thread; first < VOCABULARY; first += STRIDE) {
#unroll n 16
        let id = first + n * THREADS;
        sum += select(0.0, exp(logit_of(row, id) - max_logit), id < VOCABULARY);
#end
    }
    return log(workgroup_sum(sum));
}
