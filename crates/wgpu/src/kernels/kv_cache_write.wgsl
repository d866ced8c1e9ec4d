// K[position] = RoPE(norm(key)) and V[position] = norm(value), for each row of the step.
//
// A thread takes one octet. A workgroup takes whole heads, since a head's scale depends on all of
// its octets.

#include attention

const HEADS_EACH = THREADS / OCTETS;
const NEW_OCTETS = THREADS;

fn run(group: u32) {
    let at = group * HEADS_EACH + thread / OCTETS;
    let row = at / KV_HEADS;
    let octet = thread % OCTETS;
    let wanted = thread < HEADS_EACH * OCTETS && row < batch.rows[0];
    var unrounded: Unrounded;
    if wanted {
        unrounded = new_octet(row, at % KV_HEADS, octet, thread - octet);
    }
    workgroupBarrier();
    if wanted {
        write_to_cache(row, at % KV_HEADS, octet, rounded(unrounded, thread - octet));
    }
}
