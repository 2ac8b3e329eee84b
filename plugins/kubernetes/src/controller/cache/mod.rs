//! The controller's cache: Kubernetes' pods and nodes, joined with the service's nodes.
//!
//! As in kube-scheduler, a pod is *assumed* on a node from the time that the extender chooses the
//! node until the pod watch shows the binding. The cache does no I/O; `watch` fills it.

mod constraints;
pub mod dra;
mod free;
mod kube_node;
mod labels;
mod node;
mod pod;
mod quantity;
mod resources;
#[cfg(test)]
pub mod tests;
mod workload;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use tightknit_topology::shared::DomainLabels;

pub use constraints::{NodeConstraints, tolerates};
use dra::{DraCache, Verdict};
pub use free::{Headroom, NodeSnapshot};
pub use kube_node::KubeNode;
use labels::{LabelDrift, Labels};
pub use node::{NodeInfo, ServiceNode, gpu_set};
pub use pod::{Phase, Pod};
pub use resources::Resources;
pub use workload::WorkloadKind;

/// How long a pod stays assumed: time for kube-scheduler to bind it, and for our watch to see that.
const ASSUME_TTL: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Cache {
    /// By name.
    pub nodes: FxHashMap<String, Arc<NodeInfo>>,
    /// By UID.
    pub pods: FxHashMap<String, Arc<Pod>>,
    /// The UIDs of the pods that have [`Pod::pending`].
    pub pending: FxHashSet<String>,
    /// The node that the service has granted to each pod with an allocation, by the pod's UID.
    pub granted_nodes: FxHashMap<String, String>,
    /// Whether [`Cache::granted_nodes`] has been filled once since the controller started.
    pub knows_grants: bool,
    pub label_drift: LabelDrift,
    pub dra: DraCache,
    changed_nodes: FxHashSet<String>,
    /// By the pod's UID.
    assumed: FxHashMap<String, Assumption>,
    /// One entry for each call of [`Cache::assume_pod`], oldest first.
    expiries: VecDeque<Expiry>,
}

struct Assumption {
    node: String,
    deadline: Instant,
}

struct Expiry {
    uid: String,
    deadline: Instant,
}

impl Cache {
    pub fn new(domain_labels: DomainLabels) -> Self {
        Self { label_drift: LabelDrift::new(domain_labels), ..Self::default() }
    }

    /// Sets or removes what Kubernetes says of a node.
    pub fn set_kube_node(&mut self, name: &str, kube: Option<KubeNode>) {
        let known = self.nodes.get(name).and_then(|node| node.kube.as_deref());
        if known != kube.as_ref() {
            self.update_node(name, |node| node.kube = kube.map(Arc::new));
            self.compare_labels(name);
        }
    }

    /// Sets the labels that a node has at the service; `None` if the service has no such node.
    pub fn set_service_labels(&mut self, name: &str, labels: Option<Labels>) {
        self.label_drift.set_at_service(name, labels);
        self.compare_labels(name);
    }

    fn compare_labels(&mut self, name: &str) {
        let kube = self.nodes.get(name).and_then(|node| node.kube.as_deref());
        self.label_drift.compare(name, kube.map(|kube| &kube.labels));
    }

    /// Sets or removes what the service says of a node.
    pub fn set_service_node(&mut self, name: &str, service: Option<ServiceNode>) {
        self.update_node(name, |node| node.service = service.map(Arc::new));
    }

    /// Forgets all that the service said of a node.
    pub fn remove_service_node(&mut self, name: &str) {
        self.set_service_node(name, None);
        self.set_service_labels(name, None);
        self.dra.set_gpu_ids(name, None);
    }

    pub fn kube_node(&self, name: &str) -> Option<&KubeNode> {
        self.nodes.get(name)?.kube.as_deref()
    }

    pub fn service_node(&self, name: &str) -> Option<&ServiceNode> {
        self.nodes.get(name)?.service.as_deref()
    }

    /// The names of the service's nodes that have changed since the last call.
    pub fn take_changed_nodes(&mut self) -> FxHashSet<String> {
        std::mem::take(&mut self.changed_nodes)
    }

    /// Adds a pod, or updates it.
    pub fn set_pod(&mut self, mut pod: Pod) {
        let known = self.pods.get(&pod.uid);
        if pod.verdict.is_none()
            && let Some(verdict) = known.and_then(|known| known.verdict.clone())
        {
            pod.set_verdict(verdict);
        }
        if known.is_some_and(|known| **known == pod) {
            return;
        }
        if !pod.claims.is_empty() && pod.verdict.is_none() && !pod.has_ended() {
            self.dra.unjudged_pods.insert(pod.uid.clone());
        } else {
            self.dra.unjudged_pods.remove(&pod.uid);
        }
        self.dra.mark_changed(&pod.uid);
        let pod = Arc::new(pod);
        if pod.pending.is_some() {
            self.pending.insert(pod.uid.clone());
        } else {
            self.pending.remove(&pod.uid);
            // A pod that is bound where it was assumed keeps its place in that node's order.
            if let Some(assumption) = self.assumed.remove(&pod.uid)
                && pod.node.as_ref() != Some(&assumption.node)
            {
                self.remove_from_node(&assumption.node, &pod.uid);
            }
        }
        match &pod.node {
            Some(node) if pod.has_ended() => self.remove_from_node(node, &pod.uid),
            Some(node) => self.put_on_node(node, &pod),
            None => {}
        }
        self.pods.insert(pod.uid.clone(), pod);
    }

