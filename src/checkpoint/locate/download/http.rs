//! Requests to a hub: its token, its redirects, and which failures are worth another try.

use std::time::Duration;
use std::{fmt, thread};

use serde::de::DeserializeOwned;
use ureq::http::{HeaderName, Response, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};
use url::Url;

use crate::checkpoint::Error;
use crate::checkpoint::locate::variables::Variables;

const DEFAULT_PATIENCE: Duration = Duration::from_secs(60);
/// For a connection, and for a question that a model can load without.
const SHORT_PATIENCE: Duration = Duration::from_secs(10);
const TRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 500 });
const MAX_REDIRECTS: usize = 10;
const MAX_LISTING_BYTES: u64 = 64 << 20;

pub(super) enum Failure {
    /// The hub has no such thing, or does not allow access. It answers alike for both.
    Refused,
    /// Another try may succeed.
    Transient(String),
    Lasting(String),
    /// The fault is in the cache or in the model.
    Local(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Local(error)
    }
}

#[derive(Clone)]
pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    /// The headers that carry the token.
    credentials: Vec<(HeaderName, String)>,
    /// The schemes that the variables name a proxy for. ureq would use any one for all.
    proxied: Vec<&'static str>,
    /// How long a server may stay silent.
    patience: Duration,
    tries: u32,
}

impl Client {
    pub fn new(endpoint: &str, credentials: Vec<(HeaderName, String)>, variables: &Variables) -> Self {
        let config = Agent::config_builder()
            .user_agent(concat!("ascend-llm/", env!("CARGO_PKG_VERSION")))
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            .max_redirects(0);
        let has_proxy = |scheme: &str| {
            let name = format!("{scheme}_proxy");
            variables.text(&name).or_else(|| variables.text(&name.to_uppercase())).is_some()
        };
        let seconds = variables.text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<f64>().ok());
        let patience = seconds.filter(|seconds| (0.001..1e9).contains(seconds)).map(Duration::from_secs_f64);
        Self {
            agent: config.build().new_agent(),
            endpoint: if endpoint.contains("://") { endpoint.into() } else { format!("https://{endpoint}") },
            credentials,
            proxied: ["http", "https"].into_iter().filter(|scheme| has_proxy(scheme) || has_proxy("all")).collect(),
            patience: patience.unwrap_or(DEFAULT_PATIENCE),
            tries: TRIES,
        }
    }

    /// A client that tries once and gives up soon.
    pub fn hasty(&self) -> Self {
        Self { patience: self.patience.min(SHORT_PATIENCE), tries: 1, ..self.clone() }
    }

    /// The address of `path` below the endpoint.
    pub fn url(&self, path: &str, query: &[(&str, &str)]) -> Result<Url, Failure> {
        let invalid = || Failure::Lasting("the hub's endpoint is not an HTTP address".into());
        let mut url = Url::parse(&self.endpoint).map_err(|_| invalid())?;
        url.path_segments_mut().map_err(|()| invalid())?.pop_if_empty().extend(path.split('/'));
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        Ok(url)
    }

    /// Repeats `attempt` while it fails in passing. One that sets its flag has made headway, and does not count.
    pub fn retry<T>(&self, mut attempt: impl FnMut(&mut bool) -> Result<T, Failure>) -> Result<T, Failure> {
        let mut failures = 0;
        loop {
            let mut has_advanced = false;
            let result = attempt(&mut has_advanced);
            failures = if has_advanced { 1 } else { failures + 1 };
            match result {
                Err(Failure::Transient(reason)) if failures < self.tries => tracing::warn!("{reason}; trying again"),
                result => return result,
            }
            thread::sleep(FIRST_PAUSE * (1 << (failures - 1)));
        }
    }

    /// The JSON at `url`, and the `Link` header that came with it.
    pub fn json<T: DeserializeOwned>(&self, url: &Url) -> Result<(T, Option<String>), Failure> {
        self.retry(|_| {
            let mut response = self.get(url, 0)?;
            let link = header_text(&response, header::LINK).map(String::from);
            let body = response.body_mut().with_config().limit(MAX_LISTING_BYTES).read_to_vec();
            let value = serde_json::from_slice(&body.map_err(|cause| Self::explain(url, cause))?);
            let unknown = |cause| Failure::Lasting(format!("{} does not answer as a hub does ({cause})", Host(url)));
            Ok((value.map_err(unknown)?, link))
        })
    }

    /// A successful response, after any redirects. It asks for the bytes from `offset` on, which a server may ignore.
    pub fn get(&self, first: &Url, offset: u64) -> Result<Response<Body>, Failure> {
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let is_hub = is_same_server(first, &url);
            let mut config = self.agent.get(url.as_str()).config().timeout_per_read(Some(self.patience));
            config = config.timeout_connect(Some(self.patience.min(SHORT_PATIENCE)));
            if !self.proxied.contains(&url.scheme()) {
                config = config.proxy(None);
            }
            let mut request = config.build();
            for (name, value) in self.credentials.iter().filter(|_| is_hub) {
                request = request.header(name, value);
            }
            if offset > 0 {
                request = request.header(header::RANGE, format!("bytes={offset}-"));
            }
            let response = request.call().map_err(|cause| Self::explain(&url, cause))?;
            let answer = format!("{} answered {}", Host(&url), response.status());
            let location = header_text(&response, header::LOCATION).and_then(|target| url.join(target).ok());
            match (response.status().as_u16(), location) {
                (200 | 206, _) => return Ok(response),
                (300..=399, Some(target)) => url = target,
                (416, _) if offset > 0 => return self.get(first, 0),
                (401 | 403 | 404, _) if is_hub => return Err(Failure::Refused),
                // A storage server's link expires, and the next try gets a new one.
                (401 | 403 | 408 | 429 | 500.., _) => return Err(Failure::Transient(answer)),
                _ => return Err(Failure::Lasting(answer)),
            }
        }
        Err(Failure::Lasting(format!("{} redirects more than {MAX_REDIRECTS} times", Host(first))))
    }

    pub fn explain(url: &Url, error: ureq::Error) -> Failure {
        let host = Host(url);
        match error {
            ureq::Error::Timeout(_) => Failure::Transient(format!("{host} sent nothing in time")),
            ureq::Error::Http(_) => {
                Failure::Lasting("the token or the endpoint has a character that HTTP forbids".into())
            }
            ureq::Error::Io(cause) => Failure::Transient(format!("the connection to {host} failed ({cause})")),
            ureq::Error::Protocol(_) | ureq::Error::ConnectionFailed | ureq::Error::ConnectProxyFailed(_) => {
                Failure::Transient(format!("the connection to {host} failed ({error})"))
            }
            _ => Failure::Lasting(format!("cannot reach {host} ({error})")),
        }
    }
}

pub(super) fn header_text(response: &Response<Body>, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

/// Whether `target` may have the token that is meant for `hub`: it has the same origin, or is its move to HTTPS.
fn is_same_server(hub: &Url, target: &Url) -> bool {
    let is_upgrade =
        target.scheme() == "https" && target.host() == hub.host() && target.port().or(hub.port()).is_none();
    hub.origin() == target.origin() || is_upgrade
}

/// An address for a message. The rest of it may hold a password or a signature.
struct Host<'a>(&'a Url);

impl fmt::Display for Host<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.origin().ascii_serialization())
    }
}
