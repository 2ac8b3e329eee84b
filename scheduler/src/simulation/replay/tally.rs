//! What a replay counts on its way, and the outcome that follows from it.

use std::collections::BTreeMap;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::Request;
use crate::cluster::{Allocation, Cluster, Node, NodeName, PlacementInfo, Refusal, gpus_by_node};
use crate::resources::MILLI;
use crate::simulation::baselines::Rule;
use crate::simulation::outcome::{History, Outcome, Sample, Waits, ratio};
use crate::simulation::trace::Jobs;

#[derive(Default)]
pub(super) struct Tally {
    history: History,
    /// What is allocated on each node, as last counted. These three are in thousandths of a GPU.
    allocated_by_node: FxHashMap<NodeName, usize>,
    busy: usize,
    stranded: usize,
    /// For each job that has been granted, by position: the seconds until its first grant.
    waits: Vec<Option<f64>>,
    first_refusal: Option<String>,
    preemptions: usize,
    multi_gpu_jobs: usize,
    /// The multi-GPU jobs whose set on some node is worse than that node's best.
    worse_than_ideal_jobs: usize,
    narrower_jobs: usize,
    wider_jobs: usize,
    narrower_or_wider_jobs: usize,
    /// Over the multi-GPU jobs: each one's cost, divided by its cost in an empty cluster.
    sum_of_cost_ratios: f64,
}

impl Tally {
    pub fn new(jobs: &Jobs) -> Self {
        let history = History(vec![Sample::default()]);
        Self { history, waits: vec![None; jobs.count()], ..Self::default() }
    }

    pub fn count_refusal(&mut self, refusal: &Refusal) {
        if self.first_refusal.is_none() {
            self.first_refusal = Some(refusal.to_string());
        }
    }

    pub fn count_preemption(&mut self) {
        self.preemptions += 1;
    }

    /// Follows a change to the allocations on a node.
    pub fn recount_node(&mut self, cluster: &Cluster, name: NodeName) {
        let Some(node) = cluster.inventory.get(&name) else { return };
        let usable = node.quota_gpus() * MILLI;
        let stranded = |allocated: usize| if allocated == 0 { 0 } else { usable - allocated };
        let after = allocated_milligpus(node);
        let before = self.allocated_by_node.insert(name, after).unwrap_or(0);
        self.busy = self.busy - before + after;
        self.stranded = self.stranded - stranded(before) + stranded(after);
    }

    pub fn take_sample(&mut self, cluster: &Cluster, now: Duration) {
        let leaves = cluster.queues().filter(|queue| queue.is_leaf);
        let waiting_jobs: usize = leaves.map(|queue| queue.waiting).sum();
        self.history.0.push(Sample {
            seconds: now.as_secs_f64(),
            busy_gpus: self.busy as f64 / MILLI as f64,
            stranded_gpus: self.stranded as f64 / MILLI as f64,
            waiting_jobs: waiting_jobs as f64,
        });
    }

    /// Counts how long the job at some position waited, unless it has been granted before.
    pub fn count_wait(&mut self, position: usize, waited: Duration) {
        self.waits[position].get_or_insert(waited.as_secs_f64());
    }

    /// Counts how good a grant is. That of a single GPU or of slices does not count.
    pub fn count_placement(&mut self, cluster: &Cluster, allocation: &Allocation) {
        let Some(placement) = &allocation.placement else { return };
        if !allocation.spec.takes_whole_gpus() || allocation.spec.total_gpus() <= 1 {
            return;
        }
        self.multi_gpu_jobs += 1;
        if is_worse_than_ideal(cluster, allocation) {
            self.worse_than_ideal_jobs += 1;
        }
        let is_narrower = has_narrower_bottleneck(placement);
        let is_wider = placement.level > placement.ideal_level;
        self.narrower_jobs += usize::from(is_narrower);
        self.wider_jobs += usize::from(is_wider);
        self.narrower_or_wider_jobs += usize::from(is_narrower || is_wider);
        self.sum_of_cost_ratios += match placement.ideal_cost {
            0 => 1.0,
            ideal_cost => placement.cost.value as f64 / ideal_cost as f64,
        };
    }

