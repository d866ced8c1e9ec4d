//! RoPE's parameters, which each kind of file structures in its own way.

use serde_json::{Value, json};

use super::{CONTEXT, FileKind, Keys, ROPE_FACTORS, Values};
use crate::json::Object;
use crate::layers::{Rope, RopeScaling, Yarn};
use crate::{Error, Result};

/// The base where a file has none: in transformers, llama.cpp and CMF alike.
const DEFAULT_BASE: f64 = 1e4;

/// The members of config.json's RoPE parameters that are read, then those that transformers
/// ignores. Any other is refused.
#[rustfmt::skip]
const CONFIG_MEMBERS: &[&str] = &[
    "type", "rope_type", "rope_theta", "factor", "original_max_position_embeddings",
    "low_freq_factor", "high_freq_factor", "attention_factor", "mscale", "mscale_all_dim",
    "beta_fast", "beta_slow", "truncate", "partial_rotary_factor",
    "finetuned", "attn_factor", "extrapolation_factor",
];

/// The tables that a family has read, for heads of `head_dim`.
#[derive(Clone, Debug)]
pub struct RopeTables {
    pub full: Rope,
    sliding: Option<Rope>,
    head_dim: usize,
}

impl Keys {
    /// The table of a model that has one for all layers.
    pub fn rope(&mut self, head_dim: usize) -> Result<Rope> {
        let full = match self.kind {
            FileKind::Checkpoint => self.rope_of_checkpoint(None)?,
            FileKind::Gguf => self.rope_of_gguf(head_dim)?,
            FileKind::Cmf => self.rope_of_cmf()?,
        };
        full.check(head_dim)?;
        self.settings.ropes = Some(RopeTables { full: full.clone(), sliding: None, head_dim });
        Ok(full)
    }

    /// The tables of full-attention layers and of sliding ones.
    pub fn ropes(&mut self, head_dim: usize) -> Result<[Rope; 2]> {
        let full = match self.kind {
            FileKind::Checkpoint => self.rope_of_checkpoint(Some("full_attention"))?,
            _ => self.rope(head_dim)?,
        };
        let sliding = match self.kind {
            FileKind::Checkpoint => self.rope_of_checkpoint(Some("sliding_attention"))?,
            FileKind::Gguf => Rope::plain(self.named("rope.freq_base_swa")?.unwrap_or(full.base)),
            FileKind::Cmf => Rope {
                fraction: self.named("local_partial_rotary_factor")?.unwrap_or(full.fraction),
                ..self.named("rope_local_base_freq")?.map_or(full.clone(), Rope::plain)
            },
        };
        [&full, &sliding].into_iter().try_for_each(|rope| rope.check(head_dim))?;
        let tables = RopeTables { full: full.clone(), sliding: Some(sliding.clone()), head_dim };
        self.settings.ropes = Some(tables);
        Ok([full, sliding])
    }

