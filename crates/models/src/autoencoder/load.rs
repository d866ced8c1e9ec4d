//! Walks an autoencoder's tensors in the order of its layers, and loads them onto a device.

use std::collections::BTreeMap;
use std::sync::Arc;

use quantmill_files::Entry;
use quantmill_graph::{ConvWindow, Device, Filter, Precision, Tensor};
use quantmill_quant::{Format, Packed, Shape};

use super::network::GroupNormWeights;
use super::{Autoencoder, Block, ConvLayer, Direction, Network};
use crate::{Error, Result};

const POINTWISE: ConvWindow = ConvWindow::same(1);

impl Direction {
    /// What the names of its tensors start with.
    fn prefixes(self) -> [&'static str; 2] {
        match self {
            Self::Encode => ["encoder.", "quant_conv."],
            Self::Decode => ["decoder.", "post_quant_conv."],
        }
    }
}

impl Autoencoder {
    /// An upper bound on the device memory of the encoder's or the decoder's weights: their size as
    /// f32.
    pub fn weight_bytes(&self, direction: Direction) -> usize {
        // Of a video model's kernel, only the last frame is loaded.
        let kept = |(at, &dim): (usize, &usize), rank| if (rank, at) == (5, 2) { 1 } else { dim };
        let elements = self.tensors(direction).into_values().map(|Entry { dims, .. }| {
            dims.iter().enumerate().map(|it| kept(it, dims.len())).fold(1, usize::saturating_mul)
        });
        elements.fold(0, usize::saturating_add).saturating_mul(size_of::<f32>())
    }

    /// Loads the encoder or the decoder. It is an error if any of its tensors goes unused.
    pub fn load(
        &self,
        direction: Direction,
        device: Arc<dyn Device>,
        precision: Precision,
    ) -> Result<Network> {
        self.check(direction)?;
        let network = Network { device, precision, blocks: vec![], weight_bytes: 0 };
        let mut loader = Loader { model: self, unclaimed: self.tensors(direction), network };
        match direction {
            Direction::Encode => loader.encoder()?,
            Direction::Decode => loader.decoder()?,
        }
        match loader.unclaimed.into_values().next() {
            Some(Entry { name, .. }) => {
                Err(Error::UnknownTensor { name: name.clone(), architecture: "an autoencoder" })
            }
            None => Ok(loader.network),
        }
    }

    fn tensors(&self, direction: Direction) -> BTreeMap<&str, &Entry> {
        let named = self.files.tensors.iter().map(|(name, entry)| (name.as_str(), entry));
        named
            .filter(|(name, _)| direction.prefixes().iter().any(|it| name.starts_with(it)))
            .collect()
    }
}

struct Loader<'a> {
    model: &'a Autoencoder,
    unclaimed: BTreeMap<&'a str, &'a Entry>,
    network: Network,
}

impl<'a> Loader<'a> {
    fn encoder(&mut self) -> Result<()> {
        let halving = ConvWindow { stride: 2, padding: [0, 1], ..self.window_3x3() };
        self.plain(None, "encoder.conv_in", self.window_3x3())?;
        self.levels("encoder.down_blocks", "downsamplers", halving)?;
        self.middle("encoder.mid_block")?;
        self.plain(Some("encoder.conv_norm_out"), "encoder.conv_out", self.window_3x3())?;
        self.optional("quant_conv", POINTWISE)
    }

    fn decoder(&mut self) -> Result<()> {
        self.optional("post_quant_conv", POINTWISE)?;
        self.plain(None, "decoder.conv_in", self.window_3x3())?;
        self.middle("decoder.mid_block")?;
        self.levels("decoder.up_blocks", "upsamplers", ConvWindow::UPSAMPLING)?;
        self.plain(Some("decoder.conv_norm_out"), "decoder.conv_out", self.window_3x3())
    }

    /// Each level is some residual blocks, and perhaps a change of size.
    fn levels(&mut self, list: &str, sampler: &str, window: ConvWindow) -> Result<()> {
        for level in (0..).map(|level| format!("{list}.{level}")) {
            if !self.has(&level) {
                break;
            }
            let names = (0..).map(|index| format!("{level}.resnets.{index}"));
            for name in Vec::from_iter(names.take_while(|name| self.has(name))) {
                self.residual(&name)?;
            }
            self.optional(&format!("{level}.{sampler}.0.conv"), window)?;
        }
        Ok(())
    }

