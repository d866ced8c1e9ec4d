//! The one way from a model's files to a ready engine.
//!
//! Nothing is loaded until the whole model has been validated and is known to fit on the device.
//! The sizes that the caller leaves open are then fitted to the memory budget.

use std::path::Path;
use std::sync::Arc;

use quantmill_files::ModelFiles;
use quantmill_graph::{Device, PAGE_TOKENS};
use quantmill_models::{Blueprint, LoadedModel, Parameter, ParameterKind, Recipe};
use quantmill_text::Tokenizer;

use crate::{
    Bytes, Engine, EngineConfig, Error, MemoryEstimate, Placement, Result, SamplingOptions,
};

/// A validated model that is still in its files, with the skills and adapters to load beside it.
pub struct EngineBuilder {
    /// The model's files.
    pub files: ModelFiles,
    /// Its architecture and tensors.
    pub blueprint: Blueprint,
    /// The sampling defaults that its files state.
    pub sampling: SamplingOptions,
    /// The system message of a chat that has none, if the model's store names one.
    pub system: Option<String>,
    /// The most device memory to use, in bytes.
    pub memory_limit: Option<usize>,
    /// What the user should be told about the files and the quantisation.
    pub warnings: Vec<String>,
}

/// An engine that is ready for requests, and what it was given.
pub struct BuiltEngine {
    /// The engine.
    pub engine: Engine,
    /// The device that it runs on.
    pub device: Arc<dyn Device>,
    /// The memory that it takes there.
    pub memory: MemoryEstimate,
    /// The capacity of its KV cache.
    pub kv_cache_tokens: usize,
}

/// How far the loading of weights has come.
#[derive(Clone, Copy, Debug)]
pub enum LoadProgress {
    /// This much is on the device so far.
    Loading(Bytes),
    /// All weights are on the device.
    Done,
}

impl EngineBuilder {
    /// Opens a GGUF or CMF file, a checkpoint folder or a safetensors file. The weights are
    /// quantised to `recipe` while they are loaded.
    pub fn open(path: &Path, recipe: Option<Recipe>) -> Result<Self> {
        Self::new(ModelFiles::open(path)?, recipe, None)
    }

    /// Like [`Self::open`], for files that are open already. The tensors of `base_skill` replace
    /// those of the base model, which are then never loaded.
    pub fn new(
        files: ModelFiles,
        recipe: Option<Recipe>,
        base_skill: Option<&str>,
    ) -> Result<Self> {
        let mut blueprint = Blueprint::read(&files, base_skill)?;
        let mut warnings = Vec::from_iter(files.warning().map(String::from));
        warnings.extend(blueprint.set_formats(recipe));
        let sampling = SamplingOptions::of_model(&files, &mut warnings)?;
        Ok(Self { files, blueprint, sampling, system: None, memory_limit: None, warnings })
    }

    /// Adds a skill of the model's own files, for requests to choose by `id`.
    pub fn add_skill(&mut self, id: &str) -> Result<()> {
        Ok(self.blueprint.add_skill(&self.files, id)?)
    }

    /// Adds a LoRA adapter, for requests to choose by `name`.
    pub fn add_adapter(&mut self, name: &str, path: &Path, scale: f32) -> Result<()> {
        Ok(self.blueprint.add_adapter(name, path, scale)?)
    }

