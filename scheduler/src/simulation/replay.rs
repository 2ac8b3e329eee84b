//! The event loop: submissions, ends and the core's own deadlines, in order of time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use tightknit_topology::{Domains, Weights};

use super::baselines::Baseline;
use super::outcome::{History, Sample, Waits, ratio};
use super::{Fleet, Jobs, Outcome, Rule};
use crate::Request;
use crate::cluster::{
    Allocation, AllocationId, AllocationSpec, Cluster, Command, Event, NodeName, Queues, State,
    by_node,
};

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

struct Run<'a> {
    simulation: &'a Simulation<'a>,
    rule: Rule,
    cluster: Cluster,
    /// The position in the trace of each live allocation.
    jobs: FxHashMap<AllocationId, usize>,
    submissions: usize,
    ends: BinaryHeap<Reverse<(Duration, u64, AllocationId)>>,
    now: Duration,
    state: Sample,
    history: History,
    /// For each job, once it has been granted.
    waits: Vec<Option<f64>>,
    first_refusal: Option<String>,
    preemptions: usize,
    multi_gpu_jobs: usize,
    worse_jobs: usize,
    cost_ratios: f64,
    /// The GPUs in use on each node, as last counted.
    held: FxHashMap<NodeName, usize>,
    /// The live allocations that have been granted.
    started: FxHashSet<AllocationId>,
}

impl<'a> Simulation<'a> {
    /// With one queue and the default weights.
    pub fn new(fleet: &'a Fleet, jobs: &'a Jobs) -> Self {
        Self { fleet, jobs, domains: None, queues: None, weights: None, hold_out_seconds: None }
    }

    /// Runs all jobs under one rule. `progress` hears how many have been submitted.
    pub fn run(&self, rule: Rule, mut progress: impl FnMut(usize)) -> Outcome {
        let mut run = Run::new(self, rule);
        let mut arrivals = self.jobs.jobs.iter().enumerate().peekable();
        loop {
            let end = run.ends.peek().map(|Reverse((end, ..))| *end);
            let arrival = arrivals.peek().map(|(_, job)| job.submit);
            let Some(next) =
                [end, run.cluster.poll_deadline(), arrival].into_iter().flatten().min()
            else {
                break;
            };
            run.now = run.now.max(next);
            if end == Some(next)
                && let Some(Reverse((.., id))) = run.ends.pop()
            {
                run.release(id);
            } else if run.cluster.poll_deadline() == Some(next) {
                run.send(Command::Tick);
            } else if let Some((job, _)) = arrivals.next() {
                run.submit(job);
                progress(job + 1);
            }
        }
        run.outcome()
    }
}

impl<'a> Run<'a> {
    fn new(simulation: &'a Simulation<'a>, rule: Rule) -> Self {
        let Simulation { fleet, jobs, .. } = simulation;
        let mut cluster = Cluster::new(simulation.weights.clone());
        cluster.chooser = (rule != Rule::Tightknit).then(|| Box::new(Baseline::new(rule)) as _);
        // Nodes of one model share a topology, UUIDs and all, which registering would refuse.
        fleet.nodes.iter().for_each(|(name, topology)| {
            cluster.apply(Event::Node(name.clone(), Arc::clone(topology)))
        });
        let mut run = Self {
            simulation,
            rule,
            cluster,
            jobs: FxHashMap::default(),
            submissions: 0,
            ends: BinaryHeap::new(),
            now: Duration::ZERO,
            state: Sample::default(),
            history: History(vec![Sample::default()]),
            waits: vec![None; jobs.jobs.len()],
            first_refusal: None,
            preemptions: 0,
            multi_gpu_jobs: 0,
            worse_jobs: 0,
            cost_ratios: 0.0,
            held: FxHashMap::default(),
            started: FxHashSet::default(),
        };
        run.send(Command::SetDomains(simulation.domains.clone().or(fleet.domains.clone())));
        run.send(Command::SetQueues(simulation.queues.clone().unwrap_or_default()));

        run
    }

    fn submit(&mut self, position: usize) {
        let job = &self.simulation.jobs.jobs[position];
        let wait = job.run.is_some();
        let demand = AllocationSpec {
            wait,
            queue: job.demand.queue.clone().filter(|_| self.simulation.queues.is_some()),
            hold_out_seconds: self
                .simulation
                .hold_out_seconds
                .filter(|_| wait && self.rule == Rule::Tightknit),
            ..job.demand.clone()
        };
        let id = AllocationId::from(self.submissions.to_string());
        self.submissions += 1;
        self.jobs.insert(id.clone(), position);
        self.send(Command::Allocate(id, demand));
    }

    /// Gives the job's position, unless it has been released before.
    fn release(&mut self, id: AllocationId) -> Option<usize> {
        let position = self.jobs.remove(&id)?;
        self.started.remove(&id);
        self.send(Command::Release(id));
        Some(position)
    }

