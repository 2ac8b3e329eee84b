//! The check that a job can ask for of its own nodes, before its command starts.

use super::attempt::{Blame, EndCause};
use super::model::{Job, JobSpec};

/// With this code, the processes of a node say that the check has found their node slow.
pub const SLOW_NODE_EXIT_CODE: u8 = 249;
/// Fewer nodes cannot be compared.
const MIN_CHECKED_NODES: usize = 3;
/// After so many new placements, the job runs where it is.
const MAX_SLOW_ATTEMPTS: usize = 3;

impl Job {
    /// Whether the running attempt begins with the check. It does not on a node that has already
    /// failed it, since the job is only there if nothing else fitted.
    pub fn checks_nodes(&self, spec: &JobSpec) -> bool {
        let Some(run) = self.run().filter(|_| spec.check_nodes) else { return false };
        let found_slow = self.attempts.iter().filter_map(|attempt| match &attempt.cause {
            EndCause::SlowNode(node) => Some(node),
            _ => None,
        });
        run.instances.len() >= MIN_CHECKED_NODES
            && found_slow.clone().count() < MAX_SLOW_ATTEMPTS
            && !found_slow.into_iter().any(|node| run.instances.contains_key(node))
    }

    /// The cause of the running attempt's end, if its exit is a verdict of the check.
    pub(super) fn slow_node(
        &self,
        spec: &JobSpec,
        exit_code: Option<u8>,
        blame: Option<&Blame>,
    ) -> Option<EndCause> {
        let is_verdict = self.checks_nodes(spec) && exit_code == Some(SLOW_NODE_EXIT_CODE);
        blame.filter(|_| is_verdict).map(|blame| EndCause::SlowNode(blame.node.clone()))
    }
}
