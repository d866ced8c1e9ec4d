//! All that is known of a model without its weights: the result of tracing its family's function.

use quantmill_graph::{AttentionLayer, Builder, Mask, Op, Program, Value};

use quantmill_quant::Shape;

use crate::convention::Conversion;
use crate::families::{Build, Family};
use crate::join::Join;
use crate::keys::{self, Keys, MAX_SIZE, Settings};
use crate::trace::{Recording, Shapes, Trace};
use crate::{Declaration, Error, Result};

/// What a program's first output is, for each output row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Head {
    /// A sampled token.
    Sample,
    /// A sampled token. Each further output has the experts that one MoE layer selected for every
    /// row.
    SampleWithRoutes,
    /// A token sampled after the row's logit biases and mask. The next two outputs are the top
    /// log-probabilities of the unprocessed logits: ids, then values.
    SampleProcessed,
    /// The log-probability of the row's target.
    LogProb,
    /// All logits.
    Logits,
}

/// A model's program, with placeholders for its weights and KV caches.
#[derive(Clone, Debug)]
pub struct Architecture {
    /// What its file calls it.
    pub name: &'static str,
    /// The most positions that it was made for.
    pub context: usize,
    /// The most rows that must share a step: those of a picture, if they see each other both ways.
    pub indivisible_rows: usize,
    pub(crate) family: &'static Family,
    pub(crate) settings: Settings,
    pub(crate) declarations: Vec<Declaration>,
    pub(crate) constants: Vec<(String, Vec<f32>)>,
    pub(crate) joins: Vec<Join>,
    ignored_modules: Vec<String>,
    /// The ops up to the logits.
    program: Program,
    logits: Value,
    routes: Vec<Value>,
    pub(crate) trunk: Option<Trunk>,
}

/// A program without its head, so that it can be given a smaller one.
#[derive(Clone, Debug)]
pub struct Trunk {
    pub program: Program,
    /// The head's input.
    pub normed: Value,
    /// That of the logits.
    pub softcap: Option<f32>,
}

impl Architecture {
    /// Runs `build`, which is the function of `family` unless the file is CMF.
    pub(crate) fn trace(
        family: &'static Family,
        build: Build,
        keys: Keys,
        shapes: &Shapes,
    ) -> Result<Self> {
        Self::trace_for(None, family, build, keys, shapes)
    }

    /// The same, but with a `target` it gives the drafter that the settings describe for that model.
    pub(crate) fn trace_for(
        target: Option<&Self>,
        family: &'static Family,
        build: impl FnOnce(&mut Keys, &mut Trace) -> Result<Value>,
        mut keys: Keys,
        shapes: &Shapes,
    ) -> Result<Self> {
        let is_gguf = keys.kind() == keys::FileKind::Gguf;
        let mut recording = Recording::new(keys.kind(), shapes, target);
        let logits = build(&mut keys, &mut recording.model())?;
        let Recording {
            builder,
            trunk,
            declarations,
            constants,
            joins,
            ignored_modules,
            routes,
            ..
        } = recording;
        let mut settings = keys.finish()?;
        let extended = settings.rope().map_or(0, |rope| rope.extended_context());
        let context = settings.get(keys::CONTEXT).unwrap_or(0).max(extended).min(MAX_SIZE);
        settings.replace(keys::CONTEXT, context);
        let name = if is_gguf { family.gguf.architecture } else { family.name() };
        let program = builder.finish();
        let traced = Self {
            name,
            context,
            indivisible_rows: 0,
            family,
            settings,
            declarations,
            constants,
            joins,
            ignored_modules,
            program,
            logits,
            routes,
            trunk,
        };
        traced.check_factors().map(|()| traced)
    }

    /// The program up to the logits. It has no outputs.
    pub fn body(&self) -> &Program {
        &self.program
    }

    /// What its function has returned: logits, or an encoder's rows.
    pub(crate) fn result(&self) -> Value {
        self.logits
    }

