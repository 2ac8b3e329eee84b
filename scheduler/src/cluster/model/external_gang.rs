//! The part of a request that comes from another cluster manager: who its containers are, and
//! which nodes they may use.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::names::NodeName;

/// A gang whose containers an external owner starts. It lands only on nodes where the owner
/// binds the GPUs, and no other allocation lands there.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ExternalGang {
    /// One member for each container, in order.
    pub members: Vec<Member>,
    /// The nodes that the gang may use. The filter is emptied once the gang no longer waits.
    #[serde(rename = "rooms")]
    pub node_filter: Arc<NodeFilter>,
}

impl ExternalGang {
    /// A gang of these members, which may use these nodes.
    pub fn new(members: Vec<Member>, node_filter: Arc<NodeFilter>) -> Self {
        Self { members, node_filter }
    }
}

/// The tenant that one container of an [`ExternalGang`] is for. It is stored as a pair.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "(String, String)", into = "(String, String)")]
pub struct Member {
    /// The name under which the node's owner reports the tenant.
    pub name: String,
    /// Tells the tenant from an earlier one of the same name.
    pub uid: String,
}

impl From<(String, String)> for Member {
    fn from((name, uid): (String, String)) -> Self {
        Self { name, uid }
    }
}

impl From<Member> for (String, String) {
    fn from(member: Member) -> Self {
        (member.name, member.uid)
    }
}

/// The only nodes that a gang may use, each with the most containers that it may take.
///
/// The caller works the filter out from all that the core does not know, such as CPU, memory and
/// ports. The core then counts only GPUs.
pub type NodeFilter = BTreeMap<NodeName, NodeCapacity>;

/// How many of a gang's containers fit on a node, leaving GPUs aside.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeCapacity {
    /// As the node stands.
    pub(in crate::cluster) now: u16,
    /// Once the tenants that have GPUs on the node have left.
    pub(in crate::cluster) ever: u16,
}

impl NodeCapacity {
    pub(in crate::cluster) const UNLIMITED: Self = Self::new(u16::MAX, u16::MAX);

    /// Room for this many containers `now`, and for `ever` once the node's tenants have left.
    pub const fn new(now: u16, ever: u16) -> Self {
        Self { now, ever: if ever > now { ever } else { now } }
    }
}
