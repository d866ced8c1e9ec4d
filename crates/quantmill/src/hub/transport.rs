//! HTTP as the hub needs it: redirects, the token, proxies, and retries with backoff.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use anyhow::{Context, Result, bail};
use ureq::http::{Method, Request, Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::settings::Settings;
use crate::Progress;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// ureq can detect a stalled connection only by a timeout on the whole body. A download that is
/// merely slow resumes after each timeout.
const BODY_TIMEOUT: Duration = Duration::from_secs(120);
/// The waits between tries, in seconds, unless the hub asks for another.
pub const BACKOFF: [u64; 5] = [1, 2, 4, 8, 8];
/// The hub counts its rate limits over five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const MAX_REDIRECTS: usize = 20;
/// A mirror may redirect to these, and they get the token too.
const PUBLIC_HUBS: [&str; 2] = ["https://huggingface.co", "https://hf.co"];

/// One request, before any redirect.
pub struct HubRequest<'a> {
    pub method: Method,
    pub url: String,
    /// The value of a `Range` header.
    pub range: Option<String>,
    /// If given, the request is tried only once, with this timeout.
    pub single_try: Option<Duration>,
    /// Called with each response, and whether the hub itself sent it. If it returns true, a
    /// redirect is not followed.
    pub stop_at: &'a dyn Fn(&Response<Body>, bool) -> bool,
}

impl HubRequest<'_> {
    pub fn get(url: String) -> Self {
        Self { method: Method::GET, url, range: None, single_try: None, stop_at: &|_, _| false }
    }
}

/// A 4xx status: the resource does not exist, or this user may not see it.
#[derive(Debug)]
pub struct ClientError {
    pub status: StatusCode,
    pub had_token: bool,
}

impl fmt::Display for ClientError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.status)
    }
}

impl std::error::Error for ClientError {}

pub struct Transport<'a> {
    agent: Agent,
    settings: &'a Settings,
    /// The token, which is dropped once the hub has rejected it and answered without it.
    token: Cell<Option<&'a str>>,
}

