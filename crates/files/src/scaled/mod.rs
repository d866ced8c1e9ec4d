//! Quantised weights whose scales are tensors of their own, as checkpoints and ComfyUI store them.
//! Each is listed as one tensor, and repacked into one of our formats as it is read. One that no
//! format holds exactly is widened to F32.

mod floats;
mod integers;
mod method;
mod packings;

use std::collections::HashMap;

use quantmill_quant::{Format, Packed, Shape};
use serde_json::Value;

use crate::mapping::MappedBytes;
use crate::{Dtype, Entry, Error, Result};
pub use floats::check_fp8;
use floats::{Fp8, Nvfp4};
pub use integers::Integers;
use method::Method;
pub use method::check_quantisation;

/// The endings of the names of tensors that belong to a weight.
#[rustfmt::skip]
const COMPANIONS: &[&str] = &[
    ".weight_scale", "_scale_inv", ".weight_scale_2", ".weight_global_scale", ".scale_weight",
    ".weight_shape", ".weight_zero_point", ".weight_g_idx", ".scales", ".biases", ".qzeros",
    ".g_idx",
];

/// Those of tensors that only serve to quantise activations and caches, or that mark a file.
#[rustfmt::skip]
const HINTS: &[&str] = &[
    ".input_scale", ".scale_input", "activation_scale", ".input_global_scale", ".input_zero_point",
    ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".comfy_quant", "scaled_fp8",
];

/// What is needed beside a weight's own bytes to repack it.
#[derive(Debug)]
pub enum Scaled {
    Fp8(Fp8),
    Nvfp4(Nvfp4),
    Integers(Integers),
    /// MLX's `(code - 1) * scale` in groups, which becomes Q2_0.
    Ternary {
        scales: Entry,
    },
}

/// The companions and hints that no weight has taken yet, by name.
struct Companions(HashMap<String, Entry>);

impl Companions {
    fn take(&mut self, module: &str, field: &str) -> Option<Entry> {
        self.0.remove(&format!("{module}.{field}"))
    }

    fn require(&mut self, weight: &Entry, field: &str) -> Result<Entry> {
        let module = module_of(weight);
        let missing = || Error::tensor(&weight.name, format!("needs `{module}.{field}`"));
        self.take(module, field).ok_or_else(missing)
    }

    fn has(&self, module: &str, field: &str) -> bool {
        self.0.contains_key(&format!("{module}.{field}"))
    }
}

fn module_of(entry: &Entry) -> &str {
    entry.name.rsplit_once('.').map_or("", |(module, _)| module)
}

/// Gives each quantised weight its scales, which are then no tensors of their own. `config` is the
/// config.json of a checkpoint. ComfyUI's files have none.
pub fn pair_with_scales(entries: Vec<Entry>, config: Option<&Value>) -> Result<Vec<Entry>> {
    let method = Method::of(config.unwrap_or(&Value::Null))?;
    let ends_in = |name: &str, endings: &[&str]| endings.iter().any(|it| name.ends_with(it));
    let (companions, mut entries): (Vec<_>, Vec<_>) = (entries.into_iter())
        .partition(|entry| ends_in(&entry.name, COMPANIONS) || ends_in(&entry.name, HINTS));
    let mut companions =
        Companions(companions.into_iter().map(|it| (it.name.clone(), it)).collect());
    for entry in &mut entries {
        let (module, dtype) = (module_of(entry).to_owned(), entry.dtype.to_string());
        let field = entry.name.rsplit('.').next().unwrap_or_default();
        // ComfyUI's NVFP4 has the same names as ModelOpt's, but another order.
        let is_checkpoint = config.is_some() && !companions.has(&module, "comfy_quant");
        match (field, dtype.as_str()) {
            (_, "F8_E4M3" | "F8_E5M2") => floats::pair_fp8(entry, &mut companions, &method)?,
            ("weight" | "weight_packed", "U8")
                if is_checkpoint && companions.has(&module, "weight_scale") =>
            {
                floats::pair_nvfp4(entry, &mut companions)?;
            }
            ("weight_packed", "I32") => packings::compressed(entry, &mut companions)?,
            ("qweight", "I32") if is_checkpoint => {
                packings::awq_or_gptq(entry, &mut companions, &method)?
            }
            ("weight", "U32") => packings::mlx(entry, &mut companions, &method)?,
            ("weight", _) => refuse_any_scale(entry, &mut companions)?,
            _ => continue,
        }
        if entry.name.ends_with(".weight_packed") || entry.name.ends_with(".qweight") {
            entry.name = format!("{module}.weight");
        }
    }
    // Any other companion is an unknown tensor to its model.
    let mut others =
        Vec::from_iter(companions.0.into_values().filter(|it| !ends_in(&it.name, HINTS)));
    others.sort_by(|first, second| first.name.cmp(&second.name));
    entries.extend(others);
    crate::entry::check_unique(&entries).map(|()| entries)
}

