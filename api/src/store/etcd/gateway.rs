//! A client of etcd's JSON gateway, which logs in and fails over between members.
//!
//! Unlike etcd's gRPC interface, the gateway needs no protobuf compiler.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::de::DeserializeOwned;
use tightknit_client::shared::{read_credentials, was_not_sent};
use tightknit_topology::shared::excerpt;

use super::messages::{Bytes, ErrorReply, LogIn, Request, Status};
use super::url::StoreUrl;
use crate::EtcdConfig;
use crate::store::error::StoreError;

const MAX_REPLY_BYTES: u64 = 2 << 30;
/// etcd checks a password with bcrypt, which is slow on purpose.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(2);
/// gRPC's codes for failures that another member, or another try, may not have: cancelled,
/// unknown, deadline exceeded and unavailable.
const TRANSIENT_CODES: [i64; 4] = [1, 2, 4, 14];

pub(super) struct Gateway {
    url: StoreUrl,
    /// The index of the endpoint to try first: the one that answered last.
    current_endpoint: AtomicUsize,
    agent: ureq::Agent,
    login: Option<LogIn>,
    /// The token from the last login, until etcd refuses the token.
    token: Mutex<Option<String>>,
}

/// Whether a call may be sent again when its outcome is unknown.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Retry {
    Safe,
    Unsafe,
}

/// How a call to one member failed, with the cause.
#[derive(Debug, PartialEq)]
enum Failure {
    /// The call had no effect, so another member may be tried.
    NotSent(String),
    /// The call may or may not have had its effect.
    OutcomeUnknown(String),
    /// The call had no effect, and needs a new login.
    StaleToken(String),
    /// Every member would refuse the call.
    Refused(String),
}

impl Gateway {
    pub fn new(config: &EtcdConfig) -> Result<Self, StoreError> {
        let url = StoreUrl::parse(config)?;
        let login = read_login(config)?;
        let agent =
            config.tls.http_agent().map_err(|error| StoreError::Settings(error.to_string()))?;
        let current_endpoint = AtomicUsize::new(0);
        Ok(Self { url, current_endpoint, agent, login, token: Mutex::default() })
    }

    /// The key in etcd for a name under the store's prefix.
    pub fn key(&self, name: &str) -> Bytes {
        Bytes(format!("{}{name}", self.url.prefix).into_bytes())
    }

    /// The inverse of [`Self::key`].
    pub fn name(&self, key: &Bytes) -> String {
        let name = key.0.get(self.url.prefix.len()..).unwrap_or_default();
        String::from_utf8_lossy(name).into_owned()
    }

    /// Sends the request to each member in turn, until one answers. Each member gets `timeout`.
    pub fn call<R: Request>(
        &self,
        request: &R,
        retry: Retry,
        timeout: Duration,
    ) -> Result<R::Reply, StoreError> {
        let endpoints = &self.url.endpoints;
        let first = self.current_endpoint.load(Relaxed);
        let mut causes = Vec::new();
        for offset in 0..endpoints.len() {
            let index = (first + offset) % endpoints.len();
            let endpoint = &endpoints[index];
            let may_try_next = match self.call_member(endpoint, request, timeout) {
                Ok(reply) => return Ok(reply),
                Err(Failure::Refused(cause) | Failure::StaleToken(cause)) => {
                    return Err(StoreError::EtcdRefused(cause));
                }
                Err(Failure::NotSent(cause)) => {
                    causes.push(format!("{endpoint}: {cause}"));
                    true
                }
                Err(Failure::OutcomeUnknown(cause)) => {
                    causes.push(format!("{endpoint}: {cause}"));
                    retry == Retry::Safe
                }
            };
            // Later calls begin at the next member, unless another thread has already moved on.
            let next = (index + 1) % endpoints.len();
            let _ = self.current_endpoint.compare_exchange(index, next, Relaxed, Relaxed);
            if !may_try_next {
                break;
            }
        }
        Err(StoreError::EtcdUnreachable(causes.join("; ")))
    }

    /// Calls one member, and once more after a new login if the token is stale.
    fn call_member<R: Request>(
        &self,
        endpoint: &str,
        request: &R,
        timeout: Duration,
    ) -> Result<R::Reply, Failure> {
        match self.post_logged_in(endpoint, request, timeout) {
            Err(Failure::StaleToken(_)) if self.login.is_some() => {
                self.post_logged_in(endpoint, request, timeout)
            }
            outcome => outcome,
        }
    }

    fn post_logged_in<R: Request>(
        &self,
        endpoint: &str,
        request: &R,
        timeout: Duration,
    ) -> Result<R::Reply, Failure> {
        let token = self.token_or_log_in(endpoint)?;
        let outcome = self.post(endpoint, request, token.as_deref(), timeout);
        if let Err(Failure::StaleToken(_)) = outcome {
            *self.lock_token() = None;
        }
        outcome
    }

    /// The token to send, or `None` if the store has no user.
    fn token_or_log_in(&self, endpoint: &str) -> Result<Option<String>, Failure> {
        let Some(login) = &self.login else {
            return Ok(None);
        };
        if let Some(token) = self.lock_token().clone() {
            return Ok(Some(token));
        }
        let reply = match self.post(endpoint, login, None, LOGIN_TIMEOUT) {
            // Whatever became of the login, the call that needed it has not been sent.
            Err(Failure::OutcomeUnknown(cause)) => return Err(Failure::NotSent(cause)),
            outcome => outcome?,
        };
        self.lock_token().clone_from(&reply.token);
        Ok(reply.token)
    }

