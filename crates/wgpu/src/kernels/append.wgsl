// Writes a step's keys and values to the cache, one thread an octet.

#include cache

fn run(group: u32) {
    let at = group * THREADS + thread;
    let row = at / (KEY_HEADS * OCTETS);
    if row < batch.rows[0] {
        let head = at / OCTETS % KEY_HEADS;
        append(row, head, at % OCTETS, new_entry(row, head, at % OCTETS));
    }
}
