//! Checkpoints whose codes are small floats: FP8 by tensor, channel or block, and NVFP4.

use std::borrow::Cow;

use half::f16;
use quantmill_quant::{FP8_BLOCK, Format, Packed, Shape};
use rayon::prelude::*;

use super::{Companions, Method, Scaled, module_of};
use crate::entry::shape_of;
use crate::rearrange::Rearrangement;
use crate::{Entry, Error, Result};

/// `value(code) * scale`. E5M2, which has no kernels, becomes F16.
#[derive(Clone, Debug)]
pub struct Fp8 {
    /// For each matrix, a grid with one for each block. Without them, all are 1.
    pub scales: Option<Entry>,
    /// The rows and columns of a block. The last blocks may be partial.
    block: [usize; 2],
    fp8_activations: bool,
    /// Whether the file has each matrix, and its grid of scales, transposed.
    is_transposed: bool,
}

/// `value(code) * scale * global`, with an E4M3 scale for every 16 weights.
#[derive(Debug)]
pub struct Nvfp4 {
    pub scales: Entry,
    /// One for each matrix, or one for each row.
    globals: Vec<f32>,
}

pub(super) fn pair_fp8(
    entry: &mut Entry,
    companions: &mut Companions,
    method: &Method,
) -> Result<()> {
    let (name, module, shape) = (&entry.name, module_of(entry), shape_of(&entry.dims));
    let names = [
        format!("{name}_scale_inv"),
        format!("{name}_scale"),
        format!("{}scale_weight", name.trim_end_matches("weight")),
    ];
    let scales = names.iter().find_map(|name| companions.0.remove(name));
    let block = match &scales {
        Some(scales) => block_of(shape, &scales.dims, method.block),
        None if method.is_stated => {
            return Err(Error::tensor(name, format!("needs `{}` or `{}`", names[0], names[1])));
        }
        None => Some([shape.rows, shape.columns]),
    };
    let block = block.filter(|_| entry.holds(&entry.dims, 1)).ok_or_else(|| entry.misfit("FP8"))?;
    let (packing, format) = match entry.dtype.to_string() == "F8_E5M2" {
        true => ("F8_E5M2", Format::F16),
        false => match format_of(block[1], shape.columns) {
            Format::F32 => ("F8_E4M3", Format::F32),
            format => (format.layout().name, format),
        },
    };
    let fp8_activations = method.fp8_activations || companions.has(module, "input_scale");
    let fp8 = Fp8 { scales, block, fp8_activations, is_transposed: false };
    entry.repack_as(packing, format, Scaled::Fp8(fp8));
    Ok(())
}

/// The format that holds rows of E4M3 with a scale for every `width` columns.
fn format_of(width: usize, columns: usize) -> Format {
    match width {
        _ if width == columns => Format::F8_E4M3,
        _ if width.is_multiple_of(FP8_BLOCK) => Format::F8_B128,
        _ if width.is_multiple_of(64) => Format::F8_B64,
        _ if width.is_multiple_of(32) => Format::F8_B32,
        _ => Format::F32,
    }
}

/// The block that makes a grid of scales with these dimensions cover a weight.
fn block_of(shape: Shape, dims: &[usize], stated: [usize; 2]) -> Option<[usize; 2]> {
    let count = dims.iter().copied().try_fold(1, usize::checked_mul)?;
    let across = match *dims {
        // ModelOpt keeps an axis of 1 for each side of a block.
        [_, 1, across, 1] => across,
        [.., _, across] if shape.stack == 1 || dims.len() > 2 => across,
        _ => 1,
    };
    let down = count.checked_div(shape.stack.checked_mul(across)?)?;
    let side = |length: usize, blocks: usize, stated: usize| {
        let even = length.checked_div(blocks).filter(|even| even * blocks == length);
        if length.div_ceil(stated) == blocks { Some(stated.min(length)) } else { even }
    };
    let block = [side(shape.rows, down, stated[0])?, side(shape.columns, across, stated[1])?];
    (down * across * shape.stack == count).then_some(block)
}

/// Refuses E4M3's NaN, which kernels would read as 480.
pub fn check_fp8(name: &str, codes: &[u8]) -> Result<()> {
    let has_nan = |run: &[u8]| run.iter().fold(false, |found, code| found | (code & 0x7f == 0x7f));
    match codes.par_chunks(1 << 20).any(has_nan) {
        true => Err(Error::tensor(name, "is damaged: it has a NaN")),
        false => Ok(()),
    }
}

impl Fp8 {
    /// What reads the transpose of a weight of E4M3, and its format. `columns` is the transpose's width.
    pub fn transposed(&self, columns: usize) -> (Self, Format) {
        let ([height, width], is_transposed) = (self.block, !self.is_transposed);
        (Self { block: [width, height], is_transposed, ..self.clone() }, format_of(height, columns))
    }

