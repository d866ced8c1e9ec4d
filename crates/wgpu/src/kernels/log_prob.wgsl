// The log-probability of each row's wanted token, one workgroup a row.

#include logits

@group(0) @binding(auto) var<storage, read_write> output: array<f32>;

fn run(row: u32) {
    if row >= batch.rows[1] {
        return;
    }
    let top = workgroup_max(own_best(row).logit);
    let total = log_mass(row, top);
    if thread == 0u {
        output[row] = logit_of(row, output_of(row).wanted) - top - total;
    }
}
