//! The decoder: pre-norm layers of attention and SwiGLU over one residual stream.
//!
//! Ops that fusion joins are built one right after another.

use std::sync::Arc;

use quantmill_graph::{
    AttentionLayer, Builder, Cache, Device, Norm, Precision, Program, Projection, Rope, Routing,
    Scoring, Value,
};

use crate::load::Resident;
use crate::{Config, FeedForward, Layer, Mixture, PageCounts, Result};

/// What a program's first output is, for each output row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Head {
    /// A sampled token.
    Sample,
    /// The same. Each further output has the experts that one mixture picked for every row.
    SampleWithRoutes,
    /// A token sampled under the row's biases and mask. The next two outputs rank the row's tokens
    /// by the logits as they were: ids, then log-probabilities.
    Steered,
    /// The log-probability of the row's target.
    LogProb,
    /// All logits.
    Logits,
}

/// A model that is resident on a device. Clones share its weights.
#[derive(Clone)]
pub struct Decoder {
    pub(crate) config: Config,
    pub(crate) device: Arc<dyn Device>,
    pub(crate) resident: Resident,
    pub(crate) rope: Rope,
    pub(crate) sliding_rope: Rope,
    pub(crate) skills: Vec<(String, Decoder)>,
    pub(crate) adapters: Vec<(String, u64)>,
}

impl Decoder {
    /// Its variant.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Where it is.
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// The id of each skill, and the model with it. They share all other weights, and the adapters.
    pub fn skills(&self) -> &[(String, Self)] {
        &self.skills
    }

    /// The name and [digest](crate::Adapter::digest) of each adapter, in the order of their ids.
    pub fn adapters(&self) -> &[(String, u64)] {
        &self.adapters
    }

    /// Allocates the cache of every layer. A base model and its skills can share one.
    pub fn caches(&self, pages: PageCounts, precision: Precision) -> Result<Caches> {
        let allocate = |layer| -> Result<Cache> {
            let spec = Cache::spec(self.config.heads, pages.of(layer), precision);
            Ok(Cache { keys: self.device.alloc(spec)?, values: self.device.alloc(spec)? })
        };
        let layers = self.config.layers.iter().map(allocate).collect::<Result<_>>()?;
        Ok(Caches { layers, precision })
    }

    /// One step over these caches, in their precision.
    pub fn program(&self, head: Head, caches: &Caches) -> Result<Program> {
        let builder = Builder::with_gating(caches.precision, self.config.rare.gating);
        Draft { decoder: self, builder, caches, routes: vec![] }.finish(head)
    }
}

/// The keys and values of every layer.
pub struct Caches {
    layers: Vec<Cache>,
    precision: Precision,
}

/// A program being built.
struct Draft<'a> {
    decoder: &'a Decoder,
    builder: Builder,
    caches: &'a Caches,
    routes: Vec<Value>,
}

