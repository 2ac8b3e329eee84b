//! Gets one call to some replica, and repeats it while that is safe and may help.
//!
//! Every call of the service can be repeated: `POST /v1/allocations` always carries a key.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ureq::Agent;
use ureq::http::{Method, Request, Uri};

use crate::{Access, Error, Problem};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(40);
/// Longer than a failover or a restart takes.
const DEFAULT_RETRY_TIME: Duration = Duration::from_secs(20);
/// With several replicas, the next is tried after this long.
const REPLICA_TIME: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const MAX_REPLICAS: usize = 16;
const MAX_REPLY_BYTES: u64 = 4 << 30;

#[derive(Debug, Clone)]
pub(crate) struct Transport {
    urls: Arc<[String]>,
    /// The one that answered last.
    current: Arc<AtomicUsize>,
    agent: Agent,
    access: Arc<Access>,
    pub timeout: Duration,
    pub retry_time: Duration,
}

#[derive(Default)]
pub(crate) struct Call<'a> {
    pub method: Method,
    /// With its query, after `/v1/`.
    pub path: String,
    pub body: &'a [u8],
    pub idempotency_key: Option<&'a str>,
    /// How long the service may rightly take before it answers.
    pub hold: Duration,
}

/// A try that failed.
enum Miss {
    /// The service has not seen it.
    NotSent(Error),
    /// It may have, and another try may fare better.
    MayPass(Error),
    Final(Error),
}

impl Transport {
    pub fn new(urls: &str, access: Access) -> Result<Self, Error> {
        let url = |url: &str| {
            let url = url.trim().trim_end_matches('/');
            let usable = |uri: Uri| {
                matches!(uri.scheme_str(), Some("http" | "https")) && uri.query().is_none()
            };
            match url.parse().is_ok_and(usable) && !url.contains(['#', '@']) {
                true => Ok(url.to_owned()),
                false if url.contains('@') => Err(Error::BadCall(
                    "the service's URL takes no user or password; use a token".into(),
                )),
                false => {
                    Err(Error::BadCall(format!("{url:?} is not a URL like http://127.0.0.1:7450")))
                }
            }
        };
        let urls: Arc<[String]> = urls.split(',').map(url).collect::<Result<_, _>>()?;
        if urls.len() > MAX_REPLICAS {
            return Err(Error::BadCall(format!(
                "there are over {MAX_REPLICAS} URLs, which is the limit"
            )));
        }
        access.token()?;
        let (agent, current) = (access.http_agent()?, Arc::default());
        Ok(Self {
            urls,
            current,
            agent,
            access: access.into(),
            timeout: DEFAULT_TIMEOUT,
            retry_time: DEFAULT_RETRY_TIME,
        })
    }

    pub fn url(&self) -> &str {
        &self.urls[self.current.load(Relaxed)]
    }

    pub fn urls(&self) -> String {
        self.urls.join(",")
    }

    /// If no replica is listening to begin with, it fails at once.
    pub fn send(&self, call: &Call) -> Result<Vec<u8>, Error> {
        let (start, mut pause, mut may_have_acted) = (Instant::now(), FIRST_PAUSE, false);
        let left = || (self.timeout + call.hold).saturating_sub(start.elapsed());
        let first = self.current.load(Relaxed);
        let mut tries = 0;
        loop {
            let at = (first + tries) % self.urls.len();
            let patience =
                if self.urls.len() > 1 { left().min(REPLICA_TIME + call.hold) } else { left() };
            let error = match self.try_once(&self.urls[at], call, patience) {
                Err(Miss::NotSent(error)) => error,
                Err(Miss::MayPass(error)) => {
                    may_have_acted = true;
                    error
                }
                // What it was to remove is gone, perhaps by an earlier try.
                Err(Miss::Final(Error::Refused(problem)))
                    if may_have_acted
                        && call.method == Method::DELETE
                        && call.path.starts_with("nodes/")
                        && problem.status == 404 =>
                {
                    return Ok(Vec::new());
                }
                outcome => {
                    self.current.store(at, Relaxed);
                    return outcome.map_err(
                        |(Miss::Final(error) | Miss::MayPass(error) | Miss::NotSent(error))| error,
                    );
                }
            };
            tries += 1;
            let has_tried_all = tries % self.urls.len() == 0;
            if left() <= pause
                || has_tried_all && (!may_have_acted || start.elapsed() >= self.retry_time)
            {
                self.current.store((at + 1) % self.urls.len(), Relaxed);
                return Err(error);
            } else if has_tried_all {
                std::thread::sleep(pause);
                pause = (2 * pause).min(LONGEST_PAUSE);
            }
        }
    }

    fn try_once(&self, url: &str, call: &Call, patience: Duration) -> Result<Vec<u8>, Miss> {
        let mut head =
            Request::builder().method(&call.method).uri(format!("{url}/v1/{}", call.path));
        if let Some(token) = self.access.token().map_err(Miss::Final)? {
            head = head.header("Authorization", format!("Bearer {token}"));
        }
        let head = call
            .idempotency_key
            .into_iter()
            .fold(head, |head, key| head.header("Idempotency-Key", key));
        let request = head.body(call.body).map_err(|error| {
            Miss::Final(Error::BadCall(format!("cannot send this call: {error}")))
        })?;
        let request = self.agent.configure_request(request).timeout_global(Some(patience)).build();
        let missed = |error: ureq::Error| {
            if error.to_string().contains("invalid HTTP version") {
                return Miss::Final(Error::BadReply {
                    url: url.into(),
                    cause: "it is not HTTP; if it has TLS, write https://".into(),
                });
            }
            let miss = if was_not_sent(&error) { Miss::NotSent } else { Miss::MayPass };
            miss(Error::Unreachable { url: url.into(), cause: error.to_string() })
        };
        let mut response = self.agent.run(request).map_err(missed)?;
        let status = response.status();
        let reply = response
            .body_mut()
            .with_config()
            .limit(MAX_REPLY_BYTES)
            .read_to_vec()
            .map_err(missed)?;
        if status.is_success() {
            return Ok(reply);
        }
        // A proxy on the way may answer with a page of its own.
        let mut problem: Problem = serde_json::from_slice(&reply).unwrap_or_default();
        problem.status = status.as_u16();
        if problem.detail.is_empty() {
            problem.detail = format!("{url} gave no reason");
        }
        let miss = if matches!(problem.status, 502..=504) || problem.code == "busy" {
            Miss::MayPass
        } else {
            Miss::Final
        };
        Err(miss(Error::Refused(problem)))
    }
}

/// Whether a request failed before any of it reached the other side's program.
#[doc(hidden)]
pub fn was_not_sent(error: &ureq::Error) -> bool {
    match error {
        ureq::Error::Io(error)
            if error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>()) =>
        {
            true
        }
        ureq::Error::Io(error) => {
            matches!(
                error.kind(),
                ErrorKind::ConnectionRefused
                    | ErrorKind::HostUnreachable
                    | ErrorKind::NetworkUnreachable
            ) || error.to_string().contains("failed to lookup address")
        }
        ureq::Error::HostNotFound
        | ureq::Error::ConnectionFailed
        | ureq::Error::Rustls(_)
        | ureq::Error::Tls(_) => true,
        _ => false,
    }
}
