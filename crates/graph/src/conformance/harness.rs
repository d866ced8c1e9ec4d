//! One run of a case on one device: seeded operands in, observations out.

use quantmill_quant::{Encoding, Format, Packed, Shape};

use super::observation::Observation;
use super::{Rounding, check_invariance};
use crate::{
    Batch, Builder, Device, Element, Executable, Limits, Lora, NO_ADAPTER, Norm, PAGE_TOKENS,
    Phase, Precision, Program, Projection, Result, Tensor, TensorSpec, Weight,
};

const ADAPTERS: usize = 3;

/// Draws the same operands on every device, and records what comes out.
pub struct Harness<'a> {
    pub device: &'a dyn Device,
    pub precision: Precision,
    pub rng: fastrand::Rng,
    repeat: bool,
    observations: Vec<Observation>,
}

/// A program and its executable.
pub struct CompiledProgram(Program, Box<dyn Executable>);

impl<'a> Harness<'a> {
    pub fn new(device: &'a dyn Device, precision: Precision, repeat: bool) -> Self {
        Self { device, precision, rng: fastrand::Rng::with_seed(7), repeat, observations: vec![] }
    }

    pub fn into_observations(self) -> Vec<Observation> {
        self.observations
    }

    pub fn builder(&self) -> Builder {
        Builder::new(self.precision)
    }

    /// Roughly normal values with mean 0.
    pub fn floats(&mut self, len: usize, std_dev: f32) -> Vec<f32> {
        let mut sample = || (0..3).map(|_| 2.0 * self.rng.f32() - 1.0).sum::<f32>();
        (0..len).map(|_| std_dev * sample()).collect()
    }

    pub fn tensor(&mut self, len: usize, std_dev: f32) -> Result<Tensor> {
        let values = self.floats(len, std_dev);
        self.device.upload(&values)
    }

    /// A tensor of floats that are all NaN, so that reading what no step has written shows.
    pub fn poisoned(&self, spec: TensorSpec) -> Result<Tensor> {
        let tensor = self.device.alloc(spec)?;
        self.device.write(&tensor, 0, &vec![0xff; spec.bytes()]).map(|()| tensor)
    }

    pub fn norm(&mut self, width: usize) -> Result<Norm> {
        self.scaled_norm(width, 1.0)
    }

    /// A norm whose results have a magnitude of about `size`.
    pub fn scaled_norm(&mut self, width: usize, size: f32) -> Result<Norm> {
        let weight: Vec<_> = self.floats(width, 0.3).iter().map(|x| size * (1.0 + x)).collect();
        Ok(Norm { weight: self.device.upload(&weight)?, epsilon: 1e-5 })
    }

    pub fn weight(&mut self, format: Format, shape: Shape) -> Result<Weight> {
        self.device.load(&Packed::random(format, shape, self.rng.u64(..))?)
    }

    /// An F32 matrix with exactly these values.
    pub fn matrix(&self, columns: usize, values: &[f32]) -> Result<Weight> {
        let shape = Shape::matrix(values.len() / columns, columns);
        self.device.load(&Packed::new("matrix", Format::F32, shape, bytemuck::cast_slice(values))?)
    }

    pub fn projection(&mut self, format: Format, shape: Shape, biased: bool) -> Result<Projection> {
        let bias = biased.then(|| self.tensor(shape.stack * shape.rows, 1.0)).transpose()?;
        Ok(Projection { weight: self.weight(format, shape)?, bias, lora: None })
    }

    /// LoRA factors for [`ADAPTERS`] adapters, scaled so that a LoRA term is about as large as its
    /// input.
    pub fn lora(&mut self, shape: Shape, rank: usize) -> Result<Lora> {
        let vectors = ADAPTERS * shape.stack * rank;
        let down = self.tensor(vectors * shape.columns, (shape.columns as f32).powf(-0.5))?;
        Ok(Lora { down, up: self.tensor(vectors * shape.rows, (rank as f32).powf(-0.5))?, rank })
    }

    /// Adapter ids in runs of 1 to 40 rows, as sequences have them. Some runs have none.
    pub fn adapters(&self, rows: usize) -> Vec<u32> {
        let ids = [2, NO_ADAPTER, 0, 1].into_iter().cycle();
        let runs = ids.zip([1, 1, 2, 5, 1, 40, 3, 17, 33].into_iter().cycle());
        runs.flat_map(|(id, length)| std::iter::repeat_n(id, length)).take(rows).collect()
    }

    /// Shuffled pages for sequences that grow by these token counts in each step: the longest context,
    /// the pages of each sequence, and the tables one after another.
    pub fn page_tables(&mut self, schedule: &[&[usize]]) -> (usize, usize, Vec<u32>) {
        let sequences = schedule[0].len();
        let length = |sequence: usize| schedule.iter().map(|step| step[sequence]).sum::<usize>();
        let context = (0..sequences).map(length).max().unwrap_or(0);
        let pages_each = context.div_ceil(PAGE_TOKENS);
        let mut pages: Vec<u32> = (0..(sequences * pages_each) as u32).collect();
        self.rng.shuffle(&mut pages);
        (context, pages_each, pages)
    }

