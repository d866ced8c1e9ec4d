// Picks a token as `Sampling` defines it, one workgroup a row.
//
// Nothing is sorted. Each thread lists its tokens that could survive, and each cut is found by
// bisection.

#include logits

@group(0) @binding(auto) var<storage, read_write> candidates: array<u32>;
@group(0) @binding(auto) var<storage, read_write> output: array<u32>;

// A thread's list takes the places of its own logits, from here to there.
var<private> list_start: u32;
var<private> list_end: u32;
var<private> top: f32;
var<private> temperature: f32;

fn score(logit: f32) -> f32 {
    return select((logit - top) / temperature, 0.0, logit == top);
}

fn list(id: u32) {
    candidates[list_end] = id;
    list_end += THREADS;
}

// What one token adds to a count, or to a mass.
fn weight(logit: f32, by_mass: bool) -> f32 {
    return select(1.0, exp(score(logit)), by_mass);
}

// The count, or the mass, of the listed tokens from `floor` up.
fn amount(row: u32, floor: f32, by_mass: bool) -> f32 {
    var sum = 0.0;
    for (var at = list_start; at < list_end; at += THREADS) {
        let logit = logit_of(row, candidates[at]);
        sum += select(0.0, weight(logit, by_mass), logit >= floor);
    }
    return workgroup_sum(sum);
}

// A floor, from `lowest` on, that keeps the fewest tokens that have the wanted amount.
fn cut(row: u32, lowest: f32, wanted: f32, by_mass: bool) -> f32 {
    if amount(row, top, by_mass) >= wanted {
        return top;
    }
    var floor = lowest;
    var ceiling = top;
    loop {
        let middle = 0.5 * floor + 0.5 * ceiling;
        if middle <= floor || middle >= ceiling {
            break;
        }
        let spare = amount(row, middle, by_mass) - wanted;
        floor = select(floor, middle, spare >= 0.0);
        ceiling = select(middle, ceiling, spare >= 0.0);
        // Every token kept weighs more than is spare, so none can go.
        if spare >= 0.0 && spare < weight(middle, by_mass) {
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

fn noise(id: u32, seed: u32) -> f32 {
    let unit = (f32(scramble(scramble(id) ^ scramble(seed ^ 0x9e3779b9u)) >> 9u) + 0.5) / 8388608.0;
    // Near 1, where the winners are, a GPU's logarithm is too coarse.
    let rest = 1.0 - unit;
    let series = rest * (1.0 + rest * (0.5 + rest * (1.0 / 3.0 + rest * (0.25 + rest * 0.2))));
    return -log(select(-log(unit), series, rest < 0.0625));
}

// The best of one thread's survivors, with its noise.
fn draw(row: u32, own: Best, settings: Output) -> Best {
    temperature = settings.temperature;
    list_start = row * VOCABULARY + thread;
    list_end = list_start;
    var floor = max(top - REACH * temperature, LOWEST);
    if settings.top_k > 0u {
        // The k-th among the threads' best is a cheap bound, which keeps the lists short.
        if thread < VOCABULARY {
            list(own.id);
        }
        floor = cut(row, floor, f32(settings.top_k), false);
        list_end = list_start;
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
        floor = cut(row, floor, f32(settings.top_k), false);
    }
    if settings.top_p < 1.0 {
        floor = cut(row, floor, settings.top_p * amount(row, floor, true), true);
    }

    var best = Best(LOWEST, 0u, true);
    for (var at = list_start; at < list_end; at += THREADS) {
        let id = candidates[at];
        let logit = logit_of(row, id);
        let noisy = score(logit) + noise(id, settings.seed);
        let likely = logit == top || exp(score(logit)) >= settings.min_p;
        if logit >= floor && likely && noisy > best.logit {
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
        top = workgroup_max(best.logit);
        best = draw(row, best, settings);
    }
    let id = best_id(best.logit, best.id);
    if thread == 0u {
        output[row] = select(NO_TOKEN, id, finite);
    }
}
