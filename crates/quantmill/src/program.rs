//! Programs over rows: building, compiling and running them.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use quantmill_graph::{
    self as graph, Activation, Batch, Executable, Limits, Norm, Projection, Routing, Scoring,
    Weight,
};

use crate::{Device, Error, ErrorKind, Experts, Matrix, Precision, Result, Tensor};

/// Rows of floats within one [`Builder`]. All have as many rows as the run is given.
#[derive(Clone, Copy, Debug)]
pub struct Value {
    builder: u64,
    inner: graph::Value,
}

/// Chains ops into a [`Program`], which is compiled once and run many times. Shapes are checked as
/// ops are added, and neighbouring ops are fused where that is faster.
///
/// ```
/// use quantmill::{Builder, Device, Format, Matrix, Shape, Tensor};
///
/// let device = Device::open("cpu")?;
/// let weights = Matrix::quantise(&device, Format::Q4_0, Shape::matrix(32, 32), &[0.25; 1024])?;
/// let gain = Tensor::from_slice(&device, &[1.0; 32])?;
///
/// // y = x + norm(x) Wᵀ
/// let mut builder = Builder::new(&device);
/// let x = builder.input(32)?;
/// let normed = builder.rms_norm(x, &gain, 1e-5)?;
/// let branch = builder.linear(normed, &weights, None)?;
/// let y = builder.add(x, branch)?;
/// builder.output(y)?;
/// let mut program = builder.compile(16)?;
///
/// let outputs = program.run(2, &[&[3.0; 2 * 32]])?;
/// assert!(outputs[0].iter().all(|y| (y - 11.0).abs() < 0.1));
/// # Ok::<(), quantmill::Error>(())
/// ```
#[derive(Debug)]
pub struct Builder {
    pub(crate) device: Device,
    pub(crate) inner: graph::Builder,
    /// Distinguishes this builder's values from those of any other.
    id: u64,
}

impl Builder {
    /// Starts a program in fast precision.
    pub fn new(device: &Device) -> Self {
        Self::with_precision(device, Precision::Fast)
    }

    /// Starts a program.
    pub fn with_precision(device: &Device, precision: Precision) -> Self {
        let id = RandomState::new().hash_one(());
        Self { device: device.clone(), inner: graph::Builder::new(precision), id }
    }

    /// Rows of `width` floats that each run takes from the host.
    pub fn input(&mut self, width: usize) -> Result<Value> {
        self.add_op(|inner| inner.input(width))
    }

    /// Rows of `width` floats that each run reads from the start of `tensor`.
    pub fn load(&mut self, tensor: &Tensor, width: usize) -> Result<Value> {
        let tensor = self.tensor(tensor)?;
        self.add_op(|inner| inner.tensor_input(&tensor, width))
    }

    /// Has each run return `value` to the host.
    pub fn output(&mut self, value: Value) -> Result<()> {
        Ok(self.inner.output(self.value(value)?).map(drop)?)
    }

    /// Has each run write an op's result to the start of `tensor`, which the program must not load
    /// or store otherwise.
    pub fn store(&mut self, value: Value, tensor: &Tensor) -> Result<()> {
        Ok(self.inner.store(self.value(value)?, &self.tensor(tensor)?)?)
    }

    /// `x Wᵀ + bias`
    pub fn linear(&mut self, x: Value, matrix: &Matrix, bias: Option<&Tensor>) -> Result<Value> {
        let bias = bias.map(|bias| self.tensor(bias)).transpose()?;
        let (x, projection) =
            (self.value(x)?, Projection { weight: self.weight(matrix)?, bias, lora: None });
        self.add_op(|inner| inner.linear(x, &projection))
    }

    /// `gain * x / sqrt(mean(x²) + epsilon)`, row by row.
    pub fn rms_norm(&mut self, x: Value, gain: &Tensor, epsilon: f32) -> Result<Value> {
        let (x, norm) = (self.value(x)?, Norm { weight: self.tensor(gain)?, epsilon });
        self.add_op(|inner| inner.norm(x, &norm))
    }

    /// `silu(gate) * up`
    pub fn swiglu(&mut self, gate: Value, up: Value) -> Result<Value> {
        let (gate, up) = (self.value(gate)?, self.value(up)?);
        self.add_op(|inner| inner.gate(gate, up, Activation::Silu))
    }

    /// `base + branch`
    pub fn add(&mut self, base: Value, branch: Value) -> Result<Value> {
        let (base, branch) = (self.value(base)?, self.value(branch)?);
        self.add_op(|inner| inner.add(base, branch, 1.0))
    }

