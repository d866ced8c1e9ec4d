//! The CPU back end against the oracle, and against its own promises.

mod conformance;
mod memory;
mod rounding;
mod steps;

use std::num::NonZeroUsize;
use std::sync::Arc;

use quantmill_cpu::Cpu;
use quantmill_graph::Device;

fn cpu(threads: usize) -> Cpu {
    Cpu::new(NonZeroUsize::new(threads)).unwrap()
}

/// The device on each path that this processor can run.
fn paths(threads: usize) -> Vec<Arc<dyn Device>> {
    let best = cpu(threads);
    let mut paths = best.lesser_paths().unwrap();
    paths.insert(0, Arc::new(best));
    paths
}
