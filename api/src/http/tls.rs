//! Builds rustls's settings from PEM files.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use hyper_rustls::ConfigBuilderExt;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tightknit_client::shared::{key_pair, read_credentials};

use crate::config::TlsConfig;
use crate::error::Error;

/// The settings of a server with this certificate.
pub fn server_config(tls: &TlsConfig) -> Result<ServerConfig, Error> {
    let client_verifier = match &tls.client_ca_file {
        Some(path) => WebPkiClientVerifier::builder_with_provider(read_roots(path)?, provider())
            .build()
            .map_err(|error| unusable(path, error))?,
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let builder = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(setup_failed)?
        .with_client_cert_verifier(client_verifier);
    let (chain, key) = read_own_certificate(tls)?;
    builder.with_single_cert(chain, key).map_err(|error| unusable(&tls.key_file, error))
}

/// The settings for a follower's calls to the leader.
pub(super) fn client_config(tls: Option<&TlsConfig>) -> Result<ClientConfig, Error> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(setup_failed)?;
    let Some(tls) = tls else {
        return Ok(builder.with_webpki_roots().with_no_client_auth());
    };
    let builder = match tls.peer_ca_file.as_ref().or(tls.client_ca_file.as_ref()) {
        Some(path) => builder.with_root_certificates(read_roots(path)?),
        None => builder.with_webpki_roots(),
    };
    let (chain, key) = read_own_certificate(tls)?;
    builder.with_client_auth_cert(chain, key).map_err(|error| unusable(&tls.key_file, error))
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

/// Reads a file of certificate authorities.
fn read_roots(path: &Path) -> Result<Arc<RootCertStore>, Error> {
    let pem = read_credentials(path).map_err(|error| Error::Settings(error.to_string()))?;
    let parsed: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&pem).collect();
    let certificates = parsed.unwrap_or_default();
    if certificates.is_empty() {
        return Err(unusable(path, "it holds no certificate in PEM"));
    }
    let mut roots = RootCertStore::empty();
    for certificate in certificates {
        roots.add(certificate).map_err(|error| unusable(path, error))?;
    }
    Ok(Arc::new(roots))
}

fn read_own_certificate(
    tls: &TlsConfig,
) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), Error> {
    key_pair(&tls.cert_file, &tls.key_file).map_err(|error| Error::Settings(error.to_string()))
}

fn setup_failed(error: rustls::Error) -> Error {
    Error::Settings(format!("cannot set up TLS: {error}"))
}

fn unusable(path: &Path, problem: impl Display) -> Error {
    Error::Settings(format!("cannot use {}: {problem}", path.display()))
}
