//! The parts of a diffusion model on a device. Each is loaded when it is needed, and stays until
//! another needs its memory, so on a small card they take turns.

use std::sync::Arc;

use quantmill_graph::Device;
use quantmill_models::autoencoder::{Direction, Image};
use quantmill_models::diffusion::{Denoiser, DiffusionModel, LoadedTextEncoder};

use super::{DrawProgress, Observer};
use crate::images::Runner;
use crate::{Bytes, Error, Result};

/// In the order in which they give up their memory: those that are quickest to restore go first.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    ImageEncoder,
    TransformerScratch,
    Decoder,
    TextEncoder,
    Transformer,
}

const PARTS: [Part; 5] = {
    use Part::*;
    [ImageEncoder, TransformerScratch, Decoder, TextEncoder, Transformer]
};

pub struct Parts {
    model: Arc<DiffusionModel>,
    pub device: Arc<dyn Device>,
    budget: usize,
    /// The memory that each part takes now, by [`Part`].
    held: [usize; PARTS.len()],
    text_encoder: Option<LoadedTextEncoder>,
    denoiser: Option<Denoiser>,
    /// The autoencoder's halves, by [`Direction`].
    networks: [Option<Runner>; 2],
}

impl Parts {
    /// A tenth of the free memory is left alone, unless there is a `limit`.
    pub fn new(model: Arc<DiffusionModel>, device: Arc<dyn Device>, limit: Option<usize>) -> Self {
        let free = device.free_memory().or(device.caps().memory_bytes);
        let usable = free.map(|free| if limit.is_some() { free } else { free / 10 * 9 });
        let budget = limit.into_iter().chain(usable).min().unwrap_or(usize::MAX);
        let (held, text_encoder, denoiser, networks) = Default::default();
        Self { model, device, budget, held, text_encoder, denoiser, networks }
    }

    /// Checks that the text encoder fits alone, and the transformer with passes of `rows`.
    pub fn check_fits(&self, rows: usize) -> Result<()> {
        let (model, device) = (&self.model, self.device.as_ref());
        let scratch = model.transformer.scratch_bytes(rows, model.precision)?;
        let transformer = model.transformer.weight_bytes(device).saturating_add(scratch);
        let encoder = model.text_encoder.bytes(device)?;
        for (part, needed) in [("transformer", transformer), ("text encoder", encoder)] {
            if needed > self.budget {
                let (needed, available) = (Bytes(needed), Bytes(self.budget));
                let device = device.caps().id.clone();
                return Err(Error::PartDoesNotFit { part, needed, device, available });
            }
        }
        Ok(())
    }

    pub fn text_encoder(&mut self, observer: Observer) -> Result<&mut LoadedTextEncoder> {
        let (model, device) = (Arc::clone(&self.model), Arc::clone(&self.device));
        self.make_room(Part::TextEncoder, model.text_encoder.bytes(device.as_ref())?, &[]);
        let progress = |done| _ = observer(DrawProgress::Loading("text encoder", done));
        let load = || model.text_encoder.load(device, model.precision, progress);
        let loaded = self.text_encoder.take().map_or_else(load, Ok)?;
        Ok(self.text_encoder.insert(loaded))
    }

    /// The transformer, ready for passes of `rows`.
    pub fn denoiser(&mut self, rows: usize, observer: Observer) -> Result<&mut Denoiser> {
        let (model, device) = (Arc::clone(&self.model), Arc::clone(&self.device));
        let reserved = self.denoiser.as_ref().map_or(0, Denoiser::reserved_rows);
        let scratch = model.transformer.scratch_bytes(rows.max(reserved), model.precision)?;
        self.make_room(Part::Transformer, model.transformer.weight_bytes(device.as_ref()), &[]);
        self.make_room(Part::TransformerScratch, scratch, &[Part::Transformer]);
        let progress = |done| _ = observer(DrawProgress::Loading("transformer", done));
        let load = || model.transformer.load(device, model.precision, progress);
        let loaded = self.denoiser.take().map_or_else(load, Ok)?;
        let denoiser = self.denoiser.insert(loaded);
        denoiser.reserve(rows)?;
        Ok(denoiser)
    }

    /// Runs one half of the autoencoder. It goes in strips only if it does not fit even alone.
    pub fn autoencode(&mut self, direction: Direction, input: Image) -> Result<Image> {
        let (model, device) = (Arc::clone(&self.model), Arc::clone(&self.device));
        let part = if direction == Direction::Encode { Part::ImageEncoder } else { Part::Decoder };
        let mut runner = match self.networks[direction as usize].take() {
            Some(runner) => runner,
            None => {
                self.make_room(part, model.autoencoder.weight_bytes(direction), &[]);
                Runner::new(model.autoencoder.load(direction, device, model.precision)?, None)
            }
        };
        let whole = runner.bytes_for_whole(input.shape).unwrap_or(usize::MAX).min(self.budget);
        self.make_room(part, whole, &[]);
        runner.allow(whole);
        self.networks[direction as usize].insert(runner).run(&model.autoencoder, input)
    }

    /// Grants `part` this much memory, and evicts others, except the `spared`, until all fits.
    fn make_room(&mut self, part: Part, bytes: usize, spared: &[Part]) {
        self.held[part as usize] = bytes;
        for other in PARTS.into_iter().filter(|&it| it != part && !spared.contains(&it)) {
            if self.held.into_iter().fold(0, usize::saturating_add) <= self.budget {
                return;
            }
            self.held[other as usize] = 0;
            match other {
                Part::ImageEncoder => self.networks[Direction::Encode as usize] = None,
                Part::Decoder => self.networks[Direction::Decode as usize] = None,
                Part::TextEncoder => self.text_encoder = None,
                Part::TransformerScratch => self.denoiser.iter_mut().for_each(Denoiser::release),
                Part::Transformer => self.denoiser = None,
            }
        }
    }
}