    fn send(&mut self, command: Command) {
        let (mut changed, mut nodes) = (Vec::new(), Vec::new());
        let mut note_nodes = |allocation: &Allocation| {
            nodes.extend(by_node(&allocation.containers).map(|(name, _)| name.clone()))
        };
        if let Command::Release(id) = &command {
            self.cluster.allocation(id).into_iter().for_each(&mut note_nodes);
        }
        let outcome = self.cluster.handle(command, self.now, |_, event| {
            if let Event::Allocation(allocation) = event {
                changed.push((allocation.id.clone(), allocation.state));
                note_nodes(allocation);
            }
        });
        if let Err(refusal) = outcome {
            self.first_refusal.get_or_insert_with(|| refusal.to_string());
        }
        nodes.into_iter().for_each(|name| self.count_node(name));
        self.state.waiting_jobs = self
            .cluster
            .queues()
            .filter(|queue| queue.is_leaf)
            .map(|queue| queue.waiting as f64)
            .sum();
        if !changed.is_empty() || !self.simulation.jobs.are_timed() {
            self.history.0.push(Sample { seconds: self.now.as_secs_f64(), ..self.state });
        }
        for (id, state) in changed {
            match state {
                State::Granted => self.count_grant(&id),
                State::Preempted => {
                    self.preemptions += 1;
                    self.release(id).into_iter().for_each(|position| self.submit(position));
                }
                State::Expired => _ = self.release(id),
                _ => {}
            }
        }
    }

    fn count_node(&mut self, name: NodeName) {
        let Some(node) = self.cluster.inventory.get(&name) else { return };
        let (usable, held) = (node.solver.usable_gpus().len(), node.held.len());
        let stranded = |held: usize| if held == 0 { 0.0 } else { (usable - held) as f64 };
        let before = self.held.insert(name, held).unwrap_or(0);
        self.state.busy_gpus += held as f64 - before as f64;
        self.state.stranded_gpus += stranded(held) - stranded(before);
    }

    fn count_grant(&mut self, id: &AllocationId) {
        let (Some(allocation), Some(&position)) = (self.cluster.allocation(id), self.jobs.get(id))
        else {
            return;
        };
        // A notice, given or withdrawn, also leaves it granted.
        if !self.started.insert(id.clone()) {
            return;
        }
        let job = &self.simulation.jobs.jobs[position];
        self.waits[position]
            .get_or_insert(job.run.map_or(0.0, |_| (self.now - job.submit).as_secs_f64()));
        self.ends.extend(
            job.run.map(|run| {
                Reverse((self.now.saturating_add(run), allocation.sequence, id.clone()))
            }),
        );
        if let Some(grounds) = allocation.grounds.as_ref().filter(|_| job.demand.total_gpus() > 1) {
            self.multi_gpu_jobs += 1;
            self.worse_jobs += usize::from(self.is_worse_than_ideal(allocation));
            self.cost_ratios += if grounds.ideal_cost == 0 {
                1.0
            } else {
                grounds.cost as f64 / grounds.ideal_cost as f64
            };
        }
    }

    fn is_worse_than_ideal(&self, allocation: &Allocation) -> bool {
        by_node(&allocation.containers).any(|(name, gpus)| {
            self.cluster.solver(name).is_some_and(|solver| {
                solver
                    .place(&Request::new(gpus.len(), solver.gpus()))
                    .is_ok_and(|ideal| ideal.cost < solver.cost(gpus))
            })
        })
    }

    fn outcome(self) -> Outcome {
        let (jobs, history) = (&self.simulation.jobs.jobs, &self.history);
        let (gpus, is_timed) =
            (self.cluster.usable_gpus() as f64, self.simulation.jobs.are_timed());
        let makespan_seconds = if is_timed { history.end() } else { 0.0 };
        let last_submit = jobs.last().map_or(0.0, |job| job.submit.as_secs_f64());
        let whole = history.mean(0.0, makespan_seconds);
        let loaded =
            if is_timed && last_submit > 0.0 { history.mean(0.0, last_submit) } else { whole };
        let mut by_gpus = BTreeMap::<usize, Vec<f64>>::new();
        for (job, wait) in jobs.iter().zip(&self.waits) {
            wait.inspect(|&wait| by_gpus.entry(job.demand.total_gpus()).or_default().push(wait));
        }
        let waits = Vec::from_iter(self.waits.iter().flatten().copied());
        Outcome {
            policy: self.rule,
            placed: waits.len(),
            not_placed: jobs.len() - waits.len(),
            first_refusal: self.first_refusal,
            preemptions: self.preemptions,
            utilisation: ratio(whole.busy_gpus, gpus),
            utilisation_under_load: ratio(loaded.busy_gpus, gpus),
            fragmentation: ratio(whole.stranded_gpus, gpus - whole.busy_gpus).min(1.0),
            multi_gpu_jobs: self.multi_gpu_jobs,
            worse_than_ideal: ratio(self.worse_jobs as f64, self.multi_gpu_jobs as f64),
            cost_over_ideal: if self.multi_gpu_jobs == 0 {
                1.0
            } else {
                self.cost_ratios / self.multi_gpu_jobs as f64
            },
            wait_seconds: Waits::of(waits),
            wait_seconds_by_gpus: by_gpus
                .into_iter()
                .map(|(gpus, waits)| (gpus, Waits::of(waits)))
                .collect(),
            makespan_seconds,
            timeline: history.timeline(),
        }
    }
}
