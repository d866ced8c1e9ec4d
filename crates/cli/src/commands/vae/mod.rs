//! `quantmill vae`

mod arrays;
mod images;
mod space;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use quantmill_files::Space;
use quantmill_graph::Device;
use quantmill_models::autoencoder::{Autoencoder, Direction, Image};
use serde_json::{Value, json};

use crate::destination::Destination;
use crate::hub::{self, Need};
use crate::output::note;
use crate::{Common, autoencoder};
pub use arrays::{ArrayFormat, ArrayMetadata};
pub use images::{OutputFormat, Size};
use space::SpaceFlags;

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  quantmill vae roundtrip path/to/vae photo.jpg -o again.png
  quantmill vae encode path/to/vae photo.jpg -o latents.safetensors
  quantmill vae decode path/to/vae latents.safetensors -o again.png")]
pub enum Command {
    /// Turn a PNG, JPEG or WebP image into latents (.safetensors, .npy or ComfyUI's .latent)
    Encode(Args),
    /// Turn latents into an image (.png, .jpg, .webp, or .npy for the decoder's floats)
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
    /// The file to read
    input: PathBuf,
    /// The file to write; its ending gives its format
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    space: SpaceFlags,
}

pub fn main(command: &Command, common: &Common) -> Result<()> {
    let (args, (text, mut json)) = match command {
        Command::Encode(args) => (args, encode(args, common)?),
        Command::Decode { args, size } => (args, decode(args, *size, common)?),
        Command::Roundtrip(args) => (args, roundtrip(args, common)?),
    };
    json["output"] = args.output.to_string_lossy().into();
    Ok(common.output.result(format_args!("{}: {text}", args.output.display()), json)?)
}

fn encode(args: &Args, common: &Common) -> Result<(String, Value)> {
    let format = ArrayFormat::of(&args.output)?;
    let (pixels, (model, destination)) = (images::read(&args.input)?, args.open()?);
    let fixed = (format == ArrayFormat::ComfyUi).then_some(Space::ComfyUi);
    let space = args.space.of_file(&model, fixed)?;
    let input = model.prepare(&pixels, space.patch)?;
    let (size, padded) = (Size::of(&pixels), Size::of(&input));
    if padded != size {
        note(format_args!("padded {size} to {padded}; `decode --size {size}` crops it back"));
    }
    let session = Session::new(&model, &[Direction::Encode], common)?;
    let latents = space.latents_of(&session.run(Direction::Encode, input)?)?;
    let metadata =
        ArrayMetadata { size: Some(size), space: fixed.or(Some(args.space.to_record(&space))) };
    format.write(&destination, &latents, metadata)?;
    let shape = [1, latents.shape.channels, latents.shape.height, latents.shape.width];
    let [scale, shift] = [space.scale, space.shift].map(decimal);
    let json = json!({ "shape": shape, "scale": scale, "shift": shift });
    Ok((format!("{shape:?}, the posterior's mean"), json))
}

fn decode(args: &Args, size: Option<Size>, common: &Common) -> Result<(String, Value)> {
    let format = OutputFormat::of(&args.output)?;
    let (latents, metadata) = ArrayFormat::of(&args.input)?.read(&args.input)?;
    let (model, destination) = args.open()?;
    model.check(Direction::Decode)?;
    let space = args.space.of_file(&model, metadata.space)?;
    let input = space.decoder_input(&latents)?;
    let whole =
        Size { width: input.shape.width * model.factor, height: input.shape.height * model.factor };
    let size = size.or(metadata.size).unwrap_or(whole);
    let within = size.width <= whole.width && size.height <= whole.height;
    ensure!(within, "these latents make an image of {whole}, which cannot be cropped to {size}");

    let decoded =
        Session::new(&model, &[Direction::Decode], common)?.run(Direction::Decode, input)?;
    format.write(&destination, &size.crop(&decoded)?)?;
    let [scale, shift] = [space.scale, space.shift].map(decimal);
    let json =
        json!({ "width": size.width, "height": size.height, "scale": scale, "shift": shift });
    Ok((size.to_string(), json))
}

fn roundtrip(args: &Args, common: &Common) -> Result<(String, Value)> {
    let format = OutputFormat::of(&args.output)?;
    let (pixels, (model, destination)) = (images::read(&args.input)?, args.open()?);
    let space = args.space.of_round_trip(&model)?;
    let session = Session::new(&model, &[Direction::Encode, Direction::Decode], common)?;
    let latents =
        space.latents_of(&session.run(Direction::Encode, model.prepare(&pixels, space.patch)?)?)?;
    let size = Size::of(&pixels);
    let decoded = size.crop(&session.run(Direction::Decode, space.decoder_input(&latents)?)?)?;
    format.write(&destination, &decoded)?;

    let squares = (decoded.values.iter().zip(&pixels.values))
        .map(|(&found, &given)| f64::from(images::brightness(found) - given).powi(2));
    let psnr = -10.0 * (squares.sum::<f64>() / pixels.values.len() as f64).log10();
    Ok((
        format!("{size}, PSNR {psnr:.2} dB"),
        json!({ "width": size.width, "height": size.height, "psnr": psnr }),
    ))
}

impl Args {
    fn open(&self) -> Result<(Autoencoder, Destination)> {
        let path = hub::resolve(&self.vae, Need::Autoencoder)?;
        let destination = Destination::new(&self.output, [&*path, &*self.input])?;
        Ok((autoencoder::read(&path)?, destination))
    }
}

/// An autoencoder and its device. The encoder and the decoder are never loaded together.
struct Session<'a> {
    model: &'a Autoencoder,
    device: Arc<dyn Device>,
    common: &'a Common,
}

impl<'a> Session<'a> {
    fn new(model: &'a Autoencoder, directions: &[Direction], common: &'a Common) -> Result<Self> {
        Ok(Self { model, device: common.device_for_autoencoder(model, directions)?, common })
    }

    fn run(&self, direction: Direction, input: Image) -> Result<Image> {
        let mut runner = self.common.runner(self.model, direction, &self.device)?;
        if !runner.fits_whole(self.model, input.shape)? {
            note("the image does not fit on the device at once, so it goes in strips");
        }
        let start = Instant::now();
        let output = runner.run(self.model, input)?;
        let done = if direction == Direction::Encode { "encoded" } else { "decoded" };
        note(format_args!("{done} in {:.2} s", start.elapsed().as_secs_f64()));
        Ok(output)
    }
}

/// Converts through the decimal form, since a plain cast would print 0.3611 as 0.3610999882221222.
fn decimal(number: f32) -> f64 {
    number.to_string().parse().unwrap_or(number.into())
}

fn ending(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}