impl Draft<'_> {
    fn finish(mut self, head: Head) -> Result<Program> {
        let logits = self.logits()?;
        let results = match head {
            Head::Sample => vec![self.builder.sample(logits)?],
            Head::SampleWithRoutes => [vec![self.builder.sample(logits)?], self.routes].concat(),
            Head::Steered => {
                let steered = self.builder.steer(logits)?;
                let sampled = self.builder.sample(steered)?;
                let (ids, log_probs) = self.builder.rank(logits, sampled)?;
                vec![sampled, ids, log_probs]
            }
            Head::LogProb => vec![self.builder.log_prob(logits)?],
            Head::Logits => vec![logits],
        };
        for result in results {
            self.builder.output(result)?;
        }
        Ok(self.builder.finish())
    }

    fn logits(&mut self) -> Result<Value> {
        let Decoder { config, resident, .. } = self.decoder;
        let scales = config.multipliers;
        let mut stream = self.builder.embed(resident.matrix("token_embd")?, scales.embedding)?;
        for (index, (layer, cache)) in config.layers.iter().zip(&self.caches.layers).enumerate() {
            let branch = self.attention(stream, &format!("blk.{index}.attn"), layer, cache)?;
            stream = self.builder.add(stream, branch, scales.residual)?;
            let branch = self.feed_forward(stream, &format!("blk.{index}"), layer)?;
            stream = self.builder.add(stream, branch, scales.residual)?;
        }
        let wanted = self.builder.select_outputs(stream)?;
        let normed = self.norm(wanted, "output_norm")?;
        let weight = resident.matrix(if config.tied { "token_embd" } else { "output" })?.clone();
        let low_rank = resident.low_rank("output").cloned();
        let logits = self.builder.linear(normed, &Projection { weight, bias: None, low_rank })?;
        Ok(config.rare.logit_cap.map_or(Ok(logits), |cap| self.builder.cap(logits, cap))?)
    }

    fn attention(
        &mut self,
        stream: Value,
        block: &str,
        layer: &Layer,
        cache: &Cache,
    ) -> Result<Value> {
        let Decoder { config, rope, sliding_rope, .. } = self.decoder;
        let head_norm = |of| config.head_norms.then(|| self.gain(&format!("{block}_{of}_norm")));
        let fixed = AttentionLayer {
            heads: config.heads,
            query_norm: head_norm("q").transpose()?,
            key_norm: head_norm("k").transpose()?,
            norms_last: config.rare.norms_last,
            rope: if layer.sliding { sliding_rope } else { rope }.clone(),
            cache: cache.clone(),
            window: config.window.filter(|_| layer.sliding),
            scale: config.multipliers.attention,
            cap: config.rare.score_cap,
        };

        let normed = self.norm(stream, &format!("{block}_norm"))?;
        let queries = self.linear(normed, &format!("{block}_q"))?;
        let keys = self.linear(normed, &format!("{block}_k"))?;
        let values = self.linear(normed, &format!("{block}_v"))?;
        let attended = self.builder.attention([queries, keys, values], &fixed)?;
        self.linear(attended, &format!("{block}_output"))
    }

    fn feed_forward(&mut self, stream: Value, block: &str, layer: &Layer) -> Result<Value> {
        let normed = self.norm(stream, &format!("{block}.ffn_norm"))?;
        match layer.feed_forward {
            FeedForward::Dense { .. } => self.swiglu(normed, block, ""),
            FeedForward::Experts(mixture) => self.mixture(normed, block, mixture),
        }
    }

    fn swiglu(&mut self, input: Value, block: &str, suffix: &str) -> Result<Value> {
        let gate = self.linear(input, &format!("{block}.ffn_gate{suffix}"))?;
        let up = self.linear(input, &format!("{block}.ffn_up{suffix}"))?;
        let gated = self.builder.gate(gate, up)?;
        self.linear(gated, &format!("{block}.ffn_down{suffix}"))
    }

    fn mixture(&mut self, input: Value, block: &str, mixture: Mixture) -> Result<Value> {
        let Mixture { scoring, top_k, renormalise, scale, shared, .. } = mixture;
        let selection_bias = self.decoder.resident.bias(&format!("{block}.exp_probs_b")).cloned();
        let routing = Routing { scoring, top_k, renormalise, selection_bias, scale };
        let (picks, mixed) = self.experts(input, block, ["inp", "exps"], &routing)?;
        self.routes.push(picks);
        let shared = match shared {
            None => return Ok(mixed),
            Some(shared) if !shared.gated => self.swiglu(input, block, "_shexp")?,
            // A gated block is a mixture of one.
            Some(_) => {
                let (scoring, selection_bias) = (Scoring::Sigmoid, None);
                let only =
                    Routing { scoring, top_k: 1, renormalise: false, selection_bias, scale: 1.0 };
                self.experts(input, block, ["inp_shexp", "shexp"], &only)?.1
            }
        };
        Ok(self.builder.add(mixed, shared, 1.0)?)
    }

    /// The picked ids and the mix. The two suffixes name the router and the stacks.
    fn experts(
        &mut self,
        input: Value,
        block: &str,
        [router, stack]: [&str; 2],
        routing: &Routing,
    ) -> Result<(Value, Value)> {
        let (resident, router) = (&self.decoder.resident, format!("{block}.ffn_gate_{router}"));
        let (weight, low_rank) = (resident.matrix(&router)?, resident.low_rank(&router));
        let picks = self.builder.adapted_route(input, weight, low_rank, routing)?;
        let modules = ["gate", "up", "down"].map(|part| format!("{block}.ffn_{part}_{stack}"));
        let [gate, up, down] = modules.each_ref().map(|module| resident.matrix(module));
        let low_ranks = modules.each_ref().map(|module| resident.low_rank(module));
        let mixed = self.builder.adapted_experts(input, picks, [gate?, up?, down?], low_ranks)?;
        Ok((picks.experts, mixed))
    }

    fn linear(&mut self, input: Value, module: &str) -> Result<Value> {
        let resident = &self.decoder.resident;
        let (weight, bias) = (resident.matrix(module)?.clone(), resident.bias(module).cloned());
        let low_rank = resident.low_rank(module).cloned();
        Ok(self.builder.linear(input, &Projection { weight, bias, low_rank })?)
    }

    fn norm(&mut self, input: Value, module: &str) -> Result<Value> {
        let norm = self.gain(module)?;
        Ok(self.builder.norm(input, &norm)?)
    }

    fn gain(&self, module: &str) -> Result<Norm> {
        let gain = self.decoder.resident.gain(module)?.clone();
        Ok(Norm { gain, epsilon: self.decoder.config.epsilon })
    }
}
