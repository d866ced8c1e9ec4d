//! A transformer on a device, which predicts the velocity of noisy latents.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use quantmill_graph::{
    AXES, Batch, Bindings, CacheType, Device, Executable, KernelTime, KvCache, Limits, Location,
    Precision, Program, Rows, Tensor, TensorSpec,
};

use super::MAX_TEXT_ROWS;
use super::family::{Programs, Traced};
use super::layers::{LATENTS, PREDICTION, TEXT_STREAM, time_features};
use crate::Result;

/// A transformer whose weights are on a device.
pub struct Denoiser<D = Arc<dyn Device>> {
    traced: Traced,
    weights: Bindings,
    device: D,
    precision: Precision,
    compiled: Option<Compiled>,
}

/// A prompt as the transformer's blocks see it.
#[derive(Clone, Debug)]
pub struct TextStream {
    /// The encoder's rows, without filler.
    rows: usize,
    values: Arc<[f32]>,
}

/// What one pass is given.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    /// The prompt.
    pub text: &'a TextStream,
    /// The `[height, width]` in patches of the image, then of each reference.
    pub grids: &'a [[usize; 2]],
    /// The noise level, from 1 to 0.
    pub sigma: f32,
}

/// The tensors of a pass, which stay the same until its scratch memory is freed or grown.
#[derive(Clone)]
pub struct PassTensors {
    /// What it reads: a row for each patch of its grids.
    pub latents: Tensor,
    /// What it writes. The rows of the first grid are the velocity, or
    /// [its negative](super::Facts::negates_velocity).
    pub prediction: Tensor,
}

/// The programs, with scratch memory for passes of up to `rows`.
struct Compiled {
    rows: usize,
    time: Stage,
    text: Stage,
    refiner: Option<Stage>,
    joint: Stage,
    tensors: PassTensors,
    text_stream: Tensor,
    /// What `text_stream` holds.
    resident_text: Option<Arc<[f32]>>,
}

struct Stage {
    executable: Box<dyn Executable>,
    has_adapters: bool,
}

impl<D: Deref<Target: Device> + Clone> Denoiser<D> {
    pub(super) fn new(
        traced: Traced,
        mut weights: Bindings,
        device: D,
        precision: Precision,
    ) -> Result<Self> {
        for (name, values) in &traced.constants {
            weights.tensors.insert(name.clone(), device.upload(values)?);
        }
        Ok(Self { traced, weights, device, precision, compiled: None })
    }

    /// The most rows of a pass that it has scratch memory for.
    pub fn reserved_rows(&self) -> usize {
        self.compiled.as_ref().map_or(0, |compiled| compiled.rows)
    }

    /// Frees its scratch memory.
    pub fn release(&mut self) {
        self.compiled = None;
    }

    /// Gets scratch memory for passes of up to `rows`, unless it has that already.
    pub fn reserve(&mut self, rows: usize) -> Result<PassTensors> {
        Ok(self.compiled_for(rows)?.tensors.clone())
    }

    /// Turns the rows of the text encoder into what every pass of that prompt starts from.
    pub fn condition(&mut self, encoded: &[f32]) -> Result<TextStream> {
        let rows = encoded.len() / self.traced.sizes.text_width;
        let layout = self.traced.family.layout(rows, &[]);
        let stage = &mut self.compiled_for(layout.text.len())?.text;
        stage.executable.run(&stage.batch(&layout.text, rows), &[encoded])?;
        Ok(TextStream { rows, values: stage.executable.floats(0).into() })
    }

    /// Runs a pass between its [`PassTensors`], whose rows must have been [reserved](Self::reserve).
    pub fn predict(&mut self, pass: Pass) -> Result<()> {
        self.run(pass, |executable, batch, inputs| Ok(executable.run(batch, inputs)?))
    }

    /// The velocity of each row of the first grid, for latents that are on the host.
    pub fn velocity(&mut self, pass: Pass, latents: &[f32]) -> Result<Vec<f32>> {
        let Traced { family, sizes, .. } = self.traced;
        let layout = family.layout(pass.text.rows, pass.grids);
        let tensors = self.reserve(layout.text.len() + layout.image.len())?;
        self.device.write(&tensors.latents, 0, bytemuck::cast_slice(latents))?;
        self.predict(pass)?;
        let mut prediction = vec![0.0_f32; pass.grids[0][0] * pass.grids[0][1] * sizes.channels];
        self.device.read(&tensors.prediction, 0, bytemuck::cast_slice_mut(&mut prediction))?;
        Ok(prediction.iter().map(|value| family.facts().velocity_sign() * value).collect())
    }

    /// Runs a pass, and returns the time of each kernel.
    pub fn profile(&mut self, pass: Pass) -> Result<Vec<KernelTime>> {
        let mut times = vec![];
        self.run(pass, |executable, batch, inputs| {
            times.extend(executable.profile(batch, inputs)?);
            Ok(())
        })?;
        Ok(times)
    }

    /// The FLOPs of the matmuls and the attention of a pass.
    pub fn flops(&self, pass: Pass) -> f64 {
        let layout = self.traced.family.layout(pass.text.rows, pass.grids);
        let of = |program: &Program, text: usize, image: usize| {
            let counts = [(Rows::Text, text), (Rows::Patches, image), (Rows::Tokens, text + image)];
            let matmuls = counts.map(|(rows, count)| count * program.matmul_flops(rows));
            let attention = 4 * self.traced.sizes.width * (text + image).pow(2);
            (matmuls.iter().sum::<usize>() + program.attention_ops().count() * attention) as f64
        };
        let Programs { refiner, joint, .. } = &self.traced.programs;
        refiner.as_ref().map_or(0.0, |refiner| of(refiner, 0, layout.image.len()))
            + of(joint, layout.text.len(), layout.image.len())
    }

