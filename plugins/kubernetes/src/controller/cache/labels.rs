//! Compares the labels that name a node's domains in Kubernetes with those at the service.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tightknit_topology::shared::DomainLabels;

pub type Labels = BTreeMap<String, String>;
/// Labels to set, or with `None` to remove.
pub type LabelChanges = BTreeMap<String, Option<String>>;

#[derive(Default)]
pub struct LabelDrift {
    keys: DomainLabels,
    /// The labels of each node of the service, whoever owns its GPUs.
    at_service: FxHashMap<String, Labels>,
    /// What the service has yet to be told, by the node's name.
    pub changes: BTreeMap<String, LabelChanges>,
}

impl LabelDrift {
    pub fn new(keys: DomainLabels) -> Self {
        Self { keys, ..Self::default() }
    }

    pub fn service_nodes(&self) -> impl Iterator<Item = &String> {
        self.at_service.keys()
    }

    pub(super) fn set_at_service(&mut self, node: &str, labels: Option<Labels>) {
        match labels {
            Some(labels) => self.at_service.insert(node.into(), labels),
            None => self.at_service.remove(node),
        };
    }

    /// Works out a node's changes. A node that only one side has needs none.
    pub(super) fn compare(&mut self, node: &str, in_kubernetes: Option<&Labels>) {
        let mut changes = LabelChanges::new();
        if let (Some(wanted), Some(present)) = (in_kubernetes, self.at_service.get(node)) {
            for key in wanted.keys().chain(present.keys()) {
                if wanted.get(key) != present.get(key) && self.keys.has_key(key) {
                    changes.insert(key.clone(), wanted.get(key).cloned());
                }
            }
        }
        if changes.is_empty() {
            self.changes.remove(node);
        } else {
            self.changes.insert(node.into(), changes);
        }
    }
}
