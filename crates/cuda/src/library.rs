//! Compiles kernels on first use, and keeps them in memory and on disk.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use quantmill_graph::{Error, Result};
use rayon::prelude::*;

use crate::driver::{Context, Function};
use crate::hardware::Hardware;
use crate::kernel::{Kernel, SOURCES};
use crate::nvrtc::Nvrtc;

/// The version of the files in the cache: a cubin, then its 64-bit hash.
const CACHE_FOLDER: &str = "cuda-1";

/// Set by whichever thread needs the kernel first, while the others wait.
type Slot = Arc<OnceLock<std::result::Result<Arc<Function>, String>>>;

/// The kernels of one card and one family.
pub struct Library {
    pub context: Arc<Context>,
    pub hardware: Hardware,
    nvrtc: Arc<Nvrtc>,
    cache_dir: Option<PathBuf>,
    slots: Mutex<HashMap<Kernel, Slot>>,
}

impl Library {
    pub fn new(
        context: Arc<Context>,
        hardware: Hardware,
        nvrtc: Nvrtc,
        cache: Option<&Path>,
    ) -> Self {
        let cache_dir = cache.map(|cache| cache.join(CACHE_FOLDER));
        Self { context, hardware, nvrtc: Arc::new(nvrtc), cache_dir, slots: Mutex::default() }
    }

    /// An empty library for the same card, taken as other hardware.
    pub fn retargeted(&self, hardware: Hardware) -> Self {
        let (context, nvrtc) = (Arc::clone(&self.context), Arc::clone(&self.nvrtc));
        Self {
            context,
            hardware,
            nvrtc,
            cache_dir: self.cache_dir.clone(),
            slots: Mutex::default(),
        }
    }

    /// Loads these kernels, compiling those that are new in parallel.
    pub fn load<'a>(
        &self,
        kernels: impl Iterator<Item = &'a Kernel>,
    ) -> Result<HashMap<&'a Kernel, Arc<Function>>> {
        let distinct: HashSet<_> = kernels.collect();
        distinct.into_par_iter().map(|kernel| Ok((kernel, self.function(kernel)?))).collect()
    }

    fn function(&self, kernel: &Kernel) -> Result<Arc<Function>> {
        let slot = {
            let mut slots = self.slots.lock().unwrap_or_else(PoisonError::into_inner);
            Arc::clone(slots.entry(kernel.clone()).or_default())
        };
        let loaded = slot.get_or_init(|| {
            let cubin = self.cubin(kernel)?;
            let function = Function::load(&self.context, &cubin, self.hardware.shared_bytes);
            function.map(Arc::new).map_err(|error| match error {
                Error::Device { reason, .. } => reason,
                other => other.to_string(),
            })
        });
        loaded
            .clone()
            .map_err(|reason| self.context.failure(format!("{}.cu: {reason}", kernel.name)))
    }

    fn cubin(&self, kernel: &Kernel) -> std::result::Result<Vec<u8>, String> {
        let (source, target) = (kernel.source(self.hardware), self.hardware.target());
        let key = hash((&source, SOURCES, &target, self.nvrtc.version));
        let path =
            self.cache_dir.as_ref().map(|dir| dir.join(format!("{}-{key:016x}", kernel.name)));
        if let Some(cubin) = path.as_deref().and_then(read_cached) {
            return Ok(cubin);
        }
        let cubin = self.nvrtc.compile(&source, SOURCES, &target)?;
        // A cache that cannot be written costs only time, at the next start.
        let _ = path.map(|path| write_cached(&path, &cubin));
        Ok(cubin)
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The cubin in a cache file, unless the file is missing or damaged.
fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let file = std::fs::read(path).ok()?;
    let (cubin, checksum) = file.split_last_chunk()?;
    (hash(cubin) == u64::from_le_bytes(*checksum)).then(|| cubin.to_vec())
}

/// Writes under a temporary name, so that other processes see the whole file or none.
fn write_cached(path: &Path, cubin: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[cubin, &hash(cubin).to_le_bytes()].concat())?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_cache_file_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/kernel");
        write_cached(&path, b"machine code").unwrap();
        assert_eq!(read_cached(&path).unwrap(), b"machine code");

        let whole = std::fs::read(&path).unwrap();
        let flipped = [&[whole[0] ^ 1], &whole[1..]].concat();
        for damaged in [&whole[..0], &whole[..whole.len() - 1], &flipped] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!(read_cached(&path), None);
        }
    }
}
