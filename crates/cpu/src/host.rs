//! The processor's name and the amount of memory, as Linux reports them. Other systems report
//! neither.

use std::fs::read_to_string;
use std::path::Path;

pub fn processor_name() -> String {
    let info = read_to_string("/proc/cpuinfo").unwrap_or_default();
    field(&info, "model name").unwrap_or(std::env::consts::ARCH).into()
}

/// All memory, or a container's share of it.
pub fn total_memory() -> Option<usize> {
    let limits = cgroups().into_iter().map(|cgroup| cgroup.limit);
    Some(limits.fold(meminfo("MemTotal")?, usize::min))
}

/// Memory that can be had without swapping, cached files included.
pub fn free_memory() -> Option<usize> {
    let room = |cgroup: CgroupMemory| cgroup.limit.saturating_sub(cgroup.used);
    Some(cgroups().into_iter().map(room).fold(meminfo("MemAvailable")?, usize::min))
}

fn meminfo(name: &str) -> Option<usize> {
    let info = read_to_string("/proc/meminfo").ok()?;
    field(&info, name)?.strip_suffix(" kB")?.parse::<usize>().ok()?.checked_mul(1024)
}

/// The value on the line `name: value` or `name value`.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    const SEPARATORS: [char; 3] = [':', ' ', '\t'];
    let mut rests = text.lines().filter_map(|line| line.strip_prefix(name));
    rests.find(|rest| rest.starts_with(SEPARATORS)).map(|rest| rest.trim_matches(SEPARATORS))
}

/// A control group with a memory limit.
#[derive(Debug, PartialEq)]
struct CgroupMemory {
    limit: usize,
    /// Bytes in use, without the page cache, which the system reclaims on demand.
    used: usize,
}

fn cgroups() -> Vec<CgroupMemory> {
    let membership = read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroups_of(&membership, |path| read_to_string(path).ok())
}

/// The groups that limit a process: its own and their ancestors, in either version of cgroups.
fn cgroups_of(membership: &str, read: impl Fn(&Path) -> Option<String>) -> Vec<CgroupMemory> {
    let versions = [
        ("::/", "/sys/fs/cgroup", "memory.max", "anon"),
        (":memory:/", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
    ];
    let mut cgroups = vec![];
    for (marker, root, limit, used) in versions {
        let groups = membership.lines().filter_map(|line| Some(line.split_once(marker)?.1));
        cgroups.extend(groups.flat_map(|own| Path::new(own).ancestors()).filter_map(|group| {
            let file = |name| read(&Path::new(root).join(group).join(name));
            let limit = file(limit)?.trim().parse().ok()?;
            Some(CgroupMemory { limit, used: field(&file("memory.stat")?, used)?.parse().ok()? })
        }));
    }
    cgroups
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_come_from_ancestors_too_and_ignore_cached_files() {
        let files = [
            ("/sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("/sys/fs/cgroup/pod/memory.max", "900\n"),
            ("/sys/fs/cgroup/pod/memory.stat", "anon_thp 7\nanon 100\nfile 700\n"),
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "500\n"),
            ("/sys/fs/cgroup/memory/memory.stat", "cache 300\ntotal_rss 20\n"),
        ];
        let read = |path: &Path| {
            files.iter().find(|file| Path::new(file.0) == path).map(|file| file.1.to_string())
        };
        for (membership, limit, used) in [("0::/pod/app\n", 900, 100), ("4:memory:/x\n", 500, 20)] {
            assert_eq!(cgroups_of(membership, read), [CgroupMemory { limit, used }]);
        }
    }
}
