//! Connects to the Kubernetes API server, and gives each call a deadline.

use std::time::Duration;

use tokio::time::timeout;

use crate::error::Error;

const CALL_TIMEOUT: Duration = Duration::from_secs(8);

/// Finds the API server by `KUBECONFIG`, `~/.kube/config` or else the pod's ServiceAccount.
pub async fn connect() -> Result<kube::Client, Error> {
    // The REST client links a second crypto provider, so rustls cannot pick one itself.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    kube::Client::try_default().await.map_err(|error| {
        Error::Settings(format!("cannot find Kubernetes: {error}; run in a pod, or set KUBECONFIG"))
    })
}

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("the API server did not answer within {} s", CALL_TIMEOUT.as_secs())]
    TimedOut,
    #[error("{}", .0.message)]
    Refused(Box<kube::core::Status>),
    #[error("{0}")]
    Other(Box<kube::Error>),
}

impl CallError {
    /// The HTTP status of a refusal.
    pub fn status(&self) -> Option<u16> {
        match self {
            Self::Refused(status) => Some(status.code),
            _ => None,
        }
    }
}

/// Makes one call, with a deadline.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, CallError> {
    match timeout(CALL_TIMEOUT, request).await {
        Ok(Ok(reply)) => Ok(reply),
        Ok(Err(kube::Error::Api(status))) => Err(CallError::Refused(status)),
        Ok(Err(other)) => Err(CallError::Other(other.into())),
        Err(_) => Err(CallError::TimedOut),
    }
}

/// Like [`call`], but "not found" and "conflict" count as success. Use it for a call that has
/// nothing left to do if its object is gone or replaced.
pub async fn ensure<T>(request: impl Future<Output = kube::Result<T>>) -> Result<(), CallError> {
    match call(request).await {
        Ok(_) => Ok(()),
        Err(CallError::Refused(status)) if matches!(status.code, 404 | 409) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Like [`call`], for a create whose object may be there already. Any other conflict is a failure:
/// a ResourceQuota answers with one when several objects are created at once.
pub async fn create<T>(request: impl Future<Output = kube::Result<T>>) -> Result<(), CallError> {
    match call(request).await {
        Ok(_) => Ok(()),
        Err(CallError::Refused(status)) if status.reason == "AlreadyExists" => Ok(()),
        Err(error) => Err(error),
    }
}

/// Whether a name from outside is safe in the URL of a call.
pub fn is_object_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '.')
}
