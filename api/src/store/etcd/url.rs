//! Reads the URL of a store in etcd: `etcd://host:port[,host:port…][/prefix]`.

use ureq::http::uri::Authority;

use crate::EtcdConfig;
use crate::store::error::StoreError;

const DEFAULT_PORT: u16 = 2379;
const DEFAULT_PREFIX: &str = "tightknit";

/// Where a store's keys are.
pub(super) struct StoreUrl {
    /// The URL of each member of etcd. There is at least one.
    pub endpoints: Vec<String>,
    /// What all of the store's keys begin with, from one slash to another.
    pub prefix: String,
}

impl StoreUrl {
    pub fn parse(config: &EtcdConfig) -> Result<Self, StoreError> {
        let (scheme, rest) = config.url.trim().split_once("://").ok_or_else(malformed)?;
        if rest.contains('@') {
            let advice =
                "give etcd's user with --etcd-user and --etcd-password-file, not in the URL";
            return Err(StoreError::Settings(advice.into()));
        }
        let has_tls_files = config.tls.ca_file.is_some() || config.tls.cert_file.is_some();
        let http_scheme = match scheme {
            "etcd" if !has_tls_files => "http",
            "etcd" | "etcds" => "https",
            _ => return Err(malformed()),
        };

        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        if path.starts_with('/') || path.contains("//") {
            return Err(malformed());
        }
        let prefix = match path.trim_end_matches('/') {
            "" => DEFAULT_PREFIX,
            prefix => prefix,
        };

        let mut endpoints = Vec::new();
        for host in hosts.split(',') {
            endpoints.push(endpoint(http_scheme, host)?);
        }
        Ok(Self { endpoints, prefix: format!("/{prefix}/") })
    }
}

fn endpoint(http_scheme: &str, host: &str) -> Result<String, StoreError> {
    if host.ends_with(':') {
        return Err(malformed());
    }
    let authority: Authority = host.trim().parse().map_err(|_| malformed())?;
    let port = authority.port_u16().unwrap_or(DEFAULT_PORT);
    Ok(format!("{http_scheme}://{}:{port}", authority.host()))
}

fn malformed() -> StoreError {
    let advice = "write the store as etcd://host:port[,host:port…][/prefix], or etcds:// for TLS";
    StoreError::Settings(advice.into())
}
