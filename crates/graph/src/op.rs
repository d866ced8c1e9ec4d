//! The closed set of operations. A builder leaves their optional slots empty; fusion fills them.

#![allow(missing_docs, reason = "each op documents its operands in one formula")]

use quantmill_quant::Shape;

use crate::{
    Element, ImageOp, Lora, PAGE_TOKENS, Precision, Sequence, StateGroup, Tensor, TensorSpec,
    Value, Weight,
};

/// One operation. No op reads a value that it writes.
#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "a program has few ops, and matching reads better")]
pub enum Op {
    /// `output[row] = scale * table[token of row]`. `previous` holds the tokens that the previous
    /// step sampled, for [`crate::PREVIOUS_OUTPUT`]. A [`crate::NO_TOKEN`] there reads the table's
    /// last row.
    Embed { table: Weight, scale: f32, previous: Option<Tensor>, output: Value },
    /// `output = norm(input)`, over whole rows.
    Norm { input: Value, norm: Norm, output: Value },
    /// One or more matmuls of one input.
    Linear(Linear),
    /// `output = activation(gate) * up`
    Gate { gate: Value, up: Value, activation: Activation, output: Value },
    /// `output = residual.base + residual.scale * branch`
    Add { branch: Value, residual: Residual, output: Value },
    /// `output = softcap * tanh(input / softcap)`. A non-finite input gives a non-finite output.
    Softcap { input: Value, softcap: f32, output: Value },
    /// Causal attention over a paged KV cache.
    Attention(Attention),
    /// Selects the top-k experts for each row.
    Route(Route),
    /// Runs the selected experts, and sums their results by routing weight.
    Experts(Experts),
    /// `output[i] = input[batch.outputs[i].row]`
    SelectOutputs { input: Value, output: Value },
    /// `output[i] = logits[i]` plus the biases of `batch.outputs[i].edits`, plus
    /// [`crate::LogitEdits::FORBIDDEN`] for each token that its mask leaves out.
    ProcessLogits { logits: Value, output: Value },
    /// One token id for each output row, as [`crate::Sampling`] defines it.
    Sample { logits: Value, output: Value },
    /// `output[i] = log_softmax(logits[i])[batch.outputs[i].target]`
    LogProb { logits: Value, output: Value },
    /// For each output row that sets `top_log_probs`, [`crate::TOP_LOG_PROBS_WIDTH`] ids and their
    /// `log_softmax(logits)`: the sampled token, then the likeliest, the lowest id first on a tie.
    /// Other rows, rows that sampled [`crate::NO_TOKEN`], and places past the vocabulary get
    /// `NO_TOKEN` and 0.
    TopLogProbs { logits: Value, sampled: Value, ids: Value, log_probs: Value },
    /// An op on images. No other op takes one.
    Image(ImageOp),
}

/// The activation function of a gated MLP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activation {
    /// `x * sigmoid(x)`
    #[default]
    Silu,
    /// GELU's tanh approximation, which is `x * sigmoid(x * (a + b * x²))` with
    /// [`Activation::GELU`].
    Gelu,
}

impl Activation {
    /// `a` and `b`.
    pub const GELU: [f32; 2] = [1.595_769, 0.071_354_814];
}

/// RMS norm: `norm(x) = weight * x / sqrt(mean(x²) + epsilon)`
#[derive(Clone, Debug, PartialEq)]
pub struct Norm {
    pub weight: Tensor,
    pub epsilon: f32,
}

/// A residual connection: `base + scale * branch`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Residual {
    pub base: Value,
    pub scale: f32,
}

/// `project(x) = x weightᵀ + bias`, plus the LoRA term of the row's adapter.
#[derive(Clone, Debug, PartialEq)]
pub struct Projection {
    pub weight: Weight,
    pub bias: Option<Tensor>,
    pub lora: Option<Lora>,
}

impl Projection {
    /// A projection with no bias and no LoRA.
    pub fn of(weight: Weight) -> Self {
        Self { weight, bias: None, lora: None }
    }

    /// The shape of its weight.
    pub fn shape(&self) -> Shape {
        self.weight.shape()
    }
}

/// Projections of `norm(input)`, or of `input` itself, finished by an [`Epilogue`].
#[derive(Clone, Debug, PartialEq)]
pub struct Linear {
    pub input: Value,
    pub norm: Option<Norm>,
    pub projections: Vec<Projection>,
    pub epilogue: Epilogue,
}

/// How a linear op turns its projections into outputs.
#[derive(Clone, Debug, PartialEq)]
pub enum Epilogue {
    /// One output for each of up to [`Linear::MAX_PROJECTIONS`], whose formats may differ.
    Separate(Vec<Value>),
    /// `output = activation(first) * second`. Both have one format and one shape.
    Gate { activation: Activation, output: Value },
    /// `output = residual.base + residual.scale * only`
    Add { residual: Residual, output: Value },
}

impl Linear {
    /// The most projections in one op: queries, keys and values.
    pub const MAX_PROJECTIONS: usize = 3;
}

/// How attention's rows divide into heads. Query head `h` reads key head `h / group()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    pub query: usize,
    pub key_value: usize,
    /// The width of one head: a multiple of 16, up to [`Heads::MAX_DIM`].
    pub dim: usize,
}

impl Heads {
    /// The widest head.
    pub const MAX_DIM: usize = 256;

    /// Query heads that share one key head.
    pub fn group(self) -> usize {
        self.query / self.key_value
    }
}

/// With `n` frequencies, rotates elements `i` and `i + n` of a head by `position * frequencies[i]`,
/// a product taken in f32, and multiplies both by `magnitude`. Elements from `2 * n` on stay as
/// they are.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub frequencies: Tensor,
    pub magnitude: f32,
}