    /// Routes each row to its experts, and mixes their results.
    pub fn experts(&mut self, x: Value, experts: &Experts) -> Result<Value> {
        let Experts { top_k, renormalise, scale, .. } = *experts;
        let scoring = if experts.sigmoid { Scoring::Sigmoid } else { Scoring::Softmax };
        let selection_bias = experts.selection_bias.map(|bias| self.tensor(bias)).transpose()?;
        let routing = Routing {
            scoring,
            top_k,
            renormalise,
            selection_bias,
            scale,
            expert_scales: None,
            groups: None,
        };
        let (x, router) = (self.value(x)?, self.weight(experts.router)?);
        let [gate, up, down] = experts.stacks.map(|stack| self.weight(stack));
        let stacks = [gate?, up?, down?].map(Projection::of);
        self.add_op(|inner| {
            let selection = inner.route(x, &Projection::of(router), &routing)?;
            inner.experts(x, selection, stacks, Activation::Silu)
        })
    }

    /// Compiles the program for runs of up to `max_rows` rows, and allocates its scratch memory.
    pub fn compile(self, max_rows: usize) -> Result<Program> {
        Error::check_shape(max_rows > 0, || "a program must take at least one row".into())?;
        let program = self.inner.finish();
        let limits =
            if takes_images(&program) { Limits::images(max_rows) } else { Limits::rows(max_rows) };
        graph::plan(&program.fused(), limits, self.device.0.caps().max_tensor_bytes)?;
        let executable = self.device.0.compile(&program, limits)?;
        Ok(Program { executable, batch: Batch::default(), max_rows, inner: program })
    }

    fn add_op(
        &mut self,
        op: impl FnOnce(&mut graph::Builder) -> graph::Result<graph::Value>,
    ) -> Result<Value> {
        Ok(Value { builder: self.id, inner: op(&mut self.inner)? })
    }

    fn value(&self, value: Value) -> Result<graph::Value> {
        let foreign = || Error::new(ErrorKind::Input, "the value is from another builder");
        (value.builder == self.id).then_some(value.inner).ok_or_else(foreign)
    }

    pub(crate) fn tensor(&self, tensor: &Tensor) -> Result<graph::Tensor> {
        self.check_device("a tensor", &tensor.device).map(|()| tensor.inner.clone())
    }

    fn weight(&self, matrix: &Matrix) -> Result<Weight> {
        self.check_device("a matrix", &matrix.device).map(|()| matrix.weight.clone())
    }

    fn check_device(&self, what: &str, device: &Device) -> Result<()> {
        let same = Arc::ptr_eq(&self.device.0, &device.0);
        if same { Ok(()) } else { Err(graph::Error::WrongDevice(what.into()).into()) }
    }
}

/// A compiled chain of ops. It keeps its matrices and tensors alive.
pub struct Program {
    inner: graph::Program,
    executable: Box<dyn Executable>,
    batch: Batch,
    max_rows: usize,
}

impl Program {
    /// Runs it on `rows` rows, and waits. It takes a slice for each [`Builder::input`], and returns
    /// one for each [`Builder::output`], in the order in which they were added.
    pub fn run(&mut self, rows: usize, inputs: &[&[f32]]) -> Result<Vec<&[f32]>> {
        if rows > self.max_rows {
            let (what, limit) = ("the row count of a run".into(), self.max_rows);
            return Err(graph::Error::TooLarge { what, size: rows, limit }.into());
        }
        let needed = self.inner.inputs().iter().map(|&input| rows * self.inner[input].width);
        let given = inputs.iter().map(|input| input.len());
        Error::check_shape(needed.clone().eq(given.clone()), || {
            let (needed, given): (Vec<_>, Vec<_>) = (needed.collect(), given.collect());
            format!("{rows} rows need inputs of {needed:?} floats, not {given:?}")
        })?;
        if takes_images(&self.inner) {
            self.batch.images = rows;
        } else {
            self.batch.tokens.resize(rows, 0);
        }
        self.executable.run(&self.batch, inputs)?;
        Ok((0..self.inner.outputs().len()).map(|index| self.executable.floats(index)).collect())
    }
}

/// Whether `program` came from a [`crate::Chain`], whose rows are images.
fn takes_images(program: &graph::Program) -> bool {
    program.values().first().is_some_and(|value| value.rows == graph::Rows::Images)
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a program of {} ops for up to {} rows", self.inner.ops().len(), self.max_rows)
    }
}
