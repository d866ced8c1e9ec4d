//! Runs an autoencoder's network within a memory budget.
//!
//! If the whole network fits, it runs as one program with one upload and one download. Otherwise it
//! is split into stages, each the longest run of blocks that fits. Blocks that do not fit by
//! themselves run on strips of the image.

mod strips;
mod tiles;

use quantmill_graph::{
    Batch, Builder, Convolution, Executable, ImageOp, ImageShape, KernelTime, Limits, Op, Program,
    TensorSpec, Value, plan,
};
use quantmill_models::autoencoder::{Autoencoder, Block, Image, Network};
use rayon::prelude::*;

use crate::{Bytes, Error, Result};
use tiles::Tiling;

/// A network, and the device memory that it may use beside its weights.
pub struct Runner {
    network: Network,
    scratch_limit: usize,
    /// Whether to compute a large image again, rather than keep it on the host.
    recomputes: bool,
    /// The whole network as it was last compiled, with the shapes of its input and its output.
    whole: Option<([ImageShape; 2], Box<dyn Executable>)>,
}

/// Some of the network's blocks as a program with host input and output, and its output's shape.
struct Stage {
    program: Program,
    output: ImageShape,
}

/// A whole network between resident tensors, for timing.
pub struct ResidentNetwork {
    executable: Box<dyn Executable>,
    /// The steps that one image takes: several, if its tiles do not fit in one.
    batches: Vec<Batch>,
}

impl Runner {
    /// `allowed` is the most device memory to use, the weights included.
    pub fn new(network: Network, allowed: Option<usize>) -> Self {
        let left = allowed.map(|bytes| bytes.saturating_sub(network.weight_bytes));
        let scratch_limit =
            left.into_iter().chain(network.device.free_memory()).min().unwrap_or(usize::MAX);
        Self { recomputes: network.device.caps().is_discrete, network, scratch_limit, whole: None }
    }

    /// Sets the most device memory to use, the weights included.
    pub fn allow(&mut self, bytes: usize) {
        self.scratch_limit = bytes.saturating_sub(self.network.weight_bytes);
    }

    /// The memory, with the weights, in which an image of this size needs no strips.
    pub fn bytes_for_whole(&self, shape: ImageShape) -> Result<usize> {
        let scratch = self.scratch_bytes(&self.stage(&self.network.blocks, shape)?, 1)?;
        Ok(scratch.saturating_add(self.network.weight_bytes))
    }

    /// Runs the network on an image, in tiles if the model is defined on tiles. If all of it fits,
    /// it stays compiled for the next image of that size.
    pub fn run(&mut self, model: &Autoencoder, input: Image) -> Result<Image> {
        self.whole.take_if(|([compiled, _], _)| *compiled != input.shape);
        let output = match Tiling::of(model, input.shape) {
            Some(tiling) => tiling.join(&self.run_batched(tiling.cut(&input)?)?)?,
            None if self.whole.is_some() || self.fits_whole(model, input.shape)? => {
                self.run_whole(&input)?
            }
            None => self.run_bounded(input)?,
        };
        if output.is_finite() { Ok(output) } else { Err(Error::ImageNotFinite) }
    }

    /// Whether an image of this size stays on the device from the first block to the last.
    pub fn fits_whole(&self, model: &Autoencoder, shape: ImageShape) -> Result<bool> {
        let shape = Tiling::of(model, shape).map_or(shape, |tiling| tiling.tile);
        Ok(self.fits(&self.stage(&self.network.blocks, shape)?, 1))
    }

