//! Divides a memory budget between the sizes that an [`EngineConfig`] leaves open.
//!
//! Of the headroom above the smallest engine, the slots of running sequences may take a half, and
//! branch points a quarter. The KV cache takes the rest: first for a longer context, if that is open,
//! and then up to a context for every sequence. What it leaves goes to more branch points.

use std::ops::RangeInclusive;

use quantmill_graph::{PAGE_TOKENS, Program};

use crate::{Draft, EngineConfig};

/// Without a budget, the caches are sized as if there were at most this many sequences.
const SEQUENCES_IF_MEMORY_IS_UNKNOWN: usize = 4;

/// Without a budget, an open context and its KV cache have at most this many tokens.
const TOKENS_IF_MEMORY_IS_UNKNOWN: usize = 32_768;

/// Branch points that come before a larger KV cache, however tight the budget: those of one chat
/// and its system prompt.
const ESSENTIAL_BRANCH_POINTS: usize = 2;

impl EngineConfig {
    /// The least that [`Self::sized`] can make of this configuration.
    pub(crate) fn smallest(self, body: &Program) -> Self {
        let may_run_fewer = self.branch_points.is_none() && self.sequence_bytes(body) > 0;
        let context = self.least_context.map_or(self.context, |least| least.min(self.context));
        Self {
            context,
            least_context: None,
            sequences: if may_run_fewer { self.sequences.min(1) } else { self.sequences },
            cache_tokens: self.cache_tokens.or(Some(context)),
            branch_points: self.branch_points.or(Some(0)),
            draft: if self.draft == Draft::Auto { Draft::Off } else { self.draft },
            ..self
        }
    }

    /// The memory that each running sequence takes, however short it is: its slot. Beside an open
    /// context its sliding windows count too, since those of many would leave no room for a long one.
    fn sequence_bytes(&self, body: &Program) -> usize {
        if self.least_context.is_some() { self.branch_point_bytes(body) } else { body.slot_bytes() }
    }

    /// This configuration with no size left open. `headroom` is the budget less the memory of
    /// [`Self::smallest`], if there is a budget, and `fits` says whether a candidate is within it.
    pub(crate) fn sized(
        self,
        body: &Program,
        headroom: Option<usize>,
        fits: impl Fn(&Self) -> bool,
    ) -> Self {
        let share = |divisor: usize, bytes: usize| {
            headroom.and_then(|all| (all / divisor).checked_div(bytes)).unwrap_or(usize::MAX)
        };
        let mut config = self.smallest(body);
        let sequences = self.sequences.min(share(2, self.sequence_bytes(body)).saturating_add(1));
        let with_sequences = |sequences| Self { sequences, ..config };
        config = largest(config.sequences..=sequences, with_sequences, &fits);
        config = Some(Self { draft: self.draft, ..config }).filter(&fits).unwrap_or(config);

        let sequences = match headroom {
            Some(_) => config.sequences,
            None => config.sequences.min(SEQUENCES_IF_MEMORY_IS_UNKNOWN),
        };
        let most_tokens = match (headroom, self.least_context) {
            (None, Some(_)) => TOKENS_IF_MEMORY_IS_UNKNOWN.max(config.context),
            _ => usize::MAX,
        };
        let context = self.context.min(most_tokens);
        let most_points = Self { sequences, context, ..self }.branch_point_count(body);
        let raise_points = |config: Self, most: usize| {
            let with_points = |points| Self { branch_points: Some(points), ..config };
            largest(config.branch_point_count(body)..=most, with_points, &fits)
        };
        let reserved = share(4, self.branch_point_bytes(body)).max(ESSENTIAL_BRANCH_POINTS);
        config = raise_points(config, reserved.min(most_points));

        let with_context = |pages: usize| {
            let context = (pages * PAGE_TOKENS).clamp(config.context, context);
            Self { context, cache_tokens: self.cache_tokens.or(Some(context)), ..config }
        };
        let most_pages = context
            .div_ceil(PAGE_TOKENS)
            .min(self.cache_tokens.map_or(usize::MAX, |it| it / PAGE_TOKENS));
        config = largest(config.context / PAGE_TOKENS..=most_pages, with_context, &fits);
        if self.cache_tokens.is_none() {
            let context = config.context.div_ceil(PAGE_TOKENS);
            let most = context.saturating_mul(sequences).min(most_tokens / PAGE_TOKENS);
            let with_pages = |pages: usize| config.with_cache_tokens(pages * PAGE_TOKENS);
            config = largest(context..=most, with_pages, &fits);
        }
        raise_points(config, most_points)
    }
}

/// The candidate of the largest size that fits, by binary search, or else that of the first size.
fn largest(
    sizes: RangeInclusive<usize>,
    candidate: impl Fn(usize) -> EngineConfig,
    fits: impl Fn(&EngineConfig) -> bool,
) -> EngineConfig {
    let (mut best, mut too_large) = (*sizes.start(), sizes.end().saturating_add(1));
    while best + 1 < too_large {
        let middle = best.midpoint(too_large);
        *(if fits(&candidate(middle)) { &mut best } else { &mut too_large }) = middle;
    }
    candidate(best)
}

#[cfg(test)]
mod tests {
    use quantmill_graph::{
        AttentionLayer, Builder, DeltaHeads, DeltaNet, DeltaNetLayer, Element, Heads, KvCache,
        Limits, Norm, Precision, Rope, Tensor, TensorSpec,
    };

    use super::*;
    use crate::Head;

    const GIB: usize = 1 << 30;

