//! Runs an autoencoder's network within a memory budget.
//!
//! If all of it fits, that is one upload, one program and one download. Otherwise the longest runs
//! of blocks that fit are programs of their own, and any other block goes in strips.

mod strips;
mod tiles;

use quantmill_graph::{
    Batch, Builder, Convolution, Executable, ImageOp, ImageShape, KernelTime, Limits, Op, Program,
    TensorSpec, Value, plan,
};
use quantmill_models::autoencoder::{Autoencoder, Block, Image, Network};

use crate::{Bytes, Error, Result};
use tiles::Tiling;

/// A network, and the device memory that it may use beside its weights.
pub struct Runner {
    network: Network,
    room: usize,
}

/// A program that the host feeds with images, and the size of what it makes.
struct Draft {
    program: Program,
    output: ImageShape,
}

/// A whole network between resident tensors, for timing.
pub struct Resident {
    executable: Box<dyn Executable>,
    /// The steps that one image takes: several, if its tiles do not fit in one.
    batches: Vec<Batch>,
}

impl Runner {
    /// `allowed` is the most device memory to use, the weights included.
    pub fn new(network: Network, allowed: Option<usize>) -> Self {
        let left = allowed.map(|bytes| bytes.saturating_sub(network.weight_bytes));
        let room = left.into_iter().chain(network.device.free_memory()).min().unwrap_or(usize::MAX);
        Self { network, room }
    }

    /// The network's result for an image: in one piece, or in the model's own tiles.
    pub fn run(&self, model: &Autoencoder, input: Image) -> Result<Image> {
        let output = match Tiling::of(model, input.shape) {
            Some(tiling) => tiling.join(&self.run_batched(tiling.cut(&input)?)?)?,
            None => self.run_bounded(input)?,
        };
        let finite = output.values.iter().all(|value| value.is_finite());
        if finite { Ok(output) } else { Err(Error::ImageNotFinite) }
    }

    /// Whether an image of this size stays on the device from the first block to the last.
    pub fn fits_whole(&self, model: &Autoencoder, shape: ImageShape) -> Result<bool> {
        let shape = Tiling::of(model, shape).map_or(shape, |tiling| tiling.tile);
        Ok(self.fits(&self.draft(&self.network.blocks, shape)?, 1))
    }

