//! `quantmill list`

use anyhow::Result;
use quantmill::{StoredModel, stored_models};
use serde_json::json;

use crate::Common;
use crate::output::{Bytes, note};

pub fn main(common: &Common) -> Result<()> {
    let models = stored_models();
    let Some(width) = models.iter().map(|it| it.name.chars().count()).max() else {
        note("there are no models here yet; `quantmill pull owner/name` downloads one");
        return Ok(());
    };
    common.output.text(format_args!("{:<width$}{:>12}  store", "name", "size"))?;
    for StoredModel { name, store, path, bytes, .. } in models {
        common.output.result(
            format_args!("{name:<width$}{:>12}  {store}", Bytes(bytes as usize)),
            json!({ "name": name, "store": store, "bytes": bytes, "path": path.to_string_lossy() }),
        )?;
    }
    Ok(())
}
