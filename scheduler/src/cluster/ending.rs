//! How allocations end: by release, or as time passes.

use std::time::Duration;

use super::allocation::millis;
use super::apply::by_node;
use super::grant::lease;
use super::health::AGENT_TIMEOUT;
use super::serving::Step;
use super::timers::Timer;
use super::{Allocation, Cluster, Event, Notice, State};

/// How many released allocations are remembered, for repeated requests, and for how long.
const MAX_RELEASED: usize = 100_000;
const RELEASED_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);

impl Cluster {
    /// Releases live allocations. For each, up to two that ended long ago are forgotten.
    pub(super) fn released_and_forgotten<'a>(
        &self,
        allocations: impl IntoIterator<Item = &'a Allocation>,
        now: Duration,
    ) -> Vec<Event> {
        let last = self.released.last_key_value().map_or(0, |(&last, _)| last);
        let release = |(allocation, order): (&Allocation, u64)| {
            let mut demand = allocation.demand.clone();
            demand.drop_rooms();
            Event::Allocation(Allocation {
                id: allocation.id.clone(),
                demand,
                state: State::Released,
                containers: Vec::new(),
                release_sequence: Some(order),
                released_ms: Some(millis(now)),
                ended_as: Some(allocation.state)
                    .filter(|state| matches!(state, State::Expired | State::Preempted)),
                grounds: allocation.grounds.clone(),
                notice: None,
                ..*allocation
            })
        };
        let mut events = Vec::from_iter(allocations.into_iter().zip(last + 1..).map(release));
        let excess = (self.released.len() + events.len()).saturating_sub(MAX_RELEASED);
        let is_stale = |old: &Allocation| {
            old.released_ms < Some(millis(now.saturating_sub(RELEASED_LIFETIME)))
        };
        // The newest allocation stays, so that recovery finds the last sequence number.
        let oldest = self
            .released
            .values()
            .map(|id| &self.allocations[id])
            .filter(|old| old.sequence != self.last_sequence);
        let forgotten = oldest
            .take(2 * events.len())
            .enumerate()
            .take_while(|(at, old)| *at < excess || is_stale(old));
        events.extend(forgotten.map(|(_, old)| Event::Forgotten(old.id.clone())));
        events
    }

    pub(super) fn tick(&self, now: Duration) -> Vec<Event> {
        let due = self.timers.due_at(now);
        let ended = due
            .iter()
            .filter(|&&(_, timer)| timer != Timer::HoldOut)
            .map(|&(sequence, _)| self.live(sequence));
        let mut events = Vec::from_iter(self.hold_back_gpus_of(ended));
        let mut silent = self.timers.agents_due_at(now).collect::<std::collections::BTreeSet<_>>();
        for event in &mut events {
            if let Event::Health(name, health) = event {
                health.silent |= silent.remove(name);
            }
        }
        events.extend(silent.into_iter().filter_map(|name| self.fall_silent(name)));
        events.extend(due.iter().flat_map(|&(sequence, timer)| self.ring(sequence, timer)));
        events
    }

    /// Starts all that runs on a clock afresh, so that downtime counts against none.
    pub(super) fn resume(&self, now: Duration) -> Vec<Event> {
        let afresh = |allocation: &Allocation| {
            let notice = allocation
                .notice
                .as_ref()
                .map(|old| Notice::new(old.cause.clone(), old.grace_seconds, now));
            let noticed =
                notice.map(|notice| Event::Allocation(allocation.with_notice(Some(notice))));
            noticed.into_iter().chain(lease(allocation, now))
        };
        let granted = self.live_from(0).filter(|allocation| allocation.state == State::Granted);
        let nodes = self.inventory.by_name().values().map(|&id| &self.inventory[id]);
        let heard = nodes.filter(|node| node.health.agent.is_some() && !node.health.silent);
        let agents = heard
            .map(|node| Event::Heartbeat(node.name.clone(), now.saturating_add(AGENT_TIMEOUT)));
        granted.flat_map(afresh).chain(agents).collect()
    }

    fn ring(&self, sequence: u64, timer: Timer) -> Vec<Event> {
        let allocation = self.live(sequence);
        let ended = |state| Event::Allocation(Allocation { state, ..allocation.clone() });
        let is_reserved =
            |(node, _)| self.inventory.get(node).is_some_and(|node| !node.reserved.is_empty());
        match timer {
            Timer::HoldOut => vec![Step::StopHoldingOut(sequence).into()],
            Timer::Notice => vec![ended(State::Preempted)],
            // Its holder may never come back, so the head of the line had better wait elsewhere.
            Timer::Lease if by_node(allocation.held()).any(is_reserved) => {
                vec![ended(State::Expired), Step::Reserve(None).into()]
            }
            Timer::Lease | Timer::RunLimit => vec![ended(State::Expired)],
        }
    }
}
