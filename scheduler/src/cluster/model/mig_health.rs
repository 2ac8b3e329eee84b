//! What agents report of MIG instances. An instance is faulty, busy or held back by the same rules
//! as a GPU, and goes by its UUID, which outlasts a new topology.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tightknit_topology::shared::excerpt;

use super::node::Node;
use super::refusal::Refusal;
use super::text::check_text;
use crate::GpuSet;
use crate::resources::{NodeGpus, NodeParts};

/// What is known of a node's MIG instances from its agent's reports.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MigHealth {
    /// The faulty instances, each with its fault.
    pub faults: BTreeMap<Arc<str>, String>,
    /// The instances with a process that belongs to no allocation.
    pub busy: BTreeSet<Arc<str>>,
    /// The instances of ended allocations, each with the release epoch at which it was held back.
    pub held_back: BTreeMap<Arc<str>, u64>,
}

impl MigHealth {
    pub(super) fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// A node's instances once they have this health. Those of a faulty GPU are faulty too.
    pub(super) fn applied_to(&self, parts: &NodeParts, faulty_gpus: GpuSet) -> NodeGpus {
        NodeGpus {
            held_back: parts.instances_where(|each| self.held_back.contains_key(&each.uuid)),
            busy: parts.instances_where(|each| self.busy.contains(&each.uuid)),
            faulty: parts.instances_where(|each| {
                faulty_gpus.contains(each.gpu) || self.faults.contains_key(&each.uuid)
            }),
            ..parts.instances
        }
    }
}

/// What an agent has seen of its node's MIG instances.
#[derive(Debug, Clone, Default)]
pub struct MigReport {
    /// The faulty instances, each with its fault.
    pub faults: BTreeMap<Arc<str>, String>,
    /// The instances that have a process.
    pub busy: BTreeSet<Arc<str>>,
}

impl MigReport {
    pub(super) fn check(&self, node: &Node) -> Result<(), Refusal> {
        for fault in self.faults.values() {
            check_text("each text of a report", fault)?;
        }
        let is_unknown = |uuid: &&Arc<str>| node.parts.mig.iter().all(|each| each.uuid != **uuid);
        if let Some(uuid) = self.faults.keys().chain(&self.busy).find(is_unknown) {
            return Err(Refusal::Invalid(format!(
                "node {} has no MIG instance `{}`; register its topology first",
                node.name,
                excerpt(uuid)
            )));
        }
        Ok(())
    }
}
