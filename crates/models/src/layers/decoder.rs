//! The frame of a decoder-only language model: its embedding, pre-norm blocks and head.

use quantmill_graph::{Heads, Residual, Rows, Value, Weight};
use quantmill_quant::Shape;

use super::{Layer, RmsNorm};
use crate::keys::{self, FileKind, Keys, MAX_SIZE};
use crate::trace::Trace;
use crate::{Error, ParameterKind, Result};

/// No real model comes near this.
pub const MAX_LAYERS: usize = 1 << 12;

/// The sizes that every decoder has, and the constant factors along its residual stream.
#[derive(Clone, Copy)]
pub struct Decoder {
    pub vocabulary: usize,
    pub hidden: usize,
    pub layers: usize,
    pub heads: Heads,
    pub norm: RmsNorm,
    /// What GGUF calls the norm before the MLP.
    pub mlp_norm_name: &'static str,
    /// What it calls the norm before the head.
    pub last_norm_name: &'static str,
    pub embedding_scale: f32,
    /// Multiplies each branch as it joins the residual stream.
    pub residual_scale: f32,
    pub logit_divisor: f32,
    /// Logits become `softcap * tanh(logit / softcap)`.
    pub logit_softcap: Option<f32>,
    /// Whether a vision tower's rows take the place of some tokens' embeddings.
    pub reads_pictures: bool,
}

impl Decoder {
    /// Reads the sizes. Every factor is 1.
    pub fn read(keys: &mut Keys) -> Result<Self> {
        Self::read_with(keys, read_heads)
    }

    /// The same for a family that describes its heads with keys of its own.
    pub fn read_with(keys: &mut Keys, heads: fn(&mut Keys) -> Result<Heads>) -> Result<Self> {
        refuse_what_no_family_does(keys)?;
        keys.count(keys::CONTEXT, "context", usize::MAX)?;
        // GGUF has no key for it: a file without a head has a tied one.
        keys.stated_or(keys::TIED, keys.kind() == FileKind::Gguf)?;
        let hidden = keys.count(keys::HIDDEN, "hidden size", MAX_SIZE)?;
        let epsilon = keys.require(keys::EPSILON)?;
        if !(0.0..f32::INFINITY).contains(&epsilon) {
            return Err(Error::Config("its epsilon is out of range".into()));
        }
        Ok(Self {
            vocabulary: keys.count(keys::VOCABULARY, "vocabulary", MAX_SIZE)?,
            hidden,
            layers: keys.count(keys::LAYERS, "layer count", MAX_LAYERS)?,
            heads: heads(keys)?,
            norm: RmsNorm { epsilon, zero_centred: false, scale: 1.0 },
            mlp_norm_name: "ffn_norm",
            last_norm_name: "output_norm",
            embedding_scale: 1.0,
            residual_scale: 1.0,
            logit_divisor: 1.0,
            logit_softcap: None,
            reads_pictures: keys.tower.is_some(),
        })
    }

    /// The hidden state of each token, before the first layer.
    pub fn embed(&self, model: &mut Trace) -> Result<Value> {
        let table = self.embedding(model);
        let embedded = model.ops().embed(&table, self.embedding_scale)?;
        if !self.reads_pictures {
            return Ok(embedded);
        }
        let rows = self.picture_rows(model)?;
        Ok(model.ops().join(embedded, rows)?)
    }

    /// An input for the tower's next output, with a row for each token that stands for part of a
    /// picture.
    pub fn picture_rows(&self, model: &mut Trace) -> Result<Value> {
        Ok(model.ops().input_in(Rows::Patches, self.hidden)?)
    }

    /// Declares the table of token rows.
    pub fn embedding(&self, model: &mut Trace) -> Weight {
        model.weight("token_embd", ParameterKind::Embedding, self.table_shape())
    }

    /// `x += attention(norm(x))`, then `x += mlp(norm(x))`.
    pub fn block(
        &self,
        layer: &mut Trace,
        mut x: Value,
        attention: &dyn Layer,
        mlp: &dyn Layer,
    ) -> Result<Value> {
        for (norm, branch) in [("attn_norm", attention), (self.mlp_norm_name, mlp)] {
            let normed = self.norm.apply(layer, x, norm)?;
            x = branch.add_to(layer, normed, Residual { base: x, scale: self.residual_scale })?;
        }
        Ok(x)
    }

    /// `x + post(branch(pre(x)))`, with the names of the two norms.
    pub fn sandwich(
        &self,
        layer: &mut Trace,
        x: Value,
        branch: &dyn Layer,
        [pre, post]: [&str; 2],
    ) -> Result<Value> {
        let normed = self.norm.apply(layer, x, pre)?;
        let result = branch.apply(layer, normed)?;
        self.norm.add(layer, [x, result], post, None)
    }

    /// The logits of the rows that want a result.
    pub fn head(&self, model: &mut Trace, x: Value) -> Result<Value> {
        let wanted = model.output_rows(x)?;
        // The head is linear, so the norm before it can do the division.
        let norm = RmsNorm { scale: self.logit_divisor.recip(), ..self.norm };
        let normed = norm.apply(model, wanted, self.last_norm_name)?;
        self.logits(model, normed)
    }

    /// The head alone, after the last norm.
    pub fn logits(&self, model: &mut Trace, normed: Value) -> Result<Value> {
        let head = model.weight("output", ParameterKind::Head, self.table_shape());
        model.logits(normed, head, self.logit_softcap)
    }

    fn table_shape(&self) -> Shape {
        Shape::matrix(self.vocabulary, self.hidden)
    }
}

fn read_heads(keys: &mut Keys) -> Result<Heads> {
    let query = keys.count(keys::HEADS, "head count", MAX_SIZE)?;
    let (key_value, hidden) =
        (keys.stated_or(keys::KV_HEADS, query)?, keys.require::<usize>(keys::HIDDEN)?);
    let dim = keys.stated_or(keys::HEAD_DIM, hidden / query)?;
    checked_heads(Heads { query, key_value, dim }, keys.stated_or(keys::VALUE_DIM, dim)?)
}

/// Checks that there are kernels for these heads, whose values are `value_dim` wide.
pub fn checked_heads(heads: Heads, value_dim: usize) -> Result<Heads> {
    let Heads { query, key_value, dim } = heads;
    if !query.is_multiple_of(key_value) {
        return Err(Error::Config(format!("{query} heads cannot share {key_value} key heads")));
    }
    if !Heads::supports_dim(dim) {
        return Err(Error::unsupported("head_dim", dim));
    }
    if value_dim != dim {
        return Err(Error::unsupported("attention.value_length", value_dim));
    }
    Ok(heads)
}

/// The keys with which any model's file can ask for something else.
fn refuse_what_no_family_does(keys: &mut Keys) -> Result<()> {
    match keys.kind() {
        FileKind::Checkpoint => {
            keys.insist("hidden_act", "silu")
                .or_else(|error| keys.insist("hidden_act", "swish").map_err(|_| error))?;
            keys.insist("rope_interleaved", false)?;
            keys.insist("per_layer_config", serde_json::Map::new())?;
            keys.insist("is_causal", true)
        }
        FileKind::Gguf => keys.insist("attention.causal", true),
        FileKind::Cmf => Ok(()),
    }
}
