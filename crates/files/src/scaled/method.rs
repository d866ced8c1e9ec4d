//! What a checkpoint's config.json says about its quantised weights. Most follows from the tensors
//! themselves, since formats mix within a file.

use serde_json::Value;

use crate::{Error, Result};

const METHODS: [&str; 6] = ["fp8", "compressed-tensors", "awq", "gptq", "modelopt", "mxfp4"];
const COMPRESSED_FORMATS: [&str; 6] = [
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
    "dense",
];
const MODELOPT_ALGORITHMS: [&str; 6] =
    ["fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "nvfp4", "w4a16_nvfp4", "mixed_precision"];

/// The settings that tensors do not show.
pub struct Method<'a> {
    /// Whether config.json names a method. FP8 is otherwise allowed to have no scales.
    pub is_stated: bool,
    /// Whether `qweight` is packed along its outputs, as AWQ does and GPTQ does not.
    pub is_awq: bool,
    /// Whether GPTQ's zero points are stored as they are. Its first version stores one less.
    pub is_gptq_v2: bool,
    /// The rows and columns that share a scale in FP8 by block.
    pub block: [usize; 2],
    pub fp8_activations: bool,
    /// MLX's `quantization`, or null.
    mlx: &'a Value,
}

/// Refuses a config.json whose weights are quantised in a way that cannot be read.
pub fn check_quantisation(config: &Value) -> Result<()> {
    Method::of(config).map(drop)
}

impl<'a> Method<'a> {
    pub fn of(config: &'a Value) -> Result<Self> {
        let places = [config, &config["text_config"]];
        let find = |key: &str| places.iter().map(|it| &it[key]).find(|it| !it.is_null());
        let mlx = find("quantization").unwrap_or(&Value::Null);
        // MLX copies its own settings to this key.
        let stated = find("quantization_config").filter(|_| mlx.is_null());
        let settings = stated.unwrap_or(&Value::Null);
        one_of(mlx, "mode", &["affine", "mxfp4"])?;
        one_of(settings, "quant_method", &METHODS)?;
        let name = settings["quant_method"].as_str().unwrap_or_default().to_lowercase();
        let groups = settings["config_groups"].as_object().into_iter().flat_map(|it| it.values());
        let gptq_format =
            if settings["checkpoint_format"].is_null() { "format" } else { "checkpoint_format" };
        match name.as_str() {
            "awq" => {
                one_of(settings, "version", &["gemm"])?;
                one_of(settings, "bits", &["4"])?;
            }
            "gptq" => {
                one_of(settings, gptq_format, &["gptq", "gptq_v2"])?;
                one_of(settings, "bits", &["2", "3", "4", "8"])?;
            }
            "compressed-tensors" => check_compressed(settings, groups.clone())?,
            "modelopt" => one_of(settings, "quant_algo", &MODELOPT_ALGORITHMS)?,
            "" if settings["load_in_4bit"] == true || settings["load_in_8bit"] == true => {
                return Err(unsupported("quant_method", "bitsandbytes", &METHODS));
            }
            _ => {}
        }
        let blocks = groups.clone().map(|group| &group["weights"]["block_structure"]);
        let mut blocks = blocks.chain([&settings["weight_block_size"]]);
        let size = |side: &Value| side.as_u64().filter(|&it| it > 0).map(|it| it as usize);
        let is_fp8 = |group: &Value| {
            let input = &group["input_activations"];
            input["type"] == "float" && input["num_bits"] == 8
        };
        Ok(Self {
            is_stated: !name.is_empty(),
            is_awq: name == "awq",
            is_gptq_v2: settings[gptq_format]
                .as_str()
                .is_some_and(|it| it.eq_ignore_ascii_case("gptq_v2")),
            block: blocks.find_map(|it| Some([size(&it[0])?, size(&it[1])?])).unwrap_or([128; 2]),
            fp8_activations: name == "fp8" || groups.clone().any(is_fp8),
            mlx,
        })
    }

    /// The bits of a code in one of MLX's modules, if config.json says.
    pub fn mlx_bits(&self, module: &str) -> Option<usize> {
        self.mlx[module]["bits"].as_u64().or(self.mlx["bits"].as_u64()).map(|bits| bits as usize)
    }
}

fn check_compressed<'a>(settings: &Value, groups: impl Iterator<Item = &'a Value>) -> Result<()> {
    one_of(settings, "format", &COMPRESSED_FORMATS)?;
    one_of(settings, "quantization_status", &["compressed", "frozen"])?;
    one_of(&settings["sparsity_config"], "format", &["dense"])?;
    // Weights that expect rotated activations would otherwise load, and give nonsense.
    let transforms = settings["transform_config"]["config_groups"].as_object();
    for scheme in transforms.into_iter().flat_map(|it| it.values()) {
        for target in scheme["apply"].as_array().into_iter().flatten() {
            one_of(target, "location", &["weight_input", "weight_output"])?;
        }
    }
    for group in groups {
        one_of(group, "format", &COMPRESSED_FORMATS)?;
        one_of(&group["weights"], "num_bits", &["4", "8"])?;
    }
    Ok(())
}

/// Refuses a setting that is there, and is none of `supported` in any case.
fn one_of(settings: &Value, key: &str, supported: &[&str]) -> Result<()> {
    let value = &settings[key];
    let text = value.as_str().map_or_else(|| value.to_string(), String::from);
    let is_known = value.is_null() || supported.contains(&text.to_lowercase().as_str());
    is_known.then_some(()).ok_or_else(|| unsupported(key, &text, supported))
}

fn unsupported(key: &str, value: &str, supported: &[&str]) -> Error {
    Error::Quantisation { key: key.into(), value: value.into(), supported: supported.join(", ") }
}
