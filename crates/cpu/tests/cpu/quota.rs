//! A container's CPU quota, as a process of its own sees it.

use std::io::Write;
use std::process::Command;

use quantmill_cpu::Cpu;

const TEST: &str = "quota::the_default_thread_count_keeps_within_a_containers_quota";

/// Set for the process that runs under the quota.
const CONFINED: &str = "QUANTMILL_TEST_CONFINED";

/// Shows a quota of one core, in both versions of cgroups, to its own mount namespace alone.
const ONE_CORE: &str = r#"
mount -t tmpfs none /sys/fs/cgroup
for own in $(cut -d: -f3 /proc/self/cgroup); do
  mkdir -p "/sys/fs/cgroup$own" "/sys/fs/cgroup/cpu$own"
  touch "/sys/fs/cgroup$own/cgroup.controllers"
  echo 100000 100000 >"/sys/fs/cgroup$own/cpu.max"
  echo 100000 >"/sys/fs/cgroup/cpu$own/cpu.cfs_quota_us"
  echo 100000 >"/sys/fs/cgroup/cpu$own/cpu.cfs_period_us"
done
exec "$@"
"#;

fn confined() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-ec", ONE_CORE, "sh"]).env(CONFINED, "1");
    command
}

#[test]
fn the_default_thread_count_keeps_within_a_containers_quota() {
    let threads = Cpu::new(None).unwrap().threads();
    if std::env::var_os(CONFINED).is_some() {
        return println!("[{threads} threads]");
    }
    if threads == 1 || !confined().arg("true").output().is_ok_and(|run| run.status.success()) {
        let _ = writeln!(std::io::stderr(), "SKIPPED: a quota needs two cores and `unshare`");
        return;
    }
    let own = std::env::current_exe().unwrap();
    let run = confined().arg(own).args(["--exact", TEST, "--nocapture"]).output().unwrap();
    assert!(String::from_utf8_lossy(&run.stdout).contains("[1 threads]"), "{run:?}");
}
