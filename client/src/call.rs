//! One call of the service, described apart from the replica that will get it.

use std::fmt::Display;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use ureq::http::Method;

/// The longest wait that the service accepts in a long poll.
const MAX_LONG_POLL: Duration = Duration::from_secs(60);

pub(crate) struct Call {
    pub method: Method,
    /// The path after `/v1/`, with its query.
    pub path: String,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// How long the service may delay its answer on purpose. It is added to the time limits.
    pub extra_time: Duration,
}

impl Call {
    pub fn new(method: Method, path: impl Into<String>) -> Self {
        Self {
            method,
            path: path.into(),
            headers: Vec::new(),
            body: Vec::new(),
            extra_time: Duration::ZERO,
        }
    }

    /// Adds a query parameter, unless `value` is `None`.
    pub fn query(mut self, name: &str, value: Option<impl Display>) -> Self {
        if let Some(value) = value {
            let separator = if self.path.contains('?') { '&' } else { '?' };
            self.path += &format!("{separator}{name}={}", escaped(&value.to_string()));
        }
        self
    }

    pub fn header(mut self, name: &'static str, value: String) -> Self {
        self.headers.push((name, value));
        self
    }

    pub fn body(mut self, body: Vec<u8>) -> Self {
        self.body = body;
        self
    }

    pub fn json(self, body: &impl Serialize) -> Self {
        self.body(serde_json::to_vec(body).expect("wire types have only string keys"))
    }

    pub fn extra_time(mut self, time: Duration) -> Self {
        self.extra_time = time;
        self
    }

    /// Lets the service delay its answer by up to `wait` while nothing changes.
    pub fn long_poll(self, wait: Duration) -> Self {
        let wait = wait.min(MAX_LONG_POLL);
        self.query("wait_seconds", Some(wait.as_secs())).extra_time(wait)
    }
}

/// Percent-encodes every character that could end a path segment or a query value.
pub(crate) fn escaped(text: &str) -> impl Display {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
    utf8_percent_encode(text, RESERVED)
}
