//! `quantmill bench`

mod drawing;
mod images;
mod profile;
mod tokens;
mod verification;
mod workload;

use std::num::NonZeroUsize;

use anyhow::{Result, bail};
use quantmill::internal::engine::drawing::DiffusionModel;
use quantmill::internal::graph::Device;
use quantmill::internal::models::autoencoder::{Autoencoder, AutoencoderFiles};
use quantmill::internal::{self, Need};

use super::draft_flags::DraftFlags;
use crate::adaptations::AdaptationFlags;
use crate::diffusion::DiffusionFlags;
use crate::model::ModelArg;
use crate::{Common, WrongUsage, environment, progress};
use drawing::DrawTest;
use images::ImageTest;
use workload::Workload;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quantmill bench model.gguf
  quantmill bench model.gguf pp512 tg64@8192 tg32x8 --device cuda
  quantmill bench path/to/vae decode1024")]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    adaptations: AdaptationFlags,
    /// pp512 reads a prompt and tg128 generates; tg64@8192 after a context; tg32x8 for 8 sequences;
    /// tg64+3 for steps that verify 3 drafts; decode1024 and encode1024 for an autoencoder;
    /// step1024 and draw1024 for a diffusion model [default: pp512 tg128, or the model's two]
    #[arg(value_name = "TEST", value_parser = test)]
    tests: Vec<Test>,
    /// Timed runs of each test, after one to warm up
    #[arg(short, long, value_name = "N", default_value = "3")]
    runs: NonZeroUsize,
    /// Also show where a step's time goes, kernel by kernel
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    drafts: DraftFlags,
    #[command(flatten)]
    parts: DiffusionFlags,
}

#[derive(Clone, Copy)]
enum Test {
    Tokens(Workload),
    Image(ImageTest),
    Draw(DrawTest),
}

fn test(name: &str) -> Result<Test, &'static str> {
    let test = Workload::parse(name).map(Test::Tokens).or(ImageTest::parse(name).map(Test::Image));
    test.or(DrawTest::parse(name).map(Test::Draw)).ok_or(
        "a test is ppN or tgN, with xSEQUENCES, +DRAFTS and @DEPTH if wanted; or decodeN or \
         encodeN; or stepN or drawN",
    )
}

pub fn main(args: &Args, common: &Common) -> Result<()> {
    let (mut workloads, mut image_tests, mut draw_tests) = (vec![], vec![], vec![]);
    for &test in &args.tests {
        match test {
            Test::Tokens(workload) => workloads.push(workload),
            Test::Image(test) => image_tests.push(test),
            Test::Draw(test) => draw_tests.push(test),
        }
    }
    let name = &args.model.model;
    match (&workloads[..], &image_tests[..]) {
        ([], []) if !draw_tests.is_empty() => drawing::main(&draw_tests, args, common),
        _ if !draw_tests.is_empty() => {
            bail!(WrongUsage("stepN and drawN go with no other kind of test".into()))
        }
        ([], []) if DiffusionModel::is_at(name) => drawing::main(&DrawTest::DEFAULTS, args, common),
        ([], []) if !args.adaptations.is_empty() => tokens::main(&Workload::DEFAULTS, args, common),
        ([], []) => match AutoencoderFiles::open(name) {
            Ok(files) => {
                let model = Autoencoder::read(files)?;
                images::main(&model, &ImageTest::defaults(&model), args, common)
            }
            Err(_) => tokens::main(&Workload::DEFAULTS, args, common),
        },
        (workloads, []) => tokens::main(workloads, args, common),
        ([], _) if !args.adaptations.is_empty() => {
            bail!(WrongUsage("an autoencoder takes no --skill or --lora".into()))
        }
        ([], tests) => {
            let path = internal::resolve(name, Need::Autoencoder, &progress::observer())?;
            images::main(&Autoencoder::read(AutoencoderFiles::open(&path)?)?, tests, args, common)
        }
        _ => bail!(WrongUsage("no model takes both token tests and image tests".into())),
    }
}

struct Timing {
    /// The time of the median run.
    seconds: f64,
    /// The slowest run minus the fastest, as a fraction of the median.
    spread: f64,
}

impl Timing {
    /// `run` returns the seconds that it took. It is called one extra time first, to warm up.
    fn of(runs: NonZeroUsize, mut run: impl FnMut() -> Result<f64>) -> Result<Self> {
        run()?;
        let mut times = (0..runs.get()).map(|_| run()).collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        let last = times.len() - 1;
        let seconds = times[last / 2].midpoint(times[last.div_ceil(2)]);
        Ok(Self { seconds, spread: (times[last] - times[0]) / seconds })
    }
}

/// The peak memory: on the CPU the process's, and on a GPU the drop in its free memory since it was
/// opened.
fn peak_bytes(device: &dyn Device, free_at_start: Option<usize>) -> Option<usize> {
    if device.caps().id == "cpu" {
        return environment::peak_resident_bytes();
    }
    Some(free_at_start?.saturating_sub(device.free_memory()?))
}
