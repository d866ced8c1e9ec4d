//! Models and the public library, on every device that is present.

mod adapters;
mod architectures;
mod chains;
#[cfg(feature = "cmf")]
mod conversion;
mod damage;
mod devices;
mod exercise;
mod generation;
mod kernels;
mod others;
mod pictures;
mod placement;
mod promises;
mod published;
mod quantised;
mod refusals;
mod resumption;
mod saved;
mod settings;
mod sharing;
mod support;
mod trained;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use quantmill::DeviceOptions;
use quantmill::internal::backends;
use quantmill_engine::{Engine, EngineConfig, Request, RequestKind};
use quantmill_files::ModelFiles;
use quantmill_graph::Device;
use quantmill_models::{Blueprint, LoadedModel};

type Devices = Vec<(&'static str, Arc<dyn Device>)>;

/// [`ALL_DEVICES`] without a software adapter, which takes minutes to compile a table of models.
static DEVICES: LazyLock<Devices> = LazyLock::new(|| {
    let mut devices = ALL_DEVICES.clone();
    for emulated in backends::candidates().filter(|it| it.software) {
        devices.retain(|(_, device)| device.caps().id != emulated.id.to_string());
        skip(&format!("tables of models on {}, a software adapter", emulated.id));
    }
    devices
});

/// The CPU, then each GPU back end that opens.
static ALL_DEVICES: LazyLock<Devices> = LazyLock::new(|| {
    let required = std::env::var("QUANTMILL_TEST_DEVICES").unwrap_or_default();
    let open = |id: &'static str| match backends::open(id.parse().unwrap(), &device_options()) {
        Ok(device) => Some((id, device)),
        Err(error) if id == "cpu" || required.split(',').any(|name| name == id) => {
            panic!("{error}")
        }
        Err(error) => {
            skip(&error.to_string());
            None
        }
    };
    ["cpu", "cuda", "wgpu"].into_iter().filter_map(open).collect()
});

fn device_options() -> DeviceOptions {
    let mut options = DeviceOptions::default();
    // Tests run side by side, and a pool for each on every core would only spin.
    options.threads = Some(std::num::NonZeroUsize::MIN);
    options.cache_dir = Some(Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels"));
    let roots = ["QUANTMILL_NVRTC", "CUDA_HOME", "CONDA_PREFIX", "VIRTUAL_ENV"];
    options.nvrtc_roots = roots.into_iter().filter_map(std::env::var_os).map(Into::into).collect();
    options
}

fn open(id: &str) -> quantmill::Device {
    quantmill::Device::open_with(id, &device_options()).unwrap()
}

/// Writes to stderr directly, since the test harness would capture `eprintln!`.
fn skip(reason: &str) {
    let _ = writeln!(std::io::stderr(), "SKIPPED: {reason}");
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn blueprint(path: &Path) -> Blueprint {
    Blueprint::read(&ModelFiles::open(path).unwrap(), None).unwrap()
}

/// Each prompt's scores at all of its positions but the last, with the prompts run together.
fn scores(loaded: &LoadedModel, config: &EngineConfig, prompts: &[&[u32]]) -> Vec<Vec<f32>> {
    adapted_scores(loaded, config, &Vec::from_iter(prompts.iter().map(|&prompt| (prompt, None))))
}

/// Like [`scores`], with each prompt using the adapter that it names.
fn adapted_scores(
    loaded: &LoadedModel,
    config: &EngineConfig,
    prompts: &[(&[u32], Option<&str>)],
) -> Vec<Vec<f32>> {
    let mut engine = Engine::new(loaded, config).unwrap();
    let submit = |&(prompt, adapter): &(&[u32], _)| {
        let (kind, adaptation) =
            (RequestKind::Score { from: 0 }, engine.adaptation(None, adapter).unwrap());
        engine.submit(Request::new(prompt.into(), kind, adaptation)).unwrap()
    };
    let ids: Vec<_> = prompts.iter().map(submit).collect();
    let mut scores = vec![vec![]; prompts.len()];
    while !engine.scheduler().is_idle() {
        let events = engine.step().unwrap().to_vec();
        let width = engine.scores().len() / events.len();
        for (event, row) in events.iter().zip(engine.scores().chunks(width)) {
            scores[ids.iter().position(|&id| id == event.request).unwrap()].extend(row);
        }
    }
    scores
}

/// Asserts a relative RMS error. A NaN fails it.
#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], tolerance: f64, what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    let square = |x: f32| f64::from(x).powi(2);
    let off: f64 = found.iter().zip(expected).map(|(a, b)| square(a - b)).sum();
    let error = (off / expected.iter().copied().map(square).sum::<f64>()).sqrt();
    assert!(error <= tolerance, "{what}: error {error:.1e} > {tolerance:.0e}");
}
