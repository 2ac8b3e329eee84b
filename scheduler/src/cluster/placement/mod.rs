//! Where a request fits best. Queues, quotas and priorities play no part here.
//!
//! A request narrows in two steps. A [`PlacementQuery`] is all of a spec that decides where it
//! fits. A [`NodeQuery`] is one question that follows from it to a single node, which the node's
//! solver answers. [`Inventory::find`] then goes like this:
//!
//! 1. `candidates` lists the ways to hold the query, tightest level first: on one node, within one
//!    NVLink domain, within one rack, and so on.
//! 2. `node_query` filters and scores each node for a candidate's question. A `score_tree` keeps
//!    those scores in the `domain_tree`, with the best score and the room below each vertex. The
//!    `inventory` caches the score trees and updates them from its log of changed nodes, so a
//!    placement costs a walk of the tree's height and not a pass over all nodes.
//! 3. `search` takes the first level at which a candidate has room, and the lowest cost there.
//! 4. Where that level is a domain, `gang` splits the containers among the domain's nodes.
//!
//! A query with a node filter is the exception to the caching: the filter is part of the cache's
//! key, so each new filter builds its own score trees.

mod candidates;
mod domain_tree;
mod gang;
mod gang_bound;
mod hierarchy;
mod inventory;
mod node_costs;
mod node_query;
mod preferences;
mod query;
mod score_tree;
mod search;
mod sort_key;

pub(super) use candidates::Candidate;
pub(super) use domain_tree::ROOT;
pub(super) use gang::NodeCount;
pub(super) use hierarchy::nests_too_deep;
pub(crate) use inventory::Inventory;
pub(super) use inventory::NodeChange;
pub(crate) use node_query::NodeQuery;
pub(super) use node_query::{NodeScore, UnfitReason};
pub(super) use query::{Ideal, PlacementQuery};
pub(super) use score_tree::ScoreTree;
pub(crate) use search::Chooser;
pub(super) use search::ClusterPlacement;
pub(super) use sort_key::{PreemptionCost, SortKey, VictimClass};
