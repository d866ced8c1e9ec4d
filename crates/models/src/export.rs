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
use crate::keys::{self, FileKind, Keys, ROPE_FACTORS, Values};
use crate::{Architecture, Blueprint, Error, Parameter, ParameterKind, Result, names};

impl Blueprint {
    /// Writes it as GGUF, each tensor in its format. `carried` has further metadata to copy, such
    /// as the tokenizer's. `progress` is called before each tensor is written.
    pub fn write_gguf<E: From<io::Error> + From<files::Error> + From<Error>>(
        &self,
        out: &mut impl Write,
        carried: &Metadata,
        progress: impl Fn(Writing),
    ) -> std::result::Result<(), E> {
        let family = self.architecture.family;
        let (mut metadata, factors) =
            keys::to_metadata(family.gguf.architecture, self.restate(FileKind::Gguf)?);
        for (key, value) in carried.iter().filter(|(key, _)| *key != "general.architecture") {
            metadata.insert(key, value.clone());
        }
        let list = &self.parameters.list;
        let mut plan: Vec<_> = list.iter().map(|it| planned(it, vec![it.name().into()])).collect();
        plan.extend(factors.iter().map(|factors| TensorToWrite {
            names: vec![ROPE_FACTORS.into()],
            format: Format::F32,
            dims: vec![factors.len()],
        }));
        write_gguf(out, &metadata, &plan, |index| {
            let Some(parameter) = list.get(index) else {
                return Ok(factors.iter().flatten().flat_map(|it| it.to_le_bytes()).collect());
            };
            progress(Writing { index, count: list.len(), name: parameter.name() });
            let bytes = content(parameter)?;
            Ok(match parameter.declaration.rope_heads.filter(|_| family.gguf.interleaved_rope) {
                Some(heads) => interleave(&bytes, heads, plan[index].dims[0]),
                None => bytes,
            })
        })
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
            Ok(content(list[index])?)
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

fn no_tensor(parameter: &Parameter) -> Error {
    Error::Inexpressible { container: "CMF", what: format!("the tensor `{}`", parameter.name()) }
}

fn planned(parameter: &Parameter, names: Vec<String>) -> TensorToWrite {
    let Shape { stack, rows, columns } = parameter.stored.shape;
    let dims = match parameter.kind() {
        ParameterKind::Vector => vec![columns],
        ParameterKind::Experts => vec![stack, rows, columns],
        _ => vec![rows, columns],
    };
    TensorToWrite { names, format: parameter.format, dims }
}

/// One tensor in its new format. Only this one is in memory.
fn content(parameter: &Parameter) -> Result<Vec<u8>> {
    // Quantising to its own format copies it, and refuses numbers that are not finite.
    let bytes = parameter.read()?.quantise(parameter.format)?.bytes().to_vec();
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