    /// The FLOPs of the convolutions and attention for an image of this size. An upsampling 3x3
    /// convolution counts as the four 2x2 filters that it is folded into.
    pub fn flops(&self, model: &Autoencoder, shape: ImageShape) -> Result<f64> {
        let (shape, count) =
            Tiling::of(model, shape).map_or((shape, 1), |it| (it.tile, it.count()));
        let program = self.stage(&self.network.blocks, shape)?.program;
        let products = program.ops().iter().map(|op| match op {
            Op::Image(ImageOp::Convolution(Convolution { filter, output, .. })) => {
                let taps = if filter.window.upsample { 4 } else { filter.window.size.pow(2) };
                program.image_shape(*output).elements() as f64
                    * (taps * filter.input_channels()) as f64
            }
            Op::Image(ImageOp::Attention { output, .. }) => {
                let shape = program.image_shape(*output);
                2.0 * shape.pixels() as f64 * shape.elements() as f64
            }
            _ => 0.0,
        });
        Ok(2.0 * count as f64 * products.sum::<f64>())
    }

    /// Compiles the network to read `input` from the device and to leave its result there.
    pub fn resident(&self, model: &Autoencoder, input: &Image) -> Result<ResidentNetwork> {
        let (device, blocks) = (&self.network.device, &self.network.blocks);
        let tiling = Tiling::of(model, input.shape);
        let images = tiling.map_or_else(|| Ok(vec![input.clone()]), |tiling| tiling.cut(input))?;
        let stage = self.stage(blocks, images[0].shape)?;
        let at_once = self.batch_size(&stage, images.len()).unwrap_or(1);

        let mut builder = Builder::new(self.network.precision);
        let tensor = device.upload(&concatenate(&images[..at_once]))?;
        let input = builder.image_tensor_input(&tensor, images[0].shape)?;
        let output = blocks.iter().try_fold(input, |x, block| block.build(&mut builder, x))?;
        builder
            .store(output, &device.alloc(TensorSpec::floats(at_once * stage.output.elements()))?)?;
        Ok(ResidentNetwork {
            executable: device.compile(&builder.finish(), Limits::images(at_once))?,
            batches: images.chunks(at_once).map(|some| Batch::of_images(some.len())).collect(),
        })
    }

    /// Runs images of one size, in batches as large as fit.
    fn run_batched(&self, images: Vec<Image>) -> Result<Vec<Image>> {
        let stage = self.stage(&self.network.blocks, images[0].shape)?;
        let Some(at_once) = self.batch_size(&stage, images.len()) else {
            return images.into_iter().map(|image| self.run_bounded(image)).collect();
        };
        let mut executable =
            self.network.device.compile(&stage.program, Limits::images(at_once))?;
        let mut results = vec![];
        for some in images.chunks(at_once) {
            executable.run(&Batch::of_images(some.len()), &[&concatenate(some)])?;
            let outputs = executable.floats(0).chunks(stage.output.elements());
            results
                .extend(outputs.map(|values| Image { shape: stage.output, values: values.into() }));
        }
        Ok(results)
    }

    fn run_whole(&mut self, input: &Image) -> Result<Image> {
        let compile = |network: &Network, stage: Stage| -> Result<_> {
            let executable = network.device.compile(&stage.program, Limits::images(1))?;
            Ok(([input.shape, stage.output], executable))
        };
        let whole = match self.whole.take() {
            Some(whole) => whole,
            None => compile(&self.network, self.stage(&self.network.blocks, input.shape)?)?,
        };
        let ([_, shape], executable) = self.whole.insert(whole);
        run_on(executable.as_mut(), input, *shape)
    }

    fn run_bounded(&self, mut image: Image) -> Result<Image> {
        let mut blocks = &self.network.blocks[..];
        while !blocks.is_empty() {
            let (count, output) = match self.longest_stage(blocks, image.shape)? {
                Some((count, stage)) => (count, self.run_once(&stage, &image)?),
                None => self.run_in_strips(blocks, &image)?,
            };
            (image, blocks) = (output, &blocks[count..]);
        }
        Ok(image)
    }