impl<'a> Transport<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        #[allow(deprecated, reason = "the other provider is a far larger C build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("quantmill/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_recv_response(Some(BODY_TIMEOUT))
            .timeout_recv_body(Some(BODY_TIMEOUT));
        let token = Cell::new(settings.token.as_deref());
        Self { agent: config.build().into(), settings, token }
    }

    /// Sends a request, and retries transient failures. Any other 4xx status is a [`ClientError`].
    pub fn send(&self, call: &HubRequest) -> Result<Response<Body>> {
        let mut backoff = BACKOFF.iter().filter(|_| call.single_try.is_none());
        loop {
            let (problem, asked) = match self.authorised(call) {
                Ok(response) if is_transient(response.status()) => {
                    (response.status().to_string(), asked_wait(&response))
                }
                Ok(response) if response.status().is_client_error() => {
                    let had_token = self.token.get().is_some();
                    bail!(ClientError { status: response.status(), had_token })
                }
                Ok(response) => return Ok(response),
                Err(error) if error.downcast_ref().is_some_and(is_retryable) => {
                    (error.to_string(), None)
                }
                Err(error) => bail!("cannot reach {}: {error:#}", self.settings.shown_endpoint()),
            };
            let problem = format!("cannot reach {}: {problem}", self.settings.shown_endpoint());
            let Some(&seconds) = backoff.next() else { bail!(problem) };
            let wait = asked.unwrap_or(Duration::from_secs(seconds));
            if wait > LONGEST_WAIT {
                bail!("{problem}; it asks for a wait of {} s, so try again later", wait.as_secs());
            }
            self.wait(&problem, wait)?;
        }
    }

    pub fn wait(&self, problem: &str, time: Duration) -> Result<()> {
        let reason = format!("{problem}; trying again in {} s", time.as_secs());
        self.settings.observer.tell(Progress::Waiting(&reason))?;
        (self.settings.sleep)(time);
        Ok(())
    }

    /// Retries without the token if it is rejected, since the hub rejects an expired token even for
    /// a public model.
    fn authorised(&self, call: &HubRequest) -> Result<Response<Body>> {
        let response = self.follow(call, self.token.get())?;
        if self.token.get().is_none() || ![401, 403].contains(&response.status().as_u16()) {
            return Ok(response);
        }
        let anonymous = self.follow(call, None)?;
        if anonymous.status().is_client_error() && !is_transient(anonymous.status()) {
            return Ok(response);
        }
        if anonymous.status().as_u16() < 400 {
            log::warn!("the hub refused the token, which this model does not need");
            self.token.set(None);
        }
        Ok(anonymous)
    }

    /// The token goes to the hub's own origins, and never to the storage that they redirect to.
    fn follow(&self, call: &HubRequest, token: Option<&str>) -> Result<Response<Body>> {
        let mut url: Uri = call.url.parse().context("HF_ENDPOINT is no URL")?;
        for _ in 0..MAX_REDIRECTS {
            let mut hubs = PUBLIC_HUBS.into_iter().chain([&*self.settings.endpoint]);
            let is_hub = hubs.any(|hub| hub.parse().is_ok_and(|hub| origin(&hub) == origin(&url)));
            let mut request = Request::builder().method(&call.method).uri(&url);
            if let Some(token) = token.filter(|_| is_hub) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = &call.range {
                request = request.header("range", range);
            }
            let request = request.body(()).context("the token is not one line of text")?;
            let request = self.agent.configure_request(request).timeout_global(call.single_try);
            let request = request.proxy(self.settings.proxies.for_url(&url)?).build();
            let response = self.agent.run(request)?;

            let goes_on = !(call.stop_at)(&response, is_hub) && response.status().is_redirection();
            match header(&response, "location").filter(|_| goes_on) {
                Some(location) => url = join(&url, location).parse()?,
                None => return Ok(response),
            }
        }
        bail!("it redirects in a circle")
    }
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub fn port_of(url: &Uri) -> u16 {
    url.port_u16().unwrap_or(if url.scheme_str() == Some("https") { 443 } else { 80 })
}

fn origin(url: &Uri) -> (Option<String>, Option<String>, u16) {
    (url.scheme_str().map(str::to_lowercase), url.host().map(str::to_lowercase), port_of(url))
}

/// Where a `Location` header leads from `base`.
fn join(base: &Uri, location: &str) -> String {
    let scheme = base.scheme_str().unwrap_or_default();
    let host = base.authority().map_or("", |authority| authority.as_str());
    match location {
        _ if location.starts_with("http://") || location.starts_with("https://") => location.into(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{host}{location}"),
        _ => format!("{scheme}://{host}{}{location}", base.path().trim_end_matches(|it| it != '/')),
    }
}

fn is_transient(status: StatusCode) -> bool {
    status.is_server_error() || [408, 429].contains(&status.as_u16())
}

/// A broken connection is worth retrying. Other errors, such as having no network, fail at once.
fn is_retryable(error: &ureq::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof};
    match error {
        ureq::Error::Timeout(_) | ureq::Error::Protocol(_) => true,
        ureq::Error::Io(error) => matches!(
            error.kind(),
            BrokenPipe | ConnectionAborted | ConnectionReset | TimedOut | UnexpectedEof
        ),
        _ => false,
    }
}

/// `Retry-After`, as seconds or as a date, or else the hub's own `RateLimit: "api";r=0;t=55`.
fn asked_wait(response: &Response<Body>) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until = |text: &str| {
        let left = httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now());
        left.ok().map(|left| Duration::from_secs(left.as_secs() + 1))
    };
    let rate_limit = || {
        let mut fields = header(response, "ratelimit")?.split([';', ',']).map(str::trim);
        fields.find(|&field| field == "r=0")?;
        fields.find_map(|field| seconds(field.strip_prefix("t=")?))
    };
    let retry_after = header(response, "retry-after");
    retry_after.and_then(|text| seconds(text).or_else(|| until(text))).or_else(rate_limit)
}
