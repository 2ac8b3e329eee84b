//! What is due when: the ends of leases, run limits, notices and hold-outs, and agents' reports.

use std::collections::BTreeSet;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{Allocation, NodeName, State};

/// Of several that are due for one allocation, the first in this order counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Notice,
    RunLimit,
    Lease,
    HoldOut,
}

/// Allocations go by their sequence numbers here.
#[derive(Debug, Default)]
pub(super) struct Timers {
    due: BTreeSet<(Duration, u64, Timer)>,
    lease_ends: FxHashMap<u64, Duration>,
    agents_due: BTreeSet<(Duration, NodeName)>,
    agent_ends: FxHashMap<NodeName, Duration>,
}

impl Timers {
    pub fn next(&self) -> Option<Duration> {
        let agent = self.agents_due.first().map(|&(time, _)| time);
        self.due.first().map(|&(time, ..)| time).into_iter().chain(agent).min()
    }

    pub fn agents_due_at(&self, now: Duration) -> impl Iterator<Item = &NodeName> {
        self.agents_due.iter().take_while(move |&&(time, _)| time <= now).map(|(_, name)| name)
    }

    pub fn set_agent(&mut self, name: &NodeName, end: Option<Duration>) {
        if let Some(old) = self.agent_ends.remove(name) {
            self.agents_due.remove(&(old, name.clone()));
        }
        self.agent_ends.extend(end.map(|end| (name.clone(), end)));
        self.agents_due.extend(end.map(|end| (end, name.clone())));
    }

    pub fn due_at(&self, now: Duration) -> Vec<(u64, Timer)> {
        let due = self.due.iter().take_while(|&&(time, ..)| time <= now);
        let mut due = Vec::from_iter(due.map(|&(_, sequence, timer)| (sequence, timer)));
        due.sort_unstable();
        due.dedup_by_key(|&mut (sequence, _)| sequence);
        due
    }

    pub fn start(&mut self, allocation: &Allocation) {
        self.due.extend(timers_of(allocation));
        if allocation.state != State::Granted {
            self.set_lease(allocation.sequence, None);
        }
    }

    /// Stops all but its lease, which outlasts a change such as a notice.
    pub fn stop(&mut self, allocation: &Allocation) {
        for timer in timers_of(allocation) {
            self.due.remove(&timer);
        }
    }

    pub fn set_lease(&mut self, sequence: u64, end: Option<Duration>) {
        if let Some(old) = self.lease_ends.remove(&sequence) {
            self.due.remove(&(old, sequence, Timer::Lease));
        }
        self.lease_ends.extend(end.map(|end| (sequence, end)));
        self.due.extend(end.map(|end| (end, sequence, Timer::Lease)));
    }
}

fn timers_of(allocation: &Allocation) -> impl Iterator<Item = (Duration, u64, Timer)> {
    let notice_end = allocation.notice.as_ref().map(|notice| Duration::from_millis(notice.due_ms));
    let timers = match allocation.state {
        State::Queued => [(allocation.hold_out_end(), Timer::HoldOut), (None, Timer::HoldOut)],
        State::Granted => [(allocation.run_end(), Timer::RunLimit), (notice_end, Timer::Notice)],
        _ => [(None, Timer::HoldOut); 2],
    };
    timers.into_iter().filter_map(|(time, timer)| Some((time?, allocation.sequence, timer)))
}
