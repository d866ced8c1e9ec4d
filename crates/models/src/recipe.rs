//! Which format each matrix of a model is quantised to.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use quantmill_quant::{Encoding, Format, Shape};

use crate::{Blueprint, Parameter, ParameterKind};

/// One format throughout, or one of llama.cpp's medium mixes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipe {
    /// The format of most matrices.
    pub format: Format,
    /// Whether those that matter most get Q6_K: the head, and the value and down projections of the
    /// first and last eighth of the layers and of every third between.
    pub mixed: bool,
}

impl From<Format> for Recipe {
    fn from(format: Format) -> Self {
        Self { format, mixed: false }
    }
}

impl FromStr for Recipe {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.to_uppercase().as_str() {
            "Q4_K_M" => Ok(Self { format: Format::Q4_K, mixed: true }),
            "Q5_K_M" => Ok(Self { format: Format::Q5_K, mixed: true }),
            _ => name
                .parse::<Format>()
                .map(Self::from)
                .map_err(|error| format!("{error}; the mixes are Q4_K_M, Q5_K_M")),
        }
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.format, if self.mixed { "_M" } else { "" })
    }
}

impl Recipe {
    fn format_for(self, parameter: &Parameter, layers: usize, tied: bool) -> Format {
        if let ["blk", layer, module, _] = parameter.name().split('.').collect::<Vec<_>>()[..]
            && let Ok(layer) = layer.parse()
        {
            return self.format_in_layer(module, layer, layers);
        }
        let head = if tied { ParameterKind::Embedding } else { ParameterKind::Head };
        if self.mixed && parameter.kind() == head { Format::Q6_K } else { self.format }
    }

    pub(crate) fn format_in_layer(self, module: &str, layer: usize, layers: usize) -> Format {
        let favoured = matches!(module, "attn_v" | "attn_qkv" | "ffn_down" | "ffn_down_exps")
            && (layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2);
        if self.mixed && favoured { Format::Q6_K } else { self.format }
    }

    /// `wanted`, or a fallback if the rows of a matrix that is `stored` so are no whole blocks.
    pub(crate) fn fitting(wanted: Format, shape: Shape, stored: Format) -> Format {
        let fits = |format: &Format| format.bytes_of("", shape).is_ok();
        let is_float = |format: &Format| matches!(format.layout().encoding, Encoding::Float(_));
        let floats = Some(stored).filter(is_float).unwrap_or(Format::F16);
        [wanted, smaller_block_fallback(wanted)].into_iter().find(fits).unwrap_or(floats)
    }
}

impl Blueprint {
    /// Applies a recipe, if there is one. Returns a warning for the user about the formats, if
    /// there is any.
    pub fn set_formats(&mut self, recipe: Option<Recipe>) -> Option<String> {
        match recipe {
            Some(recipe) => self.quantise(recipe),
            None => self.unpacking_warning().or_else(|| self.widening_warning()),
        }
    }

    /// Sets the format that each matrix is loaded or written in. A matrix whose rows are not a
    /// whole number of blocks gets a fallback format, and the result is then a warning for the
    /// user.
    pub fn quantise(&mut self, recipe: impl Into<Recipe>) -> Option<String> {
        let (recipe, layers, tied) =
            (recipe.into(), self.architecture.layers(), self.parameters.tied);
        self.recipe = Some(recipe);
        let mut fallbacks = vec![];
        for parameter in self
            .parameters
            .list
            .iter_mut()
            .filter(|it| !matches!(it.kind(), ParameterKind::Router | ParameterKind::Vector))
        {
            let wanted = recipe.format_for(parameter, layers, tied);
            if gains_nothing_from(parameter, wanted) {
                parameter.format = parameter.stored.format;
                continue;
            }
            let stored = &parameter.stored;
            parameter.format = Recipe::fitting(wanted, stored.shape, stored.format);
            fallbacks.extend((parameter.format != wanted).then_some(parameter.format));
        }
        let (count, block) = (fallbacks.len(), recipe.format.layout().block_weights);
        let instead = Vec::from_iter(BTreeSet::from_iter(fallbacks).iter().map(Format::to_string))
            .join(" or ");
        (count > 0).then(|| {
            format!(
                "{count} matrices get {instead} instead of {recipe}: their rows are no multiple of \
                 {block} long"
            )
        })
    }

    /// A warning about matrices of a quantised checkpoint that no format but F32 holds exactly.
    fn unpacking_warning(&self) -> Option<String> {
        let list = self.parameters.list.iter();
        let mut unpacked = list.filter(|it| it.stored.is_unpacked() && it.format == Format::F32);
        let first = unpacked.next()?.name();
        Some(format!(
            "{} matrices, such as `{first}`, are packed in a way that only F32 holds exactly; \
             quantising them while loading takes less memory",
            1 + unpacked.count()
        ))
    }

    /// A warning about experts that are widened, and so take more memory than their files.
    fn widening_warning(&self) -> Option<String> {
        let widened = |parameter: &&Parameter| {
            let stored = &parameter.stored;
            !matches!(
                parameter.kind(),
                ParameterKind::Vector | ParameterKind::Heads | ParameterKind::Router
            ) && parameter.column_order().is_none()
                && (stored.is_widened() || parameter.format != stored.format)
        };
        let first = self.parameters.list.iter().find(widened)?;
        let (count, format) = (self.parameters.list.iter().filter(widened).count(), first.format);
        Some(format!(
            "{count} stacks of experts mix formats, so they are widened (`{}` to {format}); \
             quantising them while loading takes less memory",
            first.name()
        ))
    }
}

/// Experts that are published in MXFP4, as gpt-oss's are, would only grow and pick up a second
/// rounding error in one of ggml's larger quantised formats.
fn gains_nothing_from(parameter: &Parameter, wanted: Format) -> bool {
    let (own, other) = (Format::MXFP4.layout(), wanted.layout());
    (parameter.kind(), parameter.stored.format) == (ParameterKind::Experts, Format::MXFP4)
        && other.ggml_id.is_some()
        && matches!(other.encoding, Encoding::Quantised(..))
        && other.block_bytes * own.block_weights >= own.block_bytes * other.block_weights
}

/// A format with smaller blocks that is at least as precise.
fn smaller_block_fallback(format: Format) -> Format {
    match format {
        Format::Q4_K => Format::Q5_0,
        Format::Q5_K => Format::Q5_1,
        Format::Q6_K => Format::Q8_0,
        _ if format.layout().ggml_id.is_none() => Format::Q8_2F,
        _ => Format::IQ4_NL,
    }
}