    /// Reads the model's tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Ok(Tokenizer::of(&self.files)?)
    }

    /// `tokens`, or the model's maximum context if that is less.
    pub fn context_up_to(&self, tokens: usize) -> usize {
        tokens.min(self.blueprint.architecture.context)
    }

    /// Checks that [`Self::build`] would find enough memory on `device`.
    pub fn check_fits(&self, config: &EngineConfig, device: &dyn Device) -> Result<()> {
        config.check(&self.blueprint.architecture)?;
        let smallest = config.smallest(self.blueprint.architecture.body());
        self.estimate_within(&smallest, device, self.memory_limit).map(drop)
    }

    /// Checks the memory, sizes the KV cache, loads the weights and compiles the model.
    pub fn build(
        &self,
        config: &EngineConfig,
        device: Arc<dyn Device>,
        progress: impl FnMut(LoadProgress),
    ) -> Result<BuiltEngine> {
        self.build_placed(self.place(&[*config], &[device])?, progress)
    }

    /// Loads the weights where they have been placed, and compiles the first configuration.
    pub fn build_placed(
        &self,
        Placement { device, configs, .. }: Placement,
        progress: impl FnMut(LoadProgress),
    ) -> Result<BuiltEngine> {
        let config = configs[0];
        let memory = self.estimate(&config, device.as_ref())?;
        let mut engine = Engine::new(&self.load_weights(device.clone(), progress)?, &config)?;
        let kv_cache_tokens = engine.scheduler().stats().pages * PAGE_TOKENS;
        Ok(BuiltEngine { engine, device, memory, kv_cache_tokens })
    }

    /// Loads the weights alone, for a caller that builds several engines over them in turn with
    /// [`Engine::new`]. It should call [`Self::place`] for all of them first.
    pub fn load_weights(
        &self,
        device: Arc<dyn Device>,
        mut progress: impl FnMut(LoadProgress),
    ) -> Result<LoadedModel> {
        let mut loaded = 0;
        let model = self.blueprint.load(device, |bytes| {
            loaded += bytes;
            progress(LoadProgress::Loading(Bytes(loaded)));
        })?;
        progress(LoadProgress::Done);
        Ok(model)
    }

    pub(crate) fn budget(&self, device: &dyn Device) -> Option<usize> {
        self.memory_limit.or_else(|| memory_budget(device))
    }

    /// The configuration that [`Self::build`] uses, with every open size fitted to the budget.
    pub fn fit(&self, config: &EngineConfig, device: &dyn Device) -> Result<EngineConfig> {
        self.check_fits(config, device)?;
        let (budget, body) = (self.budget(device), self.blueprint.architecture.body());
        let least = self.estimate(&config.smallest(body), device)?.total();
        let headroom = budget.map(|budget| budget.saturating_sub(least.0));
        Ok(config.sized(body, headroom, |it| self.estimate_within(it, device, budget).is_ok()))
    }

    /// The memory that `config` needs, with the weights in this device's own layout.
    fn estimate(&self, config: &EngineConfig, device: &dyn Device) -> Result<MemoryEstimate> {
        let mut estimate = config.estimate_memory(&self.blueprint, device.caps())?;
        for parameter in self.blueprint.all_parameters() {
            let others = estimate.weights.0.saturating_sub(parameter.bytes());
            estimate.weights = Bytes(others.saturating_add(size_on(device, parameter)));
        }
        Ok(estimate)
    }

    /// The same, or an error if that exceeds `limit` or the device's memory.
    fn estimate_within(
        &self,
        config: &EngineConfig,
        device: &dyn Device,
        limit: Option<usize>,
    ) -> Result<MemoryEstimate> {
        let caps = device.caps();
        let needed = self.estimate(config, device)?;
        let of_all = caps.memory_bytes.map(|all| format!(" of {}", Bytes(all))).unwrap_or_default();
        let bounds = [
            (limit, "under the memory limit".into()),
            (caps.memory_bytes, "in all".into()),
            (device.free_memory(), format!("free{of_all}; close what else is using it")),
        ];
        for (bound, why) in bounds {
            if let Some(available) = bound.map(Bytes).filter(|&bound| bound < needed.total()) {
                return Err(Error::DoesNotFit { needed, device: caps.id.clone(), available, why });
            }
        }
        Ok(needed)
    }
}

/// The memory to use where no limit is set. A tenth of a GPU's free memory is left alone, and half of
/// the host's.
pub fn memory_budget(device: &dyn Device) -> Option<usize> {
    let usable = |free: usize| if device.caps().id == "cpu" { free / 2 } else { free / 10 * 9 };
    device.free_memory().or(device.caps().memory_bytes).map(usable)
}

/// The memory that a tensor takes on a device.
pub(crate) fn size_on(device: &dyn Device, parameter: &Parameter) -> usize {
    let own = device.weight_bytes(parameter.format, parameter.stored.shape);
    own.filter(|_| parameter.kind() != ParameterKind::Vector).unwrap_or_else(|| parameter.bytes())
}
