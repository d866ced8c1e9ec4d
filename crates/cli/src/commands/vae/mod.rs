//! `quantmill vae`

mod arrays;
mod images;
mod space;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use quantmill::internal::engine::images::Runner;
use quantmill::internal::files::Space;
use quantmill::internal::graph::Device;
use quantmill::internal::models::autoencoder::{Autoencoder, Direction, Image, LatentSpace};
use serde_json::{Value, json};

use crate::destination::{Destination, with_suffix};
use crate::hub::{self, Need};
use crate::output::{Progress, note};
use crate::{Common, WrongUsage, autoencoder};
pub use arrays::{ArrayFormat, ArrayMetadata};
pub use images::{OutputFormat, Size};
use space::SpaceFlags;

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
    vae: String,
    /// The files to read
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// The file to write, whose ending gives its format; or a folder, for a file for each input
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The ending of the files in that folder [default: safetensors, or png]
    #[arg(long, value_name = "ENDING")]
    format: Option<String>,
    #[command(flatten)]
    space: SpaceFlags,
}

pub fn main(command: &Command, common: &Common) -> Result<()> {
    let (Command::Encode { args, .. } | Command::Decode { args, .. } | Command::Roundtrip(args)) =
        command;
    let is_encoding = matches!(command, Command::Encode { .. });
    let outputs = args.outputs(if is_encoding { "safetensors" } else { "png" })?;
    if is_encoding {
        ArrayFormat::of(&outputs[0]).map(drop)
    } else {
        OutputFormat::of(&outputs[0]).map(drop)
    }?;
    let path = hub::resolve(&args.vae, Need::Autoencoder)?;
    let mut session = Session::new(&path, command, args, common)?;
    let line = Progress::new();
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
    /// The file to write for each input.
    fn outputs(&self, default_ending: &str) -> Result<Vec<PathBuf>> {
        let names_folder = self.output.to_string_lossy().ends_with(std::path::is_separator);
        if self.inputs.len() == 1 && !names_folder && self.format.is_none() {
            return Ok(vec![self.output.clone()]);
        }
        ensure!(
            names_folder || self.output.is_dir(),
            WrongUsage("with several inputs or --format, -o is a folder; end it with /".into())
        );
        let ending = self.format.as_deref().unwrap_or(default_ending);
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
        Ok(outputs)
    }
}

/// An autoencoder, and its device once that is needed. The encoder and the decoder are never loaded
/// together.
struct Session<'a> {
    path: &'a Path,
    model: Autoencoder,
    directions: &'static [Direction],
    args: &'a Args,
    common: &'a Common,
    device: Option<Arc<dyn Device>>,
    loaded: Option<(Direction, Runner)>,
    /// The space of the last file of latents, and what that file said about it.
    space: Option<(Option<Space>, LatentSpace)>,
    /// The files that are read, and those that have been written. Neither may be replaced.
    inputs: HashSet<PathBuf>,
    written: HashSet<PathBuf>,
}

impl<'a> Session<'a> {
    fn new(path: &'a Path, command: &Command, args: &'a Args, common: &'a Common) -> Result<Self> {
        let directions: &[_] = match command {
            Command::Encode { .. } => &[Direction::Encode],
            Command::Decode { .. } => &[Direction::Decode],
            Command::Roundtrip(_) => &[Direction::Encode, Direction::Decode],
        };
        let inputs = args.inputs.iter().flat_map(fs::canonicalize).collect();
        let (model, (device, loaded, space, written)) =
            (autoencoder::read(path)?, Default::default());
        Ok(Self { path, model, directions, args, common, device, loaded, space, inputs, written })
    }

    fn encode(&mut self, input: &Path, output: &Path, variance: bool) -> Result<Written> {
        let (format, pixels) = (ArrayFormat::of(output)?, images::read(input)?);
        let destination = self.destination(input, output)?;
        let variance = variance.then(|| self.destination(input, &with_suffix(output, ".variance")));
        let variance = variance.transpose()?;
        let fixed = (format == ArrayFormat::ComfyUi).then_some(Space::ComfyUi);
        let space = self.space_of(fixed)?;
        let input = self.model.prepare(&pixels, space.patch)?;
        let (size, padded) = (Size::of(&pixels), Size::of(&input));
        if padded != size {
            self.tell(format_args!(
                "padded {size} to {padded}; `decode --size {size}` crops it back"
            ));
        }
        let moments = self.run(Direction::Encode, input)?;
        let latents = space.latents_of(&moments)?;
        let recorded = fixed.or(Some(self.args.space.to_record(&space)));
        let metadata = ArrayMetadata { size: Some(size), space: recorded };
        format.write(&destination, &latents, metadata)?;
        if let Some(destination) = variance {
            format.write(&destination, &space.variance_of(&moments)?, metadata)?;
        }
        let shape = [1, latents.shape.channels, latents.shape.height, latents.shape.width];
        let [scale, shift] = [space.scale, space.shift].map(decimal);
        let json = json!({ "shape": shape, "scale": scale, "shift": shift });
        Ok(Written { path: output.into(), text: format!("{shape:?}, the posterior's mean"), json })
    }

