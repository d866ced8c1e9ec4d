// output = logits with their repetition penalties and biases, plus FORBIDDEN for each token whose
// mask bit is clear. A thread takes one token of one row.

#include batch

@group(0) @binding(auto) var<storage> logits: array<f32>;
@group(0) @binding(auto) var<storage, read_write> output: array<f32>;

// A row's biases are (token, amount, penalty) sorted by token, so this is a binary search.
fn with_bias(row: Output, token: u32, logit: f32) -> f32 {
    var first = 0u;
    var end = row.bias_count;
    while first < end {
        let middle = (first + end) / 2u;
        let at = row.biases_at + 3u * middle;
        let biased = batch_word(at);
        if biased == token {
            let penalty = bitcast<f32>(batch_word(at + 2u));
            let penalised = select(logit * penalty, logit / penalty, logit > 0.0);
            return penalised + bitcast<f32>(batch_word(at + 1u));
        }
        first = select(first, middle + 1u, biased < token);
        end = select(middle, end, biased < token);
    }
    return logit;
}

fn run(group: u32) {
    let at = group * THREADS + thread;
    let token = at % VOCABULARY;
    if at / VOCABULARY >= batch.rows[1] {
        return;
    }
    let row = output_of(at / VOCABULARY);
    var logit = with_bias(row, token, logits[at]);
    if row.mask_at != 0u {
        let allowed = ((batch_word(row.mask_at + token / 32u) >> (token % 32u)) & 1u) == 1u;
        logit += select(FORBIDDEN, 0.0, allowed);
    }
    output[at] = logit;
}
