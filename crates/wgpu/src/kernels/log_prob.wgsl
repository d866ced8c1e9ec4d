// output[row] = log_softmax(logits[row])[target]. A workgroup takes one row.

#include logits

@group(0) @binding(auto) var<storage, read_write> output: array<f32>;

fn run(row: u32) {
    if row >= batch.rows[1] {
        return;
    }
    let max_logit = workgroup_max(own_best(row).logit);
    let total = log_sum_exp(row, max_logit);
    if thread == 0u {
        output[row] = logit_of(row, output_of(row).target_id) - max_logit - total;
    }
}
