//! Runs a family's function with no device and no weights. That gives its program, and from the
//! program follow the tensors that its files must have, its KV caches and its costs.

use std::collections::BTreeMap;

use quantmill_graph::{
    Builder, Element, ExpertSelection, Heads, KvCache, Precision, Projection, Rows, Tensor,
    TensorSpec, Value, Weight,
};
use quantmill_quant::Shape;

use crate::architecture::Trunk;
use crate::convention::Conversion;
use crate::drafter::{HIDDEN_INPUT, HIDDEN_OUTPUT, TARGET_EMBEDDING, TARGET_HEAD};
use crate::join::Join;
use crate::keys::FileKind;
use crate::{Architecture, Declaration, Error, ParameterKind, Result};

/// The shape of each tensor in a model's files, by its name in GGUF.
pub type Shapes = BTreeMap<String, Shape>;

/// What a family's function has built so far.
pub struct Recording<'a> {
    kind: FileKind,
    shapes: &'a Shapes,
    /// If a drafter is being traced that needs its target, that model.
    target: Option<&'a Architecture>,
    pub builder: Builder,
    pub trunk: Option<Trunk>,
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
    pub fn new(
        kind: FileKind,
        shapes: &'files Shapes,
        target: Option<&'files Architecture>,
    ) -> Self {
        let (trunk, declarations, constants, joins, ignored_modules, routes) = Default::default();
        // Binding sets the precision.
        let alone = Builder::new(Precision::default());
        let builder = target.map_or(alone, |target| Builder::reading_caches_of(target.body()));
        Self {
            kind,
            shapes,
            target,
            builder,
            trunk,
            declarations,
            constants,
            joins,
            ignored_modules,
            routes,
        }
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

    /// The view for the modules whose names start with `name` within this one.
    pub fn scope(&mut self, name: &str) -> Trace<'_, 'files> {
        Trace { prefix: format!("{}{name}.", self.prefix), recording: self.recording }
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

    /// Whether a checkpoint's `setting` is on or, in another kind of file, the tensor is there.
    pub fn has(&self, tensor: &str, setting: bool) -> bool {
        if self.recording.kind == FileKind::Checkpoint {
            setting
        } else {
            self.shape(tensor).is_some()
        }
    }

    /// `x weightᵀ + bias`, with `rows` outputs. GGUF and CMF have no key for biases, so for them a
    /// module also has a bias if the file has one for that module, here or in the first layer.
    pub fn linear(&mut self, x: Value, module: &str, rows: usize, bias: bool) -> Result<Value> {
        let Recording { kind, shapes, .. } = self.recording;
        let has_bias = |prefix: &str| shapes.contains_key(&format!("{prefix}{module}.bias"));
        let implied =
            *kind != FileKind::Checkpoint && (has_bias("blk.0.") || has_bias(&self.prefix));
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

    /// `[first | second] weightᵀ`, with `rows` outputs, for two values of one width. Each is
    /// multiplied with its half of the weight, so they need not be joined.
    pub fn linear_of_pair(&mut self, pair: [Value; 2], module: &str, rows: usize) -> Result<Value> {
        let half = Shape::matrix(rows, self.width(pair[0]));
        self.weight(module, ParameterKind::Projection, Shape::matrix(rows, 2 * half.columns));
        self.last_declared().is_halved = true;
        let names = self.last_declared().names_of_halves();
        let [left, right] = names.map(|name| Projection::of(Weight::named(&name, half)));
        let first = self.ops().linear(pair[0], &left)?;
        let second = self.ops().linear(pair[1], &right)?;
        Ok(self.ops().add(first, second, 1.0)?)
    }

    /// `normed headᵀ`, softcapped if need be. These are the last ops of a model.
    pub fn logits(&mut self, normed: Value, head: Weight, softcap: Option<f32>) -> Result<Value> {
        let trunk = Trunk { program: self.ops().program().clone(), normed, softcap };
        self.recording.trunk = Some(trunk);
        let logits = self.ops().linear(normed, &Projection::of(head))?;
        Ok(softcap.map_or(Ok(logits), |softcap| self.ops().softcap(logits, softcap))?)
    }

    /// The model that this one drafts for. It is an error if it is not being traced as a drafter.
    pub fn target(&self) -> Result<&'files Architecture> {
        self.recording.target.ok_or(Error::DrafterAlone)
    }

    /// For each row of a drafter: a hidden state of its target's width, and the target's embedding
    /// of the row's token.
    pub fn drafter_inputs(&mut self) -> Result<(Value, Value)> {
        let target = self.target()?;
        let tensor = Tensor::named(HIDDEN_INPUT, TensorSpec::floats(target.hidden()));
        let hidden = self.ops().tensor_input(&tensor, target.hidden())?;
        let table = Weight::named(TARGET_EMBEDDING, target.table_shape());
        Ok((hidden, self.ops().embed(&table, target.embedding_scale())?))
    }

    /// Keeps a drafter's hidden state for its next draft.
    pub fn drafter_output(&mut self, hidden: Value) -> Result<()> {
        let tensor = Tensor::named(HIDDEN_OUTPUT, TensorSpec::floats(self.width(hidden)));
        Ok(self.ops().store(hidden, &tensor)?)
    }

    /// The head of the model that this one drafts for.
    pub fn target_head(&self) -> Result<Weight> {
        Ok(Weight::named(TARGET_HEAD, self.target()?.table_shape()))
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
        let join = Join {
            module: name(module),
            groups,
            segments,
            is_required_in_gguf: false,
            transposed_part: None,
        };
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
    pub fn recurrent_state(&self, slot_len: usize) -> Tensor {
        Tensor::named(&format!("{}state", self.prefix), TensorSpec::floats(slot_len))
    }

    /// Lets a benchmark see which experts were selected.
    pub fn expose_route(&mut self, selection: ExpertSelection) {
        self.recording.routes.push(selection.experts);
    }

    fn declare(&mut self, name: &str, kind: ParameterKind, shape: Shape) -> &str {
        let (name, conversion) = (format!("{}{name}", self.prefix), Conversion::default());
        let (rope_heads, is_halved) = (None, false);
        let declaration =
            Declaration { name, kind, shape, rope_heads, conversion, scale: 1.0, is_halved };
        self.recording.declarations.push(declaration);
        &self.last_declared().name
    }
}