    /// Hands each program of a pass to `step`.
    fn run(
        &mut self,
        Pass { text, grids, sigma }: Pass,
        mut step: impl FnMut(&mut dyn Executable, &Batch, &[&[f32]]) -> Result<()>,
    ) -> Result<()> {
        let (family, device) = (self.traced.family, self.device.clone());
        let layout = family.layout(text.rows, grids);
        let both = [&layout.image[..], &layout.text].concat();
        let compiled = self.compiled_for(both.len())?;
        if !compiled.resident_text.as_ref().is_some_and(|it| Arc::ptr_eq(it, &text.values)) {
            device.write(&compiled.text_stream, 0, bytemuck::cast_slice(&text.values))?;
            compiled.resident_text = Some(Arc::clone(&text.values));
        }
        let Compiled { time, refiner, joint, .. } = compiled;
        let batch = time.with_adapter(Batch::of_rows(1));
        step(time.executable.as_mut(), &batch, &[&time_features(family.timestep(sigma))])?;
        if let Some(refiner) = refiner {
            let batch = refiner.batch(&layout.image, grids[0][0] * grids[0][1]);
            step(refiner.executable.as_mut(), &batch, &[])?;
        }
        let batch = joint.batch(&both, layout.image.len());
        step(joint.executable.as_mut(), &batch, &[])
    }

    fn compiled_for(&mut self, rows: usize) -> Result<&mut Compiled> {
        // The old scratch memory is freed before the new is allocated.
        let fitting = self.compiled.take().filter(|compiled| compiled.rows >= rows);
        let compiled = fitting.map_or_else(|| self.compile(rows), Ok)?;
        Ok(self.compiled.insert(compiled))
    }

    fn compile(&self, rows: usize) -> Result<Compiled> {
        let (programs, mut bindings) = (&self.traced.programs, self.weights.clone());
        for (name, spec) in tensors(programs, rows, self.precision) {
            bindings.tensors.insert(name.into(), self.device.alloc(spec)?);
        }
        let stage = |(program, limits): (&Program, Limits)| -> Result<Stage> {
            let bound = program.bind(&bindings, self.precision)?;
            let executable = self.device.compile(&bound, limits)?;
            Ok(Stage { executable, has_adapters: bound.has_adapters() })
        };
        Ok(Compiled {
            rows,
            time: stage((&programs.time, Limits::rows(1)))?,
            text: stage((&programs.text, sequence_of(rows.min(MAX_TEXT_ROWS))))?,
            refiner: programs
                .refiner
                .as_ref()
                .map(|it| stage((it, sequence_of(rows))))
                .transpose()?,
            joint: stage((&programs.joint, sequence_of(rows)))?,
            tensors: PassTensors {
                latents: bindings.tensors[LATENTS].clone(),
                prediction: bindings.tensors[PREDICTION].clone(),
            },
            text_stream: bindings.tensors[TEXT_STREAM].clone(),
            resident_text: None,
        })
    }
}

impl Stage {
    /// One sequence with these coordinates, whose first rows are patches.
    fn batch(&self, coordinates: &[[u32; AXES]], patches: usize) -> Batch {
        let mut batch = Batch::default();
        batch.push_bidirectional(coordinates.iter().map(|_| 0));
        batch.set_coordinates(coordinates.iter().copied());
        batch.patches.push(0..patches);
        self.with_adapter(batch)
    }

    /// All LoRAs together are adapter 0.
    fn with_adapter(&self, batch: Batch) -> Batch {
        Batch { adapters: vec![0; usize::from(self.has_adapters) * batch.tokens.len()], ..batch }
    }
}

fn sequence_of(rows: usize) -> Limits {
    Limits { sequences: 1, context: rows, ..Limits::rows(rows) }
}

/// An estimate of what [`Denoiser::reserve`] allocates.
pub fn scratch_bytes(traced: &Traced, rows: usize, precision: Precision) -> Result<usize> {
    let programs @ Programs { time, text, refiner, joint } = &traced.programs;
    let mut bytes = tensors(programs, rows, precision).values().map(|spec| spec.bytes()).sum();
    let always = [(time, 1), (text, rows.min(MAX_TEXT_ROWS)), (joint, rows)];
    for (program, rows) in always.into_iter().chain(refiner.iter().map(|it| (it, rows))) {
        bytes = program.scratch_bytes(sequence_of(rows))?.saturating_add(bytes);
    }
    Ok(bytes)
}

/// What the programs hand to each other, and the KV cache that all their blocks overwrite.
fn tensors(programs: &Programs, rows: usize, precision: Precision) -> BTreeMap<&str, TensorSpec> {
    let mut tensors = BTreeMap::new();
    let refiner = programs.refiner.iter().map(|it| (it, rows));
    for (program, rows) in [(&programs.time, 1), (&programs.joint, rows)].into_iter().chain(refiner)
    {
        for info in program.values() {
            let Location::Tensor(tensor) = &info.location else { continue };
            let rows = if info.rows == Rows::Text { MAX_TEXT_ROWS } else { rows };
            tensors.extend(tensor.name().map(|name| (name, TensorSpec::floats(rows * info.width))));
        }
    }
    let element = KvCache::element_for(CacheType::F16, precision);
    for layer in programs.joint.attention_ops().take(1).map(|op| &op.layer) {
        let spec = KvCache::spec(layer.heads, sequence_of(rows).scratch_pages(), element);
        let names = [&layer.cache.keys, &layer.cache.values].into_iter().flat_map(Tensor::name);
        tensors.extend(names.map(|name| (name, spec)));
    }
    tensors
}