    /// Reads the spellings of transformers 4 (`rope_theta`, `rope_scaling`) and 5.
    fn rope_of_checkpoint(&mut self, layer_type: Option<&str>) -> Result<Rope> {
        let newer: Value = self.named("rope_parameters")?.unwrap_or_default();
        let older = self.named::<Values>("rope_scaling")?.filter(|members| !members.is_empty());
        let all = older.map_or(newer.clone(), Value::Object);
        let own =
            layer_type.and_then(|layer_type| all.get(layer_type).or(all.get("full_attention")));
        let table = Object(own.unwrap_or(&all));
        let kind: String =
            table.get("rope_type")?.or(table.get("type")?).unwrap_or("default".into());
        let mut members = table.0.as_object().into_iter().flatten();
        if let Some((name, _)) = members.find(|(name, _)| !CONFIG_MEMBERS.contains(&name.as_str()))
        {
            return Err(Error::unsupported("rope_type", format!("{kind} with `{name}`")));
        }
        table.insist("partial_rotary_factor", json!(1.0))?;
        self.insist("partial_rotary_factor", 1.0)?;

        let base = table.get("rope_theta")?.or(self.named("rope_theta")?).unwrap_or(DEFAULT_BASE);
        if table.0["rope_theta"].is_null()
            && newer["rope_theta"].as_f64().is_some_and(|it| it != base)
        {
            return Err(Error::Config(
                "`rope_scaling` hides the `rope_theta` in `rope_parameters`; keep one of the two, \
                 with all their members"
                    .into(),
            ));
        }
        let context: f64 = self.peek(CONTEXT)?.unwrap_or_default();
        let outer = self.named("original_max_position_embeddings")?.filter(|_| own.is_none());
        let original_context =
            outer.or(table.get("original_max_position_embeddings")?).unwrap_or(context);
        let scaling = match kind.as_str() {
            "default" => RopeScaling::None,
            "linear" => RopeScaling::Linear(table.require("factor")?),
            "llama3" => RopeScaling::Llama3 {
                factor: table.require("factor")?,
                original_context,
                low_turns: table.require("low_freq_factor")?,
                high_turns: table.require("high_freq_factor")?,
            },
            "yarn" => {
                let factor = table.get("factor")?.unwrap_or(context / original_context);
                let betas = [table.get("beta_fast")?, table.get("beta_slow")?];
                // transformers looks for `truncate` beside the tables of the layer types, not in
                // them.
                let truncate = Object(&all).get("truncate")?.unwrap_or(true);
                let yarn = Yarn { truncate, ..Yarn::new(factor, original_context, betas) };
                let derived = match (table.get("mscale")?, table.get("mscale_all_dim")?) {
                    (Some(own), Some(all)) if own * all != 0.0 => {
                        yarn.mscale(own) / yarn.mscale(all)
                    }
                    _ => yarn.mscale(1.0),
                };
                return Ok(Rope::yarn(
                    base,
                    yarn,
                    table.get("attention_factor")?.unwrap_or(derived),
                ));
            }
            other => return Err(Error::unsupported("rope_type", other)),
        };
        Ok(Rope { scaling, ..Rope::plain(base) })
    }

    fn rope_of_gguf(&mut self, head_dim: usize) -> Result<Rope> {
        self.insist("rope.dimension_count", head_dim)?;
        let mut rope = Rope::plain(self.named("rope.freq_base")?.unwrap_or(DEFAULT_BASE));
        let factor = self.named("rope.scaling.factor")?.or(self.named("rope.scale_linear")?);
        let factor = factor.filter(|&factor| factor != 0.0).unwrap_or(1.0);
        match self.named::<String>("rope.scaling.type")?.as_deref().unwrap_or("linear") {
            "linear" if factor != 1.0 => rope.scaling = RopeScaling::Linear(factor),
            // Beside another scaling the factors stay unread, and so are refused.
            "linear" | "none" => {
                rope.scaling =
                    self.named(ROPE_FACTORS)?.map_or(RopeScaling::None, RopeScaling::Factors);
            }
            "yarn" => rope = self.yarn_of_gguf(rope.base, factor)?,
            other => return Err(Error::unsupported("rope.scaling.type", other)),
        }
        rope.magnitude *= self.named("rope.scaling.attn_factor")?.unwrap_or(1.0);
        Ok(rope)
    }

    fn yarn_of_gguf(&mut self, base: f64, factor: f64) -> Result<Rope> {
        let original = self.named("rope.scaling.original_context_length")?.or(self.peek(CONTEXT)?);
        let betas = [
            self.named("rope.scaling.yarn_beta_fast")?,
            self.named("rope.scaling.yarn_beta_slow")?,
        ];
        let truncate = self.named("rope.scaling.yarn_truncate")?.unwrap_or(true);
        let yarn = Yarn { truncate, ..Yarn::new(factor, original.unwrap_or_default(), betas) };
        // The converter copies either of two members of config.json to one key. `attention_factor`
        // is the whole magnitude, which YaRN never puts below 1. `attn_factor` is one that
        // transformers and llama.cpp both ignore: it is below 1, or comes with an extrapolation
        // factor.
        let is_ignored = self.named::<f64>("rope.scaling.yarn_ext_factor")?.is_some();
        let given = self.named("rope.scaling.yarn_attn_factor")?;
        let magnitude =
            given.filter(|&given| given >= 1.0 && !is_ignored).unwrap_or(yarn.mscale(1.0));
        Ok(Rope::yarn(base, yarn, magnitude))
    }

