//! The event loop: submissions, ends and the core's own deadlines, in order of time.

mod tally;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use tightknit_topology::{Domains, Weights};

use super::baselines::Rule;
use super::outcome::Outcome;
use super::trace::{Fleet, FleetNode, Jobs};
use crate::cluster::{
    AllocationId, Cluster, Command, Event, NodeSettings, Queues, State, gpus_by_node,
};
use tally::Tally;

/// A cluster and its jobs.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Simulation<'a> {
    fleet: &'a Fleet,
    jobs: &'a Jobs,
    /// The domains, in place of the fleet's own racks.
    pub domains: Option<Arc<Domains>>,
    /// The queues. Without them, all jobs go to one.
    pub queues: Option<Arc<Queues>>,
    /// The weights by which every rule's sets are priced.
    pub weights: Option<Weights>,
    /// How long each job holds out for an ideal set, under our rule.
    pub hold_out_seconds: Option<u32>,
}

impl<'a> Simulation<'a> {
    /// A simulation with one queue and the default weights.
    pub fn new(fleet: &'a Fleet, jobs: &'a Jobs) -> Self {
        Self { fleet, jobs, domains: None, queues: None, weights: None, hold_out_seconds: None }
    }

    /// Runs all jobs under one rule. `progress` hears how many have been submitted.
    pub fn run(&self, rule: Rule, mut progress: impl FnMut(usize)) -> Outcome {
        let mut replay = Replay::new(self, rule);
        let mut submitted = 0;
        loop {
            let end = replay.ends.peek().map(|Reverse(end)| end.time);
            // A job that fills the cluster never ends, not even at its queue's run limit.
            let deadline = replay.cluster.poll_deadline().filter(|_| self.jobs.are_timed());
            let arrival = self.jobs.jobs.get(submitted).map(|job| job.submit);
            let Some(next) = [end, deadline, arrival].into_iter().flatten().min() else { break };
            replay.now = replay.now.max(next);

            // At one instant, jobs end first, then timers fire, and then jobs arrive.
            if end == Some(next) {
                replay.end_next_job();
            } else if deadline == Some(next) {
                replay.send(Command::Tick);
            } else {
                replay.submit(submitted);
                submitted += 1;
                progress(submitted);
            }
        }
        replay.tally.into_outcome(rule, self.jobs, replay.cluster.usable_gpus())
    }
}

/// One run of a simulation, under one rule.
struct Replay<'a> {
    simulation: &'a Simulation<'a>,
    rule: Rule,
    cluster: Cluster,
    now: Duration,
    live: FxHashMap<AllocationId, LiveJob>,
    /// How many allocations have been asked for. A preempted job asks again.
    submissions: usize,
    ends: BinaryHeap<Reverse<JobEnd>>,
    tally: Tally,
}

/// The job of an allocation that is not released.
struct LiveJob {
    /// The job's position in the trace.
    position: usize,
    has_started: bool,
}

/// When a running job is done. Of two ends at one time, the older allocation's comes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct JobEnd {
    time: Duration,
    sequence: u64,
    id: AllocationId,
}

impl<'a> Replay<'a> {
    fn new(simulation: &'a Simulation<'a>, rule: Rule) -> Self {
        let mut cluster = Cluster::new(simulation.weights.clone());
        rule.install(&mut cluster);
        // Nodes of one model share a topology, UUIDs and all, which a command would refuse.
        for FleetNode { name, topology, amounts } in &simulation.fleet.nodes {
            cluster.apply(Event::Node(name.clone(), Arc::clone(topology)));
            if !amounts.is_none() {
                let settings = NodeSettings { amounts: *amounts, ..NodeSettings::default() };
                cluster.apply(Event::NodeSettings(name.clone(), settings));
            }
        }
        let mut replay = Self {
            simulation,
            rule,
            cluster,
            now: Duration::ZERO,
            live: FxHashMap::default(),
            submissions: 0,
            ends: BinaryHeap::new(),
            tally: Tally::new(simulation.jobs),
        };
        let domains = simulation.domains.as_ref().or(simulation.fleet.domains.as_ref());
        replay.send(Command::SetDomains(domains.cloned()));
        replay.send(Command::SetQueues(simulation.queues.clone().unwrap_or_default()));
        replay
    }

    /// Submits the job at some position in the trace.
    fn submit(&mut self, position: usize) {
        let job = &self.simulation.jobs.jobs[position];
        let mut spec = job.spec.clone();
        spec.wait = job.run.is_some();
        let may_hold_out = spec.wait && self.rule == Rule::Tightknit;
        spec.hold_out_seconds = if may_hold_out { self.simulation.hold_out_seconds } else { None };
        if self.simulation.queues.is_none() {
            spec.queue = None;
        }

        let id = AllocationId::from(self.submissions.to_string());
        self.submissions += 1;
        self.live.insert(id.clone(), LiveJob { position, has_started: false });
        self.send(Command::Allocate(id, spec));
    }

    fn end_next_job(&mut self) {
        if let Some(Reverse(end)) = self.ends.pop() {
            self.release(end.id);
        }
    }

    /// Releases an allocation and returns its job; `None` if it has been released before.
    fn release(&mut self, id: AllocationId) -> Option<LiveJob> {
        let job = self.live.remove(&id)?;
        self.send(Command::Release(id));
        Some(job)
    }

    /// Has the core handle a command, and plays the users' part in what follows.
    fn send(&mut self, command: Command) {
        let mut new_states = Vec::new();
        let mut changed_nodes = Vec::new();
        let result = self.cluster.handle(command, self.now, |before, event| {
            let Event::Allocation(allocation) = event else { return };
            new_states.push((allocation.id.clone(), allocation.state));
            // A released allocation has no containers, so its old record tells where it was.
            let containers = match before.allocation(&allocation.id) {
                Some(old) if allocation.state == State::Released => &old.containers,
                _ => &allocation.containers,
            };
            changed_nodes.extend(gpus_by_node(containers).map(|(name, _)| name.clone()));
        });

        if let Err(refusal) = result {
            self.tally.count_refusal(&refusal);
        }
        for name in changed_nodes {
            self.tally.recount_node(&self.cluster, name);
        }
        if !new_states.is_empty() || !self.simulation.jobs.are_timed() {
            self.tally.take_sample(&self.cluster, self.now);
        }

        for (id, state) in new_states {
            match state {
                State::Granted => self.start(id),
                State::Preempted => {
                    self.tally.count_preemption();
                    if let Some(job) = self.release(id) {
                        self.submit(job.position);
                    }
                }
                State::Expired => {
                    self.release(id);
                }
                State::Queued | State::Released => {}
            }
        }
    }

    /// Starts the job of a granted allocation.
    fn start(&mut self, id: AllocationId) {
        let Some(allocation) = self.cluster.allocation(&id) else { return };
        let Some(live) = self.live.get_mut(&id) else { return };
        // A notice, given or withdrawn, also comes as a granted allocation.
        if live.has_started {
            return;
        }
        live.has_started = true;

        let job = &self.simulation.jobs.jobs[live.position];
        let mut waited = Duration::ZERO;
        if let Some(run) = job.run {
            waited = self.now - job.submit;
            let time = self.now.saturating_add(run);
            self.ends.push(Reverse(JobEnd { time, sequence: allocation.sequence, id }));
        }
        self.tally.count_wait(live.position, waited);
        self.tally.count_placement(&self.cluster, allocation);
    }
}
