//! A model whose tensors have been matched with its configuration, before any is read.

use quantmill_files::{ModelFiles, Stored, Weights};
use quantmill_quant::{Format, Shape};

use crate::{
    Adapter, Config, Error, FeedForward, Layer, Mixture, Part, Recipe, Result, SharedExpert, Usage,
};

/// A complete model that is still in its files.
#[derive(Clone, Debug)]
pub struct Blueprint {
    /// Its variant of the decoder.
    pub config: Config,
    /// Its tensors.
    pub parts: Vec<Part>,
    /// The skills that are loaded beside it: each one's id, and the tensors that it replaces.
    pub skills: Vec<(String, Vec<Part>)>,
    /// The adapters that are loaded beside it.
    pub adapters: Vec<Adapter>,
}

impl Blueprint {
    /// Checks that the files hold exactly the tensors that their configuration calls for. Those of
    /// `skill` take the place of the base model's.
    pub fn read(files: &ModelFiles, skill: Option<&str>) -> Result<Self> {
        if files.entries().is_empty() {
            return Err(Error::NoWeights);
        }
        let mut weights = files.weights_with(skill)?;
        let config = Config::read(files, &mut weights)?;
        let mut list = Checklist { config: &config, weights, parts: vec![] };
        list.decoder()?;
        let Checklist { weights, parts, .. } = list;
        if let Some(unknown) = weights.remaining().next() {
            let (name, architecture) = (unknown.name.clone(), config.architecture);
            return Err(Error::UnknownTensor { name, architecture });
        }
        Ok(Self { config, parts, skills: vec![], adapters: vec![] })
    }

    /// Adds a skill of the model's own files. `recipe` is the one that the model was given.
    pub fn add_skill(
        &mut self,
        files: &ModelFiles,
        id: &str,
        recipe: Option<Recipe>,
    ) -> Result<()> {
        self.check_name_is_free(id)?;
        let mut tuned = Self::read(files, Some(id))?;
        tuned.set_formats(recipe);
        self.skills.push((id.into(), tuned.changes_from(self)?));
        Ok(())
    }

    /// Its tensors that differ from those of `base`.
    pub fn changes_from(self, base: &Self) -> Result<Vec<Part>> {
        let outline = |part: &Part| (part.name.clone(), part.stored.shape);
        if !self.parts.iter().map(outline).eq(base.parts.iter().map(outline)) {
            return Err(Error::Mismatch("the skill has other tensors than its base model".into()));
        }
        let mut changes = vec![];
        for (ours, theirs) in self.parts.into_iter().zip(&base.parts) {
            // Replacing a gate of experts can widen the up beside it.
            let reformatted = ours.usage != Usage::Router && ours.format != theirs.format;
            if reformatted || !have_same_values(&ours.stored, &theirs.stored)? {
                changes.push(ours);
            }
        }
        Ok(changes)
    }

    /// What a user should hear about experts that take more memory than their files.
    pub(crate) fn widening(&self) -> Option<String> {
        let widened = |part: &&Part| {
            let stored = &part.stored;
            part.usage == Usage::Experts && (stored.is_widened() || part.format != stored.format)
        };
        let first = self.parts.iter().find(widened)?;
        let (count, format) = (self.parts.iter().filter(widened).count(), first.format);
        Some(format!(
            "{count} stacks of experts mix formats, so they are widened (`{}` to {format}); \
             quantising them while loading takes less memory",
            first.name
        ))
    }

    pub(crate) fn check_name_is_free(&self, name: &str) -> Result<()> {
        let skills = self.skills.iter().map(|(id, _)| id);
        let mut names = skills.chain(self.adapters.iter().map(|adapter| &adapter.name));
        if names.any(|taken| taken == name) { Err(Error::NameTaken(name.into())) } else { Ok(()) }
    }
}

fn have_same_values(ours: &Stored, theirs: &Stored) -> Result<bool> {
    if ours.is(theirs) {
        return Ok(true);
    }
    let (left, right) = (ours.read()?, theirs.read()?);
    let same = if left.format() == right.format() {
        (left.bytes(), left.matrix_scales()) == (right.bytes(), right.matrix_scales())
    } else {
        left.decode() == right.decode()
    };
    [ours, theirs].into_iter().for_each(Stored::release);
    Ok(same)
}

/// Moves the tensors that a configuration calls for from `weights` to `parts`.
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
        self.experts(
            index,
            "exps",
            Usage::Experts,
            Shape { stack: count, rows: width, columns: hidden },
        )?;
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
        let lacks_one = self.config.gains_lack_one && name.ends_with("_norm.weight");
        self.parts.push(Part { name: name.into(), usage, stored, format, lacks_one });
        Ok(())
    }
}
