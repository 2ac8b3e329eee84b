//! Why a running attempt must stop, and what its tasks are told.

use std::collections::BTreeMap;
use std::time::Duration;

use super::attempt::{EndCause, Loss, Run, Stop, StopOrder, TaskExit};
use super::blame::node_of_rank;
use super::model::JobSpec;
use super::state::Progress;
use crate::cluster::{Allocation, Cause, Cluster, NodeAdmission, NodeName, State};

/// The default time between SIGTERM and SIGKILL, which is enough for a checkpoint.
const GRACE_SECONDS: u32 = 30;
/// The same after a failure, when a checkpoint can seldom be written.
const GRACE_AFTER_FAILURE_SECONDS: u32 = 5;
/// After one task has failed, the others get this long to fail with errors of their own.
const FAILURE_REPORT_TIME: Duration = Duration::from_secs(1);
/// A rank that the others have lost, and that still runs, gets this long to exit with its own code.
const BLAMED_RANK_EXIT_TIME: Duration = Duration::from_secs(5);

/// A running attempt, with all that bears on it at present.
pub(super) struct Situation<'a> {
    pub spec: &'a JobSpec,
    pub run: &'a Run,
    pub is_cancelled: bool,
    /// `None` once the allocation is released.
    pub allocation: Option<&'a Allocation>,
    pub progress: &'a Progress,
    pub cluster: &'a Cluster,
    pub now: Duration,
}

