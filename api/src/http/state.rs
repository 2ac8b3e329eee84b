//! What the listener and the middleware share.

use std::sync::{Arc, PoisonError, RwLock};

use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::forward::Forwarder;
use super::tls;
use crate::auth::{Authenticator, OriginGuard, Tokens};
use crate::config::Config;
use crate::error::Error;
use crate::metrics::Metrics;
use crate::shutdown::Shutdown;
use crate::store::Lead;

pub(crate) struct HttpState {
    /// Replaced as a whole when the files are reloaded.
    pub security: RwLock<Arc<Security>>,
    /// Set only at a service that has no tokens.
    pub origin_guard: Option<OriginGuard>,
    pub lead: watch::Receiver<Lead>,
    pub metrics: Arc<Metrics>,
    pub shutdown: Shutdown,
}

impl HttpState {
    pub fn security(&self) -> Arc<Security> {
        let security = self.security.read().unwrap_or_else(PoisonError::into_inner);
        Arc::clone(&security)
    }

    pub fn replace_security(&self, new: Security) {
        let mut security = self.security.write().unwrap_or_else(PoisonError::into_inner);
        *security = Arc::new(new);
    }
}

/// Everything that is built from the token file and the certificate files.
pub(crate) struct Security {
    /// `None` lets everyone in.
    pub(super) tokens: Option<Tokens>,
    pub(super) authenticator: Option<Arc<dyn Authenticator>>,
    /// `None` serves plain HTTP.
    pub(super) acceptor: Option<TlsAcceptor>,
    pub(super) forwarder: Forwarder,
}

impl Security {
    pub fn load(config: &Config) -> Result<Self, Error> {
        let tokens = match &config.tokens_file {
            Some(path) => Some(Tokens::load(path)?),
            None => None,
        };
        let acceptor = match &config.tls {
            Some(files) => Some(TlsAcceptor::from(Arc::new(tls::server_config(files)?))),
            None => None,
        };
        let forwarder = Forwarder::new(tls::client_config(config.tls.as_ref())?);
        let authenticator = config.authenticator.clone();
        Ok(Self { tokens, authenticator, acceptor, forwarder })
    }
}
