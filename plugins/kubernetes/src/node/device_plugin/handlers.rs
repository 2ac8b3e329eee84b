//! Answers the kubelet's calls of the device plugin API.

use std::sync::Arc;
use std::time::Duration;

use tightknit_topology::Withheld;
use tightknit_topology::shared::ids;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tonic::Status;

use super::exposure::Exposure;
use crate::node::devices::{Devices, DevicesWatch};
use crate::node::kubelet::PLUGIN_OPTIONS;
use crate::node::kubelet::messages::{
    ContainerAllocateResponse, ContainerPreferredAllocationRequest, Device, DeviceIds,
    DevicePluginOptions, List, NumaNode,
};

/// The most NUMA nodes that Linux supports.
const MAX_NUMA_NODES: usize = 1024;
/// How long the solver may take. The kubelet admits no pod while it waits for a preference.
const SOLVER_TIMEOUT: Duration = Duration::from_secs(2);

/// What the handlers share.
#[derive(Clone)]
pub struct PluginState {
    pub devices: DevicesWatch,
    pub exposure: Exposure,
    /// Is notified after each `Allocate`, so that the service hears of the new pod at once.
    pub allocated: Arc<Notify>,
}

pub async fn get_options(_: PluginState, (): ()) -> Result<DevicePluginOptions, Status> {
    Ok(PLUGIN_OPTIONS)
}

pub async fn pre_start_container(_: PluginState, (): ()) -> Result<(), Status> {
    Ok(())
}

/// One message of `ListAndWatch`.
pub fn list_devices(devices: &Devices) -> List<Device> {
    let healthy = devices.healthy();
    let mut items = Vec::new();
    for (index, gpu) in devices.topology.gpus().enumerate() {
        // A GPU in MIG mode is left to the plugin that hands out its instances.
        if gpu.withheld == Some(Withheld::Mig) {
            continue;
        }
        let health = if healthy.contains(index) { "Healthy" } else { "Unhealthy" };
        items.push(Device {
            id: devices.id_of(index),
            health: health.into(),
            topology: numa_nodes(gpu.numa.as_deref().unwrap_or_default()),
        });
    }
    List { items }
}

/// Reads a list such as `0,2-3`.
fn numa_nodes(list: &str) -> Option<List<NumaNode>> {
    let items: Vec<NumaNode> =
        ids(list).take(MAX_NUMA_NODES).map(|id| NumaNode { id: id.into() }).collect();
    if items.is_empty() { None } else { Some(List { items }) }
}

/// Names the cheapest set for each container. An error would fail the pod, so the worst answer is
/// an empty set, which means no preference.
pub async fn get_preferred_allocation(
    state: PluginState,
    requests: List<ContainerPreferredAllocationRequest>,
) -> Result<List<DeviceIds>, Status> {
    let devices = Arc::clone(&state.devices.borrow());
    let container_count = requests.items.len();
    let solve = spawn_blocking(move || {
        requests.items.iter().map(|request| preferred_set(&devices, request)).collect()
    });
    let items: Vec<DeviceIds> = match timeout(SOLVER_TIMEOUT, solve).await {
        Ok(Ok(sets)) => sets,
        Ok(Err(_)) | Err(_) => vec![DeviceIds::default(); container_count],
    };
    if items.iter().any(|set| set.ids.is_empty()) {
        tracing::warn!("found no set among the GPUs that the kubelet offers; it chooses by itself");
    }
    Ok(List { items })
}

fn preferred_set(devices: &Devices, request: &ContainerPreferredAllocationRequest) -> DeviceIds {
    let Ok(count) = usize::try_from(request.size) else {
        return DeviceIds::default();
    };
    let ids = devices.cheapest_set(count, &request.available, &request.must_include);
    DeviceIds { ids: ids.unwrap_or_default() }
}

/// Says what each container needs in order to see the GPUs that the kubelet has chosen for it.
pub async fn allocate(
    state: PluginState,
    containers: List<DeviceIds>,
) -> Result<List<ContainerAllocateResponse>, Status> {
    let devices = Arc::clone(&state.devices.borrow());
    let mut items = Vec::new();
    for DeviceIds { ids } in &containers.items {
        if let Some(id) = devices.first_unknown(ids) {
            return Err(Status::not_found(format!(
                "this node has no GPU {id:?} any more; create the pod again"
            )));
        }
        let gpus = devices.gpu_set(ids);
        let cost = devices.solver.cost(gpus);
        tracing::info!(%gpus, cost, "the kubelet gave a container GPUs");
        items.push(state.exposure.response(&devices.topology, gpus));
    }
    state.allocated.notify_one();
    Ok(List { items })
}