    fn middle(&mut self, name: &str) -> Result<()> {
        if !self.has(name) {
            return Ok(());
        }
        self.residual(&format!("{name}.resnets.0"))?;
        let attention = format!("{name}.attentions.0");
        if self.has(&attention) {
            let norm = self.norm(&format!("{attention}.group_norm"))?;
            let mut filter = |part| self.filter(&format!("{attention}.{part}"), POINTWISE);
            let projections = [filter("to_q")?, filter("to_k")?, filter("to_v")?];
            let output = filter("to_out.0")?;
            self.network.blocks.push(Block::Attention { norm, projections, output });
        }
        self.residual(&format!("{name}.resnets.1"))
    }

    fn residual(&mut self, name: &str) -> Result<()> {
        let window = self.window_3x3();
        let mut layer =
            |at| self.layer(Some(&format!("{name}.norm{at}")), &format!("{name}.conv{at}"), window);
        let (first, second) = (layer(1)?, layer(2)?);
        let shortcut = format!("{name}.conv_shortcut");
        let shortcut =
            self.has(&shortcut).then(|| self.filter(&shortcut, POINTWISE)).transpose()?;
        self.network.blocks.push(Block::Residual { first, second, shortcut });
        Ok(())
    }

    fn optional(&mut self, name: &str, window: ConvWindow) -> Result<()> {
        if self.has(name) { self.plain(None, name, window) } else { Ok(()) }
    }

    fn plain(&mut self, norm: Option<&str>, name: &str, window: ConvWindow) -> Result<()> {
        let layer = self.layer(norm, name, window)?;
        self.network.blocks.push(Block::Plain(layer));
        Ok(())
    }

    fn layer(&mut self, norm: Option<&str>, name: &str, window: ConvWindow) -> Result<ConvLayer> {
        let norm = norm.map(|norm| self.norm(norm)).transpose()?;
        Ok(ConvLayer { norm, filter: self.filter(name, window)? })
    }

    fn norm(&mut self, name: &str) -> Result<GroupNormWeights> {
        let Autoencoder { groups, epsilon, .. } = *self.model;
        let mut upload = |field| -> Result<Tensor> {
            let entry = self.take(name, field)?;
            if !matches!(entry.dims[..], [channels] if channels.is_multiple_of(groups)) {
                return Err(wrong_dims(entry, format!("a vector of {groups} equal groups")));
            }
            Ok(self.network.device.upload(&entry.decode()?)?)
        };
        Ok(GroupNormWeights { groups, weight: upload("weight")?, bias: upload("bias")?, epsilon })
    }

    /// Loads a convolution. Its kernel is `[outputs][inputs]`, then `[frames]` in a video model,
    /// then `[size][size]` unless it is a linear layer. A video model pads a single image with
    /// earlier frames of zeros, so only the kernel's last frame has an effect.
    fn filter(&mut self, name: &str, window: ConvWindow) -> Result<Filter> {
        let (kernel, size) = (self.take(name, "weight")?, window.size);
        let (outputs, inputs, frames) = match kernel.dims[..] {
            [outputs, inputs] if size == 1 => (outputs, inputs, 1),
            [outputs, inputs, y, x] if [y, x] == [size; 2] => (outputs, inputs, 1),
            [outputs, inputs, frames, y, x] if [y, x] == [size; 2] => (outputs, inputs, frames),
            _ => return Err(wrong_dims(kernel, format!("a {size}x{size} kernel"))),
        };
        let (values, taps) = (kernel.decode()?, size * size);
        let mut bytes = Vec::with_capacity(size_of::<f32>() * outputs * taps * inputs);
        for output in values.chunks(inputs * frames * taps) {
            for tap in (frames - 1) * taps..frames * taps {
                bytes.extend(
                    output[tap..].iter().step_by(frames * taps).flat_map(|it| it.to_le_bytes()),
                );
            }
        }
        let weights =
            Packed::new(&kernel.name, Format::F32, Shape::matrix(outputs, taps * inputs), bytes)?;
        let bias = self.take(name, "bias")?.decode()?;
        let Network { device, precision, weight_bytes, .. } = &mut self.network;
        let filter = Filter::load(device.as_ref(), &weights, Some(&bias), window, *precision)?;
        *weight_bytes += filter.weight.resident_bytes();
        Ok(filter)
    }

    fn window_3x3(&self) -> ConvWindow {
        ConvWindow { padding_mode: self.model.padding_mode(), ..ConvWindow::same(3) }
    }

    fn has(&self, module: &str) -> bool {
        let start = format!("{module}.");
        self.unclaimed.keys().any(|name| name.starts_with(&start))
    }

    fn take(&mut self, module: &str, field: &str) -> Result<&'a Entry> {
        let name = format!("{module}.{field}");
        self.unclaimed.remove(name.as_str()).ok_or(Error::MissingTensor(name))
    }
}

fn wrong_dims(entry: &Entry, expected: String) -> Error {
    Error::WrongDims { name: entry.name.clone(), found: entry.dims.clone(), expected }
}
