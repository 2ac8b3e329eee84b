//! The controller, which runs once in a cluster.
//!
//! `watch` fills one `cache` of pods and nodes, from Kubernetes and from the service. Six parts
//! read that cache:
//!
//! - `webhooks` gate the new pods of a gang or a queue, and those with claims.
//! - `gang` asks the service for an allocation for them, and starts and ends them together.
//! - `extender` tells kube-scheduler which node a pod should go to.
//! - `dra` chooses the node and the GPUs of a pod with claims.
//! - `node_reconcile` acts on nodes that have changed.
//! - `label_sync` gives the service the labels that name each node's domains.
//!
//! The controller stores nothing. What it needs after a restart is in the pods and in the service.

mod cache;
mod context;
mod dra;
mod events;
mod extender;
mod gang;
mod label_sync;
mod names;
mod node_reconcile;
mod pod_api;
mod pod_limits;
mod ungate;
mod watch;
mod webhooks;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tightknit_api::TlsConfig;
use tightknit_client::Client;
use tightknit_topology::shared::DomainLabels;

use crate::api_server;
use crate::error::Error;
use crate::http::HttpServer;
pub use cache::tolerates;
use context::Context;
pub use dra::DraFallback;
use events::EventRecorder;
pub use ungate::ungate_all;

const SERVICE_TIMEOUT: Duration = Duration::from_secs(10);

/// The scheduler extender, the admission webhooks and the gangs. Run one for each cluster.
#[derive(Debug)]
pub struct Controller {
    /// A client of the service, with an admin's rights.
    pub service: Client,
    /// The name under which pods ask for GPUs, such as `nvidia.com/gpu`.
    pub resource: String,
    /// Where kube-scheduler calls.
    pub extender: SocketAddr,
    /// Where the API server and the kubelet's probes call.
    pub webhooks: Option<SocketAddr>,
    /// The certificate of both ports. Only the extender asks for a client's.
    pub tls: Option<TlsConfig>,
    /// A gang that is not wholly bound this long after its grant is deleted.
    pub bind_timeout: Duration,
    /// Whether every pod with GPUs is in the queue that has its namespace's name.
    pub queue_by_namespace: bool,
    /// The labels of nodes that are copied to the service.
    pub domain_labels: DomainLabels,
    /// Whether to choose the GPUs of claims to NVIDIA's DRA driver.
    pub dra: bool,
}

impl Controller {
    /// Serves until the future is dropped.
    pub async fn run(self) -> Result<Infallible, Error> {
        self.check_extender_is_protected()?;
        let kube = api_server::connect().await?;
        let (events, send_events) = EventRecorder::new(kube.clone());
        // Each loop repeats its own failed calls, so the client does not.
        let service =
            self.service.clone().with_timeout(SERVICE_TIMEOUT).with_retry_time(Duration::ZERO);
        let context = Arc::new(Context::new(
            kube,
            service,
            events,
            self.resource.clone(),
            self.queue_by_namespace,
            self.domain_labels.clone(),
            self.dra,
        ));
        let weak_context = Arc::downgrade(&context);
        std::thread::spawn(move || watch::watch_service(&weak_context));

        tokio::select! {
            end = self.serve_webhooks(&context) => end,
            end = self.schedule(&context) => end,
            () = send_events => Err(Error::Failed("the sending of events has ended".into())),
            () = watch::watch_kubernetes(&context) => {
                Err(Error::Failed("the watch of Kubernetes has ended".into()))
            }
        }
    }

    fn check_extender_is_protected(&self) -> Result<(), Error> {
        let checks_clients = self.tls.as_ref().is_some_and(|tls| tls.client_ca_file.is_some());
        if checks_clients || self.extender.ip().is_loopback() {
            return Ok(());
        }
        Err(Error::Settings(
            "whoever reaches the extender can bind pods; give --tls-cert, --tls-key and \
             --client-ca, or listen on loopback"
                .into(),
        ))
    }

    async fn serve_webhooks(&self, context: &Arc<Context>) -> Result<Infallible, Error> {
        let Some(address) = self.webhooks else {
            return std::future::pending().await;
        };
        let tls_without_client_ca = self
            .tls
            .as_ref()
            .map(|tls| TlsConfig::new(tls.cert_file.clone(), tls.key_file.clone()));
        let server = HttpServer::bind(address, tls_without_client_ca.as_ref()).await?;
        Ok(server.serve(webhooks::router(Arc::clone(context))).await)
    }

    /// Runs the parts that need the whole cache, once that is filled.
    async fn schedule(&self, context: &Arc<Context>) -> Result<Infallible, Error> {
        context.wait_until_synced().await;
        let server = HttpServer::bind(self.extender, self.tls.as_ref()).await?;
        tracing::info!(address = %self.extender, "the extender is listening");
        // After a restart, the gang loop must not see a pod before its GPUs are counted.
        let mut judge = dra::Judge::default();
        if self.dra {
            judge.judge_new_pods(context).await;
        }
        tokio::select! {
            never = server.serve(extender::router(Arc::clone(context))) => Ok(never),
            never = gang::run(context, self.bind_timeout) => Ok(never),
            never = dra::run(context, judge), if self.dra => Ok(never),
            never = node_reconcile::run(context) => Ok(never),
            never = label_sync::run(context) => Ok(never),
        }
    }
}