    /// The most of `blocks` that are best run as one program, with their count.
    fn longest_stage(&self, blocks: &[Block], shape: ImageShape) -> Result<Option<(usize, Stage)>> {
        for count in (1..=blocks.len()).rev() {
            let stage = self.stage(&blocks[..count], shape)?;
            // Strips upload their input once for each pass, so they start before it is upsampled.
            let feeds_strips = self.recomputes && count < blocks.len();
            if self.fits(&stage, 1) && !(feeds_strips && stage.output.height > shape.height) {
                return Ok(Some((count, stage)));
            }
        }
        Ok(None)
    }

    fn run_once(&self, stage: &Stage, input: &Image) -> Result<Image> {
        let mut executable = self.network.device.compile(&stage.program, Limits::images(1))?;
        run_on(executable.as_mut(), input, stage.output)
    }

    fn stage(&self, blocks: &[Block], shape: ImageShape) -> Result<Stage> {
        let mut builder = Builder::new(self.network.precision);
        let input = builder.image_input(shape)?;
        let output = blocks.iter().try_fold(input, |x, block| block.build(&mut builder, x))?;
        Stage::new(builder, output)
    }

    /// The batch size that takes the fewest steps and spreads the images evenly over them.
    fn batch_size(&self, stage: &Stage, images: usize) -> Option<usize> {
        let worthwhile = self.network.device.caps().step_images;
        let most = (1..=images.min(worthwhile)).rev().find(|&count| self.fits(stage, count))?;
        Some(images.div_ceil(images.div_ceil(most)))
    }

    fn fits(&self, stage: &Stage, images: usize) -> bool {
        self.scratch_bytes(stage, images).is_ok_and(|bytes| bytes <= self.scratch_limit)
    }

    /// The size of the planned buffers, with the largest counted twice to allow for a back end's
    /// staging copies. It fails if an activation is too large for one tensor.
    fn scratch_bytes(&self, stage: &Stage, images: usize) -> Result<usize> {
        let (fused, caps) = (stage.program.fused(), self.network.device.caps());
        let program = if caps.half_images { fused.with_half_images() } else { fused };
        let plan = plan(&program, Limits::images(images), caps.max_tensor_bytes)?;
        Ok(plan.total_bytes() + plan.buffer_bytes.iter().max().unwrap_or(&0))
    }

    /// The error for when `stage`, the smallest program that could do `what`, does not fit.
    fn does_not_fit(&self, what: String, stage: &Stage) -> Error {
        let (device, available) =
            (self.network.device.caps().id.clone(), Bytes(self.scratch_limit));
        match self.scratch_bytes(stage, 1) {
            Ok(bytes) => Error::ImageDoesNotFit { what, needed: Bytes(bytes), device, available },
            Err(error) => Error::Request(format!("{what} is too large for {device}: {error}")),
        }
    }
}

impl Stage {
    fn new(mut builder: Builder, output: Value) -> Result<Self> {
        builder.output(output)?;
        Ok(Self { output: builder.image_shape(output)?, program: builder.finish() })
    }
}

impl ResidentNetwork {
    /// Runs one image's steps.
    pub fn run(&mut self) -> Result<()> {
        Ok(self.batches.iter().try_for_each(|batch| self.executable.run(batch, &[]))?)
    }

    /// Runs one image's steps, and returns the time of each kernel.
    pub fn profile(&mut self) -> Result<Vec<KernelTime>> {
        let mut times = vec![];
        for batch in &self.batches {
            times.extend(self.executable.profile(batch, &[])?);
        }
        Ok(times)
    }
}

fn run_on(executable: &mut dyn Executable, input: &Image, shape: ImageShape) -> Result<Image> {
    executable.run(&Batch::of_images(1), &[&input.values])?;
    let mut output = Image::reserve(shape)?;
    output.values.par_extend(executable.floats(0));
    Ok(output)
}

fn concatenate(images: &[Image]) -> Vec<f32> {
    images.iter().map(|image| &image.values[..]).collect::<Vec<_>>().concat()
}
