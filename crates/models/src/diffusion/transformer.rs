//! A transformer whose tensors have been matched with its family, and its loading.

use std::collections::HashSet;
use std::sync::Arc;

use quantmill_files::{Entry, StoredTensor, select};
use quantmill_graph::{Bindings, Device, Precision};
use quantmill_quant::Format;

use super::denoiser::{self, Denoiser};
use super::family::{FAMILIES, Facts, Sizes, Traced};
use super::files::Component;
use super::lora::Loras;
use super::names::{Contents, Part, check_dims, split_field};
use crate::json::Object;
use crate::trace::Shapes;
use crate::{Error, ParameterKind, Recipe, Result};

/// A diffusion transformer that is still in its files.
#[derive(Clone, Debug)]
pub struct Transformer {
    pub(super) traced: Traced,
    tensors: Vec<FileTensor>,
    pub(super) loras: Loras,
}

/// One tensor of a file, and the declared ones within it, each with the format that it is loaded in.
#[derive(Clone, Debug)]
struct FileTensor {
    stored: StoredTensor,
    is_e5m2: bool,
    parts: Vec<(Part, Format)>,
}

impl Transformer {
    pub(super) fn is_in(component: &Component) -> bool {
        FAMILIES.iter().any(|family| prefix_of(family.facts(), &component.entries).is_some())
    }

    /// Checks that the files hold exactly the tensors that their family declares.
    pub(super) fn read(component: &Component) -> Result<Self> {
        let (facts, prefix, family) = FAMILIES
            .into_iter()
            .find_map(|it| Some((it.facts(), prefix_of(it.facts(), &component.entries)?, it)))
            .ok_or_else(|| Error::NoTransformer(component.path.clone()))?;
        let unknown = |entry: &Entry| Error::UnknownTensor {
            name: entry.name.clone(),
            architecture: facts.name,
        };
        let (mut found, mut shapes) = (vec![], Shapes::new());
        for entry in &component.entries {
            let Some((module, field)) = entry.name.strip_prefix(prefix).map(split_field) else {
                continue;
            };
            let contents = Contents::of(facts.modules, module).ok_or_else(|| unknown(entry))?;
            let stored = StoredTensor::whole(entry)?;
            shapes
                .extend(contents.modules.iter().map(|it| (format!("{it}.{field}"), stored.shape)));
            found
                .extend((!contents.modules.is_empty()).then_some((entry, stored, contents, field)));
        }
        let traced = Traced::new(family, family.sizes(&shapes, Object(&component.config))?)?;

        let (mut tensors, mut seen) = (vec![], HashSet::new());
        for (entry, stored, contents, field) in found {
            let (parts, dims) = contents.parts(&traced, field).ok_or_else(|| unknown(entry))?;
            check_dims(&entry.name, &entry.dims, dims)?;
            if !parts.iter().all(|part| seen.insert(part.declaration.name.clone())) {
                return Err(quantmill_files::Error::tensor(&entry.name, "is stored twice").into());
            }
            let is_e5m2 = entry.dtype.is_e5m2();
            let parts = parts.into_iter().map(|part| (part, stored.format)).collect();
            tensors.push(FileTensor { stored, is_e5m2, parts });
        }
        match traced.declarations.iter().find(|it| !seen.contains(&it.name)) {
            Some(missing) => Err(Error::MissingTensor(missing.name.clone())),
            None => Ok(Self { traced, tensors, loras: Loras::default() }),
        }
    }

    /// The constants of its family.
    pub fn facts(&self) -> &'static Facts {
        self.traced.family.facts()
    }

    /// Its sizes.
    pub fn sizes(&self) -> Sizes {
        self.traced.sizes
    }

    /// Applies a recipe to the matrices of attention and the MLPs. The embedders and the modulation
    /// are small, and the most sensitive. No kernel reads E5M2, so without a recipe those files get
    /// Q8_0, which has their size, unless the precision is exact.
    pub(super) fn set_formats(&mut self, recipe: Option<Recipe>, precision: Precision) {
        let depth = self.traced.sizes.depths[1];
        for FileTensor { stored, is_e5m2, parts } in &mut self.tensors {
            let for_e5m2 =
                (*is_e5m2 && precision == Precision::Fast).then_some(Format::Q8_0.into());
            let Some(recipe) = recipe.or(for_e5m2) else { continue };
            for (Part { declaration, .. }, format) in parts {
                let path = Vec::from_iter(declaration.name.split('.'));
                if let [_, layer, .., module, _] = path[..]
                    && BLOCK_MATRICES.contains(&module)
                {
                    let wanted = recipe.format_in_layer(module, layer.parse().unwrap_or(0), depth);
                    *format = Recipe::fitting(wanted, declaration.shape, stored.format);
                }
            }
        }
    }

    /// The memory that its weights and LoRA factors take on a device.
    pub fn weight_bytes(&self, device: &dyn Device) -> usize {
        let bytes = |(Part { declaration, .. }, format): &(Part, Format)| {
            let shape = declaration.shape;
            match declaration.kind {
                ParameterKind::Vector => size_of::<f32>() * shape.weights(),
                _ => (device.weight_bytes(*format, shape))
                    .unwrap_or_else(|| format.bytes_of("", shape).unwrap_or(0)),
            }
        };
        self.tensors.iter().flat_map(|it| &it.parts).map(bytes).sum::<usize>() + self.loras.bytes()
    }

    /// The memory beside its weights that passes over `rows` of image and text take.
    pub fn scratch_bytes(&self, rows: usize, precision: Precision) -> Result<usize> {
        denoiser::scratch_bytes(&self.traced, rows, precision)
    }

    /// The rows of a pass, with filler, for a prompt of `text_rows` and these grids of patches.
    pub fn rows(&self, text_rows: usize, grids: &[[usize; 2]]) -> usize {
        let layout = self.traced.family.layout(text_rows, grids);
        layout.text.len() + layout.image.len()
    }

    /// Loads it onto a device, and calls `progress` with the fraction that is there.
    pub fn load(
        &self,
        device: Arc<dyn Device>,
        precision: Precision,
        mut progress: impl FnMut(f32),
    ) -> Result<Denoiser> {
        let mut bindings = Bindings::default();
        for (index, FileTensor { stored, parts, .. }) in self.tensors.iter().enumerate() {
            let whole = stored.read()?;
            for (Part { declaration, rows, columns }, format) in parts {
                let name = declaration.name.clone();
                if declaration.kind == ParameterKind::Vector {
                    let values = whole.decode();
                    let picked = Vec::from_iter(rows.iter().map(|&row| values[row]));
                    bindings.tensors.insert(name, device.upload(&picked)?);
                    continue;
                }
                let part = select(&whole, rows, columns.clone())?;
                let part = if part.format() == *format { part } else { part.quantise(*format)? };
                bindings.weights.insert(name.clone(), device.load(&part.renamed(&name))?);
            }
            stored.release();
            progress((index + 1) as f32 / self.tensors.len() as f32);
        }
        bindings.loras = self.loras.load(device.as_ref())?;
        Denoiser::new(self.traced.clone(), bindings, device, precision)
    }
}

const BLOCK_MATRICES: [&str; 7] =
    ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];

/// What the names of a transformer of this family start with, if the file has one. That may be
/// `model.diffusion_model.` or `dit.`, beside the other parts of a pipeline.
fn prefix_of<'a>(facts: &Facts, entries: &'a [Entry]) -> Option<&'a str> {
    entries.iter().find_map(|entry| {
        let module = entry.name.strip_suffix(".weight")?;
        facts.markers.iter().find_map(|marker| module.strip_suffix(marker))
    })
}
