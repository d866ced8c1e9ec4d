//! Chooses a proxy as httpx does for `huggingface_hub`. Left to itself, ureq takes one proxy for
//! every scheme, and `NO_PROXY=example.com` does not cover that domain's hosts.

use anyhow::{Context, Result, ensure};
use ureq::http::Uri;
use ureq::{Proxy, ProxyProtocol};

use super::transport::port_of;

pub struct Proxies {
    http: Option<String>,
    https: Option<String>,
    /// The entries of `NO_PROXY`, in lower case.
    exceptions: Vec<String>,
}

impl Proxies {
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let either_case = |name: &str| variable(name).or_else(|| variable(&name.to_uppercase()));
        let proxy = |name| either_case(name).or_else(|| either_case("all_proxy"));
        let exceptions = either_case("no_proxy").unwrap_or_default().to_lowercase();
        let exceptions = exceptions.split(',').map(str::trim).filter(|it| !it.is_empty());
        let exceptions = exceptions.map(String::from).collect();
        Self { http: proxy("http_proxy"), https: proxy("https_proxy"), exceptions }
    }

    /// Errors do not quote the proxy's address, which may hold a password.
    pub fn for_url(&self, url: &Uri) -> Result<Option<Proxy>> {
        let address = if url.scheme_str() == Some("https") { &self.https } else { &self.http };
        let is_excepted = self.exceptions.iter().any(|entry| covers(entry, url));
        let Some(address) = address.as_ref().filter(|_| !is_excepted) else { return Ok(None) };
        let proxy = Proxy::new(address).context("cannot use HTTPS_PROXY or its like")?;
        ensure!(
            matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https),
            "SOCKS proxies are not supported; set HTTPS_PROXY to an HTTP proxy"
        );
        Ok(Some(proxy))
    }
}

/// `example.com` covers itself and its hosts; `.example.com` and `*.example.com` only its hosts.
fn covers(entry: &str, url: &Uri) -> bool {
    let entry = match entry.split_once("://") {
        Some((scheme, _)) if scheme != "all" && Some(scheme) != url.scheme_str() => return false,
        Some((_, rest)) => rest.trim_end_matches('/'),
        None => entry,
    };
    let (host, port) = (url.host().unwrap_or_default().to_lowercase(), port_of(url));
    let domain = entry.trim_start_matches(['*', '.']);
    let names = [format!("{host}:{port}"), host.trim_matches(['[', ']']).into(), host];
    entry == "*" || names.iter().any(|name| name == entry || name.ends_with(&format!(".{domain}")))
}
