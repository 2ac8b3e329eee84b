//! etcd's JSON gateway, which needs no protobuf compiler. Keys and values are base64 there, and
//! 64-bit numbers are strings.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use tightknit_client::shared::{read_credentials, was_not_sent};
use ureq::http::uri::Authority;

use crate::EtcdConfig;
use crate::store::StoreError;

const DEFAULT_PORT: u16 = 2379;
const DEFAULT_PREFIX: &str = "tightknit";
const MAX_REPLY_BYTES: u64 = 2 << 30;
/// etcd checks a password with bcrypt, which is slow on purpose.
const LOGIN_TIME: Duration = Duration::from_secs(2);
/// gRPC's codes for failures that another member, or another try, may not have.
const PASSING_CODES: [i64; 4] = [1, 2, 4, 14];

pub(super) struct Gateway {
    endpoints: Vec<String>,
    /// The one that answered last.
    current: AtomicUsize,
    prefix: String,
    agent: ureq::Agent,
    login: Option<Value>,
    token: Mutex<Option<String>>,
}

/// Whether a call may be sent again when its outcome is unknown.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Repeat {
    Safe,
    Unsafe,
}

enum Miss {
    NotSent(String),
    Unknown(String),
    TokenIsStale(String),
    Refused(String),
}

pub(super) fn encoded(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

pub(super) fn decoded(value: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(value.as_str().unwrap_or_default()).unwrap_or_default()
}

/// etcd leaves out a number that is 0.
pub(super) fn number(value: &Value) -> i64 {
    value.as_str().and_then(|text| text.parse().ok()).or(value.as_i64()).unwrap_or(0)
}

impl Gateway {
    pub fn new(config: &EtcdConfig) -> Result<Self, StoreError> {
        let invalid = |problem: &str| StoreError::Settings(problem.into());
        let form = || {
            invalid(
                "write the store as etcd://host:port[,host:port…][/prefix], or etcds:// for TLS",
            )
        };
        let (scheme, rest) = match config.url.trim().split_once("://").ok_or_else(form)? {
            (_, rest) if rest.contains('@') => {
                return Err(invalid(
                    "give etcd's user with --etcd-user and --etcd-password-file, not in the URL",
                ));
            }
            ("etcd", rest) if config.tls.ca_file.is_none() && config.tls.cert_file.is_none() => {
                ("http", rest)
            }
            ("etcd" | "etcds", rest) => ("https", rest),
            _ => return Err(form()),
        };
        let (hosts, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let endpoint = |host: &str| {
            let host: Authority = host.trim().parse().ok().filter(|_| {
                !host.ends_with(':') && !prefix.contains("//") && !prefix.starts_with('/')
            })?;
            Some(format!("{scheme}://{}:{}", host.host(), host.port_u16().unwrap_or(DEFAULT_PORT)))
        };
        let login = match (&config.user, &config.password_file) {
            (Some(name), Some(path)) => {
                let password =
                    read_credentials(path).map_err(|error| invalid(&error.to_string()))?;
                Some(
                    json!({"name": name, "password": String::from_utf8_lossy(&password).trim_end_matches(['\r', '\n'])}),
                )
            }
            (None, None) => None,
            _ => return Err(invalid("give both --etcd-user and --etcd-password-file")),
        };
        let prefix = Some(prefix.trim_end_matches('/')).filter(|prefix| !prefix.is_empty());
        Ok(Self {
            endpoints: hosts.split(',').map(endpoint).collect::<Option<_>>().ok_or_else(form)?,
            current: AtomicUsize::new(0),
            prefix: format!("/{}/", prefix.unwrap_or(DEFAULT_PREFIX)),
            agent: config.tls.http_agent().map_err(|error| invalid(&error.to_string()))?,
            login,
            token: Mutex::default(),
        })
    }

    /// One of our keys, as the gateway takes it.
    pub fn key(&self, name: &str) -> String {
        encoded(format!("{}{name}", self.prefix))
    }

    /// The name of one of our keys.
    pub fn name(&self, key: &Value) -> String {
        String::from_utf8_lossy(decoded(key).get(self.prefix.len()..).unwrap_or_default()).into()
    }

    /// Tries each member in turn, with this much time for each.
    pub fn call(
        &self,
        path: &str,
        body: &Value,
        repeat: Repeat,
        time: Duration,
    ) -> Result<Value, StoreError> {
        let (first, body, mut causes) = (self.current.load(Relaxed), body.to_string(), Vec::new());
        for at in (first..).take(self.endpoints.len()).map(|at| at % self.endpoints.len()) {
            let endpoint = &self.endpoints[at];
            let outcome = match self.post_logged_in(endpoint, path, &body, time) {
                Err(Miss::TokenIsStale(_)) if self.login.is_some() => {
                    self.post_logged_in(endpoint, path, &body, time)
                }
                outcome => outcome,
            };
            let (cause, may_go_on) = match outcome {
                Ok(reply) => return Ok(reply),
                Err(Miss::Refused(cause) | Miss::TokenIsStale(cause)) => {
                    return Err(StoreError::EtcdRefused(cause));
                }
                Err(Miss::NotSent(cause)) => (cause, true),
                Err(Miss::Unknown(cause)) => (cause, repeat == Repeat::Safe),
            };
            let _ = self.current.compare_exchange(
                at,
                (at + 1) % self.endpoints.len(),
                Relaxed,
                Relaxed,
            );
            causes.push(format!("{endpoint}: {cause}"));
            if !may_go_on {
                break;
            }
        }
        Err(StoreError::EtcdUnreachable(causes.join("; ")))
    }

    fn post_logged_in(
        &self,
        endpoint: &str,
        path: &str,
        body: &str,
        time: Duration,
    ) -> Result<Value, Miss> {
        let kept = || self.token.lock().unwrap_or_else(PoisonError::into_inner);
        let mut token = kept().clone();
        if let Some(login) = self.login.as_ref().filter(|_| token.is_none()) {
            let reply =
                self.post(endpoint, "auth/authenticate", &login.to_string(), None, LOGIN_TIME);
            let reply = reply.map_err(|miss| {
                if let Miss::Unknown(cause) = miss { Miss::NotSent(cause) } else { miss }
            })?;
            token = reply["token"].as_str().map(Into::into);
            kept().clone_from(&token);
        }
        self.post(endpoint, path, body, token.as_deref(), time).inspect_err(|miss| {
            kept().take_if(|_| matches!(miss, Miss::TokenIsStale(_)));
        })
    }

    fn post(
        &self,
        endpoint: &str,
        path: &str,
        body: &str,
        token: Option<&str>,
        time: Duration,
    ) -> Result<Value, Miss> {
        // A member that is cut off from its leader then says so, where it would otherwise wait.
        let request = self
            .agent
            .post(format!("{endpoint}/v3/{path}"))
            .header("Grpc-Metadata-hasleader", "true");
        let request = token
            .into_iter()
            .fold(request, |request, token| request.header("Authorization", token));
        let missed = |error: ureq::Error| {
            if was_not_sent(&error) {
                Miss::NotSent(error.to_string())
            } else {
                Miss::Unknown(error.to_string())
            }
        };
        let mut response =
            request.config().timeout_global(Some(time)).build().send(body).map_err(missed)?;
        let bytes = response
            .body_mut()
            .with_config()
            .limit(MAX_REPLY_BYTES)
            .read_to_vec()
            .map_err(missed)?;
        let Ok(reply) = serde_json::from_slice::<Value>(&bytes) else {
            return Err(Miss::Refused(tightknit_topology::shared::excerpt(
                &String::from_utf8_lossy(&bytes),
            )));
        };
        if response.status().is_success() && reply["error"].is_null() {
            return Ok(reply);
        }
        // A stream, such as a lease's renewals, has its error one level down.
        let error = if reply["error"].is_object() { &reply["error"] } else { &reply };
        let (message, code) = (
            error["message"].as_str().unwrap_or("no reason").to_owned(),
            number(&error["code"]).max(number(&error["grpc_code"])),
        );
        Err(
            if message.contains("invalid auth token")
                || message.contains("revision of auth store is old")
            {
                Miss::TokenIsStale(message)
            } else if message.contains("no leader") {
                Miss::NotSent(message)
            } else if PASSING_CODES.contains(&code) {
                Miss::Unknown(message)
            } else {
                Miss::Refused(message)
            },
        )
    }
}