    /// The whole program of one step.
    pub fn program(&self, head: Head) -> Result<Program> {
        let (mut builder, logits) = (Builder::extending(self.program.clone()), self.logits);
        let results = match head {
            Head::Sample => vec![builder.sample(logits)?],
            Head::SampleWithRoutes => [&[builder.sample(logits)?], &self.routes[..]].concat(),
            Head::SampleProcessed => {
                let processed = builder.process_logits(logits)?;
                let sampled = builder.sample(processed)?;
                let (ids, log_probs) = builder.top_log_probs(logits, sampled)?;
                vec![sampled, ids, log_probs]
            }
            Head::LogProb => vec![builder.log_prob(logits)?],
            Head::Logits => vec![logits],
        };
        results.into_iter().try_for_each(|result| builder.output(result).map(drop))?;
        Ok(builder.finish())
    }

    /// Its vocabulary size, which is the width of the logits.
    pub fn vocabulary(&self) -> usize {
        self.program[self.logits].width
    }

    /// The width of its residual stream.
    pub fn hidden(&self) -> usize {
        self.settings.get(keys::HIDDEN).unwrap_or_default()
    }

    /// The count of its layers.
    pub fn layers(&self) -> usize {
        self.settings.get(keys::LAYERS).unwrap_or_default()
    }

    /// Its attention layers, in order.
    pub fn attention_layers(&self) -> impl Iterator<Item = &AttentionLayer> {
        self.program.attention_ops().map(|op| &op.layer)
    }

    /// Whether the rows of a picture see each other both ways, in any of its layers.
    pub fn sees_pictures_both_ways(&self) -> bool {
        self.attention_layers().any(|layer| layer.mask == Mask::ByRow)
    }

    /// Whether its RoPE turns a picture's rows by their places in the picture.
    pub fn has_mrope(&self) -> bool {
        self.attention_layers().any(|layer| layer.rope.axes.is_some())
    }

    /// How many positions its sliding layers see, if it has any.
    pub fn window(&self) -> Option<usize> {
        self.attention_layers().find_map(|layer| layer.window)
    }

    /// How many experts its first MoE layer has and how many a token uses, if it has any.
    pub fn experts(&self) -> Option<(usize, usize)> {
        self.program.ops().iter().find_map(|op| match op {
            Op::Route(route) => Some((route.router.shape().rows, route.routing.top_k)),
            _ => None,
        })
    }

    /// The shape of its embedding, and of its head.
    pub(crate) fn table_shape(&self) -> Shape {
        Shape::matrix(self.vocabulary(), self.hidden())
    }

    /// What its embedding is multiplied by.
    pub(crate) fn embedding_scale(&self) -> f32 {
        match self.program.ops().first() {
            Some(&Op::Embed { scale, .. }) => scale,
            _ => 1.0,
        }
    }

    pub(crate) fn declaration(&self, name: &str) -> Option<&Declaration> {
        self.declarations.iter().find(|declaration| declaration.name == name)
    }

    /// Whether files may have this tensor although the model never uses it.
    pub(crate) fn ignores(&self, name: &str) -> bool {
        name.rsplit_once('.').is_some_and(|it| self.ignored_modules.iter().any(|own| own == it.0))
    }

    /// Whether both compute the same function of the same tensors. Their conversions are ignored,
    /// because reading a tensor applies them.
    pub(crate) fn computes_the_same_as(&self, other: &Self) -> bool {
        let as_read =
            |it: &Declaration| Declaration { conversion: Conversion::default(), ..it.clone() };
        // RoPE's frequencies may have gone through f32 factors, which costs their last bit.
        let close = |ours: &[f32], theirs: &[f32]| {
            ours.iter().zip(theirs).all(|(ours, theirs)| (ours - theirs).abs() <= 1e-6 * ours.abs())
        };
        self.program.ops() == other.program.ops()
            && self.declarations.iter().map(as_read).eq(other.declarations.iter().map(as_read))
            && self
                .constants
                .iter()
                .zip(&other.constants)
                .all(|(ours, theirs)| close(&ours.1, &theirs.1))
    }

    fn check_factors(&self) -> Result<()> {
        let in_ops = self.program.ops().iter().filter_map(|op| match op {
            Op::Embed { scale, .. } => Some(*scale),
            Op::Add { residual, .. } => Some(residual.scale),
            Op::Attention(op) => Some(op.layer.scale),
            Op::Route(op) => Some(op.routing.scale),
            _ => None,
        });
        if in_ops.chain(self.declarations.iter().map(|it| it.scale)).all(f32::is_finite) {
            return Ok(());
        }
        Err(Error::Config("one of its multipliers is out of range".into()))
    }
}