    fn vector(len: usize) -> Tensor {
        Tensor::named("vector", TensorSpec::floats(len))
    }

    /// A program with `count` attention layers of each `(count, KV heads, dim, window)`, and as many
    /// recurrent layers as asked for, with Qwen3.5-27B's heads.
    fn body(attention: &[(usize, usize, usize, Option<usize>)], recurrent: usize) -> Program {
        let mut builder = Builder::new(Precision::Fast);
        for &(count, key_value, dim, window) in attention {
            let heads = Heads { query: key_value, key_value, dim };
            let cache = |name| Tensor::named(name, KvCache::spec(heads, 1, Element::F16));
            let rope = Rope { frequencies: vector(4), magnitude: 1.0, axes: None };
            let cache = KvCache { keys: cache("keys"), values: cache("values") };
            let layer = AttentionLayer { window, ..AttentionLayer::new(heads, rope, cache) };
            let input = builder.input(key_value * dim).unwrap();
            (0..count).for_each(|_| _ = builder.attention([input; 3], &layer).unwrap());
        }
        let heads = DeltaHeads { key: 16, value: 48, tiled: false };
        let layer = DeltaNetLayer {
            heads,
            convolution: vector(heads.channels() * DeltaNet::TAPS),
            decay_rate: vector(heads.value),
            decay_bias: vector(heads.value),
            norm: Norm { weight: vector(DeltaNet::DIM), epsilon: 1e-6 },
            state: Tensor::named("state", heads.state_spec(1)),
        };
        let operands = [heads.channels(), heads.value * DeltaNet::DIM, heads.value, heads.value]
            .map(|width| builder.input(width).unwrap());
        (0..recurrent).for_each(|_| _ = builder.delta_net(operands, &layer).unwrap());
        builder.finish()
    }

    /// The sequences, KV cache tokens and branch points that a budget for state alone gives to
    /// contexts of 8,192, and the GiB that they take.
    fn sizes(body: &Program, sequences: usize, budget: usize) -> [usize; 4] {
        let open =
            EngineConfig { sequences, ..EngineConfig::new(Head::Sample, Precision::Fast, 8192) };
        let sized = fitted(body, open, Some(budget));
        let (tokens, points) = (sized.cache_tokens.unwrap(), sized.branch_points.unwrap());
        [sized.sequences, tokens, points, bytes(body, &sized).div_ceil(GIB)]
    }

    fn bytes(body: &Program, config: &EngineConfig) -> usize {
        let EngineConfig { sequences, context, .. } = *config;
        let limits = Limits { tokens: 2048, sequences, outputs: sequences, images: 0, context };
        let capacity = config.capacity_without_drafts(body, limits);
        let pages = config.kv_bytes(body, |op| capacity.pages[op.group].1);
        pages + capacity.slots * body.slot_bytes()
    }

    fn fitted(body: &Program, open: EngineConfig, budget: Option<usize>) -> EngineConfig {
        let headroom = budget.map(|budget| budget - bytes(body, &open.smallest(body)));
        open.sized(body, headroom, |config| budget.is_none_or(|it| bytes(body, config) <= it))
    }

    #[test]
    fn an_open_context_is_the_longest_that_fits() {
        let llama_8b = body(&[(32, 8, 128, None)], 0);
        let gemma4_31b = body(&[(10, 4, 512, None), (50, 16, 256, Some(1024))], 0);
        let open = EngineConfig {
            sequences: 32,
            least_context: Some(4096),
            ..EngineConfig::new(Head::Sample, Precision::Fast, 131_000)
        };
        for (body, open, budget, expected) in [
            (&llama_8b, open, Some(100), [32, 131_000, 806_592]),
            (&llama_8b, open, Some(8), [32, 64_512, 64_512]),
            (&llama_8b, open.with_cache_tokens(10_000), Some(8), [32, 9984, 10_000]),
            (&llama_8b, open, None, [32, 32_768, 32_768]),
            (&gemma4_31b, open, Some(12), [6, 48_736, 48_736]),
        ] {
            let sized = fitted(body, open, budget.map(|it| it * GIB));
            assert_eq!([sized.sequences, sized.context, sized.cache_tokens.unwrap()], expected);
        }
    }

    #[test]
    fn a_budget_is_shared_between_sequences_the_kv_cache_and_branch_points() {
        let llama_8b = body(&[(32, 8, 128, None)], 0);
        let gemma4_31b = body(&[(10, 4, 512, None), (50, 16, 256, Some(1024))], 0);
        let gpt_oss_20b = body(&[(12, 8, 64, None), (12, 8, 64, Some(128))], 0);
        let qwen35_27b = body(&[(16, 4, 256, None)], 48);
        for (body, sequences, budget, expected) in [
            (&llama_8b, 32, 100, [32, 262_144, 0, 33]),
            (&llama_8b, 32, 8, [32, 64_512, 0, 8]),
            (&gemma4_31b, 32, 105, [32, 262_144, 65, 103]),
            (&gemma4_31b, 32, 52, [32, 166_848, 13, 52]),
            (&gemma4_31b, 1, 105, [1, 8192, 3, 6]),
            (&gpt_oss_20b, 32, 50, [32, 262_144, 257, 8]),
            (&qwen35_27b, 32, 100, [32, 262_144, 107, 38]),
            (&qwen35_27b, 32, 4, [12, 23_424, 5, 4]),
            (&qwen35_27b, 1, 4, [1, 8192, 3, 2]),
        ] {
            assert_eq!(sizes(body, sequences, budget * GIB), expected, "in {budget} GiB");
        }
    }
}
