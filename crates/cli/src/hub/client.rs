//! The three requests that a download takes.

use std::fmt;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::id::is_name;
use crate::output::{inert, note};

/// How long the hub may take to answer.
const PATIENCE: Duration = Duration::from_secs(30);
/// A connection that stalls is only noticed by a limit on the whole body. One that is merely slow
/// resumes where it was.
const BODY_TIME: Duration = Duration::from_secs(120);
/// Tries in a row that bring no byte, after which a download is given up.
const FRUITLESS_TRIES: usize = 3;
const MAX_LISTING_BYTES: u64 = 16 << 20;
const MAX_REDIRECTS: usize = 5;

/// A file's content, as the hub describes it.
pub struct Blob {
    pub hash: String,
    pub bytes: u64,
}

/// The hub gave no answer, as opposed to a refusal.
#[derive(Debug)]
pub struct Unreachable(String);

impl fmt::Display for Unreachable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot reach {}", self.0)
    }
}

impl std::error::Error for Unreachable {}

pub struct Client<'a> {
    agent: Agent,
    endpoint: &'a str,
    token: Option<&'a str>,
    repository: &'a str,
}

impl<'a> Client<'a> {
    pub fn new(endpoint: &'a str, token: Option<&'a str>, repository: &'a str) -> Self {
        #[allow(deprecated, reason = "the other provider is a far larger C build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("quantmill/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(PATIENCE))
            .timeout_recv_response(Some(BODY_TIME))
            .timeout_recv_body(Some(BODY_TIME));
        Self { agent: config.build().into(), endpoint, token, repository }
    }

    /// The latest commit and its files.
    pub fn list(&self) -> Result<(String, Vec<String>)> {
        let url = format!("{}/api/models/{}/revision/main", self.endpoint, self.repository);
        let body = self.send(self.agent.get(url))?.into_body();
        let body = io::BufReader::new(body.into_with_config().limit(MAX_LISTING_BYTES).reader());
        let strange = || {
            format!(
                "{} sent no list of files; check HF_ENDPOINT, and any proxy or login page",
                self.endpoint
            )
        };
        let listing: serde_json::Value = serde_json::from_reader(body).with_context(strange)?;
        let commit = listing["sha"].as_str().filter(|sha| is_name(sha)).with_context(strange)?;
        let files = listing["siblings"].as_array().with_context(strange)?;
        let files = files.iter().filter_map(|file| file["rfilename"].as_str());
        // These names become paths, and must stay within the cache.
        let is_inside = |file: &&str| {
            file.split('/').all(|part| !matches!(part, "" | "..") && !part.contains(['\\', ':']))
        };
        Ok((commit.into(), files.filter(is_inside).map(String::from).collect()))
    }

    /// Follows redirects within the hub only: storage servers have hashes of their own.
    pub fn describe(&self, commit: &str, file: &str) -> Result<Blob> {
        let mut url = self.url(commit, file);
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(self.agent.head(&url).config().max_redirects(0).build())?;
            let header = |name| response.headers().get(name)?.to_str().ok();
            if let Some(path) = header("location").filter(|path| path.starts_with('/')) {
                let host = self.endpoint.splitn(4, '/').take(3).collect::<Vec<_>>().join("/");
                url = host + path;
                continue;
            }
            let hash = header("x-linked-etag").or(header("etag"));
            let hash = hash.map(|hash| hash.trim_start_matches("W/").trim_matches('"'));
            let bytes = header("x-linked-size").or(header("content-length"));
            let blob = hash.filter(|hash| is_name(hash)).zip(bytes.and_then(|n| n.parse().ok()));
            let (hash, bytes) = blob.with_context(|| format!("{url} has no hash or no length"))?;
            return Ok(Blob { hash: hash.into(), bytes });
        }
        bail!("{url} redirects in a circle")
    }

    /// Appends to `partial` until it is as long as `blob`, resuming when a connection breaks.
    pub fn download(
        &self,
        commit: &str,
        file: &str,
        blob: &Blob,
        partial: &mut File,
    ) -> Result<()> {
        let progress = progress(file, partial.metadata()?.len(), blob.bytes)?;
        let (mut furthest, mut fruitless) = (progress.position(), 0);
        while progress.position() < blob.bytes {
            let outcome = self.append(&self.url(commit, file), partial, &progress);
            progress.set_position(partial.metadata()?.len());
            fruitless = if progress.position() > furthest { 0 } else { fruitless + 1 };
            furthest = furthest.max(progress.position());
            if fruitless == FRUITLESS_TRIES {
                let stopped = format!(
                    "{file} stopped at {furthest} of {} bytes (run the command again to resume)",
                    blob.bytes
                );
                return outcome.context(stopped.clone()).and_then(|()| bail!(stopped));
            }
        }
        progress.finish();
        Ok(())
    }

    fn append(&self, url: &str, partial: &mut File, progress: &ProgressBar) -> Result<()> {
        let range = format!("bytes={}-", progress.position());
        let response = self.send(self.agent.get(url).header("range", range))?;
        if response.status() != 206 {
            partial.set_len(0)?;
            progress.set_position(0);
        }
        io::copy(&mut progress.wrap_read(response.into_body().into_reader()), partial)?;
        Ok(())
    }

    fn url(&self, commit: &str, file: &str) -> String {
        let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"/-_.".contains(&byte) {
            true => char::from(byte).to_string(),
            false => format!("%{byte:02X}"),
        };
        let file = file.bytes().map(escape).collect::<String>();
        format!("{}/{}/resolve/{commit}/{file}", self.endpoint, self.repository)
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        if let Some(token) = self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let (endpoint, name) = (self.endpoint, self.repository);
        let response =
            request.call().map_err(|error| Unreachable(format!("{endpoint}: {error}")))?;
        let status = response.status();
        ensure!(
            !status.is_server_error() && status != 429,
            Unreachable(format!("{endpoint}: {status}"))
        );
        ensure!(
            !status.is_client_error(),
            "{name} is no local path, and {endpoint} answers {status} for it; \
             check the name, and set HF_TOKEN if the model is gated or private"
        );
        Ok(response)
    }
}

/// A bar on a terminal, and one plain line elsewhere.
fn progress(file: &str, done: u64, bytes: u64) -> Result<ProgressBar> {
    if !io::stderr().is_terminal() {
        let verb = if done == 0 { "downloading" } else { "resuming" };
        note(format_args!("{verb} {file} ({})", HumanBytes(bytes)));
    }
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")?;
    Ok(ProgressBar::new(bytes).with_style(style).with_message(inert(file)).with_position(done))
}