/// A weight in a type that takes no scale may only have the scale 1.
fn refuse_any_scale(entry: &Entry, companions: &mut Companions) -> Result<()> {
    let module = module_of(entry);
    let scale = companions.take(module, "weight_scale").or(companions.take(module, "scale_weight"));
    if scale.is_none_or(|scale| scale.decode().is_ok_and(|values| values == [1.0])) {
        return Ok(());
    }
    let stated =
        companions.take(module, "comfy_quant").and_then(|it| it.parse_json("".as_ref()).ok());
    let dtype = entry.dtype.to_string();
    let name = stated.as_ref().and_then(|it| it["format"].as_str()).unwrap_or(&dtype);
    Err(Error::tensor(
        &entry.name,
        format!("is scaled {name}, which is not supported; get it in FP8"),
    ))
}

impl Entry {
    /// Whether it has these dimensions, and as many bytes as they take. None may be 0.
    fn holds(&self, dims: &[usize], element_bytes: usize) -> bool {
        let bytes = dims.iter().copied().try_fold(element_bytes, usize::checked_mul);
        self.dims == dims && bytes == Some(self.bytes().len()) && bytes != Some(0)
    }

    fn misfit(&self, packing: &str) -> Error {
        Error::tensor(&self.name, format!("does not fit its scales as {packing}"))
    }

    /// Its elements, which must be finite.
    fn decode_scales(&self) -> Result<Vec<f32>> {
        let values = self.decode()?;
        let damaged = || Error::tensor(&self.name, "is damaged: a scale is not finite");
        values.iter().all(|it| it.is_finite()).then_some(values).ok_or_else(damaged)
    }

    fn repack_as(&mut self, packing: &'static str, format: Format, scaled: Scaled) {
        (self.dtype, self.scaled) = (Dtype::Recoded(packing, format), Some(scaled.into()));
    }
}

