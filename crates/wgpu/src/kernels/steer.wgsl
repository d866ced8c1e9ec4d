// Adds each row's biases to its logits and forbids what its mask leaves out, one thread a token.

#include batch

struct Bias {
    token: u32,
    amount: f32,
}

@group(0) @binding(auto) var<storage> logits: array<f32>;
@group(0) @binding(auto) var<storage> biases: array<Bias>;
@group(0) @binding(auto) var<storage> masks: array<u32>;
@group(0) @binding(auto) var<storage, read_write> output: array<f32>;

// A row's biases ascend by token, so this bisects them.
fn bias_of(steering: Steering, token: u32) -> f32 {
    var first = steering.first_bias;
    var end = first + steering.bias_count;
    while first < end {
        let middle = (first + end) / 2u;
        let bias = biases[middle];
        if bias.token == token {
            return bias.amount;
        }
        first = select(first, middle + 1u, bias.token < token);
        end = select(middle, end, bias.token < token);
    }
    return 0.0;
}

fn run(group: u32) {
    let at = group * THREADS + thread;
    let token = at % VOCABULARY;
    if at / VOCABULARY >= batch.rows[1] {
        return;
    }
    let steering = steering_of(at / VOCABULARY);
    var logit = logits[at] + bias_of(steering, token);
    if steering.mask != NO_MASK {
        let allowed = ((masks[steering.mask + token / 32u] >> (token % 32u)) & 1u) == 1u;
        logit += select(FORBIDDEN, 0.0, allowed);
    }
    output[at] = logit;
}