    /// Records what a pod's claims ask for. Later updates of the pod keep it.
    pub fn set_verdict(&mut self, uid: &str, verdict: Verdict) {
        let Some(known) = self.pods.get(uid) else { return };
        let mut pod = Pod::clone(known);
        pod.set_verdict(Arc::new(verdict));
        self.set_pod(pod);
    }

    pub fn remove_pod(&mut self, uid: &str) {
        self.dra.unjudged_pods.remove(uid);
        self.forget_assumed_pod(uid);
        self.pending.remove(uid);
        if let Some(pod) = self.pods.remove(uid)
            && let Some(node) = &pod.node
        {
            self.remove_from_node(node, uid);
        }
    }

    /// Counts the pod as on `node` for a while, so that the next pod is not sent to the same GPUs.
    pub fn assume_pod(&mut self, pod: &Arc<Pod>, node: &str, now: Instant) {
        let is_bound = self.pods.get(&pod.uid).is_some_and(|known| known.node.is_some());
        if is_bound {
            return;
        }
        let deadline = now + ASSUME_TTL;
        self.expiries.push_back(Expiry { uid: pod.uid.clone(), deadline });
        let assumption = Assumption { node: node.into(), deadline };
        if let Some(earlier) = self.assumed.insert(pod.uid.clone(), assumption) {
            if earlier.node == node {
                return;
            }
            self.remove_from_node(&earlier.node, &pod.uid);
        }
        self.put_on_node(node, pod);
    }

    pub fn forget_assumed_pod(&mut self, uid: &str) {
        if let Some(assumption) = self.assumed.remove(uid) {
            self.remove_from_node(&assumption.node, uid);
        }
    }

    pub fn expire_assumed_pods(&mut self, now: Instant) {
        while let Some(expiry) = self.expiries.pop_front_if(|expiry| expiry.deadline < now) {
            // A pod that was assumed again has a later deadline, and a later entry in the queue.
            let assumption = self.assumed.get(&expiry.uid);
            if assumption.is_some_and(|assumption| assumption.deadline == expiry.deadline) {
                self.forget_assumed_pod(&expiry.uid);
            }
        }
    }

    /// Replaces [`Cache::granted_nodes`], and updates the nodes of the grants that came or went.
    pub fn set_granted_nodes(&mut self, granted: FxHashMap<String, String>) {
        let ended = self.granted_nodes.iter().filter(|(uid, _)| !granted.contains_key(*uid));
        let new = granted.iter().filter(|(uid, _)| !self.granted_nodes.contains_key(*uid));
        let affected: Vec<String> = ended.chain(new).map(|(_, node)| node.clone()).collect();
        self.granted_nodes = granted;
        self.knows_grants = true;
        for node in affected {
            self.update_node(&node, |_| {});
        }
    }

    /// Copies the service's nodes, so that what fits on them can be counted without the lock.
    pub fn snapshot(&self) -> NodeSnapshot {
        let mut snapshot = NodeSnapshot::of(&self.nodes, &self.label_drift, &self.dra);
        for (uid, node) in &self.granted_nodes {
            if self.pending.contains(uid)
                && let Some(pod) = self.pods.get(uid)
            {
                snapshot.add_granted_pod(node, pod);
            }
        }
        snapshot
    }

    fn put_on_node(&mut self, name: &str, pod: &Arc<Pod>) {
        self.update_node(name, |node| {
            match node.pods.iter_mut().find(|known| known.uid == pod.uid) {
                Some(known) => *known = Arc::clone(pod),
                None => node.pods.push(Arc::clone(pod)),
            }
        });
    }

    fn remove_from_node(&mut self, name: &str, uid: &str) {
        self.update_node(name, |node| node.pods.retain(|pod| pod.uid != uid));
    }

    /// Every change of a node goes through here, which keeps [`NodeInfo::free_gpus`] up to date.
    fn update_node(&mut self, name: &str, edit: impl FnOnce(&mut NodeInfo)) {
        let node = Arc::make_mut(self.nodes.entry(name.into()).or_default());
        edit(node);
        node.free_gpus = free::free_gpus(node, &self.granted_nodes);
        if node.service.is_some() {
            self.changed_nodes.insert(name.into());
        } else if node.kube.is_none() && node.pods.is_empty() {
            self.nodes.remove(name);
        }
    }
}
