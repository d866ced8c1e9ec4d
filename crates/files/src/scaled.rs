//! Quantised weights whose scales are tensors of their own: ComfyUI's FP8, and MLX's 2 and 4 bits.
//! Each is listed as one tensor, and rewritten in one of ggml's formats as it is read.

use std::collections::HashMap;

use half::f16;
use quantmill_quant::{Format, Shape};

use crate::entry::shape_of;
use crate::{Dtype, Entry, Error, Result};

/// The fields that belong to the weight of their module. Scales of activations are not needed.
const COMPANIONS: [&str; 7] = [
    "weight_scale",
    "scale_weight",
    "scales",
    "biases",
    "comfy_quant",
    "input_scale",
    "scale_input",
];

/// What is needed beside a weight's own bytes to rewrite it.
#[derive(Debug)]
pub enum Scaled {
    /// `value(code) * scale`, with this many bits of mantissa. It becomes F16.
    Fp8 { mantissa_bits: u8, scale: f32 },
    /// `(code - 1) * scale` in groups, which becomes Q2_0 without loss.
    Ternary { scales: Entry },
    /// `code * scale + bias` in groups, which becomes Q4_1 without loss.
    Affine { scales: Entry, biases: Entry },
}

/// Gives each quantised weight its scales, which are then no tensors of their own.
pub fn pair_with_scales(entries: Vec<Entry>) -> Result<Vec<Entry>> {
    let is_companion = |entry: &Entry| {
        entry.name.ends_with("scaled_fp8")
            || entry.name.rsplit_once('.').is_some_and(|(_, field)| COMPANIONS.contains(&field))
    };
    let (companions, mut entries): (Vec<_>, Vec<_>) = entries.into_iter().partition(is_companion);
    let companions: HashMap<_, _> = companions.iter().map(|it| (it.name.as_str(), it)).collect();
    for entry in &mut entries {
        let module = entry.name.strip_suffix(".weight").map(String::from);
        let of = |field: &str| companions.get(&*format!("{}.{field}", module.as_ref()?)).copied();
        let scale = of("weight_scale").or(of("scale_weight"));
        match (entry.dtype.to_string().as_str(), of("scales").zip(of("biases"))) {
            ("F8_E4M3", _) => fp8(entry, ("F8_E4M3", 3), scale)?,
            ("F8_E5M2", _) => fp8(entry, ("F8_E5M2", 2), scale)?,
            ("U32", Some((scales, biases))) => mlx(entry, scales, biases)?,
            (dtype, _) if scale.is_some_and(|scale| single(scale).ok() != Some(1.0)) => {
                let stated = of("comfy_quant").and_then(|it| it.parse_json("".as_ref()).ok());
                let name = stated.as_ref().and_then(|it| it["format"].as_str()).unwrap_or(dtype);
                let problem = format!("is scaled {name}, which is not supported; get it in FP8");
                return Err(Error::tensor(&entry.name, problem));
            }
            _ => {}
        }
    }
    Ok(entries)
}

fn single(scale: &Entry) -> Result<f32> {
    match scale.decode()?[..] {
        [scale] => Ok(scale),
        _ => Err(Error::tensor(&scale.name, "should be one number")),
    }
}

