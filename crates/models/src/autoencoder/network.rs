//! An encoder or a decoder on a device: a list of blocks. Any consecutive blocks can be built into
//! a program.
//!
//! Statistics, activation, convolution and sum are added in that order, because fusion only joins
//! adjacent ops.

use std::sync::Arc;

use quantmill_graph::{
    Builder, Device, Filter, GroupNorm, NormActivation, Precision, Result, Tensor, Value,
};

/// An encoder or a decoder.
pub struct Network {
    /// Where it is.
    pub device: Arc<dyn Device>,
    /// What its filters were loaded for.
    pub precision: Precision,
    /// In order.
    pub blocks: Vec<Block>,
    /// The device memory that its filters take.
    pub weight_bytes: usize,
}

/// A step from one image to the next.
#[allow(missing_docs, reason = "each variant documents its fields in one formula")]
#[allow(clippy::large_enum_variant, reason = "a network has a few dozen, mostly the largest")]
pub enum Block {
    /// `layer(x)`
    Plain(ConvLayer),
    /// `shortcut(x) + second(first(x))`
    Residual { first: ConvLayer, second: ConvLayer, shortcut: Option<Filter> },
    /// `x + output(attention(projections(norm(x))))`
    Attention { norm: GroupNormWeights, projections: [Filter; 3], output: Filter },
}

/// `filter * silu(norm(x))`, or `filter * x` if there is no norm.
pub struct ConvLayer {
    pub(super) norm: Option<GroupNormWeights>,
    pub(super) filter: Filter,
}

/// The parameters of a group norm.
pub struct GroupNormWeights {
    pub(super) groups: usize,
    pub(super) weight: Tensor,
    pub(super) bias: Tensor,
    pub(super) epsilon: f32,
}

impl Block {
    /// Appends its ops.
    pub fn build(&self, builder: &mut Builder, x: Value) -> Result<Value> {
        match self {
            Self::Plain(layer) => layer.build(builder, x, None),
            Self::Residual { first, second, shortcut } => {
                let branch = first.build(builder, x, None)?;
                let branch = second.build(builder, branch, None)?;
                Self::join(builder, x, shortcut.as_ref(), branch)
            }
            Self::Attention { norm, projections, output } => {
                let normed = norm.build(builder, x, None, false)?;
                let [q, k, v] = projections.each_ref().map(|it| builder.convolution(normed, it));
                let scale = (output.input_channels() as f32).sqrt().recip();
                let attended = builder.image_attention([q?, k?, v?], scale)?;
                let branch = builder.convolution(attended, output)?;
                builder.add_images(x, branch)
            }
        }
    }

    /// The layers that its image passes through in turn. Attention has none.
    pub fn layers(&self) -> Vec<&ConvLayer> {
        match self {
            Self::Plain(layer) => vec![layer],
            Self::Residual { first, second, .. } => vec![first, second],
            Self::Attention { .. } => vec![],
        }
    }

    /// `shortcut(x) + branch`
    pub fn join(
        builder: &mut Builder,
        x: Value,
        shortcut: Option<&Filter>,
        branch: Value,
    ) -> Result<Value> {
        let base = shortcut.map_or(Ok(x), |filter| builder.convolution(x, filter))?;
        builder.add_images(base, branch)
    }
}

impl ConvLayer {
    /// The groups of its norm, if it has one.
    pub fn groups(&self) -> Option<usize> {
        self.norm.as_ref().map(|norm| norm.groups)
    }

    /// Its convolution.
    pub fn filter(&self) -> &Filter {
        &self.filter
    }

    /// Appends its ops. The norm uses `statistics` if they are given, and else those of `x`.
    pub fn build(
        &self,
        builder: &mut Builder,
        x: Value,
        statistics: Option<Value>,
    ) -> Result<Value> {
        let activated = self.norm.as_ref().map(|norm| norm.build(builder, x, statistics, true));
        builder.convolution(activated.unwrap_or(Ok(x))?, &self.filter)
    }
}

impl GroupNormWeights {
    fn build(
        &self,
        builder: &mut Builder,
        x: Value,
        statistics: Option<Value>,
        silu: bool,
    ) -> Result<Value> {
        let statistics = statistics.map_or_else(|| builder.statistics(x, self.groups), Ok)?;
        let (weight, bias, epsilon) = (self.weight.clone(), self.bias.clone(), self.epsilon);
        builder.activate(
            x,
            &NormActivation { norm: Some(GroupNorm { statistics, weight, bias, epsilon }), silu },
        )
    }
}
