//! What is due when: the ends of leases, run limits, notices and hold-outs, and agents' reports.

use std::collections::BTreeSet;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::model::{Allocation, NodeName, State};

/// What a timer ends. Of several timers that are due for one allocation, the first in this order
/// fires.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TimerKind {
    Notice,
    RunLimit,
    Lease,
    HoldOut,
}

/// One timer of an allocation. Timers sort by their deadline.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Timer {
    deadline: Duration,
    /// The allocation's sequence number.
    pub sequence: u64,
    pub kind: TimerKind,
}

#[derive(Debug, Default)]
pub(super) struct Timers {
    of_allocations: BTreeSet<Timer>,
    /// By sequence number. Unlike its other deadlines, this one is not in an allocation's record.
    lease_ends: FxHashMap<u64, Duration>,
    /// When each agent counts as silent, soonest first.
    of_agents: BTreeSet<(Duration, NodeName)>,
    agent_deadlines: FxHashMap<NodeName, Duration>,
}

impl Timers {
    pub fn next_deadline(&self) -> Option<Duration> {
        let of_allocation = self.of_allocations.first().map(|timer| timer.deadline);
        let of_agent = self.of_agents.first().map(|&(deadline, _)| deadline);
        of_allocation.into_iter().chain(of_agent).min()
    }

    /// The nodes whose agents are overdue.
    pub fn overdue_agents(&self, now: Duration) -> impl Iterator<Item = &NodeName> {
        let overdue = self.of_agents.iter().take_while(move |&&(deadline, _)| deadline <= now);
        overdue.map(|(_, name)| name)
    }

    /// Sets when a node's agent counts as silent; `None` is never.
    pub fn set_agent_deadline(&mut self, name: &NodeName, deadline: Option<Duration>) {
        if let Some(old) = self.agent_deadlines.remove(name) {
            self.of_agents.remove(&(old, name.clone()));
        }
        if let Some(deadline) = deadline {
            self.agent_deadlines.insert(name.clone(), deadline);
            self.of_agents.insert((deadline, name.clone()));
        }
    }

    /// The timers that fire: at most one for each allocation, oldest allocation first.
    pub fn due(&self, now: Duration) -> Vec<Timer> {
        let due = self.of_allocations.iter().take_while(|timer| timer.deadline <= now);
        let mut due: Vec<Timer> = due.copied().collect();
        due.sort_unstable_by_key(|timer| (timer.sequence, timer.kind));
        due.dedup_by_key(|timer| timer.sequence);
        due
    }

    /// Starts the timers that follow from an allocation's record. Only a granted one keeps its
    /// lease.
    pub fn start(&mut self, allocation: &Allocation) {
        self.of_allocations.extend(timers_in_record(allocation));
        if allocation.state != State::Granted {
            self.set_lease_end(allocation.sequence, None);
        }
    }

    /// Stops all of an allocation's timers but its lease, which outlasts a change such as a notice.
    pub fn stop(&mut self, allocation: &Allocation) {
        for timer in timers_in_record(allocation) {
            self.of_allocations.remove(&timer);
        }
    }

    /// Sets when an allocation's lease ends; `None` is never.
    pub fn set_lease_end(&mut self, sequence: u64, end: Option<Duration>) {
        let kind = TimerKind::Lease;
        if let Some(deadline) = self.lease_ends.remove(&sequence) {
            self.of_allocations.remove(&Timer { deadline, sequence, kind });
        }
        if let Some(deadline) = end {
            self.lease_ends.insert(sequence, deadline);
            self.of_allocations.insert(Timer { deadline, sequence, kind });
        }
    }
}

fn timers_in_record(allocation: &Allocation) -> impl Iterator<Item = Timer> {
    let timer = |kind, deadline: Option<Duration>| {
        Some(Timer { deadline: deadline?, sequence: allocation.sequence, kind })
    };
    let timers = match allocation.state {
        State::Queued => [timer(TimerKind::HoldOut, allocation.hold_out_end()), None],
        State::Granted => [
            timer(TimerKind::RunLimit, allocation.run_end()),
            timer(TimerKind::Notice, allocation.notice_end()),
        ],
        State::Expired | State::Preempted | State::Released => [None, None],
    };
    timers.into_iter().flatten()
}
