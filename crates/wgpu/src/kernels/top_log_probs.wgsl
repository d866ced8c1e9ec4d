// Lists the sampled token and then the most likely ones, TOP_LOG_PROBS_WIDTH in all, with their
// log-probabilities.
//
// A workgroup takes one row. Each thread proposes its best token; for each rank, the thread that
// wins rescans for its next best.

#include logits

@group(0) @binding(auto) var<storage> sampled: array<u32>;
@group(0) @binding(auto) var<storage, read_write> ids: array<u32>;
@group(0) @binding(auto) var<storage, read_write> log_probs: array<f32>;

struct Offer {
    logit: f32,
    id: u32,
}

// The best of one thread's tokens that have at most this logit, and on a tie at least this id.
fn offer(row: u32, limit: Offer) -> Offer {
    var best = Offer(LOWEST, NO_TOKEN);
    for (var first = thread; first < VOCABULARY; first += STRIDE) {
#unroll n 16
        let id = first + n * THREADS;
        let logit = logit_of(row, id);
        let is_left = (logit < limit.logit) | ((logit == limit.logit) & (id >= limit.id));
        let counts = is_left & (id < VOCABULARY) & ((logit > best.logit) | (best.id == NO_TOKEN));
        best = Offer(select(best.logit, logit, counts), select(best.id, id, counts));
#end
    }
    return best;
}

fn put(row: u32, rank: u32, id: u32, log_prob: f32) {
    ids[row * TOP_LOG_PROBS_WIDTH + rank] = id;
    log_probs[row * TOP_LOG_PROBS_WIDTH + rank] = log_prob;
}

fn run(row: u32) {
    if row >= batch.rows[1] {
        return;
    }
    let wanted = output_of(row).top_log_probs && sampled[row] != NO_TOKEN;
    let ranks = select(0u, min(TOP_LOG_PROBS_WIDTH, 1u + VOCABULARY), wanted);
    if thread >= ranks && thread < TOP_LOG_PROBS_WIDTH {
        put(row, thread, NO_TOKEN, 0.0);
    }
    if !wanted {
        return;
    }
    var own = offer(row, Offer(-LOWEST, 0u));
    let max_logit = workgroup_max(own.logit);
    let total = log_sum_exp(row, max_logit);
    if thread == 0u {
        put(row, 0u, sampled[row], logit_of(row, sampled[row]) - max_logit - total);
    }
    for (var rank = 1u; rank < ranks; rank++) {
        if own.id == best_id(own.logit, own.id) {
            put(row, rank, own.id, own.logit - max_logit - total);
            own = offer(row, Offer(own.logit, own.id + 1u));
        }
    }
}
