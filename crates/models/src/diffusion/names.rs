//! Finds the declared tensors within the modules of a transformer's file, or of a LoRA's.

use std::ops::Range;

use super::family::Traced;
use crate::convention::Axis;
use crate::{Declaration, Error, ParameterKind, Result};

/// Rows of a module's name in a file, and the declared modules that it holds. `#` stands for a
/// number, and `*` for the name of a list of blocks. `x.a+b` is the rows of `x.a` above those of
/// `x.b`, and `x.a|b` is their columns side by side. A module that holds nothing is not used.
pub type ModuleTable = &'static [(&'static str, &'static str)];

/// The declared modules within one of a file.
#[derive(Debug, PartialEq)]
pub struct Contents {
    pub modules: Vec<String>,
    axis: Axis,
}

/// Where a declared tensor is within a file's. A vector's elements count as rows.
#[derive(Clone, Debug)]
pub struct Part {
    pub declaration: Declaration,
    /// For each of its rows, the file's.
    pub rows: Vec<usize>,
    pub columns: Range<usize>,
}

impl Contents {
    /// Those of `module`, if the table has it. Dots and underscores count as the same, since kohya's
    /// names have only underscores.
    pub fn of(table: ModuleTable, module: &str) -> Option<Self> {
        let module = module.replace('.', "_");
        let held = table.iter().find_map(|(theirs, ours)| fill(&module, theirs, ours))?;
        let (scope, names) = held.split_at(held.rfind('.').map_or(0, |dot| dot + 1));
        let names = names.split(['+', '|']).filter(|name| !name.is_empty());
        let axis = if held.contains('|') { Axis::Columns } else { Axis::Rows };
        Some(Self { modules: names.map(|name| format!("{scope}{name}")).collect(), axis })
    }

    /// Where the `field` of each module is, and the rows and columns of the whole. It gives `None`
    /// if the transformer lacks one.
    pub fn parts(&self, traced: &Traced, field: &str) -> Option<(Vec<Part>, [usize; 2])> {
        let (mut parts, mut whole) = (vec![], [0, 0]);
        for module in &self.modules {
            let declaration = traced.declaration(&format!("{module}.{field}"))?.clone();
            let (rows, columns) = match declaration.kind {
                ParameterKind::Vector => (declaration.shape.columns, 1),
                _ => (declaration.shape.rows, declaration.shape.columns),
            };
            let [top, left] = if self.axis == Axis::Rows { [whole[0], 0] } else { [0, whole[1]] };
            whole = [top + rows, left + columns];
            let mut rows = Vec::from_iter(top..whole[0]);
            if let Some(order) = declaration.deinterleaving() {
                rows = order.apply_to_list(&rows);
            }
            parts.push(Part { declaration, rows, columns: left..whole[1] });
        }
        Some((parts, whole))
    }
}

/// Splits a tensor's name into its module and `weight` or `bias`. The original files call a norm's
/// weight `scale`, and a bare parameter has no field.
pub fn split_field(name: &str) -> (&str, &'static str) {
    match name.rsplit_once('.') {
        Some((module, "bias")) => (module, "bias"),
        Some((module, "weight" | "scale")) => (module, "weight"),
        _ => (name, "weight"),
    }
}

/// Checks that a tensor has these rows and columns. Dimensions of 1 do not count.
pub fn check_dims(name: &str, found: &[usize], expected: [usize; 2]) -> Result<()> {
    let squeezed = |dims: &[usize]| Vec::from_iter(dims.iter().copied().filter(|&dim| dim != 1));
    if squeezed(found) == squeezed(&expected) {
        return Ok(());
    }
    let expected = format!("{:?} in this model", squeezed(&expected));
    Err(Error::WrongDims { name: name.into(), found: found.into(), expected })
}

/// If `module`, with underscores for dots, fits the pattern `from`: the pattern `to`, filled in.
fn fill(module: &str, from: &str, to: &str) -> Option<String> {
    let from = from.replace('.', "_");
    let Some((start, end)) = from.split_once('#') else {
        return (module == from).then(|| to.into());
    };
    let (list, number) = module.strip_suffix(end)?.rsplit_once('_')?;
    let fits = number.parse::<usize>().is_ok() && ["*_", &format!("{list}_")].contains(&start);
    fits.then(|| to.replace('*', list).replace('#', number))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_is_found_with_dots_or_underscores() {
        let table = &[("a_b.#.qkv.0", "x.#.q+k"), ("*.#.out", "*.#.o|p"), ("stray", "")];
        for (name, modules) in [
            ("a_b.12.qkv.0", Some(&["x.12.q", "x.12.k"][..])),
            ("a_b_12_qkv_0", Some(&["x.12.q", "x.12.k"])),
            ("noise_refiner_1_out", Some(&["noise_refiner.1.o", "noise_refiner.1.p"])),
            ("stray", Some(&[])),
            ("c_a_b.12.qkv.0", None),
            ("a_b.x.qkv.0", None),
        ] {
            let found = Contents::of(table, name).map(|it| it.modules);
            assert_eq!(found.as_ref().map(|it| it.join(" ")), modules.map(|it| it.join(" ")));
        }
    }
}
