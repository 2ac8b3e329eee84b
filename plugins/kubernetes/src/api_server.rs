//! The way to Kubernetes' API server.

use std::time::Duration;

use crate::Error;

const CALL_TIME: Duration = Duration::from_secs(8);

/// Goes by `KUBECONFIG`, `~/.kube/config` or else the pod's ServiceAccount.
pub async fn connect() -> Result<kube::Client, Error> {
    // The REST client links a second provider, so rustls cannot pick one itself.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    kube::Client::try_default().await.map_err(|error| {
        Error::Settings(format!("cannot find Kubernetes: {error}; run in a pod, or set KUBECONFIG"))
    })
}

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("the API server did not answer within {} s", CALL_TIME.as_secs())]
    Late,
    #[error("{}", .0.message)]
    Refused(Box<kube::core::Status>),
    #[error("{0}")]
    Other(Box<kube::Error>),
}

/// One call, with its deadline.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, CallError> {
    match tokio::time::timeout(CALL_TIME, request).await.map_err(|_| CallError::Late)? {
        Ok(reply) => Ok(reply),
        Err(kube::Error::Api(status)) => Err(CallError::Refused(status)),
        Err(other) => Err(CallError::Other(other.into())),
    }
}

/// A call that has nothing left to do if its object is gone, replaced or there already.
pub async fn ensure<T>(request: impl Future<Output = kube::Result<T>>) -> Result<(), CallError> {
    match call(request).await {
        Err(CallError::Refused(status)) if matches!(status.code, 404 | 409) => Ok(()),
        outcome => outcome.map(drop),
    }
}
