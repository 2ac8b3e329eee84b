//! What is due when: the ends of leases, run limits, notices and hold-outs, and agents' reports.

use std::collections::BTreeSet;
use std::hash::Hash;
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
    /// The deadlines that follow from allocations' records: notices, run limits and hold-outs.
    in_records: BTreeSet<Timer>,
    /// The sequence numbers of the allocations whose notice is running.
    under_notice: BTreeSet<u64>,
    /// When each lease ends, by its allocation's sequence number.
    leases: Deadlines<u64>,
    /// When each agent counts as silent.
    agents: Deadlines<NodeName>,
}

impl Timers {
    pub fn next_deadline(&self) -> Option<Duration> {
        let in_record = self.in_records.first().map(|timer| timer.deadline);
        [in_record, self.leases.soonest(), self.agents.soonest()].into_iter().flatten().min()
    }

    /// The nodes whose agents are overdue, the longest overdue first.
    pub fn overdue_agents(&self, now: Duration) -> impl Iterator<Item = &NodeName> {
        self.agents.due(now).map(|(_, name)| name)
    }

    /// Sets when a node's agent counts as silent; `None` is never.
    pub fn set_agent_deadline(&mut self, name: &NodeName, deadline: Option<Duration>) {
        self.agents.set(name, deadline);
    }

    /// The timers that fire: at most one for each allocation, oldest allocation first. If more
    /// than `limit` are due, only those with the earliest deadlines count.
    pub fn due(&self, now: Duration, limit: usize) -> Vec<Timer> {
        let in_records = self.in_records.iter().take_while(|timer| timer.deadline <= now);
        let mut due: Vec<Timer> = in_records.take(limit).copied().collect();
        for (deadline, &sequence) in self.leases.due(now).take(limit) {
            due.push(Timer { deadline, sequence, kind: TimerKind::Lease });
        }
        due.sort_unstable();
        due.truncate(limit);

        due.sort_unstable_by_key(|timer| (timer.sequence, timer.kind));
        due.dedup_by_key(|timer| timer.sequence);
        due
    }

    /// Starts the timers that follow from an allocation's record. Only a granted one keeps its
    /// lease.
    pub fn start(&mut self, allocation: &Allocation) {
        self.in_records.extend(timers_in_record(allocation));
        if allocation.state != State::Granted {
            self.set_lease_end(allocation.sequence, None);
        } else if allocation.notice.is_some() {
            self.under_notice.insert(allocation.sequence);
        }
    }

    /// Stops all of an allocation's timers but its lease, which outlasts a change such as a notice.
    pub fn stop(&mut self, allocation: &Allocation) {
        for timer in timers_in_record(allocation) {
            self.in_records.remove(&timer);
        }
        self.under_notice.remove(&allocation.sequence);
    }

    /// Sets when an allocation's lease ends; `None` is never.
    pub fn set_lease_end(&mut self, sequence: u64, end: Option<Duration>) {
        self.leases.set(&sequence, end);
    }

    /// Moves every lease's end and every agent's deadline on, in constant time.
    pub fn postpone(&mut self, pause: Duration) {
        self.leases.postpone(pause);
        self.agents.postpone(pause);
    }

    /// The sequence numbers of the allocations whose notice is running.
    pub fn under_notice(&self) -> impl Iterator<Item = u64> {
        self.under_notice.iter().copied()
    }

    /// The end of each lease, with its allocation's sequence number.
    pub fn lease_ends(&self) -> impl Iterator<Item = (Duration, &u64)> {
        self.leases.iter()
    }

    pub fn agent_deadlines(&self) -> impl Iterator<Item = (Duration, &NodeName)> {
        self.agents.iter()
    }
}

/// One deadline for each key. All of them can be postponed at once, because each is kept less the
/// sum of all pauses so far.
#[derive(Debug)]
struct Deadlines<K> {
    soonest_first: BTreeSet<(Duration, K)>,
    by_key: FxHashMap<K, Duration>,
    /// The sum of all pauses.
    paused: Duration,
}

impl<K> Default for Deadlines<K> {
    fn default() -> Self {
        Self {
            soonest_first: BTreeSet::new(),
            by_key: FxHashMap::default(),
            paused: Duration::ZERO,
        }
    }
}

impl<K: Clone + Ord + Hash> Deadlines<K> {
    fn set(&mut self, key: &K, deadline: Option<Duration>) {
        let new = deadline.map(|deadline| deadline.saturating_sub(self.paused));
        let old = match new {
            Some(new) => self.by_key.insert(key.clone(), new),
            None => self.by_key.remove(key),
        };
        if let Some(old) = old {
            self.soonest_first.remove(&(old, key.clone()));
        }
        if let Some(new) = new {
            self.soonest_first.insert((new, key.clone()));
        }
    }

    fn postpone(&mut self, pause: Duration) {
        self.paused = self.paused.saturating_add(pause);
    }

    /// The deadlines with their keys, soonest first.
    fn iter(&self) -> impl Iterator<Item = (Duration, &K)> {
        self.soonest_first.iter().map(|(kept, key)| (kept.saturating_add(self.paused), key))
    }

    fn soonest(&self) -> Option<Duration> {
        self.iter().next().map(|(deadline, _)| deadline)
    }

    fn due(&self, now: Duration) -> impl Iterator<Item = (Duration, &K)> {
        self.iter().take_while(move |&(deadline, _)| deadline <= now)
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
