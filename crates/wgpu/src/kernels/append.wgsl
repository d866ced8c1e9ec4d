// Writes a step's keys and values to the cache, one thread an octet. A workgroup takes whole heads,
// since a head's scale depends on all of its octets.

#include cache

const HEADS_EACH = THREADS / OCTETS;

fn run(group: u32) {
    let at = group * HEADS_EACH + thread / OCTETS;
    let row = at / KEY_HEADS;
    let octet = thread % OCTETS;
    let wanted = thread < HEADS_EACH * OCTETS && row < batch.rows[0];
    var unrounded: Unrounded;
    if wanted {
        unrounded = new_octet(row, at % KEY_HEADS, octet);
    }
    workgroupBarrier();
    if wanted {
        append(row, at % KEY_HEADS, octet, rounded(unrounded, thread - octet));
    }
}
