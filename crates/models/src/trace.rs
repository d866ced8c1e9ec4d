//! Runs a family's function with no device and no weights. That gives its program, and from the
//! program follow the tensors that its files must have, its KV caches and its costs.

use std::collections::BTreeMap;

use quantmill_graph::{
    Builder, DeltaHeads, Element, ExpertSelection, Heads, KvCache, Precision, Projection, Rows,
    Tensor, TensorSpec, Value, Weight,
};
use quantmill_quant::Shape;

use crate::convention::Conversion;
use crate::join::Join;
use crate::keys::FileKind;
use crate::{Declaration, ParameterKind, Result};

/// The shape of each tensor in a model's files, by its name in GGUF.
pub type Shapes = BTreeMap<String, Shape>;

/// What a family's function has built so far.
pub struct Recording<'a> {
    kind: FileKind,
    shapes: &'a Shapes,
    pub builder: Builder,
    pub declarations: Vec<Declaration>,
    /// Vectors that follow from the settings, with their names.
    pub constants: Vec<(String, Vec<f32>)>,
    pub joins: Vec<Join>,
    /// Modules that files may have, and that play no part in the model.
    pub ignored_modules: Vec<String>,
    /// The ids of the experts that each MoE layer selects.
    pub routes: Vec<Value>,
}

/// A view of a recording for the whole model, or for one layer. Names are relative to it.
pub struct Trace<'a, 'files> {
    recording: &'a mut Recording<'files>,
    prefix: String,
}

impl<'files> Recording<'files> {
    pub fn new(kind: FileKind, shapes: &'files Shapes) -> Self {
        let (declarations, constants, joins, ignored_modules, routes) = Default::default();
        // Binding sets the precision.
        let builder = Builder::new(Precision::default());
        Self { kind, shapes, builder, declarations, constants, joins, ignored_modules, routes }
    }

    pub fn model(&mut self) -> Trace<'_, 'files> {
        Trace { recording: self, prefix: String::new() }
    }
}

impl<'files> Trace<'_, 'files> {
    /// The view for one layer.
    pub fn layer(&mut self, index: usize) -> Trace<'_, 'files> {
        Trace { recording: self.recording, prefix: format!("blk.{index}.") }
    }

    /// For adding ops to the program.
    pub fn ops(&mut self) -> &mut Builder {
        &mut self.recording.builder
    }

    /// The width of a value's rows.
    pub fn width(&self, value: Value) -> usize {
        self.recording.builder.program()[value].width
    }

    /// The rows of `value` that want a result, unless it has only those already.
    pub fn output_rows(&mut self, value: Value) -> Result<Value> {
        let is_selected = self.recording.builder.program()[value].rows == Rows::Outputs;
        Ok(if is_selected { value } else { self.ops().select_outputs(value)? })
    }

    /// The shape of a tensor in the files. Use it for settings that GGUF or CMF imply only by their
    /// tensors.
    pub fn shape(&self, name: &str) -> Option<Shape> {
        self.recording.shapes.get(&format!("{}{name}", self.prefix)).copied()
    }

    /// `x weightᵀ + bias`, with `rows` outputs. GGUF and CMF have no key for biases, so for them a
    /// module also has a bias if the file has one for that module in the first layer.
    pub fn linear(&mut self, x: Value, module: &str, rows: usize, bias: bool) -> Result<Value> {
        let Recording { kind, shapes, .. } = self.recording;
        let implied =
            *kind != FileKind::Checkpoint && shapes.contains_key(&format!("blk.0.{module}.bias"));
        let weight =
            self.weight(module, ParameterKind::Projection, Shape::matrix(rows, self.width(x)));
        let bias = (bias || implied).then(|| self.vector(&format!("{module}.bias"), rows));
        Ok(self.ops().linear(x, &Projection { weight, bias, lora: None })?)
    }

    /// The same for `heads` heads of width `dim` that RoPE will rotate.
    pub fn rotated_linear(
        &mut self,
        x: Value,
        module: &str,
        [heads, dim]: [usize; 2],
        bias: bool,
    ) -> Result<Value> {
        let first = self.recording.declarations.len();
        let output = self.linear(x, module, heads * dim, bias)?;
        for declaration in &mut self.recording.declarations[first..] {
            declaration.rope_heads = Some(heads);
        }
        Ok(output)
    }

    /// Declares the matrix of a module, or its stack of matrices.
    pub fn weight(&mut self, module: &str, kind: ParameterKind, shape: Shape) -> Weight {
        Weight::named(self.declare(&format!("{module}.weight"), kind, shape), shape)
    }

    /// Declares a norm's weight or a bias.
    pub fn vector(&mut self, name: &str, len: usize) -> Tensor {
        self.vectors(name, 1, len)
    }

    /// Declares `count` vectors of one length, one after another in one tensor.
    pub fn vectors(&mut self, name: &str, count: usize, len: usize) -> Tensor {
        let name = self.declare(name, ParameterKind::Vector, Shape::matrix(count, len));
        Tensor::named(name, TensorSpec::floats(count * len))
    }

    /// Says that a file may store several modules as the one matrix `module`. See [`Join`].
    pub fn join(&mut self, module: &str, groups: usize, segments: &[(&str, usize)]) -> &mut Join {
        let name = |module: &str| format!("{}{module}", self.prefix);
        let segments = segments.iter().map(|&(part, rows)| (name(part), rows)).collect();
        let join = Join { module: name(module), groups, segments, is_required_in_gguf: false };
        self.recording.joins.push(join);
        self.recording.joins.last_mut().expect("one was just added")
    }

    /// Says that a file may have this module, although the model does not use it.
    pub fn ignore(&mut self, module: &str) {
        self.recording.ignored_modules.push(format!("{}{module}", self.prefix));
    }

    /// The tensor that was declared last, for saying more about it.
    pub fn last_declared(&mut self) -> &mut Declaration {
        self.recording.declarations.last_mut().expect("a tensor has been declared")
    }

    /// A vector that is in no file. Layers that ask for the same values share one.
    pub fn constant(&mut self, name: &str, values: Vec<f32>) -> Tensor {
        let (constants, spec) = (&mut self.recording.constants, TensorSpec::floats(values.len()));
        let index = constants.iter().position(|(_, known)| *known == values).unwrap_or_else(|| {
            constants.push((format!("{}{name}", self.prefix), values));
            constants.len() - 1
        });
        Tensor::named(&constants[index].0, spec)
    }

    /// Declares this layer's KV cache. Its size is chosen when the program is bound.
    pub fn kv_cache(&self, heads: Heads) -> KvCache {
        let spec = KvCache::spec(heads, 1, Element::F16);
        let [keys, values] = ["k_cache", "v_cache"]
            .map(|name| Tensor::named(&format!("{}{name}", self.prefix), spec));
        KvCache { keys, values }
    }

    /// Declares this layer's recurrent state. Its slots are counted when the program is bound.
    pub fn recurrent_state(&self, heads: DeltaHeads) -> Tensor {
        Tensor::named(&format!("{}state", self.prefix), heads.state_spec(1))
    }

    /// Lets a benchmark see which experts were selected.
    pub fn expose_route(&mut self, selection: ExpertSelection) {
        self.recording.routes.push(selection.experts);
    }

    fn declare(&mut self, name: &str, kind: ParameterKind, shape: Shape) -> &str {
        let (name, conversion) = (format!("{}{name}", self.prefix), Conversion::default());
        let declaration =
            Declaration { name, kind, shape, rope_heads: None, conversion, scale: 1.0 };
        self.recording.declarations.push(declaration);
        &self.last_declared().name
    }
}
