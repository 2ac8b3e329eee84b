//! Keeps web pages from driving a service that has no tokens.
//!
//! A page can send requests to loopback, but its browser says where it comes from. A page can also
//! have its own host name resolve to loopback, but then the `Host` header has that name.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, Uri, header};

use crate::problem::Problem;

pub(crate) struct OriginGuard {
    /// On loopback: the names that the service goes by, besides `localhost` and any address.
    own_names: Option<Vec<String>>,
}

impl OriginGuard {
    pub fn new<'a>(is_loopback: bool, own_urls: impl Iterator<Item = &'a str>) -> Self {
        let host = |url: &str| Some(url.trim().parse::<Uri>().ok()?.host()?.to_ascii_lowercase());
        let host_name =
            nix::unistd::gethostname().ok().map(|name| name.to_string_lossy().to_ascii_lowercase());
        Self {
            own_names: is_loopback.then(|| own_urls.filter_map(host).chain(host_name).collect()),
        }
    }

    pub fn check(&self, headers: &HeaderMap) -> Result<(), Problem> {
        let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let host = text(header::HOST.as_str());
        let is_own_origin = |origin: &str| {
            origin
                .split_once("://")
                .zip(host)
                .is_some_and(|((_, from), to)| from.eq_ignore_ascii_case(to))
        };
        let detail = if !text("origin").is_none_or(is_own_origin)
            || matches!(text("sec-fetch-site"), Some("cross-site" | "same-site"))
        {
            "a page of another origin may not call a service that has no tokens"
        } else if !host.is_none_or(|host| self.goes_by(host)) {
            "the service does not go by this host name; call it as localhost, or give it the name with --advertise-url"
        } else {
            return Ok(());
        };
        Err(Problem::new(StatusCode::FORBIDDEN, "foreign_origin", detail))
    }

    fn goes_by(&self, host: &str) -> bool {
        let Some(own_names) = &self.own_names else { return true };
        host.parse::<Authority>().is_ok_and(|authority| {
            let name = authority
                .host()
                .trim_matches(['[', ']'])
                .trim_end_matches('.')
                .to_ascii_lowercase();
            name.parse::<IpAddr>().is_ok() || name == "localhost" || own_names.contains(&name)
        })
    }
}
