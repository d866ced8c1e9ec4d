//! The ways of stretching RoPE that only some families have: LongRoPE, and DeepSeek's YaRN.

use serde_json::{Value, json};

use super::{CONTEXT, FileKind, Key, Keys, LONG_ROPE_FACTORS};
use crate::json::Object;
use crate::layers::{LongRope, Rope, RopeScaling};
use crate::{Error, Result};

const LOG_MULTIPLIER: Key = Key::new("", "rope.scaling.yarn_log_multiplier", "");

impl Keys {
    /// The members of a checkpoint's RoPE parameters, in either spelling.
    pub fn rope_members(&mut self) -> Result<Value> {
        let newer = self.config_or("rope_parameters", json!({}))?;
        let older = self.config_or("rope_scaling", json!({}))?;
        Ok(if older == json!({}) { newer } else { older })
    }

    /// [`Keys::rope`] for a family whose YaRN has an `mscale_all_dim`, which is returned too. GGUF
    /// has that times `gguf_factor`, and takes `mscale` to be the same, so the magnitude is then 1.
    pub fn rope_with_mscale(&mut self, head_dim: usize, gguf_factor: f64) -> Result<(Rope, f64)> {
        let mut rope = self.rope(head_dim)?;
        let in_config = Object(&self.rope_members()?).get("mscale_all_dim")?;
        let given = self.peek::<f64>(LOG_MULTIPLIER)?.map(|it| it / gguf_factor).or(in_config);
        let (RopeScaling::Yarn(yarn), Some(strength)) =
            (&rope.scaling, given.filter(|&it| it != 0.0))
        else {
            return Ok((rope, 0.0));
        };
        let usual = yarn.mscale(1.0);
        if self.kind == FileKind::Gguf && !self.has("rope.scaling.yarn_attn_factor") {
            rope.magnitude /= usual;
        }
        self.record(LOG_MULTIPLIER, gguf_factor * strength);
        // The recorded magnitude is what `convert` writes, so it allows for the division above.
        self.replace_rope(Rope { magnitude: usual * rope.magnitude, ..rope.clone() });
        Ok((rope, strength))
    }

    /// [`Keys::partial_rope`] for a family that may have LongRoPE.
    pub fn long_rope(&mut self, head_dim: usize) -> Result<Rope> {
        let (factors, original, magnitude) = match self.kind {
            FileKind::Checkpoint => self.take_long_rope()?,
            _ => {
                let [short, long] = LONG_ROPE_FACTORS.map(|name| self.named(name));
                ([short?, long?], self.named("rope.scaling.original_context_length")?, 1.0)
            }
        };
        let plain = self.partial_rope(head_dim)?;
        let rope = match (factors, original, &plain.scaling) {
            ([None, None], ..) => return Ok(plain),
            ([Some(short), Some(factors)], Some(original_context), RopeScaling::None) => Rope {
                scaling: RopeScaling::Factors(short),
                magnitude: magnitude * plain.magnitude,
                long: Some(LongRope { original_context, factors }),
                ..plain
            },
            _ => return Err(Error::Config("LongRoPE needs its short factors, its long factors and the original context, and no other scaling".into())),
        };
        rope.for_context(usize::MAX).iter().chain([&rope]).try_for_each(|it| it.check(head_dim))?;
        self.replace_rope(rope.clone());
        Ok(rope)
    }

    /// Takes LongRoPE out of a checkpoint's parameters, and leaves them plain. Returns its factors,
    /// the original context and the magnitude.
    fn take_long_rope(&mut self) -> Result<(Factors, Option<usize>, f64)> {
        let mut members = self.rope_members()?;
        let table = Object(&members);
        let kind: Option<String> = table.get("rope_type")?.or(table.get("type")?);
        // Phi's first checkpoints had two other names for it.
        if !matches!(kind.as_deref(), Some("longrope" | "su" | "yarn")) {
            return Ok(([None, None], None, 1.0));
        }
        let factors = [Some(table.require("short_factor")?), Some(table.require("long_factor")?)];
        let original: usize = self.config_or("original_max_position_embeddings", 0)?;
        let stretch =
            table.get("factor")?.unwrap_or(self.require::<f64>(CONTEXT)? / original as f64);
        let derived = (1.0 + stretch.max(1.0).ln() / (original as f64).ln()).sqrt();
        let magnitude = table.get("attention_factor")?.unwrap_or(derived);
        if let Some(members) = members.as_object_mut() {
            members.retain(|name, _| !["short_factor", "long_factor"].contains(&name.as_str()));
            members.insert("rope_type".into(), "default".into());
        }
        self.replace("rope_scaling", members);
        Ok((factors, Some(original), magnitude))
    }

    fn replace_rope(&mut self, rope: Rope) {
        if let Some(tables) = &mut self.settings.ropes {
            tables.full = rope;
        }
    }
}

/// LongRoPE's short factors and its long ones.
type Factors = [Option<Vec<f32>>; 2];
