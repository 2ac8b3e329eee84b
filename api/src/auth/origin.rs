//! Keeps other sites' web pages from calling a service that has no tokens.
//!
//! A page can send requests to loopback, but the browser then names the page's site in `Origin`. A
//! page can also have its own host name resolve to loopback (DNS rebinding), but then the `Host`
//! header has that name.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, Uri};

use crate::problem::Problem;

pub(crate) struct OriginGuard {
    /// The service's host names, besides `localhost` and IP addresses. `None` accepts any name,
    /// for a service that does not listen on loopback.
    own_names: Option<Vec<String>>,
}

impl OriginGuard {
    pub fn new<'a>(is_loopback: bool, own_urls: impl Iterator<Item = &'a str>) -> Self {
        if !is_loopback {
            return Self { own_names: None };
        }
        let mut own_names: Vec<String> = own_urls.filter_map(host_of).collect();
        if let Ok(name) = nix::unistd::gethostname() {
            own_names.push(name.to_string_lossy().to_ascii_lowercase());
        }
        Self { own_names: Some(own_names) }
    }

    pub fn check(&self, headers: &HeaderMap) -> Result<(), Problem> {
        if is_cross_origin(headers) {
            return Err(foreign_origin(
                "a page of another origin may not call a service that has no tokens",
            ));
        }
        if let Some(host) = header_text(headers, "host")
            && !self.is_own_host(host)
        {
            return Err(foreign_origin(
                "the service does not go by this host name; call it as localhost, or give it the \
                 name with --advertise-url",
            ));
        }
        Ok(())
    }

    fn is_own_host(&self, host: &str) -> bool {
        let Some(own_names) = &self.own_names else { return true };
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = authority.host().trim_matches(['[', ']']).trim_end_matches('.');
        let name = name.to_ascii_lowercase();
        name.parse::<IpAddr>().is_ok() || name == "localhost" || own_names.contains(&name)
    }
}

/// Whether a browser says that the request comes from a page that the service did not serve.
fn is_cross_origin(headers: &HeaderMap) -> bool {
    if matches!(header_text(headers, "sec-fetch-site"), Some("cross-site" | "same-site")) {
        return true;
    }
    let Some(origin) = header_text(headers, "origin") else { return false };
    let Some((_scheme, origin_host)) = origin.split_once("://") else { return true };
    let Some(host) = header_text(headers, "host") else { return true };
    !origin_host.eq_ignore_ascii_case(host)
}

/// A header's value. A value that is not text reads as empty, and so matches no name.
fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    Some(headers.get(name)?.to_str().unwrap_or_default())
}

fn host_of(url: &str) -> Option<String> {
    let uri: Uri = url.trim().parse().ok()?;
    Some(uri.host()?.to_ascii_lowercase())
}

fn foreign_origin(detail: &str) -> Problem {
    Problem::new(StatusCode::FORBIDDEN, "foreign_origin", detail)
}
