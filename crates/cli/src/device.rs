//! Chooses the devices, and says why.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use quantmill::DeviceOptions;
use quantmill::backends::{self, DeviceId};
use quantmill::choice::{self, DeviceList};
use quantmill::internal::graph::{Caps, Device, Error};
use quantmill::internal::placement::Spread;

use crate::output::note;
use crate::{WrongUsage, environment};

#[derive(clap::Args)]
pub struct DeviceFlags {
    /// auto, cpu, cuda[:N], wgpu[:N], or a list to spread a model over, such as cuda,cpu
    #[arg(long, global = true, default_value = "auto")]
    device: DeviceList,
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

    pub fn is_list(&self) -> bool {
        self.device.0.len() > 1
    }

    pub fn names_only_gpus(&self) -> bool {
        self.device.0.iter().all(|id| !matches!(id, DeviceId::Auto | DeviceId::Cpu))
    }

    /// Opens the devices that were named, or else the fastest for which `serves` succeeds. Those
    /// are several only if the work `may_spread`.
    pub fn choose<T>(
        &self,
        may_spread: bool,
        serves: impl Fn(&[Arc<dyn Device>]) -> Result<T>,
    ) -> Result<Choice<T>> {
        let options = self.options();
        let attempt = |ids: &[DeviceId]| serves(&backends::open_all(ids, &options)?);
        if self.device.0 != [DeviceId::Auto] {
            return Ok(Choice { chosen: attempt(&self.device.0)?, why: "", passed_over: vec![] });
        }
        // A GPU stays open while it may yet take a share, since opening it again would be slow.
        let (mut gpus, mut passed_over) = (vec![], vec![]);
        for ids in choice::gpu_lists() {
            let (served, why) = if let [id] = ids[..] {
                let gpu = backends::open(id, &options).map_err(Into::into);
                let gpu = gpu.inspect(|gpu| gpus.push((id, Arc::clone(gpu))));
                (gpu.and_then(|gpu| serves(&[gpu])), ", the fastest device that works and fits")
            } else {
                let open = gpus.iter().filter(|(id, _)| may_spread && ids.contains(id));
                let mut devices = Vec::from_iter(open.map(|(_, gpu)| Arc::clone(gpu)));
                if devices.is_empty() {
                    continue;
                }
                devices.push(backends::open_host(&options)?);
                (serves(&devices), ", since no GPU can hold the model alone")
            };
            match served {
                Ok(chosen) => {
                    let is_used = |id| ids.contains(&id) && gpus.iter().any(|gpu| gpu.0 == id);
                    passed_over.retain(|&(id, _)| !is_used(id));
                    return Ok(Choice { chosen, why, passed_over });
                }
                Err(error) => passed_over.push((ids[0], reason(&error))),
            }
        }
        let (chosen, why) = (attempt(&[DeviceId::Cpu]), ", since no GPU can serve");
        let chosen = chosen.inspect_err(|_| tell_reasons(&passed_over))?;
        Ok(Choice { chosen, why, passed_over })
    }

    /// Opens one device, for work that cannot be spread, and says which.
    pub fn open(&self, serves: impl Fn(&Arc<dyn Device>) -> Result<()>) -> Result<Arc<dyn Device>> {
        ensure!(!self.is_list(), WrongUsage("only a language model takes several devices".into()));
        let choice = self.choose(false, |it| serves(&it[0]).map(|()| Arc::clone(&it[0])))?;
        choice.announce(choice.chosen.caps());
        Ok(choice.chosen)
    }

    /// Opens devices that stay with their families of kernels even if one of them fails.
    pub fn open_without_fallback(&self) -> Result<Vec<Arc<dyn Device>>> {
        let choice = self.choose(false, |devices| Ok(devices.to_vec()))?;
        choice.announce(&Spread::caps_of(&choice.chosen));
        let all = Vec::from_iter(choice.chosen.into_iter().map(|device| device.caps().clone()));
        let reopen = |caps: Caps| {
            let mut options = self.options();
            options.kernels = Some(caps.path);
            Ok(backends::open(caps.id.parse()?, &options)?)
        };
        all.into_iter().map(reopen).collect()
    }
}

/// What came of the devices that were chosen.
pub struct Choice<T> {
    pub chosen: T,
    why: &'static str,
    /// The faster devices, each with the reason why it was not chosen.
    passed_over: Vec<(DeviceId, String)>,
}

impl<T> Choice<T> {
    pub fn announce(&self, caps: &Caps) {
        tell_reasons(&self.passed_over);
        note(format_args!("using {} ({}, {}){}", caps.id, caps.name, caps.path, self.why));
    }
}

fn reason(error: &anyhow::Error) -> String {
    match error.downcast_ref() {
        Some(Error::Unavailable { reason, .. }) => reason.clone(),
        _ => error.to_string(),
    }
}

fn tell_reasons(passed_over: &[(DeviceId, String)]) {
    passed_over.iter().for_each(|(id, reason)| note(format_args!("not using {id}: {reason}")));
}
