//! What is asked of a diffusion model, and the checked job that follows from it.

use std::sync::Arc;

use quantmill_graph::ImageShape;
use quantmill_models::autoencoder::Image;
use quantmill_models::diffusion::{DiffusionModel, MAX_TEXT_ROWS};
use quantmill_pictures::image::imageops::FilterType::Lanczos3;
use quantmill_pictures::image::{DynamicImage, GenericImageView, GrayImage};
use quantmill_pictures::over_white;
use quantmill_text::Tokenizer;

use super::sampler::{pack, schedule};
use crate::{Error, Result};

const DEFAULT_SIDE: usize = 1024;
/// A reference is shrunk to this area, and so is the size that an image implies.
const MAX_GIVEN_PIXELS: f64 = (DEFAULT_SIDE * DEFAULT_SIDE) as f64;
const MAX_SIDE: usize = 8192;
const MAX_STEPS: usize = 1000;
const MAX_REFERENCES: usize = 16;
const DEFAULT_STRENGTH: f64 = 0.6;
const PADDING: &str = "<|endoftext|>";

/// One picture. What is left open gets the model's default.
#[derive(Clone, Debug, Default)]
pub struct DrawRequest {
    /// What to draw.
    pub prompt: String,
    /// What guidance leads away from.
    pub negative_prompt: Option<String>,
    /// The width and the height. By default, those of the first image that is given.
    pub size: Option<[usize; 2]>,
    /// Euler steps from pure noise.
    pub steps: Option<usize>,
    /// The scale of classifier-free guidance. At 1 there is none.
    pub guidance: Option<f32>,
    /// The shift of the noise schedule.
    pub shift: Option<f32>,
    /// Images that the model sees beside the prompt.
    pub references: Vec<DynamicImage>,
    /// An image to start from, in place of pure noise. A model that takes references sees it too.
    pub image: Option<DynamicImage>,
    /// The fraction of the steps that are taken from that image.
    pub strength: Option<f64>,
    /// Where that image may change: in the mask's transparent parts or, if it has none, its white ones.
    pub mask: Option<DynamicImage>,
}

/// A diffusion model with its tokenizer, which turns requests into jobs and needs no device.
#[derive(Clone)]
pub struct Planner {
    /// The model.
    pub model: Arc<DiffusionModel>,
    pub(super) tokenizer: Arc<Tokenizer>,
}

/// A request that has been checked, with nothing left open.
pub struct DrawJob {
    /// The width and the height.
    pub size: [usize; 2],
    /// Euler steps from pure noise.
    pub steps: usize,
    /// The scale of guidance.
    pub guidance: f32,
    /// The noise level before each step that is taken, and 0.
    pub(super) sigmas: Vec<f32>,
    /// The prompt, then the negative one if there is guidance.
    pub(super) prompts: Vec<Prompt>,
    /// The picture's `[height, width]` in patches, then each reference's.
    pub(super) grids: Vec<[usize; 2]>,
    pub(super) image: Option<Image>,
    pub(super) references: Vec<Image>,
    pub(super) mask: Option<Vec<f32>>,
    /// The prompts, and the settings that do not stand in the other fields.
    description: [String; 2],
}

/// The tokens of a prompt, of which those after the first `real` are padding.
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub real: usize,
}

impl Planner {
    /// Checks that `tokenizer` is Qwen's.
    pub fn new(model: DiffusionModel, tokenizer: Tokenizer) -> Result<Self> {
        for token in ["<|im_start|>", "<|im_end|>", PADDING] {
            let is_known = tokenizer.encode(token)?.len() == 1;
            require(is_known, || format!("the tokenizer lacks `{token}`, so it is not Qwen3's"))?;
        }
        Ok(Self { model: Arc::new(model), tokenizer: Arc::new(tokenizer) })
    }

