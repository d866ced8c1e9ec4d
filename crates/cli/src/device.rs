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
    /// Threads on the CPU [default: one for each core]
    #[arg(short, long, global = true, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

impl DeviceFlags {
    pub fn options(&self) -> DeviceOptions {
        let mut options = DeviceOptions::default();
        options.threads = self.threads;
        options.cache_dir = environment::cache_dir();
        options.nvrtc_roots = environment::nvrtc_roots();
        options
    }

    /// Opens the device that was named, or else the fastest that `serves` has no complaint about.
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
}

fn announce(device: &dyn Device, why: &str) {
    let caps = device.caps();
    note(format_args!("using {} ({}, {}){why}", caps.id, caps.name, caps.path));
}