    /// The outcome of these jobs in a cluster of this many GPUs.
    pub fn into_outcome(self, rule: Rule, jobs: &Jobs, gpus: usize) -> Outcome {
        let gpus = gpus as f64;
        let makespan_seconds = if jobs.are_timed() { self.history.end() } else { 0.0 };
        let overall = if jobs.measured.is_empty() {
            self.history.mean(0.0, makespan_seconds)
        } else {
            // The last samples are those after each job.
            let after_each_job = &self.history.0[self.history.0.len() - jobs.count()..];
            Sample::mean_of(&after_each_job[jobs.measured.clone()])
        };
        let last_submission = jobs.jobs.last().map_or(0.0, |job| job.submit.as_secs_f64());
        let under_load = if jobs.are_timed() && last_submission > 0.0 {
            self.history.mean(0.0, last_submission)
        } else {
            overall
        };

        let mut waits = Vec::new();
        let mut waits_by_gpus = BTreeMap::<usize, Vec<f64>>::new();
        for (job, &wait) in jobs.jobs.iter().zip(&self.waits) {
            let Some(wait) = wait else { continue };
            waits.push(wait);
            waits_by_gpus.entry(job.spec.total_gpus()).or_default().push(wait);
        }
        let waits_by_gpus = waits_by_gpus.into_iter().map(|(gpus, waits)| (gpus, Waits::of(waits)));

        let cost_over_ideal = match self.multi_gpu_jobs {
            0 => 1.0,
            count => self.sum_of_cost_ratios / count as f64,
        };
        let share_of_multi_gpu = |jobs: usize| ratio(jobs as f64, self.multi_gpu_jobs as f64);
        Outcome {
            policy: rule,
            placed: waits.len(),
            not_placed: jobs.count() - waits.len(),
            first_refusal: self.first_refusal,
            preemptions: self.preemptions,
            utilisation: ratio(overall.busy_gpus, gpus),
            utilisation_under_load: ratio(under_load.busy_gpus, gpus),
            fragmentation: ratio(overall.stranded_gpus, gpus - overall.busy_gpus).min(1.0),
            multi_gpu_jobs: self.multi_gpu_jobs,
            worse_than_ideal: share_of_multi_gpu(self.worse_than_ideal_jobs),
            narrower_than_ideal: share_of_multi_gpu(self.narrower_jobs),
            wider_than_ideal: share_of_multi_gpu(self.wider_jobs),
            narrower_or_wider: share_of_multi_gpu(self.narrower_or_wider_jobs),
            cost_over_ideal,
            wait_seconds: Waits::of(waits),
            wait_seconds_by_gpus: waits_by_gpus.collect(),
            makespan_seconds,
            timeline: self.history.timeline(),
        }
    }
}

fn allocated_milligpus(node: &Node) -> usize {
    let parts = &node.parts;
    let whole =
        node.gpus.allocated - parts.booked.sliced_gpus() - parts.gpus_of(parts.instances.all);
    let fractions = parts.booked.fractions.iter().map(|&(_, share)| share);
    let instances = parts.booked.instances.iter().map(|position| parts.mig[position].share);
    whole.len() * MILLI + fractions.chain(instances).map(|share| share.thousandths()).sum::<usize>()
}

/// Whether a grant's worst node reaches fewer NICs than it would in an empty cluster. A grant that
/// would need no network there, and does here, has a wider level instead.
fn has_narrower_bottleneck(placement: &PlacementInfo) -> bool {
    match (&placement.bottleneck, placement.ideal_nics) {
        (Some(bottleneck), Some(ideal_nics)) => bottleneck.nics < ideal_nics,
        _ => false,
    }
}

/// Whether an allocation's set on some node costs more than the best of its size on the empty node.
fn is_worse_than_ideal(cluster: &Cluster, allocation: &Allocation) -> bool {
    gpus_by_node(&allocation.containers).any(|(name, gpus)| {
        let Some(solver) = cluster.solver(name) else { return false };
        let ideal = solver.place(&Request::new(gpus.len(), solver.gpus()));
        ideal.is_ok_and(|ideal| ideal.cost < solver.cost(gpus))
    })
}
