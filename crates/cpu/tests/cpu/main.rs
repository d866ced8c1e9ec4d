//! The CPU back end against the oracle, and against its own promises.

mod conformance;
mod memory;
#[cfg(target_os = "linux")]
mod quota;
mod rounding;
mod steps;

use std::num::NonZeroUsize;
use std::sync::Arc;

use quantmill_cpu::Cpu;
use quantmill_graph::Device;

fn cpu(threads: usize) -> Cpu {
    Cpu::new(NonZeroUsize::new(threads)).unwrap()
}

/// Whether QUANTMILL_TEST_ONLY_PATH is set. It skips the fallback paths, which suits a slow
/// emulator, and names the path that the processor must take.
fn only_path(cpu: &Cpu) -> bool {
    let required = std::env::var("QUANTMILL_TEST_ONLY_PATH");
    required.inspect(|path| assert_eq!(*path, cpu.caps().path)).is_ok()
}

/// The device on each path that this processor can run.
fn paths(threads: usize) -> Vec<Arc<dyn Device>> {
    let best = cpu(threads);
    let mut paths = if only_path(&best) { vec![] } else { best.fallback_paths().unwrap() };
    paths.insert(0, Arc::new(best));
    paths
}
