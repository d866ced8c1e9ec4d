//! `quantmill convert`

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use quantmill::{Conversion, ConvertOptions};
use serde_json::json;

use crate::adaptations::is_id;
use crate::destination::Destination;
use crate::model::ModelArg;
use crate::output::{Bytes, note};
use crate::{Common, WrongUsage, as_usage, progress};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quantmill convert path/to/checkpoint model.gguf --quant Q4_K_M
  quantmill convert path/to/checkpoint model.cmf --quant q8_2f --skill legal=path/to/fine-tune")]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The file to write: .gguf (F16, BF16, Q8_0, Q4_0, Q4_K_M, Q5_K_M, Q6_K) or .cmf (f16, q8_2f,
    /// q4tp)
    out: PathBuf,
    /// Also store the tensors in which a fine-tune differs, as a skill of a CMF file
    #[arg(long, value_name = "ID=CHECKPOINT", value_parser = skill)]
    skill: Vec<(String, PathBuf)>,
    /// Leave out the skills and task masks of a CMF source
    #[arg(long)]
    base_only: bool,
    /// Leave out vision and audio towers, and any other tensors that are not read
    #[arg(long)]
    decoder_only: bool,
}

fn skill(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (id, model) = text
        .split_once('=')
        .filter(|(id, _)| is_id(id))
        .ok_or("a skill is ID=CHECKPOINT, with letters, digits, _ and - in ID")?;
    Ok((id.into(), model.into()))
}

pub fn main(args: &Args, common: &Common) -> Result<()> {
    let out = &args.out;
    let types = Conversion::recipes_for(out).map_err(as_usage)?;
    let recipe = common.load.quant.filter(|recipe| types.contains(&recipe.to_string().as_str()));
    let recipe = recipe.ok_or_else(|| {
        WrongUsage(format!("for this file, give --quant as one of {}", types.join(", ")))
    })?;

    let mut options = ConvertOptions::default();
    (options.skills, options.observer) = (args.skill.clone(), progress::observer());
    (options.base_only, options.decoder_only) = (args.base_only, args.decoder_only);
    let conversion = Conversion::new(&args.model.model, out, recipe, &options).map_err(as_usage)?;
    let destination = Destination::new(out, &conversion.files())?;
    conversion.notes().iter().for_each(note);
    destination.write(|file| Ok(conversion.write(file)?))?;
    // Dropping the options' observer erases the progress line.
    drop(options);

    let bytes = Bytes(fs::metadata(out)?.len() as usize);
    let json =
        json!({ "output": out.to_string_lossy(), "quant": recipe.to_string(), "bytes": bytes.0 });
    Ok(common.output.result(format_args!("{}: {bytes} in {recipe}", out.display()), json)?)
}
