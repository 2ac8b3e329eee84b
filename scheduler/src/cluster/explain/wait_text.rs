//! In words: why an allocation waits, or why it is refused.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use super::diagnosis_text::Occupancy;
use super::terms::span;
use super::wait::{
    NamedLimit, NeverFits, Obstacle, Rejection, ReservationRole, WaitReason, Wanted,
};
use crate::cluster::model::Refusal;
use crate::cluster::words::{counted, decimal, in_thousandths, listed};

/// Why an allocation waits.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WaitExplanation {
    /// The allocation's position in the pending queue, from 1.
    pub position: usize,
    /// When the allocation is expected to start, if the run limits of others tell it.
    pub expected_start: Option<Duration>,
    /// What is in the allocation's way.
    pub reason: String,
}

impl From<Rejection<'_>> for Refusal {
    fn from(rejection: Rejection) -> Self {
        let mut reason = rejection.obstacle.to_string();
        if let Some(diagnosis) = rejection.in_empty_cluster {
            reason += &format!("; waiting would not help: {}", NeverFits::Nodes(diagnosis));
        }
        match rejection.obstacle {
            Obstacle::Limit { .. } => Self::OverLimit(reason),
            Obstacle::Nodes { .. } => Self::NoFit(reason),
        }
    }
}

impl From<NeverFits<'_>> for Refusal {
    fn from(reason: NeverFits) -> Self {
        Self::NeverFits(reason.to_string())
    }
}

impl Display for WaitReason<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::VictimsRemain { victims, notice_left } => {
                let count = counted(victims.len(), "allocation");
                let ids = listed(victims);
                write!(f, "it waits for the release of {count} that it preempts ({ids}); ")?;
                match notice_left {
                    Some(left) => write!(f, "the notice ends in {}", span(*left)),
                    None => f.write_str("the notice has ended, so release what no longer runs"),
                }
            }
            Self::VictimsNotIdle => f.write_str(
                "the jobs on the GPUs that it is to get are released, but those are not yet reported idle",
            ),
            Self::NeverFits(reason) => reason.fmt(f),
            Self::Obstacle(obstacle) => obstacle.fmt(f),
        }
    }
}

impl Display for NeverFits<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nodes(diagnosis) => {
                write!(f, "even with every GPU free, {}", diagnosis.describe(Occupancy::AllFree))
            }
            Self::Limit { wanted, limit } => {
                write!(f, "{wanted}, and {limit} may have {}", decimal(limit.limit.maximum))
            }
        }
    }
}

impl Display for Obstacle<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Limit { wanted, limit, kept } => {
                let used = decimal(limit.limit.used);
                let maximum = decimal(limit.limit.maximum);
                write!(f, "{wanted}; {limit} has {used} of at most {maximum}")?;
                if let Some(kept) = kept {
                    write!(
                        f,
                        ", and {} are kept for allocation {}, which is ahead",
                        decimal(kept.charge),
                        kept.allocation
                    )?;
                }
            }
            Self::Nodes { diagnosis, hold_out_left, reservation } => {
                f.write_str(&diagnosis.describe(Occupancy::AsItIs))?;
                if let Some(left) = hold_out_left {
                    write!(f, "; it holds out for an ideal set for another {}", span(*left))?;
                }
                if let Some(reservation) = reservation {
                    write!(f, "; {reservation}")?;
                }
            }
        }
        Ok(())
    }
}

impl Display for Wanted {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let gpus = in_thousandths(self.charge, "GPU");
        if self.is_without_gpus {
            return write!(f, "its share of the cluster's cores or memory counts as {gpus}");
        }
        write!(f, "it asks for {gpus}")
    }
}

/// Names whose limit it is.
impl Display for NamedLimit<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let queue = self.queue;
        match self.limit.user {
            None => write!(f, "queue {queue}"),
            Some(Some(user)) => write!(f, "user {user} in queue {queue}"),
            Some(None) => write!(f, "the unnamed user in queue {queue}"),
        }
    }
}

impl Display for ReservationRole<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own { nodes, starts_within, unreleased, foreign_gpus } => {
                write!(f, "it holds the reservation on {}", listed(nodes))?;
                if let Some(time) = starts_within {
                    write!(f, ", due to be free within {}", span(*time))?;
                }
                if !unreleased.is_empty() {
                    let ids = listed(unreleased);
                    write!(f, "; these have ended there but are not released: {ids}")?;
                }
                if *foreign_gpus > 0 {
                    let gpus = counted(*foreign_gpus, "GPU");
                    write!(f, "; pods in no queue, which pass a reservation, have {gpus} there")?;
                }
            }
            Self::InTheWay { allocation, backfill_window } => {
                write!(f, "allocation {allocation} holds the reservation")?;
                let seconds = backfill_window.as_secs();
                if seconds > 0 {
                    write!(
                        f,
                        ", and only a job with a time limit of at most {seconds} s may start before it"
                    )?;
                }
            }
        }
        Ok(())
    }
}
