//! `quantmill draw`

use std::io::Write;
use std::num::NonZeroU16;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use quantmill::internal::engine::Error;
use quantmill::internal::engine::drawing::{DrawProgress, DrawRequest, to_rgb};
use quantmill::internal::files::Space;
use quantmill::internal::pictures::encode;
use serde_json::json;

use super::vae::{ArrayFormat, ArrayMetadata, OutputFormat, Size};
use crate::adaptations::Lora;
use crate::destination::{Destination, with_suffix};
use crate::diffusion::{DiffusionFlags, short_name};
use crate::output::Progress;
use crate::{Common, WrongUsage, picture};

const BAR_WIDTH: usize = 24;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quantmill draw black-forest-labs/FLUX.2-klein-4B -p \"A lighthouse at dusk\" -o out.png
  quantmill draw black-forest-labs/FLUX.2-klein-4B --reference cat.jpg -p \"In a red hat\" -o hat.png
  quantmill draw z_image_turbo-Q8_0.gguf --text-encoder Qwen3-4B-Q8_0.gguf --vae ae.safetensors \\
      -p \"A fox\" -n 4 -o fox.png")]
pub struct Args {
    /// FLUX.2-klein or Z-Image: a diffusers folder, a hub id, or a transformer's file
    model: String,
    /// What to draw
    #[arg(short, long, value_name = "TEXT")]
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
    #[arg(long, value_name = "TEXT")]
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
    let is_latents = args.output.extension().is_some_and(|ending| ending == "safetensors");
    let format = (!is_latents).then(|| OutputFormat::of(&args.output)).transpose()?;
    let request = args.request()?;
    let loras = args.lora.iter().map(Lora::for_diffusion).collect::<Result<Vec<_>>>()?;
    let planner = args.parts.open(&args.model, &loras, common)?;
    let job = planner.plan(&request).map_err(|error| match error {
        Error::Request(problem) => WrongUsage(problem).into(),
        other => anyhow::Error::from(other),
    })?;
    let destinations =
        args.destinations(planner.model.paths.iter().chain(loras.iter().map(|it| &it.0)))?;

    let mut pipeline = common.pipeline(&planner, &job)?;
    let line = Progress::new();
    let show = |label: &str, progress| {
        let (done, text) = match progress {
            DrawProgress::Loading(part, done) => (done, format!("loading the {part}")),
            DrawProgress::Denoising(step, steps) => {
                (step as f32 / steps as f32, format!("{label}step {step} of {steps}"))
            }
        };
        let bar = "#".repeat((done * BAR_WIDTH as f32) as usize);
        line.set(format_args!("[{bar:<BAR_WIDTH$}] {text}"));
        ControlFlow::Continue(())
    };
    let conditioning = pipeline.condition(&job, &mut |progress| show("", progress))?;
    let first_seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    for (destination, index) in destinations.iter().zip(0..) {
        let (start, seed) = (Instant::now(), first_seed.wrapping_add(index));
        let label = format!("picture {} of {}, ", index + 1, args.count);
        let latents = pipeline.denoise(&conditioning, seed, &mut |it| show(&label, it))?;
        match format {
            Some(OutputFormat::Image(encoding)) => {
                let settings = job.settings(seed, short_name(&args.model));
                let file =
                    encode(&to_rgb(&pipeline.decode(&latents)?)?, encoding, Some(&settings))?;
                destination.write(|out| Ok(out.write_all(&file)?))?;
            }
            Some(floats) => floats.write(destination, &pipeline.decode(&latents)?)?,
            None => {
                let space = &planner.model.space;
                let space = Some(Space::Scaled { scale: space.scale, shift: space.shift });
                let metadata = ArrayMetadata { size: None, space };
                ArrayFormat::Safetensors.write(destination, &latents, metadata)?;
            }
        }
        line.set("");
        let ([width, height], path) = (job.size, destination.path.display());
        let seconds = start.elapsed().as_secs_f64();
        common.output.result(
            format_args!("{path}: {width}x{height}, seed {seed}, {seconds:.2} s"),
            json!({
                "output": path.to_string(),
                "width": width,
                "height": height,
                "seed": seed,
                "steps": job.steps,
                "seconds": seconds,
            }),
        )?;
    }
    Ok(())
}

impl Args {
    fn request(&self) -> Result<DrawRequest> {
        let open = |path: &Option<PathBuf>| path.as_deref().map(picture::open).transpose();
        Ok(DrawRequest {
            prompt: self.prompt.clone(),
            negative_prompt: self.negative_prompt.clone(),
            size: self.size.map(|size| [size.width, size.height]),
            steps: self.steps,
            guidance: self.guidance,
            shift: self.shift,
            references: self.reference.iter().map(|it| picture::open(it)).collect::<Result<_>>()?,
            image: open(&self.image)?,
            strength: self.strength,
            mask: open(&self.mask)?,
        })
    }

    /// One for each picture. All are checked before any work is done.
    fn destinations<'a>(
        &'a self,
        models: impl Iterator<Item = &'a PathBuf>,
    ) -> Result<Vec<Destination>> {
        let folder = self.output.parent().filter(|it| !it.as_os_str().is_empty());
        ensure!(
            folder.is_none_or(Path::is_dir),
            "cannot write {}: its folder does not exist",
            self.output.display()
        );
        let pictures = self.reference.iter().chain(&self.image).chain(&self.mask);
        let inputs = Vec::from_iter(models.chain(pictures).map(PathBuf::as_path));
        let paths = (1..=self.count.get()).map(|number| match self.count.get() {
            1 => self.output.clone(),
            _ => with_suffix(&self.output, &format!("-{number}")),
        });
        paths.map(|path| Destination::new(&path, inputs.iter().copied())).collect()
    }
}
