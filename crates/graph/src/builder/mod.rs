//! Builds a program one op at a time, checking shapes on the way.

use quantmill_quant::Shape;

use crate::{
    AXES, Activation, AttentionLayer, Element, Epilogue, Error, Linear, Location, Lora, Norm, Op,
    Precision, Program, Projection, Residual, Result, Rows, StateGroup, Tensor, TensorSpec, Value,
    ValueInfo, Weight,
};

/// Returns a shape error from the enclosing function unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $op:expr, $($problem:tt)+) => {
        if !$holds {
            return Err(Error::Shape { op: $op, problem: format!($($problem)+) });
        }
    };
}

mod experts;
mod images;
mod outputs;
mod rows;
mod sequences;

/// A program under construction. Each method appends the [`Op`] of its name.
#[derive(Debug)]
pub struct Builder {
    program: Program,
    /// The layers of another program whose KV caches this one may read.
    foreign_layers: Vec<AttentionLayer>,
}

impl Builder {
    /// Starts an empty program.
    pub fn new(precision: Precision) -> Self {
        let (values, ops, inputs, outputs) = Default::default();
        let state_groups = vec![StateGroup::FULL];
        Self::extending(Program { precision, state_groups, values, ops, inputs, outputs })
    }

    /// Starts a program that takes the page tables of `other`, and may attend over its KV caches.
    pub fn reading_caches_of(other: &Program) -> Self {
        let mut builder = Self::new(other.precision);
        builder.program.state_groups.clone_from(&other.state_groups);
        builder.foreign_layers.extend(other.kv_cache_owners().map(|op| op.layer.clone()));
        builder
    }

    /// Reopens a finished program, to append more ops.
    pub fn extending(program: Program) -> Self {
        Self { program, foreign_layers: vec![] }
    }

    /// The program so far.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The finished program.
    pub fn finish(self) -> Program {
        self.program
    }

    /// Floats that the host passes to each step, with a row for each token.
    pub fn input(&mut self, width: usize) -> Result<Value> {
        self.input_in(Rows::Tokens, width)
    }

    /// The same in any row space.
    pub fn input_in(&mut self, rows: Rows, width: usize) -> Result<Value> {
        ensure!(width > 0, "input", "rows must not be empty");
        let value = self.floats(rows, width);
        self.program.inputs.push(value);
        Ok(value)
    }

    /// Rows of floats that are already on the device.
    pub fn tensor_input(&mut self, tensor: &Tensor, width: usize) -> Result<Value> {
        self.tensor_input_in(Rows::Tokens, tensor, width)
    }

    /// The same in any row space.
    pub fn tensor_input_in(&mut self, rows: Rows, tensor: &Tensor, width: usize) -> Result<Value> {
        ensure!(width > 0, "tensor input", "rows must not be empty");
        let value = self.floats(rows, width);
        self.place_in_tensor("tensor input", value, tensor).map(|()| value)
    }

    /// Makes the op that computes `value` write it to `tensor`, where it stays after the step.
    pub fn store(&mut self, value: Value, tensor: &Tensor) -> Result<()> {
        let unplaced = matches!(self.info("store", value)?.location, Location::Scratch);
        let computed = !self.program.inputs.contains(&value);
        ensure!(unplaced && computed, "store", "only an op's result can be stored, and only once");
        self.place_in_tensor("store", value, tensor)
    }

    /// Sends `value` to the host after each step, and returns its index among the outputs.
    pub fn output(&mut self, value: Value) -> Result<usize> {
        self.info("output", value)?;
        self.program.outputs.push(value);
        Ok(self.program.outputs.len() - 1)
    }

    /// Looks up the batch's tokens.
    pub fn embed(&mut self, table: &Weight, scale: f32) -> Result<Value> {
        self.push_embed(table, scale, None)
    }

    /// Looks up each token's coordinate on one axis, as for learned positions and token types.
    pub fn embed_coordinate(&mut self, table: &Weight, axis: usize) -> Result<Value> {
        ensure!(axis < AXES, "embed", "there is no axis {axis} among {AXES}");
        self.push_embed(table, 1.0, Some(axis))
    }

    /// RMS norm of each row.
    pub fn norm(&mut self, input: Value, norm: &Norm) -> Result<Value> {
        check_vector("norm", "the norm weight", Some(&norm.weight), self.shape("norm", input)?.1)?;
        self.head_norm(input, norm)
    }

