//! A mixture of experts: several MLPs, of which a router selects a few for each token.

use quantmill_graph::{Activation, ExpertSelection, Projection, Residual, Routing, Scoring, Value};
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
        // transformers has two names for the count.
        let experts =
            keys.config_or("num_experts", None)?.map_or_else(|| keys.require(EXPERTS), Ok)?;
        let experts =
            keys.record(EXPERTS, keys::within("expert count", experts, Routing::MAX_EXPERTS)?);
        Ok(Self {
            experts,
            top_k: keys.count(
                TOP_K,
                "count of experts for a token",
                experts.min(Routing::MAX_TOP_K),
            )?,
            width: keys.record(EXPERT_WIDTH, keys::within("expert width", width, MAX_SIZE)?),
            activation: Activation::Silu,
            scoring: Scoring::Softmax,
            selection_bias: false,
            renormalise: keys.stated_or(RENORMALISE, renormalise)?,
            scale: 1.0,
            expert_scales: false,
            bias: false,
            shared: None,
        })
    }

    /// The result of the routed experts alone, for a router that has an input of its own.
    pub fn routed(&self, layer: &mut Trace, router_input: Value, x: Value) -> Result<Value> {
        let (selection, result) =
            self.route_and_run(layer, [router_input, x], ["inp", "exps"], ParameterKind::Experts)?;
        layer.expose_route(selection);
        Ok(result)
    }

    /// `suffixes` end the names of the router and of the experts' weights, which are of `kind`.
    fn route_and_run(
        &self,
        layer: &mut Trace,
        [router_input, x]: [Value; 2],
        suffixes: [&str; 2],
        kind: ParameterKind,
    ) -> Result<(ExpertSelection, Value)> {
        let Self { experts, top_k, width, scoring, renormalise, scale, .. } = *self;
        let ([router, stack], hidden) = (suffixes, layer.width(x));
        let shape = Shape::matrix(experts, hidden);
        let router =
            self.projection(layer, &format!("ffn_gate_{router}"), ParameterKind::Router, shape);
        let selection_bias = self.selection_bias.then(|| layer.vector("exp_probs_b.bias", experts));
        let expert_scales =
            self.expert_scales.then(|| layer.vector("ffn_down_exps.scale", experts));
        let routing = Routing { scoring, top_k, renormalise, selection_bias, scale, expert_scales };
        let selection = layer.ops().route(router_input, &router, &routing)?;
        let stacks = [("gate", width, hidden), ("up", width, hidden), ("down", hidden, width)].map(
            |(name, rows, columns)| {
                let shape = Shape { stack: experts, rows, columns };
                self.projection(layer, &format!("ffn_{name}_{stack}"), kind, shape)
            },
        );
        Ok((selection, layer.ops().experts(x, selection, stacks, self.activation)?))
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
        let only = Self {
            experts: 1,
            top_k: 1,
            width,
            activation,
            scoring: Scoring::Sigmoid,
            selection_bias: false,
            renormalise: false,
            scale: 1.0,
            expert_scales: false,
            bias: false,
            shared: None,
        };
        Ok(only.route_and_run(layer, [x, x], ["inp_shexp", "shexp"], ParameterKind::Projection)?.1)
    }
}

impl Layer for Moe {
    fn apply(&self, layer: &mut Trace, x: Value) -> Result<Value> {
        let routed = self.routed(layer, x, x)?;
        let Some(shared) = self.shared else { return Ok(routed) };
        let shared = self.shared_expert(layer, x, shared)?;
        Ok(layer.ops().add(routed, shared, 1.0)?)
    }

    /// The routed experts and the shared one are added in turn, so that each addition is an epilogue.
    fn add_to(&self, layer: &mut Trace, x: Value, residual: Residual) -> Result<Value> {
        let routed = self.routed(layer, x, x)?;
        let sum = layer.ops().add(residual.base, routed, residual.scale)?;
        let Some(shared) = self.shared else { return Ok(sum) };
        let shared = self.shared_expert(layer, x, shared)?;
        Ok(layer.ops().add(sum, shared, residual.scale)?)
    }
}
