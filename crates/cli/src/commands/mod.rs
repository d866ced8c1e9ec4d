//! One module for each command.

pub mod bench;
pub mod check;
pub mod convert;
pub mod devices;
pub mod inspect;
pub mod perplexity;
pub mod run;
pub mod serve;
pub mod tokenize;
pub mod vae;

use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};

fn read_file(path: &Path) -> Result<String> {
    std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

fn read_stdin() -> Result<String> {
    let mut text = String::new();
    io::stdin().read_to_string(&mut text).context("cannot read stdin")?;
    Ok(text)
}
