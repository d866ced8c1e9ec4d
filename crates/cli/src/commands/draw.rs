//! `quantmill draw`

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use quantmill::{Decoded, DrawOptions, Painter, Picture};
use serde_json::json;

use super::size::Size;
use crate::adaptations::Lora;
use crate::destination::{Destination, ending, with_suffix};
use crate::diffusion::DiffusionFlags;
use crate::{Common, as_usage, progress};

/// The ending of a file that gets the latents.
const LATENTS: &str = "safetensors";

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quantmill draw black-forest-labs/FLUX.2-klein-4B -p \"A lighthouse at dusk\" -o out.png
  quantmill draw black-forest-labs/FLUX.2-klein-4B --reference cat.jpg -p \"In a red hat\" -o hat.png
  quantmill draw z_image_turbo-Q8_0.gguf --text-encoder Qwen3-4B-Q8_0.gguf --vae ae.safetensors \\
      -p \"A fox\" -n 4 -o fox.png")]
pub struct Args {
    /// FLUX.2-klein or Z-Image: a diffusers folder, a hub id, or a transformer's file
    model: PathBuf,
    /// What to draw
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// The file to write: .png, .jpg or .webp; .npy for the decoder's floats; .safetensors for latents
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// In multiples of 16 [default: that of --image or the first --reference, or 1024x1024]
    #[arg(long, value_name = "WxH")]
    size: Option<Size>,
    /// Steps from pure noise [default: the model's]
    #[arg(long, value_name = "N")]
    steps: Option<usize>,
    /// Gives the noise of diffusers' CPU generator and of ComfyUI [default: a random one]
    #[arg(short, long, value_name = "N")]
    seed: Option<u64>,
    /// Pictures to draw, with successive seeds; their files are numbered from 1
    #[arg(short = 'n', long, value_name = "N", default_value = "1")]
    count: NonZeroU16,
    /// The scale of classifier-free guidance; 1 is none [default: the model's]
    #[arg(long, alias = "cfg-scale", value_name = "X")]
    guidance: Option<f32>,
    /// What guidance leads away from
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    negative_prompt: Option<String>,
    /// The shift of the noise schedule [default: the model's]
    #[arg(long, value_name = "X")]
    shift: Option<f32>,
    /// An image for klein to edit or to draw from; may be given several times
    #[arg(long, value_name = "PICTURE")]
    reference: Vec<PathBuf>,
    /// An image to start from, in place of pure noise
    #[arg(long, value_name = "PICTURE")]
    image: Option<PathBuf>,
    /// The fraction of the steps to take from --image [default: 0.6, or 1 with --mask]
    #[arg(long, value_name = "X", requires = "image")]
    strength: Option<f64>,
    /// Where --image may change: in the mask's transparent parts, or else in its white ones
    #[arg(long, value_name = "PICTURE", requires = "image")]
    mask: Option<PathBuf>,
    /// A LoRA's safetensors file or hub id; several add up
    #[arg(long, value_name = "PATH[:SCALE]", value_parser = Lora::parse)]
    lora: Vec<Lora>,
    #[command(flatten)]
    parts: DiffusionFlags,
}

pub fn main(args: &Args, common: &Common) -> Result<()> {
    let ending = ending(&args.output, &[Decoded::ENDINGS, &[LATENTS]].concat())?;
    let options = args.options()?;
    let parts =
        args.parts.options(args.lora.iter().map(Lora::for_diffusion).collect(), &common.load);
    let painter = Painter::load_with(&common.device.open_one()?, &args.model, &parts)?;
    let mut drawing = painter.prepare(&args.prompt, &options).map_err(as_usage)?;
    let destinations = args.destinations(&painter.files())?;
    drawing.load()?;

    let first_seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    for (destination, index) in destinations.iter().zip(0..) {
        let (start, seed) = (Instant::now(), first_seed.wrapping_add(index));
        destination.write_all(&match ending {
            LATENTS => drawing.latents(seed)?.to_file(ending)?,
            _ => drawing.picture(seed)?.to_file(ending)?,
        })?;
        let ([width, height], path) = (drawing.size(), destination.path.display());
        let seconds = start.elapsed().as_secs_f64();
        common.output.result(
            format_args!("{path}: {width}x{height}, seed {seed}, {seconds:.2} s"),
            json!({
                "output": path.to_string(),
                "width": width,
                "height": height,
                "seed": seed,
                "steps": drawing.steps(),
                "seconds": seconds,
            }),
        )?;
    }
    Ok(())
}

impl Args {
    fn options(&self) -> Result<DrawOptions> {
        let open = |path: &Option<PathBuf>| path.as_ref().map(Picture::open).transpose();
        let mut options = DrawOptions::default();
        (options.size, options.steps) = (self.size.map(|size| size.0), self.steps);
        (options.guidance, options.negative_prompt) = (self.guidance, self.negative_prompt.clone());
        (options.shift, options.strength) = (self.shift, self.strength);
        options.references = self.reference.iter().map(Picture::open).collect::<Result<_, _>>()?;
        (options.image, options.mask) = (open(&self.image)?, open(&self.mask)?);
        options.observer = progress::observer();
        Ok(options)
    }

    /// One for each picture. All are checked before any work is done.
    fn destinations(&self, model_files: &[PathBuf]) -> Result<Vec<Destination>> {
        let folder = self.output.parent().filter(|it| !it.as_os_str().is_empty());
        ensure!(
            folder.is_none_or(Path::is_dir),
            "cannot write {}: its folder does not exist",
            self.output.display()
        );
        let pictures = self.reference.iter().chain(&self.image).chain(&self.mask);
        let inputs = model_files.iter().chain(pictures);
        let paths = (1..=self.count.get()).map(|number| match self.count.get() {
            1 => self.output.clone(),
            _ => with_suffix(&self.output, &format!("-{number}")),
        });
        paths.map(|path| Destination::new(&path, inputs.clone())).collect()
    }
}