impl Rope {
    /// Pairs of elements that rotate: a multiple of 4, up to half of a head.
    pub fn pairs(&self) -> usize {
        self.frequencies.spec().len
    }
}

/// One layer's keys and values, in pages of [`PAGE_TOKENS`] positions.
///
/// Page `p` is the `p`-th equal part of each tensor. Each back end chooses the layout within a
/// page. Positions that no step has written may hold anything, NaN included.
///
/// An f16 cache also stores a 32-bit scale for each head of each position. It is the power of two
/// that the head was divided by, to bring its largest element within [`KvCache::EXPONENTS`].
#[derive(Clone, Debug, PartialEq)]
pub struct KvCache {
    pub keys: Tensor,
    pub values: Tensor,
}

impl KvCache {
    /// The range of binary exponents that a head's largest element may have when the head is
    /// rounded to f16. Typical heads are already in this range, so kernels can skip the scaling.
    pub const EXPONENTS: [i32; 2] = [-10, 14];

    /// A tiny head is scaled up by at most 2 to this power, so that sums of such scales fit in f32.
    pub const MAX_SCALE_EXPONENT: i32 = 60;

    /// The tensor that holds `pages` pages of keys, or of values.
    pub fn spec(heads: Heads, pages: usize, precision: Precision) -> TensorSpec {
        let element = match precision {
            Precision::Fast => Element::F16,
            Precision::Exact => Element::F32,
        };
        TensorSpec { element, len: pages.saturating_mul(Self::page_len(heads, element)) }
    }

    /// Elements in one page, scales included.
    pub fn page_len(heads: Heads, element: Element) -> usize {
        let scale = if element == Element::F16 { 2 } else { 0 };
        PAGE_TOKENS * heads.key_value * (heads.dim + scale)
    }
}

/// What is fixed about one layer's attention.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionLayer {
    pub heads: Heads,
    /// Applied to each query head.
    pub query_norm: Option<Norm>,
    /// Applied to each key head.
    pub key_norm: Option<Norm>,
    /// Whether the two norms are applied after RoPE, not before it.
    pub norm_after_rope: bool,
    pub rope: Rope,
    pub cache: KvCache,
    /// The sliding window: how many positions a row attends to, its own included.
    pub window: Option<usize>,
    /// Multiplies the scores.
    pub scale: f32,
    /// Scores then become `softcap * tanh(score / softcap)`.
    pub softcap: Option<f32>,
}

impl AttentionLayer {
    /// Pages in its cache.
    pub fn pages(&self) -> usize {
        let TensorSpec { element, len } = self.cache.keys.spec();
        len / KvCache::page_len(self.heads, element)
    }

    /// The first position that a row at `position` sees.
    pub fn first_visible(&self, position: usize) -> usize {
        self.state_group().first_visible(position)
    }

    /// The group that its KV cache belongs to.
    pub fn state_group(&self) -> StateGroup {
        StateGroup { window: self.window }
    }

    /// The minimum bytes that one sequence reads from the KV cache, and its floating-point
    /// operations.
    pub fn work(&self, sequence: &Sequence) -> (usize, usize) {
        let Heads { query, key_value, dim } = self.heads;
        let read = sequence.end() - self.first_visible(sequence.position);
        let seen = (sequence.position..sequence.end()).map(|at| at + 1 - self.first_visible(at));
        let element = self.cache.keys.spec().element.bytes();
        (2 * read * key_value * dim * element, 4 * seen.sum::<usize>() * query * dim)
    }
}

/// Applies the head norms and RoPE to queries and keys, writes keys and values to the KV cache,
/// then computes `softmax(scale * q kᵀ) v` over the positions that each row sees.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    pub queries: Value,
    pub keys: Value,
    pub values: Value,
    pub layer: AttentionLayer,
    /// The index of its [`StateGroup`], and so of the page table that it uses.
    pub group: usize,
    pub output: Value,
}

/// How a router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scoring {
    /// Over all experts.
    Softmax,
    /// For each expert alone.
    Sigmoid,
}

/// Selects the `top_k` experts with the highest `score + selection_bias`, best first, the lowest id
/// on a tie. Their routing weights are their scores without the bias, divided by their sum if
/// `renormalise`, times `scale`.
#[derive(Clone, Debug, PartialEq)]
pub struct Routing {
    pub scoring: Scoring,
    pub top_k: usize,
    pub renormalise: bool,
    pub selection_bias: Option<Tensor>,
    pub scale: f32,
}

impl Routing {
    /// The most experts that a router may score.
    pub const MAX_EXPERTS: usize = 512;
    /// The most experts that one row may select.
    pub const MAX_TOP_K: usize = 32;
}

/// Each row's `top_k` distinct expert ids, and their routing weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertSelection {
    pub experts: Value,
    pub weights: Value,
}

/// Routes by the logits `router(norm(input))`. The router has no bias.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub input: Value,
    pub norm: Option<Norm>,
    pub router: Projection,
    pub routing: Routing,
    pub selection: ExpertSelection,
}

/// With `x = norm(input)`, sums `weight * down(activation(gate(x)) * up(x))` over a row's experts
/// in the order of their selection, where `weight` is the routing weight. `output` is that sum,
/// added to `residual` if there is one. The three projections are stacks with no biases, and `gate`
/// and `up` have the same format.
#[derive(Clone, Debug, PartialEq)]
pub struct Experts {
    pub input: Value,
    pub norm: Option<Norm>,
    pub selection: ExpertSelection,
    pub gate: Projection,
    pub up: Projection,
    pub down: Projection,
    pub activation: Activation,
    pub residual: Option<Residual>,
    pub output: Value,
}
