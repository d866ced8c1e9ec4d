//! Compiles kernels on first use, and keeps them in memory and on disk.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use quantmill_graph::{Error, Result, kernel_cache};
use rayon::prelude::*;

use crate::driver::{Context, Function};
use crate::hardware::Hardware;
use crate::kernel::{Kernel, SOURCES};
use crate::nvrtc::Nvrtc;

/// Carries the version of the files in the cache.
const CACHE_FOLDER: &str = "cuda-2";

/// Set by whichever thread needs the kernel first, while the others wait.
type LazyFunction = Arc<OnceLock<std::result::Result<Arc<Function>, String>>>;

/// The kernels of one card and one family.
pub struct Library {
    pub context: Arc<Context>,
    pub hardware: Hardware,
    nvrtc: Arc<Nvrtc>,
    cache_dir: Option<PathBuf>,
    functions: Mutex<HashMap<Kernel, LazyFunction>>,
}

impl Library {
    pub fn new(
        context: Arc<Context>,
        hardware: Hardware,
        nvrtc: Nvrtc,
        cache: Option<&Path>,
    ) -> Self {
        let cache_dir = cache.map(|cache| cache.join(CACHE_FOLDER));
        Self { context, hardware, nvrtc: Arc::new(nvrtc), cache_dir, functions: Mutex::default() }
    }

    /// An empty library for the same card, taken as other hardware.
    pub fn retargeted(&self, hardware: Hardware) -> Self {
        let (context, nvrtc) = (Arc::clone(&self.context), Arc::clone(&self.nvrtc));
        Self {
            context,
            hardware,
            nvrtc,
            cache_dir: self.cache_dir.clone(),
            functions: Mutex::default(),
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
        let function = {
            let mut functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
            Arc::clone(functions.entry(kernel.clone()).or_default())
        };
        let loaded = function.get_or_init(|| {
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
        let key = BuildHasherDefault::<DefaultHasher>::new().hash_one((
            &source,
            SOURCES,
            &target,
            self.nvrtc.version,
        ));
        let path =
            self.cache_dir.as_ref().map(|dir| dir.join(format!("{}-{key:016x}", kernel.name)));
        if let Some(cubin) = path.as_deref().and_then(kernel_cache::read) {
            return Ok(cubin);
        }
        let cubin = self.nvrtc.compile(&source, SOURCES, &target)?;
        // A cache that cannot be written costs only time, at the next start.
        let _ = path.map(|path| kernel_cache::write(&path, &cubin));
        Ok(cubin)
    }
}
