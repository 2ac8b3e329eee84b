//! The least harmful victims whose leaving lets one preemptor fit, and stay within its limits.
//!
//! | File | Its job |
//! |---|---|
//! | `search` | The search, from the least harmful victims on. Start here |
//! | `rules` | Which allocations may be preempted, and what harm that does |
//! | `index` | The running allocations, least harmful first |
//! | `shortlist` | The nodes that are worth a closer look |
//! | `attempt` | The best preemption among those nodes |
//! | `node` | The victims on one node |
//! | `selection` | The victims on all nodes, and those for room under a limit |

mod attempt;
mod index;
mod node;
mod rules;
mod search;
mod selection;
mod shortlist;

use std::collections::BTreeSet;

use crate::cluster::placement::NodeShare;
pub(crate) use index::VictimIndex;
pub(super) use search::find_victims;

/// A count of a search's steps. One is about 50 ns.
pub(super) type Work = usize;

/// The result of a search.
pub(super) struct Preemption {
    /// What the preemptor would get.
    pub shares: Vec<NodeShare>,
    /// The sequence numbers of the victims. There are none if the GPUs are only held back.
    pub victims: BTreeSet<u64>,
}
