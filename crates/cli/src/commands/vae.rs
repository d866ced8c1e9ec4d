//! `quantmill vae`

use std::collections::HashSet;
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use quantmill::{Autoencoder, Decoded, LatentLayout, Latents, Picture, Space};
use serde_json::{Value, json};

use super::size::Size;
use crate::destination::{Destination, ending, with_suffix};
use crate::output::{StatusLine, note};
use crate::{Common, WrongUsage, as_usage};

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  quantmill vae roundtrip path/to/vae photo.jpg -o again.png
  quantmill vae encode path/to/vae photo.jpg -o latents.safetensors
  quantmill vae decode path/to/vae latents.safetensors -o again.png
  quantmill vae encode path/to/vae photos/*.jpg -o latents/")]
pub enum Command {
    /// Turn PNG, JPEG or WebP images into latents (.safetensors, .npy or ComfyUI's .latent)
    Encode {
        #[command(flatten)]
        args: Args,
        /// Also write the posterior's variance, to NAME.variance.ENDING
        #[arg(long)]
        variance: bool,
    },
    /// Turn latents into images (.png, .jpg, .webp, or .npy for the decoder's floats)
    Decode {
        #[command(flatten)]
        args: Args,
        /// Crop to this size [default: the size recorded in .safetensors latents, or no cropping]
        #[arg(long, value_name = "WxH")]
        size: Option<Size>,
    },
    /// Encode an image, decode it again, and print the PSNR
    Roundtrip(Args),
}

#[derive(clap::Args)]
pub struct Args {
    /// A diffusers folder, a safetensors file or a hub id
    vae: PathBuf,
    /// The files to read
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// The file to write, whose ending gives its format; or a folder, for a file for each input
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The ending of the files in that folder [default: safetensors, or png]
    #[arg(long, value_name = "ENDING")]
    format: Option<String>,
    /// Latents are in the autoencoder's own space: no scaling, shift or packing
    #[arg(long, conflicts_with_all = ["latent_scale", "latent_shift"])]
    raw: bool,
    /// Use this scale instead of the model's: latent = (z - shift) * scale
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    latent_scale: Option<f32>,
    /// Use this shift instead of the model's
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    latent_shift: Option<f32>,
}

pub fn main(command: &Command, common: &Common) -> Result<()> {
    let (Command::Encode { args, .. } | Command::Decode { args, .. } | Command::Roundtrip(args)) =
        command;
    let is_encoding = matches!(command, Command::Encode { .. });
    let (ending, outputs) = match is_encoding {
        true => args.outputs(Latents::ENDINGS, "safetensors")?,
        false => args.outputs(Decoded::ENDINGS, "png")?,
    };
    let mut session = Session::new(args, ending, common)?;
    let line = StatusLine::new();
    for ((input, output), done) in args.inputs.iter().zip(&outputs).zip(0..) {
        if outputs.len() > 1 {
            line.set(format_args!("{done} of {} files", outputs.len()));
        }
        let results = match *command {
            Command::Encode { variance, .. } => vec![session.encode(input, output, variance)?],
            Command::Decode { size, .. } => session.decode(input, output, size)?,
            Command::Roundtrip(_) => vec![session.roundtrip(input, output)?],
        };
        line.set("");
        for Written { path, text, mut json } in results {
            json["output"] = path.to_string_lossy().into();
            common.output.result(format_args!("{}: {text}", path.display()), json)?;
        }
    }
    Ok(())
}

/// A file that has been written, and what to print about it.
struct Written {
    path: PathBuf,
    text: String,
    json: Value,
}

impl Args {
    /// The ending of the outputs, which is one of those `known`, and the file for each input.
    fn outputs(
        &self,
        known: &[&'static str],
        default_ending: &str,
    ) -> Result<(&'static str, Vec<PathBuf>)> {
        let is_folder = self.output.is_dir()
            || self.output.to_string_lossy().ends_with(std::path::is_separator);
        if self.inputs.len() == 1 && !is_folder && self.format.is_none() {
            return Ok((ending(&self.output, known)?, vec![self.output.clone()]));
        }
        ensure!(
            is_folder,
            WrongUsage("with several inputs or --format, -o is a folder; end it with /".into())
        );
        let format = self.format.as_deref().unwrap_or(default_ending).trim_start_matches('.');
        let unknown = || WrongUsage(format!("--format must be one of {}", known.join(", ")));
        let ending =
            *known.iter().find(|it| it.eq_ignore_ascii_case(format)).ok_or_else(unknown)?;
        let output_of = |input: &PathBuf| {
            self.output.join(input.file_name().unwrap_or_default()).with_extension(ending)
        };
        let (outputs, mut seen) =
            (Vec::from_iter(self.inputs.iter().map(output_of)), HashSet::new());
        if let Some(twice) = outputs.iter().find(|&output| !seen.insert(output)) {
            bail!(WrongUsage(format!("two inputs would both be written to {}", twice.display())));
        }
        fs::create_dir_all(&self.output)
            .with_context(|| format!("cannot write {}", self.output.display()))?;
        Ok((ending, outputs))
    }
}

/// An autoencoder, and what its files so far have in common.
struct Session<'a> {
    model: Autoencoder,
    args: &'a Args,
    /// That of every output.
    ending: &'a str,
    /// That of the last latents.
    layout: Option<LatentLayout>,
    model_files: Vec<PathBuf>,
    /// The files that are read, and those that have been written. Neither may be replaced.
    inputs: HashSet<PathBuf>,
    written: HashSet<PathBuf>,
}

impl<'a> Session<'a> {
    fn new(args: &'a Args, ending: &'a str, common: &Common) -> Result<Self> {
        let mut options = common.load.for_autoencoder()?;
        (options.raw, options.scale, options.shift) =
            (args.raw, args.latent_scale, args.latent_shift);
        let model = Autoencoder::load_with(&common.device.open_one()?, &args.vae, &options)?;
        let (model_files, written) = (model.files(), HashSet::new());
        let inputs = args.inputs.iter().flat_map(fs::canonicalize).collect();
        Ok(Self { model, args, ending, layout: None, model_files, inputs, written })
    }

    fn encode(&mut self, input: &Path, output: &Path, with_variance: bool) -> Result<Written> {
        let (picture, destination) = (read_picture(input)?, self.destination(input, output)?);
        let second =
            with_variance.then(|| self.destination(input, &with_suffix(output, ".variance")));
        let second = second.transpose()?;
        let space = (self.ending == "latent").then_some(Space::ComfyUi);
        let layout = self.layout(space)?;
        let size = Size(picture.size());
        let padded = Size(size.0.map(|side| side.next_multiple_of(layout.pixels)));
        if padded != size {
            self.tell(format_args!(
                "padded {size} to {padded}; `decode --size {size}` crops it back"
            ));
        }
        let [mean, variance] = self.timed("encoded", || self.model.posterior(&picture, space))?;
        destination.write_all(&mean.to_file(self.ending)?)?;
        if let Some(destination) = second {
            destination.write_all(&variance.to_file(self.ending)?)?;
        }
        let shape = [&[1], &mean.shape[..]].concat();
        let [scale, shift] = [layout.scale, layout.shift].map(decimal);
        let json = json!({ "shape": shape, "scale": scale, "shift": shift });
        Ok(Written { path: output.into(), text: format!("{shape:?}, the posterior's mean"), json })
    }

    fn decode(&mut self, input: &Path, output: &Path, size: Option<Size>) -> Result<Vec<Written>> {
        ending(input, Latents::ENDINGS)?;
        let (batch, mut results) = (Latents::open(input)?, vec![]);
        let is_numbered = batch.len() > 1;
        for (mut latents, number) in batch.into_iter().zip(1..) {
            let numbered = is_numbered.then(|| with_suffix(output, &format!("-{number}")));
            let destination = self.destination(input, numbered.as_deref().unwrap_or(output))?;
            let layout = self.layout(latents.space)?;
            latents.size = size.map(|size| size.0).or(latents.size);
            let decoded = self.timed("decoded", || self.model.decode_floats(&latents))?;
            destination.write_all(&decoded.to_file(self.ending)?)?;
            let size @ Size([width, height]) = Size(decoded.size());
            let [scale, shift] = [layout.scale, layout.shift].map(decimal);
            let json = json!({ "width": width, "height": height, "scale": scale, "shift": shift });
            results.push(Written { path: destination.path, text: size.to_string(), json });
        }
        Ok(results)
    }

    fn roundtrip(&mut self, input: &Path, output: &Path) -> Result<Written> {
        let (picture, destination) = (read_picture(input)?, self.destination(input, output)?);
        let (decoded, psnr) =
            self.timed("encoded and decoded", || self.model.round_trip(&picture))?;
        destination.write_all(&decoded.to_file(self.ending)?)?;
        let size @ Size([width, height]) = Size(decoded.size());
        let json = json!({ "width": width, "height": height, "psnr": psnr });
        Ok(Written { path: output.into(), text: format!("{size}, PSNR {psnr:.2} dB"), json })
    }

    fn destination(&mut self, input: &Path, output: &Path) -> Result<Destination> {
        let destination = Destination::new(output, self.model_files.iter().chain([&input.into()]))?;
        let is_input = output.canonicalize().is_ok_and(|path| self.inputs.contains(&path));
        ensure!(
            !is_input && self.written.insert(output.into()),
            "{} is another input, or another input's result",
            output.display()
        );
        Ok(destination)
    }

    /// It is printed only when it changes.
    fn layout(&mut self, space: Option<Space>) -> Result<LatentLayout> {
        let layout = self.model.layout(space).map_err(as_usage)?;
        if self.layout.replace(layout.clone()).as_ref() != Some(&layout) {
            note(format_args!("latents: {layout}"));
        }
        Ok(layout)
    }

    fn timed<T>(&self, done: &str, work: impl FnOnce() -> quantmill::Result<T>) -> Result<T> {
        let start = Instant::now();
        let result = work().map_err(as_usage)?;
        self.tell(format_args!(
            "{done} in {:.2} s, loading included",
            start.elapsed().as_secs_f64()
        ));
        Ok(result)
    }

    /// A note about one image, which would be noise in a data set.
    fn tell(&self, text: impl Display) {
        if self.args.inputs.len() == 1 {
            note(text);
        }
    }
}

/// Converts through the decimal form, since a plain cast would print 0.3611 as 0.3610999882221222.
fn decimal(number: f32) -> f64 {
    number.to_string().parse().unwrap_or(number.into())
}

fn read_picture(path: &Path) -> Result<Picture> {
    let picture = Picture::open(path)?;
    if picture.has_transparency() {
        note("the image has transparent parts, which are laid over white");
    }
    Ok(picture)
}
