//! Settings and facts that come from the process's environment.

use std::env;
use std::path::{Path, PathBuf};

use quantmill::DeviceOptions;

/// The default options, with the folders that the environment names. NVRTC is also looked for under
/// `packaged`, where the package that holds this program has put it.
pub fn device_options(packaged: &[PathBuf]) -> DeviceOptions {
    let mut options = DeviceOptions::default();
    (options.cache_dir, options.nvrtc_roots) = (cache_dir(), nvrtc_roots(packaged));
    options
}

fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Where compiled kernels are kept.
pub fn cache_dir() -> Option<PathBuf> {
    let default = || match env::consts::OS {
        "windows" => path_in("LOCALAPPDATA"),
        "macos" => Some(env::home_dir()?.join("Library/Caches")),
        _ => Some(env::home_dir()?.join(".cache")),
    };
    Some(path_in("XDG_CACHE_HOME").or_else(default)?.join("quantmill"))
}

/// Where the chat's history is kept.
pub fn state_dir() -> Option<PathBuf> {
    let default = || match env::consts::OS {
        "windows" => path_in("APPDATA"),
        _ => Some(env::home_dir()?.join(".local/state")),
    };
    Some(path_in("XDG_STATE_HOME").or_else(default)?.join("quantmill"))
}

/// The prefixes under which NVRTC may be installed, the most explicit first.
fn nvrtc_roots(packaged: &[PathBuf]) -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "VIRTUAL_ENV"];
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&path).filter(|bin| bin.is_absolute());
    (path_in("QUANTMILL_NVRTC").into_iter())
        .chain(packaged.iter().cloned())
        .chain(named.into_iter().filter_map(path_in))
        .chain(on_path.filter_map(|bin| bin.parent().map(Path::to_owned)))
        .chain(env::home_dir().map(|home| home.join(".local")))
        .collect()
}

/// The API keys of `serve`. Unlike a flag, a variable is not visible to other users.
pub fn api_key() -> Option<String> {
    env::var_os("QUANTMILL_API_KEY").map(|key| key.to_string_lossy().into())
}

/// This process's peak resident memory, on systems that report it.
pub fn peak_resident_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.split_whitespace().next()?.parse::<usize>().ok()? << 10)
}
