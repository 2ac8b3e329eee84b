//! How a client proves who it is, and whom it trusts.

use std::fmt;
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
/// The service closes a connection that has been idle for 15 s.
const MAX_IDLE_TIME: Duration = Duration::from_secs(10);

/// A token, and the files for TLS, all in PEM.
#[derive(Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Access {
    /// The bearer token.
    pub token: Option<String>,
    /// A file that holds the token instead. It is read for each call, so it may be replaced.
    pub token_file: Option<PathBuf>,
    /// The authorities to trust, in place of the public ones.
    pub ca_file: Option<PathBuf>,
    /// The client's certificate.
    pub cert_file: Option<PathBuf>,
    /// Its key.
    pub key_file: Option<PathBuf>,
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Access").field("ca_file", &self.ca_file).finish_non_exhaustive()
    }
}

impl Access {
    /// From [`env::TOKEN`] and the variables beside it.
    pub fn from_env() -> Self {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    /// From the same variables, kept anywhere else.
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

    pub(crate) fn token(&self) -> Result<Option<String>, Error> {
        let token = match (&self.token, &self.token_file) {
            (None, Some(path)) => Some(String::from_utf8_lossy(&read(path)?).into_owned()),
            (token, _) => token.clone(),
        };
        match token.as_deref().map(|token| token.trim_start_matches('\u{FEFF}').trim()) {
            Some(token)
                if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) =>
            {
                Err(Error::BadCall(
                    "the token must be one word, as `tightknit token` prints it".into(),
                ))
            }
            token => Ok(token.map(Into::into)),
        }
    }

    /// Connects directly, whatever proxy the environment names, and follows no redirect.
    #[doc(hidden)]
    pub fn http_agent(&self) -> Result<Agent, Error> {
        let mut tls = TlsConfig::builder();
        if let Some(path) = &self.ca_file {
            tls = tls.root_certs(RootCerts::new_with_certs(&certificates(path)?));
        }
        match (&self.cert_file, &self.key_file) {
            (Some(cert), Some(key)) => {
                // ureq would panic on a pair that rustls refuses.
                key_pair(cert, key)?;
                let key =
                    PrivateKey::from_pem(&read(key)?).map_err(|_| not_pem(key, "private key"))?;
                tls = tls.client_cert(Some(ClientCert::new_with_certs(&certificates(cert)?, key)));
            }
            (None, None) => {}
            _ => {
                return Err(Error::BadCall(
                    "a client certificate needs both its file and that of its key".into(),
                ));
            }
        }
        let config =
            Agent::config_builder().proxy(None).http_status_as_error(false).max_redirects(0);
        Ok(config.max_idle_age(MAX_IDLE_TIME).tls_config(tls.build()).build().into())
    }
}

/// A certificate chain and its key, once they are known to be usable together.
#[doc(hidden)]
pub fn key_pair(
    cert: &Path,
    key: &Path,
) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), Error> {
    let chain = Vec::from_iter(certificates(cert)?.iter().map(|each| each.der().to_vec().into()));
    let secret = PrivateKeyDer::from_pem_slice(&read(key)?)
        .map_err(|_| not_pem(key, "unencrypted private key"))?;
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let (path, problem) = match CertifiedKey::from_der(chain.clone(), secret.clone_key(), &provider)
    {
        Ok(_) => return Ok((chain, secret)),
        Err(rustls::Error::InconsistentKeys(_)) => {
            (key, "it is not the key of the certificate".into())
        }
        Err(rustls::Error::InvalidCertificate(cause)) => {
            (cert, format!("it must be of X.509 version 3, with a subjectAltName ({cause:?})"))
        }
        Err(other) => (key, other.to_string()),
    };
    Err(Error::BadCall(format!("cannot use {}: {problem}", path.display())))
}

fn certificates(path: &Path) -> Result<Vec<Certificate<'static>>, Error> {
    let pem = read(path)?;
    let certificates = parse_pem(&pem).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    });
    Some(Vec::from_iter(certificates))
        .filter(|all| !all.is_empty())
        .ok_or_else(|| not_pem(path, "certificate"))
}

fn not_pem(path: &Path, what: &str) -> Error {
    Error::BadCall(format!("{} holds no {what} in PEM", path.display()))
}

/// Reads a small file of credentials, without the byte order mark that an editor may have added.
#[doc(hidden)]
pub fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    let outcome = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    let problem = match outcome {
        Ok(count) if count as u64 > MAX_FILE_BYTES => {
            format!("it is over the limit of {} MiB", MAX_FILE_BYTES >> 20)
        }
        Ok(_) => return Ok(bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes).into()),
        Err(error) => error.to_string(),
    };
    Err(Error::BadCall(format!("cannot read {}: {problem}", path.display())))
}
