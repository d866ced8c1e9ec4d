//! Placements for conformance. Its models are too small to need one, so these are made up, to cut
//! them in every way that a plan can.

use std::sync::Arc;

use quantmill_graph::Device;

use crate::device::host_of;
use crate::{Site, Spread, Streaming, layer_of};

/// Spreads over these devices, each with the name of its placement as its family of kernels.
pub fn trials(devices: &[Arc<dyn Device>]) -> Vec<Arc<dyn Device>> {
    let (count, resident) = (devices.len(), Streaming::default());
    let in_turn = move |name: &str, count: usize| layer_of(name).unwrap_or(count - 1) % count;
    let layers = Spread::new(devices, resident, move |name, _| Site {
        holder: in_turn(name, count),
        owner: in_turn(name, count),
    });
    let mut spreads = vec![layers.with_path("layers in turn")];
    if let Some(host) = host_of(devices) {
        let streamed = |buffers, tokens| Streaming { buffers, least_tokens: Some(tokens) };
        for (path, streaming, experts_only) in [
            ("host weights", resident, false),
            ("streamed weights", streamed(2, 1), false),
            ("host experts", streamed(1, 40), true),
        ] {
            let spread = Spread::new(devices, streaming, move |name, shape| {
                let owner = in_turn(name, host);
                Site { holder: if experts_only && shape.stack == 1 { owner } else { host }, owner }
            });
            spreads.push(spread.with_path(path));
        }
    }
    spreads.into_iter().map(|spread| Arc::new(spread) as _).collect()
}
