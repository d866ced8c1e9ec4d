//! Writes a model as GGUF or CMF.
//!
//! The settings that were read are put under the other file's names, and the model is traced again
//! from those alone. Only if that gives the same program is the file written, so nothing can be
//! lost on the way.

use std::io::{self, Seek, Write};

use quantmill_files::{self as files, Metadata, TensorToWrite, write_cmf, write_gguf};
use quantmill_quant::{Format, Shape};
use serde_json::{Value, json};

use crate::families::{Build, Family, cmf};
use crate::join::Join;
use crate::keys::{self, FileKind, Keys, Values};
use crate::{Architecture, Blueprint, DraftKind, Error, Parameter, ParameterKind, Result, names};

impl Blueprint {
    /// Writes it and any MTP block as GGUF, each tensor in its format. `carried` has further metadata
    /// to copy, such as the tokenizer's. `progress` is called before each tensor is written.
    pub fn write_gguf<E: From<io::Error> + From<files::Error> + From<Error>>(
        &self,
        out: &mut impl Write,
        carried: &Metadata,
        progress: impl Fn(Writing),
    ) -> std::result::Result<(), E> {
        let (family, mut values) = (self.architecture.family, self.restate(FileKind::Gguf)?);
        let mtp_block = self.drafter.as_ref().filter(|it| it.kind == DraftKind::Mtp);
        if mtp_block.is_some() {
            keys::add_mtp_block(&mut values, self.architecture.layers());
        }
        let (mut metadata, factors) =
            keys::to_metadata(family.gguf.name_of(&self.architecture), values);
        for (key, value) in carried.iter().filter(|(key, _)| *key != "general.architecture") {
            metadata.insert(key, value.clone());
        }
        let mut tensors = self.gguf_tensors();
        tensors.extend(mtp_block.into_iter().flat_map(|it| it.model.gguf_tensors()));
        tensors.extend(
            factors.into_iter().map(|(name, factors)| GgufTensor::RopeFactors(name, factors)),
        );
        let plan = Vec::from_iter(tensors.iter().map(GgufTensor::planned));
        write_gguf(out, &metadata, &plan, |index| {
            progress(Writing { index, count: plan.len(), name: &plan[index].names[0] });
            Ok(tensors[index].content(family.gguf.interleaved_rope)?)
        })
    }

    fn gguf_tensors(&self) -> Vec<GgufTensor<'_>> {
        let (mut alone, mut joined) = (Vec::from_iter(&self.parameters.list), vec![]);
        for join in self.architecture.joins.iter().filter(|join| join.is_required_in_gguf) {
            let names = Vec::from_iter(join.parts().iter().map(|part| format!("{part}.weight")));
            let parts = alone.extract_if(.., |it| names.contains(&it.declaration.name));
            joined.push(GgufTensor::Joined(join, parts.collect()));
        }
        alone.into_iter().map(GgufTensor::Parameter).chain(joined).collect()
    }

    /// Writes it and its skills as CMF. `header` has all members but `arch`.
    pub fn write_cmf<E: From<io::Error> + From<Error>>(
        &self,
        out: &mut (impl Write + Seek),
        mut header: Value,
        tokenizer: &[u8],
        progress: impl Fn(Writing),
    ) -> std::result::Result<(), E> {
        header["arch"] = self.cmf_arch()?;
        let skills = self.skills.iter().map(|it| (format!("skill.{}.", it.id), &it.changes));
        let (mut list, mut plan) = (vec![], vec![]);
        for (prefix, parameters) in [(String::new(), &self.parameters)].into_iter().chain(skills) {
            for parameter in &parameters.list {
                let name = |expert| {
                    Some(
                        prefix.clone()
                            + &names::for_checkpoint(cmf::NAMES, parameter.name(), expert)?,
                    )
                };
                let names = (0..parameter.stored.shape.stack).map(name).collect::<Option<_>>();
                plan.push(planned(parameter, names.ok_or_else(|| no_tensor(parameter))?));
                list.push(parameter);
            }
        }
        write_cmf(out, header, tokenizer, &plan, |index| {
            progress(Writing { index, count: list.len(), name: list[index].name() });
            Ok(content(list[index], list[index].format)?)
        })
    }

    /// The `arch` of its CMF header.
    pub fn cmf_arch(&self) -> Result<Value> {
        let has_no_place = |it: &&Parameter| {
            it.name().ends_with(".bias")
                && !cmf::BIASES.iter().any(|bias| it.name().ends_with(bias))
        };
        if let Some(bias) = self.parameters.list.iter().find(has_no_place) {
            return Err(no_tensor(bias));
        }
        let mut arch = json!({ "arch_name": self.architecture.family.name() });
        for (name, value) in self.restate(FileKind::Cmf)? {
            *name.split('.').fold(&mut arch, |object, member| &mut object[member]) = value;
        }
        Ok(arch)
    }

    /// Its settings under the names of this kind of file. It is an error if they would describe a
    /// different model.
    fn restate(&self, kind: FileKind) -> Result<Values> {
        let original = &self.architecture;
        let container = if kind == FileKind::Gguf { "GGUF" } else { "CMF" };
        let refusal = |what: String| Error::Inexpressible { container, what };
        if let Some(name) = self.skipped.first() {
            return Err(refusal(format!("`{name}`, which quantmill does not read")));
        }
        let mut settings = original.settings.clone();
        settings.replace(keys::TIED, self.parameters.tied);
        let mut keys = Keys::new(kind, "", settings.all_in(kind));
        let (family, build) = if kind == FileKind::Gguf {
            let family = Family::of_gguf(original.family.gguf.architecture, &mut keys)?;
            (family, family.build)
        } else {
            let unnamed = |_| refusal(format!("the architecture `{}`", original.family.name()));
            (cmf::family(original.family.name()).map_err(unnamed)?, cmf::build as Build)
        };
        let shapes = self.parameters.list.iter().map(|it| (it.name().into(), it.stored.shape));
        let copy = Architecture::trace(family, build, keys, &shapes.collect())
            .map_err(|error| refusal(format!("these layers ({error})")))?;
        if copy.computes_the_same_as(original) {
            return Ok(copy.settings.stated_in(kind));
        }
        let lost = settings.lost_in(&copy.settings);
        let other = "these layers or RoPE parameters in this architecture";
        Err(refusal(if lost.is_empty() { other.into() } else { lost.join(", ") }))
    }
}

