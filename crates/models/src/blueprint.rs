//! A model whose tensors have been matched with its configuration, before any is read.

use quantmill_files::{ModelFiles, Planned, Stored, Weights};
use quantmill_quant::{Encoding, Format, Scales, Shape};

use crate::{Config, Error, FeedForward, Layer, Result};

/// What a tensor is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// The table of token rows, which may be the head as well.
    Embedding,
    /// The matrix that makes logits.
    Head,
    /// A matrix within a layer.
    Projection,
    /// A stack of experts' matrices.
    Experts,
    /// The matrix that picks experts. Rounding it would change the picks.
    Router,
    /// A gain or a bias, kept as f32.
    Vector,
}

/// One tensor of a model.
#[derive(Clone, Debug)]
pub struct Part {
    /// The name that the decoder knows it by, which is GGUF's.
    pub name: String,
    /// What it is for.
    pub usage: Usage,
    /// Where it is.
    pub stored: Stored,
    /// The format that it is loaded in.
    pub format: Format,
}

impl Part {
    /// Its entry in a file that is to be written.
    pub fn planned(&self, skill: Option<&str>) -> Planned {
        let Shape { stack, rows, columns } = self.stored.shape;
        let dims = match self.usage {
            Usage::Vector => vec![columns],
            Usage::Experts => vec![stack, rows, columns],
            _ => vec![rows, columns],
        };
        Planned {
            name: self.name.clone(),
            skill: skill.map(String::from),
            format: self.format,
            dims,
        }
    }

    /// About its size on a device. That is its size in its format, unless the format packs
    /// much tighter than the codes and scales that back ends keep.
    pub fn bytes(&self) -> usize {
        let (shape, encoding) = (self.stored.shape, self.format.layout().encoding);
        let packed = self.format.bytes_of(&self.name, shape).unwrap_or(usize::MAX);
        let Encoding::Quantised(codes, scales) = encoding else { return packed };
        let scale_bytes = match scales {
            Scales::Half { .. } => shape.weights() / 16,
            Scales::Single => shape.weights() / 8,
            Scales::Nested { group, offset } => {
                shape.weights() / group * (1 + usize::from(offset)) + shape.weights() / 64
            }
            Scales::PowerOfTwo | Scales::RowAndColumn | Scales::Minifloat => 0,
        };
        let planes = shape.weights() / 8 * usize::from(codes.bits()) + scale_bytes;
        if planes > packed + packed / 20 { planes } else { packed }
    }
}

/// A complete model that is still in its files.
#[derive(Clone, Debug)]
pub struct Blueprint {
    /// Its variant of the decoder.
    pub config: Config,
    /// Its tensors.
    pub parts: Vec<Part>,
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
        Ok(Self { config, parts })
    }

    /// Only the tensors whose values differ from those of `base`.
    pub fn changes_from(mut self, base: &Self) -> Result<Self> {
        let outline = |part: &Part| (part.name.clone(), part.stored.shape);
        if !self.parts.iter().map(outline).eq(base.parts.iter().map(outline)) {
            return Err(Error::Config("it has other tensors than its base model".into()));
        }
        for (own, Part { stored: theirs, .. }) in
            std::mem::take(&mut self.parts).into_iter().zip(&base.parts)
        {
            let ours = &own.stored;
            let same = ours.is(theirs) || {
                let (ours, theirs) = (ours.read()?, theirs.read()?);
                let alike = ours.format() == theirs.format();
                if alike {
                    ours.bytes() == theirs.bytes()
                } else {
                    ours.decode() == theirs.decode()
                }
            };
            [ours, theirs].into_iter().for_each(Stored::release);
            self.parts.extend((!same).then_some(own));
        }
        Ok(self)
    }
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
            self.feed_forward(&format!("blk.{index}.ffn"), layer)?;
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

    fn feed_forward(&mut self, block: &str, layer: &Layer) -> Result<()> {
        let Config { hidden, feed_forward_bias: biased, .. } = *self.config;
        self.norm(&format!("{block}_norm"), hidden)?;
        match layer.feed_forward {
            FeedForward::Dense { width } => {
                self.projection(&format!("{block}_gate"), width, hidden, biased)?;
                self.projection(&format!("{block}_up"), width, hidden, biased)?;
                self.projection(&format!("{block}_down"), hidden, width, biased)
            }
            FeedForward::Experts { count, width, .. } => {
                let stack = |rows, columns| Shape { stack: count, rows, columns };
                let name = |part| format!("{block}_{part}.weight");
                self.take(&name("gate_inp"), Usage::Router, Shape::matrix(count, hidden))?;
                self.take(&name("gate_exps"), Usage::Experts, stack(width, hidden))?;
                self.take(&name("up_exps"), Usage::Experts, stack(width, hidden))?;
                self.take(&name("down_exps"), Usage::Experts, stack(hidden, width))
            }
        }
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
        self.parts.push(Part { name: name.into(), usage, stored, format });
        Ok(())
    }
}
