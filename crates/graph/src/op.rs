//! The closed set of operations. A builder leaves their optional slots empty; fusion fills them.

#![allow(missing_docs, reason = "each op documents its operands in one formula")]

use quantmill_quant::Shape;

use crate::{Attention, DeltaNet, ImageOp, Lora, Mamba, ShortConvolution, Tensor, Value, Weight};

/// One operation. No op reads a value that it writes.
#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "a program has few ops, and matching reads better")]
pub enum Op {
    /// `output[row] = scale * table[token of row]`. `previous` holds the tokens that the previous
    /// step sampled, for [`crate::PREVIOUS_OUTPUT`]. A [`crate::NO_TOKEN`] there reads the table's
    /// last row. With an `axis`, the token's coordinate on that axis takes the place of its id.
    Embed {
        table: Weight,
        scale: f32,
        axis: Option<usize>,
        previous: Option<Tensor>,
        output: Value,
    },
    /// `output = norm(input)`, for each run of elements that is as long as the norm's weight.
    Norm { input: Value, norm: Norm, output: Value },
    /// `output = norm(input)`, over whole rows.
    LayerNorm { input: Value, norm: LayerNorm, output: Value },
    /// `output = scale * (base + norm(branch))`: a residual connection whose branch ends in a norm.
    /// The norm takes each run of elements that is as long as its weight, and `scale` has one float.
    PostNorm { branch: Value, norm: Norm, base: Value, scale: Option<Tensor>, output: Value },
    /// One or more matmuls of one input.
    Linear(Linear),
    /// Multiplies each head of a row by its own matrix of a stack. There is no bias and no LoRA.
    HeadLinear { input: Value, projection: Projection, output: Value },
    /// `output = activation(gate) * up`. The rows of `up` may be wider than those of `gate`, and are
    /// read from the column `up_offset` on. If `output` is wider than `gate`, each element of `gate`
    /// serves one of as many equal heads.
    Gate { gate: Value, up: Value, up_offset: usize, activation: Activation, output: Value },
    /// `output = residual.base + residual.scale * branch`
    Add { branch: Value, residual: Residual, output: Value },
    /// `output = softcap * tanh(input / softcap)`. A non-finite input gives a non-finite output.
    Softcap { input: Value, softcap: f32, output: Value },
    /// `output = activation(input)`, which is a gate whose `up` is 1.
    Activate { input: Value, activation: Activation, output: Value },
    /// `output = min(max(input, lower), upper)`. Each bound is one float, and a NaN stays one.
    Clamp { input: Value, bounds: [Tensor; 2], output: Value },
    /// `output[c] = input[order[c]]` for each column. `order` has whole numbers, as floats. One that
    /// is out of range stands for the nearest column.
    Permute { input: Value, order: Tensor, output: Value },
    /// A scale for each column, and optionally a bias and a residual.
    Affine(Affine),
    /// Attention over a paged KV cache.
    Attention(Attention),
    /// Gated DeltaNet: linear attention over a recurrent state.
    DeltaNet(DeltaNet),
    /// Mamba-2: a selective scan over a recurrent state.
    Mamba(Mamba),
    /// LFM's gated convolution over a sequence's last few rows.
    ShortConvolution(ShortConvolution),
    /// Selects the top-k experts for each row.
    Route(Route),
    /// Runs the selected experts, and sums their results by routing weight.
    Experts(Experts),
    /// `output[i] = input[token of i]`, from [`crate::Rows::Tokens`] to a selection of them. An
    /// output row that is wider than the input's goes on with the rows after that token's.
    Gather { input: Value, output: Value },
    /// A row for each token. A patch gets its row of `patches`, plus its row of `base` if `adds`.
    /// Any other token gets its row of `base`, which has the rows of all tokens or, unless `adds`,
    /// may have those of [`crate::Rows::Text`].
    Scatter { base: Value, patches: Value, adds: bool, output: Value },
    /// `output[i]` is the mean of `batch.outputs[i].pooled` rows, from `batch.outputs[i].row` on.
    Pool { input: Value, output: Value },
    /// `output[i] = logits[i]` with the biases of `batch.outputs[i].edits`, plus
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
    /// Ends one [`crate::Stage`], whose outputs are `sent`, and starts the next, whose inputs are
    /// `received`.
    Exchange { sent: Vec<Value>, received: Vec<Value> },
    /// An op on images. No other op takes one.
    Image(ImageOp),
}

/// The activation function of an MLP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activation {
    /// `x * sigmoid(x)`
    #[default]
    Silu,
    /// GELU's tanh approximation, which is `x * sigmoid(x * (a + b * x²))` with
    /// [`Activation::GELU`].
    Gelu,
    /// GELU itself, `x * Φ(x)`. To within 2e-7, that is `x * sigmoid(x * p(min(x², 36)))` with the
    /// polynomial [`Activation::ERF_GELU`].
    ErfGelu,
    /// gpt-oss's, which changes `up` too. With `g = min(gate, LIMIT)`, the product is
    /// `g * sigmoid(ALPHA * g) * (clamp(up, -LIMIT, LIMIT) + 1)`.
    ClampedSwiglu,
    /// `max(x, 0)²`. A NaN stays one.
    ReluSquared,
    /// `sigmoid(x)`
    Sigmoid,
}

