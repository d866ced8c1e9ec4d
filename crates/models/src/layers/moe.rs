//! A mixture of experts: several MLPs, of which a router selects a few for each token.

use quantmill_graph::{
    Activation, ExpertGroups, ExpertSelection, Projection, Residual, Routing, Scoring, Value,
};
use quantmill_quant::Shape;

use super::{Layer, Mlp};
use crate::keys::{self, EXPERT_WIDTH, EXPERTS, FileKind, Keys, MAX_SIZE, RENORMALISE, TOP_K};
use crate::trace::Trace;
use crate::{ParameterKind, Result};

/// The sum of the selected experts' results, each times its routing weight.
#[derive(Clone, Copy)]
pub struct Moe {
    pub experts: usize,
    pub top_k: usize,
    /// The hidden units of each expert.
    pub width: usize,
    pub activation: Activation,
    pub scoring: Scoring,
    /// Whether a bias takes part in selecting experts. It stays out of the routing weights.
    pub selection_bias: bool,
    /// Whether the selected scores are divided by their sum.
    pub renormalise: bool,
    /// What the routing weights are then multiplied by.
    pub scale: f32,
    /// Whether each routing weight is also multiplied by a learned scale of its expert.
    pub expert_scales: bool,
    /// Whether the router and the experts' three projections have biases.
    pub bias: bool,
    pub shared: Option<SharedExpert>,
    pub groups: Option<ExpertGroups>,
    /// The width that the routed experts work in, if rows are projected to it and back.
    pub latent: Option<usize>,
}

/// One more MLP, which every token goes through.
#[derive(Clone, Copy)]
pub struct SharedExpert {
    pub width: usize,
    /// Whether its result is multiplied by the sigmoid of a logit of its own.
    pub gated: bool,
}

impl Moe {
    /// SwiGLU experts under a softmax router. `renormalise` holds unless a converted file says
    /// otherwise.
    pub fn read(keys: &mut Keys, width: usize, renormalise: bool) -> Result<Self> {
        if keys.kind() == FileKind::Gguf {
            keys.insist("expert_gating_func", 1)?;
        }
        Self::read_sizes(keys, width, renormalise)
    }

    pub(super) fn read_sizes(keys: &mut Keys, width: usize, renormalise: bool) -> Result<Self> {
        // transformers has two names for the count.
        let experts =
            keys.config_or("num_experts", None)?.map_or_else(|| keys.require(EXPERTS), Ok)?;
        let experts =
            keys.record(EXPERTS, keys::within("expert count", experts, Routing::MAX_EXPERTS)?);
        let top_k =
            keys.count(TOP_K, "count of experts for a token", experts.min(Routing::MAX_TOP_K))?;
        let width = keys.record(EXPERT_WIDTH, keys::within("expert width", width, MAX_SIZE)?);
        let renormalise = keys.stated_or(RENORMALISE, renormalise)?;
        Ok(Self { renormalise, ..Self::plain(experts, top_k, width) })
    }

    /// SwiGLU experts under a softmax router, with every option off.
    fn plain(experts: usize, top_k: usize, width: usize) -> Self {
        Self {
            experts,
            top_k,
            width,
            activation: Activation::Silu,
            scoring: Scoring::Softmax,
            selection_bias: false,
            renormalise: false,
            scale: 1.0,
            expert_scales: false,
            bias: false,
            shared: None,
            groups: None,
            latent: None,
        }
    }

    /// The experts that the router called `module` selects.
    pub fn route(&self, layer: &mut Trace, x: Value, module: &str) -> Result<ExpertSelection> {
        let Self { experts, top_k, scoring, renormalise, scale, groups, .. } = *self;
        let shape = Shape::matrix(experts, layer.width(x));
        let router = self.projection(layer, module, ParameterKind::Router, shape);
        let selection_bias = self.selection_bias.then(|| layer.vector("exp_probs_b.bias", experts));
        let expert_scales =
            self.expert_scales.then(|| layer.vector("ffn_down_exps.scale", experts));
        let routing =
            Routing { scoring, top_k, renormalise, selection_bias, scale, expert_scales, groups };
        Ok(layer.ops().route(x, &router, &routing)?)
    }

