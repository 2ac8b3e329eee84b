//! The audit: reads what the kubelet has handed out through any device plugin, and changes nothing.

mod findings;
mod metrics;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tightknit_agent::Gpus;
use tightknit_topology::Weights;

use crate::error::Error;
use crate::http::HttpServer;
use crate::node::devices::{DevicesWatch, watch_devices};
use crate::node::kubelet::Kubelet;
pub use findings::{Finding, Findings};

/// Rates the GPU sets that one kubelet has handed out.
#[derive(Clone)]
pub struct Audit {
    kubelet: Kubelet,
    devices: DevicesWatch,
}

impl Audit {
    /// Starts to watch the GPUs.
    pub fn new(kubelet: Kubelet, gpus: Gpus, weights: Option<Weights>) -> Result<Self, Error> {
        Ok(Self { kubelet, devices: watch_devices(gpus, weights)? })
    }

    /// Asks the kubelet which containers have which GPUs, and rates each set.
    pub async fn findings(&self) -> Result<Findings, Error> {
        let assignments = self.kubelet.assignments().await?;
        let devices = Arc::clone(&self.devices.borrow());
        Ok(findings::rate(&devices, assignments))
    }

    /// Serves the findings at `/metrics`.
    pub async fn serve(self, address: SocketAddr) -> Result<Infallible, Error> {
        let router = Router::new()
            .route("/metrics", get(scrape))
            .route("/healthz", get(""))
            .with_state(self);
        let server = HttpServer::bind(address, None).await?;
        Ok(server.serve(router).await)
    }
}

async fn scrape(State(audit): State<Audit>) -> Response {
    match audit.findings().await {
        Ok(findings) => {
            let headers = [(header::CONTENT_TYPE, metrics::CONTENT_TYPE)];
            (headers, metrics::encode(&findings)).into_response()
        }
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, error.to_string()).into_response(),
    }
}
