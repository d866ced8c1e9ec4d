//! Exercises a file as far as is possible without a real device. Errors are fine, but panics are
//! not. The fuzz targets include this file too.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use quantmill_files::{Latents, ModelFiles};
use quantmill_graph::{ImageShape, Oracle, Precision};
use quantmill_models::autoencoder::Image;
use quantmill_models::{Blueprint, Head};
use quantmill_text::Tokenizer;

type Outcome = Result<(), Box<dyn Error>>;

pub fn model(path: &Path) -> Outcome {
    let files = ModelFiles::open(path)?;
    if let ModelFiles::Cmf(cmf) = &files {
        let _ = cmf.verify();
    }
    let _ = tokenizer(&files);
    for entry in files.entries() {
        let _ = entry.decode();
    }
    let mut blueprint = Blueprint::read(&files, None)?;
    files.skills().iter().try_for_each(|id| blueprint.add_skill(&files, id))?;
    let _: Outcome = blueprint.write_gguf(&mut std::io::sink(), &Default::default(), |_| {});
    let _ = blueprint.cmf_arch();
    build(&blueprint)
}

pub fn adapter(base: &Blueprint, path: &Path) -> Outcome {
    let mut blueprint = base.clone();
    blueprint.add_adapter("a", path, 1.0)?;
    build(&blueprint)
}

pub fn latents(path: &Path) -> Outcome {
    let Latents { shape, values, .. } =
        Latents::read_npy(path).or_else(|_| Latents::read_safetensors(path))?;
    let image_shape =
        ImageShape { height: shape.rows, width: shape.columns, channels: shape.stack };
    assert_eq!(Image::from_planes(image_shape, &values)?.values.len(), values.len());
    Ok(())
}

fn tokenizer(files: &ModelFiles) -> Outcome {
    let tokenizer = Tokenizer::of(files)?;
    tokenizer.encode("Hello, wörld<|im_end|>~~\n")?;
    Ok(())
}

fn build(blueprint: &Blueprint) -> Outcome {
    assert!(blueprint.weight_bytes() > 0);
    let loaded = blueprint.load(Arc::new(Oracle::default()), |_| {})?;
    let caches = loaded.kv_cache(
        &vec![1; loaded.architecture().body().state_groups().len()],
        1,
        Precision::Fast,
        Default::default(),
    )?;
    for variant in loaded.variants() {
        loaded.program(Head::Sample, variant, &caches)?;
    }
    Ok(())
}
