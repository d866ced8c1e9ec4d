// The sums of matvec.wgsl and matvec_staged.wgsl.
//
// Their order follows from the weight's shape alone, so that a token gets the same bits beside any
// others. K is cut into PARTS runs of PART_CHUNKS, and LANES threads interleave along each. A
// workgroup with PARTS * LANES slices takes the parts side by side. One with only LANES is SERIAL, and
// takes one after another.

// The chunks that a thread walks along, and those that a part's lanes take in one round.
const SPAN = select(PART_CHUNKS, ALL_CHUNKS, SERIAL);
const ROUND = IN_FLIGHT * LANES;
const IS_EVEN = SPAN % ROUND == 0u && ALL_CHUNKS == SLICES / LANES * SPAN;

// [token][stream], for the current part and for those before it. A stream is one matrix of one of a
// thread's rows.
var<private> sums: array<f32, TOKENS * STREAMS>;
var<private> earlier_sums: array<f32, TOKENS * STREAMS>;

// Whether the span from chunk `start` on has a chunk at this offset.
fn is_own_chunk(start: u32, offset: u32) -> bool {
    return IS_EVEN || (offset < SPAN && start + offset < ALL_CHUNKS);
}

// Loads past the end of K repeat its last chunk.
fn known_chunk(index: u32) -> u32 {
    return select(min(index, ALL_CHUNKS - 1u), index, IS_EVEN);
}

fn end_part() {
#unroll t TOKENS
#unroll s STREAMS
    earlier_sums[t * STREAMS + s] += sums[t * STREAMS + s];
    sums[t * STREAMS + s] = 0.0;
#end
#end
}

// Ends a part if the next starts with the `c`th chunks of the round from chunk `first` on.
fn end_part_before(first: u32, c: u32) {
    let at = first + c * LANES;
    let may_end = SERIAL && PARTS > 1u && (c == 0u || PART_CHUNKS % ROUND != 0u);
    if may_end && at % PART_CHUNKS == 0u && at > 0u && at < ALL_CHUNKS {
        end_part();
    }
}

// Adds up the kernel's `partial_sum` of each slice, for a token and a row of the band.
fn totals_of(place: vec2<u32>) -> vec2<f32> {
    var totals = vec2(0.0);
#unroll l LANES
#unroll m MATRICES
    var total = partial_sum(place, m, l);
#unroll p LATER_PARTS
    total += partial_sum(place, m, (p + 1u) * LANES + l);
#end
    totals[m] += total;
#end
#end
    return totals;
}

fn packed_dot(codes: vec4<u32>, inputs: vec4<u32>, start: i32) -> i32 {
    var sum = start;
#unroll q 4
    sum += dot4I8Packed(codes[q], inputs[q]);
#end
    return sum;
}