/// The tensor that is about to be written.
#[derive(Clone, Copy, Debug)]
pub struct Writing<'a> {
    /// How many came before it.
    pub index: usize,
    /// How many there are.
    pub count: usize,
    /// Its name in GGUF.
    pub name: &'a str,
}

/// One tensor of a GGUF file that is being written.
enum GgufTensor<'a> {
    Parameter(&'a Parameter),
    /// The weights of a join's parts, in their order.
    Joined(&'a Join, Vec<&'a Parameter>),
    RopeFactors(&'static str, Vec<f32>),
}

impl GgufTensor<'_> {
    fn planned(&self) -> TensorToWrite {
        match self {
            Self::Parameter(parameter) => planned(parameter, vec![parameter.name().into()]),
            Self::Joined(join, parts) => TensorToWrite {
                names: vec![format!("{}.weight", join.module)],
                format: parts.iter().map(|it| it.format).fold(parts[0].format, Format::common),
                dims: vec![join.rows(), parts[0].stored.shape.columns],
            },
            Self::RopeFactors(name, factors) => TensorToWrite {
                names: vec![name.to_string()],
                format: Format::F32,
                dims: vec![factors.len()],
            },
        }
    }

    fn content(&self, interleaved_rope: bool) -> Result<Vec<u8>> {
        let format = self.planned().format;
        let content = |parameter: &Parameter| -> Result<_> {
            let (bytes, outputs) =
                (content(parameter, format)?, planned(parameter, vec![]).dims[0]);
            Ok(match parameter.declaration.rope_heads.filter(|_| interleaved_rope) {
                Some(heads) => interleave(&bytes, heads, outputs),
                None => bytes,
            })
        };
        match self {
            Self::Parameter(parameter) => content(parameter),
            Self::Joined(join, parts) => {
                let mut rows = vec![vec![]; join.rows()];
                for (part, parameter) in join.parts().into_iter().zip(parts) {
                    let (bytes, places) = (content(parameter)?, join.rows_of(part));
                    for (row, &place) in bytes.chunks(bytes.len() / places.len()).zip(&places) {
                        rows[place] = row.to_vec();
                    }
                }
                Ok(rows.concat())
            }
            Self::RopeFactors(_, factors) => {
                Ok(factors.iter().flat_map(|it| it.to_le_bytes()).collect())
            }
        }
    }
}

fn no_tensor(parameter: &Parameter) -> Error {
    Error::Inexpressible { container: "CMF", what: format!("the tensor `{}`", parameter.name()) }
}

fn planned(parameter: &Parameter, names: Vec<String>) -> TensorToWrite {
    let Shape { stack, rows, columns } = parameter.stored.shape;
    let dims = match parameter.kind() {
        ParameterKind::Vector if rows == 1 => vec![columns],
        ParameterKind::Experts | ParameterKind::Heads => vec![stack, rows, columns],
        _ => vec![rows, columns],
    };
    TensorToWrite { names, format: parameter.format, dims }
}

/// One tensor in its new format. Only this one is in memory.
fn content(parameter: &Parameter, format: Format) -> Result<Vec<u8>> {
    // Quantising to its own format copies it, and refuses numbers that are not finite.
    let packed = parameter.read()?.quantise(format)?;
    if !packed.row_scales().is_empty() {
        let what = format!("the scales of `{}` in {format}", parameter.name());
        return Err(Error::Inexpressible { container: "a converted file", what });
    }
    let bytes = packed.into_bytes().into_owned();
    parameter.stored.release();
    Ok(bytes)
}

/// Reorders the outputs of each head so that those which RoPE pairs are neighbours.
fn interleave(bytes: &[u8], heads: usize, outputs: usize) -> Vec<u8> {
    let (row, mut joined) = (bytes.len() / outputs, Vec::with_capacity(bytes.len()));
    for head in bytes.chunks(bytes.len() / heads) {
        let (first, second) = head.split_at(head.len() / 2);
        joined
            .extend(first.chunks(row).zip(second.chunks(row)).flat_map(|(a, b)| a.iter().chain(b)));
    }
    joined
}
