//! The head of the line keeps nodes for itself, so that small jobs cannot starve it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::claims::Reservation;
use super::line::Kind;
use super::{Job, Limits, Step};
use crate::cluster::Cluster;
use crate::cluster::placing::{Ask, Basis, Need, NodeId, Route, View};

/// How many domains of a level are tried for a gang's reservation or victims.
const MAX_TRIED_AREAS: usize = 8;

/// Nodes for an ask, with their containers.
pub(super) type Picks = Vec<(NodeId, usize)>;

impl Cluster {
    pub(in crate::cluster) fn holder(&self) -> Option<Job<'_>> {
        Some(Job::of(self.live(self.claims.reservation.as_ref()?.sequence), &self.shares))
    }

    /// When the holder starts at the latest, if the limits of those in its way tell.
    pub(in crate::cluster) fn reserved_start(&self) -> Option<Duration> {
        let mut nodes = self.claims.reservation.as_ref()?.nodes.values();
        nodes.try_fold(Duration::ZERO, |latest, &(_, ready)| Some(latest.max(ready?)))
    }

    /// How long a job may run on reserved GPUs without delaying their holder.
    pub(in crate::cluster) fn backfill_window(&self, now: Duration) -> Option<Duration> {
        self.reserved_start()?.checked_sub(now)
    }

    /// Shares shift with every grant, so being ahead is not enough to take reserved GPUs: that
    /// takes a higher priority in the holder's queue, or a guarantee against a holder that borrows.
    pub(in crate::cluster) fn outranks(&self, job: &Job, holder: &Job) -> bool {
        if job.queue == holder.queue {
            return job.priority() > holder.priority();
        }
        let is_owed = |job: &Job| self.shares.is_owed(job.queue, job.gpus);
        is_owed(job) && !is_owed(holder)
    }

    /// The first in line that is wanted, and that the open nodes could hold.
    pub(super) fn first_waiting(
        &self,
        is_wanted: impl Fn(&Job) -> bool,
    ) -> Option<(Job<'_>, &Kind)> {
        let mut first: Option<(Job, &Kind)> = None;
        for kind in self.line.kinds() {
            for job in kind.groups().iter().map(|group| group.first()) {
                if first.is_none_or(|(first, _)| self.is_ahead(&job, &first))
                    && is_wanted(&job)
                    && kind.can_ever_fit(&self.inventory)
                {
                    first = Some((job, kind));
                }
            }
        }
        first
    }

    /// Gives the reservation to the one that should have it, unless `next` is granted before that one.
    pub(super) fn move_reservation(&self, limits: &Limits, next: Option<&Job>) -> Option<Step> {
        let holder = self.holder();
        if let Some(holder) = &holder {
            if limits.check(holder, false).is_err() {
                return Some(Step::Reserve(None));
            }
            let may_outrank = |(queue, turns): (usize, &std::collections::BTreeSet<_>)| match queue
                == holder.queue
            {
                true => turns
                    .first()
                    .is_some_and(|&(Reverse(priority), _)| priority > holder.priority()),
                false => {
                    self.shares.is_owed(queue, 1) && !self.shares.is_owed(holder.queue, holder.gpus)
                }
            };
            self.line.queues().find(|&queue| may_outrank(queue))?;
        }
        let (head, kind) = self.first_waiting(|job| {
            next.is_none_or(|next| self.is_ahead(job, next))
                && !limits.is_shut(job.queue)
                && // Outranking alone can go round in a circle.
holder.is_none_or(|holder| self.outranks(job, &holder) && self.is_ahead(job, &holder))
                && limits.check(job, false).is_ok()
        })?;
        let ask = kind.ask(&self.inventory);
        let (need, picks) = self.soonest_nodes(&ask)?;
        let nodes = BTreeMap::from_iter(
            picks.into_iter().map(|(node, containers)| (node, (containers, None))),
        );
        Some(Step::Reserve(Some(Reservation { sequence: head.sequence(), need, nodes })))
    }

    /// At the tightest level that could hold the ask, the nodes that are free soonest.
    fn soonest_nodes(&self, ask: &Ask) -> Option<(Need, Picks)> {
        self.inventory.routes(ask).into_iter().find_map(|routes| {
            let candidates = routes.into_iter().filter_map(|route| {
                let view = self.inventory.view(ask, &route.need, Basis::Soonest);
                let pick = |vertex| {
                    let (mut wanted, mut picks, mut last) = (ask.containers, Vec::new(), (0, 0));
                    for (node, room, cell) in view.ranked_below(vertex) {
                        picks.push((node, room.min(wanted)));
                        (wanted, last) = (
                            wanted.saturating_sub(room),
                            (cell.first, last.1 + u64::from(cell.second)),
                        );
                        if wanted == 0 {
                            return Some((last, picks));
                        }
                    }
                    None
                };
                let (rank, picks) = self
                    .promising_vertices(ask, &route, &view)
                    .into_iter()
                    .filter_map(pick)
                    .min()?;
                Some((rank, route.need, picks))
            });
            candidates.min_by_key(|(rank, ..)| *rank).map(|(_, need, picks)| (need, picks))
        })
    }

    /// The vertices below which a route is worth trying: those with the most free GPUs.
    pub(super) fn promising_vertices(&self, ask: &Ask, route: &Route, view: &View) -> Vec<usize> {
        let Some(tier) = route.tier else { return vec![View::WHOLE] };
        let mut areas = Vec::from_iter(self.inventory.roomy_areas(view, tier, ask.containers));
        areas.sort_by_key(|area| (Reverse(area.free_gpus()), view.best_rank_below(area.vertex)));
        areas.iter().take(MAX_TRIED_AREAS).map(|area| area.vertex).collect()
    }
}
