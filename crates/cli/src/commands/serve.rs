//! `quantmill serve`

use std::net::TcpListener;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use quantmill_engine::{BuiltEngine, Draft, EngineConfig, Head};
use quantmill_graph::Limits;
use quantmill_server::{Model, Settings};
use quantmill_text::{Template, Tokenizer};
use serde_json::json;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::LevelFilter;

use super::draft_flags::DraftFlags;
use super::sampling_flags::SamplingFlags;
use crate::adaptations::AdaptationFlags;
use crate::input;
use crate::model::{self, ContextArg, ModelArg};
use crate::output::note;
use crate::{Common, WrongUsage, environment};

/// The interval of keep-alives. Proxies commonly time out after a minute.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// The default room for connections that have no completion. With the other defaults, the total
/// stays below the usual limit of 1,024 open files.
const SPARE_CONNECTIONS: usize = 512;

/// The memory for responses that a later request may continue.
const STORE_BYTES: usize = 128 << 20;

/// How many lines of the log may wait for stderr. Further ones are dropped.
const LOG_LINES: usize = 4096;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quantmill serve HuggingFaceTB/SmolLM2-135M-Instruct
  quantmill serve model.gguf --host 0.0.0.0 --api-key SECRET --ctx 32k --parallel 64
  quantmill serve model.gguf --lora sql=adapters/sql --lora chat=adapters/chat:0.5")]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    adaptations: AdaptationFlags,
    /// The address to listen on; 0.0.0.0 lets other machines connect
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 takes any that is free
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// A key that clients may send. Give one for each client, since only requests with the
    /// same key share the prefix cache [default: QUANTMILL_API_KEY, split at spaces, or none]
    #[arg(long, value_name = "KEY")]
    api_key: Vec<String>,
    /// Let pages from this origin, or from any if it is *, call the server; may be given several times
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// What requests call the model [default: its hub id, or its file's name without the ending]
    #[arg(long)]
    name: Option<String>,
    /// A Jinja chat template to use in place of the model's
    #[arg(long, value_name = "FILE")]
    template: Option<PathBuf>,
    /// Tokens of one prompt and its completion together, such as 32k; 0 is the model's own
    /// [default: the model's own, or what fits]
    #[arg(short, long, value_name = "N")]
    ctx: Option<ContextArg>,
    /// Completions that run at once
    #[arg(long, value_name = "N", default_value = "32")]
    parallel: NonZeroUsize,
    /// Further completions that may wait; beyond these, requests get status 429
    #[arg(long, value_name = "N", default_value_t = 256)]
    queue: usize,
    /// Tokens in the KV cache that all completions share [default: --ctx times --parallel, or what
    /// fits]
    #[arg(long, value_name = "N")]
    cache_tokens: Option<usize>,
    /// After SIGTERM, take requests for this long while /health fails, so that a balancer can notice
    #[arg(long, value_name = "SECONDS", default_value_t = 0)]
    drain_delay: u32,
    /// After that, give the requests in hand this long to finish
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    drain_timeout: u32,
    /// Drop a client that takes this long to send a request, or that reads nothing for this long
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    client_timeout: NonZeroU32,
    /// Open connections; one more closes the one that has been idle longest [default: --parallel
    /// and --queue, and 512 more]
    #[arg(long, value_name = "N")]
    max_connections: Option<usize>,
    /// What goes to the log on stderr: off, error, warn (failed requests), info (all requests) or
    /// debug (probes too)
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log: LevelFilter,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    drafts: DraftFlags,
}

pub fn main(args: &Args, common: &Common) -> Result<()> {
    let settings = args.settings()?;
    // A port that is taken is reported now, but no client can connect until the model is ready.
    drop(args.listen()?);
    let model = args.load(common)?;
    let listener = args.listen()?;

    let address = listener.local_addr()?;
    if settings.api_keys.is_empty() && !address.ip().is_loopback() {
        note("warning: whoever can reach this address can use the model; see --api-key");
    }
    let names: Vec<_> = model.names().into_iter().map(|(name, _)| name).collect();
    let url = format!("http://{address}");
    common.output.result(
        format_args!("serving {} at {url} (the API is under /v1)", names.join(", ")),
        json!({ "url": url, "models": names }),
    )?;
    let _log = start_log(args.log);
    let termination =
        async || quantmill_server::termination(crate::signals::ignores_ctrl_c()).await;
    Ok(quantmill_server::serve(listener, model, settings, termination)?)
}

/// The log has a thread of its own, so that a terminal or a pipe that blocks cannot stall requests.
/// Dropping the guard flushes it.
fn start_log(level: LevelFilter) -> WorkerGuard {
    let builder = NonBlockingBuilder::default().buffered_lines_limit(LOG_LINES);
    let (writer, guard) = builder.finish(std::io::stderr());
    tracing_subscriber::fmt().with_writer(writer).with_max_level(level).with_target(false).init();
    guard
}