impl Situation<'_> {
    pub fn exits(&self) -> &BTreeMap<NodeName, TaskExit> {
        &self.progress.exits
    }

    /// How the attempt should be stopped from now on; `None` if it should run.
    pub fn stop(&self) -> Option<Stop> {
        let Some(earlier) = &self.run.stop else { return self.new_stop() };
        let Some(new) = self.new_stop() else { return self.without_new_cause(earlier) };

        // The first cause stands. But a task's failure is often the first sign of a fault that is
        // reported later, and a cancelled job must not be requeued.
        let is_truer_cause = match new.cause {
            EndCause::Cancelled => true,
            EndCause::GpuFault { .. } | EndCause::NodeLost { .. } => {
                earlier.cause == EndCause::Exited
            }
            _ => false,
        };
        let cause = if is_truer_cause { new.cause } else { earlier.cause.clone() };
        Some(Stop { cause, order: new.order.min(earlier.order) })
    }

    /// The weightiest reason to stop that holds now.
    fn new_stop(&self) -> Option<Stop> {
        let by_allocation = self.stop_by_allocation();
        let cause = if self.is_cancelled {
            EndCause::Cancelled
        } else if let Some(fault) = self.lost_node().or_else(|| self.gpu_fault()) {
            fault
        } else if self.run.stop.is_none() && self.has_failed(by_allocation.is_some()) {
            EndCause::Exited
        } else if self.is_stopped_for_overuse() {
            EndCause::Overuse
        } else {
            return by_allocation;
        };
        let order = self.kill_order(&cause);
        let order = by_allocation.map_or(order, |other| order.min(other.order));
        Some(Stop { cause, order })
    }

    /// Whether a task has failed, and the others have had their time or must go anyway.
    fn has_failed(&self, must_go_anyway: bool) -> bool {
        self.stop_after_failure_at().is_some_and(|time| must_go_anyway || time <= self.now)
    }

    fn is_stopped_for_overuse(&self) -> bool {
        let stops_overuse = |allocation| self.cluster.queue_of(allocation).stop_overuse;
        self.run.overuse.is_some() && self.allocation.is_some_and(stops_overuse)
    }

    fn stop_by_allocation(&self) -> Option<Stop> {
        let allocation = self.allocation?;
        if allocation.state == State::Expired {
            let is_over_limit = allocation.run_end().is_some_and(|end| end <= self.now);
            let cause = if is_over_limit { EndCause::RunLimit } else { EndCause::Lease };
            return Some(Stop { order: self.kill_order(&cause), cause });
        }
        let notice = allocation.notice.as_deref()?;
        let order = match allocation.state {
            State::Granted => StopOrder::Notice(notice.grace_seconds),
            _ => StopOrder::KillAfter(0),
        };
        let cause = match self.draining_node().filter(|_| notice.cause == Cause::Drain) {
            Some(node) => EndCause::Drained(node.clone()),
            None if notice.cause == Cause::Idle => EndCause::Idle,
            None => EndCause::Preempted(notice.cause.clone()),
        };
        Some(Stop { cause, order })
    }

    fn draining_node(&self) -> Option<&NodeName> {
        self.run.instances.keys().find(|name| {
            let admission = self.cluster.node(name).map(|node| node.settings.admission);
            matches!(admission, Some(NodeAdmission::Draining(_)))
        })
    }

    /// A SIGTERM cannot be taken back. So when a notice is withdrawn, the attempt counts as
    /// preempted if it ends within the length of that notice, and else runs on.
    fn without_new_cause(&self, earlier: &Stop) -> Option<Stop> {
        if !matches!(earlier.order, StopOrder::Notice(_)) {
            return Some(earlier.clone());
        }
        if self.withdrawn_notice_end().is_some_and(|end| self.now < end) {
            return Some(earlier.clone());
        }
        // The tasks that are left cannot go on without one that has obeyed.
        let has_any_obeyed = self.exits().values().any(|exit| exit.was_stopped);
        has_any_obeyed
            .then(|| Stop { cause: earlier.cause.clone(), order: StopOrder::KillAfter(0) })
    }

    /// When the notice that the tasks were given would have run out, if it has been withdrawn.
    pub fn withdrawn_notice_end(&self) -> Option<Duration> {
        let StopOrder::Notice(seconds) = self.run.stop.as_ref()?.order else { return None };
        if self.allocation.is_some_and(|allocation| allocation.notice.is_some()) {
            return None;
        }
        Some(self.progress.ordered_at? + Duration::from_secs(seconds.into()))
    }

    fn kill_order(&self, cause: &EndCause) -> StopOrder {
        if *cause == EndCause::Overuse {
            // The other jobs on the GPU need the memory, so the job's own grace cannot add to this.
            let own = self.spec.grace_seconds.unwrap_or(u32::MAX);
            return StopOrder::KillAfter(own.min(GRACE_AFTER_FAILURE_SECONDS));
        }
        let default =
            if *cause == EndCause::Exited { GRACE_AFTER_FAILURE_SECONDS } else { GRACE_SECONDS };
        StopOrder::KillAfter(self.spec.grace_seconds.unwrap_or(default))
    }

    /// When the other tasks are to be stopped, if one has failed.
    pub fn stop_after_failure_at(&self) -> Option<Duration> {
        let seen_at = self.progress.failure_seen_at?;
        let mut lost_ranks = self.exits().values().filter_map(|exit| exit.lost_rank);
        let is_blamed_running = lost_ranks.any(|rank| {
            let node = self.allocation.and_then(|allocation| node_of_rank(allocation, rank));
            node.is_some_and(|node| !self.exits().contains_key(node))
        });
        Some(seen_at + if is_blamed_running { BLAMED_RANK_EXIT_TIME } else { FAILURE_REPORT_TIME })
    }

    fn lost_node(&self) -> Option<EndCause> {
        self.run.instances.keys().find_map(|node| {
            let loss = self.loss_on(node)?;
            Some(EndCause::NodeLost { node: node.clone(), loss })
        })
    }

    /// Why the exit code of a node's task will never be known, if so.
    pub fn loss_on(&self, node: &NodeName) -> Option<Loss> {
        let exit = self.exits().get(node);
        if exit.is_some_and(|exit| !exit.is_lost) {
            return None;
        }
        let health = self.cluster.health(node).filter(|health| !health.silent);
        let Some(agent) = health.and_then(|health| health.agent.as_ref()) else {
            return Some(Loss::Silent);
        };
        if self.run.instances.get(node) != Some(&agent.instance) {
            return Some(Loss::Restarted);
        }
        exit.map(|_| Loss::SupervisorKilled)
    }

    /// A faulty GPU of a task that has not finished its work.
    fn gpu_fault(&self) -> Option<EndCause> {
        for container in &self.allocation?.containers {
            let node = &container.node;
            if self.exits().get(node).is_some_and(|exit| exit.code == 0) {
                continue;
            }
            let Some(health) = self.cluster.health(node) else { continue };
            if let Some((gpu, fault)) = health.fault_of(container) {
                return Some(EndCause::GpuFault { node: node.clone(), gpu, fault: fault.clone() });
            }
        }
        None
    }
}
