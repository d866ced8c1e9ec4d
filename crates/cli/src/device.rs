//! The flags that choose and set up the devices.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use quantmill::{Device, DeviceOptions, ErrorKind};

use crate::{WrongUsage, as_usage, environment};

#[derive(clap::Args)]
pub struct DeviceFlags {
    /// auto, cpu, cuda[:N], wgpu[:N], or a list to spread a model over, such as cuda,cpu
    #[arg(long, global = true, default_value = "auto")]
    device: String,
    /// Use a slower family of kernels, such as mma, subgroups, avx2 or portable
    #[arg(long, global = true, value_name = "NAME")]
    kernels: Option<String>,
    /// Give the same bits whatever else is in the batch or the cache, at some cost on a GPU
    #[arg(long, global = true)]
    deterministic: bool,
    /// Threads on the CPU [default: one for each core]
    #[arg(short, long, global = true, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Where the package that holds this program has put NVRTC.
    #[arg(skip)]
    pub nvrtc_roots: Vec<PathBuf>,
}

impl DeviceFlags {
    pub fn options(&self) -> DeviceOptions {
        let mut options = environment::device_options(&self.nvrtc_roots);
        options.kernels = self.kernels.clone();
        options.deterministic = self.deterministic;
        options.threads = self.threads;
        options
    }

    /// Makes `--threads` bound the work beside the kernels too, such as quantising and tokenising.
    pub fn limit_host_threads(&self) {
        if let Some(threads) = self.threads {
            // This fails only if a program that embeds the command has used the pool already.
            _ = rayon::ThreadPoolBuilder::new().num_threads(threads.get()).build_global();
        }
    }

    pub fn is_list(&self) -> bool {
        self.device.contains(',')
    }

    pub fn open(&self) -> Result<Device> {
        Device::open_with(&self.device, &self.options()).map_err(as_usage)
    }

    /// The same for work that cannot be spread.
    pub fn open_one(&self) -> Result<Device> {
        ensure!(!self.is_list(), WrongUsage("only a language model takes several devices".into()));
        self.open()
    }

    /// Adds the cure to the error of a language model that is too large for the GPUs that were named.
    pub fn with_cure(&self, error: quantmill::Error) -> anyhow::Error {
        let ids = &self.device;
        let names_only_gpus = ids.split(',').all(|id| !["auto", "cpu"].contains(&id.trim()));
        match error.kind() {
            ErrorKind::OutOfMemory if names_only_gpus => {
                anyhow!("{error}; `--device {ids},cpu` puts what does not fit on the host")
            }
            _ => error.into(),
        }
    }
}
