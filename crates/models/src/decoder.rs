//! The decoder: pre-norm layers of attention and SwiGLU over one residual stream.
//!
//! Ops that fusion joins are built one right after another.

use std::sync::Arc;

use quantmill_graph::{
    AttentionLayer, Builder, Cache, Device, Norm, Precision, Program, Projection, Rope, Routing,
    Scoring, Value,
};

use crate::load::Resident;
use crate::{Config, FeedForward, Layer, PageCounts, Result};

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

/// A model that is resident on a device.
pub struct Decoder {
    pub(crate) config: Config,
    pub(crate) device: Arc<dyn Device>,
    pub(crate) resident: Resident,
    pub(crate) rope: Rope,
    pub(crate) sliding_rope: Rope,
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
        let builder = Builder::new(caches.precision);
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
            let branch = self.feed_forward(stream, &format!("blk.{index}.ffn"), layer)?;
            stream = self.builder.add(stream, branch, scales.residual)?;
        }
        let wanted = self.builder.select_outputs(stream)?;
        let normed = self.norm(wanted, "output_norm")?;
        self.linear(normed, if config.tied { "token_embd" } else { "output" })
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
            rope: if layer.sliding { sliding_rope } else { rope }.clone(),
            cache: cache.clone(),
            window: config.window.filter(|_| layer.sliding),
            scale: config.multipliers.attention,
        };

        let normed = self.norm(stream, &format!("{block}_norm"))?;
        let queries = self.linear(normed, &format!("{block}_q"))?;
        let keys = self.linear(normed, &format!("{block}_k"))?;
        let values = self.linear(normed, &format!("{block}_v"))?;
        let attended = self.builder.attention([queries, keys, values], &fixed)?;
        self.linear(attended, &format!("{block}_output"))
    }

    fn feed_forward(&mut self, stream: Value, block: &str, layer: &Layer) -> Result<Value> {
        let normed = self.norm(stream, &format!("{block}_norm"))?;
        match layer.feed_forward {
            FeedForward::Dense { .. } => {
                let gate = self.linear(normed, &format!("{block}_gate"))?;
                let up = self.linear(normed, &format!("{block}_up"))?;
                let gated = self.builder.gate(gate, up)?;
                self.linear(gated, &format!("{block}_down"))
            }
            FeedForward::Experts { top_k, renormalise, .. } => {
                let matrix = |part| self.decoder.resident.matrix(&format!("{block}_{part}"));
                let stacks = [matrix("gate_exps")?, matrix("up_exps")?, matrix("down_exps")?];
                let (scoring, selection_bias) = (Scoring::Softmax, None);
                let routing = Routing { scoring, top_k, renormalise, selection_bias, scale: 1.0 };
                let mixture = self.builder.route(normed, matrix("gate_inp")?, &routing)?;
                self.routes.push(mixture.experts);
                Ok(self.builder.experts(normed, mixture, stacks)?)
            }
        }
    }

    fn linear(&mut self, input: Value, module: &str) -> Result<Value> {
        let resident = &self.decoder.resident;
        let (weight, bias) = (resident.matrix(module)?.clone(), resident.bias(module).cloned());
        Ok(self.builder.linear(input, &Projection { weight, bias, low_rank: None })?)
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
