//! Where a demand fits best, whatever the queues say.
//!
//! 1. `inventory` has the nodes and a log of those that changed; `layout` hangs them in the tree
//!    of their domains.
//! 2. A `need` is one question to a node. A `view` keeps every node's answer to one need in that
//!    tree, with the best answer and the room below each vertex, and catches up from the log when
//!    it is next used. So a placement costs a walk of the tree's height, whatever the cluster's size.
//! 3. `search` goes through the levels, tightest first, and `gang` shares containers out among the
//!    nodes of one domain.

mod gang;
mod inventory;
mod layout;
mod misfits;
mod need;
mod search;
mod view;

pub(crate) use inventory::{Inventory, NodeId, count_down};
pub(crate) use layout::{MAX_DOMAIN_DEPTH, domain_depth};

pub(crate) use need::{Ask, Basis, Lack, Need, Offer, SIMULATED};
pub(crate) use search::{Chooser, Found, Route};
pub(crate) use view::View;
