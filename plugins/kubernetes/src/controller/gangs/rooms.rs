//! How many pods of a gang kube-scheduler would let onto each node. A grant reserves nothing in
//! Kubernetes, so one that it would refuse costs the gang its life.

use std::collections::BTreeMap;
use std::sync::Arc;

use tightknit_client::Room;

use crate::controller::cluster::{Cluster, Machine, Pod, Resources, Selection};

/// The nodes that a kubelet owns, each with the pods that have a seat there and have not yet come.
pub struct Snapshot(BTreeMap<String, (Arc<Machine>, Vec<Arc<Pod>>)>);

/// The most that any of a gang's pods asks of a node.
pub struct Shape<'a> {
    pods: &'a [Arc<Pod>],
    resource: &'a str,
    requests: Resources,
    selections: Vec<&'a Selection>,
    host_ports: Vec<i32>,
}

impl Snapshot {
    pub fn of(cluster: &Cluster) -> Self {
        let known = cluster.machines.iter().filter(|(_, machine)| machine.entry.is_some());
        let mut nodes = BTreeMap::from_iter(
            known.map(|(name, machine)| (name.clone(), (Arc::clone(machine), Vec::new()))),
        );
        for (uid, node) in cluster.seats.iter().filter(|(uid, _)| cluster.waiting.contains(*uid)) {
            if let Some((machine, coming)) = nodes.get_mut(node) {
                coming.extend(
                    cluster
                        .pods
                        .get(uid)
                        .filter(|_| machine.pods.iter().all(|pod| pod.uid != *uid))
                        .cloned(),
                );
            }
        }
        Self(nodes)
    }
}

impl<'a> Shape<'a> {
    pub fn of(pods: &'a [Arc<Pod>], resource: &'a str) -> Self {
        let mut shape = Self {
            pods,
            resource,
            requests: Resources::default(),
            selections: Vec::new(),
            host_ports: Vec::new(),
        };
        for pod in pods {
            shape.requests.raise_to(&pod.requests);
            shape.host_ports.extend(&pod.host_ports);
            let new = pod
                .waiting
                .as_ref()
                .map(|waiting| &waiting.selection)
                .filter(|own| !shape.selections.contains(own));
            shape.selections.extend(new);
        }
        shape.host_ports.sort_unstable();
        shape.host_ports.dedup();
        shape
    }

    /// GPUs count only while Kubernetes has fewer free than the ledger, so that rooms seldom change.
    pub fn rooms(&self, snapshot: &Snapshot) -> BTreeMap<String, Room> {
        let rooms = snapshot.0.iter().filter_map(|(name, (machine, coming))| {
            let (all, entry) =
                (Vec::from_iter(machine.pods.iter().chain(coming)), machine.entry.as_ref()?);
            let gpus_taken = all.iter().map(|pod| pod.gpus()).fold(0, usize::saturating_add);
            let gpus_left =
                machine.host.as_ref()?.allocatable.count(self.resource).saturating_sub(gpus_taken);
            let now = self.count(machine, &all, gpus_left < entry.node.free.len())?;
            let lasting = Vec::from_iter(all.into_iter().filter(|pod| pod.sizes.is_empty()));
            let most = entry.node.gpu_count / self.requests.count(self.resource).max(1);
            let capped = |count: usize| count.min(most.max(1)).try_into().unwrap_or(u16::MAX);
            Some((
                name.clone(),
                Room::new(capped(now), capped(self.count(machine, &lasting, false)?)),
            ))
        });
        rooms.collect()
    }

    /// The first of these nodes, one for each pod, that cannot take its pods now.
    pub fn misfit<'n>(&self, snapshot: &Snapshot, nodes: &[&'n str]) -> Option<&'n str> {
        let room = |node: &str| {
            let (machine, coming) = snapshot.0.get(node)?;
            let others = machine
                .pods
                .iter()
                .chain(coming)
                .filter(|pod| self.pods.iter().all(|own| own.uid != pod.uid));
            self.count(machine, &Vec::from_iter(others), true)
        };
        nodes.iter().copied().find(|node| {
            room(node).unwrap_or(0) < nodes.iter().filter(|other| *other == node).count()
        })
    }

    /// `None` if the pods may not go there at all.
    fn count(&self, machine: &Machine, others: &[&Arc<Pod>], with_gpus: bool) -> Option<usize> {
        let host = machine
            .host
            .as_ref()
            .filter(|host| self.selections.iter().all(|selection| selection.allows(host)))?;
        if others.iter().flat_map(|pod| &pod.host_ports).any(|port| self.host_ports.contains(port))
        {
            return Some(0);
        }
        let is_solitary = !self.host_ports.is_empty()
            || self.selections.iter().any(|selection| selection.shuns_its_like);
        let counts =
            self.requests.0.iter().filter(|(name, _)| with_gpus || *name != self.resource).map(
                |(name, each)| {
                    let left = others.iter().fold(host.allocatable.get(name), |left, pod| {
                        left.saturating_sub(pod.requests.get(name))
                    });
                    usize::try_from(left / each).unwrap_or(usize::MAX)
                },
            );
        Some(counts.fold(if is_solitary { 1 } else { self.pods.len() }, usize::min))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::controller::cluster::tests::{GPU, cluster, pod};

    fn gang(more: Value) -> Vec<Arc<Pod>> {
        Vec::from_iter((0..4).map(|index| Arc::new(pod(&format!("w{index}"), 1, more.clone()))))
    }

    #[test]
    fn cpus_count_now_and_for_good() {
        let mut cluster = cluster(&[("a", json!({"job": [0]})), ("b", json!({}))]);
        cluster.set_pod(pod("daemon", 0, json!({"spec": {"nodeName": "a"}})));
        cluster.set_pod(pod("granted", 1, json!({})));
        cluster.set_seats([("granted".into(), "b".into())].into_iter().collect());
        let (pods, snapshot) = (gang(json!({})), Snapshot::of(&cluster));
        let (shape, expected) =
            (Shape::of(&pods, GPU), [("a".into(), Room::new(2, 3)), ("b".into(), Room::new(3, 4))]);
        assert_eq!(shape.rooms(&snapshot), expected.into());
        assert_eq!(shape.misfit(&snapshot, &["a", "a", "b", "b"]), None);
        assert_eq!(shape.misfit(&snapshot, &["b", "a", "a", "a"]), Some("a"));
    }

    #[test]
    fn selectors_and_anti_affinity_narrow_the_rooms() {
        let snapshot = Snapshot::of(&cluster(&[("a", json!({}))]));
        let rooms = |more| Shape::of(&gang(more), GPU).rooms(&snapshot);
        assert!(rooms(json!({"spec": {"nodeSelector": {"zone": "west"}}})).is_empty());
        let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "w"}}});
        let affinity =
            json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
        assert_eq!(
            rooms(json!({"metadata": {"labels": {"app": "w"}}, "spec": {"affinity": affinity}}))["a"],
            Room::new(1, 1)
        );
    }
}
