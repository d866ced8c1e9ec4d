// The online softmax of attention_prefill.wgsl: from one block's scores in `exchange` to its
// probabilities in `operands`. ROW_LANES threads share a row.

// Adds the scores of all parts of the head to those of the first.
fn add_partial_scores() {
    for (var offset = thread / BLOCK_ROWS; offset < BLOCK_KEYS; offset += ROW_LANES) {
        var score = 0.0;
#unroll part DIM_PARTS
        score += exchange[exchange_at(part * BLOCK_KEYS + offset)];
#end
#if LATENT
        let scales = vec2(rotated_query_scale, query_scale) * block_scales[offset].xy;
        score = fma(score, scales.y, exchange[exchange_at(DIM_PARTS * BLOCK_KEYS + offset)] * scales.x);
#end
        exchange[exchange_at(offset)] = score;
    }
    workgroupBarrier();
}

// The score of this thread's row at one offset in the block, or LOWEST if that is masked. Unless
// `general`, the row sees the whole block and all scales are 1.
fn score_of(offset: u32, seen: vec2<u32>, general: bool) -> f32 {
    let product = exchange[exchange_at(offset)];
    if !general {
        return softcapped_score(product);
    }
    let scales = block_scales[offset];
    let score = softcapped_score(product * select(query_scale * scales.x, 1.0, LATENT)) + scales.z;
    return select(LOWEST, score, offset >= seen.x && offset < seen.y);
}

// Writes this thread's probabilities relative to `row_max`, and returns what they add to the
// denominator. If a score is too high for that, it marks the block as one that needs rescaling.
fn put_probabilities(block: u32, seen: vec2<u32>, general: bool) -> f32 {
    var scores: array<array<f32, 8>, SCORE_TURNS>;
#unroll turn SCORE_TURNS
    let octet = (turn * ROW_LANES + thread / BLOCK_ROWS) % (BLOCK_KEYS / 8u);
#unroll n 8
    scores[turn][n] = score_of(8u * octet + n, seen, general);
#end
#end
    var sum = 0.0;
    var highest = LOWEST;
#unroll turn SCORE_TURNS
    let octet = turn * ROW_LANES + thread / BLOCK_ROWS;
    if BLOCK_KEYS / 8u % ROW_LANES == 0u || octet < BLOCK_KEYS / 8u {
        var probabilities: mat2x4<f32>;
#unroll n 8
        highest = max(highest, scores[turn][n]);
        let probability = exp(scores[turn][n] - row_max);
        probabilities[n / 4u][n % 4u] = probability;
        if general {
            sum += probability / block_scales[8u * octet + n].y;
        } else {
            sum += probability;
        }
#end
        let at = PROBABILITIES_AT + thread % BLOCK_ROWS * PROBABILITY_STRIDE + octet;
        put_octet(at, vec4(narrow(probabilities[0]), narrow(probabilities[1])));
    }
#end
    if highest > row_max + HEADROOM {
        atomicStore(&marked_blocks[RESCALED], block);
    }
    return sum;
}

// Raises `row_max` if the block exceeds its headroom, and returns the factor by which to rescale
// the row's sums.
fn raise_maximum(seen: vec2<u32>) -> f32 {
    var block_max = LOWEST;
    for (var offset = 0u; offset < BLOCK_KEYS; offset++) {
        block_max = max(block_max, score_of(offset, seen, true));
    }
    var rescale = 1.0;
    if block_max > row_max + HEADROOM {
        rescale = exp(row_max - block_max);
        row_max = block_max;
    }
    return rescale;
}
