//! Recognises the tensors of each library that packs integer codes, and checks their sizes.

use quantmill_quant::Format;

use super::integers::{Integers, Levels, Packing};
use super::{Companions, Method, Scaled, module_of};
use crate::{Dtype, Entry, Error, Result};

/// compressed-tensors' `pack-quantized`.
pub(super) fn compressed(entry: &mut Entry, companions: &mut Companions) -> Result<()> {
    const NAME: &str = "pack-quantized";
    let module = module_of(entry);
    let (scales, shape) =
        (companions.require(entry, "weight_scale")?, companions.require(entry, "weight_shape")?);
    let (zeros, groups_of_columns) =
        (companions.take(module, "weight_zero_point"), companions.take(module, "weight_g_idx"));
    let sizes = whole_numbers(&shape).unwrap_or_default();
    let (&[rows, columns @ (1..)], &[_, words]) = (&sizes[..], &entry.dims[..]) else {
        return Err(entry.misfit(NAME));
    };
    let groups = scales.dims.get(1).copied().unwrap_or(1);
    let bits = words.saturating_mul(32) / columns;
    let fits = entry.holds(&[rows, words], 4)
        && matches!(bits, 4 | 8)
        && bits * columns == 32 * words
        && scales.dims == [rows, groups]
        && zeros.as_ref().is_none_or(|it| it.holds(&[(rows * bits).div_ceil(32), groups], 4));
    if !fits {
        return Err(entry.misfit(NAME));
    }
    let levels = zeros.map_or(Levels::Symmetric, |zeros| Levels::of_zeros(zeros, bits, false));
    entry.dims = vec![rows, columns];
    let (group_size, order) = grouping(entry, groups_of_columns, groups)?;
    finish(
        entry,
        NAME,
        Integers { packing: Packing::Rows, bits, groups, group_size, scales, levels, order },
    );
    Ok(())
}

pub(super) fn awq_or_gptq(
    entry: &mut Entry,
    companions: &mut Companions,
    method: &Method,
) -> Result<()> {
    let (scales, zeros) =
        (companions.require(entry, "scales")?, companions.require(entry, "qzeros")?);
    // Early checkpoints name no method in config.json. Only AWQ packs codes as it does zero points.
    let is_awq = method.is_awq || !method.is_stated && entry.dims.last() == zeros.dims.last();
    let (name, packing) = if is_awq { ("AWQ", Packing::Awq) } else { ("GPTQ", Packing::Gptq) };
    let (&[groups, rows @ (1..)], &[_, words], &[height, _]) =
        (&scales.dims[..], &zeros.dims[..], &entry.dims[..])
    else {
        return Err(entry.misfit(name));
    };
    let bits = words.saturating_mul(32) / rows;
    let fits = zeros.holds(&[groups, words], 4)
        && bits * rows == 32 * words
        && match packing {
            Packing::Awq => bits == 4 && entry.holds(&[height, words], 4),
            _ => {
                let is_whole_codes = bits != 3 || height.is_multiple_of(3);
                matches!(bits, 2..=4 | 8) && is_whole_codes && entry.holds(&[height, rows], 4)
            }
        };
    if !fits {
        return Err(entry.misfit(name));
    }
    let columns = if is_awq { height } else { height * 32 / bits };
    let levels = Levels::of_zeros(zeros, bits, !is_awq && !method.is_gptq_v2);
    entry.dims = vec![rows, columns];
    let (group_size, order) = grouping(entry, companions.take(module_of(entry), "g_idx"), groups)?;
    finish(entry, name, Integers { packing, bits, groups, group_size, scales, levels, order });
    Ok(())
}

