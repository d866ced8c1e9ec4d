//! Finding an autoencoder in a file that has other components too.

#[path = "../../files/tests/all/cmf_writer.rs"]
mod cmf_writer;

use cmf_writer::cmf;
use quantmill_models::autoencoder::AutoencoderFiles;
use serde_json::json;
use tempfile::tempdir;

#[test]
fn an_autoencoder_is_found_among_the_components_of_a_cmf_file() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("image.cmf");
    for (prefix, stored, known, class) in [
        ("vae.", "decoder.conv_in.weight", "decoder.conv_in.weight", "AutoencoderKL"),
        ("vvae.", "enc.conv_in.weight", "encoder.conv_in.weight", "AutoencoderKLMiniMaxH3"),
    ] {
        let (config, layer) = (br#"{"_class_name":"AutoencoderKL"}"#, prefix.to_owned() + stored);
        let tensors = [
            ("dit.weight", 19, &[8, 8][..], vec![0; 8]),
            (&layer, 0, &[1], 1_f32.to_le_bytes().into()),
            (&format!("{prefix}config_json"), 6, &[config.len() as u32], config.into()),
        ];
        std::fs::write(&path, cmf(1, &json!({}), &tensors)).unwrap();
        let files = AutoencoderFiles::open(&path).unwrap();
        assert_eq!(
            (files.tensors[known].decode().unwrap(), &files.config["_class_name"]),
            (vec![1.0], &json!(class))
        );
    }
}
