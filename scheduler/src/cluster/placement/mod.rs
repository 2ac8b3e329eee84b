//! Where a request fits best. Queues, quotas and priorities play no part here.
//!
//! A request narrows in two steps. A [`PlacementQuery`] is all of a spec that decides where it
//! fits. A [`NodeQuery`] is one question that follows from it to a single node, which the node's
//! solver answers. [`Inventory::find`] then goes like this:
//!
//! 1. `candidates` lists the ways to hold the query, tightest level first: on one node, within one
//!    NVLink domain, within one rack, and so on.
//! 2. A `survey` puts a candidate's question to the `index`, which keeps the nodes in groups that
//!    must answer alike. So one node of each group is asked, and not every node.
//! 3. `search` takes the first level at which a candidate has room, and the best place there.
//! 4. Where that level is a domain, `in_domain` takes over. `rooms` adds the answers up along the
//!    `domain_tree`. `narrowest` settles how many nodes the gang takes and how many NICs each must
//!    reach, `gang` finds the cheapest such split, and `rails` lines the nodes' GPUs up.
//!
//! A request with cores, memory or a slice fits alike nodes differently, since those amounts are
//! in no group's key. `asking` tells when a group's nodes still answer alike, and `node_room` gives
//! the answer of one node. `packing` picks among the nodes by the `demand` that it has learnt.
//! Slices and containers without a GPU have no links to weigh, and `unlinked` places them.
//!
//! `soonest` finds the nodes for a reservation, and `slow` keeps a grant off slow links.

mod access;
mod asking;
mod audit;
mod best_nodes;
mod caches;
mod candidates;
mod changes;
mod demand;
mod domain_tree;
mod gang;
mod gang_bound;
mod hierarchy;
mod in_domain;
mod index;
mod inventory;
mod narrowest;
mod node_costs;
mod node_query;
mod node_room;
mod packing;
mod preferences;
mod query;
mod rails;
mod rooms;
mod search;
mod sizes;
mod slow;
mod snapshot;
mod soonest;
mod survey;
mod unlinked;

pub(crate) use access::Access;
pub(super) use candidates::Candidate;
pub(super) use changes::NodeChanges;
pub(crate) use domain_tree::DomainId;
pub(crate) use gang::NodeCount;
pub(super) use hierarchy::nests_too_deep;
pub(crate) use inventory::Inventory;
pub(crate) use node_query::NodeQuery;
pub(super) use node_query::{SharedFilter, UnfitReason, cost_key};
pub(super) use node_room::NodeShare;
pub(super) use query::{Ideal, PlacementQuery};
pub(super) use rooms::Rooms;
pub(crate) use search::Chooser;
pub(super) use search::ClusterPlacement;
pub(super) use sizes::ClusterSize;
pub(super) use survey::Survey;