    /// Checks a request, tokenises its prompts and resizes its images.
    pub fn plan(&self, request: &DrawRequest) -> Result<DrawJob> {
        self.check_images(request)?;
        let (model, unit) = (&self.model, self.model.patch_pixels());
        let first = request.image.iter().chain(&request.references).next();
        let implied = first.map(|image| shrunk_size(image).map(|side| side / unit * unit));
        let size @ [width, height] = request.size.or(implied).unwrap_or([DEFAULT_SIDE; 2]);
        require(size.iter().all(|it| it % unit == 0 && (unit..=MAX_SIDE).contains(it)), || {
            format!("the sides of {width}x{height} must be multiples of {unit}, up to {MAX_SIDE}")
        })?;

        let steps = request.steps.unwrap_or(model.sampling.steps);
        let guidance = request.guidance.unwrap_or(model.sampling.guidance);
        let shift = request.shift.or(model.sampling.shift);
        let is_partial = request.image.is_some() && request.mask.is_none();
        let strength = request.strength.unwrap_or(if is_partial { DEFAULT_STRENGTH } else { 1.0 });
        let negative = request.negative_prompt.as_deref().unwrap_or("");
        for (holds, problem) in [
            ((1..=MAX_STEPS).contains(&steps), "the steps must be from 1 to 1000"),
            ((1.0..=100.0).contains(&guidance), "guidance must be from 1, which is none, to 100"),
            (
                shift.is_none_or(|it| it > 0.0 && it <= 100.0),
                "the shift must be above 0, up to 100",
            ),
            (strength > 0.0 && strength <= 1.0, "the strength must be above 0, up to 1"),
            (negative.is_empty() || guidance > 1.0, "a negative prompt needs guidance above 1"),
        ] {
            require(holds, || problem.into())?;
        }
        let texts = [&*request.prompt].into_iter().chain((guidance > 1.0).then_some(negative));
        let prompts = texts.map(|text| self.prompt(text)).collect::<Result<_>>()?;

        let filled = |image: &DynamicImage| match image.dimensions() {
            own if own == (width as u32, height as u32) => image.clone(),
            _ => image.resize_to_fill(width as u32, height as u32, Lanczos3),
        };
        let image = request.image.as_ref().map(|image| pixels(&filled(image)));
        let patch = model.transformer.facts().patch;
        let mask =
            request.mask.as_ref().map(|it| mask_rows(&filled(&changing(it).into()), unit, patch));
        let mask = mask.transpose()?;
        let seen = image.iter().filter(|_| model.takes_references);
        let references = Vec::from_iter(request.references.iter().map(|it| reference(it, unit)));
        let sizes = seen.chain(&references).map(|it| [it.shape.height, it.shape.width]);
        let grids = [[height, width]].into_iter().chain(sizes).map(|it| it.map(|side| side / unit));
        let skipped = ((steps as f64 - steps as f64 * strength) as usize).min(steps - 1);
        Ok(DrawJob {
            size,
            steps,
            guidance,
            sigmas: schedule(steps, shift, width * height / (unit * unit)).split_off(skipped),
            prompts,
            grids: grids.collect(),
            description: describe(request, strength),
            image,
            references,
            mask,
        })
    }

    fn check_images(&self, request: &DrawRequest) -> Result<()> {
        let DrawRequest { references, image, strength, mask, .. } = request;
        let (name, unit) = (self.model.transformer.facts().name, self.model.patch_pixels());
        require(references.is_empty() || self.model.takes_references, || {
            format!("this {name} takes no references; it can start from one image instead")
        })?;
        require(references.len() <= MAX_REFERENCES, || {
            format!("{} references are more than {MAX_REFERENCES}", references.len())
        })?;
        require(image.is_some() || (mask.is_none() && strength.is_none()), || {
            "a mask or a strength needs an image to start from".into()
        })?;
        if let Some((image, mask)) = image.as_ref().zip(mask.as_ref()) {
            let [(width, height), found] = [image, mask].map(GenericImageView::dimensions);
            require(found == (width, height), || {
                format!("the mask is {}x{}, but its image is {width}x{height}", found.0, found.1)
            })?;
        }
        image.iter().chain(references).try_for_each(|image| {
            let (width, height) = image.dimensions();
            let (short, long) = (width.min(height), width.max(height));
            require(short as usize >= unit && long <= 8 * short, || {
                format!("an image of {width}x{height} has a side under {unit}, or a ratio over 8")
            })
        })
    }

    /// A chat of one turn. diffusers would cut a long one short.
    fn prompt(&self, text: &str) -> Result<Prompt> {
        let facts = self.model.transformer.facts();
        let turn = format!("<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n");
        let mut tokens =
            self.tokenizer.encode_within(&(turn + facts.prompt_suffix), MAX_TEXT_ROWS)?;
        let real = tokens.len();
        require(real <= MAX_TEXT_ROWS, || {
            format!(
                "the prompt has {real} tokens with its template, and the limit is {MAX_TEXT_ROWS}"
            )
        })?;
        if facts.pads_prompt {
            tokens.resize(MAX_TEXT_ROWS, self.tokenizer.encode(PADDING)?[0]);
        }
        Ok(Prompt { tokens, real })
    }

