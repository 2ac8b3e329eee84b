//! The clients, settings and state that the controller's parts share.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashSet;
use tightknit_client::{self as wire, Client};
use tightknit_topology::shared::DomainLabels;
use tokio::sync::{Notify, watch};
use tokio::task::spawn_blocking;

use super::cache::Cache;
use super::events::EventRecorder;

/// Pods and nodes.
const WATCHED_KINDS: u8 = 2;
/// Claims, slices and classes.
const WATCHED_DRA_KINDS: u8 = 3;

/// The allocations that have changed at the service, and that the gang loop must read again.
#[derive(Default)]
pub struct StaleAllocations {
    /// Whether events may have been missed, so that any allocation may have changed.
    pub all: bool,
    pub ids: BTreeSet<String>,
}

pub struct Context {
    pub kube: kube::Client,
    pub service: Client,
    pub events: EventRecorder,
    /// The name under which pods ask for GPUs.
    pub resource: String,
    pub queue_by_namespace: bool,
    /// Whether we choose the GPUs of claims.
    pub dra: bool,
    /// Is notified after any change, to start the gang loop's next round early.
    pub wake_gang_loop: Notify,
    /// The same for the loop of pods with claims.
    pub wake_dra_loop: Notify,
    cache: Mutex<Cache>,
    stale_allocations: Mutex<StaleAllocations>,
    rejected_pods: Mutex<FxHashSet<String>>,
    /// How many of the watched kinds have not been listed once.
    unsynced_kinds: watch::Sender<u8>,
    /// Whether the service's nodes have been listed once.
    has_service_nodes: watch::Sender<bool>,
}

impl Context {
    pub fn new(
        kube: kube::Client,
        service: Client,
        events: EventRecorder,
        resource: String,
        queue_by_namespace: bool,
        domain_labels: DomainLabels,
        dra: bool,
    ) -> Self {
        let kinds = if dra { WATCHED_KINDS + WATCHED_DRA_KINDS } else { WATCHED_KINDS };
        Self {
            kube,
            service,
            events,
            resource,
            queue_by_namespace,
            dra,
            wake_gang_loop: Notify::new(),
            wake_dra_loop: Notify::new(),
            cache: Mutex::new(Cache::new(domain_labels)),
            stale_allocations: Mutex::default(),
            rejected_pods: Mutex::default(),
            unsynced_kinds: watch::Sender::new(kinds),
            has_service_nodes: watch::Sender::new(false),
        }
    }

    pub fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn stale_allocations(&self) -> MutexGuard<'_, StaleAllocations> {
        self.stale_allocations.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The UIDs of the pods for which the extender rejected every node.
    pub fn rejected_pods(&self) -> MutexGuard<'_, FxHashSet<String>> {
        self.rejected_pods.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Each watch of Kubernetes calls this once, after its first full list.
    pub fn mark_kind_synced(&self) {
        self.unsynced_kinds.send_modify(|count| *count -= 1);
    }

    /// Whether all pods and nodes have been listed. Until then the cache would mislead.
    pub fn is_synced(&self) -> bool {
        *self.unsynced_kinds.borrow() == 0
    }

    pub async fn wait_until_synced(&self) {
        let _ = self.unsynced_kinds.subscribe().wait_for(|&count| count == 0).await;
    }

    pub fn mark_service_nodes_listed(&self) {
        self.has_service_nodes.send_replace(true);
    }

    pub async fn wait_for_service_nodes(&self) {
        let _ = self.has_service_nodes.subscribe().wait_for(|&is_listed| is_listed).await;
    }

    /// Calls the service on another thread, because its client blocks.
    pub async fn call_service<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Client) -> Result<T, wire::Error> + Send + 'static,
    ) -> Result<T, wire::Error> {
        let service = self.service.clone();
        match spawn_blocking(move || call(&service)).await {
            Ok(outcome) => outcome,
            Err(error) => Err(wire::Error::BadCall(error.to_string())),
        }
    }
}
