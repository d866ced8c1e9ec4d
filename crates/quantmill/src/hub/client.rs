//! The requests that a download takes: a repository's files, a file's hash, and its bytes.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::Body;
use ureq::http::{Method, Response};

use super::id::{is_name, is_relative_path};
use super::settings::Settings;
use super::transport::{BACKOFF, ClientError, HubRequest, Transport, header};
use crate::{Observer, Progress};

/// How long to wait for the list of files when the cache could serve instead.
const TIMEOUT_WITH_FALLBACK: Duration = Duration::from_secs(10);
const MAX_LISTING_BYTES: u64 = 16 << 20;

/// What is escaped in one component of a URL's path, and in several.
const COMPONENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const PATH: &AsciiSet = &COMPONENT.remove(b'/');

/// A file's content, as the hub describes it.
pub struct Blob {
    pub hash: String,
    pub bytes: u64,
}

pub struct Client<'a> {
    transport: Transport<'a>,
    pub observer: &'a Observer,
    settings: &'a Settings,
    repository: &'a str,
    /// Whether there is a cached copy to fall back on, in which case a failing hub is not waited
    /// for.
    has_fallback: bool,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, repository: &'a str, has_fallback: bool) -> Self {
        let transport = Transport::new(settings);
        Self { transport, observer: &settings.observer, settings, repository, has_fallback }
    }

    /// The commit that `revision` names, and its files.
    pub fn list(&self, revision: &str) -> Result<(String, Vec<String>)> {
        let revision = utf8_percent_encode(revision, COMPONENT);
        let url = format!(
            "{}/api/models/{}/revision/{revision}",
            self.settings.endpoint, self.repository
        );
        let call = HubRequest {
            single_try: self.has_fallback.then_some(TIMEOUT_WITH_FALLBACK),
            ..HubRequest::get(url)
        };
        let body = self.send(&call)?.into_body();
        let body = io::BufReader::new(body.into_with_config().limit(MAX_LISTING_BYTES).reader());
        let not_a_listing = || {
            format!(
                "{} sent no list of files; check HF_ENDPOINT, and any proxy or login page",
                self.settings.shown_endpoint()
            )
        };
        let listing: serde_json::Value =
            serde_json::from_reader(body).with_context(not_a_listing)?;
        let commit =
            listing["sha"].as_str().filter(|sha| is_name(sha)).with_context(not_a_listing)?;
        let files = listing["siblings"].as_array().with_context(not_a_listing)?;
        let files = files.iter().filter_map(|file| file["rfilename"].as_str());
        Ok((commit.into(), files.filter(|file| is_relative_path(file)).map(String::from).collect()))
    }

    /// A file's hash and size. The hash must come from the hub itself, since storage servers have
    /// ETags of their own.
    pub fn describe(&self, commit: &str, file: &str) -> Result<Blob> {
        let (linked, etag, bytes) = (RefCell::new(None), RefCell::new(None), Cell::new(None));
        let stop_at = |response: &Response<Body>, is_hub: bool| {
            for (found, name) in [(&linked, "x-linked-etag"), (&etag, "etag")] {
                if let Some(hash) = header(response, name).filter(|_| is_hub) {
                    found.replace(Some(hash.trim_start_matches("W/").trim_matches('"').to_owned()));
                }
            }
            // A redirect's own length is not the file's.
            let own = header(response, "content-length").filter(|_| response.status().is_success());
            let length = header(response, "x-linked-size").or(own);
            bytes.set(length.and_then(|length| length.parse().ok()).or(bytes.get()));
            linked.borrow().is_some() && bytes.get().is_some()
        };
        let url = self.url(commit, file);
        self.send(&HubRequest {
            method: Method::HEAD,
            stop_at: &stop_at,
            ..HubRequest::get(url.clone())
        })?;
        let blob = linked.take().or(etag.take()).filter(|hash| is_name(hash)).zip(bytes.get());
        let (hash, bytes) = blob.with_context(|| format!("{url} has no hash or no length"))?;
        Ok(Blob { hash, bytes })
    }

    /// The first `count` bytes of a file, or as many as arrive.
    pub fn start_of(&self, commit: &str, file: &str, count: u64) -> Result<Vec<u8>> {
        let range = Some(format!("bytes=0-{}", count - 1));
        let response =
            self.send(&HubRequest { range, ..HubRequest::get(self.url(commit, file)) })?;
        let mut start = vec![];
        // If the connection breaks, the download itself will retry and report that.
        drop(response.into_body().into_reader().take(count).read_to_end(&mut start));
        Ok(start)
    }

    /// Writes to `partial` until it is as long as `blob`, resuming when a connection breaks.
    pub fn download(
        &self,
        commit: &str,
        file: &str,
        blob: &Blob,
        partial: &mut File,
    ) -> Result<()> {
        let mut done = partial.seek(SeekFrom::End(0))?;
        self.observer.tell(Progress::Downloading(file, done, blob.bytes))?;
        let (mut furthest, mut backoff) = (done, BACKOFF.iter());
        while done < blob.bytes {
            let broken = self.resume(commit, file, blob, partial, &mut done)?;
            if done > furthest {
                (furthest, backoff) = (done, BACKOFF.iter());
                continue;
            }
            let cause = broken.map(|error| format!(": {error}")).unwrap_or_default();
            let stopped = format!("{file} stopped at {furthest} of {} bytes{cause}", blob.bytes);
            match backoff.next() {
                Some(&seconds) => self.transport.wait(&stopped, Duration::from_secs(seconds))?,
                None => bail!("{stopped} (run the command again to resume)"),
            }
        }
        Ok(())
    }

    /// Downloads from the current position on. A broken connection is returned as `Some`, to be
    /// retried, and a disk error as `Err`.
    fn resume(
        &self,
        commit: &str,
        file: &str,
        blob: &Blob,
        partial: &mut File,
        done: &mut u64,
    ) -> Result<Option<io::Error>> {
        let (url, from) = (self.url(commit, file), *done);
        let range = (from > 0).then(|| format!("bytes={from}-"));
        let response = self.send(&HubRequest { range, ..HubRequest::get(url) })?;
        ensure!(
            response.status().is_success(),
            "{} answers {}",
            self.settings.shown_endpoint(),
            response.status()
        );
        if from > 0 && response.status() != 206 {
            partial.rewind()?;
            *done = 0;
        }
        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; 1 << 18]);
        while *done < blob.bytes {
            match body.read(&mut buffer) {
                Ok(0) => break,
                Ok(count) => {
                    partial.write_all(&buffer[..count])?;
                    *done += count as u64;
                    self.observer.tell(Progress::Downloading(file, *done, blob.bytes))?;
                }
                Err(error) => return Ok(Some(error)),
            }
        }
        Ok(None)
    }

    fn url(&self, commit: &str, file: &str) -> String {
        let file = utf8_percent_encode(file, PATH);
        format!("{}/{}/resolve/{commit}/{file}", self.settings.endpoint, self.repository)
    }

    fn send(&self, call: &HubRequest) -> Result<Response<Body>> {
        self.transport.send(call).map_err(|error| {
            let Some(ClientError { status, had_token }) = error.downcast_ref() else {
                return error;
            };
            let advice = match had_token {
                true => "and that the token is valid and has access to the model",
                false => "and set HF_TOKEN if the model is gated or private",
            };
            anyhow!(
                "{} is no local path, and {} answers {status} for it; check the name and any \
                 revision, {advice}",
                self.repository,
                self.settings.shown_endpoint()
            )
        })
    }
}
