// Finishes a product whose columns were split, one thread a result. A job is a few tokens.

#include batch
#include product
#include splits

const TOKENS = THREADS / BAND_ROWS;

fn has_work(job: u32) -> bool {
    return job * TOKENS < batch.rows[ROWS];
}

#each PART
fn part$(band: u32, job: u32) {
    let token = job * TOKENS + thread / BAND_ROWS;
    let row = band * BAND_ROWS + thread % BAND_ROWS;
    if token < batch.rows[ROWS] {
        var sums = terms$(token, row, 0u);
#unroll s SPLITS
#unroll m MATRICES
        sums[m] += split_sums[split_sum_at(token, s, m, FIRST_BAND * BAND_ROWS + row)];
#end
#end
        write$(token, row, finish$(token, row, sums));
    }
}
#end
