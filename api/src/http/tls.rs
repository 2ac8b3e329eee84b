//! rustls's settings from PEM files.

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

use crate::{Error, TlsConfig};

/// The settings of a server with this certificate.
pub fn server(tls: &TlsConfig) -> Result<ServerConfig, Error> {
    let clients = match &tls.client_ca_file {
        Some(path) => WebPkiClientVerifier::builder_with_provider(roots(path)?.into(), provider())
            .build()
            .map_err(unusable(path))?,
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let builder =
        ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.map_err(no_tls)?.with_client_cert_verifier(clients);
    let (chain, key) = own_pair(tls)?;
    builder.with_single_cert(chain, key).map_err(unusable(&tls.key_file))
}

/// For calls to the leader.
pub(super) fn client(tls: Option<&TlsConfig>) -> Result<ClientConfig, Error> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(no_tls)?;
    let Some(tls) = tls else {
        return Ok(builder.with_webpki_roots().with_no_client_auth());
    };
    let builder = match tls.peer_ca_file.as_ref().or(tls.client_ca_file.as_ref()) {
        Some(path) => builder.with_root_certificates(Arc::new(roots(path)?)),
        None => builder.with_webpki_roots(),
    };
    let (chain, key) = own_pair(tls)?;
    builder.with_client_auth_cert(chain, key).map_err(unusable(&tls.key_file))
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn no_tls(error: rustls::Error) -> Error {
    Error::Settings(format!("cannot set up TLS: {error}"))
}

fn roots(path: &Path) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    certificates(path)?
        .into_iter()
        .try_for_each(|certificate| roots.add(certificate))
        .map_err(unusable(path))?;
    Ok(roots)
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let all = CertificateDer::pem_slice_iter(&read(path)?).collect::<Result<Vec<_>, _>>();
    all.ok()
        .filter(|all| !all.is_empty())
        .ok_or("it holds no certificate in PEM")
        .map_err(unusable(path))
}

fn own_pair(
    tls: &TlsConfig,
) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), Error> {
    key_pair(&tls.cert_file, &tls.key_file).map_err(|error| Error::Settings(error.to_string()))
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    read_credentials(path).map_err(|error| Error::Settings(error.to_string()))
}

fn unusable<E: Display>(path: &Path) -> impl Fn(E) -> Error {
    move |problem| Error::Settings(format!("cannot use {}: {problem}", path.display()))
}