    fn decode(&mut self, input: &Path, output: &Path, size: Option<Size>) -> Result<Vec<Written>> {
        let format = OutputFormat::of(output)?;
        let (batch, metadata) = ArrayFormat::of(input)?.read(input)?;
        self.model.check(Direction::Decode)?;
        let mut results = vec![];
        for (latents, number) in batch.iter().zip(1..) {
            let numbered = (batch.len() > 1).then(|| with_suffix(output, &format!("-{number}")));
            let destination = self.destination(input, numbered.as_deref().unwrap_or(output))?;
            let space = self.space_of(metadata.space)?;
            let (latents, factor) = (space.decoder_input(latents)?, self.model.factor);
            let whole =
                Size { width: latents.shape.width * factor, height: latents.shape.height * factor };
            let size = size.or(metadata.size).unwrap_or(whole);
            let within = size.width <= whole.width && size.height <= whole.height;
            ensure!(
                within,
                "these latents make an image of {whole}, which cannot be cropped to {size}"
            );

            format.write(&destination, &size.crop(&self.run(Direction::Decode, latents)?)?)?;
            let [scale, shift] = [space.scale, space.shift].map(decimal);
            let json = json!({ "width": size.width, "height": size.height, "scale": scale, "shift": shift });
            results.push(Written { path: destination.path, text: size.to_string(), json });
        }
        Ok(results)
    }

    fn roundtrip(&mut self, input: &Path, output: &Path) -> Result<Written> {
        let (format, pixels) = (OutputFormat::of(output)?, images::read(input)?);
        let destination = self.destination(input, output)?;
        let (space, size) = (self.args.space.of_round_trip(&self.model)?, Size::of(&pixels));
        let moments = self.run(Direction::Encode, self.model.prepare(&pixels, space.patch)?)?;
        let latents = space.decoder_input(&space.latents_of(&moments)?)?;
        let decoded = size.crop(&self.run(Direction::Decode, latents)?)?;
        format.write(&destination, &decoded)?;

        let squares = (decoded.values.iter().zip(&pixels.values))
            .map(|(&found, &given)| f64::from(images::brightness(found) - given).powi(2));
        let psnr = -10.0 * (squares.sum::<f64>() / pixels.values.len() as f64).log10();
        let json = json!({ "width": size.width, "height": size.height, "psnr": psnr });
        Ok(Written { path: output.into(), text: format!("{size}, PSNR {psnr:.2} dB"), json })
    }

    fn destination(&mut self, input: &Path, output: &Path) -> Result<Destination> {
        let destination = Destination::new(output, [self.path, input])?;
        let is_input = output.canonicalize().is_ok_and(|path| self.inputs.contains(&path));
        ensure!(
            !is_input && self.written.insert(output.into()),
            "{} is another input, or another input's result",
            output.display()
        );
        Ok(destination)
    }

    /// It is worked out, and printed, only when it changes.
    fn space_of(&mut self, recorded: Option<Space>) -> Result<LatentSpace> {
        let space = match self.space.take().filter(|(known, _)| *known == recorded) {
            Some((_, space)) => space,
            None => self.args.space.of_file(&self.model, recorded)?,
        };
        Ok(self.space.insert((recorded, space)).1.clone())
    }

    fn run(&mut self, direction: Direction, input: Image) -> Result<Image> {
        let open = || self.common.device_for_autoencoder(&self.model, self.directions);
        let device = self.device.clone().map_or_else(open, Ok)?;
        let device = self.device.insert(device);
        let kept = self.loaded.take().filter(|(loaded, _)| *loaded == direction).map(|it| it.1);
        let mut runner =
            kept.map_or_else(|| self.common.runner(&self.model, direction, device), Ok)?;
        if !runner.fits_whole(&self.model, input.shape)? {
            self.tell("the image does not fit on the device at once, so it goes in strips");
        }
        let start = Instant::now();
        let output = runner.run(&self.model, input)?;
        let done = if direction == Direction::Encode { "encoded" } else { "decoded" };
        self.tell(format_args!("{done} in {:.2} s", start.elapsed().as_secs_f64()));
        self.loaded = Some((direction, runner));
        Ok(output)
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

fn ending(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}
