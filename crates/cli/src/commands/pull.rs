//! `quantmill pull`

use anyhow::Result;
use serde_json::json;

use crate::Common;
use crate::hub::{self, Need};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quantmill pull HuggingFaceTB/SmolLM2-135M-Instruct
  quantmill pull owner/name:Q4_K_M")]
pub struct Args {
    /// Hub ids of models of any kind, or of adapters
    #[arg(required = true, value_name = "MODEL")]
    ids: Vec<String>,
}

pub fn main(args: &Args, common: &Common) -> Result<()> {
    for id in &args.ids {
        let path = hub::resolve(id, Need::Any)?;
        // `run` and `serve` would fetch these, so they are needed to work offline.
        if path.is_file() {
            hub::projectors_of(id);
            hub::drafters_of(id);
        }
        let path = path.display().to_string();
        common.output.result(&path, json!({ "name": id, "path": path }))?;
    }
    Ok(())
}
