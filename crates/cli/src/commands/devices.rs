//! `quantmill devices`

use anyhow::Result;
use quantmill::Device;
use serde_json::{Value, json};

use crate::Common;
use crate::output::Bytes;

pub fn main(common: &Common) -> Result<()> {
    let options = common.device.options();
    for (id, device) in Device::each(&options) {
        let (text, json) = match device {
            Ok(device) => describe(&device),
            Err(reason) => explain(&id, &reason.to_string()),
        };
        common.output.result(text, json)?;
    }
    Ok(())
}

fn describe(device: &Device) -> (String, Value) {
    let (free, is_software) = (device.free_memory(), device.is_software());
    let facts = [
        Some(format!("{} kernels", device.kernels())),
        device.memory().map(|bytes| format!("{} of memory", Bytes(bytes))),
        free.map(|bytes| format!("{} free", Bytes(bytes))),
        is_software.then(|| "software, so `auto` never takes it".into()),
    ];
    let facts: Vec<_> = facts.into_iter().flatten().collect();
    let json = json!({
        "id": device.id(),
        "name": device.name(),
        "available": true,
        "kernels": device.kernels(),
        "software": is_software,
        "memory_mib": device.memory().map(|bytes| bytes >> 20),
        "free_mib": free.map(|bytes| bytes >> 20),
    });
    (format!("{:<8}{}: {}", device.id(), device.name(), facts.join(", ")), json)
}

fn explain(id: &str, reason: &str) -> (String, Value) {
    let json = json!({ "id": id, "name": "not available", "available": false, "reason": reason });
    (format!("{id:<8}not available: {reason}"), json)
}