    /// RMS norm of each head of each row. A head is as wide as the norm's weight.
    pub fn head_norm(&mut self, input: Value, norm: &Norm) -> Result<Value> {
        let (rows, width) = self.shape("norm", input)?;
        check_norm_in_runs("norm", norm, width)?;
        let output = self.floats(rows, width);
        self.push(Op::Norm { input, norm: norm.clone(), output }, output)
    }

    /// `scale * (base + norm(branch))`. The norm's weight may be shorter than a row.
    pub fn post_norm(
        &mut self,
        base: Value,
        branch: Value,
        norm: &Norm,
        scale: Option<&Tensor>,
    ) -> Result<Value> {
        const OP: &str = "post-norm";
        let output = self.output_like_both(OP, base, branch)?;
        check_norm_in_runs(OP, norm, self.program[output].width)?;
        check_vector(OP, "the scale", scale, 1)?;
        self.push(
            Op::PostNorm { branch, norm: norm.clone(), base, scale: scale.cloned(), output },
            output,
        )
    }

    /// `input weightᵀ + bias`, plus the LoRA term of each row's adapter.
    pub fn linear(&mut self, input: Value, projection: &Projection) -> Result<Value> {
        let (rows, width) = self.shape("linear", input)?;
        let height = projection.shape().rows;
        check_projection("linear", projection, Shape::matrix(height, width))?;
        let output = self.floats(rows, height);
        let (projections, epilogue) = (vec![projection.clone()], Epilogue::Separate(vec![output]));
        self.push(Op::Linear(Linear { input, norm: None, projections, epilogue }), output)
    }

    /// Multiplies each head of a row by its own matrix of the stack.
    pub fn head_linear(&mut self, input: Value, stack: &Weight) -> Result<Value> {
        let ((rows, width), shape) = (self.shape("head linear", input)?, stack.shape());
        let fits = shape.stack * shape.columns == width;
        ensure!(fits, "head linear", "{stack:?} does not match rows of {width}");
        let output = self.floats(rows, shape.stack * shape.rows);
        self.push(
            Op::HeadLinear { input, projection: Projection::of(stack.clone()), output },
            output,
        )
    }

    /// `activation(gate) * up`, where `gate` has an element for each head of `up`.
    pub fn gate_heads(&mut self, gate: Value, up: Value, activation: Activation) -> Result<Value> {
        let ((rows, heads), (up_rows, width)) =
            (self.shape("gate", gate)?, self.shape("gate", up)?);
        let fits = rows == up_rows && width.is_multiple_of(heads);
        ensure!(fits, "gate", "{up_rows:?} rows of {width} are not {heads} heads for {rows:?}");
        let output = self.floats(rows, width);
        self.push(Op::Gate { gate, up, up_offset: 0, activation, output }, output)
    }

    /// `activation(gate) * up`
    pub fn gate(&mut self, gate: Value, up: Value, activation: Activation) -> Result<Value> {
        let output = self.output_like_both("gate", gate, up)?;
        self.push(Op::Gate { gate, up, up_offset: 0, activation, output }, output)
    }

    /// The same with the columns of `up` from `up_offset` on, as many as `gate` has.
    pub fn gate_columns(
        &mut self,
        gate: Value,
        up: Value,
        up_offset: usize,
        activation: Activation,
    ) -> Result<Value> {
        let ((rows, width), (up_rows, up_width)) =
            (self.shape("gate", gate)?, self.shape("gate", up)?);
        let fits = rows == up_rows && up_offset.saturating_add(width) <= up_width;
        ensure!(
            fits,
            "gate",
            "{up_rows:?} rows of {up_width} have no {width} columns from {up_offset} on for {rows:?}"
        );
        let output = self.floats(rows, width);
        self.push(Op::Gate { gate, up, up_offset, activation, output }, output)
    }

    /// `base + scale * branch`
    pub fn add(&mut self, base: Value, branch: Value, scale: f32) -> Result<Value> {
        let output = self.output_like_both("add", base, branch)?;
        self.push(Op::Add { branch, residual: Residual { base, scale }, output }, output)
    }

    /// `softcap * tanh(input / softcap)`
    pub fn softcap(&mut self, input: Value, softcap: f32) -> Result<Value> {
        ensure!(is_softcap(softcap), "softcap", "the softcap is {softcap}, not a positive number");
        let output = self.output_like_both("softcap", input, input)?;
        self.push(Op::Softcap { input, softcap, output }, output)
    }

