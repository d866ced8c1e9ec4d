//! `quantmill pull`

use anyhow::Result;
use serde_json::json;

use crate::{Common, progress};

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
        let path = quantmill::pull(id, &progress::observer())?.display().to_string();
        common.output.result(&path, json!({ "name": id, "path": path }))?;
    }
    Ok(())
}
