//! The cluster as the controller knows it: Kubernetes' pods and nodes, joined with the service's ledger.

mod follow_kubernetes;
mod follow_service;
mod pod;
mod resources;
mod selection;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use tightknit_client as wire;
use tightknit_scheduler::{GpuSet, Solver};

pub use follow_kubernetes::follow_kubernetes;
pub use follow_service::follow_service;
pub use pod::{Life, Pod};
pub use resources::Resources;
pub use selection::{Host, Selection};

/// For kube-scheduler to bind a pod after we have scored it, and for that to reach our watch.
const PROMISE_TIME: Duration = Duration::from_secs(15);

/// A kubelet's node as the service has it.
pub struct Entry {
    pub node: wire::Node,
    pub solver: Arc<Solver>,
}

/// All that is known under one node's name.
#[derive(Clone, Default)]
pub struct Machine {
    pub host: Option<Arc<Host>>,
    pub entry: Option<Arc<Entry>>,
    /// Those that are bound to it and have not ended, and those that it is promised to, oldest first.
    pub pods: Vec<Arc<Pod>>,
    /// What its plugin will have left once all of these have started.
    pub free: GpuSet,
}

#[derive(Default)]
pub struct Cluster {
    pub machines: FxHashMap<String, Arc<Machine>>,
    /// By UID.
    pub pods: FxHashMap<String, Arc<Pod>>,
    /// The UIDs of those that have [`Pod::waiting`].
    pub waiting: FxHashSet<String>,
    /// The node of each pod that has a grant, by UID.
    pub seats: FxHashMap<String, String>,
    /// The nodes that changed since somebody last took this set.
    pub changed: FxHashSet<String>,
    promises: FxHashMap<String, (String, Instant)>,
    promise_order: VecDeque<(Instant, String)>,
}

pub fn gpu_set(indices: &[usize]) -> GpuSet {
    GpuSet::from_indices(indices.iter().copied()).unwrap_or_default()
}

impl Machine {
    pub fn tenant(&self, pod: &Pod) -> Option<&wire::Tenant> {
        self.entry.as_ref()?.node.tenants.iter().find(|tenant| tenant.name == pod.key)
    }

    /// Whether its plugin is heard from.
    pub fn is_reporting(&self) -> bool {
        self.entry.as_ref().is_some_and(|entry| entry.node.agent.as_deref() == Some("reporting"))
    }

    /// Kubernetes says which pods there are, and the ledger, a moment later, which GPUs they have.
    fn forecast_free(&self, seats: &FxHashMap<String, String>) -> GpuSet {
        let Some(Entry { node, solver }) = self.entry.as_deref() else { return GpuSet::EMPTY };
        let faulty = gpu_set(&Vec::from_iter(node.faults.iter().map(|fault| fault.gpu)));
        let tenants =
            self.pods.iter().filter_map(|pod| self.tenant(pod)).map(|tenant| &tenant.gpus);
        let free = node
            .allocations
            .values()
            .chain(tenants)
            .fold(solver.usable_gpus() - faulty, |free, gpus| free - gpu_set(gpus));
        let coming = self.pods.iter().filter(|pod| {
            !pod.sizes.is_empty() && self.tenant(pod).is_none() && !seats.contains_key(&pod.uid)
        });
        coming.fold(free, |free, pod| {
            solver.forecast(&pod.sizes, free, None).map_or(GpuSet::EMPTY, |set| free - set.gpus)
        })
    }
}

impl Cluster {
    pub fn set_host(&mut self, name: &str, host: Option<Host>) {
        if self.machines.get(name).and_then(|machine| machine.host.as_deref()) != host.as_ref() {
            self.change(name, |machine| machine.host = host.map(Arc::new));
        }
    }

    pub fn set_entry(&mut self, name: &str, entry: Option<Entry>) {
        self.change(name, |machine| machine.entry = entry.map(Arc::new));
    }

    pub fn set_pod(&mut self, pod: Pod) {
        if self.pods.get(&pod.uid).is_some_and(|known| **known == pod) {
            return;
        }
        let pod = Arc::new(pod);
        if pod.waiting.is_some() {
            self.waiting.insert(pod.uid.clone());
        } else {
            self.waiting.remove(&pod.uid);
            // A promise that is kept leaves the pod in its place in the node's order.
            let promised =
                self.promises.remove(&pod.uid).filter(|(node, _)| Some(node) != pod.node.as_ref());
            promised.inspect(|(node, _)| self.leave(node, &pod.uid));
        }
        match &pod.node {
            Some(node) if pod.has_ended() => self.leave(node, &pod.uid),
            Some(node) => self.arrive(node, &pod),
            None => {}
        }
        self.pods.insert(pod.uid.clone(), pod);
    }

    pub fn remove_pod(&mut self, uid: &str) {
        self.withdraw(uid);
        self.waiting.remove(uid);
        if let Some(node) = self.pods.remove(uid).and_then(|pod| pod.node.clone()) {
            self.leave(&node, uid);
        }
    }

    /// Counts the pod as on that node for a while, so that the next of a burst is not promised its set.
    pub fn promise(&mut self, pod: &Arc<Pod>, node: &str, now: Instant) {
        if self.pods.get(&pod.uid).is_some_and(|known| known.node.is_some()) {
            return;
        }
        let earlier = self.promises.insert(pod.uid.clone(), (node.into(), now));
        self.promise_order.push_back((now, pod.uid.clone()));
        if earlier.as_ref().is_none_or(|(earlier, _)| earlier != node) {
            earlier.inspect(|(earlier, _)| self.leave(earlier, &pod.uid));
            self.arrive(node, pod);
        }
    }

    pub fn withdraw(&mut self, uid: &str) {
        if let Some((node, _)) = self.promises.remove(uid) {
            self.leave(&node, uid);
        }
    }

    pub fn expire_promises(&mut self, now: Instant) {
        while let Some((made, uid)) =
            self.promise_order.pop_front_if(|(made, _)| *made + PROMISE_TIME < now)
        {
            if self.promises.get(&uid).is_some_and(|&(_, latest)| latest == made) {
                self.withdraw(&uid);
            }
        }
    }

    pub fn set_seats(&mut self, seats: FxHashMap<String, String>) {
        let old = std::mem::replace(&mut self.seats, seats);
        let only_in = |one: &FxHashMap<String, String>, other: &FxHashMap<String, String>| {
            Vec::from_iter(
                one.iter()
                    .filter(|(uid, _)| !other.contains_key(*uid))
                    .map(|(_, node)| node.clone()),
            )
        };
        for node in [only_in(&old, &self.seats), only_in(&self.seats, &old)].concat() {
            self.change(&node, |_| {});
        }
    }

    fn arrive(&mut self, node: &str, pod: &Arc<Pod>) {
        self.change(node, |machine| {
            match machine.pods.iter_mut().find(|known| known.uid == pod.uid) {
                Some(known) => *known = Arc::clone(pod),
                None => machine.pods.push(Arc::clone(pod)),
            }
        });
    }

    fn leave(&mut self, node: &str, uid: &str) {
        self.change(node, |machine| machine.pods.retain(|pod| pod.uid != uid));
    }

    fn change(&mut self, name: &str, edit: impl FnOnce(&mut Machine)) {
        let machine = Arc::make_mut(self.machines.entry(name.into()).or_default());
        edit(machine);
        machine.free = machine.forecast_free(&self.seats);
        if machine.entry.is_some() {
            self.changed.insert(name.into());
        } else if machine.host.is_none() && machine.pods.is_empty() {
            self.machines.remove(name);
        }
    }
}

#[cfg(test)]
pub mod tests;
