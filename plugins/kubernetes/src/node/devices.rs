//! A node's GPUs, under the device ids that the kubelet knows them by.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tightknit_agent::Gpus;
use tightknit_agent::shared::{GpuMonitor, GpuStatus, UtilizationMeter};
use tightknit_client::Fault;
use tightknit_scheduler::{GpuSet, Request, Solver};
use tightknit_topology::{Topology, Weights};
use tokio::sync::watch;

use crate::error::Error;
use crate::resource_api::GPU_DRIVER;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The node's GPUs at one moment.
#[derive(Clone)]
pub struct Devices {
    /// Has the plugin's weights. The service gets this topology too, so that the extender foresees
    /// the plugin's choice.
    pub topology: Topology,
    pub solver: Arc<Solver>,
    pub faults: Vec<Fault>,
    /// The faulty MIG instances, by UUID.
    pub mig_faults: BTreeMap<String, String>,
    /// Stays up to date, without waking the reader of a [`DevicesWatch`].
    pub utilization: UtilizationMeter,
}

/// Holds the latest [`Devices`], and wakes its reader when they change.
pub type DevicesWatch = watch::Receiver<Arc<Devices>>;

/// Polls the GPUs on a thread of its own, so that a hung driver never delays an answer.
pub fn watch_devices(gpus: Gpus, weights: Option<Weights>) -> Result<DevicesWatch, Error> {
    let mut monitor = GpuMonitor::start(gpus)?;
    let (topology, status) = poll(&mut monitor, weights.as_ref());
    let meter = monitor.utilization();
    let devices_of = move |topology, status: GpuStatus| {
        let devices = Devices::new(topology, status.faults);
        Arc::new(Devices { mig_faults: status.mig_faults, utilization: meter.clone(), ..devices })
    };
    let (sender, receiver) = watch::channel(devices_of(topology, status));
    thread::spawn(move || {
        while !sender.is_closed() {
            thread::sleep(POLL_INTERVAL);
            let (topology, status) = poll(&mut monitor, weights.as_ref());
            let last = Arc::clone(&sender.borrow());
            let has_same_faults =
                status.faults == last.faults && status.mig_faults == last.mig_faults;
            if topology != last.topology || !has_same_faults {
                sender.send_replace(devices_of(topology, status));
            }
        }
    });
    Ok(receiver)
}

fn poll(monitor: &mut GpuMonitor, weights: Option<&Weights>) -> (Topology, GpuStatus) {
    let status = monitor.poll();
    let mut topology = monitor.topology().clone();
    if let Some(weights) = weights {
        topology = topology.with_weights(weights);
    }
    (topology, status)
}

impl Devices {
    pub fn new(topology: Topology, faults: Vec<Fault>) -> Self {
        let solver = Arc::new(Solver::new(&topology));
        Self {
            topology,
            solver,
            faults,
            mig_faults: BTreeMap::new(),
            utilization: UtilizationMeter::default(),
        }
    }

    /// A GPU's device id: its UUID if it has one. NVIDIA's plugin does the same, so running pods
    /// keep their GPUs when one plugin replaces the other.
    pub fn id_of(&self, index: usize) -> String {
        let uuid = self.topology.gpu(index).and_then(|gpu| gpu.uuid.clone());
        uuid.unwrap_or_else(|| format!("gpu-{index}"))
    }

    /// The index of the GPU with this device id. It also reads the other ids of NVIDIA's plugin: a
    /// bare index, and the suffix `::n` of a time slice. GKE's plugin gives the name of the device
    /// node, as in `nvidia3`, and a time slice the suffix `/vgpuN`.
    pub fn index_of(&self, id: &str) -> Option<usize> {
        if let Some((GPU_DRIVER, name)) = id.split_once('/') {
            return self.index_of_dra_device(name);
        }
        let id = id.split_once("::").map_or(id, |(whole_gpu, _)| whole_gpu);
        if let Some(index) = self.topology.gpus().position(|gpu| gpu.uuid.as_deref() == Some(id)) {
            return Some(index);
        }
        if let Some(name) = id.strip_prefix("nvidia") {
            let minor = name.split_once("/vgpu").map_or(name, |(whole_gpu, _)| whole_gpu);
            let minor = minor.parse().ok()?;
            return self.topology.gpus().position(|gpu| gpu.minor == Some(minor));
        }
        let index: usize = id.strip_prefix("gpu-").unwrap_or(id).parse().ok()?;
        (index < self.topology.gpu_count()).then_some(index)
    }

