//! A language model that is ready to be loaded, as often as need be.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use quantmill::internal::engine::{BuiltEngine, EngineBuilder, EngineConfig, SamplingOptions};
use quantmill::internal::graph::Limits;
use quantmill::internal::text::{self, Template, Tokenizer};
use quantmill::internal::{self, LanguageParts};
use quantmill_server::Model;

use super::{Args, Opened};
use crate::output::{note, warn};
use crate::{Common, WrongUsage, as_usage, input};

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
        let mut options = common.load.for_language();
        if is_first {
            args.adaptations.add_all(&mut options);
            args.drafts.apply(&mut options);
            args.pictures.apply(&mut options);
            options.template = args.template.as_deref().map(input::file_text).transpose()?;
        } else {
            args.drafts.without_drafter().apply(&mut options);
            args.pictures.without_tower().apply(&mut options);
        }
        (options.parallel, options.cache_tokens) = (Some(args.parallel.get()), args.cache_tokens);
        options.context = Some(args.ctx.map_or(0, |ctx| ctx.0));
        // Without --ctx the context may shrink to this, for want of memory or to fit --cache-tokens.
        options.least_context = args.ctx.is_none().then_some(EngineConfig::DEFAULT_CONTEXT);
        let model = internal::open_model(&source, files, &options)?;
        warn(model.warnings());
        let mut defaults = model.default_options();
        args.sampling.apply(&mut defaults);
        model.check_options(&defaults).map_err(as_usage)?;

        let LanguageParts { builder, config, tokenizer, template } = internal::parts_of(model);
        let sampling = internal::server_sampling(&builder.sampling, |it| args.sampling.apply(it));
        let needed = config.context.min(config.least_context.unwrap_or(usize::MAX));
        ensure!(
            args.cache_tokens.is_none_or(|tokens| tokens >= needed),
            WrongUsage(format!("--cache-tokens must be at least the context, {needed}; see --ctx"))
        );
        let (template, has_ctx) = (unless_absent(template)?, args.ctx.is_some());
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

fn unless_absent(template: text::Result<Template>) -> Result<Option<Template>> {
    match template {
        Err(text::Error::NoTemplate) => {
            note("warning: the model has no chat template, so it cannot chat; see --template");
            Ok(None)
        }
        template => template.map(Some).context("cannot chat (--template gives another template)"),
    }
}
