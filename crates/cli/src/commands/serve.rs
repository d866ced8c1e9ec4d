//! `quantmill serve`

use std::net::TcpListener;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use quantmill_engine::{BuiltEngine, EngineConfig, Head};
use quantmill_server::{Model, Settings};
use quantmill_text::{Template, Tokenizer};
use serde_json::json;

use crate::adaptations::AdaptationFlags;
use crate::input;
use crate::model::{self, ModelArg};
use crate::output::note;
use crate::{Common, WrongUsage, environment};

const DEFAULT_CONTEXT: usize = 8192;

/// The interval of keep-alive comments. Proxies commonly time out after a minute.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quantmill serve HuggingFaceTB/SmolLM2-135M-Instruct
  quantmill serve model.gguf --host 0.0.0.0 --api-key SECRET --ctx 16384 --parallel 64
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
    /// A bearer token that clients may send. Give one for each client, since only requests with the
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
    /// Tokens of one prompt and its completion together [default: 8192, or the model's if that is
    /// less]
    #[arg(short, long, value_name = "N")]
    ctx: Option<NonZeroUsize>,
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
}

pub fn main(args: &Args, common: &Common) -> Result<()> {
    let api_keys = args.api_keys()?;
    // A port that is taken is reported now, but no client can connect until the model is ready.
    drop(args.listen()?);
    let model = args.load(common)?;
    let listener = args.listen()?;

    let address = listener.local_addr()?;
    if api_keys.is_empty() && !address.ip().is_loopback() {
        note("warning: whoever can reach this address can use the model; see --api-key");
    }
    let names: Vec<_> = model.names().into_iter().map(|(name, _)| name).collect();
    let url = format!("http://{address}");
    common.output.result(
        format_args!("serving {} at {url} (the API is under /v1)", names.join(", ")),
        json!({ "url": url, "models": names }),
    )?;
    let settings = Settings {
        api_keys,
        origins: args
            .allow_origin
            .iter()
            .map(|origin| origin.trim_end_matches('/').into())
            .collect(),
        queue: args.queue,
        drain_delay: Duration::from_secs(args.drain_delay.into()),
        keep_alive: KEEP_ALIVE,
        note: |text| note(text),
    };
    let termination =
        async || quantmill_server::termination(crate::signals::ignores_ctrl_c()).await;
    Ok(quantmill_server::serve(listener, model, settings, termination)?)
}

impl Args {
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
        let builder = self.adaptations.builder_with_all(common, self.model.open()?)?;
        let tokenizer = model::tokenizer(&builder.files)?;
        let template = self.template(&tokenizer)?;
        let context = self.ctx.map_or(builder.context_up_to(DEFAULT_CONTEXT), NonZeroUsize::get);
        ensure!(
            self.cache_tokens.is_none_or(|tokens| tokens >= context),
            WrongUsage(format!("--cache-tokens must be at least the context, {context}"))
        );
        let config = EngineConfig {
            sequences: self.parallel.get(),
            cache_tokens: self.cache_tokens,
            ..EngineConfig::new(Head::SampleProcessed, common.load.precision, context)
        };
        let BuiltEngine { mut engine, device, memory, kv_cache_tokens } =
            common.build(&builder, config)?;
        let name = self.name();
        ensure!(
            engine.adaptations().all(|(other, _)| other != name),
            WrongUsage(format!(
                "the model and a skill or adapter are both called {name}; see --name"
            ))
        );
        let sequences = engine.limits().sequences;
        if sequences < config.sequences {
            note(format_args!(
                "warning: there is memory for the recurrent state of only {sequences} completions, \
                 not {}; see --parallel and --memory",
                config.sequences
            ));
        }
        note(format_args!(
            "{sequences} completions at once, of {context} tokens each, share a KV cache of \
             {kv_cache_tokens} tokens ({})",
            memory.kv_cache
        ));
        if device.caps().id != "cpu" {
            note("preparing kernels");
            engine.warm_up()?;
        }
        Ok(Model { engine, tokenizer, template, name })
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
