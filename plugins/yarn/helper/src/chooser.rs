//! Chooses a container's GPUs: translates the NodeManager's ids to the solver's indices, and back.

use std::sync::Arc;

use tightknit_scheduler::{GpuSet, Placement, Request, Solver};

use crate::device::Device;
use crate::error::Error;
use crate::gpu_state::GpuState;

/// The most failed GPUs that a reason names. It counts all of them.
const MAX_NAMED_FAULTS: usize = 16;

/// Chooses for one state of the node's GPUs.
pub struct Chooser {
    state: Arc<GpuState>,
    solver: Solver,
    gpus: Vec<ListedGpu>,
}

/// The answer to one request, in the NodeManager's ids.
pub struct Choice {
    /// Empty if too few of the free GPUs are healthy.
    pub chosen_ids: Vec<usize>,
    /// The free GPUs that must not be handed out.
    pub failed_ids: Vec<usize>,
    /// The set's cost, or the reason why none is chosen.
    pub remark: String,
}

/// A GPU that the NodeManager lists.
struct ListedGpu {
    id: usize,
    /// `None` if the GPU has left the bus.
    index: Option<usize>,
}

struct HealthyGpu {
    id: usize,
    index: usize,
}

struct FailedGpu {
    id: usize,
    reason: String,
}

impl Chooser {
    /// Without `devices`, an id is taken to be an index.
    pub fn new(state: Arc<GpuState>, devices: &[Device]) -> Self {
        let mut gpus = Vec::new();
        if devices.is_empty() {
            for index in 0..state.topology.gpu_count() {
                gpus.push(ListedGpu { id: index, index: Some(index) });
            }
        }
        for device in devices {
            gpus.push(ListedGpu { id: device.id, index: state.index_of(device) });
        }
        Self { solver: Solver::new(&state.topology), state, gpus }
    }

    pub fn is_for(&self, state: &Arc<GpuState>) -> bool {
        Arc::ptr_eq(&self.state, state)
    }

    /// Checks that the NodeManager's GPUs are this machine's. The GPUs of another machine would
    /// otherwise pass for failed ones, which would fail containers.
    pub fn check_devices(&self) -> Result<(), Error> {
        let found = self.gpus.iter().filter(|gpu| gpu.index.is_some()).count();
        let can_have_lost_some = found > 0 && !self.state.topology.is_simulated();
        if found == self.gpus.len() || can_have_lost_some {
            return Ok(());
        }
        Err(Error::BadInput(format!(
            "only {found} of the NodeManager's {} GPUs are among the {} that are seen here; \
             check NVIDIA_SMI_PATH and --topology",
            self.gpus.len(),
            self.state.topology.gpu_count()
        )))
    }

    /// The free set of `by_id` has the NodeManager's ids.
    pub fn choose(&self, by_id: &Request) -> Result<Choice, Error> {
        for id in by_id.free.iter() {
            if !self.gpus.iter().any(|gpu| gpu.id == id) {
                return Err(Error::BadInput(format!("GPU {id} is called free, but is not listed")));
            }
        }
        let (healthy, failed) = self.split_by_health(by_id.free);
        let failed_ids = failed.iter().map(|gpu| gpu.id).collect();
        if healthy.len() < by_id.gpus {
            let remark = describe_shortage(by_id, healthy.len(), &failed);
            return Ok(Choice { chosen_ids: Vec::new(), failed_ids, remark });
        }

        let mut by_index = *by_id;
        by_index.free =
            GpuSet::from_indices(healthy.iter().map(|gpu| gpu.index)).unwrap_or_default();
        let placement =
            self.solver.place(&by_index).map_err(|error| Error::BadInput(error.to_string()))?;
        let chosen = healthy.iter().filter(|gpu| placement.gpus.contains(gpu.index));
        let chosen_ids = chosen.map(|gpu| gpu.id).collect();
        Ok(Choice { chosen_ids, failed_ids, remark: describe_cost(&placement) })
    }

    fn split_by_health(&self, free_ids: GpuSet) -> (Vec<HealthyGpu>, Vec<FailedGpu>) {
        let mut healthy = Vec::new();
        let mut failed = Vec::new();
        for gpu in self.gpus.iter().filter(|gpu| free_ids.contains(gpu.id)) {
            match self.index_if_healthy(gpu) {
                Ok(index) => healthy.push(HealthyGpu { id: gpu.id, index }),
                Err(reason) => failed.push(FailedGpu { id: gpu.id, reason }),
            }
        }
        (healthy, failed)
    }

    /// The index of a GPU that may be handed out, or else the reason why it may not.
    fn index_if_healthy(&self, gpu: &ListedGpu) -> Result<usize, String> {
        let index = gpu.index.ok_or("the driver no longer lists it")?;
        if let Some(fault) = self.state.faults.get(&index) {
            return Err(fault.clone());
        }
        if let Some(withheld) = self.state.topology.gpu(index).and_then(|gpu| gpu.withheld) {
            return Err(format!("it is {withheld}"));
        }
        Ok(index)
    }
}

fn describe_cost(placement: &Placement) -> String {
    let Placement { cost, lower_bound, upper_bound, .. } = placement;
    if placement.optimal {
        format!("cost {cost}, proven optimal")
    } else {
        format!("cost {cost}, the best lies between {lower_bound} and {upper_bound}")
    }
}

fn describe_shortage(request: &Request, healthy: usize, failed: &[FailedGpu]) -> String {
    let mut text = format!(
        "too few healthy GPUs: {} wanted, {} free, {healthy} of them healthy",
        request.gpus,
        request.free.len()
    );
    for FailedGpu { id, reason } in failed.iter().take(MAX_NAMED_FAULTS) {
        text += &format!("; GPU {id}: {reason}");
    }
    text
}