fn fp8(entry: &mut Entry, kind: (&'static str, u8), scale: Option<&Entry>) -> Result<()> {
    let bytes = Format::F16.bytes_of(&entry.name, shape_of(&entry.dims))? / 2;
    if entry.bytes().len() != bytes {
        return Err(Error::tensor(&entry.name, format!("needs {bytes} bytes as {}", kind.0)));
    }
    let scaled = Scaled::Fp8 { mantissa_bits: kind.1, scale: scale.map_or(Ok(1.0), single)? };
    (entry.dtype, entry.scaled) = (Dtype::Recoded(kind.0, Format::F16), Some(scaled.into()));
    Ok(())
}

/// The file does not say how many bits a code has. In a ternary one, each bias is minus its scale.
fn mlx(entry: &mut Entry, scales: &Entry, biases: &Entry) -> Result<()> {
    let is_ternary = scales.decode()?.iter().zip(biases.decode()?).all(|(it, bias)| *it == -bias);
    let (scales, biases) = (scales.clone(), biases.clone());
    let (name, format, per_word) =
        if is_ternary { ("MLX ternary", Format::Q2_0, 16) } else { ("MLX 4-bit", Format::Q4_1, 8) };
    let fits = |&[rows, words]: &[usize; 2]| {
        matches!(scales.dims[..], [same, groups] if same == rows && scales.dims == biases.dims
            && rows.checked_mul(words).and_then(|it| it.checked_mul(4)) == Some(entry.bytes().len())
            && (words * per_word).is_multiple_of(groups * format.layout().block_weights))
    };
    let dims = <[usize; 2]>::try_from(&entry.dims[..]).ok().filter(fits);
    let problem = || Error::tensor(&entry.name, format!("does not fit its scales as {name}"));
    let [rows, words] = dims.ok_or_else(problem)?;
    let scaled =
        if is_ternary { Scaled::Ternary { scales } } else { Scaled::Affine { scales, biases } };
    entry.dims = vec![rows, words * per_word];
    (entry.dtype, entry.scaled) = (Dtype::Recoded(name, format), Some(scaled.into()));
    Ok(())
}

impl Scaled {
    /// A weight's bytes in the format of its [`Dtype::Recoded`].
    pub fn recode(&self, codes: &[u8]) -> Result<Vec<u8>> {
        let half = |value: f32| f16::from_f32(value).to_le_bytes();
        let mut blocks = vec![];
        match self {
            &Self::Fp8 { mantissa_bits, scale } => {
                let table: [_; 256] =
                    std::array::from_fn(|code| half(scale * fp8_value(code as u8, mantissa_bits)));
                let halves = Vec::from_iter(codes.iter().map(|&code| table[usize::from(code)]));
                blocks = halves.into_flattened();
            }
            Self::Ternary { scales } => {
                let scales = scales.decode()?;
                for (group, scale) in codes.chunks(codes.len() / scales.len()).zip(scales) {
                    for block in group.chunks(16) {
                        blocks.extend(half(scale));
                        blocks.extend_from_slice(block);
                    }
                }
            }
            Self::Affine { scales, biases } => {
                let groups = scales.decode()?.into_iter().zip(biases.decode()?);
                for (group, (scale, bias)) in codes.chunks(codes.len() / groups.len()).zip(groups) {
                    for block in group.chunks(16) {
                        // MLX pairs adjacent weights in a byte, and ggml weights `j` and `j + 16`.
                        let code = |at: usize| block[at / 2] >> (4 * (at % 2)) & 15;
                        blocks.extend([half(scale), half(bias)].as_flattened());
                        blocks.extend((0..16).map(|at| code(at) | code(at + 16) << 4));
                    }
                }
            }
        }
        Ok(blocks)
    }
}

fn fp8_value(code: u8, mantissa_bits: u8) -> f32 {
    // E5M2 is the high byte of an f16. E4M3 has an exponent that is 8 lower, and no infinity.
    let (sign, rest) = (u16::from(code & 0x80) << 8, u16::from(code & 0x7f));
    match (mantissa_bits, rest) {
        (2, _) => f16::from_bits(sign | rest << 8).to_f32(),
        (_, 0x7f) => f32::NAN,
        _ => 256.0 * f16::from_bits(sign | rest << 7).to_f32(),
    }
}

/// pictor's ternary blocks, which are 128 codes and then their scale, as Q2_0. A code of 3 is 0 too.
pub fn pictor_ternary(blocks: &[u8], _: Shape) -> Vec<u8> {
    let mut recoded = vec![];
    for (codes, scale) in blocks.chunks(34).map(|block| block.split_at(32)) {
        for half in codes.chunks(16) {
            recoded.extend_from_slice(scale);
            recoded.extend(half.iter().map(|byte| byte & !((byte & 0x55) << 1)));
        }
    }
    recoded
}

#[cfg(test)]
mod tests {
    use quantmill_quant::Packed;
    use serde_json::json;

    use super::*;
    use crate::Safetensors;

    /// One row of MLX's: a group whose 32 bytes are all `byte`.
    fn mlx_row(byte: u8, scale: f32, bias: f32) -> Vec<f32> {
        let header = json!({
            "a.weight": { "dtype": "U32", "shape": [1, 8], "data_offsets": [0, 32] },
            "a.scales": { "dtype": "F32", "shape": [1, 1], "data_offsets": [32, 36] },
            "a.biases": { "dtype": "F32", "shape": [1, 1], "data_offsets": [36, 40] },
        });
        let (header, file) = (header.to_string(), tempfile::NamedTempFile::new().unwrap());
        let (length, numbers) = (header.len() as u64, [scale, bias].map(f32::to_le_bytes));
        let parts = [&length.to_le_bytes(), header.as_bytes(), &[byte; 32], numbers.as_flattened()];
        std::fs::write(&file, parts.concat()).unwrap();
        let entries = pair_with_scales(Safetensors::open(file.path()).unwrap().entries).unwrap();
        assert_eq!(entries.len(), 1);
        entries[0].decode().unwrap()
    }

    #[test]
    fn codes_of_mlx_and_pictor_are_read_from_the_lowest_bits_up() {
        assert_eq!(mlx_row(0xf2, 0.5, -3.0), [-2.0, 4.5].repeat(32));
        assert_eq!(mlx_row(0b00_10_01_00, 0.5, -0.5), [-0.5, 0.0, 0.5, -0.5].repeat(32));

        let block = [&[0b11_10_01_00; 32][..], &f16::from_f32(0.5).to_le_bytes()].concat();
        let shape = Shape::matrix(1, 128);
        let recoded = Packed::new("a", Format::Q2_0, shape, pictor_ternary(&block, shape)).unwrap();
        assert_eq!(recoded.decode(), [-0.5, 0.0, 0.5, 0.0].repeat(32));
    }

    #[test]
    fn fp8_codes_have_the_values_of_the_specification() {
        for (code, bits, value) in [
            (0x38, 3, 1.0),
            (0x7e, 3, 448.0),
            (0x81, 3, -1.0 / 512.0),
            (0x3c, 2, 1.0),
            (0xfb, 2, -57344.0),
        ] {
            assert_eq!(fp8_value(code, bits), value);
        }
        assert!(fp8_value(0xff, 3).is_nan());
    }
}