    pub fn compile(&self, builder: Builder, limits: Limits) -> Result<CompiledProgram> {
        let program = builder.finish();
        let executable = self.device.compile(&program, limits)?;
        Ok(CompiledProgram(program, executable))
    }

    /// Runs a step on poisoned scratch, twice, and records every output. Between the two, a
    /// batch-invariant device also runs it in pieces, in each phase that has kernels of its own.
    pub fn step(
        &mut self,
        compiled: &mut CompiledProgram,
        batch: &Batch,
        inputs: &[&[f32]],
    ) -> Result<()> {
        self.record(compiled, batch, inputs, self.repeat)
    }

    /// Runs a step only once, because it updates a state in place.
    pub fn step_once(
        &mut self,
        compiled: &mut CompiledProgram,
        batch: &Batch,
        inputs: &[&[f32]],
    ) -> Result<()> {
        self.record(compiled, batch, inputs, false)
    }

    fn record(
        &mut self,
        compiled: &mut CompiledProgram,
        batch: &Batch,
        inputs: &[&[f32]],
        repeat: bool,
    ) -> Result<()> {
        let CompiledProgram(program, executable) = compiled;
        let run = |executable: &mut dyn Executable, batch: &Batch| -> Result<Vec<Vec<u32>>> {
            executable.poison()?;
            executable.run(batch, inputs)?;
            Ok((0..program.outputs().len()).map(|index| executable.output(index).into()).collect())
        };
        let is_invariant = repeat && self.device.caps().batch_invariant;
        let has_phases = is_invariant && self.device.caps().kernels_by_phase;
        let phases = match has_phases && batch.images == 0 {
            true if batch.has_row_slots() => vec![Some(Phase::Decode)],
            true => vec![Some(Phase::Decode), Some(Phase::Prefill)],
            false => vec![batch.phase],
        };
        let mut observed = Vec::from_iter(program.outputs().iter().map(|_| vec![]));
        for phase in phases {
            let batch = &Batch { phase, ..batch.clone() };
            let outputs = run(executable.as_mut(), batch)?;
            if is_invariant {
                check_invariance(program, executable.as_mut(), batch, inputs)?;
            }
            let repeatable = !repeat || run(executable.as_mut(), batch)? == outputs;
            for ((words, &value), each) in
                outputs.into_iter().zip(program.outputs()).zip(&mut observed)
            {
                let info = &program[value];
                let width = info.image_shape.map_or(info.width, |grid| grid.channels);
                each.push(match info.element {
                    _ if !repeatable => Observation::Unrepeatable,
                    Element::U32 => Observation::Ids(words),
                    _ => Observation::Floats { values: bytemuck::cast_vec(words), width },
                });
            }
        }
        let merged = |mut each: Vec<_>| match each.len() {
            1 => each.remove(0),
            _ => Observation::Phases(each),
        };
        self.observations.extend(observed.into_iter().map(merged));
        Ok(())
    }

    /// Runs steps with as many in flight as the device takes, and records the ids that each gives.
    pub fn pipeline(&mut self, program: &Program, limits: Limits, batches: &[Batch]) -> Result<()> {
        let mut executable = self.device.compile(program, limits)?;
        let mut unsent = batches.iter();
        for batch in unsent.by_ref().take(self.device.caps().steps_in_flight - 1) {
            executable.submit(batch, &[])?;
        }
        for _ in batches {
            unsent.next().map_or(Ok(()), |batch| executable.submit(batch, &[]))?;
            executable.wait()?;
            self.observations.push(Observation::Ids(executable.output(0).into()));
        }
        Ok(())
    }

    /// Runs a program with one input on random rows, once for each row count.
    pub fn map_rows(&mut self, builder: Builder, counts: &[usize], std_dev: f32) -> Result<()> {
        let max_rows = counts.iter().copied().max().unwrap_or(1);
        let mut compiled = self.compile(builder, Limits::rows(max_rows))?;
        let width = compiled.0[compiled.0.inputs()[0]].width;
        counts.iter().try_for_each(|&rows| {
            let input = self.floats(rows * width, std_dev);
            self.step(&mut compiled, &Batch::of_rows(rows), &[&input])
        })
    }

    /// Records the content of a tensor of floats, in rows of `width`.
    pub fn observe(&mut self, tensor: &Tensor, width: usize) -> Result<()> {
        let mut values = vec![0.0; tensor.spec().len];
        self.device.read(tensor, 0, bytemuck::cast_slice_mut(&mut values))?;
        self.observations.push(Observation::Floats { values, width });
        Ok(())
    }
}

impl Rounding {
    /// The rounding that a matmul with weights of this format is allowed.
    pub(super) fn of(format: Format) -> Self {
        match format.layout().encoding {
            Encoding::Float(_) | Encoding::Fp8 { .. } => Self::Half,
            Encoding::Quantised(..) => Self::Int8,
        }
    }
}

/// `columns`, rounded up to a whole number of the format's blocks.
pub fn whole_blocks(format: Format, columns: usize) -> usize {
    columns.next_multiple_of(format.layout().block_weights)
}

/// The same, unless a row of the format may end in a partial block.
pub fn row_length(format: Format, columns: usize) -> usize {
    format.layout().row_bytes(columns).map_or(whole_blocks(format, columns), |_| columns)
}
