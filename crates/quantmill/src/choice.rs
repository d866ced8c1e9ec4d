//! Lists of devices, and the order in which `auto` tries them. Internal: the command line shares it.

use std::str::FromStr;

use quantmill_graph::{Error, Result};

use crate::backends::{self, DeviceId};

/// One device, or several that share a model: `cuda:0,cuda:1,cpu`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceList(pub Vec<DeviceId>);

impl FromStr for DeviceList {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let ids = text.split(',').map(|name| name.trim().parse()).collect::<Result<Vec<_>>>()?;
        let problem = if ids.len() > 1 && ids.contains(&DeviceId::Auto) {
            "`auto` stands alone"
        } else if ids[..ids.len() - 1].contains(&DeviceId::Cpu) {
            "`cpu` comes last, since it takes what the GPUs cannot hold"
        } else if (1..ids.len()).any(|index| ids[..index].contains(&ids[index])) {
            "a device is named twice"
        } else {
            return Ok(Self(ids));
        };
        Err(Error::Input(format!("in `{text}`, {problem}")))
    }
}

/// The lists with a GPU that `auto` tries in turn. Each GPU comes alone, and after the last of its
/// peers, all of those come together with the processor.
pub fn gpu_lists() -> impl Iterator<Item = Vec<DeviceId>> {
    let gpus = backends::candidates().map(|it| it.id).take_while(|&id| id != DeviceId::Cpu);
    gpus.flat_map(|gpu| {
        let spread = Some(spread_with(gpu)).filter(|list| list.iter().nth_back(1) == Some(&gpu));
        [vec![gpu]].into_iter().chain(spread)
    })
}

/// What `auto` spreads a model over if `gpu` cannot hold it. This is empty for a GPU that shares the
/// host's memory, and so has nothing to gain.
pub fn spread_with(gpu: DeviceId) -> Vec<DeviceId> {
    let mut list = backends::peers(gpu);
    list.extend((!list.is_empty()).then_some(DeviceId::Cpu));
    list
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_has_distinct_gpus_and_then_perhaps_the_processor() {
        let list: DeviceList = "cuda, wgpu:1,cpu".parse().unwrap();
        assert_eq!(list.0, [DeviceId::Cuda(0), DeviceId::Wgpu(Some(1)), DeviceId::Cpu]);
        for (text, problem) in [
            ("cpu,cuda", "comes last"),
            ("cuda,cuda:0", "named twice"),
            ("auto,cpu", "stands alone"),
            ("cuda,", "`` is none of"),
        ] {
            let refusal = text.parse::<DeviceList>().unwrap_err().to_string();
            assert!(refusal.contains(problem), "{refusal}");
        }
    }
}
