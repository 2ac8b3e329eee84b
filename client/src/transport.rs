//! Sends one call to some replica, and repeats it while that may help.
//!
//! Every call of the service is safe to repeat: a `POST` that creates something carries a key.

use std::io::{ErrorKind, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ureq::http::{Method, Request, StatusCode, Uri};
use ureq::{Agent, Body};

use crate::call::Call;
use crate::retry::Backoff;
use crate::{Access, Error, Problem};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(40);
/// For how long a call is repeated. This is longer than a failover or a restart takes.
const DEFAULT_RETRY_TIME: Duration = Duration::from_secs(20);
/// How long one of several replicas gets to answer before the next is tried.
const REPLICA_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLICAS: usize = 16;
const MAX_REPLY_BYTES: u64 = 4 << 30;

#[derive(Debug, Clone)]
pub(crate) struct Transport {
    urls: Arc<[String]>,
    /// The index in `urls` of the replica to try first: normally the one that answered last.
    current: Arc<AtomicUsize>,
    agent: Agent,
    access: Arc<Access>,
    pub timeout: Duration,
    pub retry_time: Duration,
}

/// A failed attempt at one replica.
struct Failure {
    error: Error,
    /// Whether the service may have received the call.
    may_have_arrived: bool,
}

impl Transport {
    pub fn new(urls: &str, access: Access) -> Result<Self, Error> {
        let urls: Arc<[String]> = urls.split(',').map(checked_url).collect::<Result<_, _>>()?;
        if urls.len() > MAX_REPLICAS {
            let problem = format!("there are over {MAX_REPLICAS} URLs, which is the limit");
            return Err(Error::BadCall(problem));
        }
        // Report a bad token here, and not at the first call.
        access.token()?;
        Ok(Self {
            urls,
            current: Arc::default(),
            agent: access.http_agent()?,
            access: Arc::new(access),
            timeout: DEFAULT_TIMEOUT,
            retry_time: DEFAULT_RETRY_TIME,
        })
    }

    pub fn current_url(&self) -> &str {
        &self.urls[self.current.load(Relaxed)]
    }

    pub fn all_urls(&self) -> String {
        self.urls.join(",")
    }

    /// Sends a call, and returns the body of the reply.
    pub fn send(&self, call: &Call) -> Result<Vec<u8>, Error> {
        Ok(self.send_and(call, read_whole)?.unwrap_or_default())
    }

    /// Sends a call, and returns the body of the reply while it still arrives.
    pub fn open(&self, call: &Call) -> Result<impl Read + use<>, Error> {
        let body = self.send_and(call, Ok)?;
        Ok(body.unwrap_or_else(|| Body::builder().data([])).into_reader())
    }

    /// Sends a call, and has `read` take the body of the reply. `None` if an earlier attempt must
    /// have worked, whose reply was lost.
    ///
    /// Each round tries every replica once, and rounds repeat until the retry time is up. If no
    /// replica is listening in the first round, the call fails at once.
    fn send_and<T>(
        &self,
        call: &Call,
        read: fn(Body) -> Result<T, ureq::Error>,
    ) -> Result<Option<T>, Error> {
        let start = Instant::now();
        let deadline = start + self.timeout + call.extra_time;
        let first_replica = self.current.load(Relaxed);
        let mut replica = first_replica;
        let mut backoff = Backoff::interactive();
        let mut pause = backoff.next_pause();
        let mut may_have_arrived = false;
        loop {
            let url = &self.urls[replica];
            let reply = self.attempt(url, call, deadline);
            let reply =
                reply.and_then(|body| read(body).map_err(|error| network_failure(url, error)));
            let failure = match reply {
                Ok(reply) => {
                    self.current.store(replica, Relaxed);
                    return Ok(Some(reply));
                }
                Err(failure) => failure,
            };
            if may_have_arrived && is_already_removed(call, &failure.error) {
                return Ok(None);
            }
            if !failure.error.is_transient() {
                self.current.store(replica, Relaxed);
                return Err(failure.error);
            }
            may_have_arrived |= failure.may_have_arrived;

            replica = (replica + 1) % self.urls.len();
            let is_round_over = replica == first_replica;
            let allows_next_round = may_have_arrived && start.elapsed() < self.retry_time;
            let is_out_of_time = Instant::now() + pause >= deadline;
            if is_out_of_time || (is_round_over && !allows_next_round) {
                self.current.store(replica, Relaxed);
                return Err(failure.error);
            }
            if is_round_over {
                std::thread::sleep(pause);
                pause = backoff.next_pause();
            }
        }
    }

    /// Sends a call once, to one replica.
    fn attempt(&self, url: &str, call: &Call, deadline: Instant) -> Result<Body, Failure> {
        let mut timeout = deadline.saturating_duration_since(Instant::now());
        if self.urls.len() > 1 {
            timeout = timeout.min(REPLICA_TIMEOUT + call.extra_time);
        }
        let request =
            self.request(url, call).map_err(|error| Failure { error, may_have_arrived: false })?;
        let request = self.agent.configure_request(request).timeout_global(Some(timeout)).build();

        let response = self.agent.run(request).map_err(|error| network_failure(url, error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        let reply =
            read_whole(response.into_body()).map_err(|error| network_failure(url, error))?;
        let error = Error::Refused(read_problem(url, status, &reply));
        Err(Failure { error, may_have_arrived: true })
    }

    fn request<'a>(&self, url: &str, call: &'a Call) -> Result<Request<&'a [u8]>, Error> {
        let uri = format!("{url}/v1/{}", call.path);
        let mut builder = Request::builder().method(&call.method).uri(uri);
        if let Some(token) = self.access.token()? {
            builder = builder.header("Authorization", format!("Bearer {token}"));
        }
        for (name, value) in &call.headers {
            builder = builder.header(*name, value);
        }
        builder
            .body(call.body.as_slice())
            .map_err(|error| Error::BadCall(format!("cannot send this call: {error}")))
    }
}

fn read_whole(mut body: Body) -> Result<Vec<u8>, ureq::Error> {
    body.with_config().limit(MAX_REPLY_BYTES).read_to_vec()
}

/// Checks one replica's URL, and returns it without surrounding space or a final slash.
fn checked_url(url: &str) -> Result<String, Error> {
    let url = url.trim().trim_end_matches('/');
    if url.contains('@') {
        let problem = "the service's URL takes no user or password; use a token";
        return Err(Error::BadCall(problem.into()));
    }
    let is_usable = url.parse::<Uri>().is_ok_and(|uri| {
        matches!(uri.scheme_str(), Some("http" | "https")) && uri.query().is_none()
    });
    if !is_usable || url.contains('#') {
        return Err(Error::BadCall(format!("{url:?} is not a URL like http://127.0.0.1:7450")));
    }
    Ok(url.to_owned())
}

/// Whether a call that removes a node found the node gone, as it does if an earlier attempt worked.
fn is_already_removed(call: &Call, error: &Error) -> bool {
    call.method == Method::DELETE
        && call.path.starts_with("nodes/")
        && matches!(error, Error::Refused(problem) if problem.status == 404)
}

/// Reads the body of an error reply. A proxy on the way may have answered with a page of its own.
fn read_problem(url: &str, status: StatusCode, reply: &[u8]) -> Problem {
    let mut problem: Problem = serde_json::from_slice(reply).unwrap_or_default();
    problem.status = status.as_u16();
    if problem.detail.is_empty() {
        problem.detail = format!("{url} gave no reason");
    }
    problem
}

fn network_failure(url: &str, error: ureq::Error) -> Failure {
    let may_have_arrived = !was_not_sent(&error);
    let cause = error.to_string();
    let error = if cause.contains("invalid HTTP version") {
        let cause = "it is not HTTP; if it has TLS, write https://".into();
        Error::BadReply { url: url.into(), cause }
    } else {
        Error::Unreachable { url: url.into(), cause }
    };
    Failure { error, may_have_arrived }
}

/// Whether a request failed before any of it reached the program on the other side.
pub fn was_not_sent(error: &ureq::Error) -> bool {
    match error {
        ureq::Error::Io(error) => {
            let is_tls_failure = error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>());
            let is_unreachable = matches!(
                error.kind(),
                ErrorKind::ConnectionRefused
                    | ErrorKind::HostUnreachable
                    | ErrorKind::NetworkUnreachable
            );
            let is_unknown_host = error.to_string().contains("failed to lookup address");
            is_tls_failure || is_unreachable || is_unknown_host
        }
        ureq::Error::HostNotFound
        | ureq::Error::ConnectionFailed
        | ureq::Error::Rustls(_)
        | ureq::Error::Tls(_) => true,
        _ => false,
    }
}