    fn rope_of_cmf(&mut self) -> Result<Rope> {
        let base = self.named("rope_theta")?.unwrap_or(DEFAULT_BASE);
        let rope = match (self.named::<Value>("yarn")?, self.named("rope_freq_factors")?) {
            (None, None) => Rope::plain(base),
            (None, Some(factors)) => {
                Rope { scaling: RopeScaling::Factors(factors), ..Rope::plain(base) }
            }
            (Some(table), None) => {
                let table = Object(&table);
                let original = table.require("original_max_position_embeddings")?;
                let betas = [table.get("beta_fast")?, table.get("beta_slow")?];
                let yarn = Yarn::new(table.require("factor")?, original, betas);
                Rope::yarn(base, yarn, table.get("attention_factor")?.unwrap_or(1.0))
            }
            (Some(_), Some(_)) => {
                return Err(Error::Config("it has both `yarn` and `rope_freq_factors`".into()));
            }
        };
        Ok(Rope { fraction: self.named("partial_rotary_factor")?.unwrap_or(1.0), ..rope })
    }
}

impl RopeTables {
    /// As much of them as a file of this kind can say. Some of the values are null.
    pub fn values_in(&self, kind: FileKind) -> Values {
        let values = if kind == FileKind::Gguf { self.in_gguf() } else { self.in_cmf() };
        values.as_object().cloned().unwrap_or_default()
    }

    fn in_gguf(&self) -> Value {
        let (rope, yarn) = (&self.full, self.full.truncated_yarn());
        let (kind, factor) = match (yarn, &rope.scaling) {
            (Some(yarn), _) => Some(("yarn", yarn.factor)),
            (None, &RopeScaling::Linear(factor)) => Some(("linear", factor)),
            (None, _) => None,
        }
        .unzip();
        let further = rope.magnitude / yarn.map_or(1.0, |yarn| yarn.mscale(1.0));
        json!({
            "rope.dimension_count": self.head_dim,
            "rope.freq_base": rope.base,
            "rope.freq_base_swa": self.sliding.as_ref().map(|sliding| sliding.base),
            "rope.scaling.type": kind,
            "rope.scaling.factor": factor,
            "rope.scaling.original_context_length": yarn.map(|it| it.original_context as usize),
            "rope.scaling.yarn_beta_fast": yarn.map(|yarn| yarn.beta_fast),
            "rope.scaling.yarn_beta_slow": yarn.map(|yarn| yarn.beta_slow),
            "rope.scaling.attn_factor": ((further - 1.0).abs() > 1e-6).then_some(further),
            ROPE_FACTORS: rope.factors(self.head_dim).filter(|_| kind.is_none()),
        })
    }

    fn in_cmf(&self) -> Value {
        let (rope, yarn) = (&self.full, self.full.truncated_yarn());
        let sliding = self.sliding.as_ref().unwrap_or(rope);
        let has_own_table = Rope { fraction: rope.fraction, ..sliding.clone() } != *rope;
        json!({
            "rope_theta": rope.base,
            "yarn": yarn.map(|yarn| json!({
                "factor": yarn.factor,
                "original_max_position_embeddings": yarn.original_context as usize,
                "beta_fast": yarn.beta_fast,
                "beta_slow": yarn.beta_slow,
                "attention_factor": rope.magnitude,
            })),
            "rope_freq_factors": rope.factors(self.head_dim).filter(|_| yarn.is_none()),
            "rope_local_base_freq": has_own_table.then_some(sliding.base),
            "partial_rotary_factor": (rope.fraction != 1.0).then_some(rope.fraction),
            "local_partial_rotary_factor": (sliding.fraction != rope.fraction).then_some(sliding.fraction),
        })
    }
}
