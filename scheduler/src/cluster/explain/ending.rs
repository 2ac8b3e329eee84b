//! Why an allocation has notice, or has ended.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use super::terms::span;
use crate::cluster::model::{
    Allocation, AllocationId, Cause, Interruption, NodeAdmission, NodeName, State,
};
use crate::cluster::placement::Inventory;
use crate::cluster::words::listed;

/// How an allocation ends.
pub(crate) enum Ending<'a> {
    /// The allocation still runs, and has this much of its notice left.
    UnderNotice { cause: EndCause<'a>, left: Duration },
    /// The allocation has ended, and still has its GPUs.
    Unreleased {
        cause: EndCause<'a>,
        /// Whether reports that show the GPUs idle will release the allocation.
        is_released_when_idle: bool,
    },
    /// The allocation is released.
    Released {
        /// The state in which the allocation had ended before, if it had.
        ended_as: Option<State>,
        /// `None` if the version that ended the allocation kept no cause.
        cause: Option<EndCause<'a>>,
    },
}

pub(crate) enum EndCause<'a> {
    /// A drain, with those of the allocation's nodes that are still being drained.
    Drain(Vec<&'a NodeName>),
    Priority(&'a AllocationId),
    Reclaim(&'a AllocationId),
    Idle,
    RunLimit,
    Lease,
    SilentAgent(&'a NodeName),
    Fault(&'a NodeName, usize),
}

impl<'a> Ending<'a> {
    /// `None` if nothing but its own release ends the allocation, or has ended it.
    pub fn of(inventory: &Inventory, allocation: &'a Allocation, now: Duration) -> Option<Self> {
        let interruption = allocation.interruption.as_deref();
        let stored = interruption.map(|stored| EndCause::of(inventory, allocation, stored));
        let cause = match allocation.state {
            State::Queued => return None,
            State::Released if allocation.ended_as.is_none() && stored.is_none() => return None,
            State::Released => {
                return Some(Self::Released { ended_as: allocation.ended_as, cause: stored });
            }
            State::Granted => {
                let cause = EndCause::of_notice(inventory, allocation)?;
                let left = allocation.notice_end()?.saturating_sub(now);
                return Some(Self::UnderNotice { cause, left });
            }
            State::Preempted => EndCause::of_notice(inventory, allocation)?,
            State::Expired => stored.unwrap_or(match allocation.run_end() {
                Some(end) if end <= now => EndCause::RunLimit,
                _ => EndCause::Lease,
            }),
        };
        let is_released_when_idle = allocation.held_gpus().all(|(name, _)| {
            inventory.get(name).is_some_and(|node| node.health.reports_idle_gpus())
        });
        Some(Self::Unreleased { cause, is_released_when_idle })
    }
}

impl<'a> EndCause<'a> {
    fn of(inventory: &Inventory, allocation: &'a Allocation, stored: &'a Interruption) -> Self {
        match stored {
            Interruption::Notice(cause) => Self::of_cause(inventory, allocation, cause),
            Interruption::RunLimit => Self::RunLimit,
            Interruption::Lease => Self::Lease,
            Interruption::SilentAgent(node) => Self::SilentAgent(node),
            Interruption::Fault(node, gpu) => Self::Fault(node, *gpu),
        }
    }

    fn of_notice(inventory: &Inventory, allocation: &'a Allocation) -> Option<Self> {
        Some(Self::of_cause(inventory, allocation, &allocation.notice.as_ref()?.cause))
    }

    fn of_cause(inventory: &Inventory, allocation: &'a Allocation, cause: &'a Cause) -> Self {
        let is_draining = |name: &&NodeName| {
            let admission = inventory.get(name).map(|node| node.settings.admission);
            matches!(admission, Some(NodeAdmission::Draining(_)))
        };
        match cause {
            Cause::Drain => {
                let nodes = allocation.held_gpus().map(|(name, _)| name);
                Self::Drain(nodes.filter(is_draining).collect())
            }
            Cause::Priority(id) => Self::Priority(id),
            Cause::Reclaim(id) => Self::Reclaim(id),
            Cause::Idle => Self::Idle,
        }
    }
}

impl Display for Ending<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnderNotice { cause, left } => {
                write!(f, "{cause}; stop the job and release it within {}", span(*left))
            }
            Self::Unreleased { cause, is_released_when_idle } => {
                write!(f, "{cause}; it keeps its GPUs until it is released")?;
                if *is_released_when_idle {
                    f.write_str(" or they are reported idle")?;
                }
                Ok(())
            }
            Self::Released { ended_as, cause } => {
                match ended_as {
                    Some(state) => write!(f, "it was {state} before its release")?,
                    None => f.write_str("it was released early")?,
                }
                match cause {
                    Some(cause) => write!(f, ": {cause}"),
                    None => Ok(()),
                }
            }
        }
    }
}

impl Display for EndCause<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Drain(nodes) => match nodes.as_slice() {
                [] => f.write_str("its node was drained"),
                [node] => write!(f, "node {node} is being drained"),
                _ => write!(f, "nodes {} are being drained", listed(nodes)),
            },
            Self::Priority(id) => write!(f, "allocation {id} has a higher priority"),
            Self::Reclaim(id) => {
                write!(f, "the queue of allocation {id} takes back a share that it lent")
            }
            Self::Idle => f.write_str("its GPUs did no work for its queue's `max_idle_seconds`"),
            Self::SilentAgent(node) => write!(f, "the agent of node {node} was silent"),
            Self::Fault(node, gpu) => write!(f, "GPU {gpu} of node {node} was faulty"),
            Self::RunLimit => f.write_str("its `max_run_seconds` have passed"),
            Self::Lease => f.write_str("its lease was not renewed in time"),
        }
    }
}