/// MLX's affine and MXFP4 modes. Without a config.json, nothing says how many bits a code has: it
/// is ternary if each bias is minus its scale, and otherwise has 4.
pub(super) fn mlx(entry: &mut Entry, companions: &mut Companions, method: &Method) -> Result<()> {
    let (module, scales) = (module_of(entry), companions.require(entry, "scales")?);
    let stated_bits = method.mlx_bits(module);
    let (Some((&words, outer)), Some((&groups, same))) =
        (entry.dims.split_last(), scales.dims.split_last())
    else {
        return Err(entry.misfit("MLX"));
    };
    if outer != same || !entry.holds(&entry.dims, 4) {
        return Err(entry.misfit("MLX"));
    }
    let with_columns = |columns: usize| [outer, &[columns]].concat();
    if scales.dtype.to_string() == "U8" && scales.holds(&scales.dims, 1) && words == 4 * groups {
        entry.dims = with_columns(8 * words);
        (entry.dtype, entry.exponents) = (Dtype::Known(Format::MXFP4), Some(scales.mapped));
        return Ok(());
    }
    let biases = companions.require(entry, "biases")?;
    let is_ternary = stated_bits.is_none()
        && scales.decode()?.iter().zip(biases.decode()?).all(|(scale, bias)| *scale == -bias);
    let bits = stated_bits.unwrap_or(if is_ternary { 2 } else { 4 });
    if biases.dims != scales.dims || !matches!(bits, 2..=6 | 8) || !words.is_multiple_of(bits) {
        return Err(entry.misfit(&format!("MLX with {bits} bits")));
    }
    entry.dims = with_columns(32 * words / bits);
    if is_ternary && (16 * words).is_multiple_of(64 * groups) {
        entry.repack_as("MLX ternary", Format::Q2_0, Scaled::Ternary { scales });
        return Ok(());
    }
    let (levels, (group_size, order)) = (Levels::Offsets(biases), grouping(entry, None, groups)?);
    finish(
        entry,
        "MLX",
        Integers { packing: Packing::Rows, bits, groups, group_size, scales, levels, order },
    );
    Ok(())
}

/// For an entry that has the dimensions of its weights by now.
fn finish(entry: &mut Entry, name: &'static str, integers: Integers) {
    let columns = entry.dims.last().copied().unwrap_or(0);
    let format = integers.format(columns).filter(|_| integers.order.is_none());
    entry.repack_as(name, format.unwrap_or(Format::F32), Scaled::Integers(integers));
}

/// The size of a group of such an entry, and its columns sorted by their groups unless they are so
/// already. `stated` has each column's group, and only with it may the last group be shorter.
fn grouping(
    entry: &Entry,
    stated: Option<Entry>,
    groups: usize,
) -> Result<(usize, Option<Vec<u32>>)> {
    let columns = entry.dims.last().copied().unwrap_or(0);
    let Some(stated) = stated else {
        let size = columns.checked_div(groups).filter(|size| size * groups == columns);
        let unequal =
            || Error::tensor(&entry.name, "has groups of unequal size, and nothing says which");
        return Ok((size.ok_or_else(unequal)?, None));
    };
    let group_of = whole_numbers(&stated).unwrap_or_default();
    let size = group_of.iter().filter(|&&group| group == 0).count().max(1);
    let mut order = Vec::from_iter(0..group_of.len() as u32);
    order.sort_by_key(|&column| group_of[column as usize]);
    let is_in_place = |(at, &column): (usize, &u32)| group_of[column as usize] == at / size;
    if order.len() != columns
        || columns.div_ceil(size) != groups
        || !order.iter().enumerate().all(is_in_place)
    {
        let problem =
            format!("should divide {columns} columns into {groups} groups, equal but for the last");
        return Err(Error::tensor(&stated.name, problem));
    }
    Ok((size, Some(order).filter(|order| !order.is_sorted())))
}

/// The elements of a tensor of integers, if none is negative.
fn whole_numbers(entry: &Entry) -> Option<Vec<usize>> {
    let bytes = entry.bytes();
    match &*entry.dtype.to_string() {
        "I32" => {
            bytes.as_chunks().0.iter().map(|&it| i32::from_le_bytes(it).try_into().ok()).collect()
        }
        "I64" => {
            bytes.as_chunks().0.iter().map(|&it| i64::from_le_bytes(it).try_into().ok()).collect()
        }
        _ => None,
    }
}
