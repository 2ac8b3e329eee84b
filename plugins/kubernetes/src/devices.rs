//! A node's GPUs under the ids that the kubelet knows them by.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tightknit_agent::Gpus;
use tightknit_agent::shared::Senses;
use tightknit_client::Fault;
use tightknit_scheduler::{GpuSet, Request, Solver};
use tightknit_topology::{Topology, Weights};
use tokio::sync::watch;

use crate::Error;

const LOOK_TIME: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Devices {
    pub topology: Topology,
    pub solver: Arc<Solver>,
    pub faults: Vec<Fault>,
}

pub type Watched = watch::Receiver<Arc<Devices>>;

/// The service gets the node with these weights too, so that the extender foresees our choice.
fn weighted(topology: &Topology, weights: Option<&Weights>) -> Topology {
    weights.into_iter().fold(topology.clone(), Topology::with_weights)
}

impl Devices {
    pub fn new(topology: &Topology, weights: Option<&Weights>) -> Self {
        let topology = weighted(topology, weights);
        Self { solver: Solver::new(&topology).into(), topology, faults: Vec::new() }
    }

    /// Follows the GPUs on a thread of its own, so that a wedged driver never delays an answer.
    pub fn watch(gpus: Gpus, weights: Option<Weights>) -> Result<Watched, Error> {
        let mut senses = Senses::start(gpus)?;
        let faults = senses.look(Vec::new()).0;
        let first = Self { faults, ..Self::new(senses.topology(), weights.as_ref()) };
        let (sender, receiver) = watch::channel(Arc::new(first));
        thread::spawn(move || {
            while !sender.is_closed() {
                thread::sleep(LOOK_TIME);
                let (faults, last) = (senses.look(Vec::new()).0, Arc::clone(&sender.borrow()));
                if weighted(senses.topology(), weights.as_ref()) != last.topology
                    || faults != last.faults
                {
                    sender.send_replace(
                        Self { faults, ..Self::new(senses.topology(), weights.as_ref()) }.into(),
                    );
                }
            }
        });
        Ok(receiver)
    }

    /// The UUID, as with NVIDIA's plugin, so that running pods keep their GPUs through a switch.
    pub fn id(&self, gpu: usize) -> String {
        self.topology
            .gpu(gpu)
            .and_then(|gpu| gpu.uuid.clone())
            .unwrap_or_else(|| format!("gpu-{gpu}"))
    }

    /// Also reads NVIDIA's other forms: a bare index, and `::n` for a time slice.
    pub fn index(&self, id: &str) -> Option<usize> {
        let id = id.split_once("::").map_or(id, |(whole, _)| whole);
        let by_uuid = self.topology.gpus().position(|gpu| gpu.uuid.as_deref() == Some(id));
        let by_index = || id.strip_prefix("gpu-").unwrap_or(id).parse().ok();
        by_uuid.or_else(by_index).filter(|&gpu| gpu < self.topology.gpu_count())
    }

    /// Leaves out the ids that are none of ours.
    pub fn set(&self, ids: &[String]) -> GpuSet {
        GpuSet::from_indices(ids.iter().filter_map(|id| self.index(id))).unwrap_or_default()
    }

    pub fn healthy(&self) -> GpuSet {
        let faulty = GpuSet::from_indices(self.faults.iter().map(|fault| fault.gpu));
        self.solver.usable_gpus() - faulty.unwrap_or_default()
    }

    /// The solver's set, or `None` if the healthy GPUs among these make none.
    pub fn best(
        &self,
        count: usize,
        available: &[String],
        include: &[String],
    ) -> Option<Vec<String>> {
        let included = Some(self.set(include)).filter(|set| set.len() == include.len())?;
        let mut request = Request::new(count, (self.set(available) & self.healthy()) | included);
        request.include = included;
        let placement = self.solver.place(&request).ok()?;
        Some(placement.gpus.iter().map(|gpu| self.id(gpu)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(list: &[usize]) -> Vec<String> {
        list.iter().map(|gpu| format!("gpu-{gpu}")).collect()
    }

    #[test]
    fn every_form_of_id_finds_its_gpu() {
        let devices = Devices::new(&Topology::simulated_mesh(), None);
        let found = ["gpu-3", "3", "gpu-3::1", "8", "MIG-1", ""].map(|id| devices.index(id));
        assert_eq!(found, [Some(3), Some(3), Some(3), None, None, None]);
    }

    #[test]
    fn the_best_set_has_what_it_must_and_no_faulty_gpu() {
        let mut devices = Devices::new(&Topology::simulated_mesh(), None);
        assert_eq!(devices.best(4, &ids(&[7, 1, 2, 3, 4, 5, 6]), &[]), Some(ids(&[4, 5, 6, 7])));
        devices.faults = vec![Fault::new(5, "a simulated fault")];
        assert_eq!(devices.best(2, &ids(&[4, 5, 2]), &ids(&[4])), Some(ids(&[2, 4])));
        assert_eq!(devices.best(3, &ids(&[4, 5, 2]), &[]), None);
        assert_eq!(devices.best(2, &ids(&[0, 1]), &["other".into()]), None);
    }
}
