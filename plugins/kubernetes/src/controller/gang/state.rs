//! One gang: its allocation, and what only the controller remembers of it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;
use tightknit_client::{Allocation, Room, State};

use super::next_action::{Loss, PodState};
use crate::controller::cache::{Cache, Phase, Pod};
use crate::controller::names;

/// How long a release waits for device plugins to report that the ended pods' GPUs are free.
const TENANT_REPORT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Gang {
    pub allocation: Allocation,
    /// When `allocation` was read from the service.
    pub read_at: Instant,
    /// Whether any pod has been pinned to its node, or we have tried to pin one.
    pub is_pinned: bool,
    /// Whether we have lifted the gang's gates. Kept here because the pod watch lags.
    pub is_started: bool,
    /// Whether we have deleted the gang's pods.
    pub is_stopped: bool,
    /// `None` until we have sent one, as after a restart.
    pub sent_capacity: Option<SentCapacity>,
    /// When we first saw the grant. So time in which the controller was down does not count
    /// against the time to bind.
    granted_at: Option<Instant>,
    /// The UIDs of the pods that have succeeded. Deleting one of those does not end the gang.
    succeeded: FxHashSet<String>,
    /// When the release first had to wait for a device plugin's report.
    release_delayed_at: Option<Instant>,
}

/// The node capacity that the service has for a queued gang.
pub struct SentCapacity {
    pub by_node: BTreeMap<String, Room>,
    /// When it was last compared with the cache.
    pub checked_at: Instant,
}

impl Gang {
    pub fn new(allocation: Allocation) -> Self {
        let mut gang = Self {
            allocation: Allocation::default(),
            read_at: Instant::now(),
            is_pinned: false,
            is_started: false,
            is_stopped: false,
            sent_capacity: None,
            granted_at: None,
            succeeded: FxHashSet::default(),
            release_delayed_at: None,
        };
        gang.set_allocation(allocation);
        gang
    }

    pub fn set_allocation(&mut self, mut allocation: Allocation) {
        // A released allocation shows no containers. They are kept, as pods may still run there.
        if allocation.containers.is_empty() {
            allocation.containers = std::mem::take(&mut self.allocation.containers);
        }
        if self.granted_at.is_none() && allocation.state == State::Granted {
            self.granted_at = Some(Instant::now());
        }
        self.allocation = allocation;
        self.read_at = Instant::now();
    }

    /// Zero before the grant.
    pub fn time_since_grant(&self) -> Duration {
        self.granted_at.map_or(Duration::ZERO, |time| time.elapsed())
    }

    /// The gang's pods that exist, in the allocation's order.
    pub fn pods(&self, cache: &Cache) -> Vec<Arc<Pod>> {
        self.allocation.pods.iter().filter_map(|pod| cache.pods.get(&pod.uid).cloned()).collect()
    }

    /// Returns the state of each pod in the allocation's order, and remembers those that are
    /// pinned or have succeeded.
    pub fn observe_pods(&mut self, cache: &Cache) -> Vec<PodState> {
        for pod in self.pods(cache) {
            if pod.is_in_gang() && pod.annotation(names::ALLOCATION) == Some(&self.allocation.id) {
                self.is_pinned = true;
            }
            if pod.phase == Phase::Succeeded {
                self.succeeded.insert(pod.uid.clone());
            }
        }
        let mut states = Vec::new();
        for (index, pod) in self.allocation.pods.iter().enumerate() {
            let granted_node = self.allocation.containers.get(index).map(|it| it.node.as_str());
            states.push(self.pod_state(cache, &pod.uid, granted_node));
        }
        states
    }

    fn pod_state(&self, cache: &Cache, uid: &str, granted_node: Option<&str>) -> PodState {
        if self.succeeded.contains(uid) {
            return PodState::Succeeded;
        }
        let Some(pod) = cache.pods.get(uid) else {
            return PodState::Lost(Loss::Deleted);
        };
        if pod.phase == Phase::Failed {
            return PodState::Lost(Loss::Failed);
        }
        if granted_node.is_some_and(|node| cache.kube_node(node).is_none()) {
            return PodState::Lost(Loss::NodeDeleted);
        }
        if pod.phase == Phase::Terminating {
            // On a silent node a pod would be terminating for ever, so it is not waited for.
            let node = granted_node.and_then(|node| cache.nodes.get(node));
            if pod.node.is_some() && node.is_some_and(|node| node.is_reporting()) {
                return PodState::Terminating;
            }
            return PodState::Lost(Loss::Deleted);
        }
        match pod.node.as_deref() {
            Some(node) if Some(node) == granted_node => PodState::Bound,
            Some(_) => PodState::BoundElsewhere,
            None if self.is_started => PodState::Unbound,
            // A single pod in a queue may have no gate to show whether it was started.
            None if pod.is_gated() || !pod.is_in_gang() => PodState::NotStarted,
            None => PodState::Unbound,
        }
    }

    /// Whether to put the release off, because the service still lists the ended pods as tenants.
    /// After a release at that time, the service would preempt others for GPUs that are free.
    pub fn should_delay_release(&mut self, cache: &Cache) -> bool {
        if !self.has_tenants(cache) {
            return false;
        }
        let delayed_at = self.release_delayed_at.get_or_insert_with(Instant::now);
        delayed_at.elapsed() < TENANT_REPORT_TIMEOUT
    }

    fn has_tenants(&self, cache: &Cache) -> bool {
        self.allocation.pods.iter().zip(&self.allocation.containers).any(|(pod, container)| {
            let Some(node) = cache.nodes.get(&container.node) else { return false };
            node.is_reporting() && node.tenant_named(&pod.name).is_some()
        })
    }
}
