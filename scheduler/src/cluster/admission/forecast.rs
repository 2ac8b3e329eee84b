//! When a pending allocation is expected to start. No decision depends on it.
//!
//! The forecast assumes that every allocation runs until its run limit, and that no new request
//! gets ahead. It gives the allocations ahead, one by one, the GPUs that come free soonest. That
//! work grows with the line, so it is done only near the front.

use std::collections::BTreeMap;
use std::time::Duration;

use super::entry::{PendingEntry, QueueKey};
use super::limits::Limits;
use super::view::AdmissionView;
use crate::cluster::model::{Allocation, Node, NodeId};
use crate::cluster::placement::{NodeCount, NodeQuery};
use crate::resources::Availability;

/// The last position in the pending queue that gets a forecast.
const MAX_POSITION: usize = 16;
/// The most containers that one forecast places.
const MAX_CONTAINERS: usize = 256;
/// The time at which a GPU comes free if nothing limits its holder.
const UNKNOWN: Duration = Duration::MAX;

impl<'a> AdmissionView<'a> {
    /// The expected start of a queued allocation at this `position`, if run limits tell it.
    pub fn expected_start(&self, allocation: &Allocation, position: usize) -> Option<Duration> {
        let start = if let Some(nomination) = self.plan.nominations.get(&allocation.sequence) {
            let victims = nomination.victims.iter().map(|&victim| self.allocations.live(victim));
            victims.filter_map(Allocation::notice_end).max()?
        } else if let Some(reservation) = self.plan.reservation_of(allocation.sequence) {
            reservation.start()?
        } else if position <= MAX_POSITION && self.inventory.has_known_ends() {
            self.forecast(allocation)?
        } else {
            return None;
        };
        // What should have ended by now is waiting for its release, which has no deadline.
        (self.now < start && start != UNKNOWN).then_some(start)
    }

    fn forecast(&self, allocation: &Allocation) -> Option<Duration> {
        // The forecast deals out whole GPUs, so it cannot tell when a slice or cores come free.
        if !allocation.spec.takes_whole_gpus() {
            return None;
        }
        let limits = Limits::new(self);
        let entry = self.entry_of(allocation);
        limits.check(&entry).ok()?;

        let mut ahead = self.entries_ahead_of(&entry);
        // A nominee has its GPUs set aside already, and one that is over a limit takes none.
        ahead.retain(|entry| {
            !self.plan.nominations.contains_key(&entry.sequence()) && limits.check(entry).is_ok()
        });
        let ahead = ahead.iter().map(|entry| self.allocation_of(entry));
        let containers: usize = ahead.clone().map(|earlier| earlier.spec.containers).sum();
        if containers + allocation.spec.containers > MAX_CONTAINERS {
            return None;
        }

        let mut forecast = Forecast { view: self, booked_until: BTreeMap::new() };
        for earlier in ahead {
            forecast.book(earlier);
        }
        forecast.book(allocation)
    }

    /// The pending allocations that are served before an entry, in order.
    fn entries_ahead_of(&self, entry: &PendingEntry) -> Vec<PendingEntry<'a>> {
        let mut ahead = Vec::new();
        for (_, line) in self.pending.lines() {
            let mut last: Option<QueueKey> = None;
            while let Some(key) = line.first_behind(last) {
                let next = self.entry_of(self.allocations.live(key.sequence()));
                if !self.is_ahead(&next, entry) {
                    break;
                }
                ahead.push(next);
                last = Some(key);
            }
        }
        ahead.sort_by(|one, other| self.order(one, other));
        ahead
    }
}

struct Forecast<'v, 'a> {
    view: &'v AdmissionView<'a>,
    /// When each GPU that the forecast has given away comes free again.
    booked_until: BTreeMap<NodeId, BTreeMap<usize, Duration>>,
}

/// The GPUs that an allocation could get, and when the last of them comes free.
struct Opening {
    start: Duration,
    gpus: Vec<(NodeId, usize)>,
}

impl Forecast<'_, '_> {
    /// Gives an allocation the GPUs that come free soonest, and returns its start.
    fn book(&mut self, allocation: &Allocation) -> Option<Duration> {
        let opening = self.openings(allocation).into_iter().min_by_key(|opening| opening.start)?;
        let run_time = match allocation.spec.max_run_seconds {
            Some(seconds) => Duration::from_secs(seconds.into()),
            None => UNKNOWN,
        };
        let end = opening.start.saturating_add(run_time);
        for (node, gpu) in opening.gpus {
            self.booked_until.entry(node).or_default().insert(gpu, end);
        }
        Some(opening.start)
    }

    /// The nodes that a reservation would take, and the alternatives to those that are booked.
    fn openings(&self, allocation: &Allocation) -> Vec<Opening> {
        let inventory = self.view.inventory;
        let query = self.view.query_of(allocation);
        let Some((node_query, counts)) = inventory.soonest_nodes(&query, &|_| true) else {
            return Vec::new();
        };
        let mut openings = Vec::from_iter(self.opening(&node_query, &counts));
        if !counts.iter().any(|count| self.booked_until.contains_key(&count.node)) {
            return openings;
        }

        if query.containers == 1 {
            for &node in self.booked_until.keys() {
                if node_query.could_use(&inventory[node]) {
                    openings
                        .extend(self.opening(&node_query, &[NodeCount { node, containers: 1 }]));
                }
            }
        }
        let is_unbooked = |node: &Node| {
            inventory.id(&node.name).is_some_and(|id| !self.booked_until.contains_key(&id))
        };
        if let Some((node_query, counts)) = inventory.soonest_nodes(&query, &is_unbooked) {
            openings.extend(self.opening(&node_query, &counts));
        }
        openings
    }

    fn opening(&self, query: &NodeQuery, counts: &[NodeCount]) -> Option<Opening> {
        let mut opening = Opening { start: self.view.now, gpus: Vec::new() };
        for &NodeCount { node: id, containers } in counts {
            let node = &self.view.inventory[id];
            let in_service = query.available_gpus(node, Availability::Eventually);
            // This time knows the conditions on links, but not what the forecast has booked.
            let ready = query.ready_time(node, containers).unwrap_or(UNKNOWN);
            opening.start = opening.start.max(ready);

            let eligible = (in_service - node.gpus.nominated).iter();
            let mut by_time = Vec::from_iter(eligible.map(|gpu| (self.free_time(id, gpu), gpu)));
            by_time.sort_unstable();
            for &(free_time, gpu) in by_time.get(..containers * query.gpus)? {
                opening.start = opening.start.max(free_time);
                opening.gpus.push((id, gpu));
            }
        }
        Some(opening)
    }

    fn free_time(&self, id: NodeId, gpu: usize) -> Duration {
        if let Some(&end) = self.booked_until.get(&id).and_then(|gpus| gpus.get(&gpu)) {
            return end;
        }
        let node = &self.view.inventory[id];
        let holders = node.holders.iter().filter(|holder| holder.booking.gpus.contains(gpu));
        match holders.map(|holder| holder.end.unwrap_or(UNKNOWN)).max() {
            Some(end) => end,
            None if node.gpus.with_tenant.contains(gpu) => UNKNOWN,
            None => Duration::ZERO,
        }
    }
}
