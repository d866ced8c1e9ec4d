//! Programs over images.

use quantmill_graph::{
    self as graph, ConvWindow, Filter, GroupNorm, ImageShape, NormActivation, PaddingMode, Value,
};
use quantmill_quant::Packed;

use crate::{Builder, Device, Error, ErrorKind, Format, Precision, Program, Result, Shape, Tensor};

/// A square convolution's weights, stride and padding, for a [`Chain`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Convolution<'a> {
    /// `[outputs][inputs][size][size]`, as PyTorch has them.
    pub weights: &'a [f32],
    /// Channels of the result.
    pub outputs: usize,
    /// The side of the filter, from 1 to 7.
    pub size: usize,
    /// One value for each output channel. The default is none.
    pub bias: Option<&'a [f32]>,
    /// 1 or 2. The default is 1.
    pub stride: usize,
    /// Pixels added at the top and left, then at the bottom and right. Both default to `size / 2`.
    pub padding: [usize; 2],
    /// Whether the padding mirrors the image without repeating its edge, rather than being zeros.
    /// The default is false.
    pub reflect: bool,
}

impl<'a> Convolution<'a> {
    /// A convolution that keeps an image's size if `size` is odd. Set the fields for any other.
    pub fn new(weights: &'a [f32], outputs: usize, size: usize) -> Self {
        Self {
            weights,
            outputs,
            size,
            bias: None,
            stride: 1,
            padding: [size / 2; 2],
            reflect: false,
        }
    }

    fn window(&self) -> ConvWindow {
        let Self { size, stride, padding, reflect, .. } = *self;
        let padding_mode = if reflect { PaddingMode::Reflect } else { PaddingMode::Zero };
        ConvWindow { size, stride, padding, padding_mode, upsample: false }
    }
}

/// Chains ops on images into a [`Program`]: one upload, every stage on the device, one download.
///
/// An image is `[height][width][channels]`, and is one row to [`Program::run`]. Norms, SiLU,
/// upsampling and sums are fused into the adjacent convolution where that is faster.
///
/// ```
/// use quantmill::{Chain, Convolution, Device, Precision};
///
/// // A residual block on 8x8 images of 4 channels, then twice the size.
/// let weights = [0.01; 4 * 4 * 3 * 3];
/// let mut program = Chain::new(&Device::open("cpu")?, [8, 8, 4], Precision::Fast)?
///     .save()?
///     .group_norm(2, &[1.0; 4], &[0.0; 4], 1e-6)?
///     .silu()?
///     .convolution(&Convolution::new(&weights, 4, 3))?
///     .add_saved(None)?
///     .upsample()?
///     .compile(1)?;
///
/// // The norm of a constant image is 0, so only the saved one is left.
/// assert_eq!(program.run(1, &[&[0.5; 8 * 8 * 4]])?[0], [0.5; 16 * 16 * 4]);
/// # Ok::<(), quantmill::Error>(())
/// ```
#[derive(Debug)]
pub struct Chain {
    builder: Builder,
    precision: Precision,
    /// The image so far is this value, then `activation`, then upsampled if `upsampling`. Those two
    /// are deferred, since the next op may be able to fuse them.
    value: Value,
    activation: NormActivation,
    upsampling: bool,
    saved: Vec<Value>,
}

impl Chain {
    /// Starts from images of `[height, width, channels]` that each run takes from the host.
    pub fn new(device: &Device, size: [usize; 3], precision: Precision) -> Result<Self> {
        let mut builder = Builder::with_precision(device, precision);
        let value = builder.inner.image_input(image_shape(size))?;
        Ok(Self::start(builder, precision, value))
    }

    /// Starts from images that each run reads from the start of `tensor`.
    pub fn from_tensor(tensor: &Tensor, size: [usize; 3], precision: Precision) -> Result<Self> {
        let mut builder = Builder::with_precision(&tensor.device, precision);
        let value = builder.inner.image_tensor_input(&tensor.inner, image_shape(size))?;
        Ok(Self::start(builder, precision, value))
    }

    /// The `[height, width, channels]` of its result so far.
    pub fn size(&self) -> Result<[usize; 3]> {
        let ImageShape { height, width, channels } = self.builder.inner.image_shape(self.value)?;
        let factor = 1 + usize::from(self.upsampling);
        Ok([factor * height, factor * width, channels])
    }

    /// Uploads a filter, and applies it.
    pub fn convolution(mut self, convolution: &Convolution) -> Result<Self> {
        let mut window = convolution.window();
        if self.upsampling && window == ConvWindow::same(3) {
            (self.upsampling, window) = (false, ConvWindow::UPSAMPLING);
        }
        let input = self.flush()?;
        self.value = self.convolve(input, convolution, window)?;
        Ok(self)
    }

