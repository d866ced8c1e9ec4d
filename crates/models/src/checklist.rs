//! The tensors that a configuration calls for, in the order in which the decoder uses them.

use quantmill_files::Weights;
use quantmill_quant::{Format, Shape};

use crate::{Config, Error, FeedForward, Layer, Mixture, Part, Result, SharedExpert, Usage};

/// Each of them in its right shape. A tensor that is missing or left over is an error.
pub fn parts(config: &Config, weights: Weights) -> Result<Vec<Part>> {
    let mut list = Checklist { config, weights, parts: vec![] };
    list.decoder()?;
    if let Some(unknown) = list.weights.remaining().next() {
        let (name, architecture) = (unknown.name.clone(), config.architecture);
        return Err(Error::UnknownTensor { name, architecture });
    }
    Ok(list.parts)
}

/// Moves tensors from `weights` to `parts`.
struct Checklist<'a> {
    config: &'a Config,
    weights: Weights,
    parts: Vec<Part>,
}

impl Checklist<'_> {
    fn decoder(&mut self) -> Result<()> {
        let Config { vocabulary, hidden, tied, ref layers, .. } = *self.config;
        self.take("token_embd.weight", Usage::Embedding, Shape::matrix(vocabulary, hidden))?;
        if tied {
            // Some checkpoints save the tied head as a second copy.
            self.weights.take("output.weight");
        } else {
            self.take("output.weight", Usage::Head, Shape::matrix(vocabulary, hidden))?;
        }
        self.norm("output_norm", hidden)?;
        for (index, layer) in layers.iter().enumerate() {
            self.attention(&format!("blk.{index}.attn"))?;
            self.feed_forward(index, layer)?;
        }
        Ok(())
    }

    fn attention(&mut self, block: &str) -> Result<()> {
        let Config { hidden, heads, head_norms, qkv_bias, output_bias, .. } = *self.config;
        let (queries, keys) = (self.config.query_width(), self.config.key_width());
        self.norm(&format!("{block}_norm"), hidden)?;
        self.projection(&format!("{block}_q"), queries, hidden, qkv_bias)?;
        self.projection(&format!("{block}_k"), keys, hidden, qkv_bias)?;
        self.projection(&format!("{block}_v"), keys, hidden, qkv_bias)?;
        if head_norms {
            self.norm(&format!("{block}_q_norm"), heads.dim)?;
            self.norm(&format!("{block}_k_norm"), heads.dim)?;
        }
        self.projection(&format!("{block}_output"), hidden, queries, output_bias)
    }

    fn feed_forward(&mut self, index: usize, layer: &Layer) -> Result<()> {
        let Config { hidden, feed_forward_bias: biased, .. } = *self.config;
        let block = format!("blk.{index}.ffn");
        self.norm(&format!("{block}_norm"), hidden)?;
        match layer.feed_forward {
            FeedForward::Dense { width } => {
                self.projection(&format!("{block}_gate"), width, hidden, biased)?;
                self.projection(&format!("{block}_up"), width, hidden, biased)?;
                self.projection(&format!("{block}_down"), hidden, width, biased)
            }
            FeedForward::Experts(mixture) => self.mixture(index, mixture),
        }
    }

    fn mixture(&mut self, index: usize, mixture: Mixture) -> Result<()> {
        let (Mixture { count, width, .. }, hidden) = (mixture, self.config.hidden);
        let name = |part: &str| format!("blk.{index}.{part}");
        self.take(&name("ffn_gate_inp.weight"), Usage::Router, Shape::matrix(count, hidden))?;
        if mixture.biased {
            self.take(&name("exp_probs_b.bias"), Usage::Vector, Shape::matrix(1, count))?;
        }
        let stack = Shape { stack: count, rows: width, columns: hidden };
        self.experts(index, "exps", Usage::Experts, stack)?;
        let Some(SharedExpert { width, gated }) = mixture.shared else { return Ok(()) };
        if gated {
            self.take(&name("ffn_gate_inp_shexp.weight"), Usage::Router, Shape::matrix(1, hidden))?;
        }
        self.experts(index, "shexp", Usage::Projection, Shape::matrix(width, hidden))
    }

    /// Gate and up, which have this shape and which one kernel reads in one format; then down.
    fn experts(&mut self, index: usize, kind: &str, usage: Usage, shape: Shape) -> Result<()> {
        let name = |part| format!("blk.{index}.ffn_{part}_{kind}.weight");
        self.take(&name("gate"), usage, shape)?;
        self.take(&name("up"), usage, shape)?;
        if let [.., gate, up] = &mut self.parts[..] {
            let common = gate.format.common(up.format);
            (gate.format, up.format) = (common, common);
        }
        self.take(&name("down"), usage, Shape { rows: shape.columns, columns: shape.rows, ..shape })
    }

    fn norm(&mut self, name: &str, width: usize) -> Result<()> {
        self.take(&format!("{name}.weight"), Usage::Vector, Shape::matrix(1, width))
    }

    fn projection(&mut self, name: &str, rows: usize, columns: usize, biased: bool) -> Result<()> {
        self.take(&format!("{name}.weight"), Usage::Projection, Shape::matrix(rows, columns))?;
        if biased {
            self.take(&format!("{name}.bias"), Usage::Vector, Shape::matrix(1, rows))?;
        }
        Ok(())
    }

    fn take(&mut self, name: &str, usage: Usage, expected: Shape) -> Result<()> {
        let stored = self.weights.take(name).ok_or_else(|| Error::MissingTensor(name.into()))?;
        if stored.shape != expected {
            return Err(Error::WrongShape { name: stored.name, found: stored.shape, expected });
        }
        let format = if usage == Usage::Vector { Format::F32 } else { stored.format };
        let lacks_one = self.config.rare.gains_lack_one && name.ends_with("_norm.weight");
        self.parts.push(Part { name: name.into(), usage, stored, format, lacks_one });
        Ok(())
    }
}
