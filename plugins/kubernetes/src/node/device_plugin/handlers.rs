//! Answers the kubelet's calls of the device plugin API.

use std::sync::Arc;
use std::time::Duration;

use tightknit_topology::shared::ids;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tonic::Status;

use super::exposure::Exposure;
use super::offers::{Offer, Resource, Sharing};
use super::packing::Packing;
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

/// What the handlers of one resource share.
#[derive(Clone)]
pub struct PluginState {
    pub devices: DevicesWatch,
    pub exposure: Exposure,
    /// Is notified after each `Allocate`, so that the service hears of the new pod at once.
    pub allocated: Arc<Notify>,
    pub sharing: Arc<Sharing>,
    pub resource: Resource,
}

impl PluginState {
    /// The name under which pods ask for the resource.
    pub fn resource_name(&self) -> String {
        self.sharing.name_of(&self.resource)
    }

    pub fn offer(&self, devices: &Devices) -> Offer {
        self.sharing.offer(&self.resource, devices)
    }
}

pub async fn get_options(_: PluginState, (): ()) -> Result<DevicePluginOptions, Status> {
    Ok(PLUGIN_OPTIONS)
}

pub async fn pre_start_container(_: PluginState, (): ()) -> Result<(), Status> {
    Ok(())
}

/// One message of `ListAndWatch`.
pub fn list_devices(state: &PluginState, devices: &Devices) -> List<Device> {
    let offer = state.offer(devices);
    let mut items = Vec::new();
    for device in &offer.devices {
        let health = if device.is_healthy { "Healthy" } else { "Unhealthy" };
        let numa = devices.topology.gpu(device.gpu).and_then(|gpu| gpu.numa.as_deref());
        for id in offer.ids_of(device) {
            let topology = numa_nodes(numa.unwrap_or_default());
            items.push(Device { id, health: health.into(), topology });
        }
    }
    List { items }
}

/// Reads a list such as `0,2-3`.
fn numa_nodes(list: &str) -> Option<List<NumaNode>> {
    let items: Vec<NumaNode> =
        ids(list).take(MAX_NUMA_NODES).map(|id| NumaNode { id: id.into() }).collect();
    if items.is_empty() { None } else { Some(List { items }) }
}

/// Names the best devices for each container. An error would fail the pod, so the worst answer is
/// an empty set, which means no preference.
pub async fn get_preferred_allocation(
    state: PluginState,
    requests: List<ContainerPreferredAllocationRequest>,
) -> Result<List<DeviceIds>, Status> {
    let devices = Arc::clone(&state.devices.borrow());
    let container_count = requests.items.len();
    let solve = spawn_blocking(move || {
        requests.items.iter().map(|request| preferred_set(&state, &devices, request)).collect()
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

fn preferred_set(
    state: &PluginState,
    devices: &Devices,
    request: &ContainerPreferredAllocationRequest,
) -> DeviceIds {
    let Ok(count) = usize::try_from(request.size) else {
        return DeviceIds::default();
    };
    let offer = state.offer(devices);
    let ids = if offer.is_of_whole_gpus() {
        devices.cheapest_set(count, &request.available, &request.must_include)
    } else {
        let packing = Packing::new(&offer, &devices.solver, state.sharing.spreads_replicas);
        packing.choose(count, &request.available, &request.must_include)
    };
    DeviceIds { ids: ids.unwrap_or_default() }
}

/// Says what each container needs in order to see the devices that the kubelet has chosen for it.
pub async fn allocate(
    state: PluginState,
    containers: List<DeviceIds>,
) -> Result<List<ContainerAllocateResponse>, Status> {
    let devices = Arc::clone(&state.devices.borrow());
    let offer = state.offer(&devices);
    let mut items = Vec::new();
    for DeviceIds { ids } in &containers.items {
        if ids.len() > 1 && offer.replicas.is_some() && state.sharing.refuses_several_replicas {
            return Err(Status::invalid_argument(format!(
                "{} is time-sliced, so a container may ask for 1, and not for {}",
                state.resource_name(),
                ids.len()
            )));
        }
        let given = offer.devices_with(ids).map_err(|id| {
            Status::not_found(format!("this node has no GPU {id:?} any more; create the pod again"))
        })?;
        if offer.is_of_whole_gpus() {
            let gpus = devices.gpu_set(ids);
            let cost = devices.solver.cost(gpus);
            tracing::info!(%gpus, cost, "the kubelet gave a container GPUs");
        } else {
            tracing::info!(ids = ids.join(","), "the kubelet gave a container parts of GPUs");
        }
        items.push(state.exposure.response(&devices.topology, &given));
    }
    state.allocated.notify_one();
    Ok(List { items })
}