    /// The rows of the longest pass of a job.
    pub fn rows(&self, job: &DrawJob) -> usize {
        let text = job.prompts.iter().map(|prompt| prompt.tokens.len()).max();
        self.model.transformer.rows(text.unwrap_or(0), &job.grids)
    }
}

impl DrawJob {
    /// The tokens of its prompt, with the template and without padding.
    pub fn prompt_tokens(&self) -> usize {
        self.prompts[0].real
    }

    /// The settings of one picture, in the form that Stable Diffusion's tools read from a PNG.
    pub fn settings(&self, seed: u64, model: &str) -> String {
        let Self { size: [width, height], steps, guidance, description: [prompts, more], .. } =
            self;
        format!(
            "{prompts}\nSteps: {steps}, CFG scale: {guidance}, Seed: {seed}, Size: {width}x{height}, \
             Model: {model}, RNG: cpu, Sampler: euler{more}, Version: quantmill {}",
            env!("CARGO_PKG_VERSION")
        )
    }
}

fn describe(request: &DrawRequest, strength: f64) -> [String; 2] {
    let negative = request.negative_prompt.as_ref().map(|it| format!("\nNegative prompt: {it}"));
    let more = [
        request.shift.map(|shift| format!(", Shift: {shift}")),
        request.image.as_ref().map(|_| format!(", Denoising strength: {strength}")),
    ];
    [request.prompt.clone() + &negative.unwrap_or_default(), more.into_iter().flatten().collect()]
}

fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Request(problem())) }
}

fn shrunk_size(image: &DynamicImage) -> [usize; 2] {
    let size = [image.width(), image.height()].map(f64::from);
    let scale = (MAX_GIVEN_PIXELS / (size[0] * size[1])).sqrt().min(1.0);
    size.map(|side| (side * scale) as usize)
}

/// Shrinks an image, and crops its middle to whole patches.
fn reference(image: &DynamicImage, unit: usize) -> Image {
    let ([width, height], unit) = (shrunk_size(image).map(|side| side as u32), unit as u32);
    let shrunk = (width < image.width()).then(|| image.resize_exact(width, height, Lanczos3));
    let (extra_x, extra_y) = (width % unit, height % unit);
    let whole = shrunk.as_ref().unwrap_or(image);
    pixels(&whole.crop_imm(extra_x / 2, extra_y / 2, width - extra_x, height - extra_y))
}

fn pixels(image: &DynamicImage) -> Image {
    let [height, width] = [image.height(), image.width()].map(|side| side as usize);
    Image { shape: ImageShape { height, width, channels: 3 }, values: over_white(image).into_raw() }
}

/// White where a mask allows a change. An editor may leave a few pixels of a black and white mask
/// slightly transparent, so alpha counts only if it selects something.
fn changing(mask: &DynamicImage) -> GrayImage {
    let transparency = |x, y| [!mask.get_pixel(x, y)[3]].into();
    let by_alpha = GrayImage::from_fn(mask.width(), mask.height(), transparency);
    if by_alpha.iter().any(|&level| is_selected(level)) { by_alpha } else { mask.to_luma8() }
}

fn is_selected(level: u8) -> bool {
    level > u8::MAX / 2
}

/// How white the mask is at each latent, in the order of the transformer's rows. As in diffusers, that
/// is the fraction of a row's four middle pixels or, where a row has several latents, the first pixel
/// of each.
fn mask_rows(mask: &DynamicImage, unit: usize, patch: usize) -> Result<Vec<f32>> {
    let side = unit / patch;
    let offsets = if patch == 1 { [(side / 2).saturating_sub(1), side / 2] } else { [0; 2] };
    let [height, width] = [mask.height(), mask.width()].map(|pixels| pixels as usize / side);
    let latents = Image::from_fn(ImageShape { height, width, channels: 1 }, |y, x, _| {
        let pixels = offsets
            .iter()
            .flat_map(|down| offsets.map(|right| (x * side + right, y * side + down)));
        let levels = pixels.map(|(x, y)| mask.get_pixel(x as u32, y as u32)[0]);
        levels.filter(|&level| is_selected(level)).count() as f32 / 4.0
    })?;
    require(latents.values.iter().any(|&fraction| fraction > 0.0), || {
        format!("the mask selects nothing: no patch of {side}x{side} is transparent or white")
    })?;
    Ok(pack(latents, patch)?.values)
}
