//! Writes a configuration as GGUF's keys, in the conventions of llama.cpp.

use quantmill_files::{Metadata, Value};

use super::architectures::{self, Experts, Windows};
use super::{Config, FeedForward, Mixture, Multipliers, Rare};
use crate::{Error, Result, Rotary, Scaling};

impl Config {
    /// Its keys, and the tensor `rope_freqs.weight` if it needs that.
    pub fn to_gguf(&self) -> Result<(Metadata, Option<Vec<f32>>)> {
        let (architecture, heads) = (architectures::of(self), self.heads);
        let count = |count: usize| Value::Integer(count as i64);
        let number = |number: f32| Value::Float(number.into());
        let mut keys = vec![
            ("block_count", count(self.layers.len())),
            ("context_length", count(self.context)),
            ("vocab_size", count(self.vocabulary)),
            ("embedding_length", count(self.hidden)),
            ("feed_forward_length", count(self.dense_width())),
            ("attention.head_count", count(heads.query)),
            ("attention.head_count_kv", count(heads.key_value)),
            ("attention.key_length", count(heads.dim)),
            ("attention.value_length", count(heads.dim)),
            ("attention.layer_norm_rms_epsilon", number(self.epsilon)),
            ("rope.dimension_count", count(heads.dim)),
        ];
        let factors = add_rotary(&mut keys, &self.rotary, heads.dim);
        let mut sliding_rotary = self.rotary.clone();
        if let Some(window) = self.window {
            let pattern = self.layers.iter().map(|layer| layer.sliding).collect();
            keys.push(("attention.sliding_window", count(window)));
            keys.push(("attention.sliding_window_pattern", Value::Bools(pattern)));
            if architecture.windows == Windows::Listed {
                sliding_rotary = Rotary::plain(self.sliding_rotary.base);
                keys.push(("rope.freq_base_swa", Value::Float(sliding_rotary.base)));
            }
        }
        let dense = FeedForward::Dense { width: self.dense_width() };
        let mut mixtures = self.layers.iter().map(|it| it.feed_forward).filter(|&it| it != dense);
        let mixture = mixtures.next();
        let has_shared = architecture.experts == Experts::WithShared;
        if let Some(FeedForward::Experts(mixture)) = mixture {
            keys.push(("expert_count", count(mixture.count)));
            keys.push(("expert_used_count", count(mixture.top_k)));
            keys.push(("expert_feed_forward_length", count(mixture.width)));
            let shared = mixture.shared.map(|shared| count(shared.width));
            keys.extend(shared.map(|width| ("expert_shared_feed_forward_length", width)));
            if mixture.renormalise == has_shared {
                keys.push(("expert_weights_norm", Value::Bool(mixture.renormalise)));
            }
        }
        let Multipliers { embedding, attention, residual, logits } = self.multipliers;
        if architecture.multipliers {
            let names = ["embedding_scale", "attention.scale", "residual_scale", "logit_scale"];
            keys.extend(
                names.into_iter().zip([embedding, attention, residual, logits.recip()].map(number)),
            );
        }

        let uneven = matches!(mixture, Some(FeedForward::Dense { .. }))
            || mixtures.any(|it| Some(it) != mixture);
        let scaled = self.multipliers != Multipliers::new(heads.dim, [None; 4]);
        let is_usual = |it: Mixture| {
            let plain = Mixture::plain(it.count, it.top_k, it.width, it.renormalise);
            it == Mixture { shared: it.shared, ..plain }
                && it.shared.map(|shared| shared.gated) == has_shared.then_some(true)
        };
        // The gains are written whole.
        let rare = Rare { gains_lack_one: false, ..self.rare } != Rare::default();
        let lacks = [
            (rare, "GELU, soft caps or head norms after RoPE in this architecture"),
            (self.rotary.share != 1.0, "a partial rotation in this architecture"),
            (!self.mixtures().all(is_usual), "this router or shared expert in this architecture"),
            (uneven, "layers of different widths"),
            (
                self.window.is_some() && sliding_rotary != self.sliding_rotary,
                "this RoPE in sliding layers",
            ),
            (scaled && !architecture.multipliers, "multipliers in this architecture"),
            (self.head_norms != architecture.head_norms, "these norms in this architecture"),
        ];
        if let Some(&(_, what)) = lacks.iter().find(|lack| lack.0) {
            return Err(Error::Inexpressible { container: "GGUF", what });
        }
        let mut metadata = Metadata::default();
        metadata.insert("general.architecture", Value::Text(architecture.gguf.into()));
        for (key, value) in keys {
            metadata.insert(format!("{}.{key}", architecture.gguf), value);
        }
        Ok((metadata, factors))
    }
}

/// Returns the factors, if no keys can say the same.
fn add_rotary(keys: &mut Vec<(&str, Value)>, rotary: &Rotary, dim: usize) -> Option<Vec<f32>> {
    let (mut implied_magnitude, mut factors) = (1.0, None);
    keys.push(("rope.freq_base", Value::Float(rotary.base)));
    if let Some(yarn) = rotary.whole_pair_yarn() {
        implied_magnitude = yarn.magnitude(1.0);
        keys.extend([
            ("rope.scaling.type", Value::Text("yarn".into())),
            ("rope.scaling.factor", Value::Float(yarn.factor)),
            ("rope.scaling.original_context_length", Value::Integer(yarn.original_context as i64)),
            ("rope.scaling.yarn_beta_fast", Value::Float(yarn.beta_fast)),
            ("rope.scaling.yarn_beta_slow", Value::Float(yarn.beta_slow)),
        ]);
    } else if let Scaling::Linear(factor) = rotary.scaling {
        keys.push(("rope.scaling.type", Value::Text("linear".into())));
        keys.push(("rope.scaling.factor", Value::Float(factor)));
    } else {
        factors = rotary.factors(dim);
    }
    let further = rotary.magnitude / implied_magnitude;
    if (further - 1.0).abs() > 1e-6 {
        keys.push(("rope.scaling.attn_factor", Value::Float(further)));
    }
    factors
}
