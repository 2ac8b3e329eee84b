//! The index: the nodes in groups that give the same answer to any question.
//!
//! Two nodes are in one group if they have the same *shape*, which is their hardware, owner and
//! admission, and the same *state*, which is what each of their GPUs is doing. A cluster has far
//! fewer groups than nodes, and a change to a node only moves that node to another group.
//!
//! No request is part of the index's key. What a request asks is applied in three steps:
//!
//! | What it asks | Is checked |
//! |---|---|
//! | Model, memory, a launcher, nearness to a NIC | Once for each shape |
//! | A number of GPUs, their links, a policy | Once for each state, and `answers` keeps the result |
//! | Labels, a node filter, a pinned node | By a `selection`, which groups only the nodes that pass |
//!
//! A selection also limits the containers of each node.
//!
//! What is left of a node's cores, memory and sliced GPUs differs from node to node, so it is not
//! in the key either. Each group keeps it in a tree, which finds the nodes with enough of it.

mod answers;
mod change_log;
mod grouping;
mod layer;
mod likeness;
mod selection;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::domain_tree::DomainId;
use crate::cluster::model::{Node, NodeId, NodeName};
pub(super) use answers::Answers;
use grouping::Membership;
pub(super) use grouping::{Cell, Group, Grouping};
pub(super) use layer::{Horizon, Layer};
pub(super) use likeness::{GroupKey, PartsState, Shape, step_of};
use likeness::{HardwareId, HardwareIds, StateIds, headroom_of};
pub(super) use selection::{Selection, Selections};

#[derive(Debug, Default)]
pub(super) struct NodeIndex {
    /// The nodes as they are.
    now: Layer,
    /// The nodes as they would be without their jobs.
    lasting: Layer,
    hardware_ids: HardwareIds,
    /// By node id.
    identities: Vec<Option<Identity>>,
    /// The nodes that have each label, by its name and value.
    by_label: FxHashMap<(String, String), BTreeSet<NodeId>>,
    pub state_ids: RefCell<StateIds>,
}

/// What the jobs on a node do not change.
#[derive(Debug)]
struct Identity {
    name: NodeName,
    hardware: HardwareId,
    domain: DomainId,
}

impl NodeIndex {
    pub fn layer(&self, horizon: Horizon) -> &Layer {
        match horizon {
            Horizon::Now => &self.now,
            Horizon::Lasting => &self.lasting,
        }
    }

    pub fn name(&self, id: NodeId) -> &NodeName {
        &identity(&self.identities, id).name
    }

    fn nodes_with_label(&self, label: &(String, String)) -> Option<&BTreeSet<NodeId>> {
        self.by_label.get(label)
    }

    pub fn insert(&mut self, id: NodeId, node: &Node, domain: DomainId) {
        if self.identities.len() <= id.index() {
            self.identities.resize_with(id.index() + 1, || None);
        }
        let hardware = self.hardware_ids.add(node);
        self.identities[id.index()] = Some(Identity { name: node.name.clone(), hardware, domain });
        self.add_labels(id, &node.settings.labels);
        self.regroup(Horizon::Now, id, node);
        self.regroup(Horizon::Lasting, id, node);
    }

    pub fn remove(&mut self, id: NodeId, node: &Node) {
        self.now.remove(id);
        self.lasting.remove(id);
        self.remove_labels(id, &node.settings.labels);
        self.hardware_ids.remove(node);
        self.identities[id.index()] = None;
    }

    /// Moves a node that has changed to the group that it now belongs in.
    pub fn regroup(&mut self, horizon: Horizon, id: NodeId, node: &Node) {
        let Identity { hardware, domain, .. } = *identity(&self.identities, id);
        let key = GroupKey::of(node, hardware, horizon, self.state_ids.get_mut());
        let layer = match horizon {
            Horizon::Now => &mut self.now,
            Horizon::Lasting => &mut self.lasting,
        };
        let membership =
            Membership { key, domain, headroom: headroom_of(node, horizon, key.parts) };
        layer.put(id, membership, |other| &identity(&self.identities, other).name);
    }

    pub fn move_to_domain(&mut self, id: NodeId, node: &Node, domain: DomainId) {
        if let Some(identity) = &mut self.identities[id.index()] {
            identity.domain = domain;
        }
        self.regroup(Horizon::Now, id, node);
        self.regroup(Horizon::Lasting, id, node);
    }

    /// Follows a change of a node's labels, which were `old`.
    pub fn relabel(&mut self, id: NodeId, node: &Node, old: &BTreeMap<String, String>) {
        self.remove_labels(id, old);
        self.add_labels(id, &node.settings.labels);
        // The node stays in its groups, but the selections must look at it again.
        self.now.log_change(id);
        self.lasting.log_change(id);
    }

    fn add_labels(&mut self, id: NodeId, labels: &BTreeMap<String, String>) {
        for label in labels.clone() {
            self.by_label.entry(label).or_default().insert(id);
        }
    }

    fn remove_labels(&mut self, id: NodeId, labels: &BTreeMap<String, String>) {
        for label in labels.clone() {
            let Some(nodes) = self.by_label.get_mut(&label) else { continue };
            nodes.remove(&id);
            if nodes.is_empty() {
                self.by_label.remove(&label);
            }
        }
    }
}

fn identity(identities: &[Option<Identity>], id: NodeId) -> &Identity {
    identities[id.index()].as_ref().expect("no id outlives its node")
}