impl Scaled {
    /// The weight whose own bytes are `codes`, in the format of its [`Dtype::Recoded`].
    pub fn read<'a>(
        &self,
        name: &str,
        format: Format,
        shape: Shape,
        codes: &'a [u8],
    ) -> Result<Packed<'a>> {
        match self {
            Self::Fp8(fp8) => fp8.read(name, format, shape, codes),
            Self::Nvfp4(nvfp4) => nvfp4.read(name, shape, codes),
            Self::Integers(integers) => integers.read(name, format, shape, codes),
            Self::Ternary { scales } => {
                let (scales, mut blocks) = (scales.decode_scales()?, vec![]);
                for (group, scale) in codes.chunks(codes.len() / scales.len()).zip(scales) {
                    for block in group.chunks(16) {
                        blocks.extend(half::f16::from_f32(scale).to_le_bytes());
                        blocks.extend_from_slice(block);
                    }
                }
                Ok(Packed::new(name, format, shape, blocks)?)
            }
        }
    }

    /// The bytes of the tensors that it reads.
    pub fn companions(&self) -> impl Iterator<Item = &MappedBytes> {
        let entries = match self {
            Self::Fp8(fp8) => [fp8.scales.as_ref(), None],
            Self::Nvfp4(Nvfp4 { scales, .. }) | Self::Ternary { scales } => [Some(scales), None],
            Self::Integers(integers) => [Some(&integers.scales), integers.levels.entry()],
        };
        entries.into_iter().flatten().map(|entry| &entry.mapped)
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
    use half::f16;
    use serde_json::json;

    use super::*;
    use crate::{Safetensors, StoredTensor};

    const SHAPE: Shape = Shape { stack: 1, rows: 32, columns: 4096 };

    /// The weight of a module with these tensors: each one's field, type, dimensions and bytes.
    fn weight(tensors: &[(&str, &str, [usize; 2], Vec<u8>)], config: Option<&Value>) -> Entry {
        let (mut header, mut data) = (json!({}), vec![]);
        for (field, dtype, dims, bytes) in tensors {
            let offsets = [data.len(), data.len() + bytes.len()];
            header[format!("a.{field}")] =
                json!({ "dtype": dtype, "shape": dims, "data_offsets": offsets });
            data.extend_from_slice(bytes);
        }
        let (header, file) = (header.to_string(), tempfile::NamedTempFile::new().unwrap());
        let length = (header.len() as u64).to_le_bytes();
        std::fs::write(&file, [&length, header.as_bytes(), &data].concat()).unwrap();
        let entries = Safetensors::open(file.path()).unwrap().entries;
        let [weight] = pair_with_scales(entries, config).unwrap().try_into().unwrap();
        weight
    }

    /// One row of MLX's: a group whose 32 bytes are all `byte`.
    fn mlx_row(byte: u8, scale: f32, bias: f32) -> Vec<f32> {
        let number = |field, value: f32| (field, "F32", [1, 1], value.to_le_bytes().into());
        let codes = ("weight", "U32", [1, 8], vec![byte; 32]);
        weight(&[codes, number("scales", scale), number("biases", bias)], None).decode().unwrap()
    }

    /// The size of a matrix in its format, as a multiple of its size in a file of `packing`.
    fn growth(packing: &str, dtype: &str, bits: usize, group: usize) -> f64 {
        let Shape { rows, columns, .. } = SHAPE;
        let (groups, words) = (columns / group, |codes: usize| codes * bits / 32);
        let zeroed = |field, dtype, dims: [usize; 2]| {
            (field, dtype, dims, vec![0; dims[0] * dims[1] * if dtype == "F16" { 2 } else { 4 }])
        };
        let (tensors, config) = if packing == "MLX" {
            let [scales, biases] = ["scales", "biases"].map(|it| zeroed(it, dtype, [rows, groups]));
            let codes = zeroed("weight", "U32", [rows, words(columns)]);
            ([codes, scales, biases], json!({ "quantization": { "bits": bits } }))
        } else {
            let mut zeros = zeroed("qzeros", "I32", [groups, words(rows)]);
            for bit in
                (0..8 * zeros.3.len()).filter(|bit| packing == "symmetric" && bit % bits < bits - 1)
            {
                zeros.3[bit / 8] |= 1 << (bit % 8);
            }
            let codes = zeroed("qweight", "I32", [words(columns), rows]);
            let config = json!({ "quantization_config": { "quant_method": "gptq" } });
            ([codes, zeroed("scales", dtype, [groups, rows]), zeros], config)
        };
        let format = weight(&tensors, Some(&config)).format().unwrap();
        let in_file: usize = tensors.iter().map(|(.., bytes)| bytes.len()).sum();
        format.bytes_of("a", SHAPE).unwrap() as f64 / in_file as f64
    }

    #[test]
    fn integer_codes_grow_by_over_a_tenth_only_where_the_docs_say() {
        let (gptq, mlx) = (&[16, 32, 64, 128, SHAPE.columns][..], &[32, 64, 128][..]);
        let mut over = vec![];
        for (packing, dtype, widths, groups) in [
            ("symmetric", "F16", &[2, 3, 4, 8][..], gptq),
            ("zero points", "F16", &[2, 3, 4, 8], gptq),
            ("symmetric", "F32", &[4, 8], gptq),
            ("zero points", "F32", &[4, 8], gptq),
            ("MLX", "F16", &[2, 3, 4, 5, 6, 8], mlx),
            ("MLX", "F32", &[2, 3, 4, 5, 6, 8], mlx),
        ] {
            for (&bits, &group) in
                widths.iter().flat_map(|bits| groups.iter().map(move |it| (bits, it)))
            {
                let percent = 100.0 * (growth(packing, dtype, bits, group) - 1.0);
                over.extend((percent > 10.0).then_some((
                    packing,
                    dtype,
                    bits,
                    group,
                    percent.round(),
                )));
            }
        }
        assert_eq!(over, [("zero points", "F16", 2, 16, 12.0)]);
    }

    /// Whole numbers of `bits` bits, from the lowest bits up.
    fn packed(fields: &[u32], bits: usize) -> Vec<u8> {
        let bit = |at: usize| (fields[at / bits] >> (at % bits) & 1) as u8;
        let byte = |index: usize| (0..8).map(|at| bit(8 * index + at) << at).sum();
        (0..fields.len() * bits / 8).map(byte).collect()
    }

    #[test]
    fn every_zero_point_of_gptq_is_read_however_config_json_states_the_version() {
        let settings = |it: Value| json!({ "quantization_config": it });
        for bits in [2, 3, 4, 8] {
            let largest = (1 << bits) - 1;
            let zeros = [0, 0, 1, 0, 2, largest, 0, 3].repeat(4);
            // This is how GPTQModel writes the first version.
            let lowered = match bits {
                3 => packed(&Vec::from_iter(zeros.iter().map(|zero| (zero + 7) % 8)), bits),
                _ => (packed(&zeros, bits).as_chunks().0.iter())
                    .map(|&word| u32::from_le_bytes(word).wrapping_sub(u32::MAX / largest))
                    .flat_map(u32::to_le_bytes)
                    .collect(),
            };
            let [old_key, new_key] = ["checkpoint_format", "format"]
                .map(|key| settings(json!({ "quant_method": "gptq", key: "gptq_v2" })));
            for (config, stored) in [
                (settings(json!({ "quant_method": "gptq" })), lowered.clone()),
                (json!({}), lowered),
                (old_key, packed(&zeros, bits)),
                (new_key, packed(&zeros, bits)),
            ] {
                let tensors = [
                    ("qweight", "I32", [bits, 32], vec![0; 128 * bits]),
                    ("scales", "F16", [1, 32], f16::ONE.to_le_bytes().repeat(32)),
                    ("qzeros", "I32", [1, bits], stored),
                ];
                let expected = zeros.iter().flat_map(|&zero| [-(zero as f32); 32]);
                let found = weight(&tensors, Some(&config)).decode().unwrap();
                assert_eq!(found, Vec::from_iter(expected), "{bits} bits, {config}");
            }
        }
    }

    #[test]
    fn fp8_that_is_stored_transposed_stays_fp8() {
        let (rows, columns) = (256, 384);
        let codes = Vec::from_iter((0..rows * columns).map(|at| (at % 113) as u8));
        for (grid, format) in [([2, 3], Format::F8_B128), ([1, columns], Format::F8_E4M3)] {
            let scales = (1..=grid[0] * grid[1]).flat_map(|it| (it as f32).to_le_bytes()).collect();
            let tensors = [
                ("weight", "F8_E4M3", [rows, columns], codes.clone()),
                ("weight_scale_inv", "F32", grid, scales),
            ];
            let entry = weight(&tensors, None);
            let stored = entry.decode().unwrap();
            let expected = (0..rows * columns).map(|at| stored[at % rows * columns + at / rows]);
            let transposed = StoredTensor::whole(&entry).unwrap().transposed().unwrap();
            assert_eq!(transposed.format, format);
            assert!(transposed.read().unwrap().decode().into_iter().eq(expected), "{format}");
        }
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
}