    fn push_embed(&mut self, table: &Weight, scale: f32, axis: Option<usize>) -> Result<Value> {
        ensure!(table.shape().stack == 1, "embed", "{table:?} is not one matrix");
        let output = self.floats(Rows::Tokens, table.shape().columns);
        self.push(Op::Embed { table: table.clone(), scale, axis, previous: None, output }, output)
    }

    fn push<T>(&mut self, op: Op, result: T) -> Result<T> {
        self.program.ops.push(op);
        Ok(result)
    }

    fn value(&mut self, rows: Rows, width: usize, element: Element) -> Value {
        self.program.values.push(ValueInfo {
            rows,
            width,
            image_shape: None,
            element,
            location: Location::Scratch,
        });
        Value(self.program.values.len() - 1)
    }

    fn floats(&mut self, rows: Rows, width: usize) -> Value {
        self.value(rows, width, Element::F32)
    }

    fn output_like_both(&mut self, op: &'static str, first: Value, second: Value) -> Result<Value> {
        let (first, second) = (self.shape(op, first)?, self.shape(op, second)?);
        ensure!(first == second, op, "the operands are {first:?} and {second:?}");
        Ok(self.floats(first.0, first.1))
    }

    /// Locates `value` in `tensor`. A tensor may hold only one value, so that no op can read what
    /// it writes.
    fn place_in_tensor(&mut self, op: &'static str, value: Value, tensor: &Tensor) -> Result<()> {
        let element = self.program[value].element;
        ensure!(tensor.spec().element == element, op, "{tensor:?} cannot hold {element:?}");
        let holds = |info: &ValueInfo| matches!(&info.location, Location::Tensor(location) if location.is(tensor));
        ensure!(!self.program.values.iter().any(holds), op, "the program already uses this tensor");
        self.program.values[value.0].location = Location::Tensor(tensor.clone());
        Ok(())
    }

    fn info(&self, op: &'static str, value: Value) -> Result<&ValueInfo> {
        ensure!(value.0 < self.program.values.len(), op, "the value is from another program");
        Ok(&self.program[value])
    }

    /// The rows and width of an operand, which must hold floats.
    fn shape(&self, op: &'static str, value: Value) -> Result<(Rows, usize)> {
        let info = self.info(op, value)?;
        ensure!(info.element == Element::F32, op, "the operand holds ids, not floats");
        ensure!(info.image_shape.is_none(), op, "the operand holds images, not rows");
        Ok((info.rows, info.width))
    }
}

fn is_softcap(softcap: f32) -> bool {
    softcap.is_normal() && softcap > 0.0
}

fn check_norm_in_runs(op: &'static str, norm: &Norm, width: usize) -> Result<()> {
    let len = norm.weight.spec().len;
    ensure!(
        width.is_multiple_of(len),
        op,
        "a norm weight of {len} does not divide rows of {width}"
    );
    check_vector(op, "the norm weight", Some(&norm.weight), len)
}

fn check_projection(op: &'static str, projection: &Projection, shape: Shape) -> Result<()> {
    let weight = &projection.weight;
    ensure!(weight.shape() == shape, op, "{weight:?} should be {shape}");
    check_vector(op, "the bias", projection.bias.as_ref(), shape.stack * shape.rows)?;
    check_lora(op, projection.lora.as_ref(), weight)
}

fn check_vector(op: &'static str, what: &str, tensor: Option<&Tensor>, len: usize) -> Result<()> {
    if let Some(tensor) = tensor {
        ensure!(
            tensor.spec() == TensorSpec::floats(len),
            op,
            "{what} is {tensor:?}, not {len} floats"
        );
    }
    Ok(())
}

pub(crate) fn check_lora(op: &'static str, lora: Option<&Lora>, weight: &Weight) -> Result<()> {
    let Some(factors @ &Lora { rank, .. }) = lora else { return Ok(()) };
    let (step, max, shape) = (Lora::RANK_STEP, Lora::MAX_RANK, weight.shape());
    let padded = rank.is_multiple_of(step) && (step..=max).contains(&rank);
    ensure!(padded, op, "the rank is {rank}, not a multiple of {step} up to {max}");
    let vectors = factors.adapters(shape).max(1) * shape.stack * rank;
    check_vector(op, "the down factor", Some(&factors.down), vectors * shape.columns)?;
    check_vector(op, "the up factor", Some(&factors.up), vectors * shape.rows)
}
