//! The maximum of each queue and user. Under each, room is kept for the first in line, so that
//! small jobs cannot hold a large one at the limit for ever.

use std::cell::{OnceCell, RefCell};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Job;
use crate::cluster::names::counted;
use crate::cluster::queues::{QueueId, User};
use crate::cluster::{Allocation, Cluster};

/// Those whom one limit counts together: a queue, or one user in it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Scope<'a> {
    queue: QueueId,
    user: Option<&'a User>,
    pub used: usize,
    pub limit: usize,
}

/// A limit that a job would pass.
pub(crate) struct Excess<'a> {
    scope: Scope<'a>,
    /// The sequence number and GPUs of the job that room is kept for, if that is why.
    kept: Option<(u64, usize)>,
}

/// The first in line under each queue's limit, for as long as nothing in that queue changes.
#[derive(Debug, Default)]
pub(crate) struct Firsts(RefCell<FxHashMap<QueueId, (Versions, Option<Job<'static>>)>>);

/// Of the queue, and of the inventory.
type Versions = (u64, u64);

/// The limits as they stand during one step.
pub(crate) struct Limits<'a> {
    cluster: &'a Cluster,
    firsts_of_users: RefCell<FxHashMap<(QueueId, User), Option<Job<'static>>>>,
    shut_queues: OnceCell<SmallVec<[QueueId; 16]>>,
}

impl<'a> Limits<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, firsts_of_users: RefCell::default(), shut_queues: OnceCell::new() }
    }

    /// The limits on a job, innermost first.
    pub fn scopes<'b>(&self, job: &Job<'b>) -> impl Iterator<Item = Scope<'b>> + use<'a, 'b> {
        let (cluster, leaf) = (self.cluster, &self.cluster.shares[job.queue]);
        let of_user = |limit| Scope {
            queue: job.queue,
            user: Some(job.user),
            used: leaf.used_by(job.user),
            limit,
        };
        let of_queues = leaf.limited.iter().map(move |&queue| scope_of(cluster, queue));
        leaf.status.user_limit.map(of_user).into_iter().chain(of_queues)
    }

    pub fn covers(&self, scope: &Scope, job: &Job) -> bool {
        self.cluster.shares[job.queue].path.contains(&scope.queue)
            && scope.user.is_none_or(|user| user == job.user)
    }

    pub fn check<'b>(&self, job: &Job<'b>, backfills: bool) -> Result<(), Excess<'b>> {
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
                && scope.used + job.gpus + first.gpus > scope.limit
                && self.cluster.is_ahead(&first, job)
                && !self.cluster.outranks(job, &first)
                && !(backfills && holder == Some(first.sequence()))
            {
                return Err(Excess { scope, kept: Some((first.sequence(), first.gpus)) });
            }
        }
        Ok(())
    }

    /// A quick check for a queue in which all wait behind one that is itself over a limit. The
    /// holder of the reservation may pass all the same.
    pub fn is_shut(&self, queue: QueueId) -> bool {
        let (line, shares) = (&self.cluster.line, &self.cluster.shares);
        let find = || {
            let mut last = None;
            let mut shuts = |around: QueueId, queue: QueueId| {
                let scope = scope_of(self.cluster, around);
                let is_over = |gpus| scope.used + gpus > scope.limit;
                let mut first = || {
                    let known = last.filter(|&(known, _)| known == around);
                    last.insert(known.unwrap_or_else(|| (around, self.first_in(&scope)))).1
                };
                let blocks = |first: Job| {
                    is_over(first.gpus)
                        && (!shares.is_owed(queue, 1) || shares.is_owed(first.queue, first.gpus))
                };
                is_over(1) || is_over(line.most_gpus()) && first().is_some_and(blocks)
            };
            let waiting = line.queues().map(|(queue, _)| queue);
            waiting
                .filter(|&queue| shares[queue].limited.iter().any(|&around| shuts(around, queue)))
                .collect()
        };
        self.shut_queues.get_or_init(find).binary_search(&queue).is_ok()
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
        match scope.user {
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
        let find = || {
            let first = cluster.first_waiting(|job| self.covers(scope, job) && !is_held_back(job));
            first.map(|(Job { queue, gpus, turn, max_run_seconds, .. }, _)| Job {
                queue,
                user: &None,
                gpus,
                turn,
                max_run_seconds,
            })
        };
        if let Some(user) = scope.user {
            return *self
                .firsts_of_users
                .borrow_mut()
                .entry((scope.queue, user.clone()))
                .or_insert_with(find);
        }
        let versions = (cluster.shares[scope.queue].version, cluster.inventory.version());
        let mut firsts = cluster.line.firsts.0.borrow_mut();
        let known = firsts.get(&scope.queue).copied().filter(|&(known, _)| known == versions);
        known.map_or_else(
            || firsts.entry(scope.queue).insert_entry((versions, find())).get().1,
            |(_, first)| first,
        )
    }
}

fn scope_of(cluster: &Cluster, queue: QueueId) -> Scope<'static> {
    let own = &cluster.shares[queue];
    Scope { queue, user: None, used: own.used(), limit: own.status.maximum }
}
