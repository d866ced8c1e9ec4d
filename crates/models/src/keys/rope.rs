//! RoPE's parameters, which each kind of file structures in its own way.

use serde_json::{Value, json};

use super::{CONTEXT, FileKind, Keys, LONG_ROPE_FACTORS, ROPE_FACTORS, Values};
use crate::json::Object;
use crate::layers::{Rope, RopeScaling, Yarn};
use crate::{Error, Result};

/// The base where a file has none: in transformers, llama.cpp and CMF alike.
const DEFAULT_BASE: f64 = 1e4;

/// The members of config.json's RoPE parameters that are read, then those that transformers
/// ignores, then those that matter only for images. Any other is refused.
#[rustfmt::skip]
const CONFIG_MEMBERS: &[&str] = &[
    "type", "rope_type", "rope_theta", "factor", "original_max_position_embeddings",
    "low_freq_factor", "high_freq_factor", "attention_factor", "mscale", "mscale_all_dim",
    "beta_fast", "beta_slow", "truncate", "partial_rotary_factor", "llama_4_scaling_beta",
    "finetuned", "attn_factor", "extrapolation_factor", "max_position_embeddings",
    "mrope_section", "mrope_interleaved",
];

/// The tables that a family has read.
#[derive(Clone, Debug)]
pub struct RopeTables {
    pub full: Rope,
    sliding: Option<Rope>,
    /// The width of the heads in full-attention layers, and in sliding ones.
    head_dims: [usize; 2],
    /// Whether llama.cpp reads no frequency factors for the family, so that every YaRN must be
    /// written as YaRN.
    needs_yarn_keys: bool,
    /// Whether the family's GGUF files may rotate only the start of each head.
    may_be_partial: bool,
}

impl Keys {
    /// The table of a model that has one for all layers.
    pub fn rope(&mut self, head_dim: usize) -> Result<Rope> {
        let rope = self.table(None, head_dim)?;
        self.refuse_partial(&rope, head_dim)?;
        self.record_tables(&rope, None, [head_dim; 2]);
        Ok(rope)
    }

    /// The same for a family that may rotate only the start of each head.
    pub fn partial_rope(&mut self, head_dim: usize) -> Result<Rope> {
        let rope = self.table(None, head_dim)?;
        self.record_tables(&rope, None, [head_dim; 2]);
        self.settings.ropes.iter_mut().for_each(|tables| tables.may_be_partial = true);
        Ok(rope)
    }

    /// [`Keys::rope`] for a family whose YaRN is not truncated. Only recent GGUF files say so.
    pub fn untruncated_rope(&mut self, head_dim: usize) -> Result<Rope> {
        self.assume("rope.scaling.yarn_truncate", false);
        let rope = self.rope(head_dim)?;
        self.settings.ropes.iter_mut().for_each(|tables| tables.needs_yarn_keys = true);
        Ok(rope)
    }

    /// The tables of full-attention layers and of sliding ones, given the width of each kind's heads.
    pub fn ropes(&mut self, head_dims: [usize; 2]) -> Result<[Rope; 2]> {
        let [full_dim, sliding_dim] = head_dims;
        let full = self.table(Some("full_attention"), full_dim)?;
        let sliding = match self.kind {
            FileKind::Checkpoint => self.table(Some("sliding_attention"), sliding_dim)?,
            FileKind::Gguf => {
                self.insist("rope.dimension_count_swa", sliding_dim)?;
                Rope::plain(self.named("rope.freq_base_swa")?.unwrap_or(full.base))
            }
            FileKind::Cmf => Rope {
                fraction: self.named("local_partial_rotary_factor")?.unwrap_or(full.fraction),
                ..self.named("rope_local_base_freq")?.map_or(full.clone(), Rope::plain)
            },
        };
        sliding.check(sliding_dim)?;
        self.refuse_partial(&full, full_dim)?;
        self.refuse_partial(&sliding, sliding_dim)?;
        self.record_tables(&full, Some(sliding.clone()), head_dims);
        Ok([full, sliding])
    }

    fn table(&mut self, layer_type: Option<&str>, head_dim: usize) -> Result<Rope> {
        let rope = match self.kind {
            FileKind::Checkpoint => self.rope_of_checkpoint(layer_type, head_dim)?,
            FileKind::Gguf => self.rope_of_gguf(head_dim)?,
            FileKind::Cmf => self.rope_of_cmf()?,
        };
        rope.check(head_dim).map(|()| rope)
    }

    fn record_tables(&mut self, full: &Rope, sliding: Option<Rope>, head_dims: [usize; 2]) {
        let (full, needs_yarn_keys, may_be_partial) = (full.clone(), false, false);
        self.settings.ropes =
            Some(RopeTables { full, sliding, head_dims, needs_yarn_keys, may_be_partial });
    }