impl Args {
    fn settings(&self) -> Result<Settings> {
        let completions = self.parallel.get().saturating_add(self.queue);
        ensure!(
            self.max_connections.is_none_or(|connections| connections > completions),
            WrongUsage(format!(
                "--max-connections must be above --parallel and --queue together, {completions}"
            ))
        );
        let origin = |origin: &String| origin.trim_end_matches('/').into();
        Ok(Settings {
            api_keys: self.api_keys()?,
            origins: self.allow_origin.iter().map(origin).collect(),
            queue: self.queue,
            connections: self
                .max_connections
                .unwrap_or(completions.saturating_add(SPARE_CONNECTIONS)),
            client_timeout: Duration::from_secs(self.client_timeout.get().into()),
            drain_delay: Duration::from_secs(self.drain_delay.into()),
            drain_timeout: Duration::from_secs(self.drain_timeout.into()),
            keep_alive: KEEP_ALIVE,
            store_bytes: STORE_BYTES,
        })
    }

    fn api_keys(&self) -> Result<Vec<String>> {
        let (keys, are_wanted): (Vec<String>, _) = match environment::api_key() {
            Some(list) if self.api_key.is_empty() => {
                (list.split_whitespace().map(String::from).collect(), true)
            }
            _ => (self.api_key.iter().map(|key| key.trim().into()).collect(), false),
        };
        let sendable =
            |key: &String| !key.is_empty() && key.bytes().all(|it| it.is_ascii_graphic());
        ensure!(
            keys.iter().all(sendable) && !(are_wanted && keys.is_empty()),
            WrongUsage("an API key must be ASCII without spaces, and not empty".into())
        );
        Ok(keys)
    }

    fn listen(&self) -> Result<TcpListener> {
        let Self { host, port, .. } = self;
        TcpListener::bind((&**host, *port)).with_context(|| {
            format!("cannot listen on {host}, port {port} (see --host and --port)")
        })
    }

    fn load(&self, common: &Common) -> Result<Model> {
        let mut builder = self.adaptations.builder_with_all(common, self.model.open()?)?;
        self.drafts.add_drafter(&mut builder, &self.model, Draft::Auto)?;
        let tokenizer = Arc::new(model::tokenizer(&builder.files)?);
        let template = self.template(&tokenizer)?;
        let sampling = self.sampling.options().or(&builder.sampling);
        if let Some(problem) = sampling.generation(&tokenizer).problem() {
            bail!(WrongUsage(problem.into()));
        }
        let own_context = builder.blueprint.architecture.context;
        let context = self.ctx.map_or(own_context, |ctx| ctx.tokens(&builder));
        // Without --ctx the context may shrink to this, for want of memory or to fit --cache-tokens.
        let least_context = EngineConfig::DEFAULT_CONTEXT.min(context);
        let needed = if self.ctx.is_some() { context } else { least_context };
        ensure!(
            self.cache_tokens.is_none_or(|tokens| tokens >= needed),
            WrongUsage(format!("--cache-tokens must be at least the context, {needed}; see --ctx"))
        );
        let config = EngineConfig {
            sequences: self.parallel.get(),
            cache_tokens: self.cache_tokens,
            least_context: self.ctx.is_none().then_some(least_context),
            ..common.load.config(Head::SampleProcessed, context)
        };
        let BuiltEngine { mut engine, device, memory, kv_cache_tokens } =
            common.build(&builder, self.drafts.apply(config, Draft::Auto))?;
        let name = self.name();
        ensure!(
            engine.adaptations().all(|(other, _)| other != name),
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
        let why = match self.ctx {
            _ if context == own_context => "the model's own".into(),
            Some(_) => format!("from --ctx; the model's own is {own_context}"),
            None => format!("what fits; the model's own is {own_context}"),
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
        Ok(Model { engine, tokenizer, template, name, sampling })
    }

    fn template(&self, tokenizer: &Tokenizer) -> Result<Option<Template>> {
        if let Some(path) = &self.template {
            return Ok(Some(Template::new(&input::file_text(path)?)?));
        }
        match tokenizer.template() {
            Err(quantmill_text::Error::NoTemplate) => {
                note("warning: the model has no chat template, so it cannot chat; see --template");
                Ok(None)
            }
            template => {
                template.map(Some).context("cannot chat (--template gives another template)")
            }
        }
    }

    fn name(&self) -> String {
        let given = &self.model.model;
        let path = Path::new(given);
        let own = if path.is_file() { path.file_stem() } else { path.file_name() };
        let own = own.filter(|_| path.exists()).map(|name| name.to_string_lossy().into());
        self.name.clone().or(own).unwrap_or_else(|| given.clone())
    }
}
