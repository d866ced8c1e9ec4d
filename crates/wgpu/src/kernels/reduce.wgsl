// Sums and maxima over a workgroup, in a fixed order. Every thread calls them and gets the result.
// Each is also a barrier.

var<workgroup> reduced: array<f32, THREADS>;

fn workgroup_sum(value: f32) -> f32 {
    return reduce(value, false);
}

fn workgroup_max(value: f32) -> f32 {
    return reduce(value, true);
}

fn combine(a: f32, b: f32, is_max: bool) -> f32 {
    return select(a + b, max(a, b), is_max);
}

#if SUBGROUPS
fn reduce_subgroup(value: f32, is_max: bool) -> f32 {
    if is_max {
        return subgroupMax(value);
    }
    return subgroupAdd(value);
}

fn reduce(value: f32, is_max: bool) -> f32 {
    let part = reduce_subgroup(value, is_max);
    workgroupBarrier();
    if subgroup.lane == 0u {
        reduced[subgroup.id] = part;
    }
    workgroupBarrier();
    var total = select(0.0, LOWEST, is_max);
    for (var at = subgroup.lane; at < subgroup.count; at += subgroup.width) {
        total = combine(total, reduced[at], is_max);
    }
    return reduce_subgroup(total, is_max);
}
#else
fn reduce(value: f32, is_max: bool) -> f32 {
    workgroupBarrier();
    reduced[thread] = value;
    workgroupBarrier();
    if thread < 16u {
        var part = value;
        for (var at = thread + 16u; at < THREADS; at += 16u) {
            part = combine(part, reduced[at], is_max);
        }
        reduced[thread] = part;
    }
    workgroupBarrier();
    var total = reduced[0];
    for (var at = 1u; at < 16u; at++) {
        total = combine(total, reduced[at], is_max);
    }
    return total;
}
#end
