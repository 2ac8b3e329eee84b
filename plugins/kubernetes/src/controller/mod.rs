//! The cluster's side: one view of it, which the extender, the gangs and the upkeep share.
//!
//! It stores nothing. What it needs after a restart is in the pods and in the service.

mod cluster;
mod events;
mod extender;
mod gangs;
mod names;
mod pod_calls;
mod upkeep;
mod webhooks;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustc_hash::FxHashSet;
use tightknit_api::TlsConfig;
use tightknit_client::Client;
use tokio::sync::{Notify, watch};

use crate::http::Port;
use crate::{Error, api_server};
use cluster::Cluster;
use events::Events;
pub use pod_calls::ungate_all;

const SERVICE_TIME: Duration = Duration::from_secs(10);

/// The scheduler extender, the admission webhooks and the gangs. Run one for each cluster.
#[derive(Debug)]
pub struct Controller {
    /// The service, as an admin.
    pub service: Client,
    /// Such as `nvidia.com/gpu`.
    pub resource: String,
    /// Where kube-scheduler calls.
    pub extender: SocketAddr,
    /// Where the API server and the kubelet's probes call.
    pub webhooks: Option<SocketAddr>,
    /// The certificate of both ports. Only the extender asks for a client's.
    pub tls: Option<TlsConfig>,
    /// A gang that is not wholly bound this long after its grant is deleted.
    pub bind_time: Duration,
    /// Whether every pod with GPUs is in the queue that has its namespace's name.
    pub queue_by_namespace: bool,
}

/// The allocations to read again.
#[derive(Default)]
struct Stale {
    everything: bool,
    ids: BTreeSet<String>,
}

struct Shared {
    kube: kube::Client,
    service: Client,
    resource: String,
    queue_by_namespace: bool,
    events: Events,
    cluster: Mutex<Cluster>,
    stale: Mutex<Stale>,
    /// The UIDs of the pods for which we refused every node.
    refused: Mutex<FxHashSet<String>>,
    /// Of pods and of nodes. Until both have come, the view misleads.
    lists_missing: watch::Sender<u8>,
    news: Notify,
}

impl Shared {
    fn cluster(&self) -> MutexGuard<'_, Cluster> {
        self.cluster.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn stale(&self) -> MutexGuard<'_, Stale> {
        self.stale.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn refused(&self) -> MutexGuard<'_, FxHashSet<String>> {
        self.refused.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Calls the service off the async threads.
    async fn ask<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Client) -> Result<T, tightknit_client::Error> + Send + 'static,
    ) -> Result<T, tightknit_client::Error> {
        let service = self.service.clone();
        let outcome = tokio::task::spawn_blocking(move || call(&service)).await;
        outcome.unwrap_or_else(|error| Err(tightknit_client::Error::BadCall(error.to_string())))
    }
}

impl Controller {
    /// Serves until the future is dropped.
    pub async fn run(self) -> Result<Infallible, Error> {
        if !self.extender.ip().is_loopback()
            && self.tls.as_ref().is_none_or(|tls| tls.client_ca_file.is_none())
        {
            let fix = "give --tls-cert, --tls-key and --client-ca, or listen on loopback";
            return Err(Error::Settings(format!(
                "whoever reaches the extender can bind pods; {fix}"
            )));
        }
        let kube = api_server::connect().await?;
        let (events, send_events) = Events::new(kube.clone());
        let shared = Arc::new(Shared {
            kube,
            service: self.service.with_timeout(SERVICE_TIME).with_retry_time(Duration::ZERO),
            resource: self.resource,
            queue_by_namespace: self.queue_by_namespace,
            events,
            cluster: Mutex::default(),
            stale: Mutex::default(),
            refused: Mutex::default(),
            lists_missing: watch::Sender::new(2),
            news: Notify::new(),
        });
        let weak = Arc::downgrade(&shared);
        std::thread::spawn(move || cluster::follow_service(&weak));

        let webhooks = async {
            let Some(address) = self.webhooks else { return std::future::pending().await };
            let tls = self
                .tls
                .as_ref()
                .map(|tls| TlsConfig::new(tls.cert_file.clone(), tls.key_file.clone()));
            Ok(Port::open(address, tls.as_ref())
                .await?
                .serve(webhooks::router(Arc::clone(&shared)))
                .await)
        };
        let work = async {
            let _ = shared.lists_missing.subscribe().wait_for(|&count| count == 0).await;
            let port = Port::open(self.extender, self.tls.as_ref()).await?;
            tracing::info!(address = %self.extender, "the extender is listening");
            let extend = port.serve(extender::router(Arc::clone(&shared)));
            Ok(tokio::join!(
                extend,
                gangs::run(&shared, self.bind_time),
                upkeep::keep_up(&shared),
                send_events
            )
            .0)
        };
        tokio::select! {
            end = webhooks => end,
            end = work => end,
            () = cluster::follow_kubernetes(&shared) => Err(Error::Failed("the watch of Kubernetes has ended".into())),
        }
    }
}
