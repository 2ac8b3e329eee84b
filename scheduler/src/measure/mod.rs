//! Finding slow nodes: which tests to run, and what their results mean. Nothing here runs a test.
//!
//! A [`Campaign`] is one measurement of many nodes. It goes in *rounds*, and in a round each node
//! takes part in at most one test, so the number of rounds does not grow with the cluster:
//!
//! 1. An allreduce within each node.
//! 2. An allreduce between disjoint pairs of nodes, within their racks.
//! 3. Each *suspect*, whose best result is low, is tested again: alone, or with a good node. Other
//!    good nodes test the path from each rack to the next.
//! 4. Suspect racks are tested with good racks, and what is left of round 3 is made up.
//!
//! More rounds follow only after failed tests, or where good partners are scarce.
//!
//! A pair runs at the pace of its slower node. So a good result clears both nodes, and a node's
//! figure is the best of its results. It is compared with the median of the node's [`Kind`].

mod budget;
mod campaign;
mod judge;
mod panel;
mod plan;

pub use budget::Budget;
pub use campaign::{Campaign, Entrant, Kind, StoredFigures, Test};
pub use judge::{Figure, Judgement, NodeVerdict, UplinkVerdict, Verdict};
