//! What has happened to the nodes since the scheduling cycle last looked.

use std::collections::BTreeSet;

use smallvec::SmallVec;

use crate::cluster::model::{NodeId, NodeName};

/// What has happened to the nodes since the scheduling cycle last looked.
#[derive(Debug, Default)]
pub(crate) struct NodeChanges {
    /// The nodes on which a request may fit now that did not before. One may be listed twice.
    pub opened: SmallVec<[NodeId; 4]>,
    /// The nodes that joined or left, or changed in a way that outlasts their jobs: a fault, a
    /// cordon, a label.
    pub lasting: BTreeSet<NodeName>,
    /// How many of those changes may have taken something from a node that took jobs.
    pub losses: u64,
    /// Whether an empty cluster may offer something else than before.
    pub ideals: bool,
    /// Whether the domains were replaced, which concerns every request.
    pub domains: bool,
}
