//! How a client proves who it is, and whom it trusts.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use ureq::Agent;
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem};

use crate::{Error, env};

const MAX_FILE_BYTES: u64 = 4 << 20;
const BYTE_ORDER_MARK: &str = "\u{FEFF}";
/// How long an idle connection is reused. The service closes one that has been idle for 15 s.
const MAX_IDLE_TIME: Duration = Duration::from_secs(10);

/// A token, and the files for TLS, all in PEM.
#[derive(Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Access {
    /// The bearer token.
    pub token: Option<String>,
    /// A file that holds the token, used if `token` is not set. The file is read for each call, so
    /// it may be replaced.
    pub token_file: Option<PathBuf>,
    /// The certificate authorities to trust, in place of the public ones.
    pub ca_file: Option<PathBuf>,
    /// The client's certificate.
    pub cert_file: Option<PathBuf>,
    /// The key of the client's certificate.
    pub key_file: Option<PathBuf>,
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Access").field("ca_file", &self.ca_file).finish_non_exhaustive()
    }
}

impl Access {
    /// Reads [`env::TOKEN`], [`env::TOKEN_FILE`] and the variables that name TLS files.
    pub fn from_env() -> Self {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    /// Like [`Self::from_env`], but gets each variable from `lookup`.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let value = |name| lookup(name).filter(|value| !value.trim().is_empty());
        let path = |name| value(name).map(PathBuf::from);
        Self {
            token: value(env::TOKEN),
            token_file: path(env::TOKEN_FILE),
            ca_file: path(env::CA_FILE),
            cert_file: path(env::CERT_FILE),
            key_file: path(env::KEY_FILE),
        }
    }

    /// The bearer token to send, if there is one.
    pub(crate) fn token(&self) -> Result<Option<String>, Error> {
        let text = match (&self.token, &self.token_file) {
            (Some(token), _) => token.clone(),
            (None, Some(path)) => String::from_utf8_lossy(&read_credentials(path)?).into_owned(),
            (None, None) => return Ok(None),
        };
        let token = text.trim_start_matches(BYTE_ORDER_MARK).trim();
        if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            let problem = "the token must be one word, as `tightknit token` prints it";
            return Err(Error::BadCall(problem.into()));
        }
        Ok(Some(token.into()))
    }

    /// An HTTP client with these TLS files. It ignores any proxy that the environment names, and
    /// follows no redirect.
    #[doc(hidden)]
    pub fn http_agent(&self) -> Result<Agent, Error> {
        let config = Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_age(MAX_IDLE_TIME)
            .tls_config(self.tls_config()?)
            .build();
        Ok(config.into())
    }

    fn tls_config(&self) -> Result<TlsConfig, Error> {
        let mut tls = TlsConfig::builder();
        if let Some(path) = &self.ca_file {
            tls = tls.root_certs(RootCerts::new_with_certs(&read_certificates(path)?));
        }
        Ok(tls.client_cert(self.client_certificate()?).build())
    }

    fn client_certificate(&self) -> Result<Option<ClientCert>, Error> {
        let (cert_file, key_file) = match (&self.cert_file, &self.key_file) {
            (Some(cert_file), Some(key_file)) => (cert_file, key_file),
            (None, None) => return Ok(None),
            _ => {
                let problem = "a client certificate needs both its file and that of its key";
                return Err(Error::BadCall(problem.into()));
            }
        };
        // Check the pair first, because ureq would panic on a pair that rustls refuses.
        key_pair(cert_file, key_file)?;
        let key = PrivateKey::from_pem(&read_credentials(key_file)?)
            .map_err(|_| not_pem(key_file, "private key"))?;
        let chain = read_certificates(cert_file)?;
        Ok(Some(ClientCert::new_with_certs(&chain, key)))
    }
}

/// Reads a certificate chain and its key, and checks that they can be used together.
pub fn key_pair(
    cert_file: &Path,
    key_file: &Path,
) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), Error> {
    let mut chain = Vec::new();
    for certificate in read_certificates(cert_file)? {
        chain.push(CertificateDer::from(certificate.der().to_vec()));
    }
    let key = PrivateKeyDer::from_pem_slice(&read_credentials(key_file)?)
        .map_err(|_| not_pem(key_file, "unencrypted private key"))?;

    let provider = rustls::crypto::aws_lc_rs::default_provider();
    match CertifiedKey::from_der(chain.clone(), key.clone_key(), &provider) {
        Ok(_) => Ok((chain, key)),
        Err(rustls::Error::InconsistentKeys(_)) => {
            Err(unusable(key_file, "it is not the key of the certificate"))
        }
        Err(rustls::Error::InvalidCertificate(cause)) => {
            let problem =
                format!("it must be of X.509 version 3, with a subjectAltName ({cause:?})");
            Err(unusable(cert_file, problem))
        }
        Err(other) => Err(unusable(key_file, other)),
    }
}

fn read_certificates(path: &Path) -> Result<Vec<Certificate<'static>>, Error> {
    let pem = read_credentials(path)?;
    let mut certificates = Vec::new();
    for item in parse_pem(&pem) {
        if let Ok(PemItem::Certificate(certificate)) = item {
            certificates.push(certificate);
        }
    }
    if certificates.is_empty() {
        return Err(not_pem(path, "certificate"));
    }
    Ok(certificates)
}

/// Reads a small file of credentials, without the byte order mark that an editor may have added.
pub fn read_credentials(path: &Path) -> Result<Vec<u8>, Error> {
    let file = File::open(path).map_err(|error| unreadable(path, error))?;
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES + 1)
        .read_to_end(&mut bytes)
        .map_err(|error| unreadable(path, error))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        let problem = format!("it is over the limit of {} MiB", MAX_FILE_BYTES >> 20);
        return Err(unreadable(path, problem));
    }
    let content = bytes.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(&bytes);
    Ok(content.to_vec())
}

fn not_pem(path: &Path, what: &str) -> Error {
    Error::BadCall(format!("{} holds no {what} in PEM", path.display()))
}

fn unusable(path: &Path, problem: impl fmt::Display) -> Error {
    Error::BadCall(format!("cannot use {}: {problem}", path.display()))
}

fn unreadable(path: &Path, problem: impl fmt::Display) -> Error {
    Error::BadCall(format!("cannot read {}: {problem}", path.display()))
}