    pub fn read<'a>(
        &self,
        name: &str,
        format: Format,
        shape: Shape,
        codes: &'a [u8],
    ) -> Result<Packed<'a>> {
        let [height, width] = self.block;
        let (down, across) = (shape.rows.div_ceil(height), shape.columns.div_ceil(width));
        let scales = match &self.scales {
            None => vec![1.0; shape.stack],
            Some(bytes) if matches!(&*bytes.dtype.to_string(), "U8" | "F8_E8M0") => {
                let power = |&exponent| 2.0_f64.powi(i32::from(exponent) - 127) as f32;
                bytes.bytes().iter().map(power).collect()
            }
            Some(scales) => scales.decode_scales()?,
        };
        if scales.len() != shape.stack * down * across {
            return Err(Error::tensor(name, "does not fit its scales as FP8"));
        }
        let [row_stride, column_stride] = if self.is_transposed { [1, down] } else { [across, 1] };
        let scale = |row: usize, column: usize| {
            let grid = &scales[row / shape.rows * down * across..];
            grid[row % shape.rows / height * row_stride + column / width * column_stride]
        };
        let (rows, columns) = (shape.columns, shape.rows);
        let codes: Cow<[u8]> = match self.is_transposed {
            true => {
                Rearrangement::Transpose { element_bytes: 1, rows, columns }.apply(codes).into()
            }
            false => codes.into(),
        };
        if format != Format::F16 {
            check_fp8(name, &codes)?;
        }
        let rows = shape.stack * shape.rows;
        if format == Format::F8_E4M3 {
            let scales = (0..rows).map(|row| scale(row, 0)).collect();
            let packed = Packed::new(name, format, shape, codes)?.scaled(scales)?;
            return Ok(packed.with_fp8_activations(self.fp8_activations));
        }
        let all_codes = Vec::from_iter(0..=u8::MAX);
        let e4m3 = Packed::new(name, Format::F8_E4M3, Shape::matrix(1, 256), all_codes)?.decode();
        let mut bytes = vec![0; format.bytes_of(name, shape)?];
        let (layout, row_bytes) = (format.layout(), bytes.len() / rows);
        let pairs = bytes.par_chunks_mut(row_bytes).zip(codes.par_chunks(shape.columns));
        pairs.enumerate().for_each(|(row, (out, codes))| {
            let blocks = out.chunks_mut(layout.block_bytes).zip(codes.chunks(layout.block_weights));
            for (index, (out, codes)) in blocks.enumerate() {
                let scale = scale(row, index * layout.block_weights);
                match format {
                    // E5M2 is the high byte of an f16.
                    Format::F16 => {
                        let value = scale * f16::from_le_bytes([0, codes[0]]).to_f32();
                        out.copy_from_slice(&f16::from_f32(value).to_le_bytes());
                    }
                    Format::F32 => {
                        out.copy_from_slice(&(scale * e4m3[usize::from(codes[0])]).to_le_bytes())
                    }
                    _ => {
                        out[..4].copy_from_slice(&scale.to_le_bytes());
                        out[4..].copy_from_slice(codes);
                    }
                }
            }
        });
        // Kernels that round their input to FP8 take only whole blocks.
        let is_whole_blocks = format == Format::F8_B128 && shape.columns.is_multiple_of(FP8_BLOCK);
        let rounds_input = self.fp8_activations && is_whole_blocks;
        Ok(Packed::new(name, format, shape, bytes)?.with_fp8_activations(rounds_input))
    }
}

/// ModelOpt multiplies by its global scale, and compressed-tensors divides.
pub(super) fn pair_nvfp4(entry: &mut Entry, companions: &mut Companions) -> Result<()> {
    let scales = companions.require(entry, "weight_scale")?;
    let globals = match entry.name.ends_with("_packed") {
        true => {
            let divisors = companions.require(entry, "weight_global_scale")?.decode_scales()?;
            divisors.into_iter().map(f32::recip).collect()
        }
        false => companions.require(entry, "weight_scale_2")?.decode_scales()?,
    };
    let fits = scales.dims.split_last().is_some_and(|(groups, outer)| {
        scales.holds(&scales.dims, 1) && entry.holds(&[outer, &[8 * groups]].concat(), 1)
    });
    if !fits || scales.dtype.to_string() != "F8_E4M3" {
        return Err(entry.misfit("NVFP4"));
    }
    entry.dims.last_mut().into_iter().for_each(|columns| *columns *= 2);
    entry.repack_as("NVFP4", Format::NVFP4, Scaled::Nvfp4(Nvfp4 { scales, globals }));
    Ok(())
}

impl Nvfp4 {
    /// A checkpoint's byte holds weights `2j` and `2j + 1`, and GGUF's holds `j` and `j + 8`.
    pub fn read(&self, name: &str, shape: Shape, codes: &[u8]) -> Result<Packed<'static>> {
        let scales = self.scales.bytes();
        if scales.iter().any(|&scale| scale >= 0x7f) {
            return Err(Error::tensor(&self.scales.name, "is damaged: a scale is negative or NaN"));
        }
        let mut bytes = vec![0; Format::NVFP4.bytes_of(name, shape)?];
        let sources = codes.par_chunks(32).zip(scales.par_chunks(4));
        bytes.par_chunks_mut(36).zip(sources).for_each(|(block, (codes, scales))| {
            block[..4].copy_from_slice(scales);
            for (out, run) in block[4..].chunks_mut(8).zip(codes.chunks(8)) {
                for at in 0..4 {
                    out[2 * at] = run[at] & 0xf | run[at + 4] << 4;
                    out[2 * at + 1] = run[at] >> 4 | run[at + 4] & 0xf0;
                }
            }
        });
        Ok(Packed::new(name, Format::NVFP4, shape, bytes)?.scaled(self.globals.clone())?)
    }
}
