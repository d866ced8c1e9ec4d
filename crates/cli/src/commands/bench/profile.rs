//! Where the time of a step goes.

use std::collections::BTreeMap;

use anyhow::Result;
use quantmill::internal::graph::KernelTime;
use serde_json::json;

use crate::output::Output;

/// The sums over the launches of one kernel.
#[derive(Default)]
struct Total {
    launches: f64,
    seconds: f64,
    idle_seconds: f64,
    bytes: f64,
    flops: f64,
}

impl Total {
    fn add(&mut self, launch: &KernelTime) {
        self.launches += 1.0;
        self.seconds += launch.seconds;
        self.idle_seconds += launch.idle_seconds;
        self.bytes += launch.bytes as f64;
        self.flops += launch.flops as f64;
    }
}

/// Reports the kernel launches averaged over `steps` steps, the costliest kernel first.
pub fn report(
    test: impl ToString,
    launches: &[KernelTime],
    steps: usize,
    output: Output,
) -> Result<()> {
    let (mut all, mut by_name) = (Total::default(), BTreeMap::<&str, Total>::new());
    for launch in launches {
        all.add(launch);
        by_name.entry(&launch.name).or_default().add(launch);
    }
    let mut rows: Vec<_> = by_name.iter().map(|(&name, total)| (name, total)).collect();
    rows.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
    rows.push(("whole step", &all));

    output.text("    count         µs    µs each   share     GB/s  TFLOP/s    idle µs  kernel")?;
    for (name, total) in rows {
        let count = total.launches / steps as f64;
        let [micros, idle] =
            [total.seconds, total.idle_seconds].map(|sum| 1e6 * sum / steps as f64);
        let share = total.seconds / (all.seconds + all.idle_seconds);
        let (gigabytes, teraflops) =
            (total.bytes / total.seconds / 1e9, total.flops / total.seconds / 1e12);
        output.result(
            format_args!(
                "{count:>9.0}{micros:>11.1}{:>11.1}{:>7.1}%{gigabytes:>9.1}{teraflops:>9.3}\
                 {idle:>11.1}  {name}",
                micros / count,
                100.0 * share
            ),
            json!({
                "profile": test.to_string(),
                "kernel": name,
                "count": count,
                "us": micros,
                "idle_us": idle,
                "share": share,
                "gb_per_s": gigabytes,
                "tflop_per_s": teraflops,
            }),
        )?;
    }
    Ok(output.text("")?)
}
