//! `quantmill inspect`

use anyhow::Result;
use quantmill::{Inspection, ModelKind};

use crate::model::{ContextArg, ModelArg};
use crate::output::warn;
use crate::{Common, WrongUsage, kinds};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quantmill inspect model.gguf --ctx 8192
  quantmill inspect model.cmf --verify")]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// Read every tensor, and check its hash, and that its numbers or scales are finite
    #[arg(long)]
    verify: bool,
    /// The context to work out the memory for, such as 32k; 0 is the model's own [default: 4096, or the model's if that is less]
    #[arg(short, long, value_name = "N")]
    ctx: Option<ContextArg>,
}

pub fn main(args: &Args, common: &Common) -> Result<()> {
    let (model, mut options) = (&args.model.model, common.load.for_language());
    options.context = args.ctx.map(|it| it.0);
    let inspection = Inspection::open(model, &options.observer)?;
    // The formats come first, since they are of use even for a model that cannot be run.
    common.output.text(inspection.tensors())?;

    let kind = inspection.kind();
    let (device, no_device) =
        match (kind == Some(ModelKind::Language)).then(|| common.device.open()) {
            Some(Err(error)) if error.is::<WrongUsage>() => return Err(error),
            Some(Err(error)) => (None, Some(("placement", format!("none: {error}")))),
            opened => (opened.transpose()?, None),
        };
    let mut found = inspection.describe(device.as_ref(), &options, args.verify)?;
    // Dropping the options' observer erases the progress line.
    drop(options);
    warn(found.warnings);
    found.facts.extend(no_device);
    found.facts.extend(kind.and_then(|kind| Some(("use", kinds::usage(kind, model)?))));
    let lines = found.facts.iter().map(|(label, fact)| format!("\n{label:<14}{fact}"));
    Ok(common.output.result(String::from_iter(lines), found.json.parse()?)?)
}