    /// The arithmetic of its convolutions and attention for an image of this size, with an
    /// upsampling convolution counted as its four folded filters.
    pub fn flops(&self, model: &Autoencoder, shape: ImageShape) -> Result<f64> {
        let (shape, count) =
            Tiling::of(model, shape).map_or((shape, 1), |it| (it.tile, it.count()));
        let program = self.draft(&self.network.blocks, shape)?.program;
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
    pub fn resident(&self, model: &Autoencoder, input: &Image) -> Result<Resident> {
        let (device, blocks) = (&self.network.device, &self.network.blocks);
        let tiling = Tiling::of(model, input.shape);
        let images = tiling.map_or_else(|| Ok(vec![input.clone()]), |tiling| tiling.cut(input))?;
        let draft = self.draft(blocks, images[0].shape)?;
        let at_once = self.batch_size(&draft, images.len()).unwrap_or(1);

        let mut builder = Builder::new(self.network.precision);
        let tensor = device.upload(&concatenate(&images[..at_once]))?;
        let input = builder.image_tensor_input(&tensor, images[0].shape)?;
        let output = blocks.iter().try_fold(input, |x, block| block.build(&mut builder, x))?;
        builder
            .store(output, &device.alloc(TensorSpec::floats(at_once * draft.output.elements()))?)?;
        Ok(Resident {
            executable: device.compile(&builder.finish(), Limits::images(at_once))?,
            batches: images.chunks(at_once).map(|some| Batch::of_images(some.len())).collect(),
        })
    }

    /// Images of one size, as many in a step as fit.
    fn run_batched(&self, images: Vec<Image>) -> Result<Vec<Image>> {
        let draft = self.draft(&self.network.blocks, images[0].shape)?;
        let Some(at_once) = self.batch_size(&draft, images.len()) else {
            return images.into_iter().map(|image| self.run_bounded(image)).collect();
        };
        let mut executable =
            self.network.device.compile(&draft.program, Limits::images(at_once))?;
        let mut results = vec![];
        for some in images.chunks(at_once) {
            executable.run(&Batch::of_images(some.len()), &[&concatenate(some)])?;
            let outputs = executable.floats(0).chunks(draft.output.elements());
            results
                .extend(outputs.map(|values| Image { shape: draft.output, values: values.into() }));
        }
        Ok(results)
    }

    fn run_bounded(&self, mut image: Image) -> Result<Image> {
        let mut blocks = &self.network.blocks[..];
        while let Some(next) = blocks.first() {
            let mut longest = None;
            for count in (1..=blocks.len()).rev() {
                let draft = self.draft(&blocks[..count], image.shape)?;
                if self.fits(&draft, 1) {
                    longest = Some((count, draft));
                    break;
                }
            }
            (image, blocks) = match longest {
                Some((count, draft)) => (self.run_once(&draft, &image)?, &blocks[count..]),
                None => (self.run_in_strips(next, &image)?, &blocks[1..]),
            };
        }
        Ok(image)
    }

    fn run_once(&self, draft: &Draft, input: &Image) -> Result<Image> {
        let mut executable = self.network.device.compile(&draft.program, Limits::images(1))?;
        executable.run(&Batch::of_images(1), &[&input.values])?;
        let mut output = Image::reserve(draft.output)?;
        output.values.extend_from_slice(executable.floats(0));
        Ok(output)
    }

    fn draft(&self, blocks: &[Block], shape: ImageShape) -> Result<Draft> {
        let mut builder = Builder::new(self.network.precision);
        let input = builder.image_input(shape)?;
        let output = blocks.iter().try_fold(input, |x, block| block.build(&mut builder, x))?;
        Draft::new(builder, output)
    }

    /// The most images for one step, such that all steps are about as full.
    fn batch_size(&self, draft: &Draft, images: usize) -> Option<usize> {
        let worthwhile = self.network.device.caps().step_images;
        let most = (1..=images.min(worthwhile)).rev().find(|&count| self.fits(draft, count))?;
        Some(images.div_ceil(images.div_ceil(most)))
    }

    fn fits(&self, draft: &Draft, images: usize) -> bool {
        self.scratch_bytes(draft, images).is_ok_and(|bytes| bytes <= self.room)
    }

    /// The planned buffers, and the largest once more for what a back end stages on the side. It
    /// fails if a value is too large for one tensor.
    fn scratch_bytes(&self, draft: &Draft, images: usize) -> Result<usize> {
        let (fused, caps) = (draft.program.fused(), self.network.device.caps());
        let program = if caps.half_images { fused.with_half_images() } else { fused };
        let plan = plan(&program, Limits::images(images), caps.max_tensor_bytes)?;
        Ok(plan.total_bytes() + plan.buffer_bytes.iter().max().unwrap_or(&0))
    }

    /// Why the smallest program that could do `what` does not fit.
    fn refuse(&self, what: String, draft: &Draft) -> Error {
        let (device, available) = (self.network.device.caps().id.clone(), Bytes(self.room));
        match self.scratch_bytes(draft, 1) {
            Ok(bytes) => Error::ImageDoesNotFit { what, needed: Bytes(bytes), device, available },
            Err(error) => Error::Request(format!("{what} is too large for {device}: {error}")),
        }
    }
}

impl Draft {
    fn new(mut builder: Builder, output: Value) -> Result<Self> {
        builder.output(output)?;
        Ok(Self { output: builder.image_shape(output)?, program: builder.finish() })
    }
}

impl Resident {
    /// Runs one image's steps.
    pub fn run(&mut self) -> Result<()> {
        Ok(self.batches.iter().try_for_each(|batch| self.executable.run(batch, &[]))?)
    }

    /// The same, with the time of each kernel.
    pub fn profile(&mut self) -> Result<Vec<KernelTime>> {
        let mut times = vec![];
        for batch in &self.batches {
            times.extend(self.executable.profile(batch, &[])?);
        }
        Ok(times)
    }
}

fn concatenate(images: &[Image]) -> Vec<f32> {
    images.iter().map(|image| &image.values[..]).collect::<Vec<_>>().concat()
}
