//! Chooses a device, and says why.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::Result;
use quantmill::DeviceOptions;
use quantmill::backends::{self, DeviceId};
use quantmill_graph::{Device, Error};

use crate::environment;
use crate::output::note;

#[derive(clap::Args)]
pub struct DeviceFlags {
    /// auto, cpu, cuda[:N] or wgpu[:N]
    #[arg(long, global = true, default_value = "auto")]
    device: DeviceId,
    /// Use a slower family of kernels, such as mma, subgroups, avx2 or portable
    #[arg(long, global = true, value_name = "NAME")]
    kernels: Option<String>,
    /// Give the same bits whatever else is in the batch or the cache, at some cost on a GPU
    #[arg(long, global = true)]
    deterministic: bool,
    /// Threads on the CPU [default: one for each core]
    #[arg(short, long, global = true, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

impl DeviceFlags {
    pub fn options(&self) -> DeviceOptions {
        show_warnings();
        let mut options = DeviceOptions::default();
        options.kernels = self.kernels.clone();
        options.deterministic = self.deterministic;
        options.threads = self.threads;
        options.cache_dir = environment::cache_dir();
        options.nvrtc_roots = environment::nvrtc_roots();
        options
    }

    /// Opens the device that was named, or else the fastest one for which `serves` succeeds.
    pub fn open(&self, serves: impl Fn(&dyn Device) -> Result<()>) -> Result<Arc<dyn Device>> {
        let options = self.options();
        let attempt = |id| -> Result<_> {
            let device = backends::open(id, &options)?;
            serves(device.as_ref()).map(|()| device)
        };
        if self.device != DeviceId::Auto {
            return attempt(self.device).inspect(|device| announce(device.as_ref(), ""));
        }
        let gpus = backends::candidates().take_while(|candidate| candidate.id != DeviceId::Cpu);
        for gpu in gpus {
            match attempt(gpu.id) {
                Ok(device) => {
                    announce(device.as_ref(), ", the fastest device that works and fits");
                    return Ok(device);
                }
                Err(error) => match error.downcast_ref() {
                    Some(Error::Unavailable { reason, .. }) => {
                        note(format_args!("not using {}: {reason}", gpu.id))
                    }
                    _ => note(format_args!("not using {}: {error}", gpu.id)),
                },
            }
        }
        attempt(DeviceId::Cpu).inspect(|cpu| announce(cpu.as_ref(), ", since no GPU can serve"))
    }

    /// Opens a device that stays with its family of kernels even if one of them fails.
    pub fn open_without_fallback(&self) -> Result<Arc<dyn Device>> {
        let caps = self.open(|_| Ok(()))?.caps().clone();
        let mut options = self.options();
        options.kernels = Some(caps.path);
        Ok(backends::open(caps.id.parse()?, &options)?)
    }
}

fn announce(device: &dyn Device, why: &str) {
    let caps = device.caps();
    note(format_args!("using {} ({}, {}){why}", caps.id, caps.name, caps.path));
}

/// Prints the back ends' warnings, such as that they have fallen back to slower kernels.
fn show_warnings() {
    struct Warnings;

    impl log::Log for Warnings {
        fn enabled(&self, metadata: &log::Metadata) -> bool {
            metadata.target().starts_with("quantmill")
        }

        fn log(&self, record: &log::Record) {
            if self.enabled(record.metadata()) {
                note(format_args!("warning: {}", record.args()));
            }
        }

        fn flush(&self) {}
    }

    if log::set_logger(&Warnings).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}
