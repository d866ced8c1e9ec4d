// Samples one token per row, as `Sampling` defines it, by the Gumbel-max trick and without sorting.
//
// A workgroup takes one row. A small top-k goes to sample_shortlist.wgsl. Otherwise each thread
// lists those of its tokens that could pass the filters, and the logit thresholds of top-k and top-p
// are found by bisection.

#include logits
#include sample_shortlist

@group(0) @binding(auto) var<storage, read_write> candidates: array<u32>;
@group(0) @binding(auto) var<storage, read_write> output: array<u32>;

// A thread's list of candidates is strided like its logits, from `list_start` to `list_end`.
var<private> list_start: u32;
var<private> list_end: u32;
var<private> max_logit: f32;
var<private> temperature: f32;

fn score(logit: f32) -> f32 {
    return select((logit - max_logit) / temperature, 0.0, logit == max_logit);
}

fn list(id: u32) {
    candidates[list_end] = id;
    list_end += THREADS;
}

// What one token adds to a count (top-k) or to a probability mass (top-p).
fn weight(logit: f32, by_mass: bool) -> f32 {
    return select(1.0, exp(score(logit)), by_mass);
}

// The count or the mass of the listed tokens whose logits are at least `floor`.
fn amount(row: u32, floor: f32, by_mass: bool) -> f32 {
    var sum = 0.0;
    for (var at = list_start; at < list_end; at += THREADS) {
        let logit = logit_of(row, candidates[at]);
        sum += select(0.0, weight(logit, by_mass), logit >= floor);
    }
    return workgroup_sum(sum);
}

// A threshold, at least `lowest`, that keeps the fewest tokens whose count or mass reaches
// `wanted`.
fn find_threshold(row: u32, lowest: f32, wanted: f32, by_mass: bool) -> f32 {
    if amount(row, max_logit, by_mass) >= wanted {
        return max_logit;
    }
    var floor = lowest;
    var ceiling = max_logit;
    loop {
        let middle = 0.5 * floor + 0.5 * ceiling;
        if middle <= floor || middle >= ceiling {
            break;
        }
        let spare = amount(row, middle, by_mass) - wanted;
        floor = select(floor, middle, spare >= 0.0);
        ceiling = select(middle, ceiling, spare >= 0.0);
        // Each kept token weighs more than the surplus, so none can be dropped.
        if spare >= 0.0 && spare < weight(middle, by_mass) {
            break;
        }
    }
    return floor;
}

// A lower bound on the k-th largest logit, which keeps the lists short: k threads have one above it.
fn bound_top_k(own: Best, lowest: f32, k: f32) -> f32 {
    var floor = lowest;
    var ceiling = max_logit;
    for (var turn = 0u; turn < 16u; turn++) {
        let middle = 0.5 * floor + 0.5 * ceiling;
        let spare = workgroup_sum(f32(own.logit >= middle)) - k;
        floor = select(floor, middle, spare >= 0.0);
        ceiling = select(middle, ceiling, spare >= 0.0);
        if spare >= 0.0 && spare < 24.0 {
            break;
        }
    }
    return floor;
}

fn scramble(seed: u32) -> u32 {
    var bits = (seed ^ (seed >> 16u)) * 0x85ebca6bu;
    bits = (bits ^ (bits >> 13u)) * 0xc2b2ae35u;
    return bits ^ (bits >> 16u);
}

fn gumbel_noise(id: u32, seed: u32) -> f32 {
    let unit = (f32(scramble(scramble(id) ^ scramble(seed ^ 0x9e3779b9u)) >> 9u) + 0.5) / 8388608.0;
    // The winners have `unit` near 1, where a GPU's `log` is too inaccurate, so use a series there.
    let rest = 1.0 - unit;
    let series = rest * (1.0 + rest * (0.5 + rest * (1.0 / 3.0 + rest * (0.25 + rest * 0.2))));
    return -log(select(-log(unit), series, rest < 0.0625));
}

// Score + Gumbel noise, or LOWEST for a token that min-p filters out.
fn noisy_score(id: u32, logit: f32, settings: Output) -> f32 {
    let likely = logit == max_logit || exp(score(logit)) >= settings.min_p;
    return select(LOWEST, score(logit) + gumbel_noise(id, settings.seed), likely);
}

// The argmax of that over this thread's tokens that pass the filters.
fn draw(row: u32, own: Best, settings: Output) -> Best {
    temperature = settings.temperature;
    list_start = row * VOCABULARY + thread;
    list_end = list_start;
    var floor = max(max_logit - NOISE_RANGE * temperature, LOWEST);
    if settings.top_k > 0u {
        floor = bound_top_k(own, floor, f32(settings.top_k));
        if fill_shortlist(row, own, floor) {
            return draw_from_shortlist(settings);
        }
    }
    for (var first = thread; first < VOCABULARY && own.logit >= floor; first += STRIDE) {
        var held: array<f32, 16>;
#unroll n 16
        held[n] = logit_of(row, first + n * THREADS);
#end
#unroll n 16
        if held[n] >= floor && first + n * THREADS < VOCABULARY {
            list(first + n * THREADS);
        }
#end
    }
    if settings.top_k > 0u {
        floor = find_threshold(row, floor, f32(settings.top_k), false);
    }
    if settings.top_p < 1.0 {
        floor = find_threshold(row, floor, settings.top_p * amount(row, floor, true), true);
    }

    var best = Best(LOWEST, 0u, true);
    for (var at = list_start; at < list_end; at += THREADS) {
        let id = candidates[at];
        let logit = logit_of(row, id);
        let noisy = noisy_score(id, logit, settings);
        if logit >= floor && noisy > best.logit {
            best = Best(noisy, id, true);
        }
    }
    return best;
}

fn run(row: u32) {
    if row >= batch.rows[1] {
        return;
    }
    let settings = output_of(row);
    var best = own_best(row);
    let finite = workgroup_sum(f32(!best.finite)) == 0.0;
    if finite && settings.temperature > 0.0 {
        max_logit = workgroup_max(best.logit);
        best = draw(row, best, settings);
    }
    let id = best_id(best.logit, best.id);
    if thread == 0u {
        output[row] = select(NO_TOKEN, id, finite);
    }
}
