// Lists a row's sampled token and its likeliest ones, one workgroup a row.
//
// Each thread offers the best of its own tokens. For each place, one wins and finds its next.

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

fn put(row: u32, place: u32, id: u32, log_prob: f32) {
    ids[row * RANKED_TOKENS + place] = id;
    log_probs[row * RANKED_TOKENS + place] = log_prob;
}

fn run(row: u32) {
    if row >= batch.rows[1] {
        return;
    }
    let wanted = output_of(row).ranked && sampled[row] != NO_TOKEN;
    let places = select(0u, min(RANKED_TOKENS, 1u + VOCABULARY), wanted);
    if thread >= places && thread < RANKED_TOKENS {
        put(row, thread, NO_TOKEN, 0.0);
    }
    if !wanted {
        return;
    }
    var own = offer(row, Offer(-LOWEST, 0u));
    let top = workgroup_max(own.logit);
    let total = log_mass(row, top);
    if thread == 0u {
        put(row, 0u, sampled[row], logit_of(row, sampled[row]) - top - total);
    }
    for (var place = 1u; place < places; place++) {
        if own.id == best_id(own.logit, own.id) {
            put(row, place, own.id, own.logit - top - total);
            own = offer(row, Offer(own.logit, own.id + 1u));
        }
    }
}
