//! The maximum of each queue and user. Under each, room is kept for the first in line, so that
//! small jobs cannot hold a large one at the limit for ever.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use super::Job;
use crate::cluster::names::counted;
use crate::cluster::queues::{QueueId, User};
use crate::cluster::{Allocation, Cluster};

/// Those whom one limit counts together: a queue, or one user in it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Scope {
    queue: QueueId,
    user: Option<User>,
    pub used: usize,
    pub limit: usize,
}

/// A limit that a job would pass.
pub(crate) struct Excess {
    scope: Scope,
    /// The sequence number and GPUs of the job that room is kept for, if that is why.
    kept: Option<(u64, usize)>,
}

/// The limits as they stand during one step.
pub(crate) struct Limits<'a> {
    cluster: &'a Cluster,
    firsts: RefCell<FxHashMap<Scope, Option<Job<'static>>>>,
}

impl<'a> Limits<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, firsts: RefCell::default() }
    }

    /// The limits on a job, innermost first.
    pub fn scopes(&self, job: &Job) -> impl Iterator<Item = Scope> + use<'a> {
        let shares = &self.cluster.shares;
        let leaf = &shares[job.queue];
        let of_user = |limit| Scope {
            queue: job.queue,
            user: Some(job.user.clone()),
            used: leaf.used_by(job.user),
            limit,
        };
        let of_queue = |&queue: &QueueId| Scope {
            queue,
            user: None,
            used: shares[queue].used(),
            limit: shares[queue].status.maximum,
        };
        let limited = leaf.path.iter().rev().filter(|&&queue| shares[queue].is_limited);
        leaf.status.user_limit.map(of_user).into_iter().chain(limited.map(of_queue))
    }

    pub fn covers(&self, scope: &Scope, job: &Job) -> bool {
        self.cluster.shares[job.queue].path.contains(&scope.queue)
            && scope.user.as_ref().is_none_or(|user| user == job.user)
    }

    pub fn check(&self, job: &Job, backfills: bool) -> Result<(), Excess> {
        if let Some(scope) = self.scopes(job).find(|scope| scope.used + job.gpus > scope.limit) {
            return Err(Excess { scope, kept: None });
        }
        let holder =
            self.cluster.claims.reservation.as_ref().map(|reservation| reservation.sequence);
        let is_tight =
            |scope: &Scope| scope.used + job.gpus + self.cluster.line.most_gpus() > scope.limit;
        for scope in
            self.scopes(job).filter(|scope| is_tight(scope) && holder != Some(job.sequence()))
        {
            if let Some(first) = self.first_in(&scope)
                && self.cluster.is_ahead(&first, job)
                && scope.used + job.gpus + first.gpus > scope.limit
                && !(backfills && holder == Some(first.sequence()))
            {
                return Err(Excess { scope, kept: Some((first.sequence(), first.gpus)) });
            }
        }
        Ok(())
    }

    /// For one with a promise: whether it stays within its limits beside what is held now.
    pub fn has_room_for_held(&self, allocation: &Allocation) -> bool {
        let shares = &self.cluster.shares;
        let job = Job::of(allocation, shares);
        let promised = || {
            self.cluster
                .claims
                .promises
                .keys()
                .map(|&other| Job::of(self.cluster.live(other), shares))
        };
        self.scopes(&job).all(|scope| {
            let promised: usize =
                promised().filter(|other| self.covers(&scope, other)).map(|other| other.gpus).sum();
            scope.used - promised + job.gpus <= scope.limit
        })
    }

    /// Why a job is over a limit even with nothing else running.
    pub fn never(&self, job: &Job) -> Option<String> {
        let scope = self.scopes(job).find(|scope| job.gpus > scope.limit)?;
        Some(format!(
            "it asks for {}, and {} may have {}",
            counted(job.gpus, "GPU"),
            self.name(&scope),
            scope.limit
        ))
    }

    pub fn describe(&self, Excess { scope, kept }: &Excess, job: &Job) -> String {
        let kept = kept.map(|(sequence, gpus)| {
            format!(
                ", and {gpus} are kept for allocation {}, which is ahead",
                self.cluster.live(sequence).id
            )
        });
        let (name, wanted) = (self.name(scope), counted(job.gpus, "GPU"));
        format!(
            "it asks for {wanted}; {name} has {} of at most {}{}",
            scope.used,
            scope.limit,
            kept.unwrap_or_default()
        )
    }

    fn name(&self, scope: &Scope) -> String {
        let queue = &self.cluster.shares[scope.queue].status.name;
        match &scope.user {
            None => format!("queue {queue}"),
            Some(Some(user)) => format!("user {user} in queue {queue}"),
            Some(None) => format!("the unnamed user in queue {queue}"),
        }
    }

    /// The first in line under a limit that no inner limit holds back.
    fn first_in(&self, scope: &Scope) -> Option<Job<'static>> {
        let cluster = self.cluster;
        let is_held_back = |job: &Job| {
            self.scopes(job).any(|other| job.gpus > other.limit)
                || self
                    .scopes(job)
                    .take_while(|inner| inner != scope)
                    .any(|inner| inner.used + job.gpus > inner.limit)
        };
        *self.firsts.borrow_mut().entry(scope.clone()).or_insert_with(|| {
            cluster.first_waiting(|job| self.covers(scope, job) && !is_held_back(job)).map(
                |(Job { queue, gpus, turn, max_run_seconds, .. }, _)| Job {
                    queue,
                    user: &None,
                    gpus,
                    turn,
                    max_run_seconds,
                },
            )
        })
    }
}
