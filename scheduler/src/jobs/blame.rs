//! Finds the task whose failure caused the others.
//!
//! When one rank dies, its peers fail too, and often exit first. So the order of the exits says
//! little, and is used last.

use std::collections::BTreeMap;

use super::attempt::{Blame, TaskExit};
use crate::cluster::{Allocation, NodeName};

/// An exit code above this means that a signal ended the process.
const LAST_OWN_EXIT_CODE: u8 = 128;

/// The exit code of an attempt, and whose it is. `None` if no task has a code other than 0.
pub(super) fn first_cause(
    exits: &BTreeMap<NodeName, TaskExit>,
    allocation: Option<&Allocation>,
) -> Option<(u8, Blame)> {
    let failed = exits.iter().filter(|(_, exit)| exit.code != 0 && !exit.is_lost);
    let (node, exit) = failed.min_by_key(|(_, exit)| innocence(exit))?;

    // A rank that stalls never fails by itself, but its peers name it.
    if let Some(lost_rank) = exit.lost_rank
        && let Some(its_node) = allocation.and_then(|held| node_of_rank(held, lost_rank))
        && let Some(its_exit) = exits.get(its_node).filter(|its_exit| its_exit.code != 0)
        && its_node != node
    {
        let problem = its_exit.problem.clone();
        let blame = Blame { node: its_node.clone(), rank: Some(lost_rank), problem };
        return Some((its_exit.code, blame));
    }
    let blame = Blame { node: node.clone(), rank: exit.rank, problem: exit.problem.clone() };
    Some((exit.code, blame))
}

/// Orders failed tasks, the likeliest cause first.
fn innocence(exit: &TaskExit) -> impl Ord + use<> {
    let blames_another = exit.lost_rank.is_some() && exit.lost_rank != exit.rank;
    // A peer's death makes a rank exit with an error; it does not bring it a signal.
    let was_not_killed = exit.code <= LAST_OWN_EXIT_CODE;
    (exit.was_stopped, blames_another, was_not_killed, exit.failed_ms)
}

/// Ranks are numbered through the containers, one for each GPU.
pub(super) fn node_of_rank(allocation: &Allocation, rank: usize) -> Option<&NodeName> {
    let container = rank / allocation.spec.gpus.max(1);
    Some(&allocation.containers.get(container)?.node)
}