    fn lock_token(&self) -> MutexGuard<'_, Option<String>> {
        self.token.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn post<R: Request>(
        &self,
        endpoint: &str,
        request: &R,
        token: Option<&str>,
        timeout: Duration,
    ) -> Result<R::Reply, Failure> {
        let mut builder = self.agent.post(format!("{endpoint}/v3/{}", R::PATH));
        // With this header, a member that is cut off from etcd's leader says so and does not wait.
        builder = builder.header("Grpc-Metadata-hasleader", "true");
        if let Some(token) = token {
            builder = builder.header("Authorization", token);
        }
        let builder = builder.config().timeout_global(Some(timeout)).build();

        let json = serde_json::to_string(request).expect("no request has a map");
        let mut response = builder.send(json).map_err(transport_failure)?;
        let is_success = response.status().is_success();
        let reader = response.body_mut().with_config().limit(MAX_REPLY_BYTES);
        let body = reader.read_to_vec().map_err(transport_failure)?;
        read_reply(is_success, &body)
    }
}

fn read_login(config: &EtcdConfig) -> Result<Option<LogIn>, StoreError> {
    match (&config.user, &config.password_file) {
        (None, None) => Ok(None),
        (Some(name), Some(path)) => {
            let bytes =
                read_credentials(path).map_err(|error| StoreError::Settings(error.to_string()))?;
            let password = String::from_utf8_lossy(&bytes).trim_end_matches(['\r', '\n']).into();
            Ok(Some(LogIn { name: name.clone(), password }))
        }
        _ => Err(StoreError::Settings("give both --etcd-user and --etcd-password-file".into())),
    }
}

fn transport_failure(error: ureq::Error) -> Failure {
    if was_not_sent(&error) {
        Failure::NotSent(error.to_string())
    } else {
        Failure::OutcomeUnknown(error.to_string())
    }
}

/// Reads a reply's body. A stream can report a failure under an HTTP status of success.
fn read_reply<T: DeserializeOwned>(is_success: bool, body: &[u8]) -> Result<T, Failure> {
    let not_from_etcd = |_| Failure::Refused(excerpt(&String::from_utf8_lossy(body)));
    let error_reply: ErrorReply = serde_json::from_slice(body).map_err(not_from_etcd)?;
    if !is_success || error_reply.error.is_some() {
        return Err(failure_of(error_reply.into_status()));
    }
    serde_json::from_slice(body).map_err(not_from_etcd)
}

/// Classifies an error of etcd. Several errors share each gRPC code, so some are told by message.
fn failure_of(status: Status) -> Failure {
    let message = status.message.unwrap_or_else(|| "no reason".into());
    if message.contains("invalid auth token") || message.contains("revision of auth store is old") {
        Failure::StaleToken(message)
    } else if message.contains("no leader") || message.contains("not supported for learner") {
        Failure::NotSent(message)
    } else if TRANSIENT_CODES.contains(&status.code) {
        Failure::OutcomeUnknown(message)
    } else {
        Failure::Refused(message)
    }
}

#[cfg(test)]
mod tests {
    use super::super::messages::{Int64, RangeReply, TransactionReply};
    use super::*;

    #[test]
    fn a_field_that_etcd_leaves_out_is_zero() {
        let body = br#"{"header": {"revision": "7", "raft_term": "2"}, "kvs": [{"key": "YQ=="}]}"#;
        let reply: RangeReply = read_reply(true, body).unwrap();
        assert_eq!(reply.header.revision, Int64(7));
        assert_eq!(reply.kvs[0].key.0, b"a");
        assert_eq!(reply.kvs[0].lease, Int64(0));
        assert!(!reply.more);
    }

    #[test]
    fn each_form_of_error_is_classified() {
        let cases = [
            (false, r#"{"error": "a", "message": "a", "code": 3}"#, Failure::Refused("a".into())),
            (false, r#"{"message": "b", "code": 14}"#, Failure::OutcomeUnknown("b".into())),
            (
                true,
                r#"{"error": {"grpc_code": 4, "http_code": 504, "message": "c"}}"#,
                Failure::OutcomeUnknown("c".into()),
            ),
            (
                true,
                r#"{"error": {"code": 14, "message": "no leader"}}"#,
                Failure::NotSent("no leader".into()),
            ),
            (
                false,
                r#"{"message": "invalid auth token", "code": 16}"#,
                Failure::StaleToken("invalid auth token".into()),
            ),
            (
                false,
                r#"{"message": "rpc not supported for learner", "code": 9}"#,
                Failure::NotSent("rpc not supported for learner".into()),
            ),
            (false, "Not Found", Failure::Refused("Not Found".into())),
            (true, r#"{"succeeded": 1}"#, Failure::Refused(excerpt(r#"{"succeeded": 1}"#))),
        ];
        for (is_success, body, expected) in cases {
            let failure = read_reply::<TransactionReply>(is_success, body.as_bytes()).err();
            assert_eq!(failure, Some(expected), "{body}");
        }
    }
}
