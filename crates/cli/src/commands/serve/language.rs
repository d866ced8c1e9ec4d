//! A language model that is ready to be loaded, as often as need be.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use quantmill::internal::engine::{
    BuiltEngine, Draft, EngineBuilder, EngineConfig, Head, SamplingOptions,
};
use quantmill::internal::graph::Limits;
use quantmill::internal::text::{Template, Tokenizer};
use quantmill_server::Model;

use super::{Args, Opened};
use crate::output::note;
use crate::{Common, WrongUsage, input, model};

pub struct Language {
    pub builder: EngineBuilder,
    pub config: EngineConfig,
    name: String,
    tokenizer: Arc<Tokenizer>,
    template: Option<Template>,
    sampling: SamplingOptions,
    /// Whether `--ctx` has set the context.
    has_ctx: bool,
}

impl Language {
    /// Skills, adapters, a template, a drafter and a named tower fit only the first model.
    pub fn new(args: &Args, common: &Common, opened: Opened, is_first: bool) -> Result<Self> {
        let Opened { source, files, name } = opened;
        let (mut builder, drafts) = match is_first {
            true => (args.adaptations.builder_with_all(common, files)?, &args.drafts),
            false => (common.builder(files, None)?, &args.drafts.without_drafter()),
        };
        drafts.add_drafter(&mut builder, &source, Draft::Auto)?;
        let pictures = if is_first { &args.pictures } else { &args.pictures.without_tower() };
        pictures.add_tower(&mut builder, &source)?;
        let tokenizer = Arc::new(model::tokenizer(&builder.files)?);
        let template = template(args.template.as_deref().filter(|_| is_first), &tokenizer)?;
        let sampling = args.sampling.options().or(&builder.sampling);
        if let Some(problem) = sampling.generation(&tokenizer).problem() {
            bail!(WrongUsage(problem.into()));
        }
        let own_context = builder.blueprint.architecture.context;
        let context = args.ctx.map_or(own_context, |ctx| ctx.tokens(&builder));
        // Without --ctx the context may shrink to this, for want of memory or to fit --cache-tokens.
        let least_context = EngineConfig::DEFAULT_CONTEXT.min(context);
        let needed = if args.ctx.is_some() { context } else { least_context };
        ensure!(
            args.cache_tokens.is_none_or(|tokens| tokens >= needed),
            WrongUsage(format!("--cache-tokens must be at least the context, {needed}; see --ctx"))
        );
        let config = EngineConfig {
            sequences: args.parallel.get(),
            cache_tokens: args.cache_tokens,
            least_context: args.ctx.is_none().then_some(least_context),
            ..common.load.config(Head::SampleProcessed, context)
        };
        let (config, has_ctx) = (drafts.apply(config, Draft::Auto), args.ctx.is_some());
        Ok(Self { builder, config, name, tokenizer, template, sampling, has_ctx })
    }

    /// Says what the engine was given, and makes it ready for requests.
    pub fn finish(&self, built: BuiltEngine) -> Result<Model> {
        let BuiltEngine { mut engine, device, memory, kv_cache_tokens } = built;
        let Self { name, config, builder, .. } = self;
        let own_context = builder.blueprint.architecture.context;
        ensure!(
            engine.adaptations().each().all(|(other, _)| other != *name),
            WrongUsage(format!(
                "the model and a skill or adapter are both called {name}; see --name"
            ))
        );
        let Limits { sequences, context, .. } = engine.limits();
        if sequences < config.sequences {
            note(format_args!(
                "warning: there is memory for only {sequences} completions at once, not {}; see \
                 --parallel, --ctx and --memory",
                config.sequences
            ));
        }
        let why = match self.has_ctx {
            _ if context == own_context => "the model's own".into(),
            true => format!("from --ctx; the model's own is {own_context}"),
            false => format!("what fits; the model's own is {own_context}"),
        };
        note(format_args!("the context is {context} tokens ({why})"));
        note(format_args!(
            "{sequences} completions at once share a KV cache of {kv_cache_tokens} tokens ({})",
            memory.kv_cache
        ));
        if device.caps().id != "cpu" {
            note("preparing kernels");
            engine.warm_up()?;
        }
        let (tokenizer, template) = (self.tokenizer.clone(), self.template.clone());
        Ok(Model {
            engine,
            tokenizer,
            template,
            name: name.clone(),
            sampling: self.sampling.clone(),
        })
    }
}

fn template(file: Option<&Path>, tokenizer: &Tokenizer) -> Result<Option<Template>> {
    if let Some(path) = file {
        return Ok(Some(Template::new(&input::file_text(path)?)?));
    }
    match tokenizer.template() {
        Err(quantmill::internal::text::Error::NoTemplate) => {
            note("warning: the model has no chat template, so it cannot chat; see --template");
            Ok(None)
        }
        template => template.map(Some).context("cannot chat (--template gives another template)"),
    }
}
