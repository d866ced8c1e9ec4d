//! `quantmill completions`

use std::io::{self, Write};

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::Cli;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quantmill completions bash > ~/.local/share/bash-completion/completions/quantmill
  quantmill completions fish > ~/.config/fish/completions/quantmill.fish")]
pub struct Args {
    /// The shell that is to read them
    shell: Shell,
}

pub fn main(args: &Args) -> Result<()> {
    // The generator would panic on a closed pipe.
    let mut script = vec![];
    clap_complete::generate(args.shell, &mut Cli::command(), "quantmill", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