    /// NVIDIA's DRA driver names a GPU by its minor number. A simulated GPU may have only an index.
    fn index_of_dra_device(&self, name: &str) -> Option<usize> {
        let number: usize = name.strip_prefix("gpu-")?.parse().ok()?;
        let mut gpus = self.topology.gpus().enumerate();
        gpus.position(|(index, gpu)| gpu.minor.map_or(index, |minor| minor as usize) == number)
    }

    /// Whether an id is that of a time slice or a MIG instance.
    pub fn is_slice(id: &str) -> bool {
        id.contains("::") || id.contains("/vgpu") || id.starts_with("MIG-")
    }

    /// The GPUs with these ids. Unknown ids are left out.
    pub fn gpu_set(&self, ids: &[String]) -> GpuSet {
        GpuSet::from_indices(ids.iter().filter_map(|id| self.index_of(id))).unwrap_or_default()
    }

    /// The first of these ids that names no GPU of this node.
    pub fn first_unknown<'a>(&self, ids: &'a [String]) -> Option<&'a String> {
        ids.iter().find(|id| self.index_of(id).is_none())
    }

    pub fn healthy(&self) -> GpuSet {
        let faulty = GpuSet::from_indices(self.faults.iter().map(|fault| fault.gpu));
        self.solver.usable_gpus() - faulty.unwrap_or_default()
    }

    /// Whether neither a MIG instance nor its GPU is faulty.
    pub fn is_instance_healthy(&self, gpu: usize, uuid: &str) -> bool {
        !self.mig_faults.contains_key(uuid) && self.faults.iter().all(|fault| fault.gpu != gpu)
    }

    /// The ids of the cheapest `count` GPUs, or `None` if the healthy available ones make no set.
    pub fn cheapest_set(
        &self,
        count: usize,
        available: &[String],
        must_include: &[String],
    ) -> Option<Vec<String>> {
        let included = self.gpu_set(must_include);
        if included.len() != must_include.len() {
            return None;
        }
        let candidates = (self.gpu_set(available) & self.healthy()) | included;
        let mut request = Request::new(count, candidates);
        request.include = included;
        let placement = self.solver.place(&request).ok()?;
        Some(placement.gpus.iter().map(|index| self.id_of(index)).collect())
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
        let devices = Devices::new(Topology::simulated_mesh(), Vec::new());
        let found = ["gpu-3", "3", "gpu-3::1", "8", "MIG-1", ""].map(|id| devices.index_of(id));
        assert_eq!(found, [Some(3), Some(3), Some(3), None, None, None]);
    }

    #[test]
    fn an_id_of_gke_names_a_minor_number_and_not_an_index() {
        let document = r#"{"gpus": [{"minor": 1}, {"minor": 0}],
                           "links": [["X", "NV2"], ["NV2", "X"]]}"#;
        let topology = tightknit_topology::parse(document.as_bytes()).unwrap().topology;
        let devices = Devices::new(topology, Vec::new());
        let ids = ["nvidia0", "nvidia1", "nvidia0/vgpu1", "nvidia0/gi1", "nvidia2", "nvidia"];
        let found = ids.map(|id| devices.index_of(id));
        assert_eq!(found, [Some(1), Some(0), Some(1), None, None, None]);
    }

    #[test]
    fn the_best_set_has_what_it_must_and_no_faulty_gpu() {
        let mut devices = Devices::new(Topology::simulated_mesh(), Vec::new());
        assert_eq!(
            devices.cheapest_set(4, &ids(&[7, 1, 2, 3, 4, 5, 6]), &[]),
            Some(ids(&[4, 5, 6, 7]))
        );
        devices.faults = vec![Fault::new(5, "a simulated fault")];
        assert_eq!(devices.cheapest_set(2, &ids(&[4, 5, 2]), &ids(&[4])), Some(ids(&[2, 4])));
        assert_eq!(devices.cheapest_set(3, &ids(&[4, 5, 2]), &[]), None);
        assert_eq!(devices.cheapest_set(2, &ids(&[0, 1]), &["other".into()]), None);
    }
}