    /// `gain * (x - mean) / sqrt(variance + epsilon) + bias`, with a gain and a bias for each
    /// channel. Each of `groups` runs of channels has its own statistics, over all pixels.
    pub fn group_norm(
        mut self,
        groups: usize,
        gain: &[f32],
        bias: &[f32],
        epsilon: f32,
    ) -> Result<Self> {
        let (input, [.., channels]) = (self.flush()?, self.size()?);
        Error::check_shape([gain.len(), bias.len()] == [channels; 2], || {
            format!("{channels} channels have {} gains and {} biases", gain.len(), bias.len())
        })?;
        let statistics = self.builder.inner.statistics(input, groups)?;
        let (gain, bias) =
            (self.builder.device.0.upload(gain)?, self.builder.device.0.upload(bias)?);
        self.activation.norm = Some(GroupNorm { statistics, weight: gain, bias, epsilon });
        Ok(self)
    }

    /// `x * sigmoid(x)`
    pub fn silu(mut self) -> Result<Self> {
        // SiLU and upsampling commute, so only another SiLU has to be done first.
        if self.activation.silu {
            self.flush()?;
        }
        self.activation.silu = true;
        Ok(self)
    }

    /// Repeats each pixel along both axes.
    pub fn upsample(mut self) -> Result<Self> {
        if self.upsampling {
            self.flush()?;
        }
        self.upsampling = true;
        Ok(self)
    }

    /// Keeps the image for a later [`Chain::add_saved`]. Pairs of the two may nest.
    pub fn save(mut self) -> Result<Self> {
        let value = self.flush()?;
        self.saved.push(value);
        Ok(self)
    }

    /// Adds the image that was saved last, through `shortcut` if there is one: usually a 1x1 that
    /// changes its channels.
    pub fn add_saved(mut self, shortcut: Option<&Convolution>) -> Result<Self> {
        let saved =
            self.saved.pop().ok_or_else(|| Error::new(ErrorKind::Input, "nothing is saved"))?;
        let branch = self.flush()?;
        let base = shortcut.map_or(Ok(saved), |it| self.convolve(saved, it, it.window()))?;
        self.value = self.builder.inner.add_images(base, branch)?;
        Ok(self)
    }

    /// Compiles it for runs of up to `max_images`, which return their result to the host.
    pub fn compile(mut self, max_images: usize) -> Result<Program> {
        let result = self.flush()?;
        self.builder.inner.output(result)?;
        self.builder.compile(max_images)
    }

    /// Like [`Self::compile`], but runs write their result to the start of `tensor`.
    pub fn compile_into(mut self, tensor: &Tensor, max_images: usize) -> Result<Program> {
        let (result, tensor) = (self.flush()?, self.builder.tensor(tensor)?);
        self.builder.inner.store(result, &tensor)?;
        self.builder.compile(max_images)
    }

    fn start(builder: Builder, precision: Precision, value: Value) -> Self {
        let activation = NormActivation::default();
        Self { builder, precision, value, activation, upsampling: false, saved: vec![] }
    }

    /// Builds the deferred ops, and returns the image so far.
    fn flush(&mut self) -> graph::Result<Value> {
        let (builder, activation) = (&mut self.builder.inner, std::mem::take(&mut self.activation));
        if !activation.is_identity() {
            self.value = builder.activate(self.value, &activation)?;
        }
        if std::mem::take(&mut self.upsampling) {
            self.value = builder.upsample(self.value)?;
        }
        Ok(self.value)
    }

    fn convolve(
        &mut self,
        input: Value,
        convolution: &Convolution,
        window: ConvWindow,
    ) -> Result<Value> {
        let Convolution { weights, outputs, size, bias, .. } = *convolution;
        let (inputs, taps) =
            (self.builder.inner.image_shape(input)?.channels, size.saturating_mul(size));
        let shape = Shape::matrix(outputs, inputs.saturating_mul(taps));
        let needed = outputs.saturating_mul(shape.columns);
        Error::check_shape(needed > 0 && weights.len() == needed, || {
            format!("{} weights are not {outputs}x{inputs}x{size}x{size}", weights.len())
        })?;
        let by_tap = weights
            .chunks(shape.columns)
            .flat_map(|output| (0..taps).flat_map(move |tap| output[tap..].iter().step_by(taps)));
        let bytes: Vec<_> = by_tap.flat_map(|weight| weight.to_le_bytes()).collect();
        let packed = Packed::new("filter", Format::F32, shape, bytes)?;
        let filter =
            Filter::load(self.builder.device.0.as_ref(), &packed, bias, window, self.precision)?;
        Ok(self.builder.inner.convolution(input, &filter)?)
    }
}

fn image_shape([height, width, channels]: [usize; 3]) -> ImageShape {
    ImageShape { height, width, channels }
}
