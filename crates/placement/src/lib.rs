//! One model on several devices. Internal to quantmill: use the `quantmill` crate.
//!
//! A [`Plan`] gives each weight a [`Site`]. A [`Spread`] follows it, and is itself a device, so an
//! engine runs on it as on any other. It compiles a program in three passes:
//!
//! 1. `assign` gives each op a device.
//! 2. `segments` cuts each device's ops wherever a value must pass through the host.
//! 3. `schedule` orders the segments, so that the devices work at once where they can.

#![forbid(unsafe_code)]

mod assign;
mod device;
mod executable;
mod pipeline;
mod plan;
mod schedule;
mod segments;
mod tensor;
mod trials;

pub use device::{Site, Spread, Streaming};
pub use executable::{least_streamed_tokens, small_step_limits};
pub use plan::{Needs, Plan, Role, Share, WeightSize, layer_of};
pub use trials::trials;
