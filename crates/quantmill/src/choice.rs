//! Which devices a model goes to: those of a list, or else the fastest that have room.

use quantmill_graph::Caps;

use crate::backends::{self, DeviceId};
use crate::device::Backend;
use crate::{Device, DeviceOptions, Error, Observer, Result};

/// Devices that were not chosen, each with the reason.
type PassedOver = Vec<(DeviceId, Error)>;

/// The devices that a model may go to, after the first.
#[derive(Clone)]
pub enum Others {
    Named(Vec<Backend>),
    /// They are opened if a model turns out to need them. Those before the first do not work.
    Auto {
        options: DeviceOptions,
        first: DeviceId,
        faster: PassedOver,
    },
}

/// One device, or several that share a model: `cuda:0,cuda:1,cpu`.
pub fn parse_list(text: &str) -> Result<Vec<DeviceId>> {
    let ids = text.split(',').map(|name| Ok(name.trim().parse()?)).collect::<Result<Vec<_>>>()?;
    let problem = if ids.len() > 1 && ids.contains(&DeviceId::Auto) {
        "`auto` stands alone"
    } else if ids[..ids.len() - 1].contains(&DeviceId::Cpu) {
        "`cpu` comes last, since it takes what the GPUs cannot hold"
    } else if (1..ids.len()).any(|index| ids[..index].contains(&ids[index])) {
        "a device is named twice"
    } else {
        return Ok(ids);
    };
    Err(Error::of_input(format!("in `{text}`, {problem}")))
}

/// Opens the fastest device that works.
pub fn fastest(options: &DeviceOptions) -> Result<Device> {
    let mut faster = vec![];
    let gpu = gpus().find_map(|id| {
        let opened = backends::open(id, options).map(|gpu| (id, gpu));
        opened.map_err(|error| faster.push((id, Error::of_opening(error)))).ok()
    });
    let (first, backend) = match gpu {
        Some(gpu) => gpu,
        None => (DeviceId::Cpu, backends::open(DeviceId::Cpu, options)?),
    };
    Ok(Device(backend, Others::Auto { options: options.clone(), first, faster }))
}

impl Device {
    /// What `serves` makes of the named devices, or else of the fastest for which it succeeds. Those
    /// are several only if the work `may_spread`. `observer` is told which they are, and why.
    pub(crate) fn choose<T>(
        &self,
        may_spread: bool,
        observer: &Observer,
        serves: impl Fn(&[Backend]) -> Result<T>,
        caps_of: impl Fn(&T) -> &Caps,
    ) -> Result<T> {
        let mut passed_over = vec![];
        let (chosen, why) = match &self.1 {
            Others::Named(_) if !may_spread => (serves(std::slice::from_ref(&self.0)), ""),
            Others::Named(_) => (serves(&self.named()), ""),
            Others::Auto { options, first, faster } => {
                passed_over.clone_from(faster);
                let open = |id| match id == *first {
                    true => Ok(self.0.clone()),
                    false => backends::open(id, options).map_err(Error::of_opening),
                };
                let lists = gpu_lists().skip_while(|ids| ids[..] != [*first]);
                let lists = lists.filter(|ids| may_spread || ids.len() == 1);
                let on_gpus = (*first != DeviceId::Cpu)
                    .then(|| first_served(lists, options, open, &serves, &mut passed_over));
                on_gpus.flatten().unwrap_or_else(|| {
                    (open(DeviceId::Cpu).and_then(|cpu| serves(&[cpu])), ", since no GPU can serve")
                })
            }
        };
        for (id, reason) in passed_over {
            observer.note(format_args!("not using {id}: {reason}"));
        }
        let chosen = chosen?;
        let Caps { id, name, path, .. } = caps_of(&chosen);
        observer.note(format_args!("using {id} ({name}, {path}){why}"));
        Ok(chosen)
    }

    /// The same for work that cannot be spread.
    pub(crate) fn choose_one(
        &self,
        observer: &Observer,
        has_room: impl Fn(&Backend) -> Result<()>,
    ) -> Result<Backend> {
        self.choose(false, observer, |it| has_room(&it[0]).map(|()| it[0].clone()), |it| it.caps())
    }

