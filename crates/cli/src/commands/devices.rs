//! `quantmill devices`

use anyhow::Result;
use quantmill::backends::{self, Candidate};
use quantmill::internal::engine::Bytes;
use quantmill::internal::graph::{Device, Error};
use serde_json::{Value, json};

use crate::Common;

pub fn main(common: &Common) -> Result<()> {
    let options = common.device.options();
    for candidate in backends::candidates() {
        let (text, json) = match backends::open(candidate.id, &options) {
            Ok(device) => describe(candidate, device.as_ref()),
            Err(Error::Unavailable { reason, .. }) => explain(candidate, &reason),
            Err(error) => explain(candidate, &error.to_string()),
        };
        common.output.result(text, json)?;
    }
    Ok(())
}

fn describe(candidate: Candidate, device: &dyn Device) -> (String, Value) {
    let (caps, free) = (device.caps(), device.free_memory());
    let facts = [
        Some(format!("{} kernels", caps.path)),
        caps.memory_bytes.map(|bytes| format!("{} of memory", Bytes(bytes))),
        free.map(|bytes| format!("{} free", Bytes(bytes))),
        candidate.software.then(|| "software, so `auto` never takes it".into()),
    ];
    let facts: Vec<_> = facts.into_iter().flatten().collect();
    let json = json!({
        "id": caps.id,
        "name": caps.name,
        "available": true,
        "kernels": caps.path,
        "software": candidate.software,
        "memory_mib": caps.memory_bytes.map(|bytes| bytes >> 20),
        "free_mib": free.map(|bytes| bytes >> 20),
    });
    (format!("{:<8}{}: {}", caps.id, caps.name, facts.join(", ")), json)
}

fn explain(candidate: Candidate, reason: &str) -> (String, Value) {
    let id = candidate.id.to_string();
    let json = json!({ "id": id, "name": "not available", "available": false, "reason": reason });
    (format!("{id:<8}not available: {reason}"), json)
}
