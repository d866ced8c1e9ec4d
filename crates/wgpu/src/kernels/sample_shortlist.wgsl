// The usual way through sample.wgsl: top-k leaves so few candidates that they fit in workgroup
// memory, where a thread compares one with all the others. Their order depends on timing, so masses
// are added as integers.

const SHORTLIST = min(THREADS, 256u);
const OWN_LOGITS = (VOCABULARY + THREADS - 1u) / THREADS;

struct Candidate {
    logit: f32,
    id: u32,
    mass: u32,
}

// The threads that have a candidate, and the candidates.
var<workgroup> owners: array<u32, SHORTLIST>;
var<workgroup> shortlist: array<Candidate, SHORTLIST>;
var<workgroup> owner_count: atomic<u32>;
var<workgroup> listed: atomic<u32>;
var<workgroup> top_k_mass: atomic<u32>;

// Lists the tokens whose logits are at least `floor`, and returns whether there was room for all.
fn fill_shortlist(row: u32, own: Best, floor: f32) -> bool {
    if thread == 0u {
        atomicStore(&owner_count, 0u);
        atomicStore(&listed, 0u);
        atomicStore(&top_k_mass, 0u);
    }
    workgroupBarrier();
    if own.logit >= floor {
        owners[min(atomicAdd(&owner_count, 1u), SHORTLIST - 1u)] = thread;
    }
    workgroupBarrier();
    if atomicLoad(&owner_count) > SHORTLIST {
        return false;
    }
    // All threads share the work of reading those few threads' logits again.
    let end = atomicLoad(&owner_count) * OWN_LOGITS;
    for (var first = thread; first < end; first += 8u * THREADS) {
        var ids: array<u32, 8>;
        var held: array<f32, 8>;
#unroll n 8
        let at = min(first + n * THREADS, end - 1u);
        ids[n] = owners[at / OWN_LOGITS] + at % OWN_LOGITS * THREADS;
        held[n] = logit_of(row, ids[n]);
#end
#unroll n 8
        if held[n] >= floor && first + n * THREADS < end && ids[n] < VOCABULARY {
            let mass = u32(exp(score(held[n])) * f32(0x80000000u / SHORTLIST) + 0.5);
            shortlist[min(atomicAdd(&listed, 1u), SHORTLIST - 1u)] = Candidate(held[n], ids[n], mass);
        }
#end
    }
    workgroupBarrier();
    return atomicLoad(&listed) <= SHORTLIST;
}

// This thread's candidate with its noise, if it passes the filters.
fn draw_from_shortlist(settings: Output) -> Best {
    let count = select(0u, atomicLoad(&listed), thread < atomicLoad(&listed));
    let own = shortlist[min(thread, SHORTLIST - 1u)];
    // The number and the mass of the likelier candidates.
    var ahead = vec2(0u);
    for (var at = 0u; at < count; at++) {
        ahead += select(vec2(0u), vec2(1u, shortlist[at].mass), shortlist[at].logit > own.logit);
    }
    let in_top_k = count > 0u && ahead.x < settings.top_k;
    if in_top_k {
        atomicAdd(&top_k_mass, own.mass);
    }
    workgroupBarrier();
    let nucleus = max(1.0, settings.top_p * f32(atomicLoad(&top_k_mass)));
    let is_kept = in_top_k && (settings.top_p == 1.0 || f32(ahead.y) < nucleus);
    return Best(select(LOWEST, noisy_score(own.id, own.logit, settings), is_kept), own.id, true);
}