    /// The first device, and the others of its list.
    pub(crate) fn named(&self) -> Vec<Backend> {
        let others = if let Others::Named(others) = &self.1 { &others[..] } else { &[] };
        [std::slice::from_ref(&self.0), others].concat()
    }
}

/// The result for the first of `lists` that serves, and why it was taken.
fn first_served<T>(
    lists: impl Iterator<Item = Vec<DeviceId>>,
    options: &DeviceOptions,
    open: impl Fn(DeviceId) -> Result<Backend>,
    serves: impl Fn(&[Backend]) -> Result<T>,
    passed_over: &mut PassedOver,
) -> Option<(Result<T>, &'static str)> {
    // A GPU stays open while it may yet take a share, since opening it again would be slow.
    let mut opened = vec![];
    for ids in lists {
        let (served, why) = if let [id] = ids[..] {
            let gpu = open(id).inspect(|gpu| opened.push((id, gpu.clone())));
            (gpu.and_then(|gpu| serves(&[gpu])), ", the fastest device that works and fits")
        } else {
            let gpus = opened.iter().filter(|it| ids.contains(&it.0)).map(|it| it.1.clone());
            let gpus = Vec::from_iter(gpus);
            if gpus.is_empty() {
                continue;
            }
            let host = backends::open_host(options).map_err(Error::from);
            let served = host.and_then(|host| serves(&[gpus, vec![host]].concat()));
            (served, ", since no GPU can hold the model alone")
        };
        match served {
            Ok(chosen) => {
                passed_over
                    .retain(|(id, _)| !ids.contains(id) || opened.iter().all(|it| it.0 != *id));
                return Some((Ok(chosen), why));
            }
            Err(error) => passed_over.push((ids[0], error)),
        }
    }
    None
}

fn gpus() -> impl Iterator<Item = DeviceId> {
    backends::candidates().map(|it| it.id).take_while(|&id| id != DeviceId::Cpu)
}

/// The lists that `auto` tries in turn. Each GPU comes alone, and after the last of its peers, all
/// of those come together with the processor. A GPU that shares the host's memory has no such list.
fn gpu_lists() -> impl Iterator<Item = Vec<DeviceId>> {
    gpus().flat_map(|gpu| {
        let peers = Some(backends::peers(gpu)).filter(|peers| peers.last() == Some(&gpu));
        [vec![gpu]].into_iter().chain(peers.map(|peers| [peers, vec![DeviceId::Cpu]].concat()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_has_distinct_gpus_and_then_perhaps_the_processor() {
        let list = parse_list("cuda, wgpu:1,cpu").unwrap();
        assert_eq!(list, [DeviceId::Cuda(0), DeviceId::Wgpu(Some(1)), DeviceId::Cpu]);
        for (text, problem) in [
            ("cpu,cuda", "comes last"),
            ("cuda,cuda:0", "named twice"),
            ("auto,cpu", "stands alone"),
            ("cuda,", "`` is none of"),
        ] {
            let refusal = parse_list(text).unwrap_err().to_string();
            assert!(refusal.contains(problem), "{refusal}");
        }
    }

    /// Processors stand in for the cards, of which the second does not open.
    #[test]
    fn a_model_takes_the_first_list_that_serves_and_only_unused_cards_are_explained() {
        let ([first, broken, last], options) = ([0, 1, 2].map(DeviceId::Cuda), Default::default());
        let lists =
            [vec![first], vec![broken], vec![last], vec![first, broken, last, DeviceId::Cpu]];
        let open = |id| match id == broken {
            true => Err(Error::of_input("no driver")),
            false => Ok(backends::open_host(&options)?),
        };
        for (needed, served, explained) in [
            (1, Some(1), vec![]),
            (2, Some(3), vec![broken]),
            (4, None, vec![first, broken, last, first]),
        ] {
            let serves = |devices: &[Backend]| {
                Error::check_input(devices.len() >= needed, String::new).map(|()| devices.len())
            };
            let mut passed_over = vec![];
            let found =
                first_served(lists.clone().into_iter(), &options, open, serves, &mut passed_over);
            assert_eq!(found.map(|it| it.0.unwrap()), served);
            assert_eq!(Vec::from_iter(passed_over.iter().map(|it| it.0)), explained);
        }
    }
}
