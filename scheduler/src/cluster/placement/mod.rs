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
//! `soonest` finds the nodes for a reservation.

mod access;
mod audit;
mod best_nodes;
mod caches;
mod candidates;
mod changes;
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
mod preferences;
mod query;
mod rails;
mod rooms;
mod search;
mod soonest;
mod survey;

pub(crate) use access::Access;
pub(super) use candidates::Candidate;
pub(super) use changes::NodeChanges;
pub(crate) use domain_tree::DomainId;
pub(super) use gang::NodeCount;
pub(super) use hierarchy::nests_too_deep;
pub(crate) use inventory::Inventory;
pub(crate) use node_query::NodeQuery;
pub(super) use node_query::{SharedFilter, UnfitReason, cost_key};
pub(super) use query::{Ideal, PlacementQuery};
pub(super) use rooms::Rooms;
pub(crate) use search::Chooser;
pub(super) use search::ClusterPlacement;
pub(super) use survey::Survey;