    /// The result of the routed experts alone.
    pub fn run_routed(
        &self,
        layer: &mut Trace,
        x: Value,
        selection: ExpertSelection,
    ) -> Result<Value> {
        layer.expose_route(selection);
        let Some(latent) = self.latent else {
            return self.run(layer, x, selection, "exps", ParameterKind::Experts);
        };
        let narrow = layer.linear(x, "ffn_latent_down", latent, false)?;
        let routed = self.run(layer, narrow, selection, "exps", ParameterKind::Experts)?;
        layer.linear(routed, "ffn_latent_up", layer.width(x), false)
    }

    /// `suffix` ends the names of the experts' weights, which are of `kind`.
    fn run(
        &self,
        layer: &mut Trace,
        x: Value,
        selection: ExpertSelection,
        suffix: &str,
        kind: ParameterKind,
    ) -> Result<Value> {
        let (width, hidden) = (self.width, layer.width(x));
        let mut stack = |name, rows, columns| {
            let shape = Shape { stack: self.experts, rows, columns };
            self.projection(layer, &format!("ffn_{name}_{suffix}"), kind, shape)
        };
        if self.activation == Activation::ReluSquared {
            let stacks = [stack("up", width, hidden), stack("down", hidden, width)];
            return Ok(layer.ops().ungated_experts(x, selection, stacks, self.activation)?);
        }
        let stacks = [
            stack("gate", width, hidden),
            stack("up", width, hidden),
            stack("down", hidden, width),
        ];
        Ok(layer.ops().experts(x, selection, stacks, self.activation)?)
    }

    fn projection(
        &self,
        layer: &mut Trace,
        module: &str,
        kind: ParameterKind,
        shape: Shape,
    ) -> Projection {
        let weight = layer.weight(module, kind, shape);
        let bias =
            self.bias.then(|| layer.vectors(&format!("{module}.bias"), shape.stack, shape.rows));
        Projection { weight, bias, lora: None }
    }

    fn shared_expert(&self, layer: &mut Trace, x: Value, shared: SharedExpert) -> Result<Value> {
        let (SharedExpert { width, gated }, activation) = (shared, self.activation);
        if !gated {
            return Mlp { width, activation, bias: false }.apply_as(layer, x, "_shexp");
        }
        // A gated MLP is a mixture of one expert, under a sigmoid router.
        let only = Self { activation, scoring: Scoring::Sigmoid, ..Self::plain(1, 1, width) };
        let selection = only.route(layer, x, "ffn_gate_inp_shexp")?;
        only.run(layer, x, selection, "shexp", ParameterKind::Projection)
    }
}

impl Layer for Moe {
    fn apply(&self, layer: &mut Trace, x: Value) -> Result<Value> {
        let selection = self.route(layer, x, "ffn_gate_inp")?;
        let routed = self.run_routed(layer, x, selection)?;
        let Some(shared) = self.shared else { return Ok(routed) };
        let shared = self.shared_expert(layer, x, shared)?;
        Ok(layer.ops().add(routed, shared, 1.0)?)
    }

    /// The shared expert and the routed ones are added in turn, so that each addition is an epilogue.
    /// The shared one comes straight after the router, so that the two can share a GEMM.
    fn add_to(&self, layer: &mut Trace, x: Value, residual: Residual) -> Result<Value> {
        let (selection, mut sum) = (self.route(layer, x, "ffn_gate_inp")?, residual.base);
        if let Some(shared) = self.shared {
            let shared = self.shared_expert(layer, x, shared)?;
            sum = layer.ops().add(sum, shared, residual.scale)?;
        }
        let routed = self.run_routed(layer, x, selection)?;
        Ok(layer.ops().add(sum, routed, residual.scale)?)
    }
}
