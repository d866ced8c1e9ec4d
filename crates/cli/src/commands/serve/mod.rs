//! `quantmill serve`

mod language;
mod several;

use std::collections::HashSet;
use std::net::TcpListener;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use quantmill::internal::files::ModelFiles;
use quantmill::internal::models::diffusion::DiffusionModel;
use quantmill::internal::models::encoder::is_encoder;
use quantmill::internal::{self, Need};
use quantmill_server::{Offer, Settings};
use serde_json::json;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::LevelFilter;

use self::language::Language;
use super::draft_flags::DraftFlags;
use super::picture_flags::PictureFlags;
use super::sampling_flags::SamplingFlags;
use crate::adaptations::AdaptationFlags;
use crate::diffusion::DiffusionFlags;
use crate::model::ContextArg;
use crate::output::note;
use crate::{Common, WrongUsage, environment, progress};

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
  quantmill serve model.gguf sentence-transformers/all-MiniLM-L6-v2
  quantmill serve model.gguf --host 0.0.0.0 --api-key SECRET --ctx 32k --parallel 64
  quantmill serve model.gguf --lora sql=adapters/sql --lora chat=adapters/chat:0.5")]
pub struct Args {
    /// Language models, embedders, rerankers and diffusion models, which requests choose by name. Each is a GGUF or CMF
    /// file, a checkpoint folder, a safetensors file, or a hub id: owner/name[:Q4_K_M]
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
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
    /// What requests call the model; repeat it for the further ones [default: its hub id, or its
    /// file's name without the ending]
    #[arg(long)]
    name: Vec<String>,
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
    #[command(flatten)]
    pictures: PictureFlags,
    #[command(flatten)]
    parts: DiffusionFlags,
}

/// One `MODEL` of the command line.
struct Opened {
    source: PathBuf,
    files: ModelFiles,
    name: String,
}

pub fn main(args: &Args, common: &Common) -> Result<()> {
    let settings = args.settings()?;
    // A port that is taken is reported now, but no client can connect until the model is ready.
    drop(args.listen()?);
    let offers = args.load(common)?;
    check_distinct(offers.iter().flat_map(|offer| &offer.names))?;
    let listener = args.listen()?;

    let address = listener.local_addr()?;
    if settings.api_keys.is_empty() && !address.ip().is_loopback() {
        note("warning: whoever can reach this address can use the model; see --api-key");
    }
    let names: Vec<_> = offers.iter().flat_map(|offer| offer.names.clone()).collect();
    let url = format!("http://{address}");
    common.output.result(
        format_args!("serving {} at {url} (the API is under /v1)", names.join(", ")),
        json!({ "url": url, "models": names }),
    )?;
    let _log = start_log(args.log);
    let termination =
        async || quantmill_server::termination(crate::signals::ignores_ctrl_c()).await;
    Ok(quantmill_server::serve(listener, offers, settings, termination)?)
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

    fn load(&self, common: &Common) -> Result<Vec<Offer>> {
        let (names, mut opened, mut diffusion) = (self.names()?, vec![], vec![]);
        check_distinct(&names)?;
        let observer = progress::observer();
        for (source, name) in self.models.iter().map(PathBuf::from).zip(names) {
            // A lone hub id with a flag such as --vae is a diffusion model, before any download.
            let is_diffusion = match source.exists() {
                true => DiffusionModel::is_at(&source),
                false => self.models.len() == 1 && self.parts.names_a_part(),
            };
            let resolve = |need| internal::resolve(&source, need, &observer);
            let is_pipeline = || !source.exists() && resolve(Need::PipelineIndex).is_ok();
            match (!is_diffusion).then(|| anyhow::Ok(ModelFiles::open(&resolve(Need::Model)?)?)) {
                Some(Ok(files)) => opened.push(Opened { files, source, name }),
                Some(Err(error)) if !is_pipeline() => return Err(error),
                _ => diffusion.push((source, name)),
            }
        }
        if opened.len() != 1 || !diffusion.is_empty() || is_encoder(&opened[0].files) {
            return several::offers(self, common, opened, diffusion);
        }
        let language = Language::new(self, common, opened.remove(0), true)?;
        let Language { builder, config, .. } = &language;
        let placed = internal::place(&common.device.open()?, builder, &[*config], &observer);
        let placed = placed.map_err(|error| common.device.with_cure(error))?;
        let built = builder.build_placed(placed, internal::load_progress(builder, &observer))?;
        Ok(vec![language.finish(built)?.into()])
    }

    /// What requests call each model.
    fn names(&self) -> Result<Vec<String>> {
        ensure!(
            self.name.len() <= self.models.len(),
            WrongUsage("there are more names than models".into())
        );
        let own = |given: &String| {
            let path = Path::new(given);
            let own = if path.is_file() { path.file_stem() } else { path.file_name() };
            own.filter(|_| path.exists())
                .map_or(given.clone(), |name| name.to_string_lossy().into())
        };
        Ok(self
            .name
            .iter()
            .cloned()
            .chain(self.models[self.name.len()..].iter().map(own))
            .collect())
    }
}

fn check_distinct<'a>(names: impl IntoIterator<Item = &'a String>) -> Result<()> {
    let mut seen = HashSet::new();
    match names.into_iter().find(|&name| !seen.insert(name)) {
        Some(name) => bail!(WrongUsage(format!("two models are called {name}; see --name"))),
        None => Ok(()),
    }
}
