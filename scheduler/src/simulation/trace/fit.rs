//! Settles what a trace leaves to the cluster: how a job's GPUs spread over nodes, and which of the
//! cluster's models is the one that a job ran on.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use tightknit_topology::shared::excerpt;

use super::{Fleet, FleetNode, Jobs};
use crate::cluster::{AllocationSpec, Conditions, counted, listed};
use crate::resources::Amounts;

/// What a list of jobs leaves open until its cluster is known.
#[derive(Debug, Clone, Copy, Default)]
pub(in crate::simulation) struct Latitude {
    /// The list counts a whole job's GPUs, so a job that no node holds spans several.
    pub may_spread: bool,
    /// The list names the model that each job ran on, in its own cluster's words.
    pub has_recorded_models: bool,
}

/// The most GPUs in one node of each model.
struct NodeSizes<'a>(BTreeMap<Option<&'a str>, usize>);

impl<'a> NodeSizes<'a> {
    fn of(fleet: &'a Fleet) -> Self {
        let mut sizes = BTreeMap::new();
        for FleetNode { topology, .. } in &fleet.nodes {
            let model = topology.gpu(0).and_then(|gpu| gpu.model.as_deref());
            let size = sizes.entry(model).or_insert(0);
            *size = topology.gpu_count().max(*size);
        }
        Self(sizes)
    }

    /// The most GPUs in a node of the model that is needed; `None` if no node has it.
    fn largest(&self, needs: Option<&Conditions>) -> Option<usize> {
        let is_admitted = |model| needs.is_none_or(|needs| needs.admits_model(model));
        self.0.iter().filter(|(model, _)| is_admitted(**model)).map(|(_, size)| *size).max()
    }

    /// The condition under which a node has a recorded model. A site's `nvidia_a100_80gb` is tried
    /// whole, and then as `a100`: its first word with a digit.
    fn nearest_model(&self, recorded: &str) -> Option<Arc<Conditions>> {
        let mut words = recorded.split(|c: char| !c.is_alphanumeric());
        let family = words.find(|word| word.contains(|c: char| c.is_ascii_digit()));
        let mut candidates = [Some(recorded), family].into_iter().flatten().map(requiring_model);
        candidates.find(|needs| self.largest(Some(needs)).is_some())
    }
}

pub(super) fn requiring_model(model: &str) -> Arc<Conditions> {
    Arc::new(Conditions { model: Some(model.into()), ..Conditions::default() })
}

/// Spreads `total` GPUs and the spec's amounts evenly over up to so many containers. Returns
/// whether that rounded the GPUs up.
pub(super) fn spread(spec: &mut AllocationSpec, total: usize, containers: usize) -> bool {
    let amounts = spec.total_amounts();
    spec.containers = containers.clamp(1, total.max(1));
    spec.amounts = amounts.zip(amounts, |all, _| all / spec.containers as u64);
    spec.gpus = total.div_ceil(spec.containers);
    !total.is_multiple_of(spec.containers)
}

impl Jobs {
    /// Fits the jobs of a trace to a cluster, with a note of each change. A job whose total of GPUs
    /// no node holds is spread over the fewest nodes, and one that ran on a model which no node has
    /// may take any. Cores and memory are dropped if no node says how much it has.
    pub fn fit_to(&mut self, fleet: &Fleet) {
        let sizes = NodeSizes::of(fleet);
        if self.latitude.has_recorded_models {
            self.match_models(&sizes);
        }
        if self.latitude.may_spread {
            self.spread_large_jobs(&sizes);
        }
        self.keep_known_amounts(fleet);
    }

    fn keep_known_amounts(&mut self, fleet: &Fleet) {
        let known = fleet.nodes.iter().fold(Amounts::NONE, |sum, node| sum + node.amounts);
        let asked = self.jobs.iter().fold(Amounts::NONE, |sum, job| sum + job.spec.amounts);
        for (name, known, asked) in [
            ("cpus", known.millicpus, asked.millicpus),
            ("host_memory_mib", known.host_memory_mib, asked.host_memory_mib),
        ] {
            if known == 0 && asked > 0 {
                self.notes.push(format!("the jobs' `{name}` is ignored, as the nodes give none"));
            }
        }

        for spec in self.specs_mut() {
            spec.amounts = spec.amounts.zip(known, |own, known| if known == 0 { 0 } else { own });
        }
        let count = self.count();
        self.jobs.retain(|job| job.spec.gpus > 0 || !job.spec.amounts.is_none());
        if self.count() < count {
            let jobs = counted(count - self.count(), "job");
            self.notes.push(format!("left out: {jobs} without a GPU"));
        }
    }

    fn match_models(&mut self, sizes: &NodeSizes) {
        let mut nearest_by_model = HashMap::new();
        let mut unknown_models = BTreeSet::new();
        let mut freed_count = 0;
        for job in &mut self.jobs {
            let Some(model) = job.spec.needs.as_ref().and_then(|needs| needs.model.clone()) else {
                continue;
            };
            let nearest = nearest_by_model.entry(model.clone());
            job.spec.needs = nearest.or_insert_with(|| sizes.nearest_model(&model)).clone();
            if job.spec.needs.is_none() {
                unknown_models.insert(excerpt(&model));
                freed_count += 1;
            }
        }
        if freed_count > 0 {
            self.notes.push(format!(
                "no node's `model` is {}, so any model will do, for {}",
                listed(unknown_models),
                counted(freed_count, "job")
            ));
        }
    }

    fn spread_large_jobs(&mut self, sizes: &NodeSizes) {
        let mut largest_by_needs = HashMap::new();
        let mut spread_count = 0;
        let mut uneven_count = 0;
        for job in &mut self.jobs {
            let needs = &job.spec.needs;
            let largest = largest_by_needs.entry(needs.clone());
            let Some(largest) = *largest.or_insert_with(|| sizes.largest(needs.as_deref())) else {
                continue;
            };
            if job.spec.gpus > largest {
                let total = job.spec.total_gpus();
                let is_uneven = spread(&mut job.spec, total, total.div_ceil(largest));
                uneven_count += usize::from(is_uneven);
                spread_count += 1;
            }
        }
        if spread_count > 0 {
            let jobs = counted(spread_count, "job");
            let mut note = format!("spread over the fewest nodes: {jobs} that no node holds");
            if uneven_count > 0 {
                note += &format!(", of which {uneven_count} rounded up to be even");
            }
            self.notes.push(note);
        }
    }
}
