//! Compares each container's GPU set with the best one that it could have had.

use serde::Serialize;
use tightknit_scheduler::{GpuSet, Solver};

use crate::node::devices::Devices;
use crate::node::kubelet::Assignment;

/// What an audit found.
#[derive(Debug, Serialize)]
pub struct Findings {
    /// Whether the node's GPUs are simulated.
    pub simulated: bool,
    /// One for each container with whole GPUs.
    pub items: Vec<Finding>,
    /// One for each container that is left out, because a device of it is no GPU of this node.
    pub warnings: Vec<String>,
}

/// The rating of one container's GPU set.
#[derive(Debug, Serialize)]
pub struct Finding {
    /// `namespace/pod`.
    pub pod: String,
    /// The container's name.
    pub container: String,
    /// The container's GPUs.
    pub gpus: Vec<usize>,
    /// The cost of those GPUs.
    pub cost: u64,
    /// The lowest cost among the container's GPUs and the free ones: what a restart could gain.
    pub best_cost: u64,
    /// The lowest cost on the empty node.
    pub ideal_cost: u64,
}

pub fn rate(devices: &Devices, assignments: Vec<Assignment>) -> Findings {
    let solver = &devices.solver;
    let mut free = devices.healthy();
    for assignment in &assignments {
        free -= devices.gpu_set(&assignment.ids);
    }

    let mut items = Vec::new();
    let mut warnings = Vec::new();
    for Assignment { pod, container, ids, .. } in assignments {
        // Links do not matter to a part of a GPU, so there is nothing to rate.
        if ids.iter().all(|id| Devices::is_slice(id)) {
            continue;
        }
        if let Some(id) = devices.first_unknown(&ids) {
            warnings
                .push(format!("{pod} is left out: its device {id:?} is no whole GPU of this node"));
            continue;
        }
        let gpus = devices.gpu_set(&ids);
        items.push(Finding {
            pod,
            container,
            gpus: gpus.iter().collect(),
            cost: solver.cost(gpus),
            best_cost: lowest_cost(solver, gpus, gpus | free),
            ideal_cost: lowest_cost(solver, gpus, solver.usable_gpus()),
        });
    }
    Findings { simulated: devices.topology.is_simulated(), items, warnings }
}

/// The cost of `current`, or of a cheaper set of the same size among `candidates`.
fn lowest_cost(solver: &Solver, current: GpuSet, candidates: GpuSet) -> u64 {
    let cost = solver.cost(current);
    solver.best_cost(current.len(), candidates).map_or(cost, |best| best.min(cost))
}

#[cfg(test)]
mod tests {
    use tightknit_topology::Topology;

    use super::*;

    #[test]
    fn a_slice_is_not_rated_and_its_gpu_is_not_free() {
        let assignment = |pod: &str, ids: &[&str]| Assignment {
            pod: pod.into(),
            container: "main".into(),
            ids: ids.iter().map(ToString::to_string).collect(),
            claims: Vec::new(),
        };
        let replicas = ["gpu-1::0", "gpu-2::0", "gpu-3::1", "gpu-4::0", "gpu-5::0", "gpu-6::0"];
        let assignments = vec![
            assignment("a/whole", &["gpu-0", "gpu-7"]),
            assignment("a/replicas", &replicas),
            assignment("a/instance", &["MIG-1"]),
        ];
        let findings = rate(&Devices::new(Topology::simulated_mesh(), Vec::new()), assignments);
        let [only] = &findings.items[..] else { panic!("{findings:?}") };
        assert!(only.best_cost == only.cost && only.ideal_cost < only.cost);
        assert!(findings.warnings.is_empty());
    }
}