impl Activation {
    /// `a` and `b`.
    pub const GELU: [f32; 2] = [1.595_769, 0.071_354_814];
    /// A minimax fit of `logit(Φ(x)) / x` in `x²`, lowest power first.
    pub const ERF_GELU: [f32; 7] = [
        1.595_767_9,
        0.072_671_41,
        -6.897_811_5e-5,
        -1.095_144_4e-4,
        7.786_275e-6,
        -2.562_891_3e-7,
        3.346_260_6e-9,
    ];
    /// The `x²` up to which that fit holds.
    pub const ERF_GELU_RANGE: f32 = 36.0;
    /// See [`Activation::ClampedSwiglu`].
    pub const LIMIT: f32 = 7.0;
    /// See [`Activation::ClampedSwiglu`].
    pub const ALPHA: f32 = 1.702;
}

/// RMS norm: `norm(x) = weight * x / sqrt(mean(x²) + epsilon)`
#[derive(Clone, Debug, PartialEq)]
pub struct Norm {
    pub weight: Tensor,
    pub epsilon: f32,
}

/// `norm(x) = weight * (x - mean(x)) / sqrt(variance(x) + epsilon) + bias`. A diffusion transformer's
/// modulation is a weight and a bias that the host rewrites between steps.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerNorm {
    pub weight: Option<Tensor>,
    pub bias: Option<Tensor>,
    pub epsilon: f32,
}

/// `output = base + scale * input + bias`, where `scale` and `bias` have a float for each column.
#[derive(Clone, Debug, PartialEq)]
pub struct Affine {
    pub input: Value,
    pub scale: Tensor,
    pub bias: Option<Tensor>,
    pub base: Option<Value>,
    pub output: Value,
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
    /// For a stack, one matrix's biases follow another's.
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
    /// The most projections in one op: the four inputs of a [`DeltaNet`].
    pub const MAX_PROJECTIONS: usize = 4;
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
/// `renormalise`, times `scale`, times their own entry in `expert_scales`.
#[derive(Clone, Debug, PartialEq)]
pub struct Routing {
    pub scoring: Scoring,
    pub top_k: usize,
    pub renormalise: bool,
    pub selection_bias: Option<Tensor>,
    pub scale: f32,
    pub expert_scales: Option<Tensor>,
    pub groups: Option<ExpertGroups>,
}

/// Divides the experts into `count` runs, and selects only within the `kept` best runs. A run is
/// ranked by the sum of `score + selection_bias` over its `ranked_by` best experts, and the lowest
/// run wins a tie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ExpertGroups {
    /// At most [`Routing::MAX_GROUPS`].
    pub count: usize,
    pub kept: usize,
    /// 1 or 2.
    pub ranked_by: usize,
}

impl Routing {
    /// The most experts that a router may score.
    pub const MAX_EXPERTS: usize = 512;
    /// The most experts that one row may select.
    pub const MAX_TOP_K: usize = 32;
    /// The most groups of experts.
    pub const MAX_GROUPS: usize = 32;
}

/// Each row's `top_k` distinct expert ids, and their routing weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertSelection {
    pub experts: Value,
    pub weights: Value,
}

/// Routes by the logits `router(norm(input))`.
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
/// added to `residual` if there is one. The three projections are stacks, and `gate` and `up`
/// have the same format. Without `gate`, an expert is `down(activation(up(x)))`.
#[derive(Clone, Debug, PartialEq)]
pub struct Experts {
    pub input: Value,
    pub norm: Option<Norm>,
    pub selection: ExpertSelection,
    pub gate: Option<Projection>,
    pub up: Projection,
    pub down: Projection,
    /// What reorders the input of gate and up, and that of down: one order for each expert, as
    /// [`Op::Permute`] has it. With the first there is no `norm`.
    pub column_orders: [Option<Tensor>; 2],
    pub activation: Activation,
    pub residual: Option<Residual>,
    pub output: Value,
}

impl Experts {
    /// The stack whose results go through the activation, and the one that then multiplies them.
    pub fn first_stage(&self) -> (&Projection, Option<&Projection>) {
        self.gate.as_ref().map_or((&self.up, None), |gate| (gate, Some(&self.up)))
    }

    /// Takes its column orders from its weights. Gate and up read one input, so theirs must agree.
    pub(crate) fn follow_column_orders(&mut self) -> crate::Result<()> {
        let (gate, up) = (&self.first_stage().0.weight, &self.up.weight);
        if gate.column_order() != up.column_order() {
            let problem = format!("{gate:?} and {up:?} differ in the order of their columns");
            return Err(crate::Error::Shape { op: "experts", problem });
        }
        self.column_orders = [up, &self.down.weight].map(|it| it.column_order().cloned());
        Ok(())
    }
}