    /// CMF's decoder alone has partial RoPE for every family.
    fn refuse_partial(&self, rope: &Rope, head_dim: usize) -> Result<()> {
        match self.kind {
            _ if rope.fraction == 1.0 => Ok(()),
            FileKind::Checkpoint => Err(Error::unsupported("partial_rotary_factor", rope.fraction)),
            FileKind::Gguf => Err(Error::unsupported("rope.dimension_count", rope.width(head_dim))),
            FileKind::Cmf => Ok(()),
        }
    }

    /// Reads the spellings of transformers 4 (`rope_theta`, `rope_scaling`) and 5.
    fn rope_of_checkpoint(&mut self, layer_type: Option<&str>, head_dim: usize) -> Result<Rope> {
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
        let fraction = table.get("partial_rotary_factor")?.or(self.named("partial_rotary_factor")?);
        let fraction = fraction.unwrap_or(1.0);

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
                let magnitude = table.get("attention_factor")?.unwrap_or(derived);
                return Ok(Rope { fraction, ..Rope::yarn(base, yarn, magnitude) });
            }
            "proportional" => {
                let factor = table.get("factor")?.unwrap_or(1.0);
                return Ok(Rope::proportional(base, factor, fraction, head_dim));
            }
            other => return Err(Error::unsupported("rope_type", other)),
        };
        Ok(Rope { scaling, fraction, ..Rope::plain(base) })
    }

    fn rope_of_gguf(&mut self, head_dim: usize) -> Result<Rope> {
        let mut rope = Rope::plain(self.named("rope.freq_base")?.unwrap_or(DEFAULT_BASE));
        let factor = self.named("rope.scaling.factor")?.or(self.named("rope.scale_linear")?);
        let factor = factor.filter(|&factor| factor != 0.0).unwrap_or(1.0);
        match self.named::<String>("rope.scaling.type")?.as_deref().unwrap_or("linear") {
            "linear" if factor != 1.0 => rope.scaling = RopeScaling::Linear(factor),
            // Beside another scaling the factors stay unread, and so are refused. ollama's converter
            // copies the last two spellings from config.json.
            "linear" | "none" | "default" | "" => {
                rope.scaling =
                    self.named(ROPE_FACTORS)?.map_or(RopeScaling::None, RopeScaling::Factors);
            }
            "yarn" => rope = self.yarn_of_gguf(rope.base, factor)?,
            other => return Err(Error::unsupported("rope.scaling.type", other)),
        }
        rope.magnitude *= self.named("rope.scaling.attn_factor")?.unwrap_or(1.0);
        let width: usize = self.named("rope.dimension_count")?.unwrap_or(head_dim);
        Ok(Rope { fraction: width as f64 / head_dim as f64, ..rope })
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
        let (rope, [head_dim, sliding_dim]) = (&self.full, self.head_dims);
        let yarn = match &rope.scaling {
            RopeScaling::Yarn(yarn) if self.needs_yarn_keys => Some(yarn),
            _ => rope.truncated_yarn(),
        };
        let (kind, factor) = match (yarn, &rope.scaling) {
            (Some(yarn), _) => Some(("yarn", yarn.factor)),
            (None, &RopeScaling::Linear(factor)) => Some(("linear", factor)),
            (None, _) => None,
        }
        .unzip();
        let long = rope.long.as_ref();
        let original_context =
            yarn.map(|it| it.original_context as usize).or(long.map(|it| it.original_context));
        let factors = rope.factors(head_dim).filter(|_| kind.is_none());
        let further = rope.magnitude / yarn.map_or(1.0, |yarn| yarn.mscale(1.0));
        json!({
            "rope.dimension_count": if self.may_be_partial { rope.width(head_dim) } else { head_dim },
            "rope.dimension_count_swa": (sliding_dim != head_dim).then_some(sliding_dim),
            "rope.freq_base": rope.base,
            "rope.freq_base_swa": self.sliding.as_ref().map(|sliding| sliding.base),
            "rope.scaling.type": kind,
            "rope.scaling.factor": factor,
            "rope.scaling.original_context_length": original_context,
            "rope.scaling.yarn_beta_fast": yarn.map(|yarn| yarn.beta_fast),
            "rope.scaling.yarn_beta_slow": yarn.map(|yarn| yarn.beta_slow),
            "rope.scaling.yarn_truncate": yarn.filter(|_| self.needs_yarn_keys).map(|it| it.truncate),
            "rope.scaling.attn_factor": ((further - 1.0).abs() > 1e-6).then_some(further),
            ROPE_FACTORS: factors.as_ref().filter(|_| long.is_none()),
            LONG_ROPE_FACTORS[0]: factors.as_ref().filter(|_| long.is_some()),
            LONG_ROPE_FACTORS[1]: long.map(|long| &long.factors),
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
            "rope_freq_factors": rope.factors(self.head_dims[0]).filter(|_| yarn.is_none()),
            "rope_local_base_freq": has_own_table.then_some(sliding.base),
            "partial_rotary_factor": (rope.fraction != 1.0).then_some(rope.fraction),
            "local_partial_rotary_factor": (sliding.fraction != rope.fraction).then_some(sliding.fraction),
        })
    }
}
