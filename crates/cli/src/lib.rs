//! The `quantmill` command line. It is a library so that the Python wheel can hold it too.
//!
//! The commands are written on the public API of `quantmill`. Only `bench`, `check` and `serve` work
//! below it, through `quantmill::internal`.

mod adaptations;
mod commands;
mod destination;
mod device;
mod diffusion;
mod environment;
mod input;
mod kinds;
mod model;
mod output;
mod progress;
mod signals;

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use commands::{
    bench, check, completions, convert, devices, draw, embed, inspect, list, perplexity, pull, run,
    serve, tokenize, vae,
};
use device::DeviceFlags;
use model::LoadFlags;
use output::Output;
pub use {environment::device_options, output::show_warnings, progress::download_observer};

/// Runs quantised language models on CPUs and every GPU.
#[derive(Parser)]
#[command(
    name = "quantmill",
    version,
    after_help = "Examples:
  quantmill run HuggingFaceTB/SmolLM2-135M-Instruct -p \"What is the capital of France?\"
  quantmill serve model.gguf
  quantmill run --help"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    common: Common,
}

/// The flags that every command takes.
#[derive(clap::Args)]
#[command(next_help_heading = "Common options")]
struct Common {
    #[command(flatten)]
    device: DeviceFlags,
    #[command(flatten)]
    load: LoadFlags,
    #[command(flatten)]
    output: Output,
}

#[derive(Subcommand)]
enum Command {
    /// Complete a prompt, or chat
    Run(run::Args),
    /// Serve OpenAI's and Anthropic's APIs over HTTP
    Serve(serve::Args),
    /// Draw or edit a picture, with FLUX.2-klein or Z-Image
    Draw(draw::Args),
    /// Embed lines of text, or score them against a query
    Embed(embed::Args),
    /// Download a model from the Hugging Face hub
    Pull(pull::Args),
    /// List the models on this computer: the hub's cache, ollama's and LM Studio's
    List,
    /// Measure prefill and decode speed
    Bench(bench::Args),
    /// Measure how well a model predicts a text
    Perplexity(perplexity::Args),
    /// Show the token ids of a text or a chat
    Tokenize(tokenize::Args),
    /// Describe a model and the memory that it needs
    Inspect(inspect::Args),
    /// Write a model as GGUF or CMF, quantised
    Convert(convert::Args),
    /// Turn images into latents and back
    #[command(subcommand)]
    Vae(vae::Command),
    /// List the devices, and why any cannot be used
    Devices,
    /// Compare a device's kernels with the reference, or time them
    Check(check::Args),
    /// Print a script that completes commands and flags in a shell
    Completions(completions::Args),
}

/// Runs a command, and returns its exit status. `args` start with the name of the program. NVRTC is
/// also looked for under `nvrtc_roots`.
pub fn main(args: impl IntoIterator<Item = OsString>, nvrtc_roots: Vec<PathBuf>) -> u8 {
    let matches = Cli::command().get_matches_from(args);
    let Cli { command, mut common } =
        Cli::from_arg_matches(&matches).unwrap_or_else(|it| it.exit());
    common.device.nvrtc_roots = nvrtc_roots;
    common.device.limit_host_threads();
    output::show_warnings();
    let result = match command {
        Command::Run(args) => run::main(&args, &common),
        Command::Serve(args) => serve::main(&args, &common),
        Command::Draw(args) => draw::main(&args, &common),
        Command::Embed(args) => embed::main(&args, &common),
        Command::Pull(args) => pull::main(&args, &common),
        Command::List => list::main(&common),
        Command::Bench(args) => bench::main(&args, &common),
        Command::Perplexity(args) => perplexity::main(&args, &common),
        Command::Tokenize(args) => tokenize::main(&args, &common),
        Command::Inspect(args) => inspect::main(&args, &common),
        Command::Vae(command) => vae::main(&command, &common),
        Command::Convert(args) => convert::main(&args, &common),
        Command::Devices => devices::main(&common),
        Command::Check(args) => check::main(&args, &common),
        Command::Completions(args) => completions::main(&args),
    };
    let Err(error) = result else { return 0 };
    let io_kind = error.chain().find_map(|cause| cause.downcast_ref()).map(io::Error::kind);
    let advice = match io_kind {
        // A reader such as `head` has all that it wants.
        Some(io::ErrorKind::BrokenPipe) if error.chain().len() == 1 => return 0,
        Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => {
            "; free some space, or choose another disk (for downloads, with HF_HOME)"
        }
        _ => "",
    };
    let code = if error.is::<WrongUsage>() { 2 } else { 1 };
    let error = kinds::misuse(&matches).unwrap_or(error);
    output::note(format_args!("error: {error:#}{advice}"));
    code
}

/// Arguments that each parse, but do not go together.
#[derive(Debug)]
struct WrongUsage(String);

impl std::fmt::Display for WrongUsage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for WrongUsage {}

/// For a call of the library whose arguments are flags, so that a bad one is wrong usage.
fn as_usage(error: quantmill::Error) -> anyhow::Error {
    match error.kind() {
        quantmill::ErrorKind::Input => WrongUsage(error.to_string()).into(),
        _ => error.into(),
    }
}
