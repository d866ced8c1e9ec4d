//! From an encoder's files to an [`Encoder`].

use std::sync::Arc;

use quantmill_files::ModelFiles;
use quantmill_graph::{Caps, Device, Limits, Precision};
use quantmill_models::Recipe;
use quantmill_models::encoder::EncoderBlueprint;
use quantmill_text::EncoderTokenizer;

use super::{Encoder, EncoderSpec};
use crate::builder::size_on;
use crate::{Bytes, Error, Result};

/// A text is whole in one step, so scratch memory grows with the longest. This bounds it by default.
const DEFAULT_CONTEXT: usize = 8192;

/// [`Caps::step_tokens`] suits a model of this width. A narrower one takes up to 4 times as many.
const USUAL_WIDTH: usize = 4096;

/// A step has room for texts that are this short on average.
const SHORT_TEXT: usize = 16;

/// A validated embedder or reranker that is still in its files.
pub struct EncoderBuilder {
    /// Its program and tensors.
    pub blueprint: EncoderBlueprint,
    /// What makes its inputs.
    pub spec: Arc<EncoderSpec>,
    /// What the user should be told about the files and the quantisation.
    pub warnings: Vec<String>,
    precision: Precision,
}

impl EncoderBuilder {
    /// `context` is the most tokens of one input, and 0 stands for all of the model's positions. The
    /// default is the length that its files state.
    pub fn new(
        files: &ModelFiles,
        recipe: Option<Recipe>,
        precision: Precision,
        context: Option<usize>,
    ) -> Result<Self> {
        let mut blueprint = EncoderBlueprint::read(files)?;
        let mut warnings = Vec::from_iter(blueprint.set_formats(recipe));
        if blueprint.stages.are_assumed {
            let warning = "there is no modules.json, so an embedding is the mean of its tokens, and \
                           is not normalised; if the model has that file, download it too";
            warnings.push(warning.into());
        }
        let (stages, most) = (blueprint.stages.clone(), blueprint.model.architecture.context);
        let context = match context {
            None => stages.max_tokens.unwrap_or(most).clamp(1, most.min(DEFAULT_CONTEXT)),
            Some(0) => most,
            Some(asked) if asked > most => return Err(Error::ContextTooLong { asked, most }),
            Some(asked) => asked,
        };
        let mut tokenizer = EncoderTokenizer::of(files)?;
        if let Some(template) = stages.scoring.as_ref().and_then(|it| it.template.as_ref()) {
            tokenizer = tokenizer.with_template(template)?;
        }
        let (width, vocabulary) = (blueprint.width(), blueprint.vocabulary());
        let spec = Arc::new(EncoderSpec { tokenizer, stages, context, width, vocabulary });
        Ok(Self { blueprint, spec, warnings, precision })
    }

    /// All the memory that it takes on `device`.
    pub fn memory(&self, device: &dyn Device) -> Result<Bytes> {
        let weights = self.blueprint.model.all_parameters().map(|it| size_on(device, it));
        let working = self.blueprint.working_bytes(self.limits(device.caps()), self.precision)?;
        Ok(Bytes(weights.fold(working, usize::saturating_add)))
    }

    /// Checks that `device` has room for it, within `limit` bytes.
    pub fn check_fits(&self, device: &dyn Device, limit: Option<usize>) -> Result<()> {
        let bounds = [limit, device.free_memory(), device.caps().memory_bytes];
        Error::check_room("the model needs", self.memory(device)?, bounds, device)
    }

    /// Loads the weights and compiles the model.
    pub fn build(&self, device: &Arc<dyn Device>) -> Result<Encoder> {
        let (caps, limits) = (device.caps(), self.limits(device.caps()));
        let program = self.blueprint.load(device, limits, self.precision)?;
        Ok(Encoder {
            spec: self.spec.clone(),
            device: device.clone(),
            executable: device.compile(&program, limits)?,
            limits,
            step_tokens: self.step_tokens(caps),
            steps_in_flight: caps.steps_in_flight,
        })
    }

    fn step_tokens(&self, caps: &Caps) -> usize {
        caps.step_tokens * (USUAL_WIDTH / self.blueprint.model.architecture.hidden()).clamp(1, 4)
    }

    fn limits(&self, caps: &Caps) -> Limits {
        let (tokens, context) = (self.step_tokens(caps), self.spec.context);
        let sequences = tokens.div_ceil(SHORT_TEXT);
        Limits { tokens: tokens.max(context), sequences, outputs: sequences, images: 0, context }
    }
}
